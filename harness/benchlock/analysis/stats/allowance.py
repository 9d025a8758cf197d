"""The allowance for drift, which every comparison of runs that were made apart includes.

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
from typing import Self

from benchlock.analysis.stats.estimates import Estimate, total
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


@dataclass(frozen=True)
class Run:
    """A summary of a cell's log launch means, in which `noise` and `drift` are variances."""

    mean: float
    noise: float
    drift: float
    """The drift that was seen, within this run or between the runs over time."""
    n: int
    runs: int = 0
    """The number of runs over time that it rests on, if there are at least two."""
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

    def grown(self, n: int) -> Self:
        return replace(self, n=max(self.n, n))

    @property
    def _assumption_weight(self) -> float:
        """Runs of one day may all share one drift, so only more days outweigh the assumption."""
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
        of_launches = Estimate(
            self.mean, math.sqrt(self.noise / self.n + assumed), degrees_of_freedom
        )
        of_runs = Estimate(0, math.sqrt(max(0, self.allowance - assumed)), self.runs)
        return total([of_launches, of_runs])


def change(base: Run, head: Run) -> Estimate:
    """Estimate the log ratio of two runs' machines, by Welch's method with the allowance."""
    return total([_informed(head, base).estimate(), -_informed(base, head).estimate()])


def _informed(run: Run, other: Run) -> Run:
    """Let a run take on the drift that the other saw, unless it had the better chance to see it."""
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
