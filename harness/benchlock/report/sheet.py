"""A result as a heading, tables and notes."""

from collections import defaultdict
from collections.abc import Iterator

from benchlock.analysis import commands
from benchlock.analysis.cell_data import PRIMARY
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import Ab, PairedChange, Reproduction
from benchlock.records.result import Cell, Result
from benchlock.report import answer, changes, normal, verdicts
from benchlock.report.heading import heading
from benchlock.report.layout import Sheet, Table, numbered_notes
from benchlock.report.tables import is_rough, number, tables

_WITH_INTERVALS = {"prefill_tok_s", "ttft_ms", "goodput_s", *PRIMARY.values()}


def doubts(cell: Cell) -> Iterator[str]:
    for check in cell.checks if cell.status == "ok" else ():
        if check.outcome in ("warn", "unknown"):
            verb = "warns" if check.outcome == "warn" else "is unknown"
            yield f"{check.name} {verb}: {check.detail}"


def _remarks(cell: Cell) -> Iterator[str]:
    if cell.reason:
        yield f"{cell.status}: {cell.reason}"
    if cell.status != "ok":
        return
    over_repeats = (m.ci95 for m in cell.metrics.values() if m.interval_over == "repeats")
    if cell.params.launches == 1 and any(over_repeats):
        yield "one launch, so ± covers its repeats only"
    phases = (cell.metrics.get(f"{phase}_tok_s") for phase in ("prefill", "decode"))
    if not WORKLOADS[cell.params.workload].under_load and any(
        m and m.clock == "client" for m in phases
    ):
        yield "timed by the client's clock"
    yield from (f"ran in {c.detail}" for c in cell.checks if c.name == "dtype_and_attention")
    if against := cell.baseline:
        if against.refused:
            yield f"not compared with {against.engine}: {against.refused}"
        if against.differs:
            yield f"differs from {against.engine}: {'; '.join(against.differs)}"
    if plain := cell.plain:
        yield from [f"not compared with plain decoding: {plain.refused}"] if plain.refused else []
        yield from plain.differs
    yield from doubts(cell)
    by_reason = defaultdict(list)
    for name, reason in cell.unknown.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"no {', '.join(names)}: {reason}"
    if itl := cell.bounds.get("itl_ms"):
        gap = number(cell.metrics["chunk_gap_ms"].mean)
        yield f"ITL is from {number(itl[0])} to {number(itl[1])} ms; chunks came {gap} ms apart"


def _legend(result: Result) -> Iterator[str]:
    sound = [cell for cell in result.cells if cell.status == "ok"]
    metrics = [metric for cell in sound for metric in cell.metrics.values()]
    if any(metric.ci95 and metric.interval_over == "launches" for metric in metrics):
        yield "± is the 95% interval over launches."
    if any(is_rough(m) for c in sound for name, m in c.metrics.items() if name in _WITH_INTERVALS):
        yield "~ marks a figure whose interval is wider than the figure; raise launches."
    if any(cell.plain and cell.plain.ratios for cell in sound):
        yield "Against plain is the ratio of decode speeds, with its 95% interval over pairs."
    yield from answer.quality_legend(result)
    if any(WORKLOADS[cell.params.workload].under_load for cell in sound):
        yield "Latencies under load are the median / p90 / p99, as far as the requests suffice."
    if any(cell.baseline and cell.baseline.ratios for cell in sound):
        yield "A ratio above 1 is faster than the baseline; in brackets is its 95% interval."
    if sources := sorted(
        {f"{metric.scope} ({metric.method})" for metric in metrics if metric.scope}
    ):
        yield f"Power is that of the {', '.join(sources)}. J is for one repeat."
        if idle := [f"{device} {watts:.0f} W" for device, watts in result.idle_power_w.items()]:
            yield f"Idle, and not subtracted: {', '.join(idle)}."


def _of_ab(result: Result, ab: Ab) -> tuple[list[Table], list[str]]:
    cells = {cell.id: cell for cell in result.cells}

    def remarks(change: PairedChange) -> Iterator[str]:
        yield from changes.ab_remarks(change, cells[change.cell])
        base, head = (list(doubts(cells[each])) for each in (change.base, change.cell))
        yield from (each if each in base else f"head: {each}" for each in head)
        yield from (f"base: {each}" for each in base if each not in head)

    notes = [*changes.ab_legend(ab), *numbered_notes(list(map(remarks, ab.cells)))]
    return list(changes.ab_tables(ab, result.cells, range(1, len(ab.cells) + 1))), notes


def _of_reproduction(result: Result, found: Reproduction) -> tuple[list[Table], list[str]]:
    repeated = {change.cell: change for change in found.cells}
    paired = {change.cell: change for change in found.ab.cells} if found.ab else {}

    def remarks(cell: Cell) -> Iterator[str]:
        if cell.reason:
            yield f"{cell.status}: {cell.reason}"
        if cell.id in repeated:
            yield from changes.reproduction_remarks(repeated[cell.id], cell, found)
        if cell.id in paired:
            yield from changes.ab_remarks(paired[cell.id], cell)
        yield from doubts(cell)

    shown, legend = (
        [changes.reproduction_table(found, result.cells)],
        list(changes.reproduction_legend(found)),
    )
    if found.ab:
        places = {cell.id: place for place, cell in enumerate(result.cells, 1)}
        shown += changes.ab_tables(found.ab, result.cells, [places[each] for each in paired])
        legend += changes.ab_legend(found.ab)
    shown += changes.differences_table(found.differences, "theirs", "yours")
    return shown, [*legend, *numbered_notes(list(map(remarks, result.cells)))]


def sheet_of(result: Result, locate: commands.Locate = commands.nowhere) -> Sheet:
    lines = list(heading(result))
    if isinstance(result.comparison, Ab):
        return Sheet(lines, *_of_ab(result, result.comparison))
    if result.comparison:
        closing = verdicts.of_reproduction(result, result.comparison)
        return Sheet(lines, *_of_reproduction(result, result.comparison), closing)
    notes = [*_legend(result), *numbered_notes([_remarks(cell) for cell in result.cells])]
    notes += (f"Left out, {e.place}: {e.reason}: {e.text}" for e in result.left_out)
    return Sheet(
        lines, list(tables(result)), notes, normal.answer(result), answer.answers(result, locate)
    )
