"""The signs that the state of the CPU or the GPU, or other programs, slowed a test."""

import re
from statistics import fmean

from benchlock.analysis.checks.engine_checks import KERNELS
from benchlock.analysis.checks.gpu_checks import NEARLY_FULL, OTHER_CORES, SPARE_CORES, THROTTLES
from benchlock.base.units import count_text
from benchlock.diagnosis.figure import OTHER_BUILD, Figure, Remedy, Sign
from benchlock.records.machine import Gpu
from benchlock.speed.expectation import SMALL_BYTES

# A GPU that is fed quickly enough is busier than this while it decodes.
_FED_PERCENT = 80
# The thread that feeds a GPU keeps about one core busy.
_FEEDING_CORES = (0.7, 1.8)
_SAVING_PREFERENCES = {"power", "balance_power"}
_SAVING_PROFILES = {"low-power", "quiet", "cool"}
# A lane of PCIe 3 carries about this many GB/s, and each generation doubles that.
_LANE_GB_S = 0.985
# The speed model's range already covers a link of PCIe 3 x16, which carries 15.8 GB/s.
_NARROW_GB_S = 12
# Throttling for less than this share of the time moves a figure by a few percent at most.
_THROTTLED_SHARE = 0.2
_HOT_C = 85
_HIDE_VRAM = "GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM"


def _threads(figure: Figure) -> int:
    """Return the number of threads that computed on the CPU, or 0 if none did or it is unknown."""
    return (figure.params.threads or 0) if figure.computes_on_cpu and figure.uses_ggml else 0


def _stated_cores(figure: Figure) -> int | None:
    """Return the number of physical cores, which an import has only in the name of a Ryzen."""
    name = figure.host.cpu or ""
    # A server may have several sockets, and its name counts the cores of one.
    match = re.search(r"\b(\d{1,3})-Core", name) if "Ryzen" in name else None
    return figure.host.cores or (int(match[1]) if match else None)


def _fewer_threads(figure: Figure, evidence: str) -> Sign:
    counts = (figure.host.fast_cores, _stated_cores(figure), figure.host.usable_threads)
    best = min(filter(None, counts), default=1)
    fix = f"Use one thread for each fast physical core: --set threads={best} (-t {best})."
    return Sign(evidence, fix, Remedy({"threads": best}))


def more_threads_than_cpus(figure: Figure) -> Sign | None:
    host = figure.host
    cpus = host.usable_threads or host.threads or 2 * (_stated_cores(figure) or 0)
    if not 0 < cpus < (threads := _threads(figure)):
        return None
    evidence = f"{threads} threads shared {count_text(cpus, 'logical CPU')}"
    return _fewer_threads(figure, f"{evidence}, and each step waits for all of them")


def more_threads_than_cores(figure: Figure) -> Sign | None:
    """Find threads that share cores. That can speed up a prefill, which is bound by arithmetic."""
    cores = _stated_cores(figure) or 0
    if not figure.is_decode or not 0 < cores < (threads := _threads(figure)):
        return None
    return _fewer_threads(figure, f"{threads} threads shared {count_text(cores, 'physical core')}")


def efficiency_cores(figure: Figure) -> Sign | None:
    fast = figure.host.fast_cores or 0
    if not figure.is_decode or not 0 < fast < (threads := _threads(figure)):
        return None
    evidence = f"{threads} threads ran on a processor with {count_text(fast, 'fast core')}"
    return _fewer_threads(figure, f"{evidence}, and each step waits for the slowest")


def busy_neighbour(figure: Figure) -> Sign | None:
    """Find other programs that took CPU time from the engine through much of the test."""
    warning = figure.warning("other_programs") or ""
    fix = "Stop the other programs (`top` lists them), and run again."
    others = figure.cpu_cores("other_cores")
    if others is None:
        # Without the journal, only the check's account of one launch is left.
        account = re.match(r"other programs kept [\d.]+ CPU cores busy for (\d+)%[^;]*", warning)
        return Sign(account[0], fix) if account and int(account[1]) >= 80 else None
    if figure.is_external or others < OTHER_CORES:
        return None
    idle = figure.cpu_cores("idle_cores") or 0
    own = figure.cpu_cores("own_cores") or 0
    # Where cores were idle, others matter only if the engine's threads had to share some too.
    shares_cores = figure.host.cores and own + others > figure.host.cores + 0.5
    lacks_cores = _threads(figure) > own + idle
    if idle >= SPARE_CORES and not (figure.computes_on_cpu and (shares_cores or lacks_cores)):
        return None
    evidence = f"other programs kept {others:.1f} CPU cores busy while the engine got {own:.1f}"
    return Sign(evidence, fix)


def no_avx2(figure: Figure) -> Sign | None:
    if not figure.computes_on_cpu or figure.is_external or "avx2" not in figure.host.cpu_flags:
        return None
    features = max((launch.evidence.cpu_features for launch in figure.cell.launches), default=[])
    kernels = figure.conditions.reported("cpu_kernels")
    if features:
        evidence = f"the engine's CPU kernels use only {', '.join(features)}"
        has_avx2 = "AVX2" in features
    elif kernels:
        evidence = f"the engine loaded its {kernels} CPU kernels, which lack AVX2"
        has_avx2 = "AVX2" in KERNELS.get(kernels, ["AVX2"])
    else:
        evidence = "conda-forge's prebuilt llama.cpp is compiled for SSE3 only"
        has_avx2 = not (figure.build and figure.build.prebuilt and figure.backend == "cpu")
    fix = f"Use a build for this processor: --engine {figure.kind}@latest, or --engine pinned."
    return None if has_avx2 else Sign(f"{evidence}, and the processor has AVX2", fix, OTHER_BUILD)


def debug_build(figure: Figure) -> Sign | None:
    """Find a debug or profiled build. Asserts alone cost about 1%, so they are no cause."""
    signs = (figure.warning("release_build") or "").partition(": ")[2].split(", ")
    if not (costly := [sign for sign in signs if sign and "assert" not in sign]):
        return None
    fix = "Build with -DCMAKE_BUILD_TYPE=Release, and run without a profiler."
    return Sign(f"the engine shows: {', '.join(costly)}", fix, OTHER_BUILD)


def numa(figure: Figure) -> Sign | None:
    nodes = figure.host.numa_nodes or 0
    is_placed = any(word.startswith("--numa") for word in figure.params.args)
    if nodes < 2 or is_placed or not _threads(figure) or not figure.is_decode:
        return None
    return Sign(
        f"the machine has {nodes} NUMA nodes, and the engine was not told to spread the weights",
        "Drop the page cache, which keeps the weights on the node that first read them. Then pass "
        "--numa distribute to llama.cpp.",
    )


def power_saving(figure: Figure) -> Sign | None:
    host = figure.host
    is_small = figure.case and figure.case.shape.tensor_bytes < SMALL_BYTES
    if not (figure.computes_on_cpu or is_small or any(gpu.integrated for gpu in figure.gpus)):
        return None
    fix = "Plug in, and choose the performance profile: powerprofilesctl set performance."
    if host.power_profile in _SAVING_PROFILES:
        return Sign(f"the power profile is {host.power_profile}", fix)
    if host.energy_preference in _SAVING_PREFERENCES:
        return Sign(f"the CPU's energy preference is {host.energy_preference}", fix)
    # Where a CPU has an energy preference, powersave is the usual governor and reaches full speed.
    if host.governor in ("powersave", "conservative") and not host.energy_preference:
        fix = "Choose another governor: cpupower frequency-set -g performance."
        return Sign(f"the CPU's governor is {host.governor}", fix)
    return None


def iommu(figure: Figure) -> Sign | None:
    if figure.host.iommu in (None, "off") or not any(gpu.integrated for gpu in figure.gpus):
        return None
    return Sign(
        f"the IOMMU is on ({figure.host.iommu}), and the GPU reads system memory through it",
        "Boot with amd_iommu=off, if you need neither its protection nor device passthrough. "
        "iommu=pt gains nothing.",
    )


def slow_host(figure: Figure) -> Sign | None:
    """Find a GPU that waits for the CPU thread which launches its kernels."""
    own = figure.cpu_cores("own_cores") or 0
    if len(figure.gpus) != 1 or figure.has_weights_in_ram or not figure.is_decode:
        return None
    busy = figure.under_load(figure.gpus[0], "busy_percent")
    if not busy or busy >= _FED_PERCENT or not _FEEDING_CORES[0] <= own < _FEEDING_CORES[1]:
        return None
    return Sign(
        f"the GPU was only {busy:.0f}% busy, while the engine kept {own:.1f} CPU cores busy",
        "The card waits for one CPU core. A faster CPU helps; a larger model loses less.",
    )


def shared_gpu(figure: Figure) -> Sign | None:
    warning = figure.warning("other_programs") or ""
    if not warning.startswith("the card was also used"):
        return None
    fix = "Stop that program, and run again. `benchlock doctor` without a run names it."
    return Sign(warning.partition(";")[0], fix)


def _is_power_capped(figure: Figure, gpu: Gpu) -> bool | None:
    """Tell whether the GPU ran at its power limit, or return None if no reading says."""
    reasons = figure.readings(gpu, "throttle")
    watts = figure.under_load(gpu, "power_w")
    if reasons and fmean("power cap" in names for names in reasons) >= _THROTTLED_SHARE:
        return True
    return watts >= 0.9 * gpu.power_limit_w if watts and gpu.power_limit_w else None


def power_limit(figure: Figure) -> Sign | None:
    for gpu in figure.gpus:
        limit = gpu.power_limit_w
        default = gpu.default_power_limit_w
        is_lowered = limit and default and limit < 0.95 * default
        if not is_lowered or _is_power_capped(figure, gpu) is False:
            continue
        evidence = f"the power limit is {limit:.0f} W, where the default is {default:.0f} W"
        if watts := figure.under_load(gpu, "power_w"):
            evidence += f", and the GPU drew {watts:.0f} W"
        how = f"nvidia-smi -pl {default:.0f}" if gpu.vendor == "nvidia" else "power1_cap in hwmon"
        return Sign(evidence, f"Restore the default limit, as root: {how}.")
    return None


def heat(figure: Figure) -> Sign | None:
    fix = "Improve the cooling or power supply, or let the card cool first: --set cooldown_c=50."
    warning = figure.warning("throttling") or ""
    if (share := re.search(r"(\d+)%", warning)) and int(share[1]) >= 100 * _THROTTLED_SHARE:
        return Sign(f"the GPU was {warning}", fix)
    # Some drivers give no reason for throttling, but the clock falls as the GPU gets hot.
    for gpu in figure.gpus:
        clocks = figure.readings(gpu, "clock_mhz")
        degrees = max(figure.readings(gpu, "temperature_c"), default=0)
        if not (tenth := len(clocks) // 10) or degrees < _HOT_C:
            continue
        first = fmean(clocks[:tenth])
        last = fmean(clocks[-tenth:])
        if last < 0.8 * first:
            fall = f"the GPU's clock fell from {first:.0f} to {last:.0f} MHz"
            return Sign(f"{fall}, and it reached {degrees:.0f} °C", fix)
    return None


def low_clocks(figure: Figure) -> Sign | None:
    """Find a busy GPU that stays under half of its clock, with no throttling to blame."""
    for gpu in figure.gpus:
        busy = figure.under_load(gpu, "busy_percent") or 0
        is_throttled = any(THROTTLES.intersection(r) for r in figure.readings(gpu, "throttle"))
        if busy < 80 or is_throttled or _is_power_capped(figure, gpu) or heat(figure):
            continue
        highest = {"clock": gpu.max_clock_mhz, "memory clock": gpu.max_memory_clock_mhz}
        for title, rated in highest.items():
            clock = figure.under_load(gpu, f"{title.replace(' ', '_')}_mhz")
            if clock and rated and clock < rated / 2:
                return Sign(
                    f"the GPU was {busy:.0f}% busy with its {title} at {clock:.0f} of "
                    f"{rated:.0f} MHz, and it was not throttled",
                    "Unlock the clocks (nvidia-smi -rgc and -rmc, or the performance level auto "
                    "on AMD). If none are locked, shut down and unplug the machine for a minute.",
                )
    return None


def spill(figure: Figure) -> Sign | None:
    fix = "Take a smaller context or quant, or put fewer layers on the GPU."
    if warning := figure.warning("wsl_spill"):
        return Sign(warning, fix)
    is_managed = any("UNIFIED_MEMORY" in name for name in figure.conditions.reported("env") or ())
    for gpu in figure.gpus:
        used = figure.under_load(gpu, "memory_mib") or 0
        mapped = figure.under_load(gpu, "gtt_mib") or 0
        if gpu.integrated or not gpu.memory_mib or used < NEARLY_FULL * gpu.memory_mib:
            continue
        evidence = f"{used:.0f} of the card's {gpu.memory_mib} MiB were in use"
        if is_managed:
            return Sign(f"{evidence}, and unified memory lets the rest go to system memory", fix)
        # An engine's ordinary buffers in system memory are smaller than this.
        if mapped >= 1024:
            return Sign(f"{evidence}, and the GPU mapped {mapped:.0f} MiB of system memory", fix)
    return None


def small_bar(figure: Figure) -> Sign | None:
    is_avoided = _HIDE_VRAM in (figure.conditions.reported("env") or ())
    if figure.backend != "vulkan" or not figure.is_decode or is_avoided:
        return None
    for gpu in figure.gpus:
        if not gpu.integrated and 0 < (gpu.bar_mib or 0) < (gpu.memory_mib or 2048) / 2:
            return Sign(
                f"the CPU can address only {gpu.bar_mib} MiB of the card's memory, under Vulkan",
                f"Turn on Resizable BAR and Above 4G Decoding in the BIOS, or set {_HIDE_VRAM}=1.",
                Remedy(env={_HIDE_VRAM: "1"}),
            )
    return None


def narrow_link(figure: Figure) -> Sign | None:
    """Find a narrow PCIe link in a test that uses it. A full offload to one GPU hardly does."""
    if len(figure.gpus) > 1 and figure.params.split_mode in ("row", "tensor"):
        traffic = "the GPUs exchange results over it in every layer"
        other_fix = "split by layers: --set split_mode=layer"
    elif figure.has_weights_in_ram and figure.is_prefill:
        traffic = "the weights in system memory cross it for every batch"
        other_fix = "cross it less often: --set ubatch=2048"
    else:
        return None
    links = []
    for gpu in figure.gpus:
        # An idle link slows down, so its best state under load counts.
        generation = max(figure.readings(gpu, "pcie_generation"), default=gpu.pcie_generation)
        width = max(figure.readings(gpu, "pcie_width"), default=gpu.pcie_width)
        if generation and width and not gpu.integrated:
            links.append((_LANE_GB_S * 2.0 ** (min(generation, 9) - 3) * width, generation, width))
    if not links or min(links)[0] >= _NARROW_GB_S:
        return None
    gb_s, generation, width = min(links)
    return Sign(
        f"the link ran at PCIe {generation} x{width}, about {gb_s:.0f} GB/s, and {traffic}",
        f"Use a wider slot, or {other_fix}.",
    )


def ecc(figure: Figure) -> Sign | None:
    """Find ECC that takes bandwidth from GDDR memory. HBM has separate bits for it."""
    device = figure.case and figure.case.device
    if not device or device.family.has_hbm or not figure.is_decode:
        return None
    # The expected speed of a server's card already allows for ECC.
    is_expected = "ecc" in device.features and "ECC" not in figure.changed_facts
    if is_expected or not any(gpu.ecc for gpu in figure.gpus):
        return None
    return Sign(
        "ECC is on, and takes about an eighth of the memory's bandwidth",
        "If you can do without error correction, run nvidia-smi -e 0 as root, and reboot.",
    )
