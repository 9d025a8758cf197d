"""Checks that an engine's output is a working model's, and the same on both sides of an A/B.

A broken kernel is often a fast one, and speculation is fastest on text that no user would want.
"""

import re
import unicodedata

from benchlock.analysis.cell_data import CellData, Finding, UnknownError
from benchlock.analysis.compare.differences import gpu_libraries
from benchlock.analysis.metrics.speed import Repeat
from benchlock.manifest.params import sends_tasks
from benchlock.manifest.workloads import DRAFT_KINDS
from benchlock.records.samples import Score

# The probe is long enough to use the kernels for prompts, which differ from those for one token.
COUNTING = "".join(f"{number}, " for number in range(1, 25)).rstrip()
PROBE_TOKENS = 20
_COMMON = set("the to a and of is in it that you i we this for are be with as on".split())
_NO_TEXT = re.compile(r"[\ufffd\x00-\x08\x0e-\x1f]|<(?:unk|pad|unused\d+)>|\[PAD\d*]")
# The probe is in English. Tokens drawn by chance come from all over the vocabulary.
MAX_SCRIPTS = 2
# A text with fewer characters, or words, than this is too short to be called garbage.
SHORTEST_GARBAGE = 8
_SYNTHETIC = re.compile(r"(?i)^--spec[-_]synth|^LLAMA_ARG_SPEC_SYNTH")
# Greedy answers to one prompt have the same drafted share, within this, unless the server learns.
MAX_LEARNT_SHARE = 0.10
# Correct kernels round differently, which moves perplexity by far less than this (docs/ab.md).
MAX_PERPLEXITY_RISE = 0.05


def counts_on(text: str) -> bool:
    """Return whether the text holds three consecutive numbers in a row."""
    numbers = [int(digits) for digits in re.findall(r"(?<!\d)[0-9]{1,3}(?!\d)", text)]
    return any(numbers[at : at + 3] == [n, n + 1, n + 2] for at, n in enumerate(numbers))


def _is_degenerate(text: str) -> bool:
    """Return whether the text is of a kind that no model writes after a list of numbers."""
    scripts = {unicodedata.name(char, "").partition(" ")[0] for char in text if char.isalpha()}
    if len(_NO_TEXT.findall(text)) > 1 or len(scripts) > MAX_SCRIPTS:
        return True
    if len(text) < SHORTEST_GARBAGE:
        return False
    repeated = re.search(r"(.{1,12}?)\1{7,}", text, re.DOTALL)
    return not re.search(r"[^\W_]", text) or bool(repeated and len(repeated[0]) > len(text) / 2)


def _is_word_salad(text: str) -> bool:
    """Return whether the text has many words and almost none of the commonest English ones."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    return len(words) >= SHORTEST_GARBAGE and len(_COMMON.intersection(words)) < 2


def output_text(data: CellData) -> Finding:
    if not data.workload.phases or (data.source and data.source.config_only):
        return None
    probes = [entry.evidence.probe for entry in data.finished if entry.evidence.probe]
    if not probes:
        why = "the engine takes no prompt" if data.params.probe else "probe = false"
        raise UnknownError(f"no text was made: {why}")
    written = [texts for probe in probes if (texts := list(filter(None, probe.texts)))]
    if not written:
        raise UnknownError(f"the probe gave no text: {probes[0].error or 'the answer held none'}")
    uncounted = [texts for texts in written if not any(map(counts_on, texts))]
    if not uncounted:
        return "pass", f"the model counts on: {next(filter(counts_on, written[0]))[:40]!r}"
    for texts in uncounted:
        # An external server's model may rightly write in a language other than English.
        if all(_is_degenerate(text) or (data.weights and _is_word_salad(text)) for text in texts):
            detail = f"asked to count, the model wrote {texts[0][:40]!r}"
            if data.is_toy:
                return "warn", f"{detail}, as a toy model may"
            return "fail", f"{detail}, which is garbage"
    return "warn", f"asked to count, the model wrote {uncounted[0][0][:40]!r}"


def real_drafts(data: CellData) -> Finding:
    evidence = data.evidence
    if flag := next(filter(_SYNTHETIC.search, [*evidence.command, *evidence.env]), None):
        return "fail", f"{flag} accepts drafts by chance, so the text is not the model's"
    method = data.params.speculation
    if method in DRAFT_KINDS and not any(sample.drafted_tokens for sample in data.samples):
        if method == "draft":
            return "fail", "the draft model drafted nothing; its vocabulary must be the model's"
        return "fail", f"nothing was drafted; the head must be of the kind {method}, for this model"
    if evidence.own_draft_tokens and not data.speculates:
        return "warn", (
            "this tag speculates by default, and was measured without; to keep that, set the "
            f"engine's extra_body.options.draft_num_predict = {evidence.own_draft_tokens}"
        )
    if data.speculates and not data.params.prompt:
        return "warn", "the server speculated on generated filler; real prompts would differ"
    return None


def _drafted_share(repeat: Repeat) -> float:
    tokens = sum(sample.output_tokens or 0 for sample in repeat)
    return sum(sample.accepted_tokens or 0 for sample in repeat) / (tokens or 1)


def learnt_prompt(data: CellData) -> Finding:
    """Fail if drafts improve over the repeats, as when a server keeps n-grams between requests."""
    if not data.speculates or not data.params.prompt:
        return None
    for entry in data.entries:
        repeats = entry.repeats
        if not sends_tasks(data.params):
            # Without tasks, the warm-up has the same prompt and is the first answer to it.
            repeats = [*filter(None, [[s for s in entry.samples if s.warmup][:1]]), *repeats]
        first, *later = map(_drafted_share, repeats)
        if later and min(later) > first + MAX_LEARNT_SHARE:
            return "fail", (
                f"drafts made {first:.0%} of the first answers and {max(later):.0%} of later ones, "
                "so the server has learnt the prompt; use tasks, with repeats = 1"
            )
    return None


def looping(data: CellData) -> Finding:
    if not (looped := [sample for sample in data.samples if sample.looped]):
        return None
    detail = f"{len(looped)} of {len(data.samples)} answers repeat themselves up to their limit"
    if any(s.accepted_tokens for s in looped) or data.evidence.draft_tokens:
        return "fail", f"{detail}, which is easy to draft; use a better model or other tasks"
    return "warn", detail


def _greedy_text(data: CellData) -> str | None:
    probes = (entry.evidence.probe for entry in data.finished)
    return next((probe.texts[0] for probe in probes if probe and probe.texts), None)


def same_text(data: CellData) -> Finding:
    if data.side != "head" or not data.other_side or not data.workload.phases:
        return None
    head = _greedy_text(data)
    base = _greedy_text(data.other_side)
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


def _precision(data: CellData) -> tuple[str | None, ...]:
    return data.weights_sha256, data.params.cache_type_k, data.params.cache_type_v


def perplexity(data: CellData) -> Finding:
    """Fail the side that predicts a fixed text worse, whether that is the head or the base."""
    if not data.other_side:
        return None
    scores = _scores(data)
    other_scores = _scores(data.other_side)
    if any(score.not_finite for score in scores):
        return "fail", "the perplexity is not a number, so this side computes wrongly"
    pairs = [(a.perplexity, b.perplexity) for a, b in zip(scores, other_scores, strict=False)]
    known = [(a, b) for a, b in pairs if a and b]
    if not known or len(known) < len(scores):
        if data.side == "base":
            return None
        errors = (score.error for score in (*scores, *other_scores) if score.error)
        cause = next(errors, "no perplexity was measured")
        raise UnknownError(f"the two sides' outputs could not be compared: {cause}")
    worse, better = max(known, key=lambda pair: pair[0] / pair[1])
    detail = f"the perplexity is {worse:.4g} against the other side's {better:.4g}"
    if worse / better <= 1 + MAX_PERPLEXITY_RISE:
        return "pass", detail
    if _precision(data) != _precision(data.other_side):
        return "warn", f"{detail}, with other weights or another cache type"
    return "fail", f"{detail}, so this side computes wrongly"
