"""The interface of a sensor, helpers that read kernel files, and the programs on a GPU."""

import hashlib
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from benchlock.records.machine import Gpu
from benchlock.records.samples import Reading

# KDE's compositor computes with 25 MiB, and a video encoder with 230 MiB or more.
COMPUTING_MIB = 128
# Recorded desktops hold up to 640 MiB. This leaves room for large screens and a browser, and is
# less than a 7B model takes.
DESKTOP_MIB = 3072
HIDDEN = "a hidden program"
# Any other program's name may be private, and is shown on the terminal only.
_PUBLIC_NAME = re.compile(
    rf"{HIDDEN}|process \d+|ollama|llama-(server|bench|cli)|koboldcpp|python[\d.]*|vllm"
    r"|ffmpeg|obs|blender|firefox|chrome|chromium|steam"
)


class SensorError(Exception):
    """A sensor cannot be opened, or its device has stopped answering."""


class Sensor(Protocol):
    def read(self, at_ns: int) -> Reading: ...

    def programs(self) -> "list[Program]":
        """Return the processes that the driver lists as using the device now."""


@dataclass(frozen=True)
class FoundGpu:
    """A GPU, with the names for it that stay on this machine."""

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


def competing(programs: Sequence[Program], used_mib: float | None) -> list[str]:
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
