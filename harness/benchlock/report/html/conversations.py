"""The charts of conversations."""

from collections.abc import Iterator

from benchlock.records.result import Cell, Result, Stage
from benchlock.report.heading import machine
from benchlock.report.html import charts
from benchlock.report.html.charts import Chart, Curve
from benchlock.report.html.speeds import INTERVALS, MOST_CURVES
from benchlock.report.labels import labels


def _curve(label: str, stages: list[Stage], metric: str, by_turn: bool) -> Curve:
    points = [
        (each.at if by_turn else each.prompt_tokens or each.at, found.mean, found.ci95)
        for each in stages
        if (found := each.metrics.get(metric))
    ]
    return Curve(label, points)


def _depths(cell: Cell) -> list[Stage]:
    """Generated conversations are all alike, so each of their turns is one depth."""
    return cell.by_depth if cell.params.prompt else cell.by_turn


def of(result: Result) -> Iterator[Chart]:
    cells = [cell for cell in result.cells if cell.status == "ok" and cell.by_turn]
    names = (
        [" · ".join(row) for row in labels([cell.params for cell in cells]).rows] if cells else []
    )
    for title, metric, by_turn in (
        ("Time to first token by turn, ms", "ttft_ms", True),
        ("Prompt reused by turn, %", "cache_reuse_percent", True),
        ("Time to first token by depth, ms", "ttft_ms", False),
        ("Decode by depth, tok/s", "decode_tok_s", False),
    ):
        every = (
            _curve(name, cell.by_turn if by_turn else _depths(cell), metric, by_turn)
            for name, cell in zip(names, cells, strict=True)
        )
        lines = [each for each in every if each.points]
        about, across = f"On {machine(result)}. {INTERVALS}", "turn" if by_turn else "prompt tokens"
        for start in range(0, len(lines), MOST_CURVES):
            yield charts.curves(title, about, across, lines[start : start + MOST_CURVES])
