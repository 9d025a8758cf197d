"""A result as a heading, tables and notes."""

import re
from collections import defaultdict
from collections.abc import Iterator

from benchlock.report.layout import Sheet, numbered_notes
from benchlock.report.tables import number, tables
from benchlock.spec.result import Cell, Result
from benchlock.spec.samples import Evidence


def _remarks(cell: Cell) -> Iterator[str]:
    if cell.reason:
        yield f"{cell.status}: {cell.reason}"
    if cell.status != "ok":
        return
    if cell.params.launches == 1 and any(metric.ci95 for metric in cell.metrics.values()):
        yield "one launch, so ± covers its repeats only"
    phases = (cell.metrics.get(f"{phase}_tok_s") for phase in ("prefill", "decode"))
    if cell.params.workload != "serve" and any(m and m.clock == "client" for m in phases):
        yield "timed by the client's clock"
    if against := cell.baseline:
        if against.refused:
            yield f"not compared with {against.engine}: {against.refused}"
        if against.differs:
            yield f"differs from {against.engine}: {'; '.join(against.differs)}"
    for check in cell.checks:
        if check.outcome in ("warn", "unknown"):
            verb = "warns" if check.outcome == "warn" else "is unknown"
            yield f"{check.name} {verb}: {check.detail}"
    by_reason = defaultdict(list)
    for name, reason in cell.unknown.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"no {', '.join(names)}: {reason}"
    if itl := cell.bounds.get("itl_ms"):
        gap = number(cell.metrics["chunk_gap_ms"].mean)
        yield f"ITL is from {number(itl[0])} to {number(itl[1])} ms; chunks came {gap} ms apart"


def _evidence(result: Result, key: str, name: str) -> Iterator[Evidence]:
    cells = (cell for cell in result.cells if getattr(cell.params, key) == name)
    return (launch.evidence for cell in cells for launch in cell.launches)


def _machine(result: Result) -> str:
    environment = result.environment
    if (builds := environment.engines.values()) and all(
        cell.params.device == "server"
        or environment.engines[cell.params.engine].outside == "remote"
        for cell in result.cells
        if cell.status != "skipped"
    ):
        return "outside servers" if len(builds) > 1 else "an outside server"
    if environment.hardware.name == "cpu" and environment.host.cpu:
        return f"CPU ({environment.host.cpu})"
    return environment.hardware.title


def _heading(result: Result) -> Iterator[str]:
    environment = result.environment
    yield f"{result.manifest.get('name')} on {_machine(result)}"
    base = environment.stack.base
    unpinned = f", {base.origin} base" if base and base.origin != "digest" else ""
    stack = f", stack {environment.stack.id[:12]}{unpinned}" if environment.stack.engines else ""
    yield f"{environment.runtime.name} runtime{stack}"
    for name, build in environment.engines.items():
        version = re.sub(r"([0-9a-f]{12})[0-9a-f]{28,}", r"\1", build.version or "your own build")
        if build.outside:
            told = next(
                (f"{e.version} " for e in _evidence(result, "engine", name) if e.version), ""
            )
            version = f"{told}at a {build.outside} URL"
        yield f"{name}: {build.kind} {version}{'' if build.pinned else ', unpinned'}"
    for name, weights in result.models.items():
        what: str = weights.format
        if shape := weights.shape:
            what = f"{shape.architecture} {shape.parameters / 1e9:.3g}B {shape.quant or ''}".strip()
        yield f"{name}: {what}, sha256 {weights.sha256[:12]}"
    for name in dict.fromkeys(cell.params.model for cell in result.cells):
        served = {(e.model, e.weights_sha256) for e in _evidence(result, "model", name) if e.model}
        for model, sha256 in sorted(served, key=str):
            yield f"{name}: served as {model}" + (f", sha256 {sha256[:12]}" if sha256 else "")


def _legend(result: Result) -> Iterator[str]:
    sound = [cell for cell in result.cells if cell.status == "ok"]
    metrics = [metric for cell in sound for metric in cell.metrics.values()]
    if any(metric.ci95 and metric.interval_over == "launches" for metric in metrics):
        yield "± is the 95% interval over launches."
    if any(cell.params.workload == "serve" for cell in sound):
        yield "Latencies under load are the median / p90 / p99, as far as the requests suffice."
    if any(cell.baseline and cell.baseline.ratios for cell in sound):
        yield "A ratio above 1 is faster than the baseline; in brackets is its 95% interval."
    if sources := sorted(
        {f"{metric.scope} ({metric.method})" for metric in metrics if metric.scope}
    ):
        yield f"Power is that of the {', '.join(sources)}. J is for one repeat."
        if idle := [f"{device} {watts:.0f} W" for device, watts in result.idle_power_w.items()]:
            yield f"Idle, and not subtracted: {', '.join(idle)}."


def sheet_of(result: Result) -> Sheet:
    notes = [*_legend(result), *numbered_notes([_remarks(cell) for cell in result.cells])]
    return Sheet(list(_heading(result)), list(tables(result)), notes)
