"""A result for other programs: CSV, and the services that track benchmarks over commits."""

import csv
import io
import json
import logging
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from benchlock.analysis.cell_data import UnknownError
from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.analysis.metrics import speed
from benchlock.base.units import MILLISECOND
from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.params import PROTOCOL, Params
from benchlock.records.comparison import PairedChange, RepeatedChange
from benchlock.records.metric import METRICS, Metric
from benchlock.records.result import Cell, Requests, Result
from benchlock.report.answer import full_name
from benchlock.report.heading import left_out_text, prebuilt_remark
from benchlock.report.layout import labels, shareable
from benchlock.report.sheet import check_notes

log = logging.getLogger(__name__)
# Bencher's limit for a benchmark's name is 1,024.
_LONGEST_NAME = 1000
_LISTS = ("ci95", "launch_means", "runs_over_time")
_METRIC_COLUMNS = [
    *("cell", "status", "reason", "hardware", "weights_sha256", *Params.model_fields, "metric"),
    *(name for name in Metric.model_fields if name not in _LISTS),
    *("ci95_low", "ci95_high", *Requests.model_fields),
    *("baseline", "ratio", "ratio_low", "ratio_high", "differs"),
    *("change_percent", "change_low", "change_high", "verdict"),
    *("origin", "caveats", "run", "date", "engine_version", "quant", "cpu"),
    *("label", "test", "study", "round"),
]
_REQUEST_FORMULAS = {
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
_REQUEST_COLUMNS = [
    *("run", "label", "date", "study", "round", "cell", "status", "test", "engine"),
    *("engine_version", "model", "quant", "hardware", "cpu", "concurrency", "rate", "depth"),
    *("start_ms", *_REQUEST_FORMULAS, *_SAMPLE_COLUMNS),
]


def _safe_value(value: object) -> object:
    """Make text safe to share, and keep a spreadsheet from taking it for a formula."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{shareable(value)}" if is_formula else shareable(value)


def _unknown_columns(run_cell: RunCell) -> list[str]:
    """Name the columns to leave empty, since they hold only a default or a fact of the client."""
    cell = run_cell.cell
    if cell.imported:
        unsaid = ["date", *(key for key in PROTOCOL if key != "repeats" or not cell.samples)]
        return [*unsaid, "device"] if cell.params.device == "server" else unsaid
    of_client = ["hardware", "cpu"] if run_cell.is_elsewhere else []
    return ["format", "quant", *of_client] if run_cell.is_external else of_client


def _cells(result: Result) -> Iterator[tuple[Cell, dict[str, object]]]:
    """Yield each cell with the CSV columns that all of its rows share."""
    versions = engine_versions(result)
    for cell in result.cells:
        run_cell = RunCell(result, cell)
        weights = result.models.get(cell.params.model)
        caveats = [*check_notes(cell), prebuilt_remark(result, [cell]), left_out_text(result)]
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
            "engine_version": versions.get(cell.params.engine),
            "label": result.label,
            "test": full_name(cell.params),
            "date": f"{result.created_at:%Y-%m-%d}",
            "quant": weights and weights.shape and weights.shape.quant,
            "cpu": result.environment.host.cpu,
        }
        columns |= dict.fromkeys(_unknown_columns(run_cell))
        yield cell, columns | (cell.requests.model_dump() if cell.requests else {})


def _interval_columns(name: str, interval: tuple[float, float] | None) -> dict[str, object]:
    return {f"{name}_low": interval[0], f"{name}_high": interval[1]} if interval else {}


def _metric_columns(
    cell: Cell, name: str, change: PairedChange | RepeatedChange | None
) -> dict[str, object]:
    row = cell.metrics[name].model_dump() | {"metric": name}
    row |= _interval_columns("ci95", cell.metrics[name].ci95)
    if cell.baseline and (ratio := cell.baseline.ratios.get(name)):
        row |= {"baseline": cell.baseline.cell, "differs": "; ".join(cell.baseline.differs)}
        row |= {"ratio": ratio.ratio} | _interval_columns("ratio", ratio.ci95)
    if change and change.metric == name:
        row |= {"change_percent": change.change_percent, "verdict": change.verdict}
        row |= _interval_columns("change", change.ci_percent)
    return row


def _metric_rows(result: Result) -> Iterator[dict[str, object]]:
    changes = {c.cell: c for c in result.comparison.cells} if result.comparison else {}
    for cell, shared in _cells(result):
        figures = [_metric_columns(cell, name, changes.get(cell.id)) for name in cell.metrics]
        yield from (shared | row for row in figures or [{}])


def _request_rows(result: Result) -> Iterator[dict[str, object]]:
    for cell, shared in _cells(result):
        for sample in cell.samples:
            row = {name: getattr(sample, name) for name in _SAMPLE_COLUMNS}
            for name, formula in _REQUEST_FORMULAS.items():
                # A metric that the test as a whole lacks is not valid for its requests either.
                if name in cell.metrics and not sample.error:
                    with suppress(UnknownError):
                        row[name] = formula(sample)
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
    columns, rows_of = (
        (_REQUEST_COLUMNS, _request_rows) if by_request else (_METRIC_COLUMNS, _metric_rows)
    )
    writer = csv.DictWriter(text, columns, lineterminator="\n", extrasaction="ignore")
    writer.writeheader()

    def write(rows: Iterator[dict[str, object]], **more: object) -> None:
        for row in rows:
            writer.writerow({key: _safe_value(value) for key, value in (row | more).items()})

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


def _tracked_cells(result: Result) -> dict[str, Cell]:
    """Return the ok cells under names that a tracker can follow from one commit to the next."""
    tests = labels([cell.params for cell in result.cells]).rows
    names = [
        shareable(f"{cell.params.engine} {cell.params.model} {test[-1]}")[:_LONGEST_NAME]
        for cell, test in zip(result.cells, tests, strict=True)
    ]
    if result.left_out:
        log.warning("%s.", left_out_text(result))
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
        for name, cell in _tracked_cells(result).items()
    }
    return json.dumps(data, indent=1) + "\n"


def github_benchmark(result: Result) -> str:
    """Return github-action-benchmark's `customBiggerIsBetter` format, without the latencies."""
    entries = []
    for name, cell in _tracked_cells(result).items():
        for key, metric in cell.metrics.items():
            spec = METRICS.get(key)
            if not spec or not spec.title or spec.better != "higher" or spec.unit == "share":
                continue
            entry = {"name": f"{name}: {key}", "unit": metric.unit, "value": metric.mean}
            if metric.ci95:
                entry["range"] = f"± {(metric.ci95[1] - metric.ci95[0]) / 2:.4g}"
                entry["extra"] = f"95% interval over {metric.interval_over}"
            entries.append(entry)
    return json.dumps(entries, indent=1) + "\n"
