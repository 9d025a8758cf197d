"""Checks on the device that did the work."""

import itertools
import re
import statistics
from collections.abc import Iterator

from benchlock.analysis.cell_data import CellData, Finding, UnknownError
from benchlock.analysis.metrics import energy
from benchlock.analysis.metrics.efficiency import most_gb_s, most_passes_per_second
from benchlock.base.units import MIB, SECOND, size_text
from benchlock.records.samples import Activity, Entry, Trace
from benchlock.telemetry import gpu_activity
from benchlock.telemetry.sensor import HIDDEN

SOFTWARE_DEVICE = re.compile(r"llvmpipe|lavapipe|swiftshader", re.IGNORECASE)
# A loaded GPU normally runs at its power cap. These throttle reasons slow it further.
THROTTLES = {"hardware slowdown", "software thermal", "hardware thermal", "power brake", "thermal"}
MAX_ENERGY_GAP = 0.10
NEARLY_FULL = 0.95
# A desktop raises a GPU's utilization by less than this, and decoding by far more.
WORKING_PERCENT = 20
SPECULATION = re.compile(r"draft|spec|^-md$")
OVERCLOCK_MARGIN = 1.15
# No GPU has a larger last-level cache than this, except the Instinct MI300 and its successors.
CACHE_BYTES = 128 * MIB
INSTINCT_CACHE_BYTES = 256 * MIB
# Weights of less than this many times the cache's size do not test the memory's bandwidth.
CACHE_SIZES = 4
# Other programs count from this many cores, since a thread that shares a core gets half of it.
OTHER_CORES = 0.4
# If benchlock's own processes use fewer cores than this, the engine is not among them.
ENGINE_CORES = 0.2
# With less idle time than this, the thread that feeds a GPU has to wait for a core.
SPARE_CORES = 0.25
# Other programs count once they ran for this share of a launch's measured time, and for a second.
DISTURBED_SHARE = 0.05


def claimed_bytes(entry: Entry) -> int | None:
    """Return the bytes that the engine says it has on a GPU, in its log or its list of models."""
    evidence = entry.evidence
    if evidence.gpu_weight_bytes is not None:
        return evidence.gpu_weight_bytes if evidence.devices else 0
    if evidence.gpu_layers == 0 or evidence.report.get("compute_mode") == "cpu":
        return 0
    return _reported_size(entry, "size_vram")


def _reported_size(entry: Entry, key: str) -> int | None:
    value = entry.evidence.report.get(key)
    return value if isinstance(value, int) else None


def _grown_bytes(data: CellData, entry: Entry, sensors: tuple[str, ...]) -> float | None:
    growths = [energy.memory_growth_mib(t) for t in data.traces(entry) if t.sensor in sensors]
    return sum(filter(None, growths)) * MIB if growths and None not in growths else None


def device_used(data: CellData) -> Finding:
    """Check which device did the work. Engines may fall back to the CPU and still name a GPU."""
    claims = [claimed_bytes(entry) for entry in data.entries]
    if data.params.device == "server":
        return ("warn", "the server ran the model on its CPU") if 0 in claims else None
    if not data.on_gpu:
        used = any(claims) or any(entry.evidence.gpu_weight_bytes for entry in data.entries)
        return ("fail", "the engine used a GPU in a CPU test") if used else None
    if 0 in claims:
        return "fail", "the engine put no weights on a GPU, so this is a CPU figure"
    if None in claims:
        return _device_used_by_sensors(data)
    for entry, claimed in zip(data.entries, filter(None, claims), strict=True):
        # amdgpu's counters have been seen to stay flat under load, so only NVML can refute.
        grown = _grown_bytes(data, entry, ("nvml",))
        if grown is not None and grown < claimed / 2:
            return "fail", (
                f"the engine reports {size_text(claimed)} of weights on the GPU, "
                f"but the card's memory grew by {size_text(grown)}"
            )
    devices = ", ".join(data.evidence.devices) or "the server's GPU"
    return "pass", f"{size_text(min(filter(None, claims)))} of weights are on {devices}"


def _added_percent(trace: Trace, entry: Entry) -> float:
    """Return how much busier the GPU was in the measured window than at rest."""
    readings = itertools.chain(*energy.inside(trace, entry.measured))
    loads = [reading.busy_percent or 0 for reading in readings]
    at_rest = (trace.rest.busy_percent or 0) if trace.rest else 0
    return statistics.fmean(loads) - at_rest if loads else 0


def _device_used_by_sensors(data: CellData) -> Finding:
    """Check by the GPU's sensors that it worked, for an engine that does not say so itself."""
    for entry in data.entries:
        grown = _grown_bytes(data, entry, ("nvml", "amdgpu"))
        if data.weights and grown and grown >= data.weights.size / 2:
            continue
        if not any(_added_percent(t, entry) >= WORKING_PERCENT for t in data.traces(entry)):
            detail = "neither the engine nor a sensor shows that the GPU worked"
            advice = '; if the server is elsewhere, set device = "server"'
            return "fail", detail + advice if data.is_external else detail
    return "pass", "the card held the weights, or was busy while the engine was measured"


def real_gpu(data: CellData) -> Finding:
    devices = [name for entry in data.entries for name in entry.evidence.devices]
    if data.on_gpu and (software := next(filter(SOFTWARE_DEVICE.search, devices), None)):
        return "fail", f"{software} is a software device, so this is a CPU figure"
    return None


def offload(data: CellData) -> Finding:
    if data.params.device == "cpu":
        return None
    limit = data.params.gpu_layers
    detail = None
    if limit in (None, "auto") and not data.is_library:
        return "pass", "the engine chose how many layers to put on the GPU"
    for entry in data.entries:
        offloaded = entry.evidence.gpu_layers
        layers = entry.evidence.layers
        held = _reported_size(entry, "size_vram")
        whole = _reported_size(entry, "size")
        if held and whole:
            detail = f"{size_text(held)} of {size_text(whole)} is on the GPU"
            if held < whole and (not isinstance(limit, int) or limit >= (layers or limit + 1)):
                return "fail", f"only {detail}"
        if offloaded is not None and layers is not None:
            requested = min(limit, layers) if isinstance(limit, int) else layers
            if offloaded < requested:
                return "fail", f"only {offloaded} of {requested} requested layers are on the GPU"
            detail = f"{offloaded} of {layers} layers are on the GPU"
            if kept_off := data.params.cpu_moe_layers:
                detail += f", with the experts of {kept_off} of them on the CPU as requested"
    if not detail and data.on_gpu:
        raise UnknownError("the engine did not say how many layers it offloaded")
    return ("pass", detail) if detail else None


def gpu_present(data: CellData) -> Finding:
    if not data.on_gpu:
        return None
    traces = data.all_traces()
    if lost := next((trace.lost for trace in traces if trace.lost), None):
        return "fail", f"the GPU was lost during the test ({lost}); run it again in a new container"
    absent = next((trace.absent for trace in traces if trace.absent), None)
    if absent or not traces:
        raise UnknownError(absent or "no sensor of the GPU could be read")
    return "pass", "the GPU answered throughout"


def same_card(data: CellData) -> Finding:
    cards = {frozenset(trace.device for trace in data.traces(entry)) for entry in data.entries}
    if data.on_gpu and len(cards) > 1:
        return "warn", f"the launches ran on {len(cards)} cards of one kind, as the scheduler chose"
    return None


def throttling(data: CellData) -> Finding:
    if not data.on_gpu:
        return None
    reasons = [
        THROTTLES.intersection(reading.throttle)
        for entry in data.entries
        for trace in data.traces(entry)
        for readings in energy.inside(trace, entry.measured)
        for reading in readings
        if reading.throttle is not None
    ]
    if not reasons:
        raise UnknownError("no reading of the throttle reasons fell in a measured window")
    if names := sorted(set().union(*reasons)):
        share = sum(map(bool, reasons)) / len(reasons)
        return "warn", f"the GPU throttled for {share:.0%} of the time: {', '.join(names)}"
    return "pass", "the GPU was not throttled"


def _other_load(data: CellData) -> list[str]:
    """Describe the first load that a GPU was under just before a launch, if there was one."""
    gpus = data.environment.hardware.gpus
    for entry in data.entries:
        # Match them by position, since a scheduler may have given another GPU of the same model.
        for gpu, trace in zip(gpus, data.traces(entry), strict=False):
            if load := gpu_activity.other_load(trace.rest, gpu):
                return [load]
    return []


def _takes_cpu(data: CellData, load: Activity) -> bool:
    """Return whether other programs took CPU time that the engine could have used."""
    is_visible = (data.build and data.build.pinned) or (load.own_cores or 0) >= ENGINE_CORES
    is_needed = not data.on_gpu or (load.idle_cores or 0) < SPARE_CORES
    return bool(is_visible and is_needed and (load.other_cores or 0) >= OTHER_CORES)


def _gpu_activity(entry: Entry, trace: Trace) -> list[Activity]:
    """Return the intervals in which another program was seen on the GPU."""
    # The driver books CUDA's managed memory to no process, so it looks like a hidden program's.
    is_managed = any("UNIFIED_MEMORY" in name for name in entry.evidence.env)
    seen = [a for a in trace.activity if not (is_managed and a.programs[0].startswith(HIDDEN))]
    # No engine encodes video, so that shows another program even where processes are hidden.
    return seen or [
        Activity(start_ns=before.at_ns, end_ns=after.at_ns, programs=["a video encoder"])
        for before, after in itertools.pairwise(trace.readings)
        if (after.encoder_percent or 0) >= gpu_activity.LOADED_PERCENT
    ]


def _disturbances(data: CellData, entry: Entry) -> Iterator[str]:
    """Describe what other programs did to each device while a launch was being measured."""
    stretches = energy.stretches(entry.measured)
    measured_ns = sum(end - start for start, end in stretches)
    least_ns = max(DISTURBED_SHARE * measured_ns, min(SECOND, measured_ns / 2), 1)
    for trace in entry.traces:
        if trace.device == "cpu":
            intervals = [load for load in trace.activity if _takes_cpu(data, load)]
        else:
            intervals = _gpu_activity(entry, trace) if data.on_gpu else []
        overlaps = [
            (interval, overlap)
            for interval, (start, end) in itertools.product(intervals, stretches)
            if (overlap := min(end, interval.end_ns) - max(start, interval.start_ns)) > 0
        ]
        if (disturbed_ns := sum(overlap for _, overlap in overlaps)) < least_ns:
            continue
        when = f"for {disturbed_ns / measured_ns:.0%} of a launch's measured time"
        if trace.device == "cpu":
            cores = sum((load.other_cores or 0) * overlap for load, overlap in overlaps)
            yield f"other programs kept {cores / disturbed_ns:.1f} CPU cores busy {when}"
        else:
            yield f"the card was also used by {', '.join(overlaps[-1][0].programs)} {when}"


def other_programs(data: CellData) -> Finding:
    """Warn of other programs on the GPU before a launch, or on the GPU or the CPU during one."""
    # An external server's processes cannot be told from those of other programs.
    if data.is_external:
        return None
    names = [name for trace in data.all_traces() for name in trace.other_programs]
    names = data.environment.hardware.other_programs or names or _other_load(data)
    if data.on_gpu and names:
        return "warn", f"the card was also used by {', '.join(dict.fromkeys(names))}"
    disturbances = (text for entry in data.entries for text in _disturbances(data, entry))
    if first := next(disturbances, None):
        return "warn", f"{first}; close other programs and run again"
    return None


def energy_methods(data: CellData) -> Finding:
    metric = data.metrics.get("power_w")
    if not data.on_gpu or metric is None or metric.method != "counter":
        return None
    # Intel's power readings are made from its counter.
    if any(trace.sensor == "xe" for trace in data.all_traces()):
        return None
    powers = [energy.window_power(data.traces(e), e.measured, "integrated") for e in data.entries]
    integrated = statistics.fmean(powers)
    agree = abs(integrated / metric.mean - 1) <= MAX_ENERGY_GAP
    detail = f"the energy counter gives {metric.mean:.1f} W, and the readings {integrated:.1f} W"
    return "pass" if agree else "warn", detail


def wsl_spill(data: CellData) -> Finding:
    if not data.on_gpu or not data.environment.host.wsl:
        return None
    totals = {gpu.id: gpu.memory_mib for gpu in data.environment.hardware.gpus}
    for trace in data.all_traces():
        peak = max((reading.memory_mib or 0 for reading in trace.readings), default=0)
        if (total := totals.get(trace.device)) and peak > NEARLY_FULL * total:
            return "warn", "the card was nearly full, and WSL then spills into system memory"
    return None


def physics(data: CellData) -> Finding:
    """Check that the figure needs no more memory bandwidth or FLOP/s than the GPU has."""
    if not data.on_gpu:
        return None
    bandwidth = most_gb_s(data)
    shape = data.shape
    if data.workload.tokens == "trained":
        if not (share := data.metrics.get("mfu")):
            raise UnknownError("the share of the card's peak FLOP/s in use is not known")
        detail = f"the steps need {share.max or share.mean:.0%} of the card's FLOP/s"
        return "fail" if (share.max or share.mean) > OVERCLOCK_MARGIN else "pass", detail
    words = (*data.params.args, *data.evidence.command)
    if data.speculates or any(SPECULATION.search(word) for word in words if word.startswith("-")):
        raise UnknownError("with speculation, one pass makes several tokens")
    # If the engine does not report its offloaded weights, assume that it did as the cell asked.
    is_whole = data.params.gpu_layers == "all" and not data.params.cpu_moe_layers
    requested = shape.tensor_bytes if is_whole else 0
    on_gpu = min(entry.evidence.gpu_weight_bytes or requested for entry in data.entries)
    fewest = shape.pass_bytes - max(0, shape.tensor_bytes - shape.lookup_bytes - on_gpu)
    cache = sum(
        INSTINCT_CACHE_BYTES if gpu.architecture in ("gfx942", "gfx950") else CACHE_BYTES
        for gpu in data.environment.hardware.gpus
    )
    cache = cache or CACHE_BYTES
    if fewest < CACHE_SIZES * cache:
        raise UnknownError("the weights on the GPU are so few that its cache may serve them")
    implied = most_passes_per_second(data) * (fewest - cache) / 1e9
    detail = f"the speed needs {implied:.0f} GB/s of the card's {bandwidth:.0f} GB/s"
    return "fail" if implied > OVERCLOCK_MARGIN * bandwidth else "pass", detail
