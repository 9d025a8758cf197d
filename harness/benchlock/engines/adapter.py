"""The interface between the harness and the module of each kind of engine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.manifest import placeholders
from benchlock.manifest.conversation import Chat
from benchlock.manifest.engine import Engine
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import SETTINGS, Params, spelled
from benchlock.records.machine import Gpu
from benchlock.records.plan import EngineSite
from benchlock.records.reasons import Code, CodedError
from benchlock.records.samples import Evidence, Measurement, Sample, Score
from benchlock.records.weights import Shape, Weights

# Engines read settings from many variables. Only these reach them from the user's shell.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "ROCM_PATH")
_INHERITED_SETTINGS = (
    "HSA_OVERRIDE_GFX_VERSION",
    "ROCBLAS_USE_HIPBLASLT",
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
)


def inherited_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED_SETTINGS if name in os.environ}


def environment(home: Path, settings: dict[str, str]) -> dict[str, str]:
    """Return the variables of an engine's process, which inherits only the search paths."""
    paths = {name: os.environ[name] for name in _SEARCH_PATHS if name in os.environ}
    return paths | {"HOME": str(home), "TMPDIR": str(home), "USER": "benchlock"} | settings


@dataclass
class Task:
    """The inputs and outputs of one launch.

    It is filled in as the work goes on, so that a failed launch keeps what was done.
    """

    params: Params
    launch: int
    repeats: int
    site: EngineSite
    source: ModelSource
    weights: Weights | None
    """The model's weights, or None if the engine has the model already."""
    files: dict[str, Path]
    """The path of each file of weights, by its SHA-256."""
    env: dict[str, str]
    scratch: Path
    artifacts: Path
    clock: Callable[[], int]
    """A function that returns the nanoseconds since the launch began."""
    gpus: Sequence[Gpu] = ()
    """The GPUs that the cell is to use."""
    has_sensor: bool = False
    answered_before: bool = False
    """Whether the external server has already responded in this run."""
    prompt_words: int | None = None
    """The length in words that an earlier pass against the same server fitted the prompt to."""
    warn: Callable[[str], None] = lambda _: None
    """A function that shows the user an error at once, while the launch goes on."""
    say: Callable[[str], None] = lambda _: None
    """A function that tells the user once what the launch is waiting for."""
    written_answers: bool = False
    """Whether conversations use their scripted answers, because the run being reproduced did."""
    log: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    samples: list[Sample] = field(default_factory=list)
    models: Mapping[str, Weights] = field(default_factory=dict)
    """All of the run's models, among them the cell's draft model or reference."""
    texts: Sequence[str] = ()
    """The text of the cell's prompt, or its tasks, or its conversations."""
    logits: Path = Path()
    """The folder where the launches of a run share the references' logits."""

    @property
    def engine(self) -> Engine:
        return self.site.engine

    def note(self, **facts: Any) -> None:
        """Add facts to the launch's evidence."""
        self.evidence = self.evidence.model_copy(update=facts)

    def skip(self, reason: str) -> LaunchError:
        """Record what the engine lacks, so that the cell is skipped, and return the error."""
        self.note(lacks=reason)
        return LaunchError(reason)

    def note_command(self, words: Sequence[str]) -> None:
        self.note(command=[Path(words[0]).name, *self.without_scratch(words[1:])])

    def without_scratch(self, words: Sequence[str]) -> list[str]:
        """Make the paths in a command relative to the launch's temporary folder."""
        return [word.replace(f"{self.scratch}/", "") for word in words]

    @property
    def settings(self) -> dict[str, Any]:
        """The cell's settings, in this engine's spelling."""
        return spelled(self.params, self.engine.kind)

    def set_variables(self, settings: dict[str, Any]) -> None:
        """Apply and record the settings that the engine takes from environment variables."""
        variables = {
            name: str(int(value) if isinstance(value, bool) else value)
            for name, value in settings.items()
            if name.isupper()
        }
        self.env |= variables
        self.note(env=self.evidence.env | variables)

    def note_unset(self) -> None:
        """Record the settings that benchlock cannot pass to this engine."""

        def arrives(key: str) -> bool:
            name = SETTINGS[key].spelling(self.engine.kind)
            if not isinstance(name, str):
                return key in self.engine.placeholders
            return not self.engine.external or SETTINGS[key].reaches_external(self.engine.kind)

        self.note(unset=[key for key in self.params.used() if key in SETTINGS and not arrives(key)])

    def add(self, index: int, **values: Any) -> None:
        """Add a sample to a repeat. The index counts from the first warm-up."""
        warmup = index < self.params.warmup
        repeat = index if warmup else index - self.params.warmup
        self.samples.append(Sample(launch=self.launch, repeat=repeat, warmup=warmup, **values))

    def program(self, name: str) -> Path:
        return (self.site.programs or Path()) / name

    def model(self) -> str:
        """Return a path to the weights, or the engine's own name for a model that it has."""
        if not self.weights:
            return self.source.names[0]
        return self.link_weights(self.weights, "model")

    def link_weights(self, weights: Weights, role: str) -> str:
        """Link the weights into the launch's folder under plain names, and return the path."""
        files = weights.files
        folder = self.scratch / role
        # Engines tell formats by the suffix, and llama-bench reads a comma in a path as a list.
        names = [f"model-{n + 1:05}-of-{len(files):05}.gguf" for n in range(len(files))]
        if weights.format == "safetensors":
            files = [*files, *weights.companions]
            names = [file.name for file in files]
        elif len(files) == 1:
            names = [f"model.{weights.format}"]
        if not folder.exists():
            folder.mkdir()
            for name, file in zip(names, files, strict=True):
                (folder / name).symlink_to(self.files[file.sha256])
        return str(folder if weights.format == "safetensors" else folder / names[0])

    def filled(self, words: Sequence[str], **extra: str) -> list[str]:
        """Return the words with their placeholders replaced."""
        values = placeholders.of_params(self.params) | {"artifacts": str(self.artifacts)} | extra
        if "model" in placeholders.used(words):
            values["model"] = self.model()
        return [placeholders.filled(word, values) for word in words]


@dataclass(frozen=True)
class Pace:
    """The schedule of a repeat's requests: a number of streams, or an offset for each request."""

    streams: int = 1
    offsets_ns: Sequence[int] | None = None
    turns: Sequence[int] | None = None
    """The number of requests in each conversation. One stream sends them in order."""
    pause_ns: int = 0
    is_load: bool = False
    """Whether this is a load test, whose replies drop their text unless it must be recounted."""
    on_answer: Callable[[int, str], None] | None = None
    """A function that gets a turn's index and its answer before the next turn is made."""


@dataclass
class Reply:
    """The outcome of one request: its measurement, and the text that is not stored."""

    measured: Measurement
    text: str = ""
    first_text: str = ""
    chunk_times: Sequence[int] = ()
    has_reasoning: bool = False
    fatal: bool = False
    """Whether the request failed in a way that would fail further requests too."""

    @property
    def error(self) -> str | None:
        return self.measured.error

    @property
    def fields(self) -> dict[str, Any]:
        return dict(self.measured)

    def failure(self) -> CodedError:
        """Return this request's error as the error of its launch."""
        measured = self.measured
        return CodedError(str(self.error), measured.error_code or Code.OTHER, measured.http_status)

    def set(self, **fields: Any) -> None:
        self.measured = self.measured.model_copy(update=fields)


Prompt = str | Chat
Lengths = int | Sequence[int]
"""One token limit for all answers, or one for each."""


def length_of(tokens: Lengths, index: int) -> int:
    return tokens if isinstance(tokens, int) else tokens[index]


class Generator(ABC):
    """An engine that takes prompts. Only `send` is required; the other methods have defaults."""

    chats = caches = takes_prompts = True

    @abstractmethod
    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        """Return a reply for each prompt, in the prompts' order."""

    def raise_if_died(self, failed: Sequence[Reply]) -> None:  # noqa: B027
        """Fail the launch, so that it can be repeated, if the engine died in these requests."""

    def raise_if_hung(self, earlier: CodedError) -> None:  # noqa: B027
        """Fail the launch if the engine cannot generate one token after the `earlier` error."""

    def count(self, text: str) -> int | None:
        """Return the number of tokens in a text, if the engine offers its tokenizer."""
        return None

    def template_head(self) -> str | None:
        """Return what the chat template puts before the user's text, if that is known."""
        return None

    def refusal(self, chat: Chat) -> str | None:
        """Return why the engine cannot take this chat history, or None if it can."""
        return None

    def unload(self) -> None:  # noqa: B027
        """Unload the model, so that the next request has to load it."""

    def after(self, prompt: str) -> None:  # noqa: B027
        """Collect the evidence that is available only once the measuring is over."""


@dataclass(frozen=True)
class Adapter:
    """The functions by which the harness runs one kind of engine."""

    refusal: Callable[[Params, Engine, ModelSource], str | None]
    """A function that returns the reason why the engine cannot run a cell, if there is one."""
    generator: Callable[[Task], AbstractContextManager[Generator]] | None
    """A function that starts the engine for prompts, or None if it runs all workloads itself."""
    benches: dict[str, Callable[[Task], None]] = field(default_factory=dict)
    """The function for each workload that this kind of engine times itself."""
    scores: Callable[[Task], list[Score]] = lambda _: []
    """A function that returns the perplexities by which an A/B compares its sides' output."""
    cannot_load: Callable[[str, Shape], str | None] = lambda *_: None
    """A function that says why the pinned build cannot load a model, before it is compiled."""


def adapter_of(kind: str) -> Adapter:
    """Return a kind of engine's adapter, from the module that its row in `KINDS` names."""
    adapter: Adapter = import_module(f"benchlock.engines.{KINDS[kind].module}").ADAPTER
    return adapter
