"""Rates and latencies of one sample or one repeat. Each raises UnknownError rather than guess."""

from collections.abc import Callable, Sequence

from benchlock.analysis.cell_data import UnknownError
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.manifest.params import Params
from benchlock.records.samples import Sample

# An error in a chunk's time matters if it exceeds both this share of the figure and so many
# tokens' time. A server that drops only the mark that opens its reasoning is one token late.
HARMLESS_SHARE = 0.05
HARMLESS_STEPS = 1.5
# No engine makes tokens this fast for one stream, so chunks with such gaps were made earlier.
BURST_GAP_NS = 100_000
Repeat = Sequence[Sample]


def _tokens_without_chunk(sample: Sample) -> int:
    """Return how many more tokens than chunks an answer had, not counting an end-of-text token."""
    if sample.output_tokens is None:
        return 0
    more = sample.output_tokens - (sample.chunks or 0)
    return 0 if more == 1 and sample.finish_reason == "stop" else more


def stream_ns(sample: Sample) -> int:
    """Return the time from an answer's first chunk to its last."""
    return (sample.last_token_ns or 0) - (sample.first_token_ns or 0)


def _harmless_ns(figure_ns: int, step_ns: float) -> float:
    """Return the largest timing error that would not change a figure noticeably."""
    return max(HARMLESS_SHARE * figure_ns, HARMLESS_STEPS * step_ns)


def _gap_ns(sample: Sample) -> float:
    return stream_ns(sample) / max(_later_chunks(sample), 1)


def _unstreamed_decode_ns(sample: Sample) -> int | None:
    """Return by how much the engine's own decode time exceeds the time that the stream ran."""
    if not sample.decode_ns or sample.first_token_ns is None:
        return None
    return sample.decode_ns - (sample.end_ns - sample.first_token_ns)


def _is_late_by(sample: Sample, tokens: int) -> bool:
    """Return whether this many tokens before the first chunk would change the TTFT noticeably."""
    if tokens <= 0:
        return False
    later_tokens = (sample.output_tokens or 0) - (sample.first_tokens or 0)
    is_counted = sample.first_tokens and later_tokens > 0
    step = stream_ns(sample) / later_tokens if is_counted else _gap_ns(sample)
    excess = _unstreamed_decode_ns(sample)
    late = tokens * step if excess is None else min(excess, tokens * step)
    return late > _harmless_ns((sample.first_token_ns or 0) - sample.start_ns, step)


def may_start_late(sample: Sample) -> bool:
    """Return whether tokens may precede the first chunk, with no tokenizer to rule that out."""
    most = _tokens_without_chunk(sample)
    if sample.first_tokens:
        most = sample.first_tokens - (sample.first_chunks or 1)
    return sample.textless_tokens is None and _is_late_by(sample, most)


def surplus_chunks(sample: Sample) -> str | None:
    """Return the reason to trust no chunk's time, if there were more chunks than tokens."""
    if _tokens_without_chunk(sample) >= 0:
        return None
    wait = (sample.first_token_ns or 0) - sample.start_ns
    excess = _unstreamed_decode_ns(sample)
    if excess is not None and -excess <= _harmless_ns(wait, _gap_ns(sample)):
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
    if _tokens_without_chunk(sample) <= 0 or not sample.finish_reason or sample.ends_in_last_chunk:
        return None
    span = stream_ns(sample)
    pause = sample.end_ns - (sample.last_token_ns or 0)
    # A single chunk has no pace against which a pause could be judged.
    if not span or pause <= _harmless_ns(span, _gap_ns(sample)):
        return None
    return "the answer went on after its last text, with tokens that had no text"


def _counts_cached_as_computed(sample: Sample) -> bool:
    """Return whether the server's prompt_n includes its cached tokens, unlike llama-server's."""
    both = (sample.computed_tokens or 0) + (sample.cached_tokens or 0)
    return bool(sample.cached_tokens and sample.prompt_tokens and both > sample.prompt_tokens)


def _not_counted(sample: Sample) -> UnknownError:
    if sample.uncounted_reasoning:
        return UnknownError("the server's token count leaves out the reasoning that it sent")
    return UnknownError("the server did not count the output, and a chunk may hold any number")


def computed_tokens(sample: Sample) -> int:
    """Return the number of prompt tokens that did not come from a cache."""
    if sample.computed_tokens and not _counts_cached_as_computed(sample):
        return sample.computed_tokens
    if not sample.prompt_tokens:
        raise UnknownError("the engine did not count the prompt")
    if sample.cached_tokens is None and sample.shared_tokens:
        raise UnknownError("the server does not say how much of the shared prefix it had cached")
    presumed = sample.depth_tokens or sample.fixed_tokens or 0
    cached = presumed if sample.cached_tokens is None else sample.cached_tokens
    if sample.prompt_tokens <= cached:
        raise UnknownError("the whole prompt came from the cache")
    return sample.prompt_tokens - cached


def cached_tokens(sample: Sample) -> int | None:
    computed = None if _counts_cached_as_computed(sample) else sample.computed_tokens
    if computed is not None and sample.prompt_tokens:
        return max(0, sample.prompt_tokens - computed)
    return sample.cached_tokens


def has_engine_clock(sample: Sample, phase: str) -> bool:
    return getattr(sample, f"{phase}_ns") is not None or f"{phase}_tok_s" in (sample.rates or ())


def prefill_tok_s(sample: Sample) -> float:
    if rate := (sample.rates or {}).get("prefill_tok_s"):
        return rate
    if not sample.prefill_ns:
        raise UnknownError("the engine gave no prefill time")
    return computed_tokens(sample) * SECOND / sample.prefill_ns


def decode_tok_s(sample: Sample) -> float:
    if rate := (sample.rates or {}).get("decode_tok_s"):
        return rate
    if sample.decode_ns and sample.output_tokens is None:
        raise UnknownError("the engine did not count the output")
    if not sample.decode_tokens or not sample.decode_ns:
        raise UnknownError("the engine timed no token after the first")
    return sample.decode_tokens * SECOND / sample.decode_ns


def pooled_rate(rate: Callable[[Sample], float], repeat: Repeat) -> float:
    """Return a repeat's tokens over their time, as a mean of rates would favour fast answers."""
    samples = successes(repeat)
    # An answer of one token has no decode phase, so it is left out.
    samples = [sample for sample in samples if sample.output_tokens != 1] or samples
    tokens = [max(1, (sample.output_tokens or 0) - 1) for sample in samples]
    return sum(tokens) / sum(n / rate(sample) for n, sample in zip(tokens, samples, strict=True))


def draft_acceptance_percent(repeat: Repeat) -> float:
    if not (drafted := sum(sample.drafted_tokens or 0 for sample in repeat)):
        raise UnknownError("the engine counted no drafts")
    return 100 * sum(sample.accepted_tokens or 0 for sample in repeat) / drafted


def _later_chunks(sample: Sample) -> int:
    """Return the number of an answer's chunks that arrived later than its first."""
    return (sample.chunks or 0) - (sample.first_chunks or 1)


def came_at_once(sample: Sample) -> bool:
    return bool(sample.chunks) and _gap_ns(sample) < BURST_GAP_NS


def _require_text(sample: Sample) -> None:
    if sample.first_token_ns is None or sample.last_token_ns is None:
        raise UnknownError("the stream held no text")


def ttft_ms(sample: Sample) -> float:
    if sample.chunks == 1 and sample.output_tokens != 1:
        raise UnknownError("the output came all at once")
    if reason := late_start(sample):
        raise UnknownError(reason)
    _require_text(sample)
    return ((sample.first_token_ns or 0) - sample.start_ns) / MILLISECOND


def e2e_ms(sample: Sample) -> float:
    last = None if early_end(sample) else sample.last_token_ns
    return ((last or sample.end_ns) - sample.start_ns) / MILLISECOND


def _has_one_token_per_chunk(sample: Sample) -> bool:
    return sample.output_tokens is not None and not _tokens_without_chunk(sample)


def itl_ms(sample: Sample) -> float:
    gap_ms = chunk_gap_ms(sample)
    if sample.output_tokens is None:
        raise _not_counted(sample)
    if _has_one_token_per_chunk(sample):
        return gap_ms
    if reason := early_end(sample):
        raise UnknownError(reason)
    later_tokens = sample.output_tokens - (sample.first_tokens or 0)
    if not sample.first_tokens or later_tokens < _later_chunks(sample):
        raise UnknownError("chunks held several tokens, and the first chunk's count is not known")
    return stream_ns(sample) / later_tokens / MILLISECOND


def chunk_gap_ms(sample: Sample) -> float:
    _require_text(sample)
    if came_at_once(sample):
        raise UnknownError("the output came all at once")
    return _gap_ns(sample) / MILLISECOND


def itl_bounds_ms(sample: Sample, requested_tokens: int) -> tuple[float, float]:
    """Return the ITL if the later chunks held all the other tokens, and if they held one each."""
    gap_ms = chunk_gap_ms(sample)
    most = (sample.output_tokens or requested_tokens) - (sample.first_chunks or 1)
    if most < _later_chunks(sample):
        raise UnknownError("there were more chunks than tokens")
    return stream_ns(sample) / most / MILLISECOND, gap_ms


def client_decode_tok_s(sample: Sample) -> float:
    return 1000 / itl_ms(sample)


def client_prefill_tok_s(sample: Sample) -> float:
    """Return a lower bound on the prefill rate, since the time includes the round trip."""
    if sample.output_tokens != 1:
        chunk_gap_ms(sample)  # This raises if the answer was not streamed.
    if not _has_one_token_per_chunk(sample) and sample.first_tokens != 1:
        raise UnknownError("the server gives no prefill time, and a chunk may hold many tokens")
    return computed_tokens(sample) * 1000 / (ttft_ms(sample) - (sample.load_ns or 0) / MILLISECOND)


def dispatch_ms(sample: Sample) -> float:
    return (sample.wait_ns or 0) / MILLISECOND


def wall_s(repeat: Repeat) -> float:
    return (max(s.end_ns for s in repeat) - min(s.start_ns for s in repeat)) / SECOND


def successes(repeat: Repeat) -> list[Sample]:
    return [sample for sample in repeat if not sample.error]


def output_tok_s(repeat: Repeat) -> float:
    samples = successes(repeat)
    if uncounted := [sample for sample in samples if not sample.output_tokens]:
        raise _not_counted(uncounted[0])
    return sum(sample.output_tokens or 0 for sample in samples) / wall_s(repeat)


def requests_s(repeat: Repeat) -> float:
    return len(successes(repeat)) / wall_s(repeat)


def in_flight(repeat: Repeat) -> float:
    return sum(sample.end_ns - sample.start_ns for sample in repeat) / SECOND / wall_s(repeat)


def goodput_s(params: Params, repeat: Repeat) -> float:
    limits = {ttft_ms: params.max_ttft_ms, itl_ms: params.max_itl_ms, e2e_ms: params.max_e2e_ms}
    good = sum(
        all(latency(sample) <= limit for latency, limit in limits.items() if limit)
        for sample in successes(repeat)
    )
    return good / wall_s(repeat)


def joint_decode_tok_s(repeat: Repeat) -> float:
    """Return a batch's decode rate, timed from when every stream has its first token."""
    samples = successes(repeat)
    tokens = sum((s.joint_chunks or 0) * chunk_gap_ms(s) / itl_ms(s) for s in samples)
    begun = max(sample.first_token_ns or 0 for sample in samples)
    return tokens * SECOND / (max(sample.last_token_ns or 0 for sample in samples) - begun)
