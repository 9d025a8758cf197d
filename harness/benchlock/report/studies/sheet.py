"""The heading and the notes that every study's report has, around the part for its kind."""

from benchlock.analysis.commands import Locate, nowhere
from benchlock.base.units import count_text, duration_text
from benchlock.bundle.study_contents import StudyResults
from benchlock.records.study import BisectQuestion, CapacityQuestion, TuneQuestion
from benchlock.report.heading import machine, stack_lines
from benchlock.report.layout import Answer, Sheet
from benchlock.report.sheet import check_text


def _part_for_kind(whole: StudyResults, is_local: bool) -> Sheet:
    # The strategies need numpy, which showing a run does without.
    from benchlock.report.studies import bisect, capacity, tune

    match question := whole.study.question:
        case TuneQuestion():
            return tune.sheet_of(whole, question)
        case BisectQuestion():
            return bisect.sheet_of(whole, question, is_local)
        case CapacityQuestion():
            return capacity.sheet_of(whole, question)


def _warnings(whole: StudyResults) -> list[str]:
    """Return the latest warning of each check in the confirmations and the last round."""
    latest = {
        check.name: f"{name}: {check_text(check)}"
        for name, step, result in whole.rounds
        if step.purpose == "confirm" or result is whole.results[-1]
        for cell in result.cells
        for check in cell.checks
        if check.outcome == "warn"
    }
    return list(latest.values())


def _time_text(seconds: float) -> str:
    """Return a time precisely enough to compare what was spent with a short budget."""
    return f"{seconds:.0f} s" if seconds < 600 else duration_text(seconds)


def sheet_of(whole: StudyResults, locate: Locate = nowhere) -> Sheet:
    """Return a study's report. `locate` finds the weights for a command in its answer."""
    from benchlock.studies.strategy import concluded

    study = whole.study
    results = whole.results
    if study.status == "running":
        answers = [Answer("The study has not ended. Repeat its command with --resume to go on.")]
    else:
        # The answer is derived again, so that its command has this machine's paths or none.
        study = concluded(study, results, locate)
        answers = [Answer(f"Inconclusive: {study.reason}.")] if study.reason else []
    heading = [f"{study.kind} {study.name}"]
    if results:
        heading = [f"{heading[0]} on {machine(results[-1])}", *stack_lines(results[-1])]
    budget = f" of {_time_text(study.budget_s)}" if study.budget_s else ""
    spent = f"{count_text(study.launches, 'launch')} took {_time_text(study.spent_s)}{budget}."
    part = _part_for_kind(StudyResults(study, results), locate is not nowhere)
    notes = [spent, *part.notes, *_warnings(whole)]
    return Sheet(heading, part.tables, notes, answers=answers + part.answers)
