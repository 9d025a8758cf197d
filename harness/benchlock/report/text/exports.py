"""A result for other programs: CSV, and the services that track benchmarks over commits."""

import csv
import io
import json
import logging
import shlex
from collections import Counter
from typing import Any

from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.manifest.params import PROTOCOL, Params
from benchlock.records.comparison import PairedChange, RepeatedChange
from benchlock.records.metric import METRICS, Metric
from benchlock.records.result import Cell, Requests, Result
from benchlock.report.heading import left_out, prebuilt_remark
from benchlock.report.layout import labels, shareable
from benchlock.report.sheet import doubts

log = logging.getLogger(__name__)
# Bencher's limit for a benchmark's name is 1,024.
LONGEST_NAME = 1000
COLUMNS = [
    *("cell", "status", "reason", "hardware", "weights_sha256", *Params.model_fields, "metric"),
    *(name for name in Metric.model_fields if name not in ("ci95", "launch_means")),
    *("ci95_low", "ci95_high", *Requests.model_fields),
    *("baseline", "ratio", "ratio_low", "ratio_high", "differs"),
    *("change_percent", "change_low", "change_high", "verdict"),
    *("origin", "caveats", "run", "date", "engine_version", "quant", "cpu"),
]


def _inert(value: object) -> object:
    """Make text safe to share, and keep a spreadsheet from taking it for a formula."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{shareable(value)}" if is_formula else shareable(value)


def _unknown(run_cell: RunCell) -> list[str]:
    """Name the columns for which the cell holds only a default, or a fact about the client."""
    cell = run_cell.cell
    if cell.imported:
        unsaid = ["date", *(key for key in PROTOCOL if key != "repeats" or not cell.samples)]
        return [*unsaid, "device"] if cell.params.device == "server" else unsaid
    of_client = ["hardware", "cpu"] if run_cell.is_elsewhere else []
    return ["format", "quant", *of_client] if run_cell.is_external else of_client


def _cell_columns(run_cell: RunCell) -> dict[str, object]:
    """Return the columns that all the rows of one cell share."""
    result = run_cell.run
    cell = run_cell.cell
    weights = result.models.get(cell.params.model)
    caveats = [*doubts(cell), prebuilt_remark(result, [cell]), left_out(result)]
    columns = run_cell.known.model_dump() | {
        "cell": cell.id,
        "status": cell.status,
        "reason": cell.reason,
        "hardware": result.environment.hardware.name,
        "weights_sha256": run_cell.sha256,
        "args": shlex.join(map(shareable, cell.params.args)),
        "origin": result.origin,
        "caveats": "; ".join(filter(None, caveats)),
        "run": result.run_id,
        "date": f"{result.created_at:%Y-%m-%d}",
        "quant": weights and weights.shape and weights.shape.quant,
        "cpu": result.environment.host.cpu,
    }
    columns |= dict.fromkeys(_unknown(run_cell))
    return columns | (cell.requests.model_dump() if cell.requests else {})


def _ends(name: str, interval: tuple[float, float] | None) -> dict[str, object]:
    return {f"{name}_low": interval[0], f"{name}_high": interval[1]} if interval else {}


def _figures(
    cell: Cell, name: str, change: PairedChange | RepeatedChange | None
) -> dict[str, object]:
    row = cell.metrics[name].model_dump() | {"metric": name}
    row |= _ends("ci95", cell.metrics[name].ci95)
    if cell.baseline and (ratio := cell.baseline.ratios.get(name)):
        row |= {"baseline": cell.baseline.cell, "differs": "; ".join(cell.baseline.differs)}
        row |= {"ratio": ratio.ratio} | _ends("ratio", ratio.ci95)
    if change and change.metric == name:
        row |= {"change_percent": change.change_percent, "verdict": change.verdict}
        row |= _ends("change", change.ci_percent)
    return row


def spreadsheet(result: Result) -> str:
    """Return CSV with one row for each cell and metric."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    versions = engine_versions(result)
    changes = {c.cell: c for c in result.comparison.cells} if result.comparison else {}
    for cell in result.cells:
        shared = _cell_columns(RunCell(result, cell))
        shared["engine_version"] = versions.get(cell.params.engine)
        figures = [_figures(cell, name, changes.get(cell.id)) for name in cell.metrics]
        for row in figures or [{}]:
            writer.writerow({key: _inert(value) for key, value in (shared | row).items()})
    return text.getvalue()


def _named(result: Result) -> dict[str, Cell]:
    """Return the ok cells, under names that stay the same while the manifest does."""
    tests = labels([cell.params for cell in result.cells]).rows if result.cells else []
    names = [
        shareable(f"{cell.params.engine} {cell.params.model} {test[-1]}")[:LONGEST_NAME]
        for cell, test in zip(result.cells, tests, strict=True)
    ]
    if result.left_out:
        log.warning("%s.", left_out(result))
    counts = Counter(names)
    named = {}
    for place, (name, cell) in enumerate(zip(names, result.cells, strict=True), 1):
        if cell.status == "ok":
            named[name if counts[name] == 1 else f"{name} #{place}"] = cell
        elif cell.status != "skipped":
            log.warning("%s is left out, since it is %s: %s", name, cell.status, cell.reason)
    return named


def bencher(result: Result) -> str:
    """Return the Bencher Metric Format, version 0 (https://bencher.dev/bmf.json)."""
    data = {
        name: {
            key.replace("_", "-"): {"value": metric.mean}
            | dict(zip(("lower_value", "upper_value"), metric.ci95 or (), strict=False))
            for key, metric in cell.metrics.items()
            if key in METRICS and METRICS[key].title
        }
        for name, cell in _named(result).items()
    }
    return json.dumps(data, indent=1) + "\n"


def github_benchmark(result: Result) -> str:
    """Return github-action-benchmark's `customBiggerIsBetter` format, which can hold no times."""
    entries = []
    for name, cell in _named(result).items():
        for key, metric in cell.metrics.items():
            spec = METRICS.get(key)
            if not spec or not spec.title or spec.better != "higher" or spec.unit == "share":
                continue
            entry: dict[str, Any] = {"name": f"{name}: {key}", "unit": metric.unit}
            entry["value"] = metric.mean
            if metric.ci95:
                entry["range"] = f"± {(metric.ci95[1] - metric.ci95[0]) / 2:.4g}"
                entry["extra"] = f"95% interval over {metric.interval_over}"
            entries.append(entry)
    return json.dumps(entries, indent=1) + "\n"
