"""The sensor of NVIDIA GPUs, which reads them through NVML.

A GPU is always named by its UUID, since NVML's indices differ from CUDA's:
https://github.com/gpuopenanalytics/pynvml/issues/28
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import pynvml

from benchlock.base.units import MIB
from benchlock.records.machine import Gpu, MigSlice
from benchlock.records.metric import Scope
from benchlock.records.samples import Reading
from benchlock.telemetry import sensor
from benchlock.telemetry.sensor import FoundGpu, Program, SensorError, gpu_id, system_path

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
# MIG gives out a card's memory, and with it its bandwidth, in eighths or quarters.
MEMORY_SLICES = 8

Query = Callable[[], Any]
_start = cache(pynvml.nvmlInit)


@contextmanager
def _nvml() -> Iterator[None]:
    try:
        _start()
        yield
    except pynvml.NVMLError as error:
        raise SensorError(f"NVML: {error}") from error


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return the query's answer, or None if this GPU or driver does not support it."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return None


def _scaled(value: float | None, unit: float) -> float | None:
    return None if value is None else value / unit


def discover() -> list[FoundGpu]:
    """Return the NVIDIA GPUs. One in MIG mode is replaced by its slices, since only they work."""
    with _nvml():
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        by_card = [_devices(card) for card in cards]
    if by_card and not any(by_card):
        raise SensorError("NVML: MIG mode is on, but no slice has been made or given to this user")
    return [device for devices in by_card for device in devices]


def _devices(card: Any) -> list[FoundGpu]:
    whole = _describe(card)
    if (_ask(pynvml.nvmlDeviceGetMigMode, card) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [whole]
    most = pynvml.nvmlDeviceGetMaxMigDeviceCount(card)
    handles = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, n) for n in range(most))
    return [_describe_slice(handle, whole, most) for handle in handles if handle]


def _describe(handle: Any) -> FoundGpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    bus = pynvml.nvmlDeviceGetPciInfo(handle)
    device = system_path(f"/sys/bus/pci/devices/{bus.domain:04x}:{bus.bus:02x}:{bus.device:02x}.0")
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    vbios = _ask(pynvml.nvmlDeviceGetVbiosVersion, handle)
    default_limit = _ask(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)
    ecc = _ask(pynvml.nvmlDeviceGetCurrentEccMode, handle)
    bar = _ask(pynvml.nvmlDeviceGetBAR1MemoryInfo, handle)
    # For every kind of memory, from GDDR5 to GDDR7 and HBM, NVML's clock is half the bit rate.
    memory_mhz = _ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    bits = _ask(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    # NVML does not tell the card's own lanes from those of its slot.
    link = sensor.link_limits(device)
    facts = Gpu(
        id=gpu_id(uuid),
        vendor="nvidia",
        name=pynvml.nvmlDeviceGetName(handle),
        pci_id=f"{bus.pciDeviceId & 0xFFFF:04x}:{bus.pciDeviceId >> 16:04x}",
        pci_revision=sensor.revision(device),
        architecture=f"{major}{minor}",
        memory_mib=memory.total // MIB if memory else None,
        driver=pynvml.nvmlSystemGetDriverVersion(),
        firmware={"vbios": vbios} if vbios else {},
        power_limit_w=_scaled(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle), 1000),
        default_power_limit_w=_scaled(default_limit, 1000),
        pcie_generation=_ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        pcie_width=link.get("pcie_width") or _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        card_pcie_generation=_ask(pynvml.nvmlDeviceGetGpuMaxPcieLinkGeneration, handle),
        card_pcie_width=link.get("card_pcie_width"),
        bandwidth_gb_s=round(2 * memory_mhz * bits / 8 / 1000) if bits and memory_mhz else None,
        ecc=None if ecc is None else ecc == pynvml.NVML_FEATURE_ENABLED,
        bar_mib=bar.bar1Total // MIB if bar else None,
        max_clock_mhz=_ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        max_memory_clock_mhz=memory_mhz,
    )
    return FoundGpu(facts, uuid)


def _describe_slice(handle: Any, whole: FoundGpu, most: int) -> FoundGpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    name = pynvml.nvmlDeviceGetName(handle)
    mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total // MIB
    parts = _ask(pynvml.nvmlDeviceGetAttributes, handle)
    # The card's own memory takes privileges to read, but most names give it.
    named = re.search(r"(\d+)GB", whole.facts.name)
    card_mib = whole.facts.memory_mib or (named and 1024 * int(named[1]))
    mig = MigSlice(
        profile=name.rpartition("MIG ")[2],
        memory_share=round(MEMORY_SLICES * mib / card_mib) / MEMORY_SLICES if card_mib else None,
        compute_share=parts.computeInstanceSliceCount / most if parts else None,
    )
    changes = {"id": gpu_id(uuid), "name": name, "memory_mib": mib, "mig": mig}
    return FoundGpu(whole.facts.model_copy(update=changes), uuid, parent=whole.address)


def _throttle_names(mask: int) -> list[str]:
    bits = (1 << place for place in range(mask.bit_length()) if mask >> place & 1)
    return [THROTTLE_BITS.get(bit, hex(bit)) for bit in bits]


def _queries(card: Any, device: Any) -> dict[str, list[Query]]:
    """Return the queries for each field of a reading, best first. `device` may be a MIG slice."""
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
            lambda: nv.nvmlDeviceGetMemoryInfo(device, version=nv.nvmlMemory_v2).used / MIB,
            lambda: nv.nvmlDeviceGetMemoryInfo(device).used / MIB,
        ],
        "busy_percent": [lambda: nv.nvmlDeviceGetUtilizationRates(card).gpu],
        "encoder_percent": [lambda: nv.nvmlDeviceGetEncoderUtilization(card)[0]],
        "pcie_generation": [partial(nv.nvmlDeviceGetCurrPcieLinkGeneration, card)],
        "pcie_width": [partial(nv.nvmlDeviceGetCurrPcieLinkWidth, card)],
    }


def scope(gpu: Gpu, address: str) -> Scope:
    return "board"


class GpuSensor:
    def __init__(self, uuid: str) -> None:
        with _nvml():
            self._device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        card = self._device
        if _ask(pynvml.nvmlDeviceIsMigDeviceHandle, card):
            card = _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, card) or card
        self._working: dict[str, Query] = {}
        for field, queries in _queries(card, self._device).items():
            if working := next((query for query in queries if _ask(query) is not None), None):
                self._working[field] = working

    def read(self, at_ns: int) -> Reading:
        values = {}
        errors = []
        for field, query in self._working.items():
            try:
                values[field] = query()
            except pynvml.NVMLError as error:
                errors.append(error)
        # A single query may fail briefly, but all of them fail in a container that lost its GPU:
        # https://github.com/NVIDIA/nvidia-container-toolkit/issues/48
        if errors and (not values or errors[0].value == pynvml.NVML_ERROR_GPU_IS_LOST):
            raise SensorError(f"NVML: {errors[0]}")
        return Reading(at_ns=at_ns, **values)

    def programs(self) -> list[Program]:
        computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._device) or []
        drawing = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, self._device) or []
        # A compositor is in both lists.
        by_pid = {
            process.pid: Program(process.pid, _scaled(process.usedGpuMemory, MIB), draws)
            for draws, processes in ((False, computing), (True, drawing))
            for process in processes
        }
        return list(by_pid.values())
