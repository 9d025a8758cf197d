"""The charts that show one run by itself: its verdicts, conversations, quality and sensors."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchlock.analysis.checks.gpu_checks import THROTTLES
from benchlock.base.units import SECOND
from benchlock.records.comparison import PairedChange, RepeatedChange, Reproduction
from benchlock.records.result import Cell, Result
from benchlock.records.samples import Entry, Reading
from benchlock.report.answer import MOST_CHOICES, full_name, names_of
from benchlock.report.changes import signed
from benchlock.report.choices import Choice, Row, choices
from benchlock.report.heading import engines_text, machine, prebuilt_mark, side_text, when
from benchlock.report.html import charts
from benchlock.report.html.charts import EDGE, WIDTH, Bar, Chart, Curve, Drawing, Scale
from benchlock.report.html.speeds import INTERVALS, MOST_BARS, curve_charts
from benchlock.report.layout import consecutive, labels
from benchlock.report.tables import SMALLEST_KLD, figure

# These are the series of the rows on the frontier and off it.
ON = 0
OFF = 1
# Readings are averaged into about one bucket for each unit of a chart's width.
BUCKETS = 300
_SENSORS = {"power_w": "Power, W", "clock_mhz": "Clock, MHz", "temperature_c": "Temperature, °C"}


def _subject(result: Result) -> str:
    return f"{engines_text(result)}{prebuilt_mark(result)} on {machine(result)}{when(result)}"


def _change_bars(result: Result, changes: Sequence[PairedChange | RepeatedChange]) -> list[Bar]:
    params = {cell.id: cell.params for cell in result.cells}
    names = labels([params[change.cell] for change in changes]).rows if changes else []
    bars = []
    for name, change in zip(names, changes, strict=True):
        if (percent := change.change_percent) is not None:
            text = f"{signed(percent)}, {change.verdict}"
            series = charts.VERDICT_SERIES[change.verdict]
            bars.append(Bar(" · ".join(name), percent, change.ci_percent, text, series))
    return bars


def verdicts(result: Result) -> Iterator[Chart]:
    """Draw the changes that a reproduction or an A/B found."""
    repeat = result.comparison
    if isinstance(repeat, Reproduction) and (rows := _change_bars(result, repeat.cells)):
        name = "Against the publisher's run" if repeat.same_hardware else "Against other hardware"
        about = f"{_subject(result)}. 90% intervals; the band is ±{repeat.tolerance_percent:g}%."
        yield charts.changes(name, about, rows, repeat.tolerance_percent)
    if not (ab := result.ab):
        return
    sides = " against ".join(side_text(side) for side in reversed(ab.sides.values()))
    about = f"{sides}; {_subject(result)}. 95% intervals; the band is ±{ab.margin_percent:g}%."
    for control, name in ((False, "Targets"), (True, "Controls, which must not move")):
        if rows := _change_bars(result, [c for c in ab.cells if c.control == control]):
            yield charts.changes(name, about, rows, ab.margin_percent)


def _stage_curve(label: str, cell: Cell, name: str, by_turn: bool) -> Curve:
    # Generated conversations are all alike, so each of their turns is one depth.
    stages = cell.by_depth if cell.params.prompt and not by_turn else cell.by_turn
    points = [
        (stage.at if by_turn else stage.prompt_tokens or stage.at, metric.mean, metric.ci95)
        for stage in stages
        if (metric := stage.metrics.get(name))
    ]
    return Curve(label, points)


def conversations(result: Result) -> Iterator[Chart]:
    """Draw how conversations change from turn to turn, and with the length of their history."""
    if not (cells := [cell for cell in result.cells if cell.status == "ok" and cell.by_turn]):
        return
    names = [" · ".join(row) for row in labels([cell.params for cell in cells]).rows]
    for title, metric, by_turn in (
        ("Time to first token by turn, ms", "ttft_ms", True),
        ("Prompt reused by turn, %", "cache_reuse_percent", True),
        ("Time to first token by depth, ms", "ttft_ms", False),
        ("Decode by depth, tok/s", "decode_tok_s", False),
    ):
        curves = (_stage_curve(*pair, metric, by_turn) for pair in zip(names, cells, strict=True))
        lines = [curve for curve in curves if curve.points]
        across = "turn" if by_turn else "prompt tokens"
        yield from curve_charts(title, f"{_subject(result)}. {INTERVALS}", across, lines)


def _decades(kld: float | None) -> float:
    return math.log10(max(kld or 0, SMALLEST_KLD))


def _axes(drawing: Drawing, rows: list[Row]) -> tuple[Scale, Scale]:
    losses = [_decades(row.kld) for row in rows]
    columns = range(math.floor(min(losses) - 0.1), math.ceil(max(losses) + 0.1) + 1)
    speeds = charts.ticks(
        0, max(min((r.speed.ci95 or (0, 0))[1], 1.5 * r.speed.mean) or r.speed.mean for r in rows)
    )
    x = Scale(columns[0], columns[-1], 50, WIDTH - 2 * EDGE)
    y = Scale(0, speeds[-1], drawing.y + 8 + charts.PLOT_HEIGHT, drawing.y + 8)
    for speed in speeds:
        drawing.line(x.start, y(speed), x.end, y(speed), "rule")
        drawing.label(x.start - 6, y(speed) + 4, f"{speed:g}", "end")
    for column in columns:
        drawing.label(x(column), y.start + 17, f"{10.0**column:.{max(0, -column)}f}")
    drawing.y = y.start + 35
    drawing.label((x.start + x.end) / 2, drawing.y, "KLD: further left is closer to the reference")
    drawing.y += 4
    return x, y


def _frontier_chart(choice: Choice, where: str) -> Chart:
    title = f"Speed against quality, {choice.rate.removesuffix('_tok_s')} tok/s"
    test = full_name(choice.rows[0].cell.params)
    about = f"{test}, {where}. No row beats those on the line in both. {INTERVALS}"
    drawing = Drawing(title, about)
    names = names_of(choice)
    x, y = _axes(drawing, choice.scored)
    path = " ".join(f"{x(_decades(r.kld)):.1f},{y(r.speed.mean):.1f}" for r in choice.frontier)
    drawing.add(
        "polyline", None, points=path, fill="none", stroke=charts.colour(ON), stroke_width="2"
    )
    for row in choice.scored:
        assert row.quality
        kld = row.quality.metrics["kld"]
        series = ON if row in choice.frontier else OFF
        across, up = x(_decades(kld.mean)), y(row.speed.mean)
        if row.speed.ci95:
            drawing.line(across, y(row.speed.ci95[0]), across, y(row.speed.ci95[1]), "soft")
        if kld.ci95:
            drawing.line(x(_decades(kld.ci95[0])), up, x(_decades(kld.ci95[1])), up, "soft")
        drawing.mark(across, up, series)
        drawing.text(across + 6, up + (-7 if series == ON else 16), f"#{row.number}", font_size=12)
        drawing.mark(EDGE + 6, drawing.y + 12.5, series)
        figures = f"{figure(row.speed, interval=False)} tok/s, KLD {figure(kld, interval=False)}"
        drawing.paragraph(f"{names[row.number]}: {figures}", WIDTH, x=EDGE + 18)
    return Chart(title, drawing.svg())


def frontiers(result: Result) -> Iterator[Chart]:
    """Draw speed against quality, with the Pareto frontier marked."""
    if any("kld" in cell.metrics for cell in result.cells):
        scored = [choice for choice in choices(result) if len(choice.scored) > 1]
        yield from (_frontier_chart(choice, _subject(result)) for choice in scored[:MOST_CHOICES])


def ranking(result: Result) -> Iterator[Chart]:
    """Draw the rows that a run's first answer ranks, whose weights may differ."""
    for choice in choices(result)[:1]:
        names = names_of(choice)
        rows = [
            Bar(names[r.number], r.speed.mean, r.speed.ci95, figure(r.speed, interval=True))
            for r in choice.rows[:MOST_BARS]
        ]
        title = f"{choice.rate.removesuffix('_tok_s').capitalize()}, tok/s"
        about = f"{full_name(choice.rows[0].cell.params)}, {_subject(result)}. {INTERVALS}"
        yield charts.bars(title, about, rows, charts.reach_of(rows))


def _readings(journal: Sequence[Entry]) -> dict[str, list[tuple[float, Reading]]]:
    """Return each device's readings, timed in seconds as if the launches had no pauses."""
    by_device: dict[str, list[tuple[float, Reading]]] = defaultdict(list)
    start = 0.0
    for entry in journal:
        length = 0.0
        for trace in entry.traces:
            by_device[trace.device] += [(start + r.at_ns / SECOND, r) for r in trace.readings]
            length = max([length, *(reading.at_ns / SECOND for reading in trace.readings)])
        start += length
    return {device: readings for device, readings in by_device.items() if readings}


def timeline(journal: Sequence[Entry], about: str) -> Iterator[Chart]:
    """Draw a run's sensor readings over time."""
    devices = _readings(journal)
    every = [pair for readings in devices.values() for pair in readings]
    if (length := max((at for at, _ in every), default=0)) <= 0:
        return
    unit, seconds = ("minutes", 60) if length > 600 else ("seconds", 1)
    step = length / BUCKETS
    hot = {
        int(at / step) for at, reading in every if THROTTLES.intersection(reading.throttle or ())
    }
    width = step / seconds
    shaded = [(run[0] * width, (run[-1] + 1) * width) for run in consecutive(sorted(hot))]
    for key, title in _SENSORS.items():
        lines = []
        for device, readings in devices.items():
            buckets = defaultdict(list)
            for at, reading in readings:
                if (value := getattr(reading, key)) is not None:
                    buckets[int(at / step)].append(value)
            points = [(n * width, statistics.fmean(v), None) for n, v in sorted(buckets.items())]
            if points:
                lines.append(Curve(device if len(devices) > 1 else "", points))
        if lines:
            across = f"{unit} of launches, without the pauses between them"
            yield charts.curves(title, about, across, lines, shaded)
