"""How precisely a run's launches give its speed, and when two runs have enough launches.

Launches that are close in time share the machine's slow drift. So a run's spread is split into
noise, which more launches average out, and drift, which they do not. Drift shows as a variance that
exceeds half the mean square successive difference of the launches (von Neumann's ratio).
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from benchlock.analysis.stats.estimates import Estimate, percent, student, total
from benchlock.manifest.params import FEWEST_LAUNCHES

Verdict = Literal["reproduced", "differs", "inconclusive"]
# Equivalence is shown by two one-sided tests (TOST) at 5% each, which is a 90% interval.
LEVEL = 0.90
# Testing after every launch would stop at a lucky moment, so stopping early takes a stricter level.
EARLY_LEVEL = 0.999
MOST_LAUNCHES = 30
MOST_ADVISED = 200
# Three launches in a row often rise or fall by chance.
FEWEST_FOR_DRIFT = 5
# Without drift, von Neumann's ratio has a standard error of about 1/sqrt(n). A shortfall of up to
# this many standard errors is taken for chance, not drift.
DRIFT_ALLOWANCE = 0.5
# A single launch shows no spread, so advice about it assumes a quiet machine's.
USUAL_NOISE = 0.02
# Once a run's own part is this small a share of the variance, further launches change little.
NEGLIGIBLE_SHARE = 0.1
# This normal quantile gives the equivalence test a power of 90% on an equal machine.
_POWER = statistics.NormalDist().inv_cdf(0.95)


@dataclass(frozen=True)
class Run:
    """A summary of a cell's log launch means, in which `noise` and `drift` are variances."""

    mean: float
    noise: float
    drift: float
    n: int

    @classmethod
    def of(cls, speeds: Sequence[float]) -> Self:
        """Summarize launch means, given in the order in which they ran."""
        logs = list(map(math.log, speeds))
        n = len(speeds)
        mean = statistics.fmean(logs)
        if n < 2:
            return cls(mean, USUAL_NOISE**2, 0, n)
        variance = sum((log - mean) ** 2 for log in logs) / (n - 1)
        steps = sum((b - a) ** 2 for a, b in itertools.pairwise(logs)) / (2 * (n - 1))
        excess = variance * (1 - DRIFT_ALLOWANCE / math.sqrt(n)) - steps
        drift = max(0, excess) if n >= FEWEST_FOR_DRIFT else 0
        return cls(mean, variance - drift, drift, n)

    def grown(self, n: int) -> Self:
        return replace(self, n=max(self.n, n))

    def estimate(self, other: "Run") -> Estimate:
        """Estimate the mean. A shorter run takes on the drift that a longer `other` has seen."""
        drift = max(self.drift, other.drift) if other.n >= self.n else self.drift
        return Estimate(self.mean, math.sqrt(self.noise / self.n + drift), self.n - 1)


def change(base: Run, head: Run) -> Estimate:
    """Estimate the log ratio of two runs. Without drift, this is Welch's t-test."""
    return total([head.estimate(base), -base.estimate(head)])


def _verdict(ratio: Estimate, tolerance_percent: float, level: float) -> Verdict:
    low, high = ratio.percents(level)
    if -tolerance_percent <= low and high <= tolerance_percent:
        return "reproduced"
    return "differs" if high < -tolerance_percent or low > tolerance_percent else "inconclusive"


def verdict(base: Run, head: Run, tolerance_percent: float, level: float = LEVEL) -> Verdict:
    if min(base.n, head.n) < FEWEST_LAUNCHES:
        return "inconclusive"
    return _verdict(change(base, head), tolerance_percent, level)


def is_open(base: Run, head: Run, tolerance_percent: float) -> bool:
    """Tell whether more launches of the head could still change the verdict."""
    if base.n < FEWEST_LAUNCHES or head.n >= MOST_LAUNCHES:
        return False
    if head.n < FEWEST_LAUNCHES:
        return True
    now = change(base, head)
    head_variance = head.noise / head.n + head.drift
    if _verdict(now, tolerance_percent, EARLY_LEVEL) != "inconclusive":
        return False
    if head.n >= 2 * FEWEST_FOR_DRIFT and head_variance <= NEGLIGIBLE_SHARE * now.error**2:
        return False
    # In the best case, the head's drift was chance and its mean moves anywhere in its interval.
    best = change(base, replace(head, drift=0, n=MOST_LAUNCHES))
    reach = student(head.n - 1) * math.sqrt(head_variance)
    nearest = max(-reach, min(reach, -best.value))
    ends = (replace(best, value=best.value + move) for move in (nearest, -reach, reach))
    return any(_verdict(end, tolerance_percent, LEVEL) != "inconclusive" for end in ends)


def supported_percent(run: Run) -> float | None:
    """Return the tolerance at which an equal machine nearly always reproduces this run."""
    if run.n < FEWEST_LAUNCHES:
        return None
    ratio = change(run, run.grown(MOST_LAUNCHES))
    return percent((student(ratio.degrees_of_freedom, LEVEL) + _POWER) * ratio.error)


def launches_for(run: Run, tolerance_percent: float) -> int | None:
    """Return the launches that would support a tolerance, or None if the drift is too large."""
    counts = range(max(run.n, FEWEST_LAUNCHES), MOST_ADVISED + 1)
    enough = (n for n in counts if (supported_percent(run.grown(n)) or 0) <= tolerance_percent)
    return next(enough, None)


def lacks_support(run: Run, tolerance_percent: float) -> bool:
    """Tell whether a publisher should add launches. A narrow spread of only a few may be luck."""
    supported = supported_percent(run)
    needed = tolerance_percent if run.n > FEWEST_FOR_DRIFT else tolerance_percent / 2
    return supported is None or supported > needed
