"""Assembles the sheet of a run, an A/B or a reproduction: heading, answers, tables and notes."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchlock.analysis.cell_data import MAIN_METRICS
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import Ab, PairedChange, Reproduction
from benchlock.records.metric import COST
from benchlock.records.result import Cell, Check, Result
from benchlock.report import answer, changes, expected, verdicts
from benchlock.report.heading import heading, is_external
from benchlock.report.layout import Sheet, Table, numbered_notes
from benchlock.report.tables import is_rough, number, status_text, tables

_WITH_INTERVALS = {"prefill_tok_s", "ttft_ms", "goodput_s", *MAIN_METRICS.values()}
# Advice is added when a result is shown, so that results which are already stored get it too.
_ADVICE = {
    "vector_instructions": "for full speed, build the engine with -DGGML_NATIVE=ON, or pass "
    "--engine llama.cpp@latest or --engine pinned",
}
_SCOPES = {"board": "GPU's board", "SoC": "whole chip", "package": "CPU package"}
_METHODS = {"counter": "from its energy counter", "integrated": "from sampled watts"}
_METRIC_NAMES = {
    "power_w": "power",
    "energy_j": "energy",
    "mj_per_token": "energy per token",
    COST: "cost",
    "mbu": "share of memory bandwidth (mbu)",
    "mfu": "share of peak FLOP/s (mfu)",
    "peak_memory_mib": "peak memory",
}


def check_text(check: Check) -> str:
    """Return the note for a check that warns or could not be made, with any advice for it."""
    if check.outcome != "warn":
        return f"{check.name} was not checked: {check.detail}"
    return "; ".join(filter(None, (f"{check.name} warns: {check.detail}", _ADVICE.get(check.name))))


def check_notes(cell: Cell) -> Iterator[str]:
    """Yield the notes on an ok cell's checks that warn or could not be made."""
    checks = cell.checks if cell.status == "ok" else ()
    return (check_text(check) for check in checks if check.outcome in ("warn", "unknown"))


def _remarks(cell: Cell) -> Iterator[str]:
    if cell.reason:
        yield f"{status_text(cell)}: {cell.reason}"
    if cell.status != "ok":
        return
    over_repeats = (m.ci95 for m in cell.metrics.values() if m.interval_over == "repeats")
    if cell.params.launches == 1 and any(over_repeats):
        yield "with launches=1, ± covers only the repeats, not the variation between runs"
    phases = (cell.metrics.get(f"{phase}_tok_s") for phase in ("prefill", "decode"))
    is_client_timed = any(metric and metric.clock == "client" for metric in phases)
    if is_client_timed and not WORKLOADS[cell.params.workload].under_load:
        yield "timed by when its tokens arrived, since the engine reports no times"
    yield from (f"ran in {c.detail}" for c in cell.checks if c.name == "dtype_and_attention")
    if baseline := cell.baseline:
        if baseline.refused:
            yield f"not compared with {baseline.engine}: {baseline.refused}"
        if baseline.differs:
            yield f"differs from {baseline.engine}: {'; '.join(baseline.differs)}"
    if plain := cell.plain:
        if plain.refused:
            yield f"not compared with plain decoding: {plain.refused}"
        yield from plain.differs
    yield from check_notes(cell)
    by_reason = defaultdict(list)
    for name, reason in cell.unknown.items():
        by_reason[reason].append(_METRIC_NAMES.get(name, name))
    for reason, names in by_reason.items():
        yield f"no figure for {', '.join(names)}: {reason.removeprefix('no sensor: ')}"
    if itl := cell.bounds.get("itl_ms"):
        gap = number(cell.metrics["chunk_gap_ms"].mean)
        yield f"ITL is from {number(itl[0])} to {number(itl[1])} ms; chunks came {gap} ms apart"


def _legend(result: Result) -> Iterator[str]:
    ok_cells = [cell for cell in result.cells if cell.status == "ok"]
    metrics = [metric for cell in ok_cells for metric in cell.metrics.values()]
    if any(metric.ci95 and metric.interval_over == "launches" for metric in metrics):
        over = "passes" if is_external(result) else "launches, each a fresh start of the engine"
        yield f"± is the 95% interval over {over}."
    if any(cell.params.workload in ("prefill", "decode") for cell in ok_cells):
        yield "ppN reads a prompt of N tokens (prefill), and tgN writes N tokens (decode)."
    shown = (cell.metrics.get(name) for cell in ok_cells for name in _WITH_INTERVALS)
    if any(map(is_rough, filter(None, shown))):
        yield "~ marks a figure whose interval is wider than itself. Raise --set launches=N."
    if any(cell.plain and cell.plain.ratios for cell in ok_cells):
        yield "Speed-up is decode speed over that without speculation, with its 95% interval."
    yield from answer.quality_legend(result)
    if any(WORKLOADS[cell.params.workload].under_load for cell in ok_cells):
        yield (
            "The first latencies are means, and the later ones median / p90 / p99, of which p90 "
            "needs 10 requests and p99 100. The total rate includes the waits for first tokens."
        )
    if any(cell.baseline and cell.baseline.ratios for cell in ok_cells):
        yield "A ratio above 1 is faster than the baseline; in brackets is its 95% interval."
        yield changes.GEOMETRIC
    if any("mbu" in cell.metrics or "mfu" in cell.metrics for cell in ok_cells):
        yield "mbu is the share of the GPU's memory bandwidth in use, and mfu that of its FLOP/s."
    if (prices := result.prices) and any(COST in cell.metrics for cell in ok_cells):
        rates = ((prices.per_hour, "an hour"), (prices.per_kwh, "a kWh of the measured power"))
        paid = " plus ".join(f"{price:g} {unit}" for price, unit in rates if price is not None)
        yield f"The cost is for a million output tokens (prompt tokens in prefill), at {paid}."
    sensors = {
        f"{_SCOPES[m.scope]} ({_METHODS[m.method]})" for m in metrics if m.scope and m.method
    }
    if sensors:
        yield f"Power is that of the {', '.join(sorted(sensors))}. J is the energy of one repeat."
        if idle := [f"{device} {watts:.0f} W" for device, watts in result.idle_power_w.items()]:
            yield f"Idle power, which is not subtracted: {', '.join(idle)}."


def _ab_parts(result: Result, ab: Ab) -> tuple[list[Table], list[str]]:
    cells = {cell.id: cell for cell in result.cells}

    def remarks(change: PairedChange) -> Iterator[str]:
        yield from changes.ab_remarks(change, cells[change.cell])
        base, head = (list(check_notes(cells[name])) for name in (change.base, change.cell))
        yield from (text if text in base else f"head: {text}" for text in head)
        yield from (f"base: {text}" for text in base if text not in head)

    notes = [*changes.ab_legend(ab), *numbered_notes(list(map(remarks, ab.cells)))]
    return list(changes.ab_tables(ab, result.cells, range(1, len(ab.cells) + 1))), notes


def _reproduction_parts(
    result: Result, reproduction: Reproduction
) -> tuple[list[Table], list[str]]:
    ab = reproduction.ab
    repeated = {change.cell: change for change in reproduction.cells}
    paired = {change.cell: change for change in ab.cells} if ab else {}

    def remarks(cell: Cell) -> Iterator[str]:
        if cell.reason:
            yield f"{cell.status}: {cell.reason}"
        if cell.id in repeated:
            yield from changes.reproduction_remarks(repeated[cell.id], cell, reproduction)
        if cell.id in paired:
            yield from (f"A/B: {text}" for text in changes.ab_remarks(paired[cell.id], cell))
        yield from check_notes(cell)

    shown = [changes.reproduction_table(reproduction, result.cells)]
    legend = list(changes.reproduction_legend(reproduction))
    if ab:
        places = {cell.id: place for place, cell in enumerate(result.cells, 1)}
        shown += changes.ab_tables(ab, result.cells, [places[name] for name in paired])
        legend += changes.ab_legend(ab)
    shown += changes.differences_table(reproduction.differences, "theirs", "yours")
    return shown, [*dict.fromkeys(legend), *numbered_notes(list(map(remarks, result.cells)))]


def sheet_of(result: Result, is_local: bool = False, path: Path | None = None) -> Sheet:
    """Return a result's sheet. Only a local one names this machine's files in its commands."""
    lines = list(heading(result))
    if isinstance(result.comparison, Ab):
        return Sheet(lines, *_ab_parts(result, result.comparison))
    if result.comparison:
        closing = verdicts.of_reproduction(result, result.comparison)
        return Sheet(lines, *_reproduction_parts(result, result.comparison), closing)
    notes = [*_legend(result), *numbered_notes([_remarks(cell) for cell in result.cells])]
    notes += (f"Left out, {row.place}: {row.reason}: {row.text}" for row in result.left_out)
    closing = expected.answer(result, path)
    return Sheet(lines, list(tables(result)), notes, closing, answer.answers(result, is_local))
