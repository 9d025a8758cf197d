"""A result for other programs: CSV, and the services that track benchmarks over commits."""

import csv
import io
import json
import logging
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from benchlock.analysis.cell_data import UnknownError
from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.analysis.metrics import speed
from benchlock.base.units import MILLISECOND
from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.params import PROTOCOL, Params
from benchlock.records.comparison import PairedChange, RepeatedChange
from benchlock.records.metric import METRICS, Metric
from benchlock.records.result import Cell, Requests, Result
from benchlock.records.samples import Sample
from benchlock.report.answer import full_name
from benchlock.report.heading import left_out, prebuilt_remark
from benchlock.report.layout import labels, shareable
from benchlock.report.sheet import doubts

log = logging.getLogger(__name__)
# Bencher's limit for a benchmark's name is 1,024.
LONGEST_NAME = 1000
_LISTS = ("ci95", "launch_means", "runs_over_time")
COLUMNS = [
    *("cell", "status", "reason", "hardware", "weights_sha256", *Params.model_fields, "metric"),
    *(name for name in Metric.model_fields if name not in _LISTS),
    *("ci95_low", "ci95_high", *Requests.model_fields),
    *("baseline", "ratio", "ratio_low", "ratio_high", "differs"),
    *("change_percent", "change_low", "change_high", "verdict"),
    *("origin", "caveats", "run", "date", "engine_version", "quant", "cpu"),
    *("label", "test", "study", "round"),
]
_OF_REQUESTS = {
    "ttft_ms": speed.ttft_ms,
    "itl_ms": speed.itl_ms,
    "e2e_ms": speed.e2e_ms,
    "prefill_tok_s": speed.prefill_tok_s,
    "decode_tok_s": speed.decode_tok_s,
    "client_decode_tok_s": speed.client_decode_tok_s,
}
_SAMPLE_COLUMNS = [
    *("launch", "repeat", "warmup", "turn", "prompt_tokens", "cached_tokens", "output_tokens"),
    *("finish_reason", "error_code", "error"),
]
REQUEST_COLUMNS = [
    *("run", "label", "date", "study", "round", "cell", "status", "test", "engine"),
    *("engine_version", "model", "quant", "hardware", "cpu", "concurrency", "rate", "depth"),
    *("start_ms", *_OF_REQUESTS, *_SAMPLE_COLUMNS),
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
        "label": result.label,
        "test": full_name(cell.params),
        "date": f"{result.created_at:%Y-%m-%d}",
        "quant": weights and weights.shape and weights.shape.quant,
        "cpu": result.environment.host.cpu,
    }
    columns |= dict.fromkeys(_unknown(run_cell))
    return columns | (cell.requests.model_dump() if cell.requests else {})


def _cells(result: Result) -> Iterator[tuple[Cell, dict[str, object]]]:
    versions = engine_versions(result)
    for cell in result.cells:
        shared = _cell_columns(RunCell(result, cell))
        yield cell, shared | {"engine_version": versions.get(cell.params.engine)}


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


def _metric_rows(result: Result) -> Iterator[dict[str, object]]:
    changes = {c.cell: c for c in result.comparison.cells} if result.comparison else {}
    for cell, shared in _cells(result):
        figures = [_figures(cell, name, changes.get(cell.id)) for name in cell.metrics]
        yield from (shared | row for row in figures or [{}])


def _request_figures(sample: Sample) -> Iterator[tuple[str, float]]:
    for name, formula in _OF_REQUESTS.items():
        with suppress(UnknownError):
            yield name, formula(sample)


def _request_rows(result: Result) -> Iterator[dict[str, object]]:
    for cell, shared in _cells(result):
        for sample in cell.samples:
            # A figure that the test as a whole was refused is not true of its requests either.
            figures = {} if sample.error else dict(_request_figures(sample))
            row = {name: value for name, value in figures.items() if name in cell.metrics}
            row |= {name: getattr(sample, name) for name in _SAMPLE_COLUMNS}
            yield shared | row | {"start_ms": sample.start_ns / MILLISECOND}


def _answer_rows(whole: StudyResults) -> Iterator[dict[str, object]]:
    """Yield a row for each number in a study's answer."""
    study = whole.study
    last = [shared for result in whole.results[-1:] for _, shared in _cells(result)]
    shared = {key: row[key] for row in last[-1:] for key in ("label", "date", "hardware", "cpu")}
    shared |= {"cell": "answer", "status": study.status, "reason": study.reason}
    answer = study.answer.model_dump() if study.answer else {}
    numbers = {key: value for key, value in answer.items() if type(value) in (int, float)}
    figures = [{"metric": key, "mean": value} for key, value in numbers.items()]
    yield from (shared | row for row in figures or [{}])


def spreadsheet(*runs: Result | StudyResults, by_request: bool = False) -> str:
    """Return CSV with one row for each test and metric, or else for each request or repeat."""
    text = io.StringIO()
    columns, rows_of = (REQUEST_COLUMNS, _request_rows) if by_request else (COLUMNS, _metric_rows)
    writer = csv.DictWriter(text, columns, lineterminator="\n", extrasaction="ignore")
    writer.writeheader()

    def write(rows: Iterator[dict[str, object]], **more: object) -> None:
        for row in rows:
            writer.writerow({key: _inert(value) for key, value in (row | more).items()})

    for run in runs:
        if isinstance(run, Result):
            write(rows_of(run))
            continue
        # A study has no id, so that of its first round tells it from others of its name.
        parts = [run.study.name, run.study.kind, *(first.run_id[:8] for first in run.results[:1])]
        for name, result in zip(run.study.rounds, run.results, strict=False):
            write(rows_of(result), study=" ".join(parts), round=name)
        if not by_request:
            write(_answer_rows(run), study=" ".join(parts))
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
