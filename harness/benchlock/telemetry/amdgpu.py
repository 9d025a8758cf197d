"""The sensor of AMD GPUs, which reads them through the kernel's sysfs."""

import re
from pathlib import Path
from typing import Any

from benchlock.base.units import MIB
from benchlock.records.machine import Gpu
from benchlock.records.metric import Scope
from benchlock.records.samples import Reading
from benchlock.telemetry import pci
from benchlock.telemetry.gpu_metrics import GpuMetrics
from benchlock.telemetry.sensor import (
    FoundGpu,
    Program,
    SensorError,
    gpu_id,
    number_of,
    system_path,
    text_of,
)

VENDOR = "1002"
# These are the APUs among ROCm's targets. Their power reading covers the CPU too.
INTEGRATED = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103"} | {
    f"gfx115{stepping}" for stepping in range(4)
}

Node = dict[str, int]


def _compute_nodes() -> list[Node]:
    """Return KFD's GPUs, in the order in which ROCm lists them."""
    folders = system_path("/sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    nodes = []
    for folder in sorted(folders, key=lambda path: int(path.name)):
        pairs = re.findall(r"^(\w+) (\d+)$", text_of(folder / "properties") or "", re.MULTILINE)
        node = {key: int(value) for key, value in pairs}
        nodes.append(node | {"gpu_id": int(number_of(folder / "gpu_id") or 0)})
    return [node for node in nodes if node.get("gfx_target_version")]


def _node_of(address: str, device: Path, nodes: list[Node]) -> Node:
    def is_this(node: Node) -> bool:
        if render := pci.render_node(device):
            return render == f"renderD{node.get('drm_render_minor')}"
        bus, place = divmod(node.get("location_id", 0), 256)
        return address == f"{node.get('domain', 0):04x}:{bus:02x}:{place >> 3:02x}.{place & 7}"

    return next(filter(is_this, nodes), {})


def _target(node: Node) -> str | None:
    version = node.get("gfx_target_version", 0)
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def discover() -> list[FoundGpu]:
    nodes = _compute_nodes()
    return [_describe(address, device, nodes) for address, device in pci.gpus(VENDOR).items()]


def _describe(address: str, device: Path, nodes: list[Node]) -> FoundGpu:
    node = _node_of(address, device, nodes)
    hwmon = pci.hwmon(device)
    integrated = _target(node) in INTEGRATED or GpuMetrics(device).is_of_apu()
    firmware = {
        path.name.removesuffix("_fw_version"): text_of(path)
        for path in sorted(device.glob("fw_version/*_fw_version"))
    } | {"vbios": text_of(device / "vbios_version")}
    vram, gtt = (number_of(device / f"mem_info_{pool}_total", MIB) for pool in ("vram", "gtt"))
    visible = number_of(device / "mem_info_vis_vram_total", MIB)
    clocks = re.findall(r"(?i)(\d+)MHz", text_of(device / "pp_dpm_sclk") or "")
    facts = Gpu(
        id=gpu_id(address),
        vendor="amd",
        name=_name(device),
        pci_id=pci.id_of(device),
        pci_subsystem=(pci.uevent(device, "PCI_SUBSYS_ID") or "").lower() or None,
        pci_revision=pci.revision(device),
        architecture=_target(node),
        simd_count=node.get("simd_count"),
        memory_mib=None if vram is None else int(vram),
        gtt_mib=None if gtt is None else int(gtt),
        integrated=integrated,
        driver=text_of(system_path("/sys/module/amdgpu/version")) or "amdgpu of the kernel",
        firmware={name: value for name, value in firmware.items() if value},
        power_limit_w=number_of(hwmon / "power1_cap", 1e6) or None,
        default_power_limit_w=number_of(hwmon / "power1_cap_default", 1e6) or None,
        bar_mib=int(visible) if visible else pci.largest_bar_mib(device),
        max_clock_mhz=max(map(int, clocks), default=None),
        **({} if integrated else _link(device)),
    )
    return FoundGpu(facts, address, pci.render_node(device), nodes.index(node) if node else None)


def _name(device: Path) -> str:
    """Return the name in libdrm's list, which tells revisions apart, or else the next best one."""
    pci_id = pci.id_of(device)
    row = rf"^{pci_id[5:]},\s*{pci.revision(device)},\s*(.+)"
    ids = text_of(system_path("/usr/share/libdrm/amdgpu.ids")) or ""
    if listed := re.search(row, ids, re.MULTILINE | re.IGNORECASE):
        return listed[1]
    if product := text_of(device / "product_name"):
        return product
    return f"AMD {pci.listed_name(pci_id) or f'Radeon ({pci_id})'}"


def _link(device: Path) -> dict[str, Any]:
    """Return the PCIe link's fields, from the bridges or else from the driver's highest level."""
    if link := pci.link(pci.own_bridge(device) or device):
        return link
    levels = re.findall(r"([\d.]+)GT/s, x(\d+)", text_of(device / "pp_dpm_pcie") or "")
    if not levels:
        return {}
    return {"pcie_generation": pci.generation(levels[-1][0]), "pcie_width": int(levels[-1][1])}


def scope(gpu: Gpu, address: str) -> Scope:
    return "SoC" if gpu.integrated else "board"


class GpuSensor:
    def __init__(self, address: str) -> None:
        if (device := pci.gpus(VENDOR).get(address)) is None:
            raise SensorError("amdgpu: the card is not in /sys/class/drm")
        self._node = _node_of(address, device, _compute_nodes())
        hwmon = pci.hwmon(device)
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
        self._metrics = GpuMetrics(device)
        self._port = pci.own_bridge(device) or device

    def read(self, at_ns: int) -> Reading:
        values: dict[str, Any] = {
            field: number_of(path, unit) for field, (path, unit) in self._files.items()
        }
        if all(value is None for value in values.values()):
            raise SensorError("amdgpu: the card's files cannot be read")
        socket_power, throttle = self._metrics.read()
        values["power_w"] = values["power_w"] or socket_power
        return Reading(at_ns=at_ns, throttle=throttle, **values, **pci.present_link(self._port))

    def programs(self) -> list[Program]:
        """Return the ROCm programs that KFD lists. Vulkan programs show only by their memory."""
        files = f"vram_{self._node.get('gpu_id') or '*'}"
        return [
            Program(int(folder.name), sum(number_of(f, MIB) or 0 for f in folder.glob(files)))
            for folder in system_path("/sys/class/kfd/kfd/proc").glob("[0-9]*")
        ]
