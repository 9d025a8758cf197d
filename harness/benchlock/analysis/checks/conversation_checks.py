"""Whether a server kept a conversation's history, or computed it again."""

import statistics

from benchlock.analysis.cell_data import CellData, Finding, UnknownError
from benchlock.analysis.metrics import speed
from benchlock.records.samples import Sample

# A cache keeps whole blocks: vLLM's have up to 128 tokens. A template's end may be lost too.
LOST_TOKENS = 144
LOST_SHARE = 0.25
_UNTOLD = (
    "the server does not say what it had cached; vLLM does with --enable-prompt-tokens-details, "
    "and SGLang with --enable-cache-report"
)


def _is_recomputed(sample: Sample) -> bool:
    known = sample.shared_tokens or 0
    return known - (speed.cached_tokens(sample) or 0) > max(LOST_TOKENS, LOST_SHARE * known)


def history_reused(data: CellData) -> Finding:
    later = [each for each in data.samples if each.turn and each.shared_tokens]
    if not later:
        return None
    if None in map(speed.cached_tokens, later):
        return _by_timing(data, later)
    if not (lost := sum(map(_is_recomputed, later))):
        detail = f"all {len(later)} later turns found their history in the cache"
        if written := sum(not sample.follows_own_answer for sample in later):
            detail += f"; {written} also computed the last answer, which was not the server's own"
        return "pass", detail
    params, advice = data.params, "is its cache off, too small, or of no use to this model?"
    slots = data.entries[0].evidence.slots or params.slots or 1
    if slots < (params.concurrency or 1):
        advice = f"{params.concurrency} conversations share {slots} slots"
    return "warn", (
        f"the server recomputed the history in {lost} of {len(later)} later turns; {advice}"
    )


def _by_timing(data: CellData, later: list[Sample]) -> Finding:
    """A first turn shows what a token costs. Among other streams it also shows their work."""
    firsts = [each for each in data.samples if each.turn == 1 and each.prompt_tokens]
    if data.params.concurrency != 1 or "ttft_ms" not in data.metrics or not firsts:
        raise UnknownError(_UNTOLD)
    first_ms = statistics.median(map(speed.ttft_ms, firsts))
    token_ms = statistics.median(speed.ttft_ms(s) / (s.prompt_tokens or 1) for s in firsts)

    def is_slow(sample: Sample) -> bool:
        """Nearer to the time of the whole prompt than to that of its new part."""
        halfway = (sample.prompt_tokens or 0) - (sample.shared_tokens or 0) / 2
        return speed.ttft_ms(sample) > max(first_ms, halfway * token_ms)

    if 2 * (slow := sum(map(is_slow, later))) <= len(later):
        raise UnknownError(_UNTOLD)
    return "warn", (
        f"the server seems to have recomputed the history: {slow} of {len(later)} later turns "
        "took about as long as their whole prompt would"
    )
