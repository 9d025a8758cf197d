"""The tables and notes of A/Bs, reproductions and `benchlock compare`."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from benchlock.analysis.compare.paired import SIGNIFICANT
from benchlock.diagnosis.causes import CAUSES
from benchlock.manifest.params import describe
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import (
    Ab,
    Change,
    Difference,
    Match,
    PairedChange,
    RepeatedChange,
    Reproduction,
    Unpaired,
)
from benchlock.records.metric import Ratio
from benchlock.records.result import Cell, Result
from benchlock.report.heading import engines_text, left_out_text, prebuilt_remark, title, which_run
from benchlock.report.layout import Sheet, Table, labels, numbered_notes
from benchlock.report.tables import direction, number, phase_of, times
from benchlock.report.verdicts import FACT_TITLES

GEOMETRIC = "Speeds that are compared are geometric means over the launches."
_FIGURES = ("#", "base", "head", "theirs", "yours", "change", "95% interval", "90% interval")


def _optional(value: float | None, text: Callable[[float], str]) -> str:
    return "" if value is None else text(value)


def signed(percent: float) -> str:
    return f"{percent:+.1f}%"


def _interval_text(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:+.1f} to {interval[1]:+.1f}" if interval else ""


def change_text(percent: float, interval: tuple[float, float] | None) -> str:
    return f"{signed(percent)} ({_interval_text(interval)})"


def _compared_means(change: Change, head: Cell) -> tuple[float | None, float | None]:
    """Return the base's and the head's means, such that the change is the one between them.

    A change is estimated on logarithms, so it lies between geometric means and not between the
    stored arithmetic ones. In an A/B, the base's is thereby corrected for the machine's drift.
    """
    metric = head.metrics.get(change.metric or "")
    if change.change_percent is None or change.metric == "kld" or not metric:
        return change.base_mean, change.head_mean
    mean = statistics.geometric_mean(metric.launch_means or [metric.mean])
    return mean / (1 + change.change_percent / 100), mean


def _figures(change: Change, head: Cell) -> list[str]:
    text = "{:.5f}".format if change.metric == "kld" else number
    means = (_optional(mean, text) for mean in _compared_means(change, head))
    return [*means, _optional(change.change_percent, signed), _interval_text(change.ci_percent)]


def _arithmetic_means(change: Change, head: Cell) -> Iterator[str]:
    """Yield a note with the arithmetic means, if they differ from the table's geometric ones."""
    stored = [_optional(mean, number) for mean in (change.base_mean, change.head_mean)]
    if stored != [_optional(mean, number) for mean in _compared_means(change, head)]:
        yield f"the arithmetic means are {' and '.join(stored)}"


def _units(changes: Sequence[Change]) -> str:
    names = dict.fromkeys(phase_of(c.metric) for c in changes if c.metric)
    rates = " or ".join(name.replace("_", " ") for name in names if name != "kld")
    units = [f"{rates} tok/s, as geometric means"] if rates else []
    units += ["KLD for quality"] if "kld" in names else []
    return f"The figures are {', or '.join(units)}."


def ab_tables(ab: Ab, cells: Sequence[Cell], numbers: Sequence[int]) -> Iterator[Table]:
    by_id = {cell.id: cell for cell in cells}
    names = labels([by_id[change.cell].params for change in ab.cells])
    numbered = list(zip(map(str, numbers), names.rows, ab.cells, strict=True))
    for control, kind in ((False, "test"), (True, "control")):
        rows = [
            [place, *name, *_figures(change, by_id[change.cell]), _ab_verdict(change, by_id)]
            for place, name, change in numbered
            if change.control == control
        ]
        head = ["#", *names.head[:-1], kind, "base", "head", "change", "95% interval", "verdict"]
        if rows:
            yield Table(head, rows, _FIGURES)
    head = ["#", "pairs with head faster", "spread between pairs", "p-value"]
    rows = [
        [
            place,
            f"{change.won} of {change.pairs}"
            + (f", {len(change.void)} void" if change.void else ""),
            _optional(change.paired_stdev_percent, "{:.2f}%".format),
            _optional(change.p_holm, lambda p: "<0.001" if p < 0.001 else f"{p:.3f}"),
        ]
        for place, _, change in numbered
        if change.won is not None
    ]
    if rows:
        yield Table(head, rows, head)


def _ab_verdict(change: PairedChange, cells: dict[str, Cell]) -> str:
    statuses = (cells[name].status for name in (change.cell, change.base))
    return next((status for status in statuses if status != "ok"), change.verdict)


def ab_legend(ab: Ab) -> Iterator[str]:
    measured = [change for change in ab.cells if change.ci_percent]
    if ab.geomean_percent is not None:
        tests = sum(not change.control for change in ab.cells)
        count = sum(not change.control for change in measured)
        over = f"{count} of the {tests} tests" if count < tests else "the tests"
        mean = change_text(ab.geomean_percent, ab.geomean_ci_percent)
        yield f"Geometric mean over {over}: {mean}."
    if any(change.control and change.verdict in ("faster", "slower") for change in ab.cells):
        yield "A control moved: the change has a side effect, or the machine is unsteady."
    if measured:
        yield f"{_units(ab.cells)} Unchanged means within ±{ab.margin_percent:g}%."
        yield (
            "The p-value is how often noise alone gives so large a change in any of the tests. "
            f"Faster and slower need it under {SIGNIFICANT:g}."
        )


def ab_remarks(change: PairedChange, head: Cell) -> Iterator[str]:
    if change.reason:
        yield change.reason
    if change.control and change.verdict in ("faster", "slower"):
        yield "this control moved"
    if change.void and change.metric:
        yield f"a failed launch voided pair {', '.join(str(pair + 1) for pair in change.void)}"
    if change.step_percent is not None:
        where = f"at pair {(change.step_at_pair or 0) + 1}"
        yield f"the machine's speed stepped by {signed(change.step_percent)} {where}; run it again"
    target = head.params.target_ci_percent
    interval = change.ci_percent
    at_limit = change.pairs + len(change.void) == head.params.max_launches
    if target and interval and at_limit and interval[1] - interval[0] > 2 * target:
        yield f"the interval is wider than ±{target:g}%; raise max_launches"
    yield from _arithmetic_means(change, head)


def reproduction_table(reproduction: Reproduction, cells: Sequence[Cell]) -> Table:
    names = labels([cell.params for cell in cells])
    changes = {change.cell: change for change in reproduction.cells}
    rows = [
        [str(place), *name, *_figures(change, cell), change.verdict]
        for place, (cell, name) in enumerate(zip(cells, names.rows, strict=True), 1)
        if (change := changes.get(cell.id))
    ]
    head = ["#", *names.head, "theirs", "yours", "change", "90% interval", "verdict"]
    return Table(head, rows, _FIGURES)


def differences_table(differences: Sequence[Difference], base: str, head: str) -> Iterator[Table]:
    if rows := [[FACT_TITLES.get(d.what, d.what), d.base, d.head] for d in differences]:
        yield Table(["differs", base, head], rows)


def difference_notes(differences: Sequence[Difference]) -> Iterator[str]:
    if len(differences) > 1:
        yield "What differs is listed with the likeliest cause of a gap first."
    effects = {cause.fact: cause.effect for cause in CAUSES}
    effects["processor model"] = "the two processors have one name, but are different models"
    yield from (f"{d.what}: {effects[d.what]}." for d in differences if d.what in effects)


def _drift_note(changes: Sequence[RepeatedChange]) -> Iterator[str]:
    """Say how much drift the widest interval allows for, and how that was estimated."""
    widest = max(changes, key=lambda change: change.allowance_percent or 0, default=None)
    if not widest or not widest.ci_percent or not widest.allowance_percent:
        return
    sides = zip(widest.runs_over_time or (), ("the publisher's", "your"), strict=False)
    evidence = " and ".join(f"{count} runs on {whose} machine" for count, whose in sides if count)
    basis = f"as {evidence} suggest" if evidence else "assumed from the noise between launches"
    yield f"The intervals allow for a drift of up to {widest.allowance_percent:.1f}%, {basis}."


def reproduction_legend(reproduction: Reproduction) -> Iterator[str]:
    changes = reproduction.cells
    if not reproduction.same_hardware:
        yield "The two runs are on different hardware, so this is a comparison, not a reproduction."
    if any(change.metric for change in changes):
        yield f"{_units(changes)} Reproduced means within ±{reproduction.tolerance_percent:g}%."
    yield from _drift_note(changes)
    for wanted, words in ((True, "are identical to"), (False, "are not")):
        if names := [name for name, same in reproduction.same_binaries.items() if same == wanted]:
            yield f"The binaries of {' and '.join(names)} {words} the publisher's."
    if (texts := {change.same_text for change in changes} - {None}) == {True}:
        yield "The greedy texts are the same as the publisher's."
    elif texts:
        yield "Greedy texts may differ between machines, whose kernels round differently."
    # Where a test differs, the sheet ends with the likely causes instead.
    if not reproduction.differences and all(change.verdict != "differs" for change in changes):
        yield "Both runs record the same hardware, settings and software versions."
    yield from difference_notes(reproduction.differences)


def reproduction_remarks(change: RepeatedChange, cell: Cell, whole: Reproduction) -> Iterator[str]:
    if change.reason and cell.status == "ok":
        yield change.reason
    if more := change.more_launches:
        sides = {"yours": more["head"], "the publisher's": more["base"]}
        whose = (f"{count} more launches of {side}" for side, count in sides.items() if count)
        yours = len(cell.metrics[str(change.metric)].launch_means) + more["head"]
        how = f": --set launches={yours}" if more["head"] else ""
        yield f"about {' and '.join(whose)} would settle it{how}"
    for theirs in whole.original_ab.cells if whole.original_ab else ():
        if theirs.cell == cell.id and theirs.change_percent is not None:
            again = ", and this run does not show that" if cell.id in whole.lost_findings else ""
            yield f"their head was {signed(theirs.change_percent)}, {theirs.verdict}{again}"
    yield from _arithmetic_means(change, cell)


def interval_remarks(match: Match) -> Iterator[str]:
    """Yield a warning if the ratios of two matched tests have no interval over launches."""
    if any(ratio.ci95 and ratio.interval_over == "repeats" for ratio in match.ratios.values()):
        yield "a run has one launch, so the interval covers only its repeats"
    if not all(ratio.ci95 for ratio in match.ratios.values()):
        yield "a run has only one repeat, or does not say how many, so there is no interval"


def _match_remarks(match: Match) -> Iterator[str]:
    if match.refused:
        yield f"not compared: {match.refused}"
    if match.differs:
        yield f"B differs from A: {'; '.join(match.differs)}"
    yield from interval_remarks(match)


def _match_rows(place: int, label: list[str], match: Match) -> Iterator[list[str]]:
    start = [str(place), *label]
    means = [_optional(mean, number) for mean in (match.base_mean, match.head_mean)]
    if not match.ratios:
        yield [*start, "", *means, ""]
    for name, ratio in match.ratios.items():
        yield [*start, phase_of(name), *means, times(ratio)]
        start = [""] * len(start)
        means = ["", ""]


def _percents(ratio: Ratio) -> str:
    ends = " to ".join(f"{end - 1:+.1%}" for end in ratio.ci95 or ())
    return f"{ratio.ratio - 1:+.1%}" + (f" ({ends})" if ends else "")


def _rate_label(place: int, rate: str) -> str:
    return f"#{place} {phase_of(rate)}"


def verdict(comparison: Unpaired, base: str = "A", head: str = "B") -> list[str]:
    """Return a sentence on whether the head run is faster, and then the figures behind it."""
    ratios = {
        _rate_label(place, rate): ratio
        for place, match in enumerate(comparison.cells, 1)
        for rate, ratio in match.ratios.items()
    }
    if not ratios:
        return ["No verdict: the runs have no test in common."]
    ends = [end - 1 for ratio in ratios.values() for end in ratio.ci95 or ()]
    if not ends:
        return ["No verdict: there are too few repeats to tell a change from noise."]
    changed = {name: way for name, ratio in ratios.items() if (way := direction(ratio))}
    if not changed:
        return [
            f"No clear change: the difference between {base} and {head} is within the noise.",
            f"A change from {min(ends):+.1%} to {max(ends):+.1%} could go unseen. "
            "`benchlock ab` sees smaller ones.",
        ]
    counts = Counter(changed.values())
    sentence = f"{head} is {next(iter(counts))} than {base}."
    if counts.most_common(1)[0][1] < len(ratios):
        parts = [f"{way} than {base} in {count}" for way, count in counts.most_common()]
        rest = ", with no clear change in the rest" if len(changed) < len(ratios) else ""
        sentence = f"{head} is {' and '.join(parts)} of {len(ratios)} speeds{rest}."
    return [sentence, *(f"{name}: {_percents(ratios[name])}" for name in changed)]


def regressions(base: Result, head: Result, comparison: Unpaired, percent: float) -> Iterator[str]:
    """Yield the reasons why run B fails `--fail-on-regression PERCENT` against run A.

    A test's main rate must be shown to lose at most `percent`. Its other rates are noisier, so they
    fail only if they clearly lose more.
    """
    floor = 1 - percent / 100
    timed = {cell.id for cell in head.cells if WORKLOADS[cell.params.workload].is_timed}
    measured_before = {cell.id for cell in base.cells if cell.status == "ok"}
    for cell in head.cells:
        if cell.status == "skipped" and cell.id in measured_before & timed:
            yield f"B skipped {describe(cell.params)}, which A measured."
    for place, match in enumerate(comparison.cells, 1):
        if not match.ratios and match.cell in timed:
            yield f"#{place} could not be compared: {match.refused}."
        for rank, (rate, ratio) in enumerate(match.ratios.items()):
            low, high = ratio.ci95 or (0, math.inf)
            figures = f"{_rate_label(place, rate)} is {_percents(ratio)}"
            if high < floor:
                yield f"{figures}, which is a loss of more than {percent:g}%."
            elif low < floor and not rank:
                yield (
                    f"{figures}, so a loss of more than {percent:g}% is not ruled out. "
                    "Measure both again with a higher --set launches=N, or allow a larger loss."
                )


def comparison_sheet(base: Result, head: Result, comparison: Unpaired) -> Sheet:
    """Return the sheet of `benchlock compare` for one run against the first."""
    matches = comparison.cells
    params = {cell.id: cell.params for cell in head.cells}
    names = labels([params[match.cell] for match in matches])
    numbered = enumerate(zip(names.rows, matches, strict=True), 1)
    rows = [row for place, (label, match) in numbered for row in _match_rows(place, label, match)]
    columns = ["#", *names.head, "tok/s", "A", "B", "B / A"]
    tables = [Table(columns, rows, ("#", "A", "B", "B / A"))] if rows else []
    ratios = [ratio for match in matches for ratio in match.ratios.values()]
    notes = ["In brackets is the 95% interval."] if any(ratio.ci95 for ratio in ratios) else []
    if any(ratio.interval_over == "launches" for ratio in ratios):
        notes += GEOMETRIC, "Intervals allow for the drift of a machine between separate runs."
    heading = []
    for mark, run in (("A", base), ("B", head)):
        heading.append(f"{mark}: {title(run)}, {which_run(run)}, {engines_text(run)}")
        if run.left_out:
            notes.append(f"In {mark}, {left_out_text(run)}.")
        if remark := prebuilt_remark(run, run.cells):
            notes.append(f"{mark} ran {remark}.")
    skips = dict.fromkeys(cell.reason for cell in head.cells if cell.status == "skipped")
    notes += (f"B skipped some tests: {reason}" for reason in skips)
    notes += [
        *difference_notes(comparison.differences),
        *numbered_notes(list(map(_match_remarks, matches))),
    ]
    tables += differences_table(comparison.differences, "A", "B")
    return Sheet(heading, tables, notes, verdict(comparison))
