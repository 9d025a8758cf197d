"""A/Bs, reproductions and comparisons as tables and notes."""

from collections.abc import Callable, Iterator, Sequence

from benchlock.records.ab_plan import StoredSide
from benchlock.records.comparison import (
    Ab,
    Change,
    Difference,
    PairedChange,
    RepeatedChange,
    Reproduction,
)
from benchlock.records.result import Cell
from benchlock.report.labels import labels
from benchlock.report.layout import Table
from benchlock.report.tables import number

CAUSES = {
    "power limit": "it lowers the clocks under load, prefill most",
    "throttling": "heat or a power brake lowers the clocks",
    "IOMMU": "translation slows an integrated GPU's reads of memory",
    "governor": "it slows the CPU thread that feeds the card",
    "PCIe link": "it matters where layers are on the CPU or on several cards",
}
_FIGURES = frozenset("#,base,head,theirs,yours,change,95% interval,90% interval".split(","))
_SIGMA = "\N{GREEK SMALL LETTER SIGMA}"


def _shown(value: float | None, text: Callable[[float], str]) -> str:
    return "" if value is None else text(value)


def signed(percent: float) -> str:
    return f"{percent:+.1f}%"


def span(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:+.1f} to {interval[1]:+.1f}" if interval else ""


def with_span(percent: float, interval: tuple[float, float] | None) -> str:
    return f"{signed(percent)} ({span(interval)})"


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _figures(change: Change) -> list[str]:
    text = "{:.5f}".format if change.metric == "kld" else number
    means = (_shown(mean, text) for mean in (change.base_mean, change.head_mean))
    return [*means, _shown(change.change_percent, signed), span(change.ci_percent)]


def _units(changes: Sequence[Change]) -> str:
    names = dict.fromkeys(each.metric.removesuffix("_tok_s") for each in changes if each.metric)
    rates = " or ".join(name for name in names if name != "kld")
    units = [f"{rates} tok/s"] if rates else []
    units += ["KLD for quality"] if "kld" in names else []
    return f"The means are {', or '.join(units)}."


def side_text(side: StoredSide) -> str:
    if not (revision := side.revision):
        return side.name
    more = " and uncommitted work" if revision.uncommitted else ""
    return f"{side.name} ({revision.commit[:12]}{more})"


def ab_tables(ab: Ab, cells: Sequence[Cell], numbers: Sequence[int]) -> Iterator[Table]:
    by_id = {cell.id: cell for cell in cells}
    names = labels([by_id[change.cell].params for change in ab.cells])
    numbered = list(zip(map(str, numbers), names.rows, ab.cells, strict=True))
    for control, title in ((False, "target"), (True, "control")):
        rows = [
            [place, *name, *_figures(change), _verdict(change, by_id)]
            for place, name, change in numbered
            if change.control == control
        ]
        head = ["#", *names.head[:-1], title, "base", "head", "change", "95% interval", "verdict"]
        if rows:
            yield Table(head, rows, _FIGURES)
    head = ["#", "pairs won", f"paired {_SIGMA}", "t", "p (Holm)", "plain paired t"]
    rows = [
        [
            place,
            f"{change.won} of {change.pairs}"
            + (f", {len(change.void)} void" if change.void else ""),
            _shown(change.paired_stdev_percent, "{:.2f}%".format),
            _shown(change.t, "{:.2f}".format),
            _shown(change.p_holm, _p_value),
            _shown(change.paired_t, "{:.2f}".format),
        ]
        for place, _, change in numbered
        if change.won is not None
    ]
    if rows:
        yield Table(head, rows, frozenset(head))


def _verdict(change: PairedChange, cells: dict[str, Cell]) -> str:
    statuses = (cells[name].status for name in (change.cell, change.base))
    return next((status for status in statuses if status != "ok"), change.verdict)


def ab_legend(ab: Ab) -> Iterator[str]:
    measured = [change for change in ab.cells if change.ci_percent]
    if ab.geomean_percent is not None:
        targets = [change for change in ab.cells if not change.control]
        count = sum(not change.control for change in measured)
        over = f"{count} of the {len(targets)} targets" if count < len(targets) else "the targets"
        mean = with_span(ab.geomean_percent, ab.geomean_ci_percent)
        yield f"Geometric mean over {over}: {mean}."
    if any(each.control and each.verdict in ("faster", "slower") for each in ab.cells):
        yield "A control moved: the change reaches further than meant, or the machine is uneven."
    if measured:
        yield f"{_units(ab.cells)} Unchanged is within ±{ab.margin_percent:g}%."


def ab_remarks(change: PairedChange, head: Cell) -> Iterator[str]:
    if change.reason:
        yield change.reason
    if change.control and change.verdict in ("faster", "slower"):
        yield "this control moved"
    if change.void and change.metric:
        yield f"a failed launch voided pair {', '.join(str(each + 1) for each in change.void)}"
    if change.step_percent is not None:
        where = f"at pair {(change.step_at_pair or 0) + 1}"
        yield f"the machine's speed stepped by {signed(change.step_percent)} {where}; run it again"
    target, interval = head.params.target_ci_percent, change.ci_percent
    at_limit = change.pairs + len(change.void) == head.params.max_launches
    if target and interval and at_limit and interval[1] - interval[0] > 2 * target:
        yield f"the interval is wider than ±{target:g}%; raise max_launches"


def reproduction_table(found: Reproduction, cells: Sequence[Cell]) -> Table:
    names, places = labels([cell.params for cell in cells]), {c.id: n for n, c in enumerate(cells)}
    rows = [
        [str(places[each.cell] + 1), *names.rows[places[each.cell]], *_figures(each), each.verdict]
        for each in found.cells
    ]
    head = ["#", *names.head, "theirs", "yours", "change", "90% interval", "verdict"]
    return Table(head, rows, _FIGURES)


def differences_table(differences: Sequence[Difference], base: str, head: str) -> Iterator[Table]:
    if rows := [[each.what, each.base, each.head] for each in differences]:
        yield Table(["differs", base, head], rows)


def causes(differences: Sequence[Difference]) -> Iterator[str]:
    if len(differences) > 1:
        yield "What differs is listed with the likeliest cause of a gap first."
    yield from (f"{each.what}: {CAUSES[each.what]}." for each in differences if each.what in CAUSES)


def reproduction_legend(found: Reproduction) -> Iterator[str]:
    if not found.same_hardware:
        yield "This is other hardware, so it is a comparison and no reproduction."
    if any(change.metric for change in found.cells):
        yield f"{_units(found.cells)} Reproduced is within ±{found.tolerance_percent:g}%."
    for same, words in ((True, "are identical to"), (False, "are not")):
        if names := [name for name, each in found.same_binaries.items() if each == same]:
            yield f"The binaries of {' and '.join(names)} {words} the publisher's."
    if (texts := {each.same_text for each in found.cells} - {None}) == {True}:
        yield "The greedy texts are the publisher's."
    elif texts:
        yield "Greedy texts may differ between machines, whose kernels round differently."
    if not found.differences:
        yield "Nothing on record differs between the two machines and stacks."
    yield from causes(found.differences)


def reproduction_remarks(change: RepeatedChange, cell: Cell, found: Reproduction) -> Iterator[str]:
    if change.reason and cell.status == "ok":
        yield change.reason
    if more := change.more_launches:
        sides = {"yours": more["head"], "the publisher's": more["base"]}
        whose = (f"{count} more launches of {side}" for side, count in sides.items() if count)
        yours = len(cell.metrics[str(change.metric)].launch_means) + more["head"]
        how = f": --set launches={yours}" if more["head"] else ""
        yield f"about {' and '.join(whose)} would settle it{how}"
    for theirs in found.original_ab.cells if found.original_ab else ():
        if theirs.cell == cell.id and theirs.change_percent is not None:
            again = ", and this run does not show that" if cell.id in found.lost_findings else ""
            yield f"their head was {signed(theirs.change_percent)}, {theirs.verdict}{again}"
