"""SVG charts of bars, changes and curves.

They are drawn without a plotting library, since a site needs thousands of them in a minute. Each
has light colours of its own, and CSS classes through which a page can give it dark ones.
"""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from benchlock.report.layout import shareable

# A chart is narrow enough that its text stays legible on a phone.
WIDTH = 420
EDGE = 14
# This is about the mean width of a character at the default font size.
CHARACTER_WIDTH = 6.9
INKS = {"ink": "#1b1f24", "soft": "#57606a", "rule": "#d8dee4", "paper": "#ffffff"}
# This is Okabe and Ito's palette for the _colour-blind. Series differ in shape too.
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
Point = tuple[float, float]
Interval = tuple[float, float] | None
PLOT_HEIGHT = 170
# Each verdict has the _colour and shape of one series.
VERDICT_SERIES = {"unchanged": 0, "inconclusive": 1, "faster": 2, "slower": 3}
VERDICT_SERIES |= {"reproduced": 2, "differs": 3}
_SHADE = {"fill": COLOURS[3], "opacity": "0.25"}


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    values: frozenset[float]
    """The values of a bar chart's bars. They show whether two charts hold the same figures."""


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


class Drawing:
    """An SVG image that is drawn from the top down. `y` is the lowest point drawn so far."""

    def __init__(self, title: str, subtitle: str) -> None:
        self._title = title
        self._root = Element("svg", _ROOT)
        self._root.set("aria-label", shareable(f"{title}. {subtitle}"))
        self._paper = self.add("rect", "paper", width=WIDTH)
        self.y = 8.0
        self.paragraph(title, font_size=15, font_weight=600)
        self.paragraph(subtitle, "soft", font_size=12)
        self.y += 8

    def add(self, tag: str, ink: str | None = None, **attributes: Style) -> Element:
        if ink:
            attributes |= {"class": ink, "stroke" if tag == "line" else "fill": INKS[ink]}
        texts = {
            k.replace("_", "-"): v if isinstance(v, str) else f"{v:.1f}".removesuffix(".0")
            for k, v in attributes.items()
        }
        return SubElement(self._root, tag, texts)

    def text(self, x: float, y: float, content: str, ink: str = "ink", **style: Style) -> None:
        self.add("text", ink, x=x, y=y, **style).text = shareable(content)

    def paragraph(
        self, content: str, ink: str = "ink", x: float = EDGE, end: float = WIDTH, **style: Style
    ) -> None:
        """Write text that is wrapped between `x` and `end`, and move `y` to its last line."""
        width = CHARACTER_WIDTH * float(style.get("font_size", 13)) / 13
        for line in textwrap.wrap(shareable(content), int((end - x - EDGE) / width), max_lines=3):
            self.y += 17
            self.text(x, self.y, line, ink, **style)

    def line(self, start: Point, end: Point, ink: str = "ink", **style: Style) -> None:
        self.add("line", ink, x1=start[0], y1=start[1], x2=end[0], y2=end[1], **style)

    def label(self, x: float, y: float, content: str, anchor: str = "middle") -> None:
        self.text(x, y, content, "soft", text_anchor=anchor, font_size=12)

    def box(self, x: float, y: float, width: float, height: float, **style: Style) -> None:
        self.add("rect", None, x=x, y=y, width=width, height=height, **style)

    def whisker(self, low: float, high: float, y: float) -> None:
        self.line((low, y), (high, y), stroke_width=1.5)
        for x in (low, high):
            self.line((x, y - 4), (x, y + 4), stroke_width=1.5)

    def mark(self, x: float, y: float, series: int) -> None:
        self.add("path", d=f"M{x:.1f} {y:.1f}{SHAPES[series % len(SHAPES)]}", fill=_colour(series))

    def polyline(self, points: Iterable[Point], series: int) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        stroke = {"stroke": _colour(series), "stroke_width": "2", "stroke_linejoin": "round"}
        self.add("polyline", None, points=path, fill="none", **stroke)

    def legend(self, series: int, content: str) -> None:
        self.mark(EDGE + 6, self.y + 12.5, series)
        self.paragraph(content, x=EDGE + 18)

    def axes(
        self, x_range: Point, x_labels: Mapping[float, str], x_title: str, y_ticks: Sequence[float]
    ) -> tuple[Scale, Scale]:
        """Draw the grid and the labels of a plot, and return the scales of its two axes."""
        x = Scale(*x_range, 50, WIDTH - 2 * EDGE)
        y = Scale(y_ticks[0], y_ticks[-1], self.y + 8 + PLOT_HEIGHT, self.y + 8)
        for tick in y_ticks:
            self.line((x.start, y(tick)), (x.end, y(tick)), "rule")
            self.label(x.start - 6, y(tick) + 4, _tick_text(tick), "end")
        for value, label in x_labels.items():
            self.label(x(value), y.start + 17, label)
        self.label((x.start + x.end) / 2, y.start + 35, x_title)
        self.y = y.start + 39
        return x, y

    def chart(self, values: Iterable[float] = ()) -> Chart:
        height = f"{self.y + EDGE:.0f}"
        self._paper.set("height", height)
        self._root.attrib.update(viewBox=f"0 0 {WIDTH} {height}", width=str(WIDTH), height=height)
        return Chart(self._title, tostring(self._root, encoding="unicode"), frozenset(values))


def _colour(series: int) -> str:
    return COLOURS[series % len(COLOURS)]


def ticks(low: float, high: float) -> list[float]:
    """Return round numbers for an axis, which reach past both ends."""
    rough = (high - low or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil((high or step) / step) + 1)]


def _caption(drawing: Drawing, bar: Bar) -> None:
    drawing.paragraph(bar.label, end=WIDTH - CHARACTER_WIDTH * (len(bar.text) + 3))
    drawing.text(WIDTH - EDGE, drawing.y, bar.text, text_anchor="end", font_weight=600)


def axis_end(figures: Iterable[tuple[float, Interval]]) -> float:
    """Return where an axis ends. A very wide interval is cut off, or it would dwarf the values."""
    return max(min(interval[1], 1.5 * value) if interval else value for value, interval in figures)


def bars(title: str, subtitle: str, rows: Sequence[Bar], end: float = 0) -> Chart:
    """Draw horizontal bars on an axis that reaches at least to `end`."""
    drawing = Drawing(title, subtitle)
    end = max(end, axis_end((bar.value, bar.interval) for bar in rows))
    x = Scale(0, end, EDGE, WIDTH - EDGE)
    for bar in rows:
        _caption(drawing, bar)
        middle = drawing.y + 12
        drawing.line((x.start, middle), (x.end, middle), "rule")
        drawing.box(x.start, middle - 6, x(bar.value) - x.start, 12, rx=2, fill=_colour(bar.series))
        if bar.interval:
            drawing.whisker(x(bar.interval[0]), x(bar.interval[1]), middle)
        drawing.y += 22
    return drawing.chart(bar.value for bar in rows)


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
        drawing.line((x.start, middle), (x.end, middle), "rule")
        drawing.line((x(0), middle - 8), (x(0), middle + 8), "soft")
        if bar.interval:
            drawing.whisker(x(bar.interval[0]), x(bar.interval[1]), middle)
        drawing.mark(x(bar.value), middle, bar.series)
        drawing.y += 26
    drawing.y += 14
    for mark in marks:
        drawing.label(x(mark), drawing.y, f"{mark:+g}%" if mark else "0")
    return drawing.chart()


def curves(
    title: str,
    subtitle: str,
    x_title: str,
    lines: Sequence[Curve],
    throttled: Sequence[tuple[float, float]] = (),
    limit: float = 0,
) -> Chart:
    """Draw curves, with a dashed line at `limit` and a shade wherever a GPU was throttled."""
    drawing = Drawing(title, subtitle)
    points = [point for line in lines for point in line.points]
    x_ticks = {tick: _tick_text(tick) for tick in ticks(0, max(point[0] for point in points))}
    y_ticks = ticks(0, max(limit, axis_end(point[1:] for point in points)))
    x, y = drawing.axes((0, max(x_ticks)), x_ticks, x_title, y_ticks)
    for start, end in throttled:
        drawing.box(x(start), y.end, max(2, x(end) - x(start)), PLOT_HEIGHT, **_SHADE)
    if limit:
        drawing.line((x.start, y(limit)), (x.end, y(limit)), stroke_dasharray="5 4")
    for series, line in enumerate(lines):
        drawing.polyline(((x(at), y(value)) for at, value, _ in line.points), series)
        # A lone sensor's trace has no label, and needs no marks to be told apart.
        if not line.label:
            continue
        for at, value, interval in line.points[:: 1 + len(line.points) // 16]:
            if interval:
                drawing.line((x(at), y(interval[0])), (x(at), y(interval[1])), stroke_width=1.5)
            drawing.mark(x(at), y(value), series)
        drawing.legend(series, line.label)
    if throttled:
        drawing.box(EDGE, drawing.y + 6, 12, 12, **_SHADE)
        drawing.paragraph("throttled", x=EDGE + 18)
    return drawing.chart()


def _tick_text(value: float) -> str:
    return f"{value / 1000:.4g}k" if abs(value) >= 10_000 else f"{value:.4g}"
