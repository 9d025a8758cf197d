"""The tables of a run, and the text of single figures.

Only cells whose status is ok show figures, because a number gets quoted without its status.
"""

import math
from collections.abc import Callable, Iterator

from benchlock.analysis.cell_data import interface_of
from benchlock.base.units import size_text
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.metric import COST, METRICS, Metric, Ratio
from benchlock.records.reasons import Code
from benchlock.records.result import Cell, Result, Stage
from benchlock.report.choices import Costs, choices
from benchlock.report.layout import Table, labels

Column = Callable[[Cell], str]
# llama-perplexity prints each chunk's KLD to five places.
SMALLEST_KLD = 0.00001
_MOST_TURNS = 8
TITLES = {name: spec.title for name, spec in METRICS.items() if spec.title}
TITLES["goodput_s"] = "req/s in limits"


def _places(value: float) -> int:
    """Return the decimal places that show three significant digits."""
    return max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0


def number(value: float) -> str:
    return f"{value:.{_places(value)}f}"


def figure(metric: Metric, interval: bool = True) -> str:
    """Return a metric's mean as text, followed by its 95% interval if it has a usable one."""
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


def phase_of(rate: str) -> str:
    """Return the name of a rate without its unit, such as "decode" for decode_tok_s."""
    return rate.removesuffix("_tok_s")


def times(ratio: Ratio) -> str:
    """Return a ratio and its interval as text, such as "1.08x (1.02 to 1.14)"."""
    interval = f" ({ratio.ci95[0]:.2f} to {ratio.ci95[1]:.2f})" if ratio.ci95 else ""
    return f"{ratio.ratio:.2f}x{interval}"


def direction(ratio: Ratio) -> str | None:
    """Return "faster" or "slower" if the interval of a ratio of speeds excludes 1."""
    low, high = ratio.ci95 or (0, math.inf)
    return "faster" if low > 1 else "slower" if high < 1 else None


def _mean(metric: Metric) -> str:
    return figure(metric, interval=False)


def _percentiles(metric: Metric) -> str:
    return " / ".join(number(ms) for ms in (metric.median, metric.p90, metric.p99) if ms)


def _column(name: str, text: Callable[[Metric], str]) -> Column:
    return lambda c: text(c.metrics[name]) if c.status == "ok" and name in c.metrics else ""


def _columns(text: Callable[[Metric], str], *names: str) -> dict[str, Column]:
    return {TITLES[name]: _column(name, text) for name in names}


def _phases(*phases: str) -> dict[str, Column]:
    return {
        f"{phase} {unit}": _column(f"{phase}_{unit.lower()}", _mean)
        for phase in phases
        for unit in ("ms", "J")
    }


def _requests(cell: Cell) -> str:
    return f"{cell.requests.succeeded} of {cell.requests.attempted}" if cell.requests else ""


def _baseline_ratio(name: str) -> Column:
    return lambda c: (
        times(c.baseline.ratios[name]) if c.baseline and name in c.baseline.ratios else ""
    )


def _whole_rate(cell: Cell) -> str:
    """Return the output rate of a cell whose engine reports no separate decode rate."""
    return "" if "decode_tok_s" in cell.metrics else _column("output_tok_s", figure)(cell)


def _speed_up(cell: Cell) -> str:
    return "".join(map(times, cell.plain.ratios.values())) if cell.plain else ""


def _some_turns(cell: Cell) -> list[Stage]:
    """Return a conversation's first two turns, its last, and a few evenly spaced between."""
    turns = cell.by_turn
    step = math.ceil(len(turns) / _MOST_TURNS)
    return [turn for turn in turns if turn.at in (1, 2, turns[-1].at) or not turn.at % step]


def _stage_table(
    result: Result, title: str, stages_of: Callable[[Cell], list[Stage]], prefix: str = ""
) -> Iterator[Table]:
    names = ("ttft_ms", "decode_tok_s", "cache_reuse_percent")
    rows = [
        [str(number), f"{prefix}{stage.at}", f"{stage.prompt_tokens or 0:.0f}".lstrip("0")]
        + [figure(stage.metrics[n], n == "ttft_ms") if n in stage.metrics else "" for n in names]
        for number, cell in enumerate(result.cells, 1)
        for stage in (stages_of(cell) if cell.status == "ok" else ())
    ]
    head = ["#", title, "prompt tokens", *(TITLES[name] for name in names)]
    if rows:
        yield Table(head, rows, head)


def status_text(cell: Cell) -> str:
    return "unfinished" if cell.reason_code == Code.UNFINISHED else cell.status


def tables(result: Result) -> Iterator[Table]:
    """Yield a run's tables. Each leaves out the rows and columns that would be empty."""
    names = labels([cell.params for cell in result.cells])
    numbers = {cell.id: number for number, cell in enumerate(result.cells, 1)}
    costs = Costs(result)

    def table(cells: list[Cell], columns: dict[str, Column], named: bool = True) -> Iterator[Table]:
        rows = []
        for cell in cells:
            texts = {title: text(cell) for title, text in columns.items()}
            name = zip(names.head, names.rows[numbers[cell.id] - 1], strict=True) if named else ()
            if any(texts.values()):
                rows.append({"#": str(numbers[cell.id])} | dict(name) | texts)
        if rows:
            yield Table.of(rows, {"#", *columns} - {"status"})

    def baseline(cell: Cell) -> str:
        other = cell.baseline
        return f"{other.engine} #{numbers[str(other.cell)]}" if other and other.ratios else ""

    def file_size(cell: Cell) -> str:
        return size_text(size) if (size := costs.file_bytes(cell)) else ""

    def kld(cell: Cell) -> str:
        return _mean(quality.metrics["kld"]) if (quality := costs.quality(cell)) else ""

    status: dict[str, Column] = {"status": status_text}
    memory = _columns(_mean, "peak_memory_mib")
    served = [cell for cell in result.cells if WORKLOADS[cell.params.workload].under_load]
    trained = [c for c in result.cells if WORKLOADS[c.params.workload].tokens == "trained"]
    scored = [cell for cell in result.cells if not WORKLOADS[cell.params.workload].is_timed]
    special = {cell.id for cell in (*served, *trained, *scored)}
    others = [cell for cell in result.cells if cell.id not in special]

    steps = _columns(figure, "train_tok_s") | _columns(_mean, "step_ms")
    yield from table(trained, steps | memory | status)
    yield from table(trained, _phases("forward", "backward", "optimizer"), named=False)

    main_rates = (WORKLOADS[cell.params.workload].main_metric for cell in others)
    speeds = _columns(figure, "prefill_tok_s", "decode_tok_s", *main_rates)
    speeds["output tok/s"] = _whole_rate
    yield from table(others, speeds | _columns(figure, "ttft_ms") | status)
    drafting = [cell for cell in others if "draft_acceptance_percent" in cell.metrics or cell.plain]
    acceptance = _columns(_mean, "draft_acceptance_percent")
    yield from table(drafting, {"speed-up": _speed_up} | acceptance | memory)
    yield from table(scored, _columns(figure, "kld", "same_top_percent") | status)
    yield from table(scored, _columns(figure, "perplexity"), named=False)
    builds = result.environment.engines
    in_torch = [c for c in others if interface_of(builds.get(c.params.engine)) == "library"]
    whole = _columns(_mean, "itl_ms", "output_tok_s")
    yield from table(in_torch, whole | memory | _phases("prefill", "decode"), named=False)

    load = {
        "total tok/s": _column("output_tok_s", figure),
        "tok/s per request": _column("decode_tok_s", _mean),
    }
    yield from table(served, load | _columns(_mean, "ttft_ms", "itl_ms") | status)
    counts = {"succeeded": _requests} | _columns(figure, "goodput_s")
    yield from table(served, counts | _columns(_mean, "prefill_tok_s"), named=False)
    yield from table(served, _columns(_percentiles, "ttft_ms", "itl_ms", "e2e_ms"), named=False)
    turns = _columns(figure, "first_turn_ttft_ms", "later_turn_ttft_ms")
    yield from table(served, turns | _columns(_mean, "cache_reuse_percent"), named=False)
    yield from _stage_table(result, "turn", _some_turns)
    # Generated conversations are all alike, so each of their turns is one depth already.
    yield from _stage_table(result, "depth", lambda c: c.by_depth if c.params.prompt else [], "to ")

    ranked = {row.cell.id for choice in choices(result) for row in choice.rows}
    ranked -= {cell.id for cell in in_torch}
    rivals = [cell for cell in (*others, *served) if cell.id in ranked]
    yield from table(rivals, {"file": file_size} | memory | {"KLD": kld})
    ratios = {TITLES[name]: _baseline_ratio(name) for name in TITLES if name.endswith("_tok_s")}
    yield from table(result.cells, {"ratio to": baseline} | ratios, named=False)
    efficiency = ("power_w", "energy_j", "mj_per_token", "mbu", "mfu", COST)
    yield from table(result.cells, _columns(_mean, *efficiency))
