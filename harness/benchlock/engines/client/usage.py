"""The token counts of an OpenAI-compatible answer, reconciled with each other and with its chunks.

Servers disagree on whether `completion_tokens` includes reasoning, and on whether the prompt's
counts include cached tokens. A sample's counts always include both.
"""

from benchlock.base.units import MILLISECOND
from benchlock.engines.client.events import natural
from benchlock.engines.client.transcript import Transcript, count_with_text

# OpenAI and Moonshot use the first name, DeepSeek the second, and gateways to Anthropic the third.
_CACHED = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")


def reconcile(transcript: Transcript, limit: int) -> None:
    """Set the transcript's counts, and keep the chunks that stand for tokens."""
    usage = transcript.usage
    details = usage.get("completion_tokens_details") or {}
    reasoning = natural(details.get("reasoning_tokens") or usage.get("reasoning_tokens")) or 0
    # What the total holds beyond the prompt and the completion was left out of one of them.
    parts = sum(natural(usage.get(name)) or 0 for name in ("prompt_tokens", "completion_tokens"))
    left_out = max(0, (natural(usage.get("total_tokens")) or 0) - parts)
    left_out = _count_prompt(transcript, left_out if usage.get("prompt_tokens") else 0)
    _count_output(transcript, reasoning, left_out, limit)
    transcript.reconcile()
    tokens = transcript.fields.get("output_tokens", 0)
    without_chunk = tokens - len(transcript.chunks)
    if not transcript.reasoning_chunks and 0 < (unsent := reasoning or left_out) <= without_chunk:
        transcript.set(textless_tokens=unsent, unsent_reasoning=True)
        # With one token in each chunk, all the others came first, but for an end-of-text token.
        if transcript.chunks and without_chunk <= unsent + 1:
            transcript.set(first_tokens=without_chunk + transcript.first_chunks)


def _count_prompt(transcript: Transcript, left_out: int) -> int:
    """Set the prompt's counts, and return the tokens of `left_out` that they do not explain."""
    usage = transcript.usage | (transcript.usage.get("prompt_tokens_details") or {})
    timings = transcript.timings
    counts = map(natural, (timings.get("cache_n"), *map(usage.get, _CACHED)))
    cached = next((count for count in counts if count is not None), None)
    computed = natural(timings.get("prompt_n"))
    # A server that does not count says 0.
    tokens = natural(usage.get("prompt_tokens")) or None
    if tokens and cached and (cached > tokens or cached == left_out):
        tokens += cached
        left_out = max(0, left_out - cached)
    elif not tokens and computed is not None:
        # llama-server's prompt_n leaves out what was cached.
        tokens = computed + (cached or 0)
    transcript.set(
        prompt_tokens=tokens,
        cached_tokens=cached,
        computed_tokens=computed,
        prefill_ns=natural(timings.get("prompt_ms"), MILLISECOND),
    )
    return left_out


def _count_output(transcript: Transcript, reasoning: int, left_out: int, limit: int) -> None:
    timings = transcript.timings
    timed = natural(timings.get("predicted_n"))
    completion = natural(transcript.usage.get("completion_tokens")) or 0
    tokens = completion if timed is None else timed
    opened_at = transcript.opened_at or 0
    # Each chunk holds a token or more, and an answer that was cut off has reached its limit.
    is_too_few = tokens < count_with_text(transcript.chunks[opened_at:])
    was_cut_off = transcript.fields.get("finish_reason") == "length"
    if reasoning:
        is_too_few |= tokens < reasoning or (was_cut_off and tokens + reasoning == limit)
    if tokens == completion and (missing := left_out or (reasoning if is_too_few else 0)):
        transcript.set(output_tokens=tokens + missing)
    elif (
        transcript.reasoning_chunks > opened_at
        and 0 < tokens < limit - 1
        and (is_too_few or was_cut_off)
    ):
        transcript.set(uncounted_reasoning=True)
    else:
        transcript.set(
            output_tokens=tokens or timed,
            # The decode clock starts once the first token is made.
            decode_tokens=timed - 1 if timed else None,
            decode_ns=natural(timings.get("predicted_ms"), MILLISECOND),
            drafted_tokens=natural(timings.get("draft_n")),
            accepted_tokens=natural(timings.get("draft_n_accepted")),
        )
        return
    # The running counts leave out the reasoning too.
    for chunk in transcript.chunks:
        chunk.running_count = None
