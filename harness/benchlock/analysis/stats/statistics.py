"""Summaries of repeated measurements."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from benchlock.analysis.cell_data import Series
from benchlock.analysis.stats.estimates import Estimate, Spread, student, welch
from benchlock.analysis.stats.repeatability import Run, change
from benchlock.records.metric import METRICS, Clock, Metric, Ratio

# A percentile is reported only from this many values.
P90_FROM = 10
P99_FROM = 100
# A trend must be significant at this level, since frequent false warnings are soon ignored.
TREND_LEVEL = 0.99


def mean_interval(values: Sequence[float], first: int | None = None) -> tuple[float, float] | None:
    """Return Student's 95% interval for the mean of independent values.

    If the spread of the `first` values decided how many there are, use Stein's two-stage interval.
    """
    if len(first_stage := values[:first]) < 2:
        return None
    error = statistics.stdev(first_stage) / math.sqrt(len(values))
    return Estimate(statistics.fmean(values), error, len(first_stage) - 1).interval()


def needed(first: Sequence[float], target_percent: float, limit: int) -> int:
    """Return the sample size that Stein's two-stage procedure asks for, given its first stage.

    Stopping at the first narrow interval instead would favour a spread that is small by luck.
    """
    half = student(len(first) - 1) * statistics.stdev(first) / statistics.fmean(first)
    return max(len(first), math.ceil(min(limit, (100 * half / target_percent) ** 2)))


def _launch_means(series: Series) -> list[float]:
    return [statistics.fmean(value for repeat in launch for value in repeat) for launch in series]


def _repeat_means(series: Series) -> list[float]:
    return [statistics.fmean(repeat) for launch in series for repeat in launch]


def summarize(name: str, clock: Clock, series: Series, first: int | None = None) -> Metric:
    """Summarize a metric. The interval rests on launch means, as repeats are not independent."""
    values = [value for launch in series for repeat in launch for value in repeat]
    means = _launch_means(series)
    mean = statistics.fmean(means)
    stdev = statistics.stdev(values) if len(values) > 1 else None
    unit = METRICS[name].unit
    over_launches = len(means) > 1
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
        ci95=mean_interval(means, first) if over_launches else mean_interval(_repeat_means(series)),
        launch_means=means,
        interval_over="launches" if over_launches else "repeats",
        p90=_percentile(values, 90) if unit == "ms" and len(values) >= P90_FROM else None,
        p99=_percentile(values, 99) if unit == "ms" and len(values) >= P99_FROM else None,
    )


def _percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def ratio(one: Series, other: Series) -> Ratio:
    """Return the ratio of two cells of one run, over their launches if both have several."""
    if min(len(one), len(other)) > 1:
        return _ratio(Spread.of(_launch_means(one)), Spread.of(_launch_means(other)), "launches")
    return _ratio(Spread.of(_repeat_means(one)), Spread.of(_repeat_means(other)), "repeats")


def ratio_of_summaries(one: Metric, other: Metric) -> Ratio:
    """Return the ratio of two separate runs. Over launches, its interval allows for drift."""
    if min(len(one.launch_means), len(other.launch_means)) > 1:
        estimate = change(Run.of_metric(other), Run.of_metric(one))
        low, high = map(math.exp, estimate.interval())
        return Ratio(ratio=math.exp(estimate.value), ci95=(low, high), interval_over="launches")

    def spread(metric: Metric) -> Spread:
        """Centre both sides on the arithmetic mean, since a geometric mean is always lower."""
        if len(metric.launch_means) > 1:
            return replace(Spread.of(metric.launch_means), mean=math.log(metric.mean))
        count = metric.n if metric.n and metric.cv is not None else 1
        return Spread(math.log(metric.mean), (metric.cv or 0) ** 2, count)

    return _ratio(spread(one), spread(other), "repeats")


def _ratio(one: Spread, other: Spread, over: Literal["launches", "repeats"]) -> Ratio:
    """Return the ratio of the geometric means, with Welch's interval on the logarithms."""
    interval = None
    if min(one.n, other.n) > 1:
        low, high = welch(other, one).interval()
        interval = math.exp(low), math.exp(high)
    return Ratio(ratio=math.exp(one.mean - other.mean), ci95=interval, interval_over=over)


def trend(rows: Sequence[Sequence[float]]) -> float | None:
    """Return the relative change along a row, if the least-squares slope is significant."""
    points = [
        (at - (len(row) - 1) / 2, value / mean - 1)
        for row in rows
        if (mean := statistics.fmean(row))
        for at, value in enumerate(row)
    ]
    degrees_of_freedom = len(points) - len(rows) - 1
    spread = sum(x * x for x, _ in points)
    if degrees_of_freedom < 1 or not spread:
        return None
    slope = sum(x * y for x, y in points) / spread
    error = math.sqrt(sum((y - slope * x) ** 2 for x, y in points) / degrees_of_freedom / spread)
    is_significant = abs(slope) > student(degrees_of_freedom, TREND_LEVEL) * error
    return slope * (max(map(len, rows)) - 1) if is_significant else None
