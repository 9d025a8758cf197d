"""Rates and latencies of one sample. Each raises UnknownError rather than guess."""

from collections.abc import Callable

from benchlock.analysis.case import UnknownError
from benchlock.spec.result import Clock
from benchlock.spec.samples import Sample
from benchlock.spec.units import MILLISECOND, SECOND


def prefill_tok_s(sample: Sample) -> float:
    if not sample.prompt_tokens or not sample.prefill_ns:
        raise UnknownError("the engine gave no prompt count or no prefill time")
    computed = sample.prompt_tokens - max(sample.cached_tokens or 0, sample.fixed_tokens or 0)
    if computed <= 0:
        raise UnknownError("the whole prompt came from the cache")
    return computed * SECOND / sample.prefill_ns


def decode_tok_s(sample: Sample) -> float:
    if not sample.decode_tokens or not sample.decode_ns:
        raise UnknownError("the engine timed no token after the first")
    return sample.decode_tokens * SECOND / sample.decode_ns


def _token_times(sample: Sample) -> tuple[int, int]:
    if sample.first_token_ns is None or sample.last_token_ns is None:
        raise UnknownError("the stream held no text")
    return sample.first_token_ns, sample.last_token_ns


def ttft_ms(sample: Sample) -> float:
    return (_token_times(sample)[0] - sample.start_ns) / MILLISECOND


def e2e_ms(sample: Sample) -> float:
    return (_token_times(sample)[1] - sample.start_ns) / MILLISECOND


def itl_ms(sample: Sample) -> float:
    first, last = _token_times(sample)
    chunks, tokens = sample.chunks or 0, sample.output_tokens or 0
    if chunks < 2 or last <= first:
        raise UnknownError("the output came in one chunk")
    # An end-of-text token is counted but has no text.
    if tokens != chunks and (tokens != chunks + 1 or sample.finish_reason != "stop"):
        raise UnknownError(
            f"{tokens} tokens came in {chunks} chunks, so the first chunk's count is not known"
        )
    return (last - first) / (chunks - 1) / MILLISECOND


def client_decode_tok_s(sample: Sample) -> float:
    return 1000 / itl_ms(sample)


def output_tok_s(sample: Sample) -> float:
    if not sample.output_tokens or sample.end_ns <= sample.start_ns:
        raise UnknownError("the engine gave no output count")
    return sample.output_tokens * SECOND / (sample.end_ns - sample.start_ns)


Formulas = dict[Callable[[Sample], float], Clock]
BY_WORKLOAD: dict[str, Formulas] = {
    "prefill": {prefill_tok_s: "engine"},
    "decode": {decode_tok_s: "engine"},
    "batch": {prefill_tok_s: "engine", decode_tok_s: "engine"},
    "generate": {
        prefill_tok_s: "engine",
        decode_tok_s: "engine",
        client_decode_tok_s: "client",
        ttft_ms: "client",
        itl_ms: "client",
        e2e_ms: "client",
        output_tok_s: "client",
    },
}
