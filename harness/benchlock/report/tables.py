"""A result's tables. Only ok cells show figures: a number gets quoted without its status."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from benchlock.analysis.cell_data import interface_of
from benchlock.base.units import size_text
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.metric import METRICS, Metric, Ratio
from benchlock.records.result import Cell, Result, Stage
from benchlock.report.choices import Costs, choices
from benchlock.report.layout import Table, labels

Column = Callable[[Cell], str]
# llama-perplexity prints each chunk's KLD to five places.
SMALLEST_KLD = 0.00001
MOST_TURNS = 8
TITLES = {name: spec.title for name, spec in METRICS.items() if spec.title}
TITLES["goodput_s"] = "req/s in limits"


def _places(value: float) -> int:
    """Return the decimal places that show three significant digits."""
    return max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0


def number(value: float) -> str:
    return f"{value:.{_places(value)}f}"


def figure(metric: Metric, interval: bool) -> str:
    """Return a metric's mean as text, with its 95% interval if that is asked for and usable."""
    if metric.unit == "share":
        return f"{metric.mean:.1%}"
    if metric.unit == "%" and metric.mean < 0.1:
        return "0"
    if metric.unit == "nats" and metric.mean < SMALLEST_KLD:
        return f"< {SMALLEST_KLD:.5f}"
    if not interval or not metric.ci95:
        return number(metric.mean)
    if metric.interval_over == "chunks" and metric.unit == "":
        return f"{number(metric.mean)} ({' to '.join(map(number, metric.ci95))})"
    if is_rough(metric):
        return f"~{number(metric.mean)}"
    half = max(metric.ci95[1] - metric.mean, metric.mean - metric.ci95[0])
    return f"{number(metric.mean)} ± {half:.{_places(metric.mean)}f}"


def is_rough(metric: Metric) -> bool:
    """Tell whether a metric's interval reaches below zero, where no speed or time can be."""
    return bool(metric.ci95 and metric.ci95[0] < 0)


def _of_metric(name: str, text: Callable[[Metric], str]) -> Column:
    return lambda c: text(c.metrics[name]) if c.status == "ok" and name in c.metrics else ""


def _means(*names: str, interval: bool = True) -> dict[str, Column]:
    return {TITLES[n]: _of_metric(n, lambda metric: figure(metric, interval)) for n in names}


def _phases(*phases: str) -> dict[str, Column]:
    return {
        f"{phase} {unit}": _of_metric(f"{phase}_{unit.lower()}", lambda m: number(m.mean))
        for phase in phases
        for unit in ("ms", "J")
    }


def _percentiles(metric: Metric) -> str:
    return " / ".join(number(ms) for ms in (metric.median, metric.p90, metric.p99) if ms)


def _requests(cell: Cell) -> str:
    return f"{cell.requests.succeeded} of {cell.requests.attempted}" if cell.requests else ""


def times(ratio: Ratio) -> str:
    interval = f" ({ratio.ci95[0]:.2f} to {ratio.ci95[1]:.2f})" if ratio.ci95 else ""
    return f"{ratio.ratio:.2f}x{interval}"


def _ratio(name: str) -> Column:
    return lambda c: (
        times(c.baseline.ratios[name]) if c.baseline and name in c.baseline.ratios else ""
    )


def _whole_rate(cell: Cell) -> str:
    """Return the output rate of a cell whose engine reports no separate decode rate."""
    return "" if "decode_tok_s" in cell.metrics else _means("output_tok_s")["output tok/s"](cell)


def _against_plain(cell: Cell) -> str:
    return "".join(map(times, cell.plain.ratios.values())) if cell.plain else ""


def _thinned(stages: list[Stage]) -> list[Stage]:
    """Keep the first two turns, the last, and a few evenly between. Charts show them all."""
    step = math.ceil(len(stages) / MOST_TURNS)
    return [turn for turn in stages if turn.at in (1, 2, stages[-1].at) or not turn.at % step]


def _stages(
    result: Result, title: str, stages_of: Callable[[Cell], list[Stage]], place: str
) -> Iterator[Table]:
    names = ("ttft_ms", "decode_tok_s", "cache_reuse_percent")
    rows = [
        [str(number), place.format(stage.at), f"{stage.prompt_tokens or 0:.0f}".lstrip("0")]
        + [figure(stage.metrics[n], n == "ttft_ms") if n in stage.metrics else "" for n in names]
        for number, cell in enumerate(result.cells, 1)
        for stage in (stages_of(cell) if cell.status == "ok" else ())
    ]
    head = ["#", title, "prompt tokens", *map(TITLES.__getitem__, names)]
    if rows:
        yield Table(head, rows, frozenset(head))


def tables(result: Result) -> Iterator[Table]:
    """Yield a run's tables. Each leaves out the rows and columns that would be empty."""
    names = labels([cell.params for cell in result.cells])
    places = {cell.id: place for place, cell in enumerate(result.cells)}

    def table(cells: list[Cell], columns: dict[str, Column], labelled: bool) -> Iterator[Table]:
        shown = {title: text for title, text in columns.items() if any(map(text, cells))}
        rows = [
            [str(places[cell.id] + 1), *(names.rows[places[cell.id]] if labelled else ()), *texts]
            for cell in cells
            if any(texts := [text(cell) for text in shown.values()])
        ]
        if rows:
            figures = frozenset(["#", *shown]) - {"status"}
            yield Table(["#", *(names.head if labelled else ()), *shown], rows, figures)

    def baseline(cell: Cell) -> str:
        against = cell.baseline
        if not against or not against.ratios:
            return ""
        return f"{against.engine} #{places[str(against.cell)] + 1}"

    status: dict[str, Column] = {"status": lambda cell: cell.status}
    served = [cell for cell in result.cells if WORKLOADS[cell.params.workload].under_load]
    trained = [c for c in result.cells if WORKLOADS[c.params.workload].tokens == "trained"]
    scored = [cell for cell in result.cells if not WORKLOADS[cell.params.workload].is_timed]
    apart = {cell.id for cell in (*served, *trained, *scored)}
    others = [cell for cell in result.cells if cell.id not in apart]
    steps = _means("train_tok_s") | _means("step_ms", "peak_memory_mib", interval=False)
    yield from table(trained, steps | status, labelled=True)
    yield from table(trained, _phases("forward", "backward", "optimizer"), labelled=False)
    mains = (WORKLOADS[cell.params.workload].main_metric for cell in others)
    speeds = _means("prefill_tok_s", "decode_tok_s", *dict.fromkeys(mains))
    speeds["output tok/s"] = _whole_rate
    yield from table(others, speeds | _means("ttft_ms") | status, labelled=True)
    drafting = [cell for cell in others if "draft_acceptance_percent" in cell.metrics or cell.plain]
    gains = {"speed-up": _against_plain} | _means("draft_acceptance_percent", interval=False)
    yield from table(drafting, gains | _means("peak_memory_mib", interval=False), labelled=True)
    yield from table(scored, _means("kld", "same_top_percent") | status, labelled=True)
    yield from table(scored, _means("perplexity"), labelled=False)
    builds = result.environment.engines
    in_torch = [c for c in others if interface_of(builds.get(c.params.engine)) == "library"]
    whole = _means("itl_ms", "output_tok_s", "peak_memory_mib", interval=False)
    yield from table(in_torch, whole | _phases("prefill", "decode"), labelled=False)
    load = {
        "total tok/s": _of_metric("output_tok_s", partial(figure, interval=True)),
        "tok/s per request": _of_metric("decode_tok_s", partial(figure, interval=False)),
        **_means("ttft_ms", "itl_ms", interval=False),
    }
    yield from table(served, load | status, labelled=True)
    counts = {"succeeded": _requests} | _means("goodput_s")
    yield from table(served, counts | _means("prefill_tok_s", interval=False), labelled=False)
    latencies = {TITLES[n]: _of_metric(n, _percentiles) for n in ("ttft_ms", "itl_ms", "e2e_ms")}
    yield from table(served, latencies, labelled=False)
    reuse = _means("cache_reuse_percent", interval=False)
    yield from table(served, _means("first_turn_ttft_ms", "later_turn_ttft_ms") | reuse, False)
    yield from _stages(result, "turn", lambda cell: _thinned(cell.by_turn), "{}")
    # Generated conversations are all alike, so each of their turns is one depth already.
    yield from _stages(result, "depth", lambda c: c.by_depth if c.params.prompt else [], "to {}")
    costs = Costs(result)

    def of_quality(cell: Cell) -> str:
        scored = costs.quality(cell)
        return figure(scored.metrics["kld"], interval=False) if scored else ""

    sizes: dict[str, Column] = {
        "file": lambda cell: size_text(size) if (size := costs.file_bytes(cell)) else "",
        **_means("peak_memory_mib", interval=False),
        "KLD": of_quality,
    }
    varied = {row.cell.id for choice in choices(result) for row in choice.rows}
    varied -= {cell.id for cell in in_torch}
    weighed = [cell for cell in (*others, *served) if cell.id in varied]
    yield from table(weighed, sizes, labelled=True)
    ratios = {TITLES[n]: _ratio(n) for n in TITLES if n.endswith("_tok_s")}
    yield from table(result.cells, {"ratio to": baseline} | ratios, labelled=False)
    efficiency = _means(
        "power_w",
        "energy_j",
        "mj_per_token",
        "mbu",
        "mfu",
        "cost_per_million_tokens",
        interval=False,
    )
    yield from table(result.cells, efficiency, labelled=True)
