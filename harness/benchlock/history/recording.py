"""Turning a result into its line of the index, and finding the earlier runs of a test."""

import logging
from collections import Counter
from datetime import UTC
from pathlib import Path
from urllib.parse import urlsplit

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare import differences
from benchlock.analysis.compare.differences import _facts as machine_facts
from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.base.files import sha256_of
from benchlock.history import index
from benchlock.history.index import PastRun, PastTest
from benchlock.manifest.params import manner, short_name
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.result import Result

log = logging.getLogger(__name__)
FOLLOWED = ("decode_tok_s", "prefill_tok_s", "output_tok_s", "train_tok_s", "ttft_ms", "itl_ms")


def _server(run_cell: RunCell) -> str:
    return str(run_cell.manifest_table("engine").get("url") or "")


def _machine(run_cell: RunCell) -> tuple[str, object]:
    """Return the name of what did the work, and what tells it from another of that name."""
    environment = run_cell.run.environment
    if run_cell.is_external:
        host = urlsplit(_server(run_cell)).hostname
        return f"the server on {host}", None if run_cell.is_elsewhere else environment.host.cpu
    if run_cell.cell.params.device == "cpu":
        return f"CPU ({environment.host.cpu or 'unknown'})", environment.host.cores
    gpus = [gpu.id for gpu in environment.hardware.gpus]
    return environment.hardware.title, [environment.host.cpu, gpus]


def _model(run_cell: RunCell) -> str:
    model = run_cell.cell.params.model
    if run_cell.is_external:
        return str(run_cell.conditions.reported("model") or model)
    if not (weights := run_cell.run.models.get(model)):
        return model
    quant = (weights.shape and weights.shape.quant) or ""
    return weights.name if quant.lower() in weights.name.lower() else f"{weights.name} {quant}"


def series_keys(result: Result) -> dict[str, str]:
    """Map the id of each valid, timed cell to the key that it shares with its repetitions.

    The engine's version is no part of a key, so that a series goes on across an update.
    """
    cells = [
        RunCell(result, cell)
        for cell in result.cells
        if cell.status == "ok" and WORKLOADS[cell.params.workload].is_timed
    ]
    keys = [
        sha256_of([_machine(cell), cell.key._replace(weights=cell.sha256 or _model(cell))])
        for cell in cells
    ]
    # Two builds in one run, such as the sides of an A/B, are followed apart under their names.
    counts = Counter(keys)
    return {
        cell.cell.id: (sha256_of([key, cell.cell.params.engine]) if counts[key] > 1 else key)[:16]
        for cell, key in zip(cells, keys, strict=True)
    }


def _launch_means(run_cell: RunCell) -> dict[str, list[float]]:
    metrics = run_cell.cell.metrics
    sources = {name: name for name in FOLLOWED if name in metrics}
    if run_cell.kind == "ollama":
        # Versions of Ollama do not time themselves alike, so its series use the client's clock.
        sources = {name: run_cell.timed.across_engines(name) or "" for name in sources}
    means = {name: metrics[source].launch_means for name, source in sources.items() if source}
    return {name: values for name, values in means.items() if values and min(values) > 0}


def _engine_facts(run_cell: RunCell, version: str | None) -> dict[str, str]:
    binaries = run_cell.build.binaries if run_cell.build else {}
    facts = {
        "engine": version,
        "engine's binaries": binaries and sha256_of(binaries)[:12],
        "GPU library": run_cell.conditions.reported("gpu_library"),
        "address": urlsplit(_server(run_cell)).netloc,
    }
    if run_cell.is_external:
        facts |= {key: run_cell.conditions.reported(key) for key in ("context", "slots")}
    return {name: str(value) for name, value in facts.items() if value}


def past_run(result: Result, folder: Path) -> PastRun:
    """Return what the index holds about a result."""
    keys = series_keys(result) if result.origin == "measured" else {}
    versions = engine_versions(result)
    tests = []
    for run_cell in (RunCell(result, cell) for cell in result.cells if cell.id in keys):
        params = run_cell.cell.params
        means = _launch_means(run_cell)
        if not (metric := main_metric(params.workload, means)):
            continue
        settings = [f"{key}={value}" for key, value in run_cell.key.settings if key != "args"]
        test = PastTest(
            key=keys[run_cell.cell.id],
            machine=_machine(run_cell)[0],
            model=_model(run_cell),
            engine=run_cell.kind or params.engine,
            name=" ".join([short_name(params), *manner(params)]),
            settings=" ".join([*settings, *params.args, f"engine={params.engine}"]),
            metric=metric,
            launch_means=means,
            facts=_engine_facts(run_cell, versions.get(params.engine)),
        )
        tests.append(test)
    facts = machine_facts(result.environment, differences.throttled(result.cells))
    facts["benchlock's method"] = result.method
    return PastRun(
        id=result.run_id,
        date=result.created_at.astimezone(UTC).isoformat(timespec="microseconds"),
        label=result.label,
        folder=str(folder.absolute()),
        hardware=result.environment.hardware.name,
        cpu=result.environment.host.cpu,
        facts={name: str(value) for name, value in facts.items() if value},
        tests=tests,
    )


def record(result: Result, folder: Path) -> None:
    """Add a finished run to the index. A failure to write it does not fail the run."""
    try:
        index.append([past_run(result, folder)])
    except OSError as error:
        log.warning(
            "The run is not in `benchlock history`, since %s cannot be written: %s. "
            "Set XDG_STATE_HOME to a folder that you may write in.",
            index.index_file(),
            error.strerror,
        )


def repetitions(result: Result) -> dict[str, list[tuple[PastRun, PastTest]]]:
    """Map each valid cell's id to the other indexed runs of its test, the oldest first."""
    cell_ids = {key: cell_id for cell_id, key in series_keys(result).items()}
    runs: dict[str, list[tuple[PastRun, PastTest]]] = {cell_id: [] for cell_id in cell_ids.values()}
    for run in index.past_runs():
        for test in run.tests:
            if test.key in cell_ids and run.id != result.run_id:
                runs[cell_ids[test.key]].append((run, test))
    return runs
