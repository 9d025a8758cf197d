"""The choice of which metrics a cell gets, and their computation from its samples."""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from benchlock.analysis.cell_data import CellData, PerLaunch, UnknownError
from benchlock.analysis.checks.output_checks import PROBE_TOKENS
from benchlock.analysis.metrics import context, efficiency, energy, speed, torch_metrics
from benchlock.analysis.metrics.speed import Repeat
from benchlock.analysis.stats.estimates import student
from benchlock.analysis.stats.statistics import summarize
from benchlock.base.units import MILLISECOND
from benchlock.manifest.params import is_streamed_batch, sends_tasks
from benchlock.manifest.workloads import LIMITS
from benchlock.records.metric import Clock, Metric
from benchlock.records.reasons import NOT_STREAMED
from benchlock.records.samples import Entry, Sample

Formulas = Iterator[tuple[str, Clock, PerLaunch]]
# A live stream spreads over at least this share of the time that its tokens took to make.
LIVE_SHARE = 0.25
# A probe that is faster than this cannot show whether its stream is live.
SHORTEST_TELLING_NS = 50 * MILLISECOND
# In these workloads, a request's prefill shares the server with no other request.
_PREFILL_ALONE = ("generate", "prefill")


def computed(data: CellData) -> tuple[CellData, dict[str, str]]:
    """Return the data with its metrics, and the reason for each metric that is absent."""
    unknown: dict[str, str] = {}
    if not data.workload.is_timed:
        return replace(data, metrics=_quality(data)), unknown
    data = _with_metrics(data, _speeds(data), unknown)
    if data.sends_requests and "itl_ms" in unknown:
        data = _with_metrics(data, _live(data, "chunk_gap_ms", _per_sample(speed.chunk_gap_ms)), {})
    if data.sends_requests and data.params.workload in _PREFILL_ALONE:
        prefill = _live(data, "client_prefill_tok_s", _per_sample(speed.client_prefill_tok_s))
        data = _with_metrics(data, prefill, {})
    data = _with_metrics(data, efficiency.formulas(data), unknown)
    if traces := list(data.all_traces()):
        label = {"method": energy.method_of(traces), "scope": traces[0].scope}
        for name in [n for n in data.metrics if n.endswith(("_w", "_j", "mj_per_token"))]:
            data.metrics[name] = data.metrics[name].model_copy(update=label)
    return data, unknown


def _with_metrics(data: CellData, formulas: Formulas, unknown: dict[str, str]) -> CellData:
    """Add the formulas' metrics. If any launch or sample has no value, the metric has none."""
    metrics = dict(data.metrics)
    series = dict(data.series)
    first = data.params.launches if data.params.target_ci_percent else None
    for name, clock, values in formulas:
        try:
            context.require_cache(data, name)
            series[name] = [values(entry) for entry in data.entries]
            metrics[name] = summarize(name, clock, series[name], first)
        except UnknownError as reason:
            unknown[name] = str(reason)
    return replace(data, metrics=metrics, series=series)


def bounds(data: CellData) -> dict[str, tuple[float, float]]:
    """Return bounds on the ITL and the decode rate, if only the gaps between chunks are known."""
    if "chunk_gap_ms" not in data.metrics:
        return {}
    with suppress(UnknownError):
        pairs = [speed.itl_bounds_ms(s, data.params.output_tokens or 0) for s in data.samples]
        low, high = map(statistics.fmean, zip(*pairs, strict=True))
        return {"itl_ms": (low, high), "client_decode_tok_s": (1000 / high, 1000 / low)}
    return {}


def _spans(sample: Sample, step_ns: float) -> bool:
    """Return whether the stream ran for at least `step_ns` for each of its tokens."""
    span = (sample.last_token_ns or 0) - (sample.first_token_ns or 0)
    return bool(sample.error) or span > step_ns * (sample.output_tokens or sample.chunks or 0)


def _replays(data: CellData) -> bool:
    """Return whether the server makes its whole answer first, and only then streams it."""

    def held_back(entry: Entry) -> bool:
        probe = entry.evidence.probe
        if not probe or None in (probe.one_token_ns, probe.first_token_ns):
            return False
        last = probe.last_token_ns or 0
        further = last - (probe.one_token_ns or 0)
        spread = last - (probe.first_token_ns or 0)
        # A server that sends many tokens in a chunk has only one for the probe. It streams if
        # longer answers arrive at about the pace at which the probe's tokens were made.
        least_step_ns = LIVE_SHARE * further / (PROBE_TOKENS - 1)
        if not spread and all(_spans(sample, least_step_ns) for sample in entry.measured):
            return False
        return further > SHORTEST_TELLING_NS and spread < LIVE_SHARE * further

    at_once = all(speed.came_at_once(s) and s.output_tokens != 1 for s in data.samples)
    return data.sends_requests and (at_once or all(map(held_back, data.entries)))


def _per_sample(formula: Callable[[Sample], float]) -> PerLaunch:
    return lambda entry: [
        [formula(sample) for sample in repeat if not sample.error] for repeat in _repeats(entry)
    ]


def _per_repeat(formula: Callable[[Repeat], float]) -> PerLaunch:
    return lambda entry: [[formula(repeat)] for repeat in _repeats(entry)]


def _decode(data: CellData, rate: Callable[[Sample], float]) -> PerLaunch:
    """Return a decode rate for each sample, or for each repeat if its answers differ in length."""
    is_mixed = sends_tasks(data.params) or data.params.workload == "conversation"
    return _per_repeat(partial(speed.pooled, rate)) if is_mixed else _per_sample(rate)


def _repeats(entry: Entry) -> list[list[Sample]]:
    return [repeat for repeat in entry.repeats if not all(sample.error for sample in repeat)]


# Workloads declare these metrics as their own.
_OF_WORKLOADS: dict[str, PerLaunch] = {
    "requests_s": _per_repeat(speed.requests_s),
    "in_flight": _per_repeat(speed.in_flight),
    "dispatch_ms": _per_sample(speed.dispatch_ms),
    "first_turn_ttft_ms": context.first_turn_ttft_ms,
    "later_turn_ttft_ms": context.later_turn_ttft_ms,
    "cache_reuse_percent": context.cache_reuse_percent,
}


def _live(data: CellData, name: str, values: PerLaunch) -> Formulas:
    """Yield a metric that is true only if tokens are sent as they are made, or withhold it."""
    reason = NOT_STREAMED if _replays(data) else None
    if not reason and data.sends_requests:
        reason = next(filter(None, map(speed.surplus, data.samples)), None)

    def withheld(_: Entry) -> list[list[float]]:
        raise UnknownError(reason)

    yield name, "client", withheld if reason else values


def _speeds(data: CellData) -> Formulas:
    params = data.params
    if data.is_library:
        yield from _phases(data, streamed=False)
        for name, formula in torch_metrics.speeds(data).items():
            yield name, "engine", _per_sample(formula)
        yield "load_ms", "engine", _load_ms
        return
    if data.workload.phases:
        yield from _of_generation(data)
    if data.speculates:
        yield "draft_acceptance_percent", "engine", _per_repeat(speed.draft_acceptance_percent)
    for name in data.workload.metrics:
        if name.endswith("ttft_ms"):
            yield from _live(data, name, _OF_WORKLOADS[name])
        else:
            yield name, "engine" if name.endswith("percent") else "client", _OF_WORKLOADS[name]
    if any(getattr(params, limit) for limit in LIMITS):
        goodput = _per_repeat(partial(speed.goodput_s, params))
        if params.max_ttft_ms or params.max_itl_ms:
            yield from _live(data, "goodput_s", goodput)
        else:
            yield "goodput_s", "client", goodput
    if params.slots:
        yield "load_ms", data.entries[0].evidence.load_clock, _load_ms


def _of_generation(data: CellData) -> Formulas:
    params = data.params
    streamed = data.sends_requests or any(sample.chunks for sample in data.samples)
    if is_streamed_batch(params):
        yield from _live(data, "decode_tok_s", _per_repeat(speed.joint_decode_tok_s))
    else:
        yield from _phases(data, streamed)
    if streamed and (params.workload != "prefill" or data.is_command):
        yield from _live(data, "client_decode_tok_s", _decode(data, speed.client_decode_tok_s))
        yield from _live(data, "itl_ms", _per_sample(speed.itl_ms))
    # A command loads its model in every run, so its latencies are those of a cold start.
    if data.sends_requests and params.workload == "prefill":
        yield from _live(data, "ttft_ms", _per_sample(speed.ttft_ms))
    elif (data.sends_requests and params.workload != "decode") or params.start == "cold":
        yield from _live(data, "ttft_ms", _per_sample(speed.ttft_ms))
        yield "e2e_ms", "client", _per_sample(speed.e2e_ms)
        yield "output_tok_s", "client", _per_repeat(speed.output_tok_s)


def _phases(data: CellData, streamed: bool) -> Formulas:
    """Yield the prefill and decode rates, by the engine's own times if it reports any."""
    phases = data.workload.phases
    is_alone = data.params.workload in _PREFILL_ALONE

    def timed(phase: str) -> bool:
        return any(speed.has_engine_clock(sample, phase) for sample in data.samples)

    if is_alone and data.sends_requests and not timed("prefill"):
        yield from _live(data, "prefill_tok_s", _per_sample(speed.client_prefill_tok_s))
    elif "prefill" in phases:
        yield "prefill_tok_s", "engine", _per_sample(speed.prefill_tok_s)
    if "decode" in phases and streamed and not timed("decode"):
        yield from _live(data, "decode_tok_s", _decode(data, speed.client_decode_tok_s))
    elif "decode" in phases:
        yield "decode_tok_s", "engine", _decode(data, speed.decode_tok_s)


def _load_ms(entry: Entry) -> list[list[float]]:
    by_repeat = (max(sample.load_ns or 0 for sample in repeat) for repeat in entry.repeats)
    loads = list(filter(None, by_repeat)) or list(filter(None, [entry.evidence.load_ns]))
    if not loads:
        raise UnknownError("the engine gave no load time")
    return [[load / MILLISECOND] for load in loads]


def _over_chunks(name: str, values: list[float]) -> Metric:
    metric = summarize(name, "engine", [[[value] for value in values]])
    return metric.model_copy(update={"interval_over": "chunks"})


def _mapped(metric: Metric, change: Callable[[float], float]) -> Metric:
    ends = {key: change(getattr(metric, key)) for key in ("mean", "median", "min", "max")}
    interval = metric.ci95 and tuple(map(change, metric.ci95))
    return metric.model_copy(update=ends | {"ci95": interval, "launch_means": [ends["mean"]]})


def _quality(data: CellData) -> dict[str, Metric]:
    """Return a quality cell's metrics over chunks, since a chunk's tokens are not independent."""
    chunks = [sample.quality for sample in data.entries[0].measured if sample.quality]
    kld = _over_chunks("kld", [chunk.kld for chunk in chunks])
    same = _over_chunks("same_top_percent", [chunk.same_top_percent for chunk in chunks])
    # A few chunks can agree by chance, so the interval is at least the binomial one.
    tokens = len(chunks) * (data.params.context or 2) // 2
    share = min(1, same.mean / 100)
    half = 100 * student(tokens) * math.sqrt(share * (1 - share) / tokens)
    if same.ci95 and same.ci95[1] - same.mean < half:
        same = same.model_copy(update={"ci95": (same.mean - half, same.mean + half)})
    logs = _over_chunks("perplexity", [chunk.log_perplexity for chunk in chunks])
    perplexity = _mapped(logs, lambda value: math.exp(max(0.0, value)))
    return {
        # The reference's logits are rounded, which can put a divergence of 0 a little below it.
        "kld": _mapped(kld, lambda value: max(0.0, value)),
        "same_top_percent": _mapped(same, lambda value: min(100.0, max(0.0, value))),
        "perplexity": perplexity.model_copy(update={"stdev": None, "cv": None}),
    }
