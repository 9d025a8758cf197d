"""The three kinds of chart. No library draws them, as a site needs thousands in a minute."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchlock.report.html.drawing import CHARACTER, EDGE, WIDTH, Drawing, Scale, colour, ticks

Interval = tuple[float, float] | None
PLOT_HEIGHT = 170
# Each verdict's colour and shape.
VERDICT_SERIES = {"unchanged": 0, "inconclusive": 1, "faster": 2, "slower": 3}
VERDICT_SERIES |= {"reproduced": 2, "differs": 3}
_SHADE = {"fill": colour(3), "opacity": "0.25"}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    interval: Interval
    text: str
    series: int = 0


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[float, float, Interval]]


def _caption(drawing: Drawing, bar: Bar) -> None:
    drawing.paragraph(bar.label, WIDTH - CHARACTER * (len(bar.text) + 3))
    drawing.text(WIDTH - EDGE, drawing.y, bar.text, text_anchor="end", font_weight=600)


def reach_of(rows: Sequence[Bar]) -> float:
    """A wild interval is cut at the edge, or it would shrink every bar."""
    return max(min(bar.interval[1], 1.5 * bar.value) if bar.interval else bar.value for bar in rows)


def bars(title: str, subtitle: str, rows: Sequence[Bar], most: float) -> Chart:
    drawing = Drawing(title, subtitle)
    x = Scale(0, most, EDGE, WIDTH - EDGE)
    for bar in rows:
        _caption(drawing, bar)
        drawing.line(EDGE, drawing.y + 12, WIDTH - EDGE, drawing.y + 12, "rule")
        drawing.box(EDGE, drawing.y + 6, x(bar.value) - EDGE, 12, rx=2, fill=colour(bar.series))
        if bar.interval:
            drawing.whisker(x(bar.interval[0]), x(bar.interval[1]), drawing.y + 12)
        drawing.y += 22
    return Chart(title, drawing.svg())


def changes(title: str, subtitle: str, rows: Sequence[Bar], band: float) -> Chart:
    """Percentages around zero, over a band of ± so much."""
    drawing = Drawing(title, subtitle)
    ends = [-1.5 * band, 1.5 * band, *(end for bar in rows for end in bar.interval or (bar.value,))]
    marks = ticks(min(ends), max(ends))
    x = Scale(marks[0], marks[-1], 2 * EDGE, WIDTH - 2 * EDGE)
    for bar in rows:
        _caption(drawing, bar)
        middle = drawing.y + 14
        drawing.add("rect", "rule", x=x(-band), y=middle - 8, width=x(band) - x(-band), height=16)
        drawing.line(x.start, middle, x.end, middle, "rule")
        drawing.line(x(0), middle - 8, x(0), middle + 8, "soft")
        if bar.interval:
            drawing.whisker(x(bar.interval[0]), x(bar.interval[1]), middle)
        drawing.mark(x(bar.value), middle, bar.series)
        drawing.y += 26
    drawing.y += 14
    for mark in marks:
        drawing.label(x(mark), drawing.y, f"{mark:+g}%" if mark else "0")
    return Chart(title, drawing.svg())


def curves(
    title: str,
    subtitle: str,
    across: str,
    lines: Sequence[Curve],
    shaded: Sequence[tuple[float, float]] = (),
    limit: float = 0,
) -> Chart:
    """`shaded` are the stretches in which the card was throttled."""
    drawing = Drawing(title, subtitle)
    points = [point for line in lines for point in line.points]
    columns = ticks(0, max(point[0] for point in points))
    rows = ticks(0, max(limit, *(min(each[1], 1.5 * y) if each else y for _, y, each in points)))
    x = Scale(0, columns[-1], 50, WIDTH - 2 * EDGE)
    y = Scale(0, rows[-1], drawing.y + 8 + PLOT_HEIGHT, drawing.y + 8)
    for start, end in shaded:
        drawing.box(x(start), y.end, max(2, x(end) - x(start)), PLOT_HEIGHT, **_SHADE)
    for row in rows:
        drawing.line(x.start, y(row), x.end, y(row), "rule")
        drawing.label(x.start - 6, y(row) + 4, _tick_text(row), "end")
    for column in columns:
        drawing.label(x(column), y.start + 17, _tick_text(column))
    if limit:
        drawing.line(x.start, y(limit), x.end, y(limit), stroke_dasharray="5 4")
    drawing.y = y.start + 35
    drawing.label((x.start + x.end) / 2, drawing.y, across)
    drawing.y += 4
    for series, line in enumerate(lines):
        _curve(drawing, line, series, x, y)
    if shaded:
        drawing.box(EDGE, drawing.y + 6, 12, 12, **_SHADE)
        drawing.paragraph("throttled", WIDTH, x=EDGE + 18)
    return Chart(title, drawing.svg())


def _tick_text(value: float) -> str:
    return f"{value / 1000:.4g}k" if abs(value) >= 10_000 else f"{value:.4g}"


def _curve(drawing: Drawing, line: Curve, series: int, x: Scale, y: Scale) -> None:
    path = " ".join(f"{x(at):.1f},{y(value):.1f}" for at, value, _ in line.points)
    stroke = {"stroke": colour(series), "stroke_width": "2", "stroke_linejoin": "round"}
    drawing.add("polyline", None, points=path, fill="none", **stroke)
    # A lone trace needs no shape to be told apart.
    for at, value, interval in line.points[:: 1 + len(line.points) // 16] if line.label else ():
        if interval:
            drawing.line(x(at), y(interval[0]), x(at), y(interval[1]), stroke_width=1.5)
        drawing.mark(x(at), y(value), series)
    if line.label:
        drawing.mark(EDGE + 6, drawing.y + 12.5, series)
        drawing.paragraph(line.label, WIDTH, x=EDGE + 18)
