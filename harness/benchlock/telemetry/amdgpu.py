"""The sensor of AMD GPUs, which reads them through the kernel's sysfs."""

import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchlock.base.units import MIB
from benchlock.records.machine import Gpu
from benchlock.records.metric import Scope
from benchlock.records.samples import Reading
from benchlock.telemetry import sensor
from benchlock.telemetry.sensor import FoundGpu, Program, SensorError, number_of, text_of

# The driver fills a field of gpu_metrics with ones if the GPU does not have it.
ABSENT = 0xFFFFFFFF
APU_SOCKET_POWER_OFFSET = 112
# RDNA 3 and 4 set the hot spot's bit even when idle, 70 °C below its limit of 110 °C:
# https://github.com/ROCm/rocm-systems/issues/11781
HOT_SPOT_C = 100
# The other bits flicker on cool cards: https://github.com/flightlessmango/MangoHud/issues/790
HOT_C = 85
_INSTINCT = ("thermal", "power cap", "thermal", "thermal", "thermal")
# These versions of gpu_metrics count the time at each limit. A row has the offset and the kinds.
COUNTERS = {
    (1, 6): (36, _INSTINCT),
    (1, 7): (44, _INSTINCT),
    (1, 8): (44, _INSTINCT),
    (3, 0): (228, ("thermal", *["power cap"] * 3, *["thermal"] * 3)),
}
# An APU's table is known by its size too, since an early version 3.0 had fewer fields.
APU_HEADER = struct.pack("<HBB", 264, 3, 0)
VENDOR = "1002"
# These are the APUs among ROCm's targets. Their power reading covers the CPU too.
INTEGRATED = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103"}
INTEGRATED |= {"gfx1150", "gfx1151", "gfx1152", "gfx1153"}
Node = dict[str, int]


def _bits(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


class _StatusWord(NamedTuple):
    """The layout of a throttle status word, which has a bit for each limit that is in effect."""

    layout: str
    """The struct format of six temperatures, the second being the hot spot's, and the word."""
    power: int
    heat: int
    hot_spot: int
    alarm: int = 0


_STATUS_WORDS = {
    # Vega 20 (MI50, Radeon VII), with the bits of smu11_driver_if.h.
    (1, 0): _StatusWord("<16x6H40xI", power=_bits(11, 13), heat=_bits(1, 10), hot_spot=1 << 2),
    # RDNA, MI100 and MI200: indep_throttle_status, with the bits of amdgpu_smu.h.
    (1, 3): _StatusWord("<4x6H96xQ", _bits(0, 23), _bits(32, 43), 1 << 36, alarm=_bits(44, 47)),
}


def _throttle_reasons(table: bytes, flags: _StatusWord) -> list[str] | None:
    *degrees, word = struct.unpack_from(flags.layout, table)
    if word in (ABSENT, ABSENT << 32 | ABSENT):
        return None
    degrees = [0 if value == 0xFFFF else value for value in degrees]
    limits = {
        "power cap": word & flags.power,
        "thermal": word & flags.alarm
        or (word & flags.hot_spot and degrees[1] >= HOT_SPOT_C)
        or (word & flags.heat & ~flags.hot_spot and max(degrees) >= HOT_C),
    }
    return [name for name, binds in limits.items() if binds]


def _metrics_table(device: Path) -> bytes:
    """Return the binary gpu_metrics file, whose third and fourth bytes are its version."""
    try:
        with (device / "gpu_metrics").open("rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def _compute_nodes() -> list[Node]:
    """Return the GPUs of KFD, the kernel's compute driver, in the order in which ROCm has them."""
    folders = sensor.system_path("/sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    nodes = []
    for folder in sorted(folders, key=lambda path: int(path.name)):
        pairs = re.findall(r"^(\w+) (\d+)$", text_of(folder / "properties") or "", re.MULTILINE)
        node = {key: int(value) for key, value in pairs}
        nodes.append(node | {"gpu_id": int(number_of(folder / "gpu_id") or 0)})
    return [node for node in nodes if node.get("gfx_target_version")]


def _node_of(address: str, device: Path, nodes: list[Node]) -> Node:
    def is_this(node: Node) -> bool:
        if render := sensor.render_node(device):
            return render == f"renderD{node.get('drm_render_minor')}"
        bus, place = divmod(node.get("location_id", 0), 256)
        return address == f"{node.get('domain', 0):04x}:{bus:02x}:{place >> 3:02x}.{place & 7}"

    return next(filter(is_this, nodes), {})


def _gfx_target(node: Node) -> str | None:
    version = node.get("gfx_target_version", 0)
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def discover() -> list[FoundGpu]:
    nodes = _compute_nodes()
    return [
        _describe(address, device, nodes) for address, device in sensor.gpu_folders(VENDOR).items()
    ]


def _describe(address: str, device: Path, nodes: list[Node]) -> FoundGpu:
    node = _node_of(address, device, nodes)
    hwmon = sensor.hwmon(device)
    # Discrete GPUs have version 1 of gpu_metrics.
    integrated = _gfx_target(node) in INTEGRATED or _metrics_table(device)[2:3] in (b"\2", b"\3")
    firmware = {
        path.name.removesuffix("_fw_version"): text_of(path)
        for path in sorted(device.glob("fw_version/*_fw_version"))
    } | {"vbios": text_of(device / "vbios_version")}
    vram, gtt = (number_of(device / f"mem_info_{pool}_total", MIB) for pool in ("vram", "gtt"))
    visible = number_of(device / "mem_info_vis_vram_total", MIB)
    clocks = re.findall(r"(?i)(\d+)MHz", text_of(device / "pp_dpm_sclk") or "")
    facts = Gpu(
        id=sensor.gpu_id(address),
        vendor="amd",
        name=_name(device),
        pci_id=sensor.pci_id_of(device),
        pci_subsystem=(sensor.uevent(device, "PCI_SUBSYS_ID") or "").lower() or None,
        pci_revision=sensor.revision(device),
        architecture=_gfx_target(node),
        simd_count=node.get("simd_count"),
        memory_mib=None if vram is None else int(vram),
        gtt_mib=None if gtt is None else int(gtt),
        integrated=integrated,
        driver=text_of(sensor.system_path("/sys/module/amdgpu/version")) or "amdgpu of the kernel",
        firmware={name: value for name, value in firmware.items() if value},
        power_limit_w=number_of(hwmon / "power1_cap", 1e6) or None,
        default_power_limit_w=number_of(hwmon / "power1_cap_default", 1e6) or None,
        bar_mib=int(visible) if visible else sensor.largest_bar_mib(device),
        max_clock_mhz=max(map(int, clocks), default=None),
        **({} if integrated else _link(device)),
    )
    return FoundGpu(facts, address, sensor.render_node(device), nodes.index(node) if node else None)


def _name(device: Path) -> str:
    """Return the name in libdrm's list, which tells revisions apart, or else the next best one."""
    pci_id = sensor.pci_id_of(device)
    row = rf"^{pci_id[5:]},\s*{sensor.revision(device)},\s*(.+)"
    ids = text_of(sensor.system_path("/usr/share/libdrm/amdgpu.ids")) or ""
    if listed := re.search(row, ids, re.MULTILINE | re.IGNORECASE):
        return listed[1]
    if product := text_of(device / "product_name"):
        return product
    return f"AMD {sensor.listed_name(pci_id) or f'Radeon ({pci_id})'}"


def _link(device: Path) -> dict[str, Any]:
    """Return the PCIe link's fields, from the bridges or else from the driver's highest level."""
    if link := sensor.link_limits(sensor.own_bridge(device) or device):
        return link
    levels = re.findall(r"([\d.]+)GT/s, x(\d+)", text_of(device / "pp_dpm_pcie") or "")
    if not levels:
        return {}
    return {
        "pcie_generation": sensor.pcie_generation(levels[-1][0]),
        "pcie_width": int(levels[-1][1]),
    }


def scope(gpu: Gpu, address: str) -> Scope:
    return "SoC" if gpu.integrated else "board"


class GpuSensor:
    def __init__(self, address: str) -> None:
        if (device := sensor.gpu_folders(VENDOR).get(address)) is None:
            raise SensorError("amdgpu: the card is not in /sys/class/drm")
        self._node = _node_of(address, device, _compute_nodes())
        hwmon = sensor.hwmon(device)
        powers = (hwmon / "power1_average", hwmon / "power1_input")
        # A card that sleeps has the file, but gives no figure until it wakes.
        power = max(powers, key=lambda path: (bool(number_of(path)), path.exists()))
        self._files = {
            "power_w": (power, 1e6),
            "clock_mhz": (hwmon / "freq1_input", 1e6),
            "temperature_c": (hwmon / "temp1_input", 1000),
            "memory_mib": (device / "mem_info_vram_used", MIB),
            "gtt_mib": (device / "mem_info_gtt_used", MIB),
            "busy_percent": (device / "gpu_busy_percent", 1),
        }
        self._device = device
        self._counts: tuple[int, ...] | None = None
        self._port = sensor.own_bridge(device) or device

    def read(self, at_ns: int) -> Reading:
        values: dict[str, Any] = {
            field: number_of(path, unit) for field, (path, unit) in self._files.items()
        }
        if all(value is None for value in values.values()):
            raise SensorError("amdgpu: the card's files cannot be read")
        socket_power, throttle = self._read_table()
        values["power_w"] = values["power_w"] or socket_power
        return Reading(at_ns=at_ns, throttle=throttle, **values, **sensor.present_link(self._port))

    def _read_table(self) -> tuple[float | None, list[str] | None]:
        """Return an APU's socket power and the throttle reasons, if gpu_metrics has them."""
        table = _metrics_table(self._device)
        with suppress(struct.error):
            version = struct.unpack_from("<2xBB", table)
            if version in _STATUS_WORDS:
                return None, _throttle_reasons(table, _STATUS_WORDS[version])
            if table.startswith(APU_HEADER):
                [milliwatts] = struct.unpack_from("<I", table, APU_SOCKET_POWER_OFFSET)
                power = None if milliwatts in (0, 0xFFFF, ABSENT) else milliwatts / 1000
                return power, self._limits_hit(table, *COUNTERS[version])
            if version in COUNTERS and version[0] == 1:
                return None, self._limits_hit(table, *COUNTERS[version])
        return None, None

    def _limits_hit(self, table: bytes, offset: int, kinds: tuple[str, ...]) -> list[str] | None:
        """Return the kinds of limit whose counters rose since the last reading."""
        before = self._counts
        self._counts = struct.unpack_from(f"<{len(kinds)}I", table, offset)
        if before is None or set(self._counts) == {ABSENT}:
            return None
        counts = zip(kinds, before, self._counts, strict=True)
        return sorted({kind for kind, old, new in counts if old < new != ABSENT})

    def programs(self) -> list[Program]:
        """Return the ROCm programs that KFD lists. Vulkan programs show only by their memory."""
        files = f"vram_{self._node.get('gpu_id') or '*'}"
        return [
            Program(int(folder.name), sum(number_of(f, MIB) or 0 for f in folder.glob(files)))
            for folder in sensor.system_path("/sys/class/kfd/kfd/proc").glob("[0-9]*")
        ]
