"""What an engine's module is given, and what it gives back."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchlock.manifest import placeholders
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import SETTINGS, Params, spelled
from benchlock.manifest.prompts.conversation import Chat
from benchlock.records.machine import Gpu
from benchlock.records.plan import EngineSite
from benchlock.records.samples import Evidence, Measurement, Sample, Score
from benchlock.records.weights import Shape, Weights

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
    """One launch. It is filled in as the work goes, so that a failure keeps what was done."""

    params: Params
    launch: int
    repeats: int
    site: EngineSite
    source: ModelSource
    weights: Weights | None
    """Null where the engine has the model already."""
    files: dict[str, Path]
    """By SHA-256."""
    env: dict[str, str]
    scratch: Path
    artifacts: Path
    clock: Callable[[], int]
    """Nanoseconds since the launch began."""
    gpus: Sequence[Gpu] = ()
    """Those that the cell is to use."""
    has_sensor: bool = False
    answered_before: bool = False
    """Its outside server did, earlier in the run."""
    log: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    samples: list[Sample] = field(default_factory=list)
    models: Mapping[str, Weights] = field(default_factory=dict)
    """All of the run's, among them the cell's draft or reference."""
    texts: Sequence[str] = ()
    """Its prompt's text, its tasks or its conversations."""
    logits: Path = Path()
    """The folder where the launches of a run share the references' logits."""

    @property
    def engine(self) -> Engine:
        return self.site.engine

    @property
    def avoid_mmap(self) -> bool:
        """ROCm crawls when it pins mapped pages, and shared memory would hold them twice."""
        return any(gpu.integrated for gpu in self.gpus)

    def note(self, **facts: Any) -> None:
        self.evidence = self.evidence.model_copy(update=facts)

    def note_command(self, words: Sequence[str]) -> None:
        plain = (word.replace(f"{self.scratch}/", "") for word in words[1:])
        self.note(command=[Path(words[0]).name, *plain])

    @property
    def settings(self) -> dict[str, Any]:
        """The cell's, in this engine's spelling."""
        return spelled(self.params, self.engine.kind)

    def set_variables(self, settings: dict[str, Any]) -> None:
        """Those of the settings that the engine takes from its environment."""
        named = ((name, value) for name, value in settings.items() if name.isupper())
        variables = {n: str(int(v) if isinstance(v, bool) else v) for n, v in named}
        self.env |= variables
        self.note(env=self.evidence.env | variables)

    def note_unset(self) -> None:
        """The settings that do not reach the engine. A running server takes only options."""

        def arrives(key: str) -> bool:
            name = SETTINGS[key].spelling(self.engine.kind)
            if not isinstance(name, str):
                return key in self.engine.placeholders
            return not self.engine.outside or SETTINGS[key].reaches_outside(self.engine.kind)

        self.note(unset=[key for key in self.params.used() if key in SETTINGS and not arrives(key)])

    def add(self, index: int, **values: Any) -> None:
        """A sample of one repeat. `index` counts the warm-ups too."""
        warmup = index < self.params.warmup
        repeat = index if warmup else index - self.params.warmup
        self.samples.append(Sample(launch=self.launch, repeat=repeat, warmup=warmup, **values))

    def program(self, name: str) -> Path:
        return (self.site.programs or Path()) / name

    def model(self) -> str:
        """The weights under a plain name, or the engine's own name for them."""
        if not self.weights:
            return self.source.names[0]
        return self.linked(self.weights, "model")

    def linked(self, weights: Weights, role: str) -> str:
        files, folder = weights.files, self.scratch / role
        # Engines tell formats by the ending, and llama-bench reads a comma in a path as a list.
        names = [f"model-{n + 1:05}-of-{len(files):05}.gguf" for n in range(len(files))]
        if weights.format == "safetensors":
            names = [file.name for file in files]
        elif len(files) == 1:
            names = [f"model.{weights.format}"]
        if not folder.exists():
            folder.mkdir()
            for name, file in zip(names, files, strict=True):
                (folder / name).symlink_to(self.files[file.sha256])
        return str(folder if weights.format == "safetensors" else folder / names[0])

    def filled(self, words: Sequence[str], **own: str) -> list[str]:
        values = placeholders.of_params(self.params) | {"artifacts": str(self.artifacts)} | own
        if "model" in placeholders.used(words):
            values["model"] = self.model()
        return [placeholders.filled(word, values) for word in words]


@dataclass(frozen=True)
class Pace:
    """When requests go out: down so many streams, or each at its offset from the start."""

    streams: int = 1
    offsets_ns: Sequence[int] | None = None
    turns: Sequence[int] | None = None
    """How many of the requests each conversation has. Those go down one stream, in order."""
    pause_ns: int = 0
    is_load: bool = False
    """There may be any number of replies, so each keeps its text only if it must be recounted."""


@dataclass
class Reply:
    measured: Measurement
    text: str = ""
    first_text: str = ""
    chunk_times: Sequence[int] = ()
    fatal: bool = False
    """After such a failure, further requests would only take as long to fail alike."""

    @property
    def error(self) -> str | None:
        return self.measured.error

    @property
    def fields(self) -> dict[str, Any]:
        return dict(self.measured)

    def set(self, **fields: Any) -> None:
        self.measured = self.measured.model_copy(update=fields)


Prompt = str | Chat
Lengths = int | Sequence[int]
"""The limit of all answers, or of each."""


def length_of(tokens: Lengths, place: int) -> int:
    return tokens if isinstance(tokens, int) else tokens[place]


class Generator(ABC):
    """An engine that takes prompts. Each method but `send` has a default for those that cannot."""

    chats = caches = takes_prompts = True

    @abstractmethod
    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        """A reply for each prompt, in their order."""

    def raise_if_died(self, errors: Sequence[str]) -> None:  # noqa: B027
        """After requests that failed so. A death fails the launch, so that it can be repeated."""

    def count(self, text: str) -> int | None:
        """The tokens of a text, by the engine's tokenizer."""
        return None

    def template_head(self) -> str | None:
        """What the chat template puts before the user's text."""
        return None

    def refusal(self, chat: Chat) -> str | None:
        """Why this history cannot be sent as it is."""
        return None

    def unload(self) -> None:  # noqa: B027
        """The next request will have to load the model."""

    def after(self, prompt: str) -> None:  # noqa: B027
        """Takes the evidence that is to be had only once the measuring is over."""


Refusal = Callable[[Params, Engine, ModelSource], str | None]


@dataclass(frozen=True)
class Adapter:
    refusal: Refusal
    """Why the engine cannot run a cell."""
    generator: Callable[[Task], AbstractContextManager[Generator]] | None
    """Null for an engine that runs all its workloads by itself."""
    benches: dict[str, Callable[[Task], None]] = field(default_factory=dict)
    """For the workloads that its kind times itself."""
    scores: Callable[[Task], list[Score]] = lambda _: []
    """The perplexities by which an A/B checks its sides against each other."""
    cannot_load: Callable[[str, Shape], str | None] = lambda *_: None
    """What is known to stop a kind's pinned build, so that it is not compiled in vain."""
