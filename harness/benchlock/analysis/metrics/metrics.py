"""The choice of which metrics a cell gets, and their computation from its samples."""

import itertools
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
# Tokens that are sent as they are made arrive over at least this share of the time they took.
LIVE_SHARE = 0.25
# A probe that is faster than this cannot show whether tokens are sent as they are made.
SHORTEST_PROBE_NS = 50 * MILLISECOND
# In these workloads, a request's prefill shares the server with no other request.
_PREFILL_ALONE = ("generate", "prefill")
# By the client's clock, metrics with these endings are true only if tokens are sent as made.
_OF_ARRIVALS = ("prefill_tok_s", "decode_tok_s", "ttft_ms", "itl_ms", "chunk_gap_ms")
# These metrics only stand in for others, so no reason is stored when they are absent.
_STAND_INS = ("chunk_gap_ms", "client_prefill_tok_s")


def with_metrics(data: CellData) -> CellData:
    """Return the data with its metrics. If any launch or sample has no value, a metric has none."""
    if not data.workload.is_timed:
        return replace(data, metrics=_quality(data))
    data = replace(data, metrics={}, series={}, unknown={})
    first = data.params.launches if data.params.target_ci_percent else None
    stream_doubt = _stream_doubt(data)
    # The formulas are yielded one at a time, so each can depend on the metrics before it.
    for name, clock, formula in itertools.chain(_speeds(data), efficiency.formulas(data)):
        try:
            context.require_cache(data, name)
            if stream_doubt and clock == "client" and _rests_on_arrivals(data, name):
                raise UnknownError(stream_doubt)
            data.series[name] = list(map(formula, data.entries))
            data.metrics[name] = summarize(name, clock, data.series[name], first)
        except UnknownError as reason:
            if name not in _STAND_INS:
                data.unknown[name] = str(reason)
    if traces := data.all_traces():
        label = {"method": energy.method_of(traces), "scope": traces[0].scope}
        for name in [n for n in data.metrics if n.endswith(("_w", "_j", "mj_per_token"))]:
            data.metrics[name] = data.metrics[name].model_copy(update=label)
    return data


def _rests_on_arrivals(data: CellData, metric: str) -> bool:
    has_token_limit = bool(data.params.max_ttft_ms or data.params.max_itl_ms)
    return metric.endswith(_OF_ARRIVALS) or (metric == "goodput_s" and has_token_limit)


def bounds(data: CellData) -> dict[str, tuple[float, float]]:
    """Return bounds on the ITL and the decode rate, if only the gaps between chunks are known."""
    if "chunk_gap_ms" not in data.metrics:
        return {}
    with suppress(UnknownError):
        pairs = [speed.itl_bounds_ms(s, data.params.output_tokens or 0) for s in data.samples]
        low, high = map(statistics.fmean, zip(*pairs, strict=True))
        return {"itl_ms": (low, high), "client_decode_tok_s": (1000 / high, 1000 / low)}
    return {}


def _was_held_back(entry: Entry) -> bool:
    """Return whether a launch's probe shows that the server made its answer before sending any."""
    probe = entry.evidence.probe
    if not probe or probe.one_token_ns is None or probe.first_token_ns is None:
        return False
    decode_ns = (probe.last_token_ns or 0) - probe.one_token_ns
    stream_ns = (probe.last_token_ns or 0) - probe.first_token_ns
    # A server that sends many tokens in a chunk has only one for the probe. It streams if
    # longer answers arrive at about the pace at which the probe's tokens were made.
    least_step_ns = LIVE_SHARE * decode_ns / (PROBE_TOKENS - 1)
    keeps_pace = all(
        sample.error
        or speed.stream_ns(sample) > least_step_ns * (sample.output_tokens or sample.chunks or 0)
        for sample in entry.measured
    )
    if keeps_pace and not stream_ns:
        return False
    return decode_ns > SHORTEST_PROBE_NS and stream_ns < LIVE_SHARE * decode_ns


def _stream_doubt(data: CellData) -> str | None:
    """Return the reason why the times at which tokens arrived say nothing, if there is one."""
    if not data.sends_requests:
        return None
    at_once = all(speed.came_at_once(s) and s.output_tokens != 1 for s in data.samples)
    if at_once or all(map(_was_held_back, data.entries)):
        return NOT_STREAMED
    return next(filter(None, map(speed.surplus_chunks, data.samples)), None)


def _per_sample(formula: Callable[[Sample], float]) -> PerLaunch:
    return lambda entry: [list(map(formula, speed.successes(repeat))) for repeat in _repeats(entry)]


def _per_repeat(formula: Callable[[Repeat], float]) -> PerLaunch:
    return lambda entry: [[formula(repeat)] for repeat in _repeats(entry)]


def _decode(data: CellData, rate: Callable[[Sample], float]) -> PerLaunch:
    """Return a decode rate for each sample, or for each repeat if its answers differ in length."""
    is_mixed = sends_tasks(data.params) or data.params.workload == "conversation"
    return _per_repeat(partial(speed.pooled_rate, rate)) if is_mixed else _per_sample(rate)


def _repeats(entry: Entry) -> list[list[Sample]]:
    return [repeat for repeat in entry.repeats if speed.successes(repeat)]


# Workloads declare these metrics as their own.
_OF_WORKLOADS: dict[str, PerLaunch] = {
    "requests_s": _per_repeat(speed.requests_s),
    "in_flight": _per_repeat(speed.in_flight),
    "dispatch_ms": _per_sample(speed.dispatch_ms),
    "first_turn_ttft_ms": context.first_turn_ttft_ms,
    "later_turn_ttft_ms": context.later_turn_ttft_ms,
    "cache_reuse_percent": context.cache_reuse_percent,
}


def _speeds(data: CellData) -> Formulas:
    """Yield the name, the clock and the formula of each rate and latency that a cell gets."""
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
        yield name, "engine" if name.endswith("percent") else "client", _OF_WORKLOADS[name]
    if any(getattr(params, limit) for limit in LIMITS):
        yield "goodput_s", "client", _per_repeat(partial(speed.goodput_s, params))
    if params.slots:
        yield "load_ms", data.evidence.load_clock, _load_ms
    if data.sends_requests and "itl_ms" in data.unknown:
        yield "chunk_gap_ms", "client", _per_sample(speed.chunk_gap_ms)
    if data.sends_requests and params.workload in _PREFILL_ALONE:
        yield "client_prefill_tok_s", "client", _per_sample(speed.client_prefill_tok_s)


def _of_generation(data: CellData) -> Formulas:
    params = data.params
    streamed = data.sends_requests or any(sample.chunks for sample in data.samples)
    if is_streamed_batch(params):
        yield "decode_tok_s", "client", _per_repeat(speed.joint_decode_tok_s)
    else:
        yield from _phases(data, streamed)
    if streamed and (params.workload != "prefill" or data.is_command):
        yield "client_decode_tok_s", "client", _decode(data, speed.client_decode_tok_s)
        yield "itl_ms", "client", _per_sample(speed.itl_ms)
    # A command loads its model in every run, so its latencies are those of a cold start.
    if data.sends_requests and params.workload == "prefill":
        yield "ttft_ms", "client", _per_sample(speed.ttft_ms)
    elif (data.sends_requests and params.workload != "decode") or params.start == "cold":
        yield "ttft_ms", "client", _per_sample(speed.ttft_ms)
        yield "e2e_ms", "client", _per_sample(speed.e2e_ms)
        yield "output_tok_s", "client", _per_repeat(speed.output_tok_s)


def _phases(data: CellData, streamed: bool) -> Formulas:
    """Yield the prefill and decode rates, by the engine's own times if it reports any."""
    phases = data.workload.phases
    is_alone = data.params.workload in _PREFILL_ALONE

    def is_timed(phase: str) -> bool:
        return any(speed.has_engine_clock(sample, phase) for sample in data.samples)

    if is_alone and data.sends_requests and not is_timed("prefill"):
        yield "prefill_tok_s", "client", _per_sample(speed.client_prefill_tok_s)
    elif "prefill" in phases:
        yield "prefill_tok_s", "engine", _per_sample(speed.prefill_tok_s)
    if "decode" in phases and streamed and not is_timed("decode"):
        yield "decode_tok_s", "client", _decode(data, speed.client_decode_tok_s)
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


def _transformed(metric: Metric, function: Callable[[float], float]) -> Metric:
    """Apply an increasing function to a metric's mean, median, extremes and interval."""
    ends = {key: function(getattr(metric, key)) for key in ("mean", "median", "min", "max")}
    interval = metric.ci95 and tuple(map(function, metric.ci95))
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
    perplexity = _transformed(logs, lambda value: math.exp(max(0.0, value)))
    return {
        # The reference's logits are rounded, which can put a divergence of 0 a little below it.
        "kld": _transformed(kld, lambda value: max(0.0, value)),
        "same_top_percent": _transformed(same, lambda value: min(100.0, max(0.0, value))),
        "perplexity": perplexity.model_copy(update={"stdev": None, "cv": None}),
    }
