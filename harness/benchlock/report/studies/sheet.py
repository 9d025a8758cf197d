"""What every study's sheet has, around the part that its kind writes."""

from benchlock.analysis.commands import Locate, nowhere
from benchlock.base.units import count_text, duration_text
from benchlock.bundle.study_contents import StudyResults
from benchlock.records.study import BisectQuestion, CapacityQuestion, TuneQuestion
from benchlock.report.heading import machine, stack_lines
from benchlock.report.layout import Answer, Sheet


def _of_its_kind(whole: StudyResults) -> Sheet:
    # The strategies need numpy, which showing a run does without.
    from benchlock.report.studies import bisect, capacity, tune

    match question := whole.study.question:
        case TuneQuestion():
            return tune.sheet_of(whole, question)
        case BisectQuestion():
            return bisect.sheet_of(whole, question)
        case CapacityQuestion():
            return capacity.sheet_of(whole, question)


def _warnings(whole: StudyResults) -> list[str]:
    """Each check's latest, of the confirmations and of the last round."""
    latest = {
        check.name: f"{name}: {check.name} warns: {check.detail}"
        for name, asked, result in whole.rounds
        if asked.purpose == "confirm" or result is whole.results[-1]
        for cell in result.cells
        for check in cell.checks
        if check.outcome == "warn"
    }
    return list(latest.values())


def sheet_of(whole: StudyResults, locate: Locate = nowhere) -> Sheet:
    from benchlock.studies.strategy import concluded

    study, results = whole.study, whole.results
    if study.status == "running":
        answers = [Answer("It has not ended. --resume goes on.")]
    else:
        # Derived again, so that the command has this machine's paths or none.
        study = concluded(study, results, locate)
        answers = [Answer(f"Inconclusive: {study.reason}.")] if study.reason else []
    heading = [f"{study.kind} {study.name}"]
    if results:
        heading = [f"{heading[0]} on {machine(results[-1])}", *stack_lines(results[-1])]
    budget = f" of {duration_text(study.budget_s)}" if study.budget_s else ""
    spent = f"{count_text(study.launches, 'launch')} took {duration_text(study.spent_s)}{budget}."
    own = _of_its_kind(StudyResults(study, results))
    notes = [spent, *own.notes, *_warnings(whole)]
    return Sheet(heading, own.tables, notes, answers=answers + own.answers)
