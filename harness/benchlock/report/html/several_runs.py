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
from benchlock.report import history
from benchlock.report.changes import differences_table, direction, verdict
from benchlock.report.heading import engines_text, prebuilt_mark
from benchlock.report.history import facts_text, title_of, unit_of
from benchlock.report.html import charts
from benchlock.report.html.charts import EDGE, PLOT_HEIGHT, WIDTH, Bar, Chart, Drawing, Scale
from benchlock.report.html.speeds import INTERVALS, MOST_BARS
from benchlock.report.layout import Answer, labels

MOST_CHARTS = 12
MOST_POINTS = 60
MOST_CHANGES = 4


def series_through(results: Sequence[Result], past: Sequence[PastRun]) -> list[Series]:
    """Return the series of these results' tests that have several runs, largest change first."""
    named = {result.run_id: past_run(result, Path()) for result in results}
    keys = {test.key for run in named.values() for test in run.tests}
    runs = sorted(({run.id: run for run in past} | named).values(), key=lambda run: run.date)
    repeated = [one for one in series_of(runs) if one.test.key in keys and one.points[1:]]
    repeated.sort(key=lambda one: -abs(one.changes[-1].percent) if one.changes else 0)
    return repeated[:MOST_CHARTS]


def chart(series: Series, others: Sequence[Series]) -> Chart:
    """Draw the latest runs evenly spaced, since several are often made within minutes."""
    points = series.points
    first = max(0, len(points) - MOST_POINTS)
    title = f"Over time, {unit_of(series)}"
    about = f"{title_of(series, others)}. A point is a run. The axis does not start at 0."
    drawing = Drawing(title, about)
    drawing.y += 8
    means = [point.mean for point in points[first:]]
    rows = charts.ticks(0.97 * min(means), 1.03 * max(means))
    x = Scale(first - 0.5, len(points) - 0.5, 50, WIDTH - EDGE)
    y = Scale(rows[0], rows[-1], drawing.y + 8 + PLOT_HEIGHT, drawing.y + 8)
    for row in rows:
        drawing.line(x.start, y(row), x.end, y(row), "rule")
        drawing.label(x.start - 6, y(row) + 4, charts.tick_text(row), "end")
    drawing.label(x.start, y.start + 17, points[first].run.date[:10], "start")
    drawing.label(x.end, y.start + 17, points[-1].run.date[:10], "end")
    drawing.y = y.start + 22
    for start, end in itertools.pairwise([0, *(c.index for c in series.changes), len(points)]):
        if end > first:
            level = y(statistics.geometric_mean(point.mean for point in points[start:end]))
            drawing.line(x(start - 0.5), level, x(end - 0.5), level, "soft", stroke_width=1.5)
    for place, mean in enumerate(means, first):
        drawing.mark(x(place), y(mean), 0)
    changes = [change for change in series.changes if change.index > first][-MOST_CHANGES:]
    for number, change in enumerate(changes, 1):
        at = x(change.index - 0.5)
        drawing.line(at, y.start, at, y.end, stroke_dasharray="5 4")
        drawing.label(at, y.end - 3, str(number))
        date = points[change.index].run.date[:10]
        text = f"{number}: {change.percent:+.1f}% from {date}. {facts_text(change.also_changed)}"
        drawing.paragraph(text, WIDTH)
    return Chart(title, drawing.svg())


Opening = tuple[Answer, Chart]
# Fewer runs than this are compared with each other, and more are a series.
FEWEST_FOR_SERIES = 4
MOST_DETAILS = 4


def _as_series(results: Sequence[Result]) -> Opening | None:
    """Open with the history of a test, if all the runs are repetitions of it."""
    all_series = series_through(results, ())
    if not (whole := [series for series in all_series if len(series.points) == len(results)]):
        return None
    series = whole[0]
    (headline, *causes), *earlier = history.findings(series)
    details = [*causes, f"The test is {history.title_of(series, all_series)}."]
    details += map(" ".join, earlier)
    return Answer(headline, details[:MOST_DETAILS]), chart(series, all_series)


def _against_first(runs: Sequence[tuple[str, Result]]) -> Opening | None:
    """Open with the verdict of `compare` on each run against the first."""
    (base_name, base), *heads = runs
    verdicts = []
    bars = []
    for name, head in heads:
        pair = matching.compare(base, head)
        names = labels([cell.params for cell in head.cells]).rows if head.cells else []
        tests = {cell.id: " · ".join(row) for cell, row in zip(head.cells, names, strict=True)}
        if compared := [match for match in pair.cells if match.ratios]:
            verdicts.append(verdict(pair, base_name, name)[0])
        if len(heads) == 1:
            rows = (
                row for table in differences_table(pair.differences, "", "") for row in table.rows
            )
            verdicts += [f"{what}: from {old} to {new}" for what, old, new in rows][:MOST_DETAILS]
        for match in compared:
            for rate, ratio in match.ratios.items():
                parts = [name if heads[1:] else "", tests[match.cell]]
                parts.append(rate.removesuffix("_tok_s") if len(match.ratios) > 1 else "")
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


def of_runs(runs: Sequence[tuple[str, Result]]) -> Opening | None:
    """Return the opening for named runs, or None if they have nothing in common."""
    results = [result for _, result in runs]
    runs = [(name + prebuilt_mark(result), result) for name, result in runs]
    as_series = _as_series(results) if len(runs) >= FEWEST_FOR_SERIES else None
    return as_series or _against_first(runs)
