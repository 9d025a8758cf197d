"""The figures that rest on a cached context: tests at a depth, and a conversation's turns."""

import statistics
from collections.abc import Callable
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

# A conversation's turns are grouped by their prompt's length, in powers of two from this one.
SHALLOWEST = 256
Values = Callable[[Repeat], list[float]]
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


def is_later_turn(sample: Sample) -> bool:
    return (sample.turn or 1) > 1


def _ttfts(samples: Repeat) -> list[float]:
    return list(map(speed.ttft_ms, samples))


def _reuse_percent(samples: Repeat) -> list[float]:
    counts = list(map(speed.cached_tokens, samples))
    if None in counts or not all(sample.prompt_tokens for sample in samples):
        raise UnknownError("the server does not say what it had cached")
    return [100 * sum(filter(None, counts)) / sum(s.prompt_tokens or 0 for s in samples)]


def _by_repeat(values: Values, is_chosen: Callable[..., bool], entry: Entry) -> list[list[float]]:
    """Return the values of a launch's chosen samples, by repeat."""
    parts = (list(filter(is_chosen, speed.successes(repeat))) for repeat in entry.repeats)
    if not (by_repeat := [values(part) for part in parts if part]):
        raise UnknownError("no conversation has a turn of the kind that this metric needs")
    return by_repeat


first_turn_ttft_ms = partial(_by_repeat, _ttfts, lambda sample: not is_later_turn(sample))
later_turn_ttft_ms = partial(_by_repeat, _ttfts, is_later_turn)
cache_reuse_percent = partial(_by_repeat, _reuse_percent, is_later_turn)


def _depth(sample: Sample) -> int | None:
    """Return the length of a request's prompt, rounded up to a power of two."""
    tokens = sample.prompt_tokens
    return max(SHALLOWEST, 1 << (tokens - 1).bit_length()) if tokens else None


def _stage(data: CellData, at: int, is_chosen: Callable[[Sample], bool]) -> Stage:
    """Summarize the conversations' requests of one turn, or of one range of prompt lengths."""
    entries = [e for e in data.entries if any(map(is_chosen, speed.successes(e.measured)))]
    samples = list(filter(is_chosen, data.samples))
    metrics = {}
    decode = data.metrics.get("decode_tok_s")
    rate = speed.decode_tok_s if decode and decode.clock == "engine" else speed.client_decode_tok_s
    formulas: dict[str, Values] = {
        "ttft_ms": _ttfts,
        "decode_tok_s": lambda part: [speed.pooled_rate(rate, part)],
        "cache_reuse_percent": _reuse_percent,
    }
    # What is withheld from the whole cell is withheld from its parts.
    for name in formulas.keys() & data.metrics.keys():
        with suppress(UnknownError):
            series = [_by_repeat(formulas[name], is_chosen, entry) for entry in entries]
            metrics[name] = summarize(name, data.metrics[name].clock, series)
    counts = [sample.prompt_tokens for sample in samples]
    return Stage(
        at=at,
        requests=len(samples),
        prompt_tokens=statistics.fmean(filter(None, counts)) if all(counts) else None,
        metrics=dict(sorted(metrics.items())),
    )


def _stages(data: CellData, place: Callable[[Sample], int | None]) -> list[Stage]:
    places = sorted(filter(None, set(map(place, data.samples))))
    return [_stage(data, at, partial(lambda at, s: place(s) == at, at)) for at in places]


def by_turn(data: CellData) -> list[Stage]:
    return _stages(data, lambda sample: sample.turn)


def by_depth(data: CellData) -> list[Stage]:
    return _stages(data, _depth) if data.params.workload == "conversation" else []


def is_served_at_depth(data: CellData) -> bool:
    return bool(data.params.depth) and data.sends_requests


def _longest_share(params: Params) -> float:
    """Return the most time that a request with a cached context takes, as a share of one without.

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
        for sample in speed.successes(entry.measured)
    )
    return next(filter(None, misses), None)


def require_cache(data: CellData, metric: str) -> None:
    """Raise UnknownError if the metric would include the prefill of the context."""
    if metric in _NEED_THE_CACHE and (miss := cache_miss(data)):
        raise UnknownError(miss)
