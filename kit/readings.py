"""Record the sensors' raw output, which benchlock has not interpreted: `readings.py FOLDER`."""

import ctypes
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml as nv

from benchlock.telemetry.sensor import system_path

SERIES = 30
INTERVAL_S = 0.1
COMMANDS = ("nvidia-smi", "nvidia-smi -q", "rocm-smi -a", "amd-smi metric", "lscpu")
# Only these files of a GPU's folder are read, since others hold serial numbers or wake the GPU.
CARD_FILES = (
    "vendor device revision class *_link_speed *_link_width gpu_metrics *_busy_percent mem_info_* "
    "pp_dpm_* power_dpm_force_performance_level vbios_version hwmon/*/name hwmon/*/power1_* "
    "hwmon/*/energy?_* hwmon/*/temp?_input hwmon/*/temp?_label hwmon/*/freq?_*"
).split()
SYSTEM_FILES = (
    "sys/class/powercap/*/name sys/class/powercap/*/*energy*_uj proc/meminfo proc/loadavg "
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_* proc/sys/kernel/osrelease"
).split()
# Each name follows "nvmlDeviceGet", and a number after a colon is its argument.
FACTS = (
    "Name PciInfo CudaComputeCapability VbiosVersion MemoryBusWidth MaxClockInfo:1 MaxClockInfo:2 "
    "EnforcedPowerLimit PowerManagementDefaultLimit MaxPcieLinkGeneration MaxPcieLinkWidth "
    "GpuMaxPcieLinkGeneration MigMode ComputeRunningProcesses GraphicsRunningProcesses"
).split()
CHANGING = (
    "PowerUsage TotalEnergyConsumption ClockInfo:1 ClockInfo:2 Temperature:0 TemperatureV:0 "
    "CurrentClocksEventReasons PerformanceState UtilizationRates MemoryInfo "
    f"MemoryInfo:{nv.nvmlMemory_v2} CurrPcieLinkGeneration CurrPcieLinkWidth"
).split()


def _plain(value: Any) -> Any:
    if isinstance(value, ctypes.Structure):
        return {name: getattr(value, name) for name, *_ in value._fields_}
    return value.decode(errors="replace") if isinstance(value, bytes) else vars(value)


def _answers(card: Any, queries: list[str]) -> dict[str, Any]:
    answers: dict[str, Any] = {"at_s": time.monotonic()}
    for query in queries:
        name, *numbers = query.split(":")
        try:
            answers[query] = getattr(nv, f"nvmlDeviceGet{name}")(card, *map(int, numbers))
        except (nv.NVMLError, nv.NVMLLibraryMismatchError) as error:
            answers[query] = repr(error)
    return answers


def _nvml() -> dict[str, Any]:
    nv.nvmlInit()
    cards = [nv.nvmlDeviceGetHandleByIndex(index) for index in range(nv.nvmlDeviceGetCount())]
    series = []
    for _ in range(SERIES):
        series.append([_answers(card, CHANGING) for card in cards])
        time.sleep(INTERVAL_S)
    facts = [_answers(card, FACTS) for card in cards]
    return {"driver": nv.nvmlSystemGetDriverVersion(), "cards": facts, "series": series}


def _copy_system_files(folder: Path) -> None:
    root = system_path("/")
    patterns = [*SYSTEM_FILES, *(f"sys/class/drm/renderD*/device/{name}" for name in CARD_FILES)]
    patterns.append("sys/class/kfd/kfd/topology/nodes/*/properties")
    for path in (match for pattern in patterns for match in root.glob(pattern)):
        with suppress(OSError):
            content, copy = path.read_bytes(), folder / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)


def record(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _copy_system_files(folder)
    for command in COMMANDS:
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(command.split(), capture_output=True, check=False, timeout=60)
            (folder / f"{command.replace(' ', '_')}.txt").write_bytes(done.stdout + done.stderr)
    try:
        answers = _nvml()
    except nv.NVMLError as error:
        answers = {"error": str(error)}
    (folder / "nvml.json").write_text(json.dumps(answers, indent=1, default=_plain))


if __name__ == "__main__":
    os.environ["PATH"] += f"{os.pathsep}/opt/rocm/bin"
    record(Path(sys.argv[1]))
