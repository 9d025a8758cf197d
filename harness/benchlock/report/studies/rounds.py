"""The table of a study's rounds."""

from collections.abc import Callable

from benchlock.base.units import duration_text
from benchlock.bundle.study_contents import StudyResults
from benchlock.records.result import Result
from benchlock.records.study import Round
from benchlock.report.changes import with_span
from benchlock.report.layout import Table


def _outcome(result: Result, goal: str | None) -> str:
    if result.ab:
        changes = [
            with_span(change.change_percent, change.ci_percent)
            for change in result.ab.cells
            if change.change_percent is not None
        ]
        return ", ".join(changes) or str(result.ab.cells[0].reason)
    good = sum(cell.status == "ok" and (not goal or goal in cell.metrics) for cell in result.cells)
    return f"{good} of {len(result.cells)} tests ok"


def table_of(whole: StudyResults, purpose: Callable[[Round], str], goal: str | None) -> Table:
    """Return a row for each round. A test counts as ok only if it has the goal's figure."""
    rows = []
    for name, step, result in whole.rounds:
        outcome = _outcome(result, None if step.purpose == "quality" else goal)
        took = duration_text(step.seconds or 0)
        rows.append([name, purpose(step), str(step.launches), took, outcome])
    figures = ["launches", "took"]
    return Table(["round", "purpose", *figures, "outcome"], rows, frozenset(figures))
