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
from benchlock.report.answer import MOST_CHOICES, full_name, row_names
from benchlock.report.changes import signed
from benchlock.report.choices import Choice, choices
from benchlock.report.heading import engines_text, label_and_date, machine, prebuilt_mark, side_text
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart, Curve, Drawing
from benchlock.report.html.speeds import INTERVALS, MOST_BARS, curve_charts
from benchlock.report.layout import cell_names, consecutive
from benchlock.report.tables import SMALLEST_KLD, figure, phase_of

# Readings are averaged into about one bucket for each unit of a chart's width.
_BUCKETS = 300
_SENSORS = {"power_w": "Power, W", "clock_mhz": "Clock, MHz", "temperature_c": "Temperature, °C"}


def _subject(result: Result) -> str:
    engines = f"{engines_text(result)}{prebuilt_mark(result)}"
    return f"{engines} on {machine(result)}{label_and_date(result)}"


def _change_bars(result: Result, changes: Sequence[PairedChange | RepeatedChange]) -> list[Bar]:
    params = {cell.id: cell.params for cell in result.cells}
    names = cell_names([params[change.cell] for change in changes])
    bars = []
    for name, change in zip(names, changes, strict=True):
        if (percent := change.change_percent) is not None:
            text = f"{signed(percent)}, {change.verdict}"
            series = charts.VERDICT_SERIES[change.verdict]
            bars.append(Bar(name, percent, change.ci_percent, text, series))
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
    for control, name in ((False, "Head against base"), (True, "Controls, which must not move")):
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
    names = cell_names([cell.params for cell in cells])
    for title, metric, by_turn in (
        ("Time to first token by turn, ms", "ttft_ms", True),
        ("Prompt reused by turn, %", "cache_reuse_percent", True),
        ("Time to first token by depth, ms", "ttft_ms", False),
        ("Decode by depth, tok/s", "decode_tok_s", False),
    ):
        curves = (_stage_curve(*pair, metric, by_turn) for pair in zip(names, cells, strict=True))
        lines = [curve for curve in curves if curve.points]
        x_title = "turn" if by_turn else "prompt tokens"
        yield from curve_charts(title, f"{_subject(result)}. {INTERVALS}", x_title, lines)


def _log_kld(kld: float | None) -> float:
    return math.log10(max(kld or 0, SMALLEST_KLD))


def _frontier_chart(choice: Choice, where: str) -> Chart:
    test = full_name(choice.rows[0].cell.params)
    about = f"{test}, {where}. No row beats those on the line in both. {INTERVALS}"
    drawing = Drawing(f"Speed against quality, {phase_of(choice.rate)} tok/s", about)
    names = row_names(choice)
    losses = [_log_kld(row.kld) for row in choice.scored]
    powers = range(math.floor(min(losses) - 0.1), math.ceil(max(losses) + 0.1) + 1)
    x, y = drawing.axes(
        (powers[0], powers[-1]),
        {power: f"{10.0**power:.{max(0, -power)}f}" for power in powers},
        "KLD: further left is closer to the reference",
        charts.ticks(0, charts.axis_end((row.speed.mean, row.speed.ci95) for row in choice.scored)),
    )
    drawing.polyline(((x(_log_kld(row.kld)), y(row.speed.mean)) for row in choice.frontier), 0)
    for row in choice.scored:
        assert row.quality
        kld = row.quality.metrics["kld"]
        series = 0 if row in choice.frontier else 1
        left = x(_log_kld(kld.mean))
        top = y(row.speed.mean)
        if row.speed.ci95:
            drawing.line((left, y(row.speed.ci95[0])), (left, y(row.speed.ci95[1])), "soft")
        if kld.ci95:
            drawing.line((x(_log_kld(kld.ci95[0])), top), (x(_log_kld(kld.ci95[1])), top), "soft")
        drawing.mark(left, top, series)
        drawing.text(left + 6, top + (16 if series else -7), f"#{row.number}", font_size=12)
        figures = f"{figure(row.speed, interval=False)} tok/s, KLD {figure(kld, interval=False)}"
        drawing.legend(series, f"{names[row.number]}: {figures}")
    return drawing.chart()


def frontiers(result: Result) -> Iterator[Chart]:
    """Draw speed against quality, with the Pareto frontier marked."""
    if any("kld" in cell.metrics for cell in result.cells):
        scored = [choice for choice in choices(result) if len(choice.scored) > 1]
        yield from (_frontier_chart(choice, _subject(result)) for choice in scored[:MOST_CHOICES])


def ranking(result: Result) -> Iterator[Chart]:
    """Draw the speeds of the rows that a run's first answer ranks, even if their weights differ."""
    for choice in choices(result)[:1]:
        names = row_names(choice)
        rows = [
            Bar(names[r.number], r.speed.mean, r.speed.ci95, figure(r.speed))
            for r in choice.rows[:MOST_BARS]
        ]
        title = f"{phase_of(choice.rate).capitalize()}, tok/s"
        about = f"{full_name(choice.rows[0].cell.params)}, {_subject(result)}. {INTERVALS}"
        yield charts.bars(title, about, rows)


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
    all_readings = [pair for readings in devices.values() for pair in readings]
    if (length := max((at for at, _ in all_readings), default=0)) <= 0:
        return
    unit, seconds = ("minutes", 60) if length > 600 else ("seconds", 1)
    step = length / _BUCKETS
    throttled = (at for at, r in all_readings if THROTTLES.intersection(r.throttle or ()))
    stretches = consecutive(sorted({int(at / step) for at in throttled}))
    width = step / seconds
    shaded = [(buckets[0] * width, (buckets[-1] + 1) * width) for buckets in stretches]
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
            x_title = f"{unit} of launches, without the pauses between them"
            yield charts.curves(title, about, x_title, lines, shaded)
