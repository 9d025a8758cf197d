"""Tests of whether a request's first and last chunk stand for its first and last token."""

from benchlock.records.samples import Sample

# A doubt counts if it is more than this share of the figure, and more than one token's time: a
# server that swallows only the mark that opens its reasoning is one token late.
HARMLESS_SHARE = 0.05
HARMLESS_STEPS = 1.5


def tokens_without_chunk(sample: Sample) -> int:
    """Return the tokens beyond one for each chunk, not counting an end-of-text token."""
    if sample.output_tokens is None:
        return 0
    more = sample.output_tokens - (sample.chunks or 0)
    return 0 if more == 1 and sample.finish_reason == "stop" else more


def _times(sample: Sample) -> tuple[int, int, float]:
    """Return the wait for the first chunk, the span to the last, and the mean gap between two."""
    first = sample.first_token_ns or 0
    last = sample.last_token_ns or 0
    later = (sample.chunks or 0) - (sample.first_chunks or 1)
    return first - sample.start_ns, last - first, (last - first) / max(later, 1)


def _beyond_the_engines_clock(sample: Sample) -> int | None:
    """Return how much longer the engine says that it decoded than the stream ran."""
    if not sample.decode_ns or sample.first_token_ns is None:
        return None
    return sample.decode_ns - (sample.end_ns - sample.first_token_ns)


def _is_late_by(sample: Sample, tokens: int) -> bool:
    """Return whether this many tokens before the first chunk would change the TTFT noticeably."""
    if tokens <= 0:
        return False
    wait, span, gap = _times(sample)
    later_tokens = (sample.output_tokens or 0) - (sample.first_tokens or 0)
    step = span / later_tokens if sample.first_tokens and later_tokens > 0 else gap
    excess = _beyond_the_engines_clock(sample)
    late = tokens * step if excess is None else min(excess, tokens * step)
    return late > max(HARMLESS_SHARE * wait, HARMLESS_STEPS * step)


def may_start_late(sample: Sample) -> bool:
    """Return whether tokens may precede the first chunk, with no tokenizer to rule that out."""
    most = tokens_without_chunk(sample)
    if sample.first_tokens:
        most = sample.first_tokens - (sample.first_chunks or 1)
    return sample.textless_tokens is None and _is_late_by(sample, most)


def surplus(sample: Sample) -> str | None:
    """Return the reason to trust no chunk's time, if there were more chunks than tokens."""
    if tokens_without_chunk(sample) >= 0:
        return None
    wait, _, gap = _times(sample)
    excess = _beyond_the_engines_clock(sample)
    if excess is not None and -excess <= max(HARMLESS_SHARE * wait, HARMLESS_STEPS * gap):
        return None
    return (
        f"{sample.chunks} chunks came for {sample.output_tokens} tokens, so some were not counted; "
        "a proxy may be adding text, or the server's count may leave out reasoning"
    )


def late_start(sample: Sample) -> str | None:
    """Return the reason why the first chunk may not be the first token, if there is one."""
    if not _is_late_by(sample, sample.textless_tokens or 0):
        return None
    if sample.unsent_reasoning:
        return f"the server made {sample.textless_tokens} reasoning tokens that it did not send"
    return f"{sample.textless_tokens} tokens came without text, perhaps before the first chunk"


def early_end(sample: Sample) -> str | None:
    """Return the reason why the last chunk may not be the last token, if there is one."""
    if tokens_without_chunk(sample) <= 0 or not sample.finish_reason or sample.ends_in_last_chunk:
        return None
    _, span, gap = _times(sample)
    pause = sample.end_ns - (sample.last_token_ns or 0)
    # A single chunk has no pace against which a pause could be judged.
    if not span or pause <= max(HARMLESS_SHARE * span, HARMLESS_STEPS * gap):
        return None
    return "the answer went on after its last text, with tokens that had no text"
