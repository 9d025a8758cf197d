"""Read GPUs from the kernel's PCI bus. They are named by address, since card numbers change."""

import itertools
import re
from pathlib import Path
from typing import Any

from benchlock.base.units import MIB
from benchlock.telemetry.sensor import number_of, system_path, text_of

GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
ID_LISTS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids")


def uevent(device: Path, key: str) -> str | None:
    line = re.search(rf"^{key}=(.+)", text_of(device / "uevent") or "", re.MULTILINE)
    return line[1] if line else None


def gpus(vendor: str) -> dict[str, Path]:
    """Return the sysfs folders of a vendor's GPUs, by PCI address."""
    folders = {
        uevent(device, "PCI_SLOT_NAME") or device.resolve().name: device
        for device in system_path("/sys/class/drm").glob("card*/device")
        if _hex(device / "vendor") == vendor
    }
    return dict(sorted(folders.items()))


def _hex(path: Path) -> str | None:
    return (text_of(path) or "").removeprefix("0x").lower() or None


def id_of(device: Path) -> str:
    listed = uevent(device, "PCI_ID")
    return listed.lower() if listed else f"{_hex(device / 'vendor')}:{_hex(device / 'device')}"


def revision(device: Path) -> str | None:
    return _hex(device / "revision")


def render_node(device: Path) -> str | None:
    return next((path.name for path in device.glob("drm/renderD*")), None)


def hwmon(device: Path) -> Path:
    return next(device.glob("hwmon/hwmon*"), device / "hwmon")


def listed_name(pci_id: str) -> str | None:
    """Return the name in this machine's pci.ids: "Arc B580" for "Battlemage G21 [Arc B580]"."""
    vendor, _, device = pci_id.partition(":")
    text = next(filter(None, (text_of(system_path(file)) for file in ID_LISTS)), "")
    pattern = rf"^{vendor}  .*\n(?:[\t#].*\n)*?\t{device}  (?:.*\[(.+)\]|(.+))"
    entry = re.search(pattern, text, re.MULTILINE)
    return (entry[1] or entry[2]) if entry else None


def generation(speed: str | None) -> int | None:
    transfers = re.match(r"\d+(\.\d+)?", speed or "")
    return GENERATIONS.get(float(transfers[0])) if transfers else None


def _bridges(device: Path) -> list[Path]:
    """Return the bridges between the device and the processor, the nearest first."""
    return list(itertools.takewhile(lambda at: (at / "vendor").exists(), device.resolve().parents))


def own_bridge(device: Path) -> Path | None:
    """Return the bridge on the board that links to the slot, if there is one.

    Arc GPUs, and Radeons from Vega on, sit behind two bridges on the board itself.
    """
    bridges = _bridges(device)
    vendor = _hex(device / "vendor")
    on_card = len(bridges) > 2 and all(_hex(at / "vendor") == vendor for at in bridges[:2])
    return bridges[1] if on_card else None


def link(port: Path) -> dict[str, Any]:
    """Return `Gpu`'s four PCIe fields for this port, or none of them if its slot is hidden."""
    path = [port, *_bridges(port)]
    if len(path) == 1:
        return {}
    speeds = [generation(text_of(hop / "max_link_speed")) for hop in path]
    widths = [int(number_of(hop / "max_link_width") or 0) or None for hop in path]
    return {
        "pcie_generation": _best(speeds, generation(text_of(port / "current_link_speed"))),
        "pcie_width": _best(widths, number_of(port / "current_link_width")),
        "card_pcie_generation": speeds[0],
        "card_pcie_width": widths[0],
    }


def present_link(port: Path) -> dict[str, Any]:
    """Return `Reading`'s two PCIe fields for this port."""
    return {
        "pcie_generation": generation(text_of(port / "current_link_speed")),
        "pcie_width": int(number_of(port / "current_link_width") or 0) or None,
    }


def largest_bar_mib(device: Path) -> int | None:
    """Return the size of the largest of the six BARs, which is the window on the GPU's memory."""
    spans = re.findall(r"^(0x[0-9a-f]+) (0x[0-9a-f]+)", text_of(device / "resource") or "", re.M)
    sizes = ((int(end, 16) - int(start, 16) + 1) // MIB for start, end in spans[:6])
    return max(sizes, default=0) or None


def _best(limits: list[int | None], now: float | None) -> int | None:
    """Return the lowest limit along the path, or the link's present value if that is higher.

    An idle link slows down, and a virtual machine's ports may claim less than the link has.
    """
    if limits[0] is None:
        return None
    return max(min(filter(None, limits)), min(int(now or 0), limits[0]))
