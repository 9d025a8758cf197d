"""The downloads and compiles that a run still needs, with estimates of their size and time."""

import math
from typing import Literal

from benchlock.base import system
from benchlock.base.units import size_text
from benchlock.base.validation import Record
from benchlock.recipes.build_inputs import pins

# These are rough minutes on one core of a server of 2021. CUDA ranges from 40 for Pascal to over
# 100 for Ampere. The times for the crates and for FlashAttention are guesses.
_CORE_MINUTES = {"cpu": 35, "cuda": 80, "hip": 70, "vulkan": 20, "apr": 90, "realizar": 20}
_CORE_MINUTES |= {"flash_attention_2": 180, "flash_attention_3": 180}
# A package needs room for its download, and about three times as much once unpacked.
DISK_BYTES_PER_DOWNLOADED_BYTE = 4
# This is the size of the source package. A fetch from the repository is smaller.
LLAMA_CPP_SOURCE_BYTES = 80_000_000


class Work(Record):
    """One download, pull, compile or conversion, with its size or time if that is known."""

    kind: Literal["download", "pull", "compile", "convert"]
    what: str
    bytes: int | None = None
    minutes: int | None = None
    reported_bytes: int | None = None
    """An image's size on the disk as its users report it, if its registry gave no size."""

    @property
    def disk_bytes(self) -> int:
        """The disk space that the work needs. An image counts twice, as its engine is copied."""
        return DISK_BYTES_PER_DOWNLOADED_BYTE * (self.bytes or 0) or 2 * (self.reported_bytes or 0)

    def __str__(self) -> str:
        if self.kind == "compile":
            return f"compile {self.what}: about {self.minutes} min on this machine's cores, once"
        if self.kind == "convert":
            return f"convert {self.what}"
        size = "its registry did not give its size"
        if self.bytes is not None:
            size = size_text(self.bytes)
        elif self.reported_bytes:
            size = f"about {size_text(self.reported_bytes)} on the disk, as its users report"
        return f"{self.kind} {self.what}: {size}"


def compiling(part: str) -> Work:
    """Describe the compile of a llama.cpp backend, a crate's engine or a layer of PyTorch."""
    minutes = math.ceil(_CORE_MINUTES[part] / len(system.usable_cpus()))
    what = part if part in pins().crates | pins().flash_attention else f"llama.cpp for {part}"
    return Work(kind="compile", what=what, minutes=minutes)


def downloading(what: str, size: int) -> Work:
    return Work(kind="download", what=what, bytes=size)


def source_download() -> Work:
    return downloading("llama.cpp's source", LLAMA_CPP_SOURCE_BYTES)
