"""The statistics against scipy's, and against simulations whose truth is known."""

import numpy as np
import pytest
from scipy import linalg, stats

import simulations
from benchlock.analysis.compare import paired
from benchlock.analysis.stats import statistics
from benchlock.analysis.stats.drift_fit import Launches, alternating
from benchlock.analysis.stats.estimates import Estimate, Spread, holm, total, welch

BASE = [100.2, 98.9, 97.1, 96.8, 95.2, 95.9]
HEAD = [103.1, 101.2, 101.0, 98.7, 98.9, 97.2]
HEADS = alternating(6)
SPEEDS = [(BASE, HEAD)[head][at // 2] for at, head in enumerate(HEADS)]
RUNS = 2000


def test_the_paired_test_is_scipys():
    ours = Spread.of([b / a for a, b in zip(BASE, HEAD, strict=True)]).estimate()
    theirs = stats.ttest_rel(np.log(HEAD), np.log(BASE))
    assert (ours.t, ours.p_value) == pytest.approx((theirs.statistic, theirs.pvalue), rel=1e-9)
    assert ours.interval() == pytest.approx(tuple(theirs.confidence_interval()), rel=1e-9)


def test_welchs_interval_is_scipys():
    ours = welch(Spread.of(BASE[:4]), Spread.of(HEAD))
    theirs = stats.ttest_ind(np.log(HEAD), np.log(BASE[:4]), equal_var=False)
    assert (ours.t, ours.p_value, ours.degrees_of_freedom) == pytest.approx(
        (*theirs, theirs.df), rel=1e-9
    )
    assert ours.interval(0.9) == pytest.approx(tuple(theirs.confidence_interval(0.9)), rel=1e-9)


def test_the_fit_is_scipys_least_squares():
    columns = np.column_stack([HEADS, np.vander(np.arange(12), 3)]).astype(float)
    fitted, squares, *_ = linalg.lstsq(columns, np.log(SPEEDS))
    error = np.sqrt(squares / 8 * linalg.inv(columns.T @ columns)[0, 0])
    ours = Launches(SPEEDS, HEADS).gain()
    assert ours.p_value == pytest.approx(2 * stats.t.sf(abs(fitted[0]) / error, 8), rel=1e-8)
    assert ours.interval() == pytest.approx(stats.t.interval(0.95, 8, fitted[0], error), rel=1e-8)


def test_holm_steps_down_and_never_falls():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_a_mean_of_estimates_has_their_joint_error():
    mean = total([Estimate(0.02, 0.01, 8), Estimate(0.04, 0.01, 8)], 1 / 2)
    assert (mean.value, mean.error, mean.degrees_of_freedom) == pytest.approx(
        (0.03, 0.01 / 2**0.5, 16)
    )


@pytest.mark.parametrize(
    ("value", "error", "verdict"),
    [
        (0.03, 0.005, "faster"),
        (-0.03, 0.005, "slower"),
        (0.004, 0.001, "unchanged"),
        (0.01, 0.01, "inconclusive"),
    ],
)
def test_verdicts(value, error, verdict):
    assert paired.verdicts([Estimate(value, error, 8)], 1)[0][0] == verdict


def test_a_step_is_found_where_it_is_and_a_smooth_drift_is_none():
    noise = 1 + np.random.default_rng(0).normal(0, 0.003, 20)
    smooth = noise * np.linspace(1, 0.9, 20)
    assert Launches(smooth.tolist(), alternating(10)).step() is None
    place, size = Launches(
        (smooth * np.where(np.arange(20) < 11, 1, 0.9)).tolist(), alternating(10)
    ).step()
    assert (place, size) == (11, pytest.approx(np.log(0.9), abs=0.01))


def test_stein_takes_just_enough_launches():
    first = [100, 102, 98, 101, 99]
    needed = statistics.needed(first, 1, 100)

    def reach(count):
        return statistics.mean_interval(first + [100] * (count - 5), 5)[1] - 100

    assert reach(needed) <= 1 < reach(needed - 1)
    assert (statistics.needed(first, 1, 8), statistics.needed(first, 10, 100)) == (8, 5)


@pytest.mark.parametrize("part", [simulations.coverage, simulations.power])
def test_simulations_meet_their_targets(part):
    assert [what for what, _, holds, _ in part(RUNS) if not holds] == []


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_warming_card_fools_blocks_and_not_pairs(stops_early, monkeypatch):
    trial = simulations.Trial(5, 6, "exponential", 0.01, stops_early=stops_early)
    assert trial.verdicts(RUNS).any(axis=1).mean() <= 0.025
    # Blocks are judged as people judge them, at the customary level.
    monkeypatch.setattr(paired, "SIGNIFICANT", 0.05)
    assert trial.verdicts_in_blocks(RUNS).any(axis=1).mean() > 0.5
