"""A bundle of several runs of one benchmark, which shows how far its machine drifts.

The latest run lies at the bundle's top as a single run does, and gives the figures. The others lie
under runs/, and widen or narrow the tolerance that the bundle claims.
"""

from collections.abc import Mapping, Sequence

from benchlock.analysis.compare import differences
from benchlock.bundle import contents
from benchlock.bundle.archive import FlawError, Members
from benchlock.records.metric import DatedRun, with_runs_over_time
from benchlock.records.result import Cell, Result

_FOLDER = "runs"


def filed(number: int, members: Members) -> Members:
    """Return an earlier run's files under their names in the bundle. No figure rests on logs."""
    kept = (name for name in members if not name.startswith("logs/"))
    return {f"{_FOLDER}/{number:03}/{name}": members[name] for name in kept}


def folders(members: Mapping[str, bytes]) -> list[str]:
    """Return the folder of each earlier run in a bundle."""
    numbers = {name.partition("/")[0] for name in contents.files_in(members, _FOLDER)}
    return [f"{_FOLDER}/{number}" for number in sorted(numbers)]


def _valid_cells(result: Result) -> dict[str, Cell]:
    return {cell.id: cell for cell in result.cells if cell.status == "ok"}


def mismatch(run: Result, known: Sequence[Result]) -> str | None:
    """Return why a run is not a new repetition of the first `known` run, or None if it is one."""
    latest = known[0]
    if any(run.run_id == other.run_id or run.created_at == other.created_at for other in known):
        return "that run is there twice"
    if not differences.is_same_device(run.environment, latest.environment):
        return "it ran on other hardware"
    cells = _valid_cells(run)
    shared = [cell for cell in _valid_cells(latest).values() if cell.id in cells]
    if not shared:
        return "they have no valid test in common"
    if any(cell.params != cells[cell.id].params for cell in shared):
        return "its tests have other settings"
    for name in run.models.keys() & latest.models.keys():
        if run.models[name].sha256 != latest.models[name].sha256:
            return f"its model {name} has other weights"
    for name in sorted({cell.params.engine for cell in shared}):
        builds = (side.environment.engines[name] for side in (run, latest))
        if any(differences.of_engine(*builds)):
            return f"its engine {name} is another build"
    return None


def check_earlier_runs(
    members: Mapping[str, bytes], latest: Result
) -> tuple[list[Result], list[str]]:
    """Judge a bundle's earlier runs again, and list the corrections to their stated results."""
    known = [latest]
    corrections = []
    for folder in folders(members):
        judged, corrected = contents.check_inner_run(members, folder)
        if reason := mismatch(judged.result, known):
            raise FlawError(f"{folder} does not repeat the bundle's run: {reason}")
        known.append(judged.result)
        corrections += corrected
    return known[1:], corrections


def combined(latest: Result, others: Sequence[Result]) -> Result:
    """Return the latest result, with all the runs as the evidence of each rate's drift."""
    if not others:
        return latest
    runs = [(run.created_at, _valid_cells(run)) for run in (*others, latest)]

    def over_time(cell: Cell, rate: str) -> list[DatedRun]:
        metrics = ((at, cells[cell.id].metrics.get(rate)) for at, cells in runs if cell.id in cells)
        return [
            DatedRun(created_at=date, launch_means=metric.launch_means)
            for date, metric in metrics
            if metric and min(metric.launch_means, default=0) > 0
        ]

    cells = []
    for cell in latest.cells:
        rates = {name: over_time(cell, name) for name in cell.metrics if name.endswith("_tok_s")}
        cells.append(cell.model_copy(update={"metrics": with_runs_over_time(cell.metrics, rates)}))
    return latest.model_copy(update={"cells": cells})
