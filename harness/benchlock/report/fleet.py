"""One table for all the hosts of a fleet, in which the hosts that ran a test stand together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.records.cell_key import MACHINE_SETTINGS
from benchlock.records.comparison import Match, Unpaired
from benchlock.records.result import Result
from benchlock.report.changes import interval_remarks
from benchlock.report.heading import engines_text, machine, prebuilt_remark, which_run
from benchlock.report.layout import Sheet, Table, labels, numbered_notes
from benchlock.report.tables import figure, number, times

Place = tuple[str, str]
"""The ids of a run and of one of its cells."""
_OF_THE_MACHINE = dict.fromkeys((*MACHINE_SETTINGS, "min_measured_s"))
_FIGURES = frozenset({"#", "tok/s", "TTFT ms", "mJ/token"})


def _leaders(comparisons: Sequence[Unpaired]) -> dict[Place, tuple[Place, Match]]:
    """Map each cell to its match on the first host with a figure for it, or else on any host."""
    leaders: dict[Place, tuple[Place, Match]] = {}
    pairs = ((runs, match) for runs in comparisons for match in runs.cells if match.base)
    for runs, match in sorted(pairs, key=lambda pair: not pair[1].ratios):
        leaders.setdefault((runs.head, match.cell), ((runs.base, str(match.base)), match))
    return leaders


def _remarks(run_cell: RunCell, leader: str, match: Match | None) -> Iterator[str]:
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
        yield f"differs from {leader}: {'; '.join(match.differs)}"
    yield from interval_remarks(match)
    rate = next(iter(match.ratios), "")
    if match.head_mean and match.base_mean:
        means = number(match.head_mean), number(match.base_mean)
        if means[0] != number(cell.metrics[rate].mean):
            yield f"the ratio is that of the geometric means, {' against '.join(means)} tok/s"


def _figures(run_cell: RunCell, leader: str, match: Match | None) -> list[str]:
    cell = run_cell.cell
    metrics = cell.metrics if cell.status == "ok" else {}
    rate = main_metric(cell.params.workload, metrics)
    ratio = match.ratios.get(rate or "") if match else None
    return [
        figure(metrics[rate], interval=True) if rate else cell.status,
        f"{times(ratio)} {leader}" if ratio else "",
        *(
            figure(metrics[name], interval=False) if name in metrics else ""
            for name in ("ttft_ms", "mj_per_token")
        ),
    ]


def sheet_of(
    runs: Mapping[str, Result], errors: Mapping[str, str], comparisons: Sequence[Unpaired]
) -> Sheet:
    """Return the sheet of a fleet, given each host's result or error and their comparisons."""
    hosts = {run.run_id: name for name, run in runs.items()}
    leaders = _leaders(comparisons)
    groups = defaultdict(list)
    for run in runs.values():
        for cell in run.cells:
            place = run.run_id, cell.id
            while place in leaders:
                place = leaders[place][0]
            groups[place].append(RunCell(run, cell))
    run_cells = [run_cell for group in groups.values() for run_cell in group]
    names = labels([c.cell.params.model_copy(update=_OF_THE_MACHINE) for c in run_cells])
    rows = []
    remarks = []
    for row_number, (run_cell, label) in enumerate(zip(run_cells, names.rows, strict=True), 1):
        run_id = run_cell.run.run_id
        first, match = leaders.get((run_id, run_cell.cell.id), (None, None))
        leader = hosts[first[0]] if first else ""
        rows.append([str(row_number), *label, hosts[run_id], *_figures(run_cell, leader, match)])
        remarks.append(list(_remarks(run_cell, leader, match)))
    head = ["#", *names.head, "host", "tok/s", "ratio to host", "TTFT ms", "mJ/token"]
    filled = [column for column in range(len(head)) if any(row[column] for row in rows)]
    shown_head, *shown_rows = ([row[column] for column in filled] for row in (head, *rows))
    heading = [
        f"{name}: {machine(run)}, {engines_text(run)}, {which_run(run)}"
        for name, run in runs.items()
    ]
    notes = ["tok/s is the test's main rate. ± and the brackets are 95% intervals."]
    notes += (f"{name} did not finish: {text}" for name, text in errors.items())
    tables = [Table(shown_head, shown_rows, _FIGURES)] if rows else []
    return Sheet(heading, tables, [*notes, *numbered_notes(remarks)])
