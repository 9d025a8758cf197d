"""What each kind of engine can do. All other code asks this table."""

from dataclasses import dataclass
from typing import Literal

_SERVED = ("generate", "serve", "batch", "conversation")
_ANY_FORMAT = ("gguf", "safetensors", "apr")
_AT_URL = ("url", "api_key_env", "headers", "extra_body")
_EVERY_GPU = ("cuda", "hip", "vulkan")


@dataclass(frozen=True)
class EngineKind:
    module: str
    """Under engines/. Its `ADAPTER` starts the engine and talks to it."""
    interface: Literal["server", "command", "library"] = "server"
    workloads: tuple[str, ...] = _SERVED
    times_itself: tuple[str, ...] = ()
    """The workloads that it runs and times by itself, when benchlock starts it."""
    formats: tuple[str, ...] = ("gguf",)
    keys: tuple[str, ...] = _AT_URL
    """Those of a manifest's engine table that not every kind has."""
    programs: tuple[str, ...] = ()
    """A folder with a build of it holds one of these."""
    binaries: tuple[str, ...] = ()
    """Patterns of the files that identify a build."""
    stage: str | None = None
    """Its stage in the Dockerfiles. A crate in pins.toml needs none."""
    lock: str | None = None
    """The conda lock that installs it natively."""
    gpus: tuple[str, ...] = _EVERY_GPU
    """The backends that its pinned build has kernels for."""
    native_gpus: tuple[str, ...] = _EVERY_GPU
    reads_split_files: bool = True
    reads_chat_templates: bool = True
    """Those of a GGUF. If not, the host renders the template for it."""
    manages_models: bool = False
    """Even at a URL it loads models by tag, and says which device has them."""
    uses_ggml: bool = False

    @property
    def takes_placeholders(self) -> bool:
        """Its settings reach it only as {name} in the user's command."""
        return "command" in self.keys


def _of_paiml(program: str) -> EngineKind:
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
        workloads=("prefill", "decode", "quality", *_SERVED),
        times_itself=("prefill", "decode", "batch", "quality"),
        programs=("llama-bench", "llama-server", "llama-batched-bench"),
        binaries=("llama-*", "libllama*.so*", "libggml*.so*", "libmtmd.so*"),
        stage="llama-cpp",
        uses_ggml=True,
    ),
    "ollama": EngineKind(
        "ollama.ollama",
        programs=("ollama",),
        binaries=("ollama", "ollama/**/libggml*.so*"),
        stage="ollama",
        lock="ollama",
        native_gpus=(),
        reads_split_files=False,
        reads_chat_templates=False,
        manages_models=True,
        uses_ggml=True,
    ),
    "pytorch": EngineKind(
        "pytorch.pytorch",
        interface="library",
        workloads=("train", "generate"),
        times_itself=("train", "generate"),
        formats=("safetensors",),
        keys=(),
        programs=("python",),
        binaries=("flash_attn_2_cuda.*.so", "flash_attn_3/_C.*.so"),
        native_gpus=("cuda",),
    ),
    "openai": EngineKind("openai", formats=_ANY_FORMAT, keys=(*_AT_URL, "command", "health")),
    "command": EngineKind(
        "command.command",
        interface="command",
        workloads=("generate", "prefill", "decode", "batch"),
        formats=_ANY_FORMAT,
        keys=("command", "patterns", "json", "streams"),
    ),
    "apr": _of_paiml("apr"),
    "realizar": _of_paiml("realizar"),
}
