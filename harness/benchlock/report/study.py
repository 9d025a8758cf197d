"""The parts of a report that all studies share, around the part that each kind supplies."""

from collections.abc import Sequence

from benchlock.analysis.commands import nowhere
from benchlock.analysis.study import concluded
from benchlock.base.units import count_text, duration_text
from benchlock.bundle.study_contents import StudyResults
from benchlock.records.result import Result
from benchlock.records.study import Study
from benchlock.records.study_kinds import module_of
from benchlock.report.answer import local_weights
from benchlock.report.changes import change_text
from benchlock.report.heading import is_external, machine, software_lines, which_run
from benchlock.report.layout import Answer, Sheet, Table
from benchlock.report.sheet import check_text


def _outcome(result: Result, goal: str | None) -> str:
    if result.ab:
        changes = [
            change_text(change.change_percent, change.ci_percent)
            for change in result.ab.cells
            if change.change_percent is not None
        ]
        return ", ".join(changes) or str(result.ab.cells[0].reason)
    good = sum(cell.status == "ok" and (not goal or goal in cell.metrics) for cell in result.cells)
    return f"{good} of {len(result.cells)} tests ok"


def rounds_table(
    study: Study, results: Sequence[Result], goal: str | None = None, purposes: Sequence[str] = ()
) -> Table:
    """Return the table of a study's rounds. A test counts as ok only if it measured `goal`."""
    purposes = purposes or [step.purpose for step in study.asked]
    rows = []
    for name, purpose, step, result in zip(
        study.rounds, purposes, study.asked, results, strict=False
    ):
        outcome = _outcome(result, None if step.purpose == "quality" else goal)
        rows.append([name, purpose, str(step.launches), duration_text(step.seconds or 0), outcome])
    figures = ["launches", "took"]
    return Table(["round", "purpose", *figures, "outcome"], rows, figures)


def _warnings(study: Study, results: Sequence[Result]) -> list[str]:
    """Return the latest warning of each check in the confirmations and the last round."""
    latest = {
        check.name: f"{name}: {check_text(check)}"
        for name, step, result in zip(study.rounds, study.asked, results, strict=False)
        if step.purpose == "confirm" or result is results[-1]
        for cell in result.cells
        for check in cell.checks
        if check.outcome == "warn"
    }
    return list(latest.values())


def _time_text(seconds: float) -> str:
    """Return a time precisely enough to compare what was spent with a short budget."""
    return f"{seconds:.0f} s" if seconds < 600 else duration_text(seconds)


def sheet_of(whole: StudyResults, is_local: bool = False) -> Sheet:
    """Return a study's report. Only a local one names this machine's files in its command."""
    study = whole.study
    results = whole.results
    if study.status == "running":
        answers = [Answer("The study has not ended. Repeat its command with --resume to go on.")]
    else:
        # The answer is derived again, so that its command has this machine's paths or none.
        models = (weights for result in results for weights in result.models.values())
        locate = local_weights(models) if is_local else nowhere
        study = concluded(study, results, locate)
        answers = [Answer(f"Inconclusive: {study.reason}.")] if study.reason else []
    heading = [f"{study.kind} {study.name}"]
    if results:
        heading[0] += f" on {machine(results[-1])}"
        heading += [which_run(results[-1]), *software_lines(results[-1])]
    budget = f" of {_time_text(study.budget_s)}" if study.budget_s else ""
    # Nothing is launched for an external server.
    is_served = results and is_external(results[-1])
    work = count_text(len(results), "round") if is_served else count_text(study.launches, "launch")
    part: Sheet = module_of(study.kind, "report").sheet_of(study, results, is_local)
    notes = [
        f"{work} took {_time_text(study.spent_s)}{budget}.",
        *part.notes,
        *_warnings(study, results),
    ]
    return Sheet(heading, part.tables, notes, answers=answers + part.answers)
