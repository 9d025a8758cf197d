"""How well a run's launches fix its speed, and when two runs have launches enough.

Launches that are close in time share the machine's slow drift. So a run's spread is split into
noise, which more launches average out, and drift, which they do not. Drift shows as a spread that
is greater than the steps between neighbouring launches explain (von Neumann's ratio).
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
# Two one-sided tests at 5% each.
LEVEL = 0.90
# Looking after every launch would find a lucky moment. So only a far clearer verdict ends a cell.
EARLY_LEVEL = 0.999
MOST_LAUNCHES = 30
MOST_ADVISED = 200
# Three launches in a row often rise or fall by chance.
FEWEST_FOR_DRIFT = 5
# Without drift, the ratio varies by about 1/sqrt(n). This share of that is put down to chance.
CHANCE = 0.5
# Where one launch shows no spread, that of a quiet machine stands in for the advice.
USUAL_NOISE = 0.02
# Once a run's own part is this small a share of the variance, further launches change little.
NEGLIGIBLE_SHARE = 0.1
# With this margin, an equal machine's mean is near enough in nine runs of ten.
_POWER = statistics.NormalDist().inv_cdf(0.95)


@dataclass(frozen=True)
class Run:
    """Of the logarithms of a cell's launch means. `noise` and `drift` are variances."""

    mean: float
    noise: float
    drift: float
    n: int

    @classmethod
    def of(cls, speeds: Sequence[float]) -> Self:
        """They are in the order in which they ran."""
        logs, n = list(map(math.log, speeds)), len(speeds)
        mean = statistics.fmean(logs)
        if n < 2:
            return cls(mean, USUAL_NOISE**2, 0, n)
        spread = sum((each - mean) ** 2 for each in logs) / (n - 1)
        steps = sum((b - a) ** 2 for a, b in itertools.pairwise(logs)) / (2 * (n - 1))
        shown = spread * (1 - CHANCE / math.sqrt(n)) - steps if n >= FEWEST_FOR_DRIFT else 0
        return cls(mean, spread - max(0, shown), max(0, shown), n)

    def grown(self, n: int) -> Self:
        return replace(self, n=max(self.n, n))

    def estimate(self, other: "Run", sign: int = 1) -> Estimate:
        """A shorter run may have missed a drift that the longer one saw."""
        drift = max(self.drift, other.drift) if other.n >= self.n else self.drift
        return Estimate(sign * self.mean, math.sqrt(self.noise / self.n + drift), self.n - 1)


def change(base: Run, head: Run) -> Estimate:
    """Without drift, this is Welch's."""
    return total([head.estimate(base), base.estimate(head, -1)])


def _verdict(found: Estimate, tolerance_percent: float, level: float) -> Verdict:
    low, high = found.percents(level)
    if -tolerance_percent <= low and high <= tolerance_percent:
        return "reproduced"
    return "differs" if high < -tolerance_percent or low > tolerance_percent else "inconclusive"


def verdict(base: Run, head: Run, tolerance_percent: float, level: float = LEVEL) -> Verdict:
    if min(base.n, head.n) < FEWEST_LAUNCHES:
        return "inconclusive"
    return _verdict(change(base, head), tolerance_percent, level)


def is_open(base: Run, head: Run, tolerance_percent: float) -> bool:
    """Whether further launches of the head's can still settle it."""
    if base.n < FEWEST_LAUNCHES or head.n >= MOST_LAUNCHES:
        return False
    if head.n < FEWEST_LAUNCHES:
        return True
    now, own = change(base, head), head.noise / head.n + head.drift
    if _verdict(now, tolerance_percent, EARLY_LEVEL) != "inconclusive":
        return False
    if head.n >= 2 * FEWEST_FOR_DRIFT and own <= NEGLIGIBLE_SHARE * now.error**2:
        return False
    # At best its drift was chance, and its mean moves as far as it well may.
    best = change(base, replace(head, drift=0, n=MOST_LAUNCHES))
    reach = student(head.n - 1) * math.sqrt(own)
    nearest = max(-reach, min(reach, -best.value))
    ends = (replace(best, value=best.value + move) for move in (nearest, -reach, reach))
    return any(_verdict(each, tolerance_percent, LEVEL) != "inconclusive" for each in ends)


def supported_percent(run: Run) -> float | None:
    """The tolerance at which an equal machine, with added launches, is nearly always reproduced."""
    if run.n < FEWEST_LAUNCHES:
        return None
    found = change(run, run.grown(MOST_LAUNCHES))
    return percent((student(found.degrees_of_freedom, LEVEL) + _POWER) * found.error)


def launches_for(run: Run, tolerance_percent: float) -> int | None:
    """That would support it, if the spread stays as it is. Null where the drift is too large."""
    counts = range(max(run.n, FEWEST_LAUNCHES), MOST_ADVISED + 1)
    enough = (n for n in counts if (supported_percent(run.grown(n)) or 0) <= tolerance_percent)
    return next(enough, None)


def lacks_support(run: Run, tolerance_percent: float) -> bool:
    """Whether a publisher should add a launch. With few, a narrow spread may well be luck."""
    supported = supported_percent(run)
    needed = tolerance_percent if run.n > FEWEST_FOR_DRIFT else tolerance_percent / 2
    return supported is None or supported > needed
