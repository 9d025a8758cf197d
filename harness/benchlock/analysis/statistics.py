"""Summaries of repeated measurements."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from benchlock.analysis.case import Series
from benchlock.spec.result import METRICS, Clock, Metric, Ratio

# Fewer values than these say nothing about the percentile.
P90_FROM = 10
P99_FROM = 100
# A warning that comes by chance more often than this is soon ignored.
TREND_LEVEL = 0.99


def _student(freedom: float, level: float) -> float:
    from scipy.special import stdtrit  # slow to import, and not needed before a run's end

    return float(stdtrit(freedom, (1 + level) / 2))


def mean_interval(values: Sequence[float], level: float = 0.95) -> tuple[float, float] | None:
    """Student's interval for the mean of independent values."""
    if len(values) < 2:
        return None
    half = _student(len(values) - 1, level) * statistics.stdev(values) / math.sqrt(len(values))
    mean = statistics.fmean(values)
    return mean - half, mean + half


def _launch_means(series: Series) -> list[float]:
    return [statistics.fmean(value for each in launch for value in each) for launch in series]


def _repeat_means(series: Series) -> list[float]:
    return [statistics.fmean(repeat) for launch in series for repeat in launch]


def summarize(name: str, clock: Clock, series: Series) -> Metric:
    """Repeats in one process are not independent, so the interval rests on the launch means."""
    values = [value for launch in series for repeat in launch for value in repeat]
    means = _launch_means(series)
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
        ci95=mean_interval(means if len(means) > 1 else _repeat_means(series)),
        interval_over="launches" if len(means) > 1 else "repeats",
        p90=_percentile(values, 90) if unit == "ms" and len(values) >= P90_FROM else None,
        p99=_percentile(values, 99) if unit == "ms" and len(values) >= P99_FROM else None,
    )


def _percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def ratio(one: Series, other: Series, level: float = 0.95) -> Ratio:
    """Of the geometric means, with Welch's interval on the logarithms."""
    over_launches = min(len(one), len(other)) > 1
    means = _launch_means if over_launches else _repeat_means
    sides = [list(map(math.log, means(series))) for series in (one, other)]
    change, interval = statistics.fmean(sides[0]) - statistics.fmean(sides[1]), None
    if min(map(len, sides)) > 1:
        parts = [(statistics.variance(side) / len(side), len(side) - 1) for side in sides]
        variance, half = sum(part for part, _ in parts), 0.0
        if spread := sum(part**2 / freedom for part, freedom in parts):
            half = _student(variance**2 / spread, level) * math.sqrt(variance)
        interval = math.exp(change - half), math.exp(change + half)
    over: Literal["launches", "repeats"] = "launches" if over_launches else "repeats"
    return Ratio(ratio=math.exp(change), ci95=interval, interval_over=over)


def trend(rows: Sequence[Sequence[float]]) -> float | None:
    """The relative change from a row's start to its end, if one line through all rows shows any."""
    points = [
        (at - (len(row) - 1) / 2, value / mean - 1)
        for row in rows
        if (mean := statistics.fmean(row))
        for at, value in enumerate(row)
    ]
    freedom, spread = len(points) - len(rows) - 1, sum(x * x for x, _ in points)
    if freedom < 1 or not spread:
        return None
    slope = sum(x * y for x, y in points) / spread
    error = math.sqrt(sum((y - slope * x) ** 2 for x, y in points) / freedom / spread)
    clear = abs(slope) > _student(freedom, TREND_LEVEL) * error
    return slope * (max(map(len, rows)) - 1) if clear else None
