"""From a plan and its journal to the result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchlock import __version__
from benchlock.analysis import checks, energy, gpu_checks, metrics
from benchlock.analysis.case import Case, UnknownError
from benchlock.spec.plan import Plan, PlannedCell
from benchlock.spec.result import Cell, Check, Metric, Result, Status
from benchlock.spec.samples import Entry, Launch

METHOD = 1


def judge(plan: Plan, journal: Sequence[Entry]) -> Result:
    by_cell = defaultdict(list)
    for entry in journal:
        by_cell[entry.cell].append(entry)
    idle = {trace.device: energy.idle_power(trace) for entry in journal for trace in entry.idle}
    return Result(
        schema=1,
        method=METHOD,
        benchlock_version=__version__,
        run_id=plan.run_id,
        created_at=plan.created_at,
        kind="run",
        origin="measured",
        salt=plan.salt,
        manifest=plan.manifest,
        environment=plan.environment,
        idle_power_w={device: watts for device, watts in idle.items() if watts is not None},
        models=plan.models,
        cells=[_judge_cell(plan, cell, by_cell[cell.id]) for cell in plan.cells],
    )


def counts(entry: Entry) -> bool:
    return entry.error is None and not entry.pilot


def _judge_cell(plan: Plan, cell: PlannedCell, attempts: list[Entry]) -> Cell:
    entries = list(filter(counts, attempts))
    found: list[Check] = []
    figures: dict[str, Metric] = {}
    unknown: dict[str, str] = {}
    if entries:
        shape = plan.models[cell.params.model].shape
        case = Case(cell.params, shape, plan.environment, entries, attempts)
        figures, unknown = metrics.compute(case)
        found = list(_check(replace(case, metrics=figures)))
    status, reason = _status(cell, attempts, found)
    return Cell(
        id=cell.id,
        params=cell.params,
        status=status,
        reason=reason,
        checks=found,
        samples=[
            sample.model_copy(update={"warmup": True}) if entry.pilot else sample
            for entry in attempts
            for sample in entry.samples
        ],
        metrics=figures,
        unknown=unknown,
        launches=[
            Launch(**{key: getattr(e, key) for key in Launch.model_fields}) for e in attempts
        ],
    )


def _check(case: Case) -> Iterator[Check]:
    for check in (*gpu_checks.CHECKS, *checks.CHECKS):
        try:
            finding = check(case)
        except UnknownError as reason:
            finding = "unknown", str(reason)
        if finding:
            yield Check(name=check.__name__, outcome=finding[0], detail=finding[1])


def _status(
    cell: PlannedCell, attempts: list[Entry], found: list[Check]
) -> tuple[Status, str | None]:
    if cell.skipped:
        return "skipped", cell.skipped
    finished = {entry.launch for entry in attempts if counts(entry)}
    if errors := [e.error for e in attempts if e.error and e.launch not in finished]:
        return "failed", errors[-1]
    if len(finished) < cell.params.launches:
        done = f"{len(finished)} of {cell.params.launches} launches"
        return "failed", f"the run stopped after {done}; --resume finishes it"
    if failed := [check.detail for check in found if check.outcome == "fail"]:
        return "invalid", "; ".join(failed)
    return "ok", None
