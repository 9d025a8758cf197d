"""The table of all checks, and the checks on a cell's launches and the spread of its samples.

A check fails only if the figure is false. It warns if the figure is true but may mislead.
"""

import statistics
from collections.abc import Callable, Iterator

from benchlock.analysis.cell_data import CellData, Finding, UnknownError, main_metric
from benchlock.analysis.checks import (
    engine_checks,
    gpu_checks,
    output_checks,
    prompt_checks,
    stream_checks,
)
from benchlock.analysis.stats.statistics import trend
from benchlock.base.units import SECOND
from benchlock.records.result import Check

# Launches of a quiet machine differ by 1 to 3%.
MAX_CV = 0.10
MAX_DRIFT = 0.05
SENSOR_JITTER_C = 2


def variation(data: CellData) -> Finding:
    metric = data.metrics.get(data.workload.main_metric)
    if metric is None or metric.cv is None:
        return None
    detail = f"the samples vary by {metric.cv:.1%}"
    if metric.cv > MAX_CV:
        return "warn", f"{detail}; close other programs, or raise --set launches=N"
    return "pass", detail


def drift(data: CellData) -> Finding:
    """Warn if the speed falls, as it does from heat, or rises, as after too short a warm-up."""
    series = data.series.get(data.workload.main_metric)
    if not series:
        return None
    launches = [list(map(statistics.fmean, launch)) for launch in series]
    changes = {
        "within a launch": trend(launches),
        "over the launches": trend([list(map(statistics.fmean, launches))]),
    }
    for where, change in changes.items():
        if change is not None and abs(change) > MAX_DRIFT:
            advice = "try --set cooldown_s=30" if change < 0 else "raise --set warmup=N"
            return "warn", f"the speed moved by {change:+.0%} {where}; {advice}"
    return None


def target_interval(data: CellData) -> Finding:
    name = main_metric(data.params.workload, data.metrics)
    target = data.params.target_ci_percent
    if not target or data.side or not name or not (interval := data.metrics[name].ci95):
        return None
    half_width = 100 * (interval[1] / data.metrics[name].mean - 1)
    detail = f"the interval is ±{half_width:.2f}% after {len(data.entries)} launches"
    if half_width > target and len(data.entries) == data.params.max_launches:
        return "warn", f"{detail}, not ±{target:g}%; raise max_launches"
    return "pass", detail


def cooled(data: CellData) -> Finding:
    if (limit := data.params.cooldown_c) is None:
        return None
    firsts = (first.temperature_c for trace in data.all_traces() for first in trace.readings[:1])
    if not (known := [degrees for degrees in firsts if degrees is not None]):
        raise UnknownError("no sensor gives a temperature, so cooldown_c did nothing")
    detail = f"launches began at up to {max(known):.0f} °C"
    if max(known) > limit + SENSOR_JITTER_C:
        return "warn", f"{detail}; the GPU did not cool to {limit:g} °C within timeout_s"
    return "pass", detail


def relaunched(data: CellData) -> Finding:
    errors = [entry.error for entry in data.attempts if entry.error]
    launches = "passes" if data.is_external else "launches"
    return ("warn", f"{len(errors)} of the {launches} failed: {errors[0]}") if errors else None


def server_away(data: CellData) -> Finding:
    if waited := sum(entry.evidence.waited_ns or 0 for entry in data.attempts):
        return "warn", f"the server was down, and benchlock waited {waited / SECOND:.1f} s for it"
    return None


# Results store these names, so they never change.
CHECKS: dict[str, Callable[[CellData], Finding]] = {
    "real_gpu": gpu_checks.real_gpu,
    "device_used": gpu_checks.device_used,
    "offload": gpu_checks.offload,
    "gpu_present": gpu_checks.gpu_present,
    "same_card": gpu_checks.same_card,
    "physics": gpu_checks.physics,
    "throttling": gpu_checks.throttling,
    "other_programs": gpu_checks.other_programs,
    "energy_methods": gpu_checks.energy_methods,
    "wsl_spill": gpu_checks.wsl_spill,
    "prompt_length": prompt_checks.prompt_length,
    "cache_hit": prompt_checks.cache_hit,
    "context_depth": prompt_checks.context_depth,
    "history_reused": prompt_checks.history_reused,
    "requests": stream_checks.requests,
    "stall": stream_checks.stall,
    "output_length": stream_checks.output_length,
    "loading_in_rate": stream_checks.loading_in_rate,
    "counts_confirmed": stream_checks.counts_confirmed,
    "chunks": stream_checks.chunks,
    "client_load": stream_checks.client_load,
    "timers": stream_checks.timers,
    "output_text": output_checks.output_text,
    "real_drafts": output_checks.real_drafts,
    "learnt_prompt": output_checks.learnt_prompt,
    "looping": output_checks.looping,
    "reference": engine_checks.reference,
    "same_text": output_checks.same_text,
    "same_gpu_library": output_checks.same_gpu_library,
    "perplexity": output_checks.perplexity,
    "flash_attention": engine_checks.flash_attention,
    "served_model": engine_checks.served_model,
    "ran_here": engine_checks.ran_here,
    "request_fields": engine_checks.request_fields,
    "settings": engine_checks.settings,
    "vector_instructions": engine_checks.vector_instructions,
    "release_build": engine_checks.release_build,
    "dtype_and_attention": engine_checks.dtype_and_attention,
    "loss": engine_checks.loss,
    "variation": variation,
    "drift": drift,
    "target_interval": target_interval,
    "cooled": cooled,
    "relaunched": relaunched,
    "server_away": server_away,
}
# Only these checks apply to a workload that is not timed.
UNTIMED = ("real_gpu", "device_used", "offload", "flash_attention", "reference", "relaunched")


def run_checks(data: CellData) -> Iterator[Check]:
    for name in CHECKS if data.workload.is_timed else UNTIMED:
        try:
            if finding := CHECKS[name](data):
                yield Check(name=name, outcome=finding[0], detail=finding[1])
        except UnknownError as reason:
            yield Check(name=name, outcome="unknown", detail=str(reason))
