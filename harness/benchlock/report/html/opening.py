"""The one answer with which a page of several runs opens, and the chart that shows it."""

from collections.abc import Sequence

from benchlock.analysis.compare import matching
from benchlock.records.result import Result
from benchlock.report import comparison, history
from benchlock.report.changes import differences_table
from benchlock.report.heading import engines_text, prebuilt_mark
from benchlock.report.html import charts, over_time
from benchlock.report.html.charts import Bar, Chart
from benchlock.report.html.speeds import INTERVALS, MOST_BARS
from benchlock.report.layout import Answer, labels

Opening = tuple[Answer, Chart]
# Fewer runs than this are compared with each other, and more are a series.
FEWEST_FOR_SERIES = 4
MOST_DETAILS = 4


def _as_series(results: Sequence[Result]) -> Opening | None:
    """Open with the history of a test, if all the runs are repetitions of it."""
    all_series = over_time.series_through(results, ())
    if not (whole := [series for series in all_series if len(series.points) == len(results)]):
        return None
    series = whole[0]
    (headline, *causes), *earlier = history.findings(series)
    details = [*causes, f"The test is {history.title_of(series, all_series)}."]
    details += map(" ".join, earlier)
    return Answer(headline, details[:MOST_DETAILS]), over_time.chart(series, all_series)


def _against_first(runs: Sequence[tuple[str, Result]]) -> Opening | None:
    """Open with the verdict of `compare` on each run against the first."""
    (base_name, base), *heads = runs
    verdicts = []
    bars = []
    for name, head in heads:
        pair = matching.compare(base, head)
        names = labels([cell.params for cell in head.cells]).rows if head.cells else []
        tests = {cell.id: " · ".join(row) for cell, row in zip(head.cells, names, strict=True)}
        if compared := [match for match in pair.cells if match.ratios]:
            verdicts.append(comparison.verdict(pair, base_name, name)[0])
        if len(heads) == 1:
            rows = (
                row for table in differences_table(pair.differences, "", "") for row in table.rows
            )
            verdicts += [f"{what}: from {old} to {new}" for what, old, new in rows][:MOST_DETAILS]
        for match in compared:
            for rate, ratio in match.ratios.items():
                parts = [name if heads[1:] else "", tests[match.cell]]
                parts.append(rate.removesuffix("_tok_s") if len(match.ratios) > 1 else "")
                low, high = (100 * (end - 1) for end in ratio.ci95 or (1, 1))
                series = charts.VERDICT_SERIES[comparison.direction(ratio) or "unchanged"]
                label = " · ".join(filter(None, parts))
                interval = (low, high) if ratio.ci95 else None
                text = f"{ratio.ratio - 1:+.1%}"
                bars.append(Bar(label, 100 * (ratio.ratio - 1), interval, text, series))
    if not bars:
        return None
    about = INTERVALS
    if len(runs) == 2:
        about += "".join(f" {name}: {engines_text(result)}." for name, result in runs)
    if len(bars) > MOST_BARS:
        about = f"These are the first {MOST_BARS} of {len(bars)}. {about}"
    chart = charts.changes(f"Change in speed from {base_name}", about, bars[:MOST_BARS], 0)
    return Answer(verdicts[0], verdicts[1:]), chart


def of_runs(runs: Sequence[tuple[str, Result]]) -> Opening | None:
    """Return the opening for named runs, or None if they have nothing in common."""
    results = [result for _, result in runs]
    runs = [(name + prebuilt_mark(result), result) for name, result in runs]
    as_series = _as_series(results) if len(runs) >= FEWEST_FOR_SERIES else None
    return as_series or _against_first(runs)
