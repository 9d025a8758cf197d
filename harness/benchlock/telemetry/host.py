"""The host's facts, and the sensors of its CPU. None of them names the machine or its user."""

import os
import platform
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchlock.base import system
from benchlock.base.units import MIB
from benchlock.records.machine import Host
from benchlock.records.samples import Activity, Reading
from benchlock.telemetry.sensor import Sensor, SensorError, number_of, system_path, text_of

# These are indices into the fields that follow the name in /proc/PID/stat. See proc_pid_stat(5).
_PARENT = 1
_SESSION = 3
_CPU_TIMES = slice(11, 15)
_START_TIME = 19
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


def _pids() -> set[int]:
    with suppress(OSError):
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}  # noqa: PTH208
    return set()


def _stat(pid: int) -> list[bytes]:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return []


class OwnProcesses:
    """This process and all that it starts from now on, including orphans.

    Each other process is read at most once, so an update stays cheap on a busy machine.
    """

    def __init__(self) -> None:
        self.pids = {os.getpid()}
        self.cpu_ticks = 0
        self._foreign = _pids() - self.pids
        self.update()

    def update(self) -> None:
        alive = _pids()
        self._foreign &= alive
        stats = {pid: stat for pid in alive - self._foreign if (stat := _stat(pid))}
        self.cpu_ticks = 0
        # Parents come before their children. An engine leads a session, which its orphans keep.
        for pid in sorted(stats, key=lambda pid: (int(stats[pid][_START_TIME]), pid)):
            stat = stats[pid]
            if self.pids.isdisjoint((pid, int(stat[_PARENT]), int(stat[_SESSION]))):
                self._foreign.add(pid)
            else:
                self.pids.add(pid)
                self.cpu_ticks += sum(map(int, stat[_CPU_TIMES]))

    def open_devices(self) -> list[str]:
        """Return, for each process that has a GPU open, its open paths joined into one string."""
        holders = []
        for pid in self.pids:
            paths = []
            with suppress(OSError):  # The process may have ended, and any descriptor may close.
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    with suppress(OSError):
                        paths.append(str(descriptor.readlink()))
            holders.append(" ".join(paths))
        return [paths for paths in holders if re.search(r"/dev/(nvidia\d|kfd|dri/)", paths)]


class CpuWatch:
    """A measure of how busy benchlock and other programs keep the CPUs that benchlock may use.

    /proc/stat covers the whole machine even in a container, where other processes are hidden.
    """

    def __init__(self, own: OwnProcesses) -> None:
        self._own = own
        self._cpus = {f"cpu{number}" for number in system.usable_cpus()}
        self._last = self._seconds()

    def _seconds(self) -> tuple[float, ...] | None:
        """Return the present time, and our own, all busy and all idle CPU seconds so far."""
        lines = (_text("/proc/stat") or "").partition("\nintr")[0].splitlines()
        rows = [list(map(int, row[1:6])) for row in map(str.split, lines) if row[0] in self._cpus]
        if not rows:
            return None
        # Interrupts are left out, since the engine and the load client cause most of them.
        user, nice, kernel, idle, waiting = map(sum, zip(*rows, strict=True))
        ticks = self._own.cpu_ticks, user + nice + kernel, idle + waiting
        return time.monotonic(), *(count / os.sysconf("SC_CLK_TCK") for count in ticks)

    def load(self, start_ns: int, end_ns: int) -> Activity | None:
        """Return the load since the last call, or None if it cannot be known."""
        before = self._last
        self._last = self._seconds()
        if not before or not self._last:
            return None
        seconds, own, busy, idle = (new - old for old, new in zip(before, self._last, strict=True))
        # An orphan that ends takes its CPU time out of the total.
        if own < 0:
            return None
        return Activity(
            start_ns=start_ns,
            end_ns=end_ns,
            own_cores=round(own / seconds, 2),
            other_cores=round(max(0, busy - own) / seconds, 2),
            idle_cores=round(idle / seconds, 2),
        )


class RaplSensor(Sensor):
    """The sensor of a CPU's energy, by Intel's Running Average Power Limit, which AMD has too."""

    def __init__(self, in_container: bool) -> None:
        if in_container:
            raise SensorError("the CPU's energy counter is masked in containers")
        # Subzones (intel-rapl:0:1) and the platform zone (psys) overlap the packages.
        self._zones = [
            zone
            for zone in sorted(system_path("/sys/class/powercap").glob("intel-rapl:*"))
            if re.fullmatch(r"intel-rapl:\d+", zone.name)
            and (text_of(zone / "name") or "").startswith("package")
        ]
        if not self._zones:
            raise SensorError("no sensor: this machine's CPU shows no energy counter")
        self._ranges = [number_of(zone / "max_energy_range_uj") or 0 for zone in self._zones]
        self._last = self._counters()
        self._microjoules = 0.0

    def _counters(self) -> list[float]:
        values = [number_of(zone / "energy_uj") for zone in self._zones]
        if None in values:
            raise SensorError("the CPU's energy counter can be read by root only")
        return [value or 0 for value in values]

    def read(self, at_ns: int) -> Reading:
        now = self._counters()
        for old, new, wrap in zip(self._last, now, self._ranges, strict=True):
            self._microjoules += new - old if new >= old else new - old + wrap
        self._last = now
        return Reading(at_ns=at_ns, energy_j=self._microjoules / 1e6)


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
        kernel=_text("/proc/sys/kernel/osrelease") or platform.release(),
        kernel_options=list(filter(KERNEL_OPTIONS.fullmatch, options)),
        wsl=is_wsl(),
        unknown={key: "the kernel does not show it" for key, value in facts.items() if not value},
    )
