"""Adding runs to the index of past runs, and finding in it the earlier runs of a test."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare import differences
from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.analysis.stats.repeatability import without_accidents
from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.files import CHECK_PATH, sha256_of
from benchlock.history import index
from benchlock.history.index import PastRun, PastTest
from benchlock.history.series import series_of
from benchlock.manifest.params import Params, manner, short_name
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.cell_key import CellKey
from benchlock.records.metric import DatedRun
from benchlock.records.plan import Plan
from benchlock.records.result import Result

log = logging.getLogger(__name__)
# The history shows these facts under other names than those that results store.
_FACT_TITLES = {"stack": "build recipe", "base": "operating system"}
# A new run stores at most so many earlier ones as evidence of how its machine drifts.
MOST_OVER_TIME = 20
# Runs go here by default, so `benchlock history` looks here by itself.
USUAL_PLACE = Path("results/runs")
# Reading more folders than this takes long enough to be announced.
MANY_FOLDERS = 50


def _server_url(run_cell: RunCell) -> str:
    return str(run_cell.manifest_table("engine").get("url") or "")


def _machine(run_cell: RunCell) -> tuple[str, object]:
    """Return the name of what did the work, and what tells it from another of that name."""
    environment = run_cell.run.environment
    if run_cell.is_external:
        host = urlsplit(_server_url(run_cell)).hostname
        return f"the server on {host}", None if run_cell.is_elsewhere else environment.host.cpu
    if run_cell.cell.params.device == "cpu":
        return f"CPU ({environment.host.cpu or 'unknown'})", environment.host.cores
    gpus = [gpu.id for gpu in environment.hardware.gpus]
    return environment.hardware.title, [environment.host.cpu, gpus]


def _model_name(run_cell: RunCell) -> str:
    model = run_cell.cell.params.model
    if run_cell.is_external:
        return str(run_cell.conditions.reported("model") or model)
    if not (weights := run_cell.run.models.get(model)):
        return model
    quant = (weights.shape and weights.shape.quant) or ""
    return weights.name if quant.lower() in weights.name.lower() else f"{weights.name} {quant}"


def _series_keys(result: Result) -> dict[str, str]:
    """Map the id of each valid, timed cell to the key that it shares with its repetitions.

    The engine's version is no part of a key, so that a series goes on across an update.
    """
    cells = [
        RunCell(result, cell)
        for cell in result.cells
        if cell.status == "ok" and WORKLOADS[cell.params.workload].is_timed
    ]
    keys = [
        sha256_of([_machine(cell), cell.key._replace(weights=cell.sha256 or _model_name(cell))])
        for cell in cells
    ]
    # Two builds in one run, such as the sides of an A/B, are followed apart under their names.
    counts = Counter(keys)
    return {
        cell.cell.id: (sha256_of([key, cell.cell.params.engine]) if counts[key] > 1 else key)[:16]
        for cell, key in zip(cells, keys, strict=True)
    }


def _main_metric(run_cell: RunCell) -> str | None:
    metric = main_metric(run_cell.cell.params.workload, run_cell.cell.metrics)
    if metric and run_cell.kind == "ollama":
        # Versions of Ollama do not time themselves alike, so its series use the client's clock.
        return run_cell.timed.across_engines(metric)
    return metric


def _setup_hash(run: Plan | Result, params: Params) -> str:
    """Return a hash of a test's settings, weights, engine build and machine."""
    environment = run.environment
    build = environment.engines.get(params.engine)
    weights = run.models.get(params.model)
    parts = [
        CellKey.of(params).without("engine", "weights"),
        weights.sha256 if weights else run.manifest.get("models", {}).get(params.model),
        build and (build.kind, build.version, build.binaries),
        run.manifest.get("engines", {}).get(params.engine),
        [gpu.id for gpu in environment.hardware.gpus],
        differences.machine_facts(environment, False),
    ]
    return sha256_of(parts)[:16]


def _engine_facts(run_cell: RunCell, version: str | None) -> dict[str, str]:
    binaries = run_cell.build.binaries if run_cell.build else {}
    facts = {
        "engine": version and re.sub(r"([0-9a-f]{12})[0-9a-f]{28,}", r"\1", version),
        "binaries": binaries and sha256_of(binaries)[:12],
        "GPU library": run_cell.conditions.reported("gpu_library"),
        "address": urlsplit(_server_url(run_cell)).netloc,
    }
    if run_cell.is_external:
        facts |= {key: run_cell.conditions.reported(key) for key in ("context", "slots")}
    return {name: str(value) for name, value in facts.items() if value}


def past_run(result: Result, folder: Path) -> PastRun:
    """Return what the index holds about a result."""
    keys = _series_keys(result) if result.origin == "measured" else {}
    versions = engine_versions(result)
    tests = []
    for run_cell in (RunCell(result, cell) for cell in result.cells if cell.id in keys):
        params = run_cell.cell.params
        means = {
            name: metric.launch_means
            for name, metric in run_cell.cell.metrics.items()
            if name.endswith(("_tok_s", "ttft_ms", "itl_ms")) and min(metric.launch_means) > 0
        }
        if not (metric := _main_metric(run_cell)) or metric not in means:
            continue
        settings = [f"{key}={value}" for key, value in run_cell.key.settings if key != "args"]
        test = PastTest(
            key=keys[run_cell.cell.id],
            machine=_machine(run_cell)[0],
            model=_model_name(run_cell),
            engine=run_cell.kind or params.engine,
            name=" ".join([short_name(params), *manner(params)]),
            settings=" ".join([*settings, *params.args, f"engine={params.engine}"]),
            metric=metric,
            launch_means=means,
            facts=_engine_facts(run_cell, versions.get(params.engine)),
            setup=None if run_cell.is_external else _setup_hash(result, params),
        )
        tests.append(test)
    facts = differences.machine_facts(result.environment, differences.throttled(result.cells))
    facts["benchlock's method"] = result.method
    return PastRun(
        id=result.run_id,
        date=result.created_at.astimezone(UTC).isoformat(timespec="microseconds"),
        label=result.label,
        folder=str(folder.absolute()),
        hardware=result.environment.hardware.name,
        cpu=result.environment.host.cpu,
        facts={_FACT_TITLES.get(name, name): str(value) for name, value in facts.items() if value},
        tests=tests,
    )


def _add_to_index(runs: Sequence[PastRun]) -> None:
    """Add runs to the index, or warn if it cannot be written. No command fails for that."""
    try:
        index.append(runs)
    except OSError as error:
        log.warning(
            "The history cannot be saved, since %s cannot be written: %s. "
            "Set XDG_STATE_HOME to a folder that you may write in.",
            index.index_file(),
            error.strerror,
        )


def record(result: Result, folder: Path) -> None:
    _add_to_index([past_run(result, folder)])


def _to_the_hour(date: str) -> datetime:
    """Round a date down to the hour, so that a bundle tells no more than the drift needs."""
    return datetime.fromisoformat(date).replace(minute=0, second=0, microsecond=0)


def runs_over_time(plan: Plan) -> dict[str, dict[str, list[DatedRun]]]:
    """Return, by cell and rate, the earlier runs that show how far this machine drifts.

    They are the runs of the same setup since its last step. An external server has none, since
    nothing tells whether the same thing is still behind its URL.
    """
    cell_ids = {_setup_hash(plan, cell.params): cell.id for cell in plan.cells if not cell.skipped}
    earlier = [
        replace(run, tests=[replace(test, key=cell_ids[test.setup])])
        for run in index.past_runs()
        for test in run.tests
        if test.setup and test.setup in cell_ids and run.id != plan.run_id
    ]
    evidence: dict[str, dict[str, list[DatedRun]]] = {}
    for series in series_of(earlier):
        start = series.changes[-1].index if series.changes else 0
        points = series.points[start:][-MOST_OVER_TIME:]
        for rate in (name for name in series.test.launch_means if name.endswith("_tok_s")):
            dated = [
                DatedRun(created_at=_to_the_hour(point.run.date), launch_means=means)
                for point in points
                if (means := point.test.launch_means.get(rate))
            ]
            if len(usual := without_accidents(dated)) > 1:
                evidence.setdefault(series.test.key, {})[rate] = usual
    return evidence


def _run_folders(top: str, known: set[str]) -> Iterator[str]:
    """Yield the finished runs in a folder and below it, without the rounds of studies."""
    for folder, subfolders, files in os.walk(top):
        if "result.json" in files and folder not in known:
            yield folder
        is_leaf = "result.json" in files or "study.json" in files
        subfolders[:] = [] if is_leaf else [n for n in subfolders if f"{folder}/{n}" not in known]


def _read(folder: str) -> Iterator[PastRun]:
    # Judging needs most of benchlock, and most calls find no new folder.
    from benchlock.bundle.results import load

    try:
        yield past_run(load(folder), Path(folder))
    except BenchlockError as error:
        log.warning("A run is left out of the history: %s", error)


def _is_new_or_changed(run: PastRun, indexed: Mapping[str, PastRun]) -> bool:
    """Tell whether a run is new, has changed or has moved. A copy of an indexed run is not."""
    old = indexed.get(run.id)
    return not old or replace(run, folder=old.folder) != old or not Path(old.folder).exists()


def with_folders(named: Sequence[Path]) -> list[PastRun]:
    """Return the past runs, after adding those in the named folders and in the usual place."""
    for path in named:
        if not path.expanduser().is_dir():
            raise BadInputError(f"--add {path}: there is no such folder. {CHECK_PATH}")
    runs = {run.id: run for run in index.past_runs()}
    known = {run.folder for run in runs.values()}
    # What the user names is read again, since it may have been replaced since it was indexed.
    folders = [f for path in named for f in _run_folders(str(path.expanduser().absolute()), set())]
    folders += _run_folders(str(USUAL_PLACE.absolute()), known.union(folders))
    if len(folders) > MANY_FOLDERS:
        log.info("Reading %d run folders into the history.", len(folders))
    if new := [run for folder in folders for run in _read(folder) if _is_new_or_changed(run, runs)]:
        _add_to_index(new)
    return sorted((runs | {run.id: run for run in new}).values(), key=lambda run: run.date)
