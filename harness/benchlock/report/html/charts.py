"""SVG charts of bars, changes and curves.

No library draws them, since a site needs thousands in a minute. Each stands alone in light
colours, and takes a page's dark ones through its classes.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from benchlock.report.layout import shareable

# A chart is narrow enough that its text stays legible on a phone.
WIDTH = 420
EDGE = 14
# This is about the mean width of a character at the default font size.
CHARACTER = 6.9
INK = {"ink": "#1b1f24", "soft": "#57606a", "rule": "#d8dee4", "paper": "#ffffff"}
# This is Okabe and Ito's palette for the colour-blind. Series differ in shape too.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
SHAPES = (
    "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "m-4-4h8v8h-8z",
    "m0-5l5 9h-10z",
    "m0-5l5 5l-5 5l-5-5z",
    "m0 5l5-9h-10z",
)
_ROOT = {"xmlns": "http://www.w3.org/2000/svg", "role": "img"}
_ROOT |= {"font-size": "13", "font-family": "system-ui, sans-serif"}
Style = str | float
Interval = tuple[float, float] | None
PLOT_HEIGHT = 170
# Each verdict has the colour and shape of one series.
VERDICT_SERIES = {"unchanged": 0, "inconclusive": 1, "faster": 2, "slower": 3}
VERDICT_SERIES |= {"reproduced": 2, "differs": 3}
_SHADE = {"fill": COLOURS[3], "opacity": "0.25"}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    values: frozenset[float] = frozenset()
    """The lengths of a bar chart's bars, by which a chart of the same figures is known."""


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


class Drawing:
    """An SVG that is drawn from the top down. `y` is how far down it has come."""

    def __init__(self, title: str, subtitle: str) -> None:
        self._root = Element("svg", _ROOT)
        self._root.set("aria-label", shareable(f"{title}. {subtitle}"))
        self._paper = self.add("rect", "paper", width=WIDTH)
        self.y = 8.0
        self.paragraph(title, WIDTH, font_size=15, font_weight=600)
        self.paragraph(subtitle, WIDTH, "soft", font_size=12)
        self.y += 8

    def add(self, tag: str, ink: str | None = None, **attributes: Style) -> Element:
        if ink:
            attributes |= {"class": ink, "stroke" if tag == "line" else "fill": INK[ink]}
        texts = {
            k.replace("_", "-"): v if isinstance(v, str) else f"{v:.1f}".removesuffix(".0")
            for k, v in attributes.items()
        }
        return SubElement(self._root, tag, texts)

    def text(self, x: float, y: float, content: str, ink: str = "ink", **style: Style) -> None:
        self.add("text", ink, x=x, y=y, **style).text = shareable(content)

    def paragraph(
        self, content: str, room: float, ink: str = "ink", x: float = EDGE, **style: Style
    ) -> None:
        """Write wrapped text, and move `y` to its last line."""
        width = CHARACTER * float(style.get("font_size", 13)) / 13
        for line in textwrap.wrap(shareable(content), int((room - x - EDGE) / width), max_lines=3):
            self.y += 17
            self.text(x, self.y, line, ink, **style)

    def line(
        self, x1: float, y1: float, x2: float, y2: float, ink: str = "ink", **style: Style
    ) -> None:
        self.add("line", ink, x1=x1, y1=y1, x2=x2, y2=y2, **style)

    def label(self, x: float, y: float, content: str, anchor: str = "middle") -> None:
        self.text(x, y, content, "soft", text_anchor=anchor, font_size=12)

    def box(self, x: float, y: float, width: float, height: float, **style: Style) -> None:
        self.add("rect", None, x=x, y=y, width=width, height=height, **style)

    def whisker(self, low: float, high: float, y: float) -> None:
        self.line(low, y, high, y, stroke_width=1.5)
        for x in (low, high):
            self.line(x, y - 4, x, y + 4, stroke_width=1.5)

    def mark(self, x: float, y: float, series: int) -> None:
        self.add("path", d=f"M{x:.1f} {y:.1f}{SHAPES[series % len(SHAPES)]}", fill=colour(series))

    def svg(self) -> str:
        height = f"{self.y + EDGE:.0f}"
        self._paper.set("height", height)
        self._root.attrib.update(viewBox=f"0 0 {WIDTH} {height}", width=str(WIDTH), height=height)
        return tostring(self._root, encoding="unicode")


def colour(series: int) -> str:
    return COLOURS[series % len(COLOURS)]


@dataclass(frozen=True)
class Scale:
    """Maps values from `low` to `high` onto coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low or 1)
        return self.start + min(1, max(0, share)) * (self.end - self.start)


def ticks(low: float, high: float) -> list[float]:
    """Return round numbers for an axis, which reach past both ends."""
    rough = (high - low or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil((high or step) / step) + 1)]


def _caption(drawing: Drawing, bar: Bar) -> None:
    drawing.paragraph(bar.label, WIDTH - CHARACTER * (len(bar.text) + 3))
    drawing.text(WIDTH - EDGE, drawing.y, bar.text, text_anchor="end", font_weight=600)


def reach_of(rows: Sequence[Bar]) -> float:
    """Return the end of the bars' axis. A very wide interval is cut, or every bar would shrink."""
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
    return Chart(title, drawing.svg(), frozenset(bar.value for bar in rows))


def changes(title: str, subtitle: str, rows: Sequence[Bar], band: float) -> Chart:
    """Draw percentages around zero, over a shaded band of ±`band`."""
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
    """Draw lines over the axis `across`. `shaded` has the stretches in which a GPU throttled."""
    drawing = Drawing(title, subtitle)
    points = [point for line in lines for point in line.points]
    columns = ticks(0, max(point[0] for point in points))
    rows = ticks(0, max(limit, *(min(ci[1], 1.5 * y) if ci else y for _, y, ci in points)))
    x = Scale(0, columns[-1], 50, WIDTH - 2 * EDGE)
    y = Scale(0, rows[-1], drawing.y + 8 + PLOT_HEIGHT, drawing.y + 8)
    for start, end in shaded:
        drawing.box(x(start), y.end, max(2, x(end) - x(start)), PLOT_HEIGHT, **_SHADE)
    for row in rows:
        drawing.line(x.start, y(row), x.end, y(row), "rule")
        drawing.label(x.start - 6, y(row) + 4, tick_text(row), "end")
    for column in columns:
        drawing.label(x(column), y.start + 17, tick_text(column))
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


def tick_text(value: float) -> str:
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
