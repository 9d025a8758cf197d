"""Checks on the device that did the work."""

import re

from benchlock.analysis import energy
from benchlock.analysis.case import Case, CheckFunction, Finding, UnknownError
from benchlock.analysis.metrics import passes_a_second
from benchlock.spec.units import MIB, size_text

SOFTWARE_DEVICE = re.compile(r"llvmpipe|lavapipe|swiftshader", re.IGNORECASE)
SPECULATION = re.compile(r"draft|spec|^-md$")
# Allows for overclocked memory.
BANDWIDTH_MARGIN = 1.15
# No card's last-level cache is larger. Weights of a few times this size say nothing about memory.
CACHE_BYTES = 128 * MIB
CACHE_SIZED_BYTES = 4 * CACHE_BYTES
# A power cap is how a loaded card normally runs. These slow it beyond that.
THROTTLES = {"hardware slowdown", "software thermal", "hardware thermal", "power brake", "thermal"}
MAX_ENERGY_GAP = 0.10
NEARLY_FULL = 0.95


def device_used(case: Case) -> Finding:
    """The backend's name proves nothing: engines fall back to the CPU and keep printing it."""
    on_gpu = [entry.evidence.gpu_weight_bytes or 0 for entry in case.entries]
    if not case.on_gpu:
        return ("fail", "the engine used a GPU in a CPU cell") if any(on_gpu) else None
    for entry, claimed in zip(case.entries, on_gpu, strict=True):
        if not claimed or not entry.evidence.devices:
            return "fail", "the engine put no weights on a GPU, so this is a CPU figure"
        # amdgpu's counters have been seen to stay flat under load, so only NVML can refute.
        growths = [energy.memory_growth_mib(t) for t in case.traces(entry) if t.sensor == "nvml"]
        grown = sum(filter(None, growths)) * MIB
        if growths and None not in growths and grown < claimed / 2:
            return "fail", (
                f"the engine reports {size_text(claimed)} of weights on the GPU, "
                f"but the card's memory grew by {size_text(grown)}"
            )
    devices = ", ".join(case.entries[0].evidence.devices)
    return "pass", f"{size_text(min(on_gpu))} of weights on {devices}"


def real_gpu(case: Case) -> Finding:
    devices = [name for entry in case.entries for name in entry.evidence.devices]
    if case.on_gpu and (software := next(filter(SOFTWARE_DEVICE.search, devices), None)):
        return "fail", f"{software} is a software device, so this is a CPU figure"
    return None


def offload(case: Case) -> Finding:
    if not case.on_gpu:
        return None
    for entry in case.entries:
        got, layers = entry.evidence.gpu_layers, entry.evidence.layers
        if got is None or layers is None:
            raise UnknownError("the engine did not say how many layers it offloaded")
        limit = case.params.gpu_layers
        asked = min(limit, layers) if isinstance(limit, int) else layers
        if got < asked:
            return "fail", f"{got} layers on the GPU where {asked} were asked"
        # Ollama's own list of loaded models.
        held, whole = (entry.evidence.report.get(key, 0) for key in ("size_vram", "size"))
        if asked == layers and held < whole:
            return "fail", f"only {size_text(held)} of {size_text(whole)} is on the GPU"
    return "pass", f"{got} of {layers} layers on the GPU"


def gpu_present(case: Case) -> Finding:
    if not case.on_gpu:
        return None
    traces = list(case.all_traces())
    if lost := next((trace.lost for trace in traces if trace.lost), None):
        return "fail", f"the GPU was lost during the cell ({lost}); run it again in a new container"
    if not traces or any(trace.absent for trace in traces):
        raise UnknownError(next((trace.absent for trace in traces if trace.absent), "no sensor"))
    return "pass", "the GPU answered throughout"


def physics(case: Case) -> Finding:
    if not case.on_gpu:
        return None
    bandwidth, shape = case.environment.hardware.bandwidth_gb_s, case.shape
    if bandwidth is None:
        raise UnknownError("the card is not in the hardware table")
    if any(SPECULATION.search(word) for word in case.params.args if word.startswith("-")):
        raise UnknownError("with speculation, one pass makes several tokens")
    on_gpu = min(entry.evidence.gpu_weight_bytes or 0 for entry in case.entries)
    fewest = shape.pass_bytes - max(0, shape.tensor_bytes - shape.lookup_bytes - on_gpu)
    if fewest < CACHE_SIZED_BYTES:
        raise UnknownError("the weights on the GPU are so few that its cache may serve them")
    passes = max(passes_a_second(case, sample) for sample in case.samples)
    implied = passes * (fewest - CACHE_BYTES) / 1e9
    detail = f"{passes:.1f} passes a second need {implied:.0f} GB/s of the card's {bandwidth:.0f}"
    return "fail" if implied > BANDWIDTH_MARGIN * bandwidth else "pass", detail


def throttling(case: Case) -> Finding:
    if not case.on_gpu:
        return None
    reasons = [
        THROTTLES.intersection(reading.throttle)
        for entry in case.entries
        for trace in case.traces(entry)
        for readings in energy.inside(trace, entry.measured)
        for reading in readings
        if reading.throttle is not None
    ]
    if not reasons:
        raise UnknownError("no reading of the throttle reasons fell in a measured window")
    if names := sorted(set().union(*reasons)):
        share = sum(map(bool, reasons)) / len(reasons)
        return "warn", f"throttled for {share:.0%} of the time: {', '.join(names)}"
    return "pass", "not throttled"


def other_programs(case: Case) -> Finding:
    names = [name for trace in case.all_traces() for name in trace.other_programs]
    names = case.environment.hardware.other_programs or names
    if case.on_gpu and names:
        return "warn", f"the card was also used by {', '.join(dict.fromkeys(names))}"
    return None


def energy_methods(case: Case) -> Finding:
    metric = case.metrics.get("power_w")
    if not case.on_gpu or metric is None or metric.method != "counter":
        return None
    powers = [energy.window_power(case.traces(e), e.measured, "integrated") for e in case.entries]
    integrated = sum(powers) / len(powers)
    agree = abs(integrated / metric.mean - 1) <= MAX_ENERGY_GAP
    detail = f"{metric.mean:.1f} W by the energy counter, {integrated:.1f} W by the power readings"
    return "pass" if agree else "warn", detail


def wsl_spill(case: Case) -> Finding:
    if not case.on_gpu or not case.environment.host.wsl:
        return None
    totals = {gpu.id: gpu.memory_mib for gpu in case.environment.hardware.gpus}
    for trace in case.all_traces():
        peak = max((reading.memory_mib or 0 for reading in trace.readings), default=0)
        if (total := totals.get(trace.device)) and peak > NEARLY_FULL * total:
            return "warn", "the card was nearly full, and WSL then spills into system memory"
    return None


CHECKS: list[CheckFunction] = [
    real_gpu,
    device_used,
    offload,
    gpu_present,
    physics,
    throttling,
    other_programs,
    energy_methods,
    wsl_spill,
]
