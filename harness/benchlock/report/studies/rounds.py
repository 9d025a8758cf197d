"""The table of a search's rounds."""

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
            with_span(each.change_percent, each.ci_percent)
            for each in result.ab.cells
            if each.change_percent is not None
        ]
        return ", ".join(changes) or str(result.ab.cells[0].reason)
    good = sum(cell.status == "ok" and (not goal or goal in cell.metrics) for cell in result.cells)
    return f"{good} of {len(result.cells)} cells ok"


def table_of(whole: StudyResults, purpose: Callable[[Round], str], goal: str | None) -> Table:
    """A cell of the search counts as ok only if it has the goal's figure."""
    rows = []
    for name, asked, result in whole.rounds:
        found = _outcome(result, None if asked.purpose == "quality" else goal)
        took = duration_text(asked.seconds or 0)
        rows.append([name, purpose(asked), str(asked.launches), took, found])
    figures = ["launches", "took"]
    return Table(["round", "for", *figures, "found"], rows, frozenset(figures))
