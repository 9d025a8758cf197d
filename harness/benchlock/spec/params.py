"""The parameters of one cell: their types, their defaults and the workloads that they apply to."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from benchlock.spec.models import Record

Workload = Literal["prefill", "decode", "batch", "generate", "serve", "train"]
Format = Literal["gguf", "safetensors", "apr"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"]
Count = Annotated[int, Field(ge=0, le=1 << 24)]
Positive = Annotated[int, Field(ge=1, le=1 << 24)]
Seconds = Annotated[float, Field(ge=0, le=1e6)]


class Params(Record):
    """A key that the workload does not use is absent."""

    workload: Workload
    engine: str
    """The name of one of the manifest's engines."""
    model: str
    """The name of one of the manifest's models."""
    format: Format
    device: Literal["gpu", "cpu"]

    prompt_tokens: Positive | None = None
    output_tokens: Positive | None = None
    depth: Count | None = None
    """Tokens already in the context when the timing starts."""
    batch_size: Positive | None = None
    """Sequences that are computed together."""
    sequence_length: Positive | None = None
    context: Positive | None = None
    """The context size of one sequence, in tokens."""
    concurrency: Positive | None = None
    rate: Annotated[float, Field(gt=0)] | None = None
    """Requests a second."""
    requests: Positive | None = None
    start: Literal["warm", "cold"] | None = None
    chat: bool | None = None
    prompt: str | None = None
    """The name of one of the manifest's prompts."""

    threads: Positive | None = None
    gpu_layers: Count | Literal["all"] | None = None
    flash_attention: bool | Literal["auto"] | None = None
    ubatch: Positive | None = None
    """Tokens in one forward pass of a prompt."""
    cache_type_k: CacheType | None = None
    cache_type_v: CacheType | None = None
    args: list[str] = Field(default_factory=list)
    """Further arguments for the engine."""

    launches: Annotated[int, Field(ge=1, le=1000)] = 3
    """Fresh engine processes."""
    warmup: Annotated[int, Field(ge=0, le=1000)] = 1
    """Repeats at the start of each launch that enter no metric."""
    repeats: Annotated[int, Field(ge=1, le=10_000)] = 5
    min_measured_s: Seconds = 0
    """Repeats are added until one launch measures for this long."""
    timeout_s: Annotated[float, Field(gt=0, le=1e6)] = 600
    """For one request, or for an engine's silence."""
    cooldown_s: Seconds = 0
    """A pause before each launch."""

    @model_serializer(mode="wrap")
    def _without_unused(self, handler: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in handler(self).items() if value is not None}


_IDENTITY = ("workload", "engine", "model", "format", "device", "args")
PROTOCOL = ("launches", "warmup", "repeats", "min_measured_s", "timeout_s", "cooldown_s")

# None stands for no default, or for one that depends on the machine or on other keys.
_INFERENCE: dict[str, Any] = {
    "threads": None,
    "gpu_layers": "all",
    "flash_attention": "auto",
    "ubatch": 512,
    "cache_type_k": "f16",
    "cache_type_v": "f16",
}
_REQUESTS = _INFERENCE | {
    "prompt_tokens": 512,
    "output_tokens": 128,
    "context": None,
    "start": "warm",
    "chat": False,
    "prompt": None,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "prefill": _INFERENCE | {"prompt_tokens": 512, "depth": 0},
    "decode": _INFERENCE | {"output_tokens": 128, "depth": 0},
    "batch": _INFERENCE | {"prompt_tokens": 128, "output_tokens": 128, "batch_size": 8},
    "generate": _REQUESTS,
    "serve": _REQUESTS | {"concurrency": None, "rate": None, "requests": None},
    "train": {"threads": None, "batch_size": 1, "sequence_length": 512},
}


def applies(key: str, workload: str) -> bool:
    return key in _IDENTITY or key in PROTOCOL or key in DEFAULTS.get(workload, ())


def context_tokens(params: Params) -> int:
    """The tokens that the KV cache must hold, over all sequences."""
    tokens = (params.depth or 0) + (params.prompt_tokens or 0) + (params.output_tokens or 0)
    return (params.context or tokens) * (params.batch_size or params.concurrency or 1)


def short_name(params: Params) -> str:
    """The workload and its sizes. Prefill and decode are named as llama-bench names them."""
    depth = f" @ d{params.depth}" if params.depth else ""
    sizes = f"{params.prompt or params.prompt_tokens}+{params.output_tokens}"
    return {
        "prefill": f"pp{params.prompt_tokens}{depth}",
        "decode": f"tg{params.output_tokens}{depth}",
        "batch": f"batch {params.batch_size}x {sizes}",
        "train": f"train {params.batch_size}x {params.sequence_length}",
    }.get(params.workload, f"{params.workload} {sizes}")


def describe(params: Params) -> str:
    return f"{params.engine} {params.model} {short_name(params)}"
