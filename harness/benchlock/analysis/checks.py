"""Every check, and those on the spread of the samples. One fails only where the figure is false."""

import statistics

from benchlock.analysis import coherence, engine_checks, gpu_checks, prompt_checks, stream_checks
from benchlock.analysis.case import PRIMARY, Case, CheckFunction, Finding
from benchlock.analysis.statistics import trend

# Launches of a quiet machine differ by 1 to 3%.
MAX_CV = 0.10
MAX_DRIFT = 0.05


def variation(case: Case) -> Finding:
    metric = case.metrics.get(PRIMARY[case.params.workload])
    if metric is None or metric.cv is None:
        return None
    detail = f"the samples vary by {metric.cv:.1%}"
    if metric.cv > MAX_CV:
        return "warn", f"{detail}; close other programs or add launches"
    return "pass", detail


def drift(case: Case) -> Finding:
    """Heat slows a card within a launch or over the run, and too short a warm-up speeds it up."""
    series = case.series.get(PRIMARY[case.params.workload])
    if not series:
        return None
    launches = [list(map(statistics.fmean, launch)) for launch in series]
    changes = {
        "within a launch": trend(launches),
        "over the launches": trend([list(map(statistics.fmean, launches))]),
    }
    for where, change in changes.items():
        if change is not None and abs(change) > MAX_DRIFT:
            advice = "set cooldown_s" if change < 0 else "raise warmup"
            return "warn", f"the speed moved by {change:+.0%} {where}; {advice}"
    return None


def relaunched(case: Case) -> Finding:
    errors = [entry.error for entry in case.attempts if entry.error]
    return ("warn", f"{len(errors)} of the launches failed: {errors[0]}") if errors else None


CHECKS: list[CheckFunction] = [
    *gpu_checks.CHECKS,
    *prompt_checks.CHECKS,
    *stream_checks.CHECKS,
    coherence.output_text,
    *engine_checks.CHECKS,
    variation,
    drift,
    relaunched,
]
