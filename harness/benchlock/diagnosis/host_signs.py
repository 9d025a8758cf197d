"""The signs that the CPU, its other work or its settings held a figure back."""

import re

from benchlock.analysis.checks.engine_checks import KERNELS
from benchlock.analysis.checks.gpu_checks import OTHER_CORES, SPARE_CORES
from benchlock.base.units import count_text
from benchlock.diagnosis.figure import Figure, Remedy, Sign
from benchlock.speed.expectation import SMALL_BYTES

# A GPU that is fed quickly enough is busier than this while it decodes.
_FED_PERCENT = 80
# The thread that feeds a GPU keeps about one core busy.
_FEEDING_CORES = (0.7, 1.8)
_SAVING_PREFERENCES = {"power", "balance_power"}
_SAVING_PROFILES = {"low-power", "quiet", "cool"}
OTHER_BUILD = Remedy(needs_other_build=True)


def _threads(figure: Figure) -> int:
    """Return the number of threads that computed on the CPU, or 0 if none did or it is unknown."""
    return (figure.params.threads or 0) if figure.computes_on_cpu and figure.uses_ggml else 0


def _stated_cores(figure: Figure) -> int | None:
    """Return the physical cores. An import has them only if the CPU's name says, as AMD's do."""
    name = figure.host.cpu or ""
    # A server may have several sockets, and its name counts the cores of one.
    named = re.search(r"\b(\d{1,3})-Core", name) if "Ryzen" in name else None
    return figure.host.cores or (int(named[1]) if named else None)


def _fewer_threads(figure: Figure, evidence: str) -> Sign:
    host = figure.host
    best = min(
        filter(None, (host.fast_cores, _stated_cores(figure), host.usable_threads)), default=1
    )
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
        when = re.match(r"other programs kept [\d.]+ CPU cores busy for (\d+)%[^;]*", warning)
        return Sign(when[0], fix) if when and int(when[1]) >= 80 else None
    if figure.is_external or others < OTHER_CORES:
        return None
    idle = figure.cpu_cores("idle_cores") or 0
    own = figure.cpu_cores("own_cores") or 0
    # Where cores were idle, others matter only if the engine's threads had to share some too.
    cores = figure.host.cores or 0
    is_crowded = idle < SPARE_CORES or (figure.computes_on_cpu and own + others > cores + 0.5 > 0.5)
    is_squeezed = figure.computes_on_cpu and _threads(figure) + others > own + others + idle
    if not is_crowded and not is_squeezed:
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
    """Find a GPU that waits for the one thread which feeds it."""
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
