"""Summaries of repeated measurements."""

import math
import statistics
from collections.abc import Sequence

from benchlock.spec.result import METRICS, Clock, Metric

# Fewer values than these say nothing about the percentile.
P90_FROM = 10
P99_FROM = 100


def mean_interval(values: Sequence[float], level: float = 0.95) -> tuple[float, float] | None:
    """Student's interval for the mean of independent values."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # slow to import, and not needed before a run's end

    t = float(stdtrit(len(values) - 1, (1 + level) / 2))
    half = t * statistics.stdev(values) / math.sqrt(len(values))
    mean = statistics.fmean(values)
    return mean - half, mean + half


def summarize(name: str, clock: Clock, launches: Sequence[Sequence[float]]) -> Metric:
    """Repeats in one process are not independent, so the interval rests on the launch means."""
    values = [value for launch in launches for value in launch]
    means = [statistics.fmean(launch) for launch in launches]
    mean = statistics.fmean(means)
    stdev = statistics.stdev(values) if len(values) > 1 else None
    unit = METRICS[name][0]
    return Metric(
        unit=unit,
        clock=clock,
        n=len(values),
        mean=mean,
        median=statistics.median(values),
        stdev=stdev,
        cv=stdev / mean if stdev is not None and mean else None,
        min=min(values),
        max=max(values),
        ci95=mean_interval(means if len(means) > 1 else values),
        interval_over="launches" if len(means) > 1 else "repeats",
        p90=_percentile(values, 90) if unit == "ms" and len(values) >= P90_FROM else None,
        p99=_percentile(values, 99) if unit == "ms" and len(values) >= P99_FROM else None,
    )


def _percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
