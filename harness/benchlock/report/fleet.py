"""The table that compares the hosts of a fleet, with the rows of each test side by side."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.records.cell_key import MACHINE_SETTINGS
from benchlock.records.comparison import Match, Unpaired
from benchlock.records.result import Cell, Result
from benchlock.report.changes import interval_remarks
from benchlock.report.heading import engines_text, machine, prebuilt_remark, which_run
from benchlock.report.layout import Sheet, Table, labels, numbered_notes
from benchlock.report.tables import figure, number, times

Place = tuple[str, str]
"""The ids of a run and of one of its cells."""
_WITHOUT_MACHINE_SETTINGS = dict.fromkeys((*MACHINE_SETTINGS, "min_measured_s"))
_FIGURES = ("#", "tok/s", "TTFT ms", "mJ/token")


def _references(comparisons: Sequence[Unpaired]) -> dict[Place, tuple[Place, Match]]:
    """Map each cell to the cell that it is compared with: the first host's that has a figure."""
    references: dict[Place, tuple[Place, Match]] = {}
    pairs = ((runs, match) for runs in comparisons for match in runs.cells if match.base)
    for runs, match in sorted(pairs, key=lambda pair: not pair[1].ratios):
        references.setdefault((runs.head, match.cell), ((runs.base, str(match.base)), match))
    return references


def _remarks(run_cell: RunCell, reference: str, match: Match | None) -> Iterator[str]:
    cell = run_cell.cell
    if cell.reason:
        yield f"{cell.status}: {cell.reason}"
        return
    if run_cell.is_external:
        blind = ", or read its sensors" if cell.params.device == "server" else ""
        yield f"an external server: benchlock cannot rebuild its software{blind}"
    if remark := prebuilt_remark(run_cell.run, [cell]):
        yield remark
    if warned := [check.name for check in cell.checks if check.outcome == "warn"]:
        yield f"these checks warn: {', '.join(warned)}"
    if not match:
        return
    if match.differs:
        yield f"differs from {reference}: {'; '.join(match.differs)}"
    yield from interval_remarks(match)
    rate = next(iter(match.ratios), "")
    if match.head_mean and match.base_mean:
        means = number(match.head_mean), number(match.base_mean)
        if means[0] != number(cell.metrics[rate].mean):
            yield f"the ratio is that of the geometric means, {' against '.join(means)} tok/s"


def _figures(cell: Cell, reference: str, match: Match | None) -> dict[str, str]:
    metrics = cell.metrics if cell.status == "ok" else {}
    means = {name: figure(metric, interval=False) for name, metric in metrics.items()}
    rate = main_metric(cell.params.workload, metrics)
    ratio = match.ratios.get(rate or "") if match else None
    return {
        "tok/s": figure(metrics[rate]) if rate else cell.status,
        "ratio to host": f"{times(ratio)} {reference}" if ratio else "",
        "TTFT ms": means.get("ttft_ms", ""),
        "mJ/token": means.get("mj_per_token", ""),
    }


def sheet_of(
    runs: Mapping[str, Result], errors: Mapping[str, str], comparisons: Sequence[Unpaired]
) -> Sheet:
    """Return the sheet of a fleet, given each host's result or error and their comparisons."""
    hosts = {run.run_id: name for name, run in runs.items()}
    references = _references(comparisons)
    groups = defaultdict(list)
    for run in runs.values():
        for cell in run.cells:
            place = run.run_id, cell.id
            while place in references:
                place = references[place][0]
            groups[place].append(RunCell(run, cell))
    run_cells = [run_cell for group in groups.values() for run_cell in group]
    names = labels([c.cell.params.model_copy(update=_WITHOUT_MACHINE_SETTINGS) for c in run_cells])
    rows = []
    remarks = []
    for row_number, (run_cell, label) in enumerate(zip(run_cells, names.rows, strict=True), 1):
        run_id = run_cell.run.run_id
        first, match = references.get((run_id, run_cell.cell.id), (None, None))
        reference = hosts[first[0]] if first else ""
        row = {"#": str(row_number)} | dict(zip(names.head, label, strict=True))
        rows.append(row | {"host": hosts[run_id]} | _figures(run_cell.cell, reference, match))
        remarks.append(list(_remarks(run_cell, reference, match)))
    heading = [
        f"{name}: {machine(run)}, {engines_text(run)}, {which_run(run)}"
        for name, run in runs.items()
    ]
    notes = ["tok/s is the test's main rate. ± and the brackets are 95% intervals."]
    notes += (f"{name} did not finish: {text}" for name, text in errors.items())
    tables = [Table.of(rows, _FIGURES)] if rows else []
    return Sheet(heading, tables, [*notes, *numbered_notes(remarks)])
