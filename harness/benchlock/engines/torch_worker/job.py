"""The worker's job, its default dtype and attention, and the messages with which it answers."""

import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# This prefix tells the worker's lines from whatever a library prints.
MARK = "benchlock: "
# Each of these attention implementations needs a package, which is listed with its module.
PACKAGES = {
    "flash_attention_2": ("flash-attn", "flash_attn"),
    "flash_attention_3": ("flash-attn-3", "flash_attn_interface"),
}
# These are NVIDIA's compute capabilities.
VOLTA = 70
AMPERE = 80
HOPPER = 90


@dataclass(frozen=True)
class Job:
    """The settings of one launch, which benchlock passes to the worker as JSON."""

    workload: str
    model: str
    config_only: bool
    on_gpu: bool
    memory_bytes: int
    """The size of the device's memory, or 0 if it is unknown."""
    threads: int
    dtype: str
    attention: str
    batch_size: int
    length: int
    """The number of tokens in a training sequence or in a prompt."""
    output_tokens: int
    checkpointing: bool
    optimizer: str
    warmup: int
    repeats: int
    origin_ns: int
    """The start of the launch, on the monotonic clock that all processes share."""
    hold_s: float
    """The time that a sensor needs to measure power, or 0 if there is no sensor."""
    probe: tuple[str, int] | None
    """The prompt that checks the model's output, and the number of tokens to generate."""

    @property
    def trains(self) -> bool:
        return self.workload == "train"

    def now(self) -> int:
        return time.monotonic_ns() - self.origin_ns


class LacksError(Exception):
    """The device or the build cannot do what the cell asks."""


def tell(**message: Any) -> None:
    """Send benchlock a sample, or fields of the launch's evidence."""
    print(f"\n{MARK}{json.dumps(message, allow_nan=False)}", flush=True)


def _capability(architecture: str | None) -> int | None:
    return int(architecture) if architecture and architecture.isdecimal() else None


def dtype_for(requested: str, attention: str, architecture: str | None) -> str:
    """Choose the dtype. Pascal runs float16 at 1/64 speed, and bfloat16 needs Ampere or later."""
    if requested != "auto":
        return requested
    capability = _capability(architecture) or AMPERE
    if attention not in PACKAGES and (not architecture or capability < VOLTA):
        return "float32"
    return "float16" if capability < AMPERE else "bfloat16"


def card_lacks(dtype: str, attention: str, architecture: str | None) -> str | None:
    capability = _capability(architecture)
    device = f"sm_{capability}" if capability else architecture or "a CPU"
    if dtype == "bfloat16" and capability and capability < AMPERE:
        return f"bfloat16 needs Ampere or later, and {device} would only emulate it"
    if attention == "flash_attention_2" and (not architecture or (capability or AMPERE) < AMPERE):
        return f"FlashAttention-2 needs Ampere or later, not {device}"
    if attention == "flash_attention_3" and capability != HOPPER:
        return f"FlashAttention-3 needs Hopper, not {device}"
    if attention in PACKAGES and dtype == "float32":
        return "FlashAttention has no float32"
    return None


def attention_for(requested: str, dtype: str, architecture: str | None, modules: set[str]) -> str:
    """Choose the fastest attention that the card and the installed `modules` allow."""
    if requested != "auto":
        return requested
    usable = (
        name
        for name, (_, module) in reversed(PACKAGES.items())
        if module in modules and not card_lacks(dtype, name, architecture)
    )
    return next(usable, "sdpa")


def covers(built_for: Iterable[str], architecture: str) -> bool:
    """Return whether a build has kernels for the architecture."""
    if not (card := _capability(architecture)):
        return any(name == architecture or "generic" in name for name in built_for)
    # NVIDIA's machine code runs on later GPUs of its generation, and PTX on all later ones.
    targets = re.findall(r"\b(sm|compute)_(\d+)[a-z]?\b", " ".join(built_for))
    return any(
        int(number) <= card and (kind == "compute" or int(number) // 10 == card // 10)
        for kind, number in targets
    )
