"""What all sensors share: their interface, a GPU's programs, and the kernel's files for a GPU."""

import hashlib
import io
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from benchlock.base.units import MIB
from benchlock.records.machine import Gpu
from benchlock.records.samples import Reading

# A program that computes disturbs a run if it holds this much GPU memory. KDE's compositor holds
# 25 MiB, and a video encoder 230 MiB or more.
COMPUTING_MIB = 128
# A program that draws may hold this much. Recorded desktops hold up to 640 MiB, which leaves room
# for large screens and a browser, and a 7B model takes more.
DESKTOP_MIB = 3072
HIDDEN = "a hidden program"
# Any other program's name may be private, and is shown on the terminal only.
_PUBLIC_NAME = re.compile(
    rf"{HIDDEN}|process \d+|ollama|llama-(server|bench|cli)|koboldcpp|python[\d.]*|vllm"
    r"|ffmpeg|obs|blender|firefox|chrome|chromium|steam"
)
# This maps the gigatransfers a second of a PCIe link to its generation.
_PCIE_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
_PCI_ID_LISTS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids")


class SensorError(Exception):
    """A sensor cannot be opened, or its device has stopped answering."""


class Sensor(Protocol):
    def read(self, at_ns: int) -> Reading: ...

    def programs(self) -> "list[Program]":
        """Return the processes that use the device now, if its driver lists them."""
        return []


@dataclass(frozen=True)
class FoundGpu:
    """A GPU's facts, with the addresses of it that are never stored."""

    facts: Gpu
    address: str
    """NVIDIA's UUID of the card or MIG slice, or else the PCI address."""
    render_node: str | None = None
    runtime_index: int | None = None
    """The GPU's index in ROCm's list."""
    programs: tuple[str, ...] = ()
    """The other programs that were using the GPU when it was found."""
    parent: str | None = None
    """The UUID of a MIG slice's card."""


def gpu_id(address: str) -> str:
    return f"gpu-{hashlib.sha256(address.encode()).hexdigest()[:8]}"


def system_path(path: str) -> Path:
    """Return a path under $BENCHLOCK_SYSROOT, which names the host's root inside a container."""
    return Path(os.environ.get("BENCHLOCK_SYSROOT", "/"), path.lstrip("/"))


def text_of(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip("\0 \t\r\n") or None
    except OSError:
        return None


def number_of(path: Path, unit: float = 1) -> float | None:
    """Read a number without Python's buffers and codecs, which cost more than the read itself."""
    try:
        with io.FileIO(path) as file:
            return int(file.read(64).rstrip(b"\0")) / unit
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class Program:
    """A process that holds a GPU's memory. `draws` is true if it renders graphics."""

    pid: int
    mib: float | None
    draws: bool = False

    def __str__(self) -> str:
        name = text_of(system_path(f"/proc/{self.pid}/comm")) or f"process {self.pid}"
        return f"{name} ({self.mib:.0f} MiB)" if self.mib else name

    @property
    def competes(self) -> bool:
        """Whether the process holds enough memory to be doing work that disturbs a benchmark."""
        if self.mib is None:
            return not self.draws
        return self.mib >= (DESKTOP_MIB if self.draws else COMPUTING_MIB)


def unlisted_mib(programs: Sequence[Program], used_mib: float | None) -> float:
    """Return the memory in use that belongs to none of the listed programs."""
    return 0 if used_mib is None else used_mib - sum(program.mib or 0 for program in programs)


def competing_programs(programs: Sequence[Program], used_mib: float | None) -> list[str]:
    """Describe the programs that would disturb a benchmark, while no engine of ours runs."""
    names = [str(program) for program in programs if program.competes]
    # Containers and WSL may hide the processes, but not the memory that they hold.
    hidden = unlisted_mib(programs, used_mib)
    if not names and hidden >= DESKTOP_MIB:
        return [f"{HIDDEN} ({hidden:.0f} MiB)"]
    return names


def for_storing(description: str) -> str:
    """Return a program's description without its name, unless that is a well-known one."""
    detail = re.search(r"( \((\d+ MiB|drawing \d+ W|(video encoder )?\d+% busy)\))?$", description)
    assert detail
    is_public = _PUBLIC_NAME.fullmatch(description[: detail.start()])
    return description if is_public else f"another program{detail[0]}"


def uevent(device: Path, key: str) -> str | None:
    line = re.search(rf"^{key}=(.+)", text_of(device / "uevent") or "", re.MULTILINE)
    return line[1] if line else None


def gpu_folders(vendor: str) -> dict[str, Path]:
    """Return the sysfs folders of a vendor's GPUs, by PCI address."""
    folders = {
        uevent(device, "PCI_SLOT_NAME") or device.resolve().name: device
        for device in system_path("/sys/class/drm").glob("card*/device")
        if _hex(device / "vendor") == vendor
    }
    return dict(sorted(folders.items()))


def _hex(path: Path) -> str | None:
    return (text_of(path) or "").removeprefix("0x").lower() or None


def pci_id_of(device: Path) -> str:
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
    text = next(filter(None, (text_of(system_path(file)) for file in _PCI_ID_LISTS)), "")
    pattern = rf"^{vendor}  .*\n(?:[\t#].*\n)*?\t{device}  (?:.*\[(.+)\]|(.+))"
    entry = re.search(pattern, text, re.MULTILINE)
    return (entry[1] or entry[2]) if entry else None


def pcie_generation(speed: str | None) -> int | None:
    transfers = re.match(r"\d+(\.\d+)?", speed or "")
    return _PCIE_GENERATIONS.get(float(transfers[0])) if transfers else None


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


def link_limits(port: Path) -> dict[str, Any]:
    """Return `Gpu`'s four PCIe fields for this port, or none of them if its slot is hidden."""
    path = [port, *_bridges(port)]
    if len(path) == 1:
        return {}
    speeds = [pcie_generation(text_of(hop / "max_link_speed")) for hop in path]
    widths = [int(number_of(hop / "max_link_width") or 0) or None for hop in path]
    now = present_link(port)
    return {
        "pcie_generation": _link_limit(speeds, now["pcie_generation"]),
        "pcie_width": _link_limit(widths, now["pcie_width"]),
        "card_pcie_generation": speeds[0],
        "card_pcie_width": widths[0],
    }


def present_link(port: Path) -> dict[str, Any]:
    """Return `Reading`'s two PCIe fields for this port."""
    return {
        "pcie_generation": pcie_generation(text_of(port / "current_link_speed")),
        "pcie_width": int(number_of(port / "current_link_width") or 0) or None,
    }


def largest_bar_mib(device: Path) -> int | None:
    """Return the size of the largest of the six BARs, which is the window on the GPU's memory."""
    spans = re.findall(r"^(0x[0-9a-f]+) (0x[0-9a-f]+)", text_of(device / "resource") or "", re.M)
    sizes = ((int(end, 16) - int(start, 16) + 1) // MIB for start, end in spans[:6])
    return max(sizes, default=0) or None


def _link_limit(limits: list[int | None], now: int | None) -> int | None:
    """Return the lowest limit along the path, or the link's present value if that is higher.

    An idle link slows down, and a virtual machine's ports may claim less than the link has.
    """
    if limits[0] is None:
        return None
    return max(min(filter(None, limits)), min(now or 0, limits[0]))
