"""Checks on the work that was done. A check fails only where the figure is false."""

from benchlock.analysis.case import PRIMARY, Case, CheckFunction, Finding, UnknownError

# Launches of a quiet machine differ by 1 to 3%.
MAX_CV = 0.10
PROMPT_TOLERANCE = 0.02
# Ollama keeps about half the context when it cuts a prompt; tokenizers differ by far less.
TRUNCATED_BELOW = 0.9
# With fewer tokens, a rate mostly shows the first few passes.
ENOUGH_OUTPUT = 32


def prompt_length(case: Case) -> Finding:
    if case.params.prompt_tokens is None:
        return None
    asked = case.params.prompt_tokens * (case.params.batch_size or 1)
    counts = [sample.prompt_tokens for sample in case.samples]
    if None in counts:
        raise UnknownError("the engine did not count the prompt")
    worst = max(filter(None, counts), key=lambda count: abs(count - asked), default=0)
    detail = f"{worst} prompt tokens where {asked} were asked"
    if worst < TRUNCATED_BELOW * asked:
        return "fail", detail
    return "pass" if abs(worst - asked) <= PROMPT_TOLERANCE * asked else "warn", detail


def output_length(case: Case) -> Finding:
    if case.params.output_tokens is None:
        return None
    asked = case.params.output_tokens * (case.params.batch_size or 1)
    fewest = min(sample.output_tokens or 0 for sample in case.samples)
    detail = f"{fewest} output tokens where {asked} were asked"
    if fewest >= asked:
        return "pass", detail
    if fewest >= min(ENOUGH_OUTPUT, asked / 2):
        return "warn", f"{detail}; the rates are those of the real count"
    return "fail", detail


def flash_attention(case: Case) -> Finding:
    asked = case.params.flash_attention
    if not isinstance(asked, bool):
        return None
    ran = {entry.evidence.flash_attention for entry in case.entries}
    if None in ran:
        raise UnknownError("the engine did not say whether it used flash attention")
    if ran != {asked}:
        return "fail", f"flash attention was {'off' if asked else 'on'}, against what was asked"
    return "pass", f"flash attention was {'on' if asked else 'off'}"


def variation(case: Case) -> Finding:
    metric = case.metrics.get(PRIMARY[case.params.workload])
    if metric is None or metric.cv is None:
        return None
    detail = f"the samples vary by {metric.cv:.1%}"
    if metric.cv > MAX_CV:
        return "warn", f"{detail}; close other programs or add launches"
    return "pass", detail


def relaunched(case: Case) -> Finding:
    errors = [entry.error for entry in case.attempts if entry.error]
    return ("warn", f"{len(errors)} of the launches failed: {errors[0]}") if errors else None


CHECKS: list[CheckFunction] = [prompt_length, output_length, flash_attention, variation, relaunched]
