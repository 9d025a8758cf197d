"""The verdict on two runs, the tolerance that a run can claim, and when more launches help."""

import math
from dataclasses import replace
from typing import Literal

from benchlock.analysis.stats.allowance import FEWEST_FOR_DRIFT, Run, change
from benchlock.analysis.stats.estimates import Estimate, percent, student
from benchlock.manifest.params import FEWEST_LAUNCHES

Verdict = Literal["reproduced", "differs", "inconclusive"]
# Equivalence is shown by two one-sided tests (TOST) at 5% each, which is a 90% interval.
LEVEL = 0.90
# Testing after every launch would stop at a lucky moment, so stopping early takes a stricter level.
EARLY_LEVEL = 0.98
MOST_LAUNCHES = 30
MOST_ADVISED = 200
# A few launches may show far less noise than there is. A claim rests on this upper confidence
# bound of it: 2.1 times the standard deviation of three launches, or 1.14 times that of 30.
NOISE_CONFIDENCE = 0.8
# A claim spans this many standard errors: the interval's half-width, and the gap that an equal
# machine seldom passes. Simulation chose it for a power of 90% where the drift is largest.
CLAIM_ERRORS = 2.95


def verdict_of(ratio: Estimate, tolerance_percent: float, level: float = LEVEL) -> Verdict:
    """Say whether a log ratio's interval is inside the tolerance, outside it, or neither."""
    low, high = ratio.percents(level)
    if -tolerance_percent <= low and high <= tolerance_percent:
        return "reproduced"
    return "differs" if high < -tolerance_percent or low > tolerance_percent else "inconclusive"


def verdict(base: Run, head: Run, tolerance_percent: float) -> Verdict:
    if min(base.n, head.n) < FEWEST_LAUNCHES:
        return "inconclusive"
    return verdict_of(change(base, head), tolerance_percent)


def is_open(base: Run, head: Run, tolerance_percent: float) -> bool:
    """Tell whether more launches of the head could still change the verdict."""
    if base.n < FEWEST_LAUNCHES or head.n >= MOST_LAUNCHES:
        return False
    if head.n < FEWEST_LAUNCHES:
        return True
    # Further launches may move the head's mean this far.
    reach = student(head.n - 1) * math.sqrt(head.noise / head.n)
    now = change(base, head)
    if verdict_of(now, tolerance_percent) != "inconclusive":
        ends = (replace(now, value=now.value + move) for move in (-reach, reach))
        return any(verdict_of(e, tolerance_percent, EARLY_LEVEL) == "inconclusive" for e in ends)
    # In the best case, the head's drift was chance, and so was much of its noise.
    least_noise = head.noise / _noise_bound(head.n - 1) ** 4
    best = change(base, replace(head, noise=least_noise, drift=0, n=MOST_LAUNCHES))
    nearest = max(-reach, min(reach, -best.value))
    ends = (replace(best, value=best.value + move) for move in (nearest, -reach, reach))
    return any(verdict_of(end, tolerance_percent) != "inconclusive" for end in ends)


def _noise_bound(degrees_of_freedom: float) -> float:
    """Return the chi-squared upper confidence bound of a standard deviation, as a factor."""
    from scipy.special import chdtri

    return math.sqrt(degrees_of_freedom / chdtri(degrees_of_freedom, NOISE_CONFIDENCE))


def supported_percent(run: Run) -> float | None:
    """Return the tolerance at which an equal machine reproduces this run nine times in ten."""
    if run.n < FEWEST_LAUNCHES:
        return None
    stranger = Run(run.mean, run.noise, run.drift, MOST_LAUNCHES)
    error = change(run, stranger).error * _noise_bound(run.estimate().degrees_of_freedom)
    return percent(CLAIM_ERRORS * error)


def launches_for(run: Run, tolerance_percent: float) -> int | None:
    """Return the launches that would support a tolerance, or None if no number of them would."""

    def is_enough(count: int) -> bool:
        return (supported_percent(run.grown(count)) or 0) <= tolerance_percent

    counts = range(max(run.n, FEWEST_LAUNCHES), MOST_ADVISED + 1)
    return next(filter(is_enough, counts)) if is_enough(MOST_ADVISED) else None


def lacks_support(run: Run, tolerance_percent: float) -> bool:
    """Tell whether a publisher should add launches. A narrow spread of only a few may be luck."""
    supported = supported_percent(run)
    needed = tolerance_percent if run.n > FEWEST_FOR_DRIFT else tolerance_percent / 2
    return supported is None or supported > needed
