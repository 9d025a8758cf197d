"""The sheet of `benchlock compare`."""

from collections.abc import Iterator

from benchlock.records.comparison import Match, Unpaired
from benchlock.records.result import Result
from benchlock.report import changes
from benchlock.report.heading import left_out, ready_build, title
from benchlock.report.labels import labels
from benchlock.report.layout import Sheet, Table, numbered_notes
from benchlock.report.tables import number, times


def _remarks(match: Match) -> Iterator[str]:
    if match.refused:
        yield f"not compared: {match.refused}"
    if match.differs:
        yield f"B differs from A: {'; '.join(match.differs)}"
    if any(ratio.ci95 and ratio.interval_over == "repeats" for ratio in match.ratios.values()):
        yield "a side has one launch, so the interval covers only its repeats"
    if not all(ratio.ci95 for ratio in match.ratios.values()):
        yield "a side gives no count of its repeats, or has just one, so there is no interval"


def _rows(place: int, label: list[str], match: Match) -> Iterator[list[str]]:
    start = [str(place), *label]
    means = [number(mean) if mean else "" for mean in (match.base_mean, match.head_mean)]
    if not match.ratios:
        yield [*start, "", *means, ""]
    for name, ratio in match.ratios.items():
        yield [*start, name.removesuffix("_tok_s"), *means, times(ratio)]
        start, means = ["" for _ in start], ["", ""]


def sheet_of(base: Result, head: Result, found: Unpaired) -> Sheet:
    params = {cell.id: cell.params for cell in head.cells}
    names = labels([params[match.cell] for match in found.cells])
    numbered = enumerate(zip(names.rows, found.cells, strict=True), 1)
    rows = [row for place, (label, match) in numbered for row in _rows(place, label, match)]
    columns = ["#", *names.head, "tok/s", "A", "B", "B / A"]
    table = Table(columns, rows, frozenset({"#", "A", "B", "B / A"}))
    legend = "The runs were not paired, so drift is not cancelled."
    if any(ratio.ci95 for match in found.cells for ratio in match.ratios.values()):
        legend = f"In brackets is the 95% interval. {legend}"
    heading, notes = [], [legend]
    for mark, run in (("A", base), ("B", head)):
        which = "imported and unverified" if run.origin == "imported" else f"run {run.run_id[:8]}"
        heading.append(f"{mark}: {title(run)}, {which}")
        if run.left_out:
            notes.append(f"In {mark}, {left_out(run)}.")
        if remark := ready_build(run, run.cells):
            notes.append(f"{mark} ran {remark}.")
    notes += [*changes.causes(found.differences), *numbered_notes(list(map(_remarks, found.cells)))]
    return Sheet(heading, [table, *changes.differences_table(found.differences, "A", "B")], notes)
