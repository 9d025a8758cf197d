"""The sheet of `benchlock compare`, and its verdict."""

import math
from collections import Counter
from collections.abc import Iterator

from benchlock.manifest.params import describe
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import Match, Unpaired
from benchlock.records.metric import Ratio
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


def direction(ratio: Ratio) -> str | None:
    low, high = ratio.ci95 or (0, math.inf)
    return "faster" if low > 1 else "slower" if high < 1 else None


def _percents(ratio: Ratio) -> str:
    ends = " to ".join(f"{end - 1:+.1%}" for end in ratio.ci95 or ())
    return f"{ratio.ratio - 1:+.1%}" + (f" ({ends})" if ends else "")


def _rate_name(place: int, rate: str) -> str:
    return f"#{place} {rate.removesuffix('_tok_s')}"


def verdict(comparison: Unpaired, base: str = "A", head: str = "B") -> list[str]:
    """Say in a sentence whether the head run is faster, followed by the figures that show it."""
    ratios = {
        _rate_name(place, rate): ratio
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
    """Yield the reasons why B is not shown to lose at most `percent` in every test.

    A test's other rates are noisier than its main one, so they count only if they clearly lose.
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
            figures = f"{_rate_name(place, rate)} is {_percents(ratio)}"
            if high < floor:
                yield f"{figures}, which is a loss of more than {percent:g}%."
            elif low < floor and not rank:
                yield (
                    f"{figures}, so a loss of more than {percent:g}% is not ruled out. "
                    "Run more launches, or allow more."
                )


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
        notes += GEOMETRIC, "Intervals allow for the drift of a machine between separate runs."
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
    tables += differences_table(comparison.differences, "A", "B")
    return Sheet(heading, tables, notes, verdict(comparison))
