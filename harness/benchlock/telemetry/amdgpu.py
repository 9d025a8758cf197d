"""AMD GPUs, through the kernel's sysfs. They are named by PCI address: card numbers change."""

import struct
from contextlib import suppress
from pathlib import Path

from benchlock.spec.machine import Gpu
from benchlock.spec.samples import Reading
from benchlock.spec.units import MIB
from benchlock.telemetry.sensor import (
    FoundGpu,
    SensorError,
    gpu_id,
    number_of,
    system_path,
    text_of,
)

# The APUs among the targets that ROCm knows. Their power reading covers the CPU too.
INTEGRATED = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103"} | {
    f"gfx115{stepping}" for stepping in range(4)
}
PCIE_GENERATIONS = {"2.5": 1, "5.0": 2, "8.0": 3, "16.0": 4, "32.0": 5, "64.0": 6}
NOTABLE_MIB = 256

# gpu_metrics 3.0. Other revisions lay their fields out differently, and are not read.
METRICS_HEADER = struct.pack("<HBB", 264, 3, 0)
SOCKET_POWER = 112
RESIDENCY = 228
RESIDENCY_KINDS = (
    "thermal",
    "power cap",
    "power cap",
    "power cap",
    "thermal",
    "thermal",
    "thermal",
)
ABSENT = 0xFFFFFFFF


def _devices() -> dict[str, Path]:
    cards = system_path("/sys/class/drm").glob("card*/device")
    found = {path.resolve().name: path for path in cards if text_of(path / "vendor") == "0x1002"}
    return dict(sorted(found.items()))


def _compute_nodes() -> list[dict[str, int]]:
    """KFD's GPUs, in the order in which ROCm lists them."""
    folders = system_path("/sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    nodes = []
    for folder in sorted(folders, key=lambda path: int(path.name)):
        lines = (line.split() for line in (text_of(folder / "properties") or "").splitlines())
        nodes.append({key: int(value) for key, value, *_ in lines if value.isdecimal()})
    return [node for node in nodes if node.get("gfx_target_version")]


def discover() -> list[FoundGpu]:
    nodes = _compute_nodes()
    return [_describe(address, device, nodes) for address, device in _devices().items()]


def _describe(address: str, device: Path, nodes: list[dict[str, int]]) -> FoundGpu:
    render = next((path.name for path in device.glob("drm/renderD*")), None)
    node = next((n for n in nodes if f"renderD{n.get('drm_render_minor')}" == render), {})
    version = node.get("gfx_target_version", 0)
    target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None
    pci_id = f"1002:{(text_of(device / 'device') or '').removeprefix('0x')}"
    firmware = {
        path.name.removesuffix("_fw_version"): text_of(path)
        for path in sorted(device.glob("fw_version/*_fw_version"))
    } | {"vbios": text_of(device / "vbios_version")}
    hwmon = _hwmon(device)
    speed = (text_of(device / "max_link_speed") or "").partition(" ")[0]
    facts = Gpu(
        id=gpu_id(address),
        vendor="amd",
        name=text_of(device / "product_name") or f"AMD {target or pci_id}",
        pci_id=pci_id,
        architecture=target,
        simd_count=node.get("simd_count"),
        memory_mib=_whole(number_of(device / "mem_info_vram_total", MIB)),
        gtt_mib=_whole(number_of(device / "mem_info_gtt_total", MIB)),
        integrated=target in INTEGRATED,
        driver=text_of(system_path("/sys/module/amdgpu/version")) or "amdgpu of the kernel",
        firmware={name: value for name, value in firmware.items() if value},
        power_limit_w=number_of(hwmon / "power1_cap", 1e6) or None,
        default_power_limit_w=number_of(hwmon / "power1_cap_default", 1e6) or None,
        pcie_generation=PCIE_GENERATIONS.get(speed),
        pcie_width=_whole(number_of(device / "current_link_width")),
    )
    return FoundGpu(facts, address, render, nodes.index(node) if node else None)


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)


def _hwmon(device: Path) -> Path:
    return next(device.glob("hwmon/hwmon*"), device / "hwmon")


class AmdgpuSensor:
    def __init__(self, address: str) -> None:
        if (device := _devices().get(address)) is None:
            raise SensorError("amdgpu: the card is not in /sys/class/drm")
        self._device = device
        hwmon = _hwmon(device)
        powers = (hwmon / "power1_average", hwmon / "power1_input")
        self._files = {
            "power_w": (next(filter(number_of, powers), powers[0]), 1e6),
            "clock_mhz": (hwmon / "freq1_input", 1e6),
            "temperature_c": (hwmon / "temp1_input", 1000),
            "memory_mib": (device / "mem_info_vram_used", MIB),
            "gtt_mib": (device / "mem_info_gtt_used", MIB),
            "busy_percent": (device / "gpu_busy_percent", 1),
        }
        self._table = device / "gpu_metrics"
        self._residency: tuple[int, ...] | None = None

    def read(self, at_ns: int) -> Reading:
        values = {field: number_of(path, unit) for field, (path, unit) in self._files.items()}
        if values["memory_mib"] is None:
            raise SensorError("amdgpu: the card's files cannot be read")
        socket_power, throttle = self._metrics()
        values["power_w"] = values["power_w"] or socket_power
        return Reading(at_ns=at_ns, throttle=throttle, **values)

    def _metrics(self) -> tuple[float | None, list[str] | None]:
        """Socket power, and the throttles whose counters grew since the last reading."""
        try:
            with self._table.open("rb", buffering=0) as file:
                table = file.read(4096)
            [milliwatts] = struct.unpack_from("<I", table, SOCKET_POWER)
            now = struct.unpack_from("<7I", table, RESIDENCY)
        except (OSError, struct.error):
            return None, None
        if not table.startswith(METRICS_HEADER):
            return None, None
        before, self._residency = self._residency, now
        power = milliwatts / 1000 if milliwatts not in (0, 0xFFFF, ABSENT) else None
        if before is None or set(now) == {ABSENT}:
            return power, None
        grown = zip(RESIDENCY_KINDS, before, now, strict=True)
        return power, sorted({kind for kind, old, new in grown if old < new != ABSENT})

    def programs(self) -> list[str]:
        names = []
        for process in system_path("/sys/class/kfd/kfd/proc").glob("[0-9]*"):
            with suppress(OSError):
                name = (
                    text_of(system_path(f"/proc/{process.name}/comm")) or f"process {process.name}"
                )
                held = sum(number_of(path, MIB) or 0 for path in process.glob("vram_*"))
                names.append(f"{name} ({held:.0f} MiB)" if held >= 1 else name)
        # Vulkan programs are not in KFD's list, but their memory shows.
        used = sum(
            number_of(self._device / f"mem_info_{pool}_used", MIB) or 0 for pool in ("vram", "gtt")
        )
        if not names and used > 8 * NOTABLE_MIB:
            return [f"a hidden program ({used:.0f} MiB)"]
        return names
