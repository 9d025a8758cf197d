"""The parts of a page that compare several runs: its opening answer, and speed over time."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchlock.analysis.compare import matching
from benchlock.history.index import PastRun
from benchlock.history.recording import past_run
from benchlock.history.series import Series, series_of
from benchlock.records.result import Result
from benchlock.report.changes import verdict
from benchlock.report.heading import engines_text, prebuilt_mark
from benchlock.report.history import facts_text, findings, title_of, unit_of
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart, Drawing
from benchlock.report.html.speeds import INTERVALS, MOST_BARS
from benchlock.report.layout import Answer, cell_names
from benchlock.report.tables import direction, phase_of
from benchlock.report.verdicts import FACT_TITLES

_MOST_CHARTS = 12
_MOST_POINTS = 60
_MOST_CHANGES = 4
Opening = tuple[Answer, Chart]
"""The answer and the chart with which a page begins."""
# From this many runs on, a page opens with their history, not with a comparison.
_FEWEST_FOR_SERIES = 4
_MOST_DETAILS = 4


def repeated_tests(results: Sequence[Result], past: Sequence[PastRun]) -> list[Series]:
    """Return the history of each test of these results that has one, largest change first."""
    named = {result.run_id: past_run(result, Path()) for result in results}
    keys = {test.key for run in named.values() for test in run.tests}
    runs = sorted(({run.id: run for run in past} | named).values(), key=lambda run: run.date)
    repeated = [s for s in series_of(runs) if s.test.key in keys and len(s.points) > 1]
    repeated.sort(key=lambda series: -abs(series.changes[-1].percent) if series.changes else 0)
    return repeated[:_MOST_CHARTS]


def history_chart(series: Series, others: Sequence[Series]) -> Chart:
    """Draw a test's speed in its latest runs. They are evenly spaced, whatever their dates."""
    points = series.points
    first = max(0, len(points) - _MOST_POINTS)
    about = f"{title_of(series, others)}. A point is a run. The axis does not start at 0."
    drawing = Drawing(f"Over time, {unit_of(series)}", about)
    drawing.y += 8
    means = [point.mean for point in points[first:]]
    dates = f"runs from {points[first].run.date[:10]} to {points[-1].run.date[:10]}"
    y_ticks = charts.ticks(0.97 * min(means), 1.03 * max(means))
    x, y = drawing.axes((first - 0.5, len(points) - 0.5), {}, dates, y_ticks)
    for start, end in itertools.pairwise([0, *(c.index for c in series.changes), len(points)]):
        if end > first:
            level = y(statistics.geometric_mean(point.mean for point in points[start:end]))
            drawing.line((x(start - 0.5), level), (x(end - 0.5), level), "soft", stroke_width=1.5)
    for place, mean in enumerate(means, first):
        drawing.mark(x(place), y(mean), 0)
    changes = [change for change in series.changes if change.index > first][-_MOST_CHANGES:]
    for number, change in enumerate(changes, 1):
        at = x(change.index - 0.5)
        drawing.line((at, y.start), (at, y.end), stroke_dasharray="5 4")
        drawing.label(at, y.end - 3, str(number))
        date = points[change.index].run.date[:10]
        text = f"{number}: {change.percent:+.1f}% from {date}. {facts_text(change.also_changed)}"
        drawing.paragraph(text)
    return drawing.chart()


def _history_opening(results: Sequence[Result]) -> Opening | None:
    """Open with the history of a test, if all the runs are repetitions of it."""
    all_series = repeated_tests(results, ())
    if not (whole := [series for series in all_series if len(series.points) == len(results)]):
        return None
    series = whole[0]
    (headline, *causes), *earlier = findings(series)
    details = [*causes, f"The test is {title_of(series, all_series)}."]
    details += map(" ".join, earlier)
    return Answer(headline, details[:_MOST_DETAILS]), history_chart(series, all_series)


def _comparison_opening(runs: Sequence[tuple[str, Result]]) -> Opening | None:
    """Open with the verdict of `compare` on each run against the first."""
    (base_name, base), *heads = runs
    verdicts = []
    bars = []
    for name, head in heads:
        pair = matching.compare(base, head)
        names = cell_names([cell.params for cell in head.cells])
        tests = {cell.id: test for cell, test in zip(head.cells, names, strict=True)}
        if compared := [match for match in pair.cells if match.ratios]:
            verdicts.append(verdict(pair, base_name, name)[0])
        if len(heads) == 1:
            for fact in pair.differences[:_MOST_DETAILS]:
                title = FACT_TITLES.get(fact.what, fact.what)
                verdicts.append(f"{title}: from {fact.base} to {fact.head}")
        for match in compared:
            for rate, ratio in match.ratios.items():
                parts = [name if heads[1:] else "", tests[match.cell]]
                parts.append(phase_of(rate) if len(match.ratios) > 1 else "")
                low, high = (100 * (end - 1) for end in ratio.ci95 or (1, 1))
                series = charts.VERDICT_SERIES[direction(ratio) or "unchanged"]
                label = " · ".join(filter(None, parts))
                interval = (low, high) if ratio.ci95 else None
                text = f"{ratio.ratio - 1:+.1%}"
                bars.append(Bar(label, 100 * (ratio.ratio - 1), interval, text, series))
    if not bars:
        return None
    about = INTERVALS
    if len(runs) == 2:
        about += "".join(f" {name}: {engines_text(result)}." for name, result in runs)
    if len(bars) > MOST_BARS:
        about = f"These are the first {MOST_BARS} of {len(bars)}. {about}"
    chart = charts.changes(f"Change in speed from {base_name}", about, bars[:MOST_BARS], 0)
    return Answer(verdicts[0], verdicts[1:]), chart


def opening(runs: Sequence[tuple[str, Result]]) -> Opening | None:
    """Return the opening for named runs, or None if they have nothing in common."""
    results = [result for _, result in runs]
    runs = [(name + prebuilt_mark(result), result) for name, result in runs]
    as_series = _history_opening(results) if len(runs) >= _FEWEST_FOR_SERIES else None
    return as_series or _comparison_opening(runs)
