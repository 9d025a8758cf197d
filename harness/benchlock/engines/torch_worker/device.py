"""Open the CPU or GPU, check it with a real kernel, and read the clock in step with it."""

import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .job import Job, LacksError, covers, tell


@dataclass(frozen=True)
class Device:
    job: Job
    architecture: str | None

    @property
    def name(self) -> str:
        return "cuda" if self.job.on_gpu else "cpu"

    def now(self) -> int:
        """Read the clock once the GPU, which works asynchronously, has finished its queue."""
        if self.job.on_gpu:
            torch.cuda.synchronize()
        return self.job.now()

    def peak_bytes(self) -> int:
        if self.job.on_gpu:
            return int(torch.cuda.max_memory_allocated())
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def hold(self, phase: Callable[[], object]) -> tuple[int, int]:
        """Repeat a phase for the power sensor, and return the interval after the sensor's lag."""
        start = self.now() + 10**9
        while (now := self.now()) < start + self.job.hold_s * 1e9:
            phase()
        return start, now

    def random_tokens(self, model: Any, job: Job, seed: int) -> torch.Tensor:
        vocabulary = model.config.get_text_config().vocab_size
        draws = torch.Generator().manual_seed(seed)
        tokens = torch.randint(vocabulary, (job.batch_size, job.length), generator=draws)
        return tokens.to(self.name)


def _gpu_architecture() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} finds no GPU")
    card = torch.cuda.get_device_properties(0)
    built_for = torch.cuda.get_arch_list()
    name = card.gcnArchName.partition(":")[0] if torch.version.hip else f"{card.major}{card.minor}"
    tell(devices=[card.name])
    if built_for and not covers(built_for, name):
        raise LacksError(f"this PyTorch has kernels for {' '.join(built_for)}, not for {card.name}")
    return str(name)


def open_device(job: Job) -> Device:
    torch.set_num_threads(job.threads)
    device = Device(job, _gpu_architecture() if job.on_gpu else None)
    # A build without kernels for a card still says that the card is available.
    ones = torch.ones(64, 64, device=device.name)
    if (total := (ones @ ones).sum().item()) != 64**3:
        raise RuntimeError(f"a test matrix product summed to {total} instead of {64**3}")
    return device


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)
