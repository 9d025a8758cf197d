"""Read the facts about the host, none of which names the machine or its user."""

import os
import platform
import re
from contextlib import suppress
from typing import Any

import psutil

from benchlock.base import system
from benchlock.base.units import MIB
from benchlock.records.machine import Host
from benchlock.telemetry.sensor import number_of, system_path, text_of

VECTOR_FLAGS = re.compile(r"sse4_2|avx\w*|fma|f16c|amx\w*")
KERNEL_OPTIONS = re.compile(
    r"(amd_iommu|intel_iommu|iommu|amdgpu|amdttm|ttm|nvidia|mitigations|amd_pstate|intel_pstate"
    r"|pcie_aspm|transparent_hugepage|numa_balancing)(\.\w+)?(=[\w,-]+)?"
)
CPU_MODEL_FIELDS = {
    "cpu family": "family",
    "model": "model",
    "stepping": "stepping",
    "CPU implementer": "implementer",
    "CPU part": "part",
}
# A core counts as an efficiency core below this share of the fastest one's capacity. That is meant
# to keep the middle cores of a processor that has three types.
LITTLE_CORE_SHARE = 0.6
IOMMU_MODES = {"identity": "passthrough", "DMA": "translated", "DMA-FQ": "translated"}


def _text(path: str) -> str | None:
    return text_of(system_path(path))


def _field(text: str | None, name: str) -> str | None:
    line = re.search(rf'^{name}\s*[:=]\s*"?([^"\n]*)', text or "", re.MULTILINE)
    return line[1] if line else None


def _distinct(pattern: str) -> list[str]:
    return sorted(set(filter(None, map(text_of, system_path("/").glob(pattern)))))


def os_name() -> str | None:
    return _field(_text("/etc/os-release"), "PRETTY_NAME")


def _fast_cpus() -> set[int]:
    """Return the usable logical CPUs, without a hybrid processor's efficiency cores."""
    usable = system.usable_cpus()
    if fast := _text("/sys/devices/cpu_core/cpus"):
        spans = (part.split("-") for part in fast.split(","))
        return usable & {n for s in spans for n in range(int(s[0]), int(s[-1]) + 1)} or usable
    # Arm has no such list, but the kernel rates each of its cores.
    capacity = "/sys/devices/system/cpu/cpu{}/cpu_capacity"
    capacities = {cpu: number_of(system_path(capacity.format(cpu))) or 0 for cpu in usable}
    least = LITTLE_CORE_SHARE * max(capacities.values())
    return {cpu for cpu in usable if capacities[cpu] >= least}


def default_threads() -> int:
    """Count the physical cores that this process may use, and only fast ones on a hybrid CPU."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_text(siblings.format(cpu)) or cpu for cpu in _fast_cpus()})


def free_memory() -> int:
    """Return the available memory, or all memory if the system does not report that."""
    with suppress(OSError):
        return psutil.virtual_memory().available
    return system.memory_bytes()


def _cores() -> int | None:
    with suppress(OSError):
        return psutil.cpu_count(logical=False)
    return None


def _iommu() -> str | None:
    if not system_path("/sys/kernel/iommu_groups").is_dir():
        return None
    kinds = _distinct("sys/kernel/iommu_groups/*/type")
    return ", ".join(sorted({IOMMU_MODES.get(kind, kind) for kind in kinds})) or "off"


def is_wsl() -> bool:
    kernel = _text("/proc/sys/kernel/osrelease") or platform.release()
    return "microsoft" in kernel.lower() or system_path("/dev/dxg").exists()


def _cpu_model(cpuinfo: str | None) -> str | None:
    """Return the numbers that identify an x86 or an Arm processor."""
    numbers = {title: _field(cpuinfo, field) for field, title in CPU_MODEL_FIELDS.items()}
    return ", ".join(f"{title} {number}" for title, number in numbers.items() if number) or None


def host_facts() -> Host:
    cpuinfo = _text("/proc/cpuinfo")
    kernel = _text("/proc/sys/kernel/osrelease") or platform.release()
    options = (_text("/proc/cmdline") or "").split()
    governors = _distinct("sys/devices/system/cpu/cpufreq/policy*/scaling_governor")
    preferences = _distinct("sys/devices/system/cpu/cpufreq/policy*/energy_performance_preference")
    usable = system.usable_cpus()
    facts: dict[str, Any] = {
        "cpu": _field(cpuinfo, "model name"),
        "os": os_name() if system.is_linux() else system.name(),
        "bios": _text("/sys/class/dmi/id/bios_version"),
        "governor": ", ".join(governors) or None,
        "power_profile": _text("/sys/firmware/acpi/platform_profile"),
        "iommu": _iommu(),
        "cores": _cores(),
        "threads": os.cpu_count(),
    }
    return Host(
        **facts,
        cpu_model=_cpu_model(cpuinfo),
        cpu_flags=sorted(filter(VECTOR_FLAGS.fullmatch, (_field(cpuinfo, "flags") or "").split())),
        usable_threads=len(usable),
        fast_cores=None if _fast_cpus() == usable else default_threads(),
        numa_nodes=len(_distinct("sys/devices/system/node/node*/cpulist")) or None,
        energy_preference=", ".join(preferences) or None,
        memory_mib=system.memory_bytes() // MIB,
        kernel=kernel,
        kernel_options=list(filter(KERNEL_OPTIONS.fullmatch, options)),
        wsl=is_wsl(),
        unknown={key: "the kernel does not show it" for key, value in facts.items() if not value},
    )
