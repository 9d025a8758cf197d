"""NVIDIA cards, through NVML. They are always named by UUID: NVML's indices are not CUDA's."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import psutil
import pynvml

from benchlock.spec.machine import Gpu
from benchlock.spec.samples import Reading
from benchlock.spec.units import MIB
from benchlock.telemetry.sensor import FoundGpu, SensorError, gpu_id

THROTTLE_BITS = {
    0x1: "idle",
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
    0x100: "display clock",
    0x200: "board limit",
    0x400: "reliability",
}
# A desktop's compositor holds less than this, and an engine with a model more.
NOTABLE_MIB = 256

Query = Callable[[], Any]


@cache
def _start() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise SensorError(f"NVML: {error}") from error


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card or driver lacks the query."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return None


def _scaled(value: float | None, unit: float) -> float | None:
    return None if value is None else value / unit


def discover() -> list[FoundGpu]:
    _start()
    try:
        count = pynvml.nvmlDeviceGetCount()
        return [_describe(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(count)]
    except pynvml.NVMLError as error:
        raise SensorError(f"NVML: {error}") from error


def _describe(handle: Any) -> FoundGpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    pci = pynvml.nvmlDeviceGetPciInfo(handle).pciDeviceId
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    vbios = _ask(pynvml.nvmlDeviceGetVbiosVersion, handle)
    default_limit = _ask(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)
    facts = Gpu(
        id=gpu_id(uuid),
        vendor="nvidia",
        name=pynvml.nvmlDeviceGetName(handle),
        pci_id=f"{pci & 0xFFFF:04x}:{pci >> 16:04x}",
        architecture=f"{major}{minor}",
        memory_mib=memory.total // MIB if memory else None,
        driver=pynvml.nvmlSystemGetDriverVersion(),
        firmware={"vbios": vbios} if vbios else {},
        power_limit_w=_scaled(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle), 1000),
        default_power_limit_w=_scaled(default_limit, 1000),
        pcie_generation=_ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        pcie_width=_ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
    )
    return FoundGpu(facts, uuid)


def _throttle_names(mask: int) -> list[str]:
    bits = (1 << place for place in range(mask.bit_length()) if mask >> place & 1)
    return [THROTTLE_BITS.get(bit, hex(bit)) for bit in bits]


def _choices(card: Any) -> dict[str, list[Query]]:
    """For each field of a reading, the ways to get it, best first."""
    nv = pynvml
    return {
        "power_w": [lambda: nv.nvmlDeviceGetPowerUsage(card) / 1000],
        "energy_j": [lambda: nv.nvmlDeviceGetTotalEnergyConsumption(card) / 1000],
        "clock_mhz": [partial(nv.nvmlDeviceGetClockInfo, card, nv.NVML_CLOCK_SM)],
        "memory_clock_mhz": [partial(nv.nvmlDeviceGetClockInfo, card, nv.NVML_CLOCK_MEM)],
        "temperature_c": [
            partial(nv.nvmlDeviceGetTemperatureV, card, nv.NVML_TEMPERATURE_GPU),
            partial(nv.nvmlDeviceGetTemperature, card, nv.NVML_TEMPERATURE_GPU),
        ],
        "throttle": [
            lambda: _throttle_names(nv.nvmlDeviceGetCurrentClocksEventReasons(card)),
            lambda: _throttle_names(nv.nvmlDeviceGetCurrentClocksThrottleReasons(card)),
        ],
        # Version 1 counts the driver's own reservation as used.
        "memory_mib": [
            lambda: nv.nvmlDeviceGetMemoryInfo(card, version=nv.nvmlMemory_v2).used / MIB,
            lambda: nv.nvmlDeviceGetMemoryInfo(card).used / MIB,
        ],
        "busy_percent": [lambda: nv.nvmlDeviceGetUtilizationRates(card).gpu],
    }


class NvmlSensor:
    def __init__(self, uuid: str) -> None:
        _start()
        try:
            self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError as error:
            raise SensorError(f"NVML: {error}") from error
        working = {
            field: next((query for query in queries if _ask(query) is not None), None)
            for field, queries in _choices(self._card).items()
        }
        self._queries = {field: query for field, query in working.items() if query}

    def read(self, at_ns: int) -> Reading:
        values, errors = {}, []
        for field, query in self._queries.items():
            try:
                values[field] = query()
            except pynvml.NVMLError as error:
                errors.append(error)
        # One query may fail in passing. A container that loses its card fails them all.
        if errors and (not values or errors[0].value == pynvml.NVML_ERROR_GPU_IS_LOST):
            raise SensorError(f"NVML: {errors[0]}")
        return Reading(at_ns=at_ns, **values)

    def programs(self) -> list[str]:
        computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._card) or []
        drawing = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, self._card) or []
        large = [each for each in drawing if (each.usedGpuMemory or 0) > NOTABLE_MIB * MIB]
        names = list({each.pid: _program(each) for each in (*computing, *large)}.values())
        # Containers and WSL may hide the processes, but not the memory that they hold.
        used = _ask(self._queries.get("memory_mib", lambda: 0)) or 0
        if not names and not drawing and used > 4 * NOTABLE_MIB:
            return [f"a hidden program ({used:.0f} MiB)"]
        return names


def _program(process: Any) -> str:
    name = f"process {process.pid}"
    with suppress(psutil.Error):
        name = psutil.Process(process.pid).name()
    return f"{name} ({process.usedGpuMemory // MIB} MiB)" if process.usedGpuMemory else name
