"""What an engine's module is given, and what it gives back."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from benchlock.spec.params import Params
from benchlock.spec.samples import Evidence, Sample
from benchlock.spec.weights import Weights

# Engines read settings from many variables. Only these reach them from the user's shell.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "ROCM_PATH")
_RECORDED = (
    "HSA_OVERRIDE_GFX_VERSION",
    "ROCBLAS_USE_HIPBLASLT",
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
)


def inherited_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _RECORDED if name in os.environ}


def environment(home: Path, settings: dict[str, str]) -> dict[str, str]:
    paths = {name: os.environ[name] for name in _SEARCH_PATHS if name in os.environ}
    return paths | {"HOME": str(home), "TMPDIR": str(home), "USER": "benchlock"} | settings


@dataclass
class Task:
    """One launch. The adapter fills in `log` and `evidence` as it goes, so a failure keeps them."""

    params: Params
    launch: int
    repeats: int
    weights: Weights
    files: dict[str, Path]
    """By SHA-256."""
    programs: Path
    env: dict[str, str]
    scratch: Path
    clock: Callable[[], int]
    """Nanoseconds since the launch began."""
    avoid_mmap: bool = False
    log: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)

    def note(self, **facts: Any) -> None:
        self.evidence = self.evidence.model_copy(update=facts)

    def sample(self, index: int, **values: Any) -> Sample:
        """`index` counts the warm-ups too."""
        warmup = index < self.params.warmup
        repeat = index if warmup else index - self.params.warmup
        return Sample(launch=self.launch, repeat=repeat, warmup=warmup, **values)


class Server(Protocol):
    load_ns: int | None

    def generate(self, prompt: str, output_tokens: int) -> dict[str, Any]:
        """One request, as the fields of a sample."""
        ...

    def unload(self) -> None: ...


@dataclass(frozen=True)
class Adapter:
    refusal: Callable[[Params, int], str | None]
    """Why the engine cannot run a cell whose model has so many files."""
    benches: dict[str, Callable[[Task], list[Sample]]] = field(default_factory=dict)
    """The workloads that the engine times by itself."""
    server: Callable[[Task], AbstractContextManager[Server]] | None = None

    @property
    def workloads(self) -> list[str]:
        return [*self.benches, *(["generate"] if self.server else [])]
