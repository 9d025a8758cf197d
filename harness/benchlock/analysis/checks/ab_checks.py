"""Checks that the two sides of an A/B compute the same, since a wrong kernel is often faster."""

from benchlock.analysis.cell_data import CellData, Finding, UnknownError
from benchlock.analysis.compare.differences import gpu_libraries
from benchlock.records.samples import Score

# Correct kernels round differently, which moves perplexity by far less than this (docs/ab.md).
MAX_RISE = 0.05


def _text(data: CellData) -> str | None:
    probes = (entry.evidence.probe for entry in data.finished)
    return next((probe.texts[0] for probe in probes if probe and probe.texts), None)


def same_text(data: CellData) -> Finding:
    if data.side != "head" or not data.other_side or not data.workload.phases:
        return None
    head = _text(data)
    base = _text(data.other_side)
    if head is None or base is None:
        raise UnknownError("one side generated no greedy text to compare")
    if head != base:
        return "warn", f"the greedy texts differ: {head[:60]!r} against the base's {base[:60]!r}"
    return "pass", "the greedy texts are equal"


def same_gpu_library(data: CellData) -> Finding:
    if data.side != "head" or not data.other_side:
        return None
    differs = next(gpu_libraries(data.entries, data.other_side.entries), None)
    return ("warn", f"the sides used different GPU libraries: {differs}") if differs else None


def _scores(data: CellData) -> list[Score]:
    return next((entry.evidence.scores for entry in data.finished if entry.evidence.scores), [])


def _is_lossier_by_choice(data: CellData, other_side: CellData) -> bool:
    precisions = {
        (s.weights_sha256, s.params.cache_type_k, s.params.cache_type_v) for s in (data, other_side)
    }
    return len(precisions) > 1


def perplexity(data: CellData) -> Finding:
    """Fail the side that predicts a fixed text worse, whether that is the head or the base."""
    if not data.other_side:
        return None
    scores = _scores(data)
    other_scores = _scores(data.other_side)
    if any(score.not_finite for score in scores):
        return "fail", "its perplexity is not a number, so it computes wrongly"
    pairs = [(a.perplexity, b.perplexity) for a, b in zip(scores, other_scores, strict=False)]
    known = [(a, b) for a, b in pairs if a and b]
    if not known or len(known) < len(scores):
        if data.side == "base":
            return None
        errors = (score.error for score in (*scores, *other_scores) if score.error)
        cause = next(errors, "no perplexity was measured")
        raise UnknownError(f"the two sides' outputs could not be compared: {cause}")
    worse, better = max(known, key=lambda pair: pair[0] / pair[1])
    detail = f"perplexity {worse:.4g} against the other side's {better:.4g}"
    if worse / better <= 1 + MAX_RISE:
        return "pass", detail
    if _is_lossier_by_choice(data, data.other_side):
        return "warn", f"{detail}, with other weights or another cache type"
    return "fail", f"{detail}, so it computes wrongly"
