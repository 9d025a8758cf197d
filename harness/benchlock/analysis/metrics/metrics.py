"""The metrics of one cell."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from benchlock.analysis.cell_data import CellData, PerLaunch, UnknownError
from benchlock.analysis.checks.coherence import PROBE_TOKENS
from benchlock.analysis.metrics import (
    efficiency,
    energy,
    quality,
    reconciling,
    speed,
    torch_metrics,
    turns,
)
from benchlock.analysis.metrics.speed import Repeat
from benchlock.analysis.stats.statistics import summarize
from benchlock.base.units import MILLISECOND
from benchlock.manifest.params import is_streamed_batch, sends_tasks
from benchlock.manifest.workloads import LIMITS
from benchlock.records.metric import Clock
from benchlock.records.reasons import NOT_STREAMED
from benchlock.records.samples import Entry, Sample

Formulas = Iterator[tuple[str, Clock, PerLaunch]]
# Of the time that a probe's further tokens took, the least that its stream must spread over.
LIVE_SHARE = 0.25
SHORTEST_TELLING_NS = 50 * MILLISECOND


def computed(data: CellData) -> tuple[CellData, dict[str, str]]:
    """The data with its metrics, and the reason for each that is absent."""
    unknown: dict[str, str] = {}
    if not data.workload.is_timed:
        return replace(data, metrics=quality.metrics(data)), unknown
    data = _with(data, _speeds(data), unknown)
    if data.sends_requests and "itl_ms" in unknown:
        data = _with(data, _live(data, "chunk_gap_ms", _each(speed.chunk_gap_ms)), {})
    if data.sends_requests and data.params.workload == "generate":
        prefill = _live(data, "client_prefill_tok_s", _each(speed.client_prefill_tok_s))
        data = _with(data, prefill, {})
    data = _with(data, efficiency.formulas(data), unknown)
    if traces := list(data.all_traces()):
        label = {"method": energy.method_of(traces), "scope": traces[0].scope}
        for name in [n for n in data.metrics if n.endswith(("_w", "_j", "mj_per_token"))]:
            data.metrics[name] = data.metrics[name].model_copy(update=label)
    return data, unknown


def _with(data: CellData, formulas: Formulas, unknown: dict[str, str]) -> CellData:
    """No launch or sample is left out: if one has no value, the metric has none."""
    metrics, series = dict(data.metrics), dict(data.series)
    first = data.params.launches if data.params.target_ci_percent else None
    for name, clock, values in formulas:
        try:
            series[name] = [values(entry) for entry in data.entries]
            metrics[name] = summarize(name, clock, series[name], first)
        except UnknownError as reason:
            unknown[name] = str(reason)
    return replace(data, metrics=metrics, series=series)


def bounds(data: CellData) -> dict[str, tuple[float, float]]:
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
    """Whether the server makes its whole answer first, and only then sends it as a stream."""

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


def _each(formula: Callable[[Sample], float]) -> PerLaunch:
    return lambda entry: [
        [formula(sample) for sample in repeat if not sample.error] for repeat in _repeats(entry)
    ]


def _whole(formula: Callable[[Repeat], float]) -> PerLaunch:
    return lambda entry: [[formula(repeat)] for repeat in _repeats(entry)]


def _decode(data: CellData, rate: Callable[[Sample], float]) -> PerLaunch:
    """Tasks and turns differ in their answers' lengths, so a pass over them is one value."""
    is_mixed = sends_tasks(data.params) or data.params.workload == "conversation"
    return _whole(partial(speed.pooled, rate)) if is_mixed else _each(rate)


def _repeats(entry: Entry) -> list[list[Sample]]:
    return [repeat for repeat in entry.repeats if not all(sample.error for sample in repeat)]


# The metrics that workloads declare as their own.
_OF_WORKLOADS: dict[str, PerLaunch] = {
    "requests_s": _whole(speed.requests_s),
    "in_flight": _whole(speed.in_flight),
    "dispatch_ms": _each(speed.dispatch_ms),
    "first_turn_ttft_ms": turns.first_turn_ttft_ms,
    "later_turn_ttft_ms": turns.later_turn_ttft_ms,
    "cache_reuse_percent": turns.cache_reuse_percent,
}


def _absent(reason: str) -> PerLaunch:
    def values(_: Entry) -> list[list[float]]:
        raise UnknownError(reason)

    return values


def _live(data: CellData, name: str, values: PerLaunch) -> Formulas:
    """A figure that rests on tokens being sent as they are made."""
    if _replays(data):
        values = _absent(NOT_STREAMED)
    elif data.sends_requests:
        reason = next(filter(None, map(reconciling.surplus, data.samples)), None)
        values = _absent(reason) if reason else values
    yield name, "client", values


def _speeds(data: CellData) -> Formulas:
    params = data.params
    if data.is_library:
        yield from _phases(data, streamed=False)
        for name, formula in torch_metrics.speeds(data).items():
            yield name, "engine", _each(formula)
        yield "load_ms", "engine", _load_ms
        return
    if data.workload.phases:
        yield from _of_generation(data)
    if data.speculates:
        yield "draft_acceptance_percent", "engine", _whole(speed.draft_acceptance_percent)
    for name in data.workload.metrics:
        if name.endswith("ttft_ms"):
            yield from _live(data, name, _OF_WORKLOADS[name])
        else:
            yield name, "engine" if name.endswith("percent") else "client", _OF_WORKLOADS[name]
    if any(getattr(params, limit) for limit in LIMITS):
        goodput = _whole(partial(speed.goodput_s, params))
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
        yield from _live(data, "decode_tok_s", _whole(speed.joint_decode_tok_s))
    else:
        yield from _phases(data, streamed)
    if streamed:
        yield from _live(data, "client_decode_tok_s", _decode(data, speed.client_decode_tok_s))
        yield from _live(data, "itl_ms", _each(speed.itl_ms))
    # A command loads its model in every run, so its latencies are those of a cold start.
    if data.sends_requests or params.start == "cold":
        yield from _live(data, "ttft_ms", _each(speed.ttft_ms))
        yield "e2e_ms", "client", _each(speed.e2e_ms)
        yield "output_tok_s", "client", _whole(speed.output_tok_s)


def _phases(data: CellData, streamed: bool) -> Formulas:
    """By the engine's clock where it has one."""
    phases, is_alone = data.workload.phases, data.params.workload == "generate"

    def timed(phase: str) -> bool:
        return any(speed.has_engine_clock(sample, phase) for sample in data.samples)

    if is_alone and data.sends_requests and not timed("prefill"):
        yield from _live(data, "prefill_tok_s", _each(speed.client_prefill_tok_s))
    elif "prefill" in phases:
        yield "prefill_tok_s", "engine", _each(speed.prefill_tok_s)
    if "decode" in phases and streamed and not timed("decode"):
        yield from _live(data, "decode_tok_s", _decode(data, speed.client_decode_tok_s))
    elif "decode" in phases:
        yield "decode_tok_s", "engine", _decode(data, speed.decode_tok_s)


def _load_ms(entry: Entry) -> list[list[float]]:
    each = (max(sample.load_ns or 0 for sample in repeat) for repeat in entry.repeats)
    loads = list(filter(None, each)) or list(filter(None, [entry.evidence.load_ns]))
    if not loads:
        raise UnknownError("the engine gave no load time")
    return [[load / MILLISECOND] for load in loads]
