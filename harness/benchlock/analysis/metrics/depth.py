"""Whether a server had the context of a test at a depth in its cache, as its figures assume."""

from benchlock.analysis.cell_data import CellData, UnknownError
from benchlock.analysis.metrics import speed
from benchlock.base.units import MILLISECOND
from benchlock.manifest.params import DECODE_PROMPT_TOKENS, Params
from benchlock.records.metric import COST
from benchlock.records.samples import Sample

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
