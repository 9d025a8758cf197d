"""A result as plain rows and notes, which each format then lays out."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from benchlock.spec.params import PROTOCOL, Params, short_name
from benchlock.spec.result import Cell, Metric, Result

SPEED = {"prefill_tok_s": "prefill tok/s", "decode_tok_s": "decode tok/s", "ttft_ms": "TTFT ms"}
EFFICIENCY = {
    "power_w": "W",
    "energy_j": "J",
    "mj_per_token": "mJ/token",
    "mbu": "mbu",
    "mfu": "mfu",
}
_IN_NAME = {
    "workload",
    "prompt_tokens",
    "output_tokens",
    "depth",
    "batch_size",
    "sequence_length",
    "prompt",
}
_BRIEF = {
    "flash_attention": "fa",
    "gpu_layers": "ngl",
    "ubatch": "ub",
    "cache_type_k": "ctk",
    "cache_type_v": "ctv",
}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[str]]
    figures: frozenset[str] = frozenset()
    """The columns that hold numbers."""


@dataclass(frozen=True)
class Sheet:
    heading: list[str]
    tables: list[Table]
    notes: list[str]


def printable(text: str) -> str:
    """Without the characters that steer a terminal or end a line."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def labels(cells: Sequence[Params]) -> Table:
    """Columns that tell the cells apart: engine and model if there are several, and the test."""
    dumps = [params.model_dump() for params in cells]
    values = defaultdict(set)
    for dump in dumps:
        for key, value in dump.items():
            values[key].add(str(value))
    varying = [key for key in values if len(values[key]) > 1 and key not in _IN_NAME]
    own = [key for key in ("engine", "model") if key in varying]
    extra = [key for key in varying if key not in (*own, *PROTOCOL, "context")]

    def rows() -> list[list[str]]:
        return [
            [*(dump[key] for key in own), " ".join([short_name(params), *_settings(dump, extra)])]
            for params, dump in zip(cells, dumps, strict=True)
        ]

    for key in ("context", *PROTOCOL):
        if key in varying and len(set(map(tuple, rows()))) < len(cells):
            extra.append(key)
    return Table([*own, "test"], rows())


def _settings(dump: dict[str, object], keys: list[str]) -> Iterator[str]:
    for key in keys:
        value = dump.get(key)
        if isinstance(value, list):
            yield from value
        elif value is not None:
            text = {True: "on", False: "off"}[value] if isinstance(value, bool) else value
            yield f"{_BRIEF.get(key, key)}={text}"


def figure(metric: Metric | None, interval: bool) -> str:
    if metric is None:
        return ""
    if metric.unit == "share":
        return f"{metric.mean:.1%}"
    places = max(0, 2 - math.floor(math.log10(metric.mean))) if metric.mean > 0 else 0
    spread = f" ± {metric.ci95[1] - metric.mean:.{places}f}" if interval and metric.ci95 else ""
    return f"{metric.mean:.{places}f}{spread}"


def _table(result: Result, columns: dict[str, str], main: bool) -> Table | None:
    """Only ok cells show figures. A number in a table gets quoted without its status."""
    names = labels([cell.params for cell in result.cells])
    shown = [
        name for name in columns if any(name in c.metrics for c in result.cells if c.status == "ok")
    ]
    rows = [
        [
            str(number),
            *label,
            *(
                figure(cell.metrics.get(name) if cell.status == "ok" else None, main)
                for name in shown
            ),
            *[cell.status] * main,
        ]
        for number, (cell, label) in enumerate(zip(result.cells, names.rows, strict=True), 1)
        if main or (cell.status == "ok" and cell.metrics.keys() & shown)
    ]
    head = ["#", *names.head, *(columns[name] for name in shown), *["status"] * main]
    return Table(head, rows, frozenset(["#", *columns.values()])) if rows else None


def _remarks(cell: Cell) -> Iterator[str]:
    if cell.reason:
        yield f"{cell.status}: {cell.reason}"
    if cell.status != "ok":
        return
    if cell.params.launches == 1 and any(metric.ci95 for metric in cell.metrics.values()):
        yield "one launch, so ± covers its repeats only"
    for check in cell.checks:
        if check.outcome in ("warn", "unknown"):
            verb = "warns" if check.outcome == "warn" else "is unknown"
            yield f"{check.name} {verb}: {check.detail}"
    by_reason = defaultdict(list)
    for name, reason in cell.unknown.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"no {', '.join(names)}: {reason}"


def numbered_notes(remarks: Sequence[Iterable[str]]) -> list[str]:
    """Each distinct remark once, with the rows that it is about."""
    rows = defaultdict(list)
    for number, texts in enumerate(remarks, 1):
        for text in texts:
            rows[text].append(str(number))
    return [
        f"{'All' if len(numbers) == len(remarks) > 1 else '#' + ', '.join(numbers)}: {text}"
        for text, numbers in rows.items()
    ]


def _heading(result: Result) -> list[str]:
    environment = result.environment
    machine = environment.hardware.title
    if environment.hardware.name == "cpu" and environment.host.cpu:
        machine = f"CPU ({environment.host.cpu})"
    base = environment.stack.base
    unpinned = f", {base.origin} base" if base and base.origin != "digest" else ""
    lines = [
        f"{result.manifest.get('name')} on {machine}",
        f"{environment.runtime.name} runtime, stack {environment.stack.id[:12]}{unpinned}",
    ]
    for name, build in environment.engines.items():
        version = re.sub(r"([0-9a-f]{12})[0-9a-f]{28,}", r"\1", build.version or "your own build")
        lines.append(f"{name}: {build.kind} {version}{'' if build.pinned else ', unpinned'}")
    for name, weights in result.models.items():
        size = f"{weights.shape.parameters / 1e9:.3g}B {weights.shape.quant or ''}".strip()
        lines.append(f"{name}: {weights.shape.architecture} {size}, sha256 {weights.sha256[:12]}")
    return lines


def _legend(result: Result) -> Iterator[str]:
    metrics = [
        metric for cell in result.cells if cell.status == "ok" for metric in cell.metrics.values()
    ]
    if any(metric.ci95 and metric.interval_over == "launches" for metric in metrics):
        yield "± is the 95% interval over launches."
    if sources := sorted(
        {f"{metric.scope} ({metric.method})" for metric in metrics if metric.scope}
    ):
        yield f"Power is that of the {', '.join(sources)}. J is for one repeat."
        if idle := [f"{device} {watts:.0f} W" for device, watts in result.idle_power_w.items()]:
            yield f"Idle, and not subtracted: {', '.join(idle)}."


def sheet_of(result: Result) -> Sheet:
    tables = [_table(result, SPEED, main=True), _table(result, EFFICIENCY, main=False)]
    notes = [*_legend(result), *numbered_notes([_remarks(cell) for cell in result.cells])]
    return Sheet(_heading(result), list(filter(None, tables)), notes)
