"""The job that the worker is given, and the messages with which it answers."""

import json
import time
from dataclasses import dataclass
from typing import Any

# This prefix tells the worker's lines from whatever a library prints.
MARK = "benchlock: "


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
