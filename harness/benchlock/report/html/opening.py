"""What a page says first: a run's answer, where its sheet has none."""

from collections import Counter
from dataclasses import dataclass

from benchlock.analysis.cell_data import main_metric
from benchlock.records.comparison import Ab
from benchlock.records.result import Cell, Result
from benchlock.report import changes
from benchlock.report.labels import labels
from benchlock.report.layout import Answer
from benchlock.report.tables import TITLES, figure

MOST_FIGURES = 4


@dataclass(frozen=True)
class Figure:
    value: str
    unit: str
    label: str


def _main(cell: Cell) -> str | None:
    if "later_turn_ttft_ms" in cell.metrics:
        return "later_turn_ttft_ms"
    return main_metric(cell.params.workload, cell.metrics)


def figures(result: Result) -> list[Figure]:
    """The first ok cell of each workload and engine, then others if there is room."""
    if result.comparison or not result.cells:
        return []
    names, seen = labels([cell.params for cell in result.cells]).rows, Counter[object]()
    ranked = []
    for place, (cell, name) in enumerate(zip(result.cells, names, strict=True)):
        if cell.status == "ok" and (metric := _main(cell)):
            seen[kind := (cell.params.workload, cell.params.engine)] += 1
            value = figure(cell.metrics[metric], interval=True)
            ranked.append((seen[kind], place, Figure(value, TITLES[metric], " · ".join(name))))
    return [each for *_, each in sorted(sorted(ranked)[:MOST_FIGURES], key=lambda row: row[1])]


def of_ab(ab: Ab) -> Answer:
    counts = Counter(each.verdict for each in ab.cells if not each.control)
    if len(counts) == 1:
        verdict = next(iter(counts))
        headline = (
            "The A/B is inconclusive." if verdict == "inconclusive" else f"The head is {verdict}."
        )
    else:
        found = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        headline = f"Of the head's {counts.total()} tests: {found}."
    return Answer(headline, list(changes.ab_legend(ab)))
