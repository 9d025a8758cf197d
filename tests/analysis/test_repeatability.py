"""The verdict of a reproduction, with drift and with launches that are added."""

import math
import random

import pytest

import reproductions
from benchlock.analysis.compare import reproduction
from benchlock.analysis.stats import repeatability
from benchlock.analysis.stats.estimates import Spread, welch
from benchlock.analysis.stats.repeatability import Run


def quiet(noise, launches, mean=0):
    return Run(mean, noise**2, 0, launches)


def test_two_launches_are_inconclusive_however_near():
    assert repeatability.verdict(quiet(1e-4, 2), quiet(1e-4, 6), 5) == "inconclusive"
    assert repeatability.supported_percent(quiet(1e-4, 2)) is None


def test_the_same_launches_give_a_wider_interval_where_they_drift():
    rising = [100 + n for n in range(12)]
    mixed = rising[::2] + rising[1::2]
    mixed[::2], mixed[1::2] = rising[:6], rising[6:]
    steady, drifting = (repeatability.change(Run.of(x), Run.of(x)) for x in (mixed, rising))
    assert steady.error == pytest.approx(welch(Spread.of(mixed), Spread.of(mixed)).error)
    assert drifting.error > 3 * steady.error
    assert repeatability.launches_for(Run.of(mixed), 3) > 12
    assert repeatability.launches_for(Run.of(rising), 3) is None


def test_a_steady_machine_has_no_floor():
    speeds = [100, 100.01, 99.99, 100.01, 99.99, 100]
    assert repeatability.verdict(Run.of(speeds), Run.of(speeds), 0.02) == "reproduced"


@pytest.mark.parametrize(
    ("base", "head", "whose"),
    [
        (quiet(0.01, 6), quiet(0.05, 3), [False, True]),
        (quiet(0.08, 3), quiet(0.01, 6), [True, False]),
        (quiet(0.08, 3), quiet(0.08, 3), [True, True]),
        (Run.of([1]), quiet(0.01, 6), [True, False]),
    ],
)
def test_the_advice_names_whose_launches_are_lacking(base, head, whose):
    more = reproduction.more_launches(base, head, 5)
    assert [more["base"] > 0, more["head"] > 0] == whose


def test_no_count_settles_a_change_on_the_tolerance():
    assert reproduction.more_launches(quiet(0.02, 6), quiet(0.02, 6, math.log(0.95)), 5) is None


@pytest.mark.parametrize(
    ("slower", "verdict", "low", "high"),
    [(0, "reproduced", 0.9, 1), (5.01, "reproduced", 0, 0.06), (15, "differs", 0.99, 1)],
)
def test_added_launches_settle_it_and_keep_the_error_rate(slower, verdict, low, high):
    assert low <= reproductions.verdicts(1000, slower, first=6, adds=True)[verdict] <= high


def test_an_equal_machine_is_reproduced_at_the_tolerance_that_a_run_supports():
    draw, found = random.Random(0), []
    for _ in range(500):
        base, head = (Run.of([math.exp(draw.gauss(0, 0.06)) for _ in range(n)]) for n in (8, 30))
        found.append(repeatability.verdict(base, head, repeatability.supported_percent(base)))
    assert 0.8 < found.count("reproduced") / len(found) < 0.99
