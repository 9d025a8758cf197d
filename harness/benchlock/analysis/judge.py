"""From a plan and its journal to the result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchlock import __version__
from benchlock.analysis import baseline, checks, energy, metrics, stream_checks
from benchlock.analysis.case import Case, UnknownError
from benchlock.spec.manifest import ModelSource
from benchlock.spec.plan import Plan, PlannedCell
from benchlock.spec.result import Cell, Check, Result, Status
from benchlock.spec.samples import Entry, Launch

METHOD = 1


def judge(plan: Plan, journal: Sequence[Entry]) -> Result:
    by_cell = defaultdict(list)
    for entry in journal:
        by_cell[entry.cell].append(entry)
    idle = {trace.device: energy.idle_power(trace) for entry in journal for trace in entry.idle}
    judged = [_judge_cell(plan, cell, by_cell[cell.id]) for cell in plan.cells]
    sound = {cell.id: case for cell, case in judged if case and cell.status == "ok"}
    ratios = baseline.against(plan.cells, sound)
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
        cells=[cell.model_copy(update={"baseline": ratios.get(cell.id)}) for cell, _ in judged],
    )


def counts(entry: Entry) -> bool:
    return entry.error is None and not entry.pilot


def _case(plan: Plan, cell: PlannedCell, attempts: list[Entry]) -> Case | None:
    if not (entries := list(filter(counts, attempts))):
        return None
    name = cell.params.model
    weights = plan.models.get(name) if cell.given_weights else None
    written = plan.manifest.get("models", {}).get(name)
    source = ModelSource.model_construct(**written) if written else None
    return Case(cell.params, weights, plan.environment, entries, attempts, source)


def _judge_cell(plan: Plan, cell: PlannedCell, attempts: list[Entry]) -> tuple[Cell, Case | None]:
    found: list[Check] = []
    unknown: dict[str, str] = {}
    if case := _case(plan, cell, attempts):
        case, unknown = metrics.computed(case)
        found = list(_check(case))
    status, reason = _status(cell, attempts, found)
    judged = Cell(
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
        metrics=case.metrics if case else {},
        unknown=unknown,
        bounds=metrics.bounds(case) if case else {},
        requests=stream_checks.tally(attempts) if attempts and cell.params.slots else None,
        launches=[
            Launch(**{key: getattr(e, key) for key in Launch.model_fields}) for e in attempts
        ],
    )
    return judged, case


def _check(case: Case) -> Iterator[Check]:
    for check in checks.CHECKS:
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
