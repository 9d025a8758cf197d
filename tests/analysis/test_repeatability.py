"""The allowance for drift, the verdict of a reproduction, and launches that are added."""

import math
from datetime import UTC, datetime, timedelta

import pytest

import reproductions
from benchlock.analysis.compare import reproduction
from benchlock.analysis.stats import repeatability
from benchlock.analysis.stats.repeatability import Run, change, without_accidents
from benchlock.analysis.stats.statistics import ratio_of_summaries, summarize
from benchlock.records.comparison import RepeatedChange
from benchlock.records.metric import DatedRun, with_runs_over_time
from reproductions import BRIEF, STANDARD, WEEK, Row

PATTERN = (1, 1.01, 0.99, 1.005, 0.995, 1)


def quiet(noise, launches, mean=0):
    return Run(mean, noise**2, 0, launches)


def launches(speed):
    return [speed * factor for factor in PATTERN]


def rate(speed):
    return summarize("decode_tok_s", "engine", [[[mean]] for mean in launches(speed)])


def dated(speeds, apart):
    start = datetime(2026, 1, 1, tzinfo=UTC)
    return [
        DatedRun(created_at=start + index * apart, launch_means=launches(speed))
        for index, speed in enumerate(speeds)
    ]


def test_two_launches_are_inconclusive_however_near():
    assert repeatability.verdict(quiet(1e-4, 2), quiet(1e-4, 6), 5) == "inconclusive"
    assert repeatability.supported_percent(quiet(1e-4, 2)) is None


def test_drift_that_a_run_shows_widens_the_interval_beyond_the_assumption():
    rising = [100 + n for n in range(30)]
    run = Run.of(rising)
    assumed = Run(run.mean, run.noise, 0, run.n)
    assert change(run, run).error > 1.5 * change(assumed, assumed).error
    assert repeatability.launches_for(run, 5) is None


def test_the_allowance_is_in_proportion_to_the_noise_and_outlasts_any_launches():
    errors = [change(quiet(noise, 10**6), quiet(noise, 10**6)).error for noise in (0.001, 0.02)]
    assert errors[1] == pytest.approx(20 * errors[0])
    assert errors[0] > 1.5 * 0.001 * math.sqrt(2)


def test_runs_that_disagree_widen_the_allowance_at_once():
    run = Run.of(launches(100), dated([90, 110, 100], timedelta(minutes=1)))
    assert math.sqrt(run.allowance) == pytest.approx(0.1, rel=0.05)
    # A reproducer with no history of their own is taken to drift as much.
    assert repeatability.verdict(run, Run.of(launches(88)), 5) == "inconclusive"
    assert repeatability.verdict(Run.of(launches(100)), Run.of(launches(88)), 5) == "differs"


def test_runs_that_agree_narrow_the_allowance_only_as_they_span_days():
    assumed = Run.of(launches(100)).allowance
    minutes, days = (
        Run.of(launches(100), dated([100.1, 99.9] * 5, apart)).allowance
        for apart in (timedelta(minutes=1), timedelta(days=1))
    )
    assert minutes == pytest.approx(assumed, rel=0.01)
    assert days < assumed / 4


def test_one_accident_in_a_history_is_left_out_but_wide_drift_is_not():
    history = dated([100, 101, 50, 99, 100], timedelta(days=1))
    assert without_accidents(history) == history[:2] + history[3:]
    wide = dated([100, 115, 85, 92, 108], timedelta(days=1))
    assert without_accidents(wide) == wide


def test_compare_has_the_same_allowance_as_a_reproduction():
    evidence = {"r": dated([90, 110, 100], timedelta(days=1))}
    for base in (rate(100), with_runs_over_time({"r": rate(100)}, evidence)["r"]):
        expected = change(Run.of_metric(base), Run.of_metric(rate(97))).interval()
        assert ratio_of_summaries(rate(97), base).ci95 == tuple(map(math.exp, expected))


@pytest.mark.parametrize(
    ("base", "head", "whose"),
    [
        (quiet(0.002, 6), quiet(0.012, 3), [False, True]),
        (quiet(0.012, 3), quiet(0.002, 6), [True, False]),
        (quiet(0.011, 3), quiet(0.011, 3), [True, True]),
        (quiet(0.002, 1), quiet(0.002, 6), [True, False]),
    ],
)
def test_the_advice_names_whose_launches_are_lacking(base, head, whose):
    more = reproduction.more_launches(base, head, 5)
    assert [more["base"] > 0, more["head"] > 0] == whose


def test_no_count_settles_a_change_on_the_tolerance():
    assert reproduction.more_launches(quiet(0.02, 6), quiet(0.02, 6, math.log(0.95)), 5) is None


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ((80, 88, 800), ["machine"] * 3),
        ((80, 110, 1000), ["figure", None, None]),
        ((80, 66, 1000), [None] * 3),
    ],
)
def test_ratios_tell_another_machine_from_a_wrong_figure(ours, expected):
    speeds = dict(zip("abc", zip((100, 110, 1000), ours, strict=True), strict=True))
    changes = [
        RepeatedChange(
            cell=cell,
            metric="decode_tok_s",
            base_mean=before,
            ci_percent=(0, 0),
            verdict="reproduced" if before == after else "differs",
        )
        for cell, (before, after) in speeds.items()
    ]
    rates = {cell: tuple(map(rate, pair)) for cell, pair in speeds.items()}
    relatives = [c.relative for c in reproduction.with_relative_changes(changes, rates, 5)]
    assert [change.reference for change in relatives] == ["b", "a", "b"]
    assert [change.points_to for change in relatives] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "row", [Row(STANDARD, 0.005, 1.5), Row(BRIEF, 0.02, 1.5), Row(WEEK, 0.005, 1.5)], ids=repr
)
def test_verdicts_are_right_under_the_largest_and_slowest_drift(row):
    figures = reproductions.shares(row, 1000)
    assert reproductions.is_met(row, figures), figures
