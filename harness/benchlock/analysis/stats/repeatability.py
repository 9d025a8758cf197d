"""Whether two separate runs agree within a tolerance, given their noise and the machine's drift.

A machine's speed wanders over minutes to days. The launches of one run share that drift, so their
spread does not show it, and more of them do not average it out. It is assumed to be in proportion
to the noise between the launches, until runs that were made at other times show its real size.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal, Self

from benchlock.analysis.stats.estimates import Estimate, percent, student, total
from benchlock.manifest.params import FEWEST_LAUNCHES
from benchlock.records.metric import DatedRun, Metric

# The drift's standard deviation is assumed to be this many times the noise's. With the error of
# estimating the noise, that covers a drift of 1.5 times: see benchmarks/reproductions.py.
DRIFT_PER_NOISE = 1.8
# Against the evidence of other runs, the assumption weighs as much as this many days of them.
ASSUMPTION_DAYS = 2
# Three launches in a row often rise or fall by chance.
FEWEST_FOR_DRIFT = 5
# Without drift, von Neumann's ratio has a standard error of about 1/sqrt(n). A shortfall of up to
# this many standard errors is taken for chance.
CHANCE_ERRORS = 0.5
# A single launch shows no spread, so advice about it assumes a quiet machine's.
USUAL_NOISE = 0.02
# By chance, one in twenty runs of three launches has over this many times the true variance.
NOISIER_RATIO = 3
# A run this many standard deviations from the others met an accident, such as another program.
OUTLIER_DEVIATIONS = 5
# This factor turns a median absolute deviation into the standard deviation of a normal variable.
_MAD_TO_STDEV = 1.4826
Verdict = Literal["reproduced", "differs", "inconclusive"]
# Equivalence is shown by two one-sided tests (TOST) at 5% each, which is a 90% interval.
LEVEL = 0.90
# Testing after every launch would stop at a lucky moment, so stopping early takes a stricter level.
EARLY_LEVEL = 0.98
# A run stops adding launches of a test at this number.
MOST_LAUNCHES = 30
# Advice never asks for more launches than this.
MOST_ADVISED = 200
# A few launches may show far less noise than there is. A claim rests on this upper confidence
# bound of it: 2.1 times the standard deviation of three launches, or 1.14 times that of 30.
NOISE_CONFIDENCE = 0.8
# A run claims a tolerance of this many standard errors: the interval's half-width, plus the gap
# that an equal machine seldom exceeds. In simulation it gives a power of 90% at the largest drift.
CLAIM_ERRORS = 2.95


@dataclass(frozen=True)
class Run:
    """A summary of a cell's log launch means, in which `noise` and `drift` are variances."""

    mean: float
    noise: float
    drift: float
    """The drift that was seen, within this run or between the runs over time."""
    n: int
    runs: int = 0
    """The number of runs from other times that show the drift, if there are at least two."""
    days: float = 0
    """The days that those runs span, counting at most one from each run to the next."""
    other_degrees_of_freedom: int = 0
    """What the other runs' launches add to the degrees of freedom of `noise`."""

    @classmethod
    def of(cls, speeds: Sequence[float], over_time: Sequence[DatedRun] = ()) -> Self:
        """Summarize launch means, given in the order in which they ran.

        Drift within the run shows as a variance that exceeds half the mean square successive
        difference of its launches (von Neumann's ratio).
        """
        logs = list(map(math.log, speeds))
        n = len(logs)
        mean = sum(logs) / n
        if n < 2:
            return cls(mean, USUAL_NOISE**2, 0, n)
        variance = sum((log - mean) ** 2 for log in logs) / (n - 1)
        steps = sum((b - a) ** 2 for a, b in itertools.pairwise(logs)) / (2 * (n - 1))
        excess = variance * (1 - CHANCE_ERRORS / math.sqrt(n)) - steps
        drift = max(0, excess) if n >= FEWEST_FOR_DRIFT else 0
        alone = cls(mean, variance - drift, drift, n)
        return alone._with_evidence(over_time) if len(over_time) > 1 else alone

    @classmethod
    def of_metric(cls, metric: Metric) -> Self:
        return cls.of(metric.launch_means, metric.runs_over_time)

    def _with_evidence(self, over_time: Sequence[DatedRun]) -> Self:
        """Add the variance between runs, as in a one-way random-effects model."""
        runs = [Run.of(run.launch_means) for run in over_time]
        others = [run for run in runs if run != self]
        added = sum(run.n - 1 for run in others)
        every: list[Run] = [self, *others]
        pooled = sum(run.noise * (run.n - 1) for run in every) / (added + self.n - 1)
        between = statistics.variance(run.mean for run in runs)
        between -= statistics.fmean(pooled / run.n for run in runs)
        dates = sorted(run.created_at for run in over_time)
        return replace(
            self,
            # A quiet past does not excuse a run that is noisy now.
            noise=self.noise if self.noise > NOISIER_RATIO * pooled else pooled,
            drift=max(self.drift, between),
            runs=len(runs),
            days=sum(min(1, (b - a) / timedelta(days=1)) for a, b in itertools.pairwise(dates)),
            other_degrees_of_freedom=added,
        )

    def with_launches(self, n: int) -> Self:
        return replace(self, n=max(self.n, n))

    @property
    def _assumption_weight(self) -> float:
        """The weight of the assumed drift, which only runs from further days can lower."""
        return ASSUMPTION_DAYS / (ASSUMPTION_DAYS + self.days)

    @property
    def allowance(self) -> float:
        """The variance that is allowed for drift. It is never less than the drift that was seen."""
        shortfall = max(0, DRIFT_PER_NOISE**2 * self.noise - self.drift)
        return self.drift + self._assumption_weight * shortfall

    def estimate(self) -> Estimate:
        """Estimate the log of the machine's usual speed, with the allowance in its error."""
        degrees_of_freedom = self.n - 1 + self.other_degrees_of_freedom
        if not self.runs:
            error = math.sqrt(self.noise / self.n + self.allowance)
            return Estimate(self.mean, error, degrees_of_freedom)
        assumed = self._assumption_weight * DRIFT_PER_NOISE**2 * self.noise
        error = math.sqrt(self.noise / self.n + assumed)
        of_runs = Estimate(0, math.sqrt(max(0, self.allowance - assumed)), self.runs)
        return total([Estimate(self.mean, error, degrees_of_freedom), of_runs])


def change(base: Run, head: Run) -> Estimate:
    """Estimate the log ratio of two runs' speeds, by Welch's method with an allowance for drift."""
    return total([_with_drift_of(head, base).estimate(), -_with_drift_of(base, head).estimate()])


def _with_drift_of(run: Run, other: Run) -> Run:
    """Give a run the larger drift that the other run saw, unless it has more evidence itself."""
    if other.drift <= run.drift or (run.runs, run.n) > (other.runs, other.n):
        return run
    return replace(run, drift=other.drift, runs=other.runs)


def without_accidents(history: Sequence[DatedRun]) -> list[DatedRun]:
    """Return a machine's earlier runs, less those that are outliers by the modified Z-score."""
    runs = [Run.of(run.launch_means) for run in history]
    if len(runs) < 3:
        return list(history)
    middle = statistics.median(run.mean for run in runs)
    gaps = [abs(run.mean - middle) for run in runs]
    assumed = statistics.median(math.sqrt(run.allowance + run.noise / run.n) for run in runs)
    limit = OUTLIER_DEVIATIONS * max(_MAD_TO_STDEV * statistics.median(gaps), assumed)
    return [run for run, gap in zip(history, gaps, strict=True) if gap <= limit]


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
        return (supported_percent(run.with_launches(count)) or 0) <= tolerance_percent

    counts = range(max(run.n, FEWEST_LAUNCHES), MOST_ADVISED + 1)
    return next(filter(is_enough, counts)) if is_enough(MOST_ADVISED) else None


def lacks_support(run: Run, tolerance_percent: float) -> bool:
    """Return whether a run needs more launches before it can claim this tolerance.

    A few launches may agree closely by luck, so they are never enough.
    """
    return run.n <= FEWEST_FOR_DRIFT or (supported_percent(run) or 0) > tolerance_percent
