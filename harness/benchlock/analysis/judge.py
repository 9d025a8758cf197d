"""The pure function from a plan and its journal to the result."""

from collections.abc import Sequence
from dataclasses import replace

from benchlock import __version__
from benchlock.analysis.cell_data import CellData
from benchlock.analysis.checks import checks, stream_checks
from benchlock.analysis.compare import matching, paired, reproduction
from benchlock.analysis.metrics import context, energy, metrics
from benchlock.analysis.progress import Progress
from benchlock.manifest.params import FEWEST_LAUNCHES
from benchlock.records.metric import with_runs_over_time
from benchlock.records.plan import Plan, PlannedCell
from benchlock.records.reasons import Code, code_of_cell
from benchlock.records.result import Cell, Check, Result, Status
from benchlock.records.samples import Entry, Launch
from benchlock.telemetry import gpu_activity

METHOD = 4


def judge(plan: Plan, journal: Sequence[Entry]) -> Result:
    """Compute every cell's metrics, checks and status, and the comparisons between cells."""
    progress = Progress(plan, journal)
    judged = [judge_cell(progress, cell) for cell in plan.cells]
    valid = {cell.id: data for cell, data in judged if data and cell.status == "ok"}
    baselines = matching.against_baselines(plan, valid)
    plains = paired.against_plain(plan, valid)
    cells = [
        cell.model_copy(update={"baseline": baselines.get(cell.id), "plain": plains.get(cell.id)})
        for cell, _ in judged
    ]
    ab = paired.judge_ab(plan.ab_plan, progress, cells) if plan.ab_plan else None
    original = plan.original
    comparison = reproduction.judge(original, plan.environment, cells, ab) if original else ab
    return Result(
        schema=1,
        method=METHOD,
        benchlock_version=__version__,
        run_id=plan.run_id,
        created_at=plan.created_at,
        kind=comparison.kind if comparison else "run",
        origin="measured",
        salt=plan.salt,
        manifest=plan.manifest,
        environment=plan.environment,
        idle_power_w=_idle_power(plan, journal),
        models=plan.models,
        cells=cells,
        comparison=comparison,
        label=plan.label,
        prices=plan.prices,
    )


def _idle_power(plan: Plan, journal: Sequence[Entry]) -> dict[str, float]:
    """Return each device's idle power. A GPU that was under load at the start has none."""
    gpus = {gpu.id: gpu for gpu in plan.environment.hardware.gpus}
    powers = {}
    for trace in (trace for entry in journal for trace in entry.idle):
        gpu = gpus.get(trace.device)
        was_loaded = gpu and trace.rest and gpu_activity.sign_of_load(trace.rest, gpu)
        if not was_loaded and (watts := energy.idle_power(trace)):
            powers[trace.device] = watts
    return powers


def _with_other_side(progress: Progress, cell: str) -> CellData | None:
    data = progress.data(cell)
    pairing = progress.pairings.get(cell)
    if not data or not pairing:
        return data
    if cell == pairing.head:
        return replace(data, side="head", other_side=progress.data(pairing.base))
    return replace(data, side="base", other_side=progress.data(pairing.head))


def judge_cell(progress: Progress, cell: PlannedCell) -> tuple[Cell, CellData | None]:
    """Compute one cell's metrics, checks and status. Its data is None if no launch counts."""
    if data := _with_other_side(progress, cell.id):
        data = metrics.with_metrics(data)
    results = list(checks.run_checks(data)) if data else []
    own_failures = (entry for entry in progress.failures(cell.id) if entry.cell == cell.id)
    if on_cpu := [entry for entry in own_failures if entry.error_code == Code.CPU_FALLBACK]:
        results = [check for check in results if check.name != "device_used"]
        results.append(Check(name="device_used", outcome="fail", detail=str(on_cpu[-1].error)))
    status, reason, code = _status(progress, cell, results)
    earlier_runs = progress.plan.runs_over_time.get(cell.id, {})
    attempts = progress.attempts(cell.id)
    counted = set(map(id, progress.counted(cell.id)))
    judged = Cell(
        id=cell.id,
        params=cell.params,
        status=status,
        reason=reason,
        reason_code=code,
        checks=results,
        # A pilot, or the good half of a broken pair, has only warmed the machine.
        samples=[
            sample
            if entry.error or id(entry) in counted
            else sample.model_copy(update={"warmup": True})
            for entry in attempts
            for sample in entry.samples
        ],
        metrics=with_runs_over_time(data.metrics, earlier_runs) if data else {},
        unknown=data.unknown if data else {},
        bounds=metrics.bounds(data) if data else {},
        requests=stream_checks.tally(attempts) if attempts and cell.params.slots else None,
        by_turn=context.by_turn(data) if data else [],
        by_depth=context.by_depth(data) if data else [],
        launches=[
            Launch(**{key: getattr(e, key) for key in Launch.model_fields}) for e in attempts
        ],
    )
    return judged, data


def _status(
    progress: Progress, cell: PlannedCell, results: list[Check]
) -> tuple[Status, str | None, str | None]:
    """Return the cell's status, and its reason as a sentence and as a code."""
    if cell.skipped:
        return "skipped", cell.skipped, cell.skipped_code or code_of_cell("skipped", cell.skipped)
    done = progress.done(cell.id)
    wanted = progress.wanted(cell.id)
    failures = progress.failures(cell.id)
    tried = done | {entry.launch for entry in failures if not entry.pilot}
    # An A/B can do without some of its pairs.
    enough = cell.id in progress.pairings and len(tried) >= wanted and len(done) >= FEWEST_LAUNCHES
    if failures and not done and (lack := failures[-1].evidence.lacks):
        return "skipped", lack, Code.UNSUPPORTED
    if failures and (failures[-1].cell, failures[-1].error_code) == (cell.id, Code.CPU_FALLBACK):
        return "invalid", failures[-1].error, Code.CHECK_FAILED
    if failures and not enough:
        last = failures[-1]
        if last.cell != cell.id:
            return "failed", f"the other side failed: {last.error}", Code.OTHER_SIDE_FAILED
        return "failed", last.error, last.error_code
    if len(tried) < wanted:
        build = progress.builds.get(cell.params.engine)
        launches = "passes" if build and build.outside else "launches"
        reason = f"the run stopped after {len(done)} of {wanted} {launches}; --resume finishes it"
        return "failed", reason, Code.UNFINISHED
    if failed := [check.detail for check in results if check.outcome == "fail"]:
        return "invalid", "; ".join(failed), Code.CHECK_FAILED
    return "ok", None, None
