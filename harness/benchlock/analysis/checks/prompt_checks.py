"""Checks that the engine computed the intended prompt, and had the right parts of it cached."""

import statistics
from contextlib import suppress

from benchlock.analysis.cell_data import CellData, Finding, UnknownError
from benchlock.analysis.metrics import context, speed
from benchlock.analysis.metrics.context import is_later_turn
from benchlock.base.units import MILLISECOND
from benchlock.manifest.conversation import TURN_TOKENS
from benchlock.manifest.params import is_streamed_batch
from benchlock.records.samples import Sample

# Seven words give 66 ** 7 prefixes, so that runs with different salts never share one.
PREFIX_WORDS = 7
TOLERANCE = 0.02
# Ollama keeps about half the context when it cuts a prompt; tokenizers differ by far less.
TRUNCATED_BELOW = 0.9
# After a cache hit one token is left to compute, so the prefill takes fewer decode steps than this.
HIT_STEPS = 2
# No device computes more prompt tokens than this in the time of a decode step. A GPU with F16
# weights comes to about 200, and a CPU to about 30.
MAX_SPEEDUP = {"cpu": 60, "gpu": 300, "server": 300}
# This lower limit applies if the warm-up's prefill took WARMUP_FACTOR times as long.
USUAL_SPEEDUP = 30
WARMUP_FACTOR = 10
# A cache keeps whole blocks: vLLM's have up to 128 tokens. A template's end may be lost too.
LOST_TOKENS = 144
LOST_SHARE = 0.25
_CACHE_UNKNOWN = (
    "the server does not say what it had cached; vLLM does with --enable-prompt-tokens-details, "
    "and SGLang with --enable-cache-report"
)


def _new_tokens(sample: Sample) -> int:
    return (sample.prompt_tokens or 0) - (sample.depth_tokens or 0)


def prompt_length(data: CellData) -> Finding:
    params = data.params
    if params.prompt_tokens is None and params.prompt is None:
        return None
    if any(sample.prompt_tokens is None for sample in data.samples):
        raise UnknownError("the engine did not count the prompt")
    counts = [sample.prompt_tokens or 0 for sample in data.samples]
    for sample, counted in zip(data.samples, counts, strict=True):
        fewest = sample.fewest_prompt_tokens or 0
        if counted < (1 - TOLERANCE) * fewest - 1:
            return "fail", f"the prompt was cut: {counted} tokens of at least {fewest}"
    if params.prompt_tokens is None:
        return "pass", f"the engine counted {min(counts)} prompt tokens, with the prefix"
    requested = params.prompt_tokens * (1 if is_streamed_batch(params) else params.batch_size or 1)
    pairs = {
        (_new_tokens(sample), sample.asked_tokens[0] if sample.asked_tokens else requested)
        for sample in data.samples
        if not is_later_turn(sample)
    } or {(requested, requested)}
    fewest, requested = min(pairs, key=lambda pair: (pair[0] / pair[1], pair))
    if fewest < TRUNCATED_BELOW * requested:
        return "fail", f"there were {fewest} prompt tokens where {requested} were asked"
    worst, requested = max(sorted(pairs), key=lambda pair: abs(pair[0] / pair[1] - 1))
    near = abs(worst - requested) <= max(1, TOLERANCE * requested)
    detail = f"there were {worst} prompt tokens where {requested} were asked"
    return "pass" if near else "warn", detail


def _is_fresh(data: CellData, sample: Sample) -> bool:
    return not is_later_turn(sample) or data.params.prompt_cache is False


def cache_hit(data: CellData) -> Finding:
    if not data.sends_requests:
        return None
    samples = [sample for sample in data.samples if _is_fresh(data, sample)]
    counts = list(map(speed.cached_tokens, samples))
    if shared := data.params.shared_prefix_tokens:
        if None in counts:
            raise UnknownError("the server does not say what it had cached")
        typical = statistics.median_low([count or 0 for count in counts] or [0])
        detail = f"{typical} tokens came from the cache, of {shared} shared on purpose"
        return "pass" if typical >= shared / 2 else "warn", detail
    for sample, cached in zip(samples, counts, strict=True):
        # Two prefixes may begin alike by chance, but no further.
        most = (sample.fixed_tokens or 0) + PREFIX_WORDS
        if sample.depth_tokens:
            most += sample.depth_tokens + TURN_TOKENS * bool(data.params.chat)
        if cached and cached > most:
            return "fail", f"{cached} of {sample.prompt_tokens} prompt tokens came from the cache"
    if None not in counts:
        return "pass", f"at most {max(filter(None, counts), default=0)} tokens came from the cache"
    return _hit_by_timing(data)


def _hit_by_timing(data: CellData) -> Finding:
    """Look for cache hits in the prefill times, since Ollama counts cached tokens as computed."""
    if not all(sample.prompt_tokens for sample in data.samples):
        raise UnknownError("the server gives no prompt count, as an old Ollama does after a hit")
    # Among other streams, a stream's steps are long and say nothing of its prefill.
    for entry in data.entries if data.params.slots == 1 else ():
        warmups = [s.prefill_ns for s in entry.samples if s.warmup and s.prefill_ns]
        for sample in (s for s in entry.measured if _is_fresh(data, s)):
            with suppress(UnknownError):
                if _is_hit(sample, min(warmups, default=0), MAX_SPEEDUP[data.params.device]):
                    took = f"{(sample.prefill_ns or 0) / MILLISECOND:.1f} ms"
                    return "fail", (
                        f"{sample.prompt_tokens} prompt tokens took {took}, about the time of one, "
                        "so they came from the cache"
                    )
    return "pass", "no prompt was sent twice; the server does not say what it had cached"


def _is_hit(sample: Sample, warmup_ns: int, max_speedup: int) -> bool:
    """Return whether a request's prefill was too fast to have computed its prompt."""
    speedup = speed.prefill_tok_s(sample) / speed.decode_tok_s(sample)
    sudden = warmup_ns > WARMUP_FACTOR * (sample.prefill_ns or 0)
    quick = speed.computed_tokens(sample) / speedup < HIT_STEPS
    return quick and speedup > (USUAL_SPEEDUP if sudden else max_speedup)


def _cache_advice(data: CellData, streams: str) -> str:
    slots = data.evidence.slots or data.params.slots or 1
    if slots < (data.params.concurrency or 1):
        return f"{data.params.concurrency} {streams} share {slots} slots"
    return "is its cache off, too small, or of no use to this model?"


def context_depth(data: CellData) -> Finding:
    """Check that a server's context was as long as the depth, and came from its cache."""
    if not context.is_served_at_depth(data):
        return None
    requested = data.params.depth or 0
    counts = [sample.depth_tokens for sample in data.samples if sample.depth_tokens]
    worst = max(counts, key=lambda count: abs(count - requested), default=requested)
    length = f"the context had {worst} tokens where {requested} were asked"
    if worst < TRUNCATED_BELOW * requested:
        return "fail", length
    if miss := context.cache_miss(data):
        advice = _cache_advice(data, "contexts")
        if data.workload.main_metric != "decode_tok_s":
            return "fail", f"{miss}; {advice}"
        return "warn", f"only the decoding is measured, since {miss}; {advice}"
    if not counts:
        raise UnknownError("the server did not count the context")
    if abs(worst - requested) > max(PREFIX_WORDS, TOLERANCE * requested):
        return "warn", length
    is_told = None not in map(speed.cached_tokens, data.samples)
    return "pass", f"{worst} tokens were cached, by the server's {'count' if is_told else 'times'}"


def _is_recomputed(sample: Sample) -> bool:
    known = sample.shared_tokens or 0
    return known - (speed.cached_tokens(sample) or 0) > max(LOST_TOKENS, LOST_SHARE * known)


def history_reused(data: CellData) -> Finding:
    later = [sample for sample in data.samples if sample.turn and sample.shared_tokens]
    if not later:
        return None
    if None in map(speed.cached_tokens, later):
        return _recomputed_by_timing(data, later)
    if not (lost := sum(map(_is_recomputed, later))):
        detail = f"all {len(later)} later turns found their history in the cache"
        if written := sum(not sample.follows_own_answer for sample in later):
            detail += f"; {written} also computed the last answer, which was not the server's own"
        return "pass", detail
    detail = f"the server recomputed the history in {lost} of {len(later)} later turns"
    return "warn", f"{detail}; {_cache_advice(data, 'conversations')}"


def _recomputed_by_timing(data: CellData, later: list[Sample]) -> Finding:
    """Look for a recomputed history in the TTFTs, by comparing later turns with first ones."""
    firsts = [sample for sample in data.samples if sample.turn == 1 and sample.prompt_tokens]
    if data.params.concurrency != 1 or "ttft_ms" not in data.metrics or not firsts:
        raise UnknownError(_CACHE_UNKNOWN)
    first_ms = statistics.median(map(speed.ttft_ms, firsts))
    token_ms = statistics.median(speed.ttft_ms(s) / (s.prompt_tokens or 1) for s in firsts)

    def is_slow(sample: Sample) -> bool:
        """Return whether the TTFT is nearer to that of the whole prompt than of its new part."""
        halfway = (sample.prompt_tokens or 0) - (sample.shared_tokens or 0) / 2
        return speed.ttft_ms(sample) > max(first_ms, halfway * token_ms)

    if 2 * (slow := sum(map(is_slow, later))) <= len(later):
        raise UnknownError(_CACHE_UNKNOWN)
    return "warn", (
        f"the server seems to have recomputed the history: {slow} of {len(later)} later turns "
        "took about as long as their whole prompt would"
    )
