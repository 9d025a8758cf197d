"""The sheet of `benchlock compare`, and its verdict."""

from collections.abc import Iterator

from benchlock.records.comparison import Match, Unpaired
from benchlock.records.result import Result
from benchlock.report.changes import GEOMETRIC, causes, differences_table, interval_remarks
from benchlock.report.heading import engines_text, left_out, prebuilt_remark, title, which_run
from benchlock.report.layout import Sheet, Table, labels, numbered_notes
from benchlock.report.tables import number, times


def _match_remarks(match: Match) -> Iterator[str]:
    if match.refused:
        yield f"not compared: {match.refused}"
    if match.differs:
        yield f"B differs from A: {'; '.join(match.differs)}"
    yield from interval_remarks(match)


def _match_rows(place: int, label: list[str], match: Match) -> Iterator[list[str]]:
    start = [str(place), *label]
    means = ["" if mean is None else number(mean) for mean in (match.base_mean, match.head_mean)]
    if not match.ratios:
        yield [*start, "", *means, ""]
    for name, ratio in match.ratios.items():
        yield [*start, name.removesuffix("_tok_s"), *means, times(ratio)]
        start = [""] * len(start)
        means = ["", ""]


def comparison_sheet(base: Result, head: Result, comparison: Unpaired) -> Sheet:
    """Return the sheet of `benchlock compare` for one run against the first."""
    matches = comparison.cells
    params = {cell.id: cell.params for cell in head.cells}
    names = labels([params[match.cell] for match in matches])
    numbered = enumerate(zip(names.rows, matches, strict=True), 1)
    rows = [row for place, (label, match) in numbered for row in _match_rows(place, label, match)]
    columns = ["#", *names.head, "tok/s", "A", "B", "B / A"]
    tables = [Table(columns, rows, frozenset({"#", "A", "B", "B / A"}))] if rows else []
    ratios = [ratio for match in matches for ratio in match.ratios.values()]
    notes = ["In brackets is the 95% interval."] if any(ratio.ci95 for ratio in ratios) else []
    if any(ratio.interval_over == "launches" for ratio in ratios):
        notes.append(GEOMETRIC)
    if ratios:
        notes.append("The runs were made apart, so a change in the machine counts as a change too.")
    heading = []
    for mark, run in (("A", base), ("B", head)):
        heading.append(f"{mark}: {title(run)}, {which_run(run)}, {engines_text(run)}")
        if run.left_out:
            notes.append(f"In {mark}, {left_out(run)}.")
        if remark := prebuilt_remark(run, run.cells):
            notes.append(f"{mark} ran {remark}.")
    skips = dict.fromkeys(cell.reason for cell in head.cells if cell.status == "skipped")
    notes += (f"B skipped some tests: {reason}" for reason in skips)
    notes += [*causes(comparison.differences), *numbered_notes(list(map(_match_remarks, matches)))]
    return Sheet(heading, [*tables, *differences_table(comparison.differences, "A", "B")], notes)
