"""The charts of a test's speed from run to run, with the levels that `history` finds."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchlock.history.index import PastRun
from benchlock.history.recording import past_run
from benchlock.history.series import Series, series_of
from benchlock.records.result import Result
from benchlock.report.history import facts_text, title_of, unit_of
from benchlock.report.html import charts
from benchlock.report.html.charts import EDGE, PLOT_HEIGHT, WIDTH, Chart, Drawing, Scale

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
