"""The figures that rest on a cached context: tests at a depth, and a conversation's turns."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from benchlock.analysis.cell_data import CellData, UnknownError
from benchlock.analysis.metrics import speed
from benchlock.analysis.metrics.speed import Repeat
from benchlock.analysis.stats.statistics import summarize
from benchlock.base.units import MILLISECOND
from benchlock.manifest.params import DECODE_PROMPT_TOKENS, Params
from benchlock.records.metric import COST
from benchlock.records.result import Stage
from benchlock.records.samples import Entry, Sample

SHALLOWEST = 256
Values = Callable[[Repeat], list[float]]


def is_later(sample: Sample) -> bool:
    return (sample.turn or 1) > 1


def _ttfts(samples: Repeat) -> list[float]:
    return list(map(speed.ttft_ms, samples))


def _reuse(samples: Repeat) -> list[float]:
    counts = list(map(speed.cached_tokens, samples))
    if None in counts or not all(sample.prompt_tokens for sample in samples):
        raise UnknownError("the server does not say what it had cached")
    return [100 * sum(filter(None, counts)) / sum(s.prompt_tokens or 0 for s in samples)]


def _of(values: Values, chosen: Callable[[Sample], bool], entry: Entry) -> list[list[float]]:
    """Return the values of a launch's chosen samples, by repeat."""
    parts = ([s for s in repeat if not s.error and chosen(s)] for repeat in entry.repeats)
    if not (by_repeat := [values(part) for part in parts if part]):
        raise UnknownError("no conversation has such a turn")
    return by_repeat


first_turn_ttft_ms = partial(_of, _ttfts, lambda sample: not is_later(sample))
later_turn_ttft_ms = partial(_of, _ttfts, is_later)
cache_reuse_percent = partial(_of, _reuse, is_later)


def _depth(sample: Sample) -> int | None:
    """Return the prompt's length, rounded up to a power of two."""
    tokens = sample.prompt_tokens
    return max(SHALLOWEST, 1 << (tokens - 1).bit_length()) if tokens else None


def _stage(data: CellData, at: int, chosen: Callable[[Sample], bool]) -> Stage:
    entries = [e for e in data.entries if any(chosen(s) and not s.error for s in e.measured)]
    samples = list(filter(chosen, data.samples))
    metrics = {}
    decode = data.metrics.get("decode_tok_s")
    rate = speed.decode_tok_s if decode and decode.clock == "engine" else speed.client_decode_tok_s
    formulas: dict[str, Values] = {
        "ttft_ms": _ttfts,
        "decode_tok_s": lambda part: [speed.pooled(rate, part)],
        "cache_reuse_percent": _reuse,
    }
    # What is withheld from the whole cell is withheld from its parts.
    for name in formulas.keys() & data.metrics.keys():
        with suppress(UnknownError):
            series = [_of(formulas[name], chosen, entry) for entry in entries]
            metrics[name] = summarize(name, data.metrics[name].clock, series)
    counts = [sample.prompt_tokens for sample in samples]
    return Stage(
        at=at,
        requests=len(samples),
        prompt_tokens=statistics.fmean(filter(None, counts)) if all(counts) else None,
        metrics=dict(sorted(metrics.items())),
    )


def _stages(data: CellData, place: Callable[[Sample], int | None]) -> list[Stage]:
    places: Sequence[int] = sorted(filter(None, set(map(place, data.samples))))
    return [_stage(data, at, partial(lambda at, s: place(s) == at, at)) for at in places]


def by_turn(data: CellData) -> list[Stage]:
    return _stages(data, lambda sample: sample.turn)


def by_depth(data: CellData) -> list[Stage]:
    return _stages(data, _depth) if data.params.workload == "conversation" else []


# A cache keeps whole blocks, and may lose a chat template's end. A request may compute this many
# tokens of its context again, or this share of its new tokens.
LOST_TOKENS = 32
LOST_SHARE = 0.10
# A request's fixed costs may be this share of the time that it would take without a cache.
FIXED_SHARE = 0.10
# These metrics would include the context's prefill. A lone stream's decoding is the same anyway.
_NEED_THE_CACHE = {
    *("prefill_tok_s", "client_prefill_tok_s", "ttft_ms", "e2e_ms", "output_tok_s"),
    *("requests_s", "goodput_s", "energy_j", "mj_per_token", COST),
}


def is_served_at_depth(data: CellData) -> bool:
    return bool(data.params.depth) and data.sends_requests


def _longest_share(params: Params) -> float:
    """Return the share of an uncached request's time that a request with a cached context takes.

    Attention makes the last tokens of a prompt cost at most twice its average.
    """
    new = params.prompt_tokens or DECODE_PROMPT_TOKENS
    share = new / (new + (params.depth or 0))
    return min((1 + share) / 2, 2 * share + FIXED_SHARE)


def _miss(params: Params, sample: Sample, uncached_ns: int | None) -> str | None:
    if (cached := speed.cached_tokens(sample)) is not None:
        depth = sample.depth_tokens or params.depth or 0
        if depth - cached <= max(LOST_TOKENS, LOST_SHARE * (params.prompt_tokens or 0)):
            return None
        return f"the server had only {cached} of the context's {depth} tokens in its cache"
    waited_ns = (sample.first_token_ns or sample.end_ns) - sample.start_ns
    if waited_ns < _longest_share(params) * (uncached_ns or 0):
        return None
    return (
        "the server does not say what it had cached, and seems to have computed the context "
        f"again: a first token took {waited_ns / MILLISECOND:.0f} ms, against "
        f"{(uncached_ns or 0) / MILLISECOND:.0f} ms with a context that it had never seen"
    )


def cache_miss(data: CellData) -> str | None:
    """Return how a measured request shows that its context was not cached, if one does."""
    misses = (
        _miss(data.params, sample, entry.evidence.uncached_ns)
        for entry in (data.entries if is_served_at_depth(data) else ())
        for sample in entry.measured
        if not sample.error
    )
    return next(filter(None, misses), None)


def require_cache(data: CellData, metric: str) -> None:
    """Raise UnknownError if the metric would include the prefill of the context."""
    if metric in _NEED_THE_CACHE and (miss := cache_miss(data)):
        raise UnknownError(miss)
