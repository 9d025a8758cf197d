"""What each kind of engine can do, and how a setting is spelled for it."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

Group = Literal["any", "inference", "library"]
_SERVER_WORKLOADS = ("prefill", "decode", "generate", "serve", "batch", "conversation")
_ANY_FORMAT = ("gguf", "safetensors", "apr")
_URL_KEYS = ("url", "api_key_env", "headers", "extra_body")
_EVERY_GPU = ("cuda", "hip", "vulkan")


@dataclass(frozen=True)
class EngineKind:
    """The capabilities and files of one value of `kind` in a manifest's engine table."""

    module: str
    """The module under engines/ whose `ADAPTER` starts the engine and talks to it."""
    interface: Literal["server", "command", "library"] = "server"
    workloads: tuple[str, ...] = _SERVER_WORKLOADS
    times_itself: tuple[str, ...] = ()
    """The workloads that the engine runs and times by itself when benchlock starts it."""
    formats: tuple[str, ...] = ("gguf",)
    keys: tuple[str, ...] = _URL_KEYS
    """The keys of an engine table that this kind accepts, beyond those that every kind does."""
    programs: tuple[str, ...] = ()
    """The programs by which a folder is recognized as a build of this engine."""
    binaries: tuple[str, ...] = ()
    """Patterns of the files that identify a build."""
    stage: str | None = None
    """The engine's stage in the Dockerfiles. A crate in pins.toml needs none."""
    lock: str | None = None
    """The conda lock from which the native runtime installs the engine."""
    gpus: tuple[str, ...] = _EVERY_GPU
    """The GPU backends that the engine's pinned build has kernels for."""
    native_gpus: tuple[str, ...] = _EVERY_GPU
    reads_split_files: bool = True
    reads_chat_templates: bool = True
    """Whether the engine reads a GGUF's chat template. If not, the host renders it."""
    manages_models: bool = False
    """Whether even an external server loads models by tag, and says which device has them."""
    uses_ggml: bool = False

    @property
    def takes_placeholders(self) -> bool:
        """Whether settings reach the engine only as {name} in the user's command."""
        return "command" in self.keys


def _paiml_kind(program: str) -> EngineKind:
    return EngineKind(
        "paiml",
        formats=("gguf", "apr"),
        programs=(program,),
        binaries=(program,),
        gpus=("cuda",),
        reads_split_files=False,
    )


KINDS = {
    "llama.cpp": EngineKind(
        "llama_cpp.llama_bench",
        workloads=("quality", *_SERVER_WORKLOADS),
        times_itself=("prefill", "decode", "batch", "quality"),
        programs=("llama-bench", "llama-server", "llama-batched-bench"),
        binaries=("llama", "llama-*", "libllama*.so*", "libggml*.so*", "libmtmd.so*"),
        stage="llama-cpp",
        uses_ggml=True,
    ),
    "ollama": EngineKind(
        "ollama",
        programs=("ollama",),
        binaries=(
            "ollama",
            "ollama/**/libggml*.so*",
            "ollama/**/llama-server",
            "ollama/**/libllama*.so*",
        ),
        stage="ollama",
        lock="ollama",
        native_gpus=(),
        reads_split_files=False,
        reads_chat_templates=False,
        manages_models=True,
        uses_ggml=True,
    ),
    "pytorch": EngineKind(
        "pytorch",
        interface="library",
        workloads=("train", "generate"),
        times_itself=("train", "generate"),
        formats=("safetensors",),
        keys=(),
        programs=("python",),
        binaries=("flash_attn_2_cuda.*.so", "flash_attn_3/_C.*.so"),
        native_gpus=("cuda",),
    ),
    "openai": EngineKind("openai", formats=_ANY_FORMAT, keys=(*_URL_KEYS, "command", "health")),
    "command": EngineKind(
        "command",
        interface="command",
        workloads=("generate", "prefill", "decode", "batch"),
        formats=_ANY_FORMAT,
        keys=("command", "patterns", "json", "streams"),
    ),
    "apr": _paiml_kind("apr"),
    "realizar": _paiml_kind("realizar"),
}


class Lacking(Enum):
    """The reasons why an engine has no spelling for a setting."""

    UNSUPPORTED = "The engine has no such setting, so its cells leave the key out."
    CHOSEN_BY_ENGINE = "The engine chooses the value by itself, and the result says so."


UNSUPPORTED = Lacking.UNSUPPORTED
CHOSEN_BY_ENGINE = Lacking.CHOSEN_BY_ENGINE


class Setting:
    """An engine setting's default and its spellings, as an annotation on a field of `Params`.

    A spelling is a flag with its aliases, a VARIABLE, or a request's option, by engine kind.
    Workloads take settings by `group`; a setting without one is among a workload's own keys.
    """

    def __init__(
        self, group: Group | None, default: object, label: str = "", **spellings: str | Lacking
    ) -> None:
        self.group = group
        self.default = default
        self.label = label
        self.spellings = {kind.replace("_", "."): name for kind, name in spellings.items()}

    def reaches_external(self, kind: str) -> bool:
        """Return whether the setting is a request's option, which an external server can take."""
        name = self.spelling(kind)
        return isinstance(name, str) and name.islower() and not name.startswith("-")

    def spelling(self, kind: str) -> str | Lacking:
        if kind in self.spellings or not KINDS[kind].takes_placeholders:
            return self.spellings.get(kind, UNSUPPORTED)
        return UNSUPPORTED if self.group == "library" else CHOSEN_BY_ENGINE
