"""The parameters of one cell: its work, its engine's settings, and how it is measured."""

import json
import math
from collections.abc import Container
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, model_serializer

from benchlock.base.validation import Record, Sha256
from benchlock.manifest.conversation import TURN_TOKENS
from benchlock.manifest.engine_kinds import CHOSEN_BY_ENGINE, UNSUPPORTED, Setting
from benchlock.manifest.workloads import WORKLOADS

Format = Literal["gguf", "safetensors", "apr"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Attention = Literal["auto", "eager", "sdpa", "flash_attention_2", "flash_attention_3"]
Speculation = Literal[
    "none", "ngram", "draft", "mtp", "eagle3", "dflash", "dflash2", "dspark", "lilicorr"
]
Shares = Annotated[str, Field(pattern=r"^\d{1,9}(\.\d{1,9})?(/\d{1,9}(\.\d{1,9})?){0,15}$")]
Count = Annotated[int, Field(ge=0, le=1 << 24)]
Positive = Annotated[int, Field(ge=1, le=1 << 24)]
Seconds = Annotated[float, Field(ge=0, le=1e6)]
Limit = Annotated[float, Field(gt=0, le=1e9)]

# llama.cpp and Ollama round a context up to a multiple of this.
CONTEXT_STEP = 256
# Fewer launches than this are too few to estimate the variation between launches.
FEWEST_LAUNCHES = 3
# A server decodes only after a prompt, so in `decode` it gets one of about this many tokens.
DECODE_PROMPT_TOKENS = 20
# No model has this many layers, so engines take the number to mean all of them.
ALL_LAYERS = 999
# These flags keep tensors or the KV cache in system memory, by amounts that only the engine knows.
PLACEMENT_FLAGS = set(
    """-ot --override-tensor -ncmoe --n-cpu-moe -cmoe --cpu-moe -nkvo --no-kv-offload -fitt
    --fit-target -ncffn --n-cpu-ffn""".split()
)
BYTES_PER_VALUE = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32}
BYTES_PER_VALUE |= {"q4_1": 20 / 32, "q4_0": 18 / 32, "iq4_nl": 18 / 32}
# For a setting that only ggml, llama.cpp or PyTorch has, these say what the other engines do.
_GGML_ONLY: dict[str, Any] = {
    "pytorch": UNSUPPORTED,
    "apr": CHOSEN_BY_ENGINE,
    "realizar": CHOSEN_BY_ENGINE,
}
_LLAMA_ONLY: dict[str, Any] = _GGML_ONLY | {"ollama": UNSUPPORTED}
_TORCH_ONLY: dict[str, Any] = dict.fromkeys(("llama_cpp", "ollama", "apr", "realizar"), UNSUPPORTED)


class Params(Record):
    """The parameters of one cell. A key that its workload does not use is None."""

    workload: str
    engine: str
    """The name of one of the manifest's engines."""
    model: str
    """The name of one of the manifest's models."""
    format: Format
    device: Literal["gpu", "cpu", "server"]
    """Where the model runs. `server` means whatever an external server runs on."""

    # fmt: off
    prompt_tokens: Positive | None = None
    output_tokens: Positive | None = None
    depth: Count | None = None
    """The number of tokens already in the context when the timing starts."""
    batch_size: Positive | None = None
    """The number of sequences that are computed together."""
    sequence_length: Positive | None = None
    context: Annotated[
        Positive | None,
        Setting(None, None, llama_cpp="-c --ctx-size", ollama="num_ctx", pytorch=UNSUPPORTED,
                apr="--context-length", realizar="--context-length"),
    ] = None
    """The context size of one sequence, in tokens."""
    slots: Annotated[
        Positive | None,
        Setting(None, None, llama_cpp="-np --parallel", ollama="OLLAMA_NUM_PARALLEL", **_GGML_ONLY),
    ] = None
    """The number of sequences that the server computes at once."""
    concurrency: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The number of streams, each of which sends its next request when its last one ends."""
    rate: Annotated[float, Field(ge=0.001, le=10_000)] | None = None
    """Requests a second, sent whether or not the earlier ones have ended."""
    arrival: Literal["poisson", "constant", "scattered"] | None = None
    """How requests are spaced. `scattered` is Poisson, with exactly the rate over each repeat."""
    requests: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """The number of requests in one repeat."""
    spread_percent: Annotated[int, Field(ge=0, le=95)] | None = None
    """How far the lengths of prompts and answers vary to either side of those given."""
    turns: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The number of requests in one conversation. For a dataset, it is an upper limit."""
    turn_tokens: Positive | None = None
    """The tokens that the user adds in each turn after the first."""
    pause_s: Seconds | None = None
    """The pause between an answer and the next turn."""
    prompt_cache: bool | None = None
    """If false, every turn of a conversation misses the server's cache."""
    max_ttft_ms: Limit | None = None
    max_itl_ms: Limit | None = None
    max_e2e_ms: Limit | None = None
    start: Literal["warm", "cold"] | None = None
    chat: bool | None = None
    ignore_eos: bool | None = None
    """If false, answers end by themselves, and `output_tokens` is a limit."""
    prompt: str | None = None
    """The name of one of the manifest's prompts."""
    prompt_sha256: Sha256 | None = None
    task: str | None = None
    """The kind of task, among those of the prompt's dataset."""
    reference: str | None = None
    """The model that quality is measured against."""
    chunks: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """The largest number of context-sized pieces of the text on which quality is measured."""
    shared_prefix_tokens: Count | None = None
    """The length of a prefix that all prompts of a launch share, to measure the cache."""

    threads: Annotated[
        Positive | None,
        Setting("any", None, llama_cpp="-t --threads", ollama="num_thread", pytorch="threads",
                apr="RAYON_NUM_THREADS", realizar="RAYON_NUM_THREADS"),
    ] = None
    gpu_layers: Annotated[
        Count | Literal["all", "auto"] | None,
        Setting("inference", "all", "ngl", llama_cpp="-ngl --n-gpu-layers --gpu-layers",
                ollama="num_gpu", pytorch=UNSUPPORTED, apr="--gpu-layers", realizar="--gpu"),
    ] = None
    """The layers on the GPU. With `auto`, the engine fits the model to the GPU as it sees best."""
    flash_attention: Annotated[
        bool | Literal["auto"] | None,
        Setting("inference", "auto", "fa", llama_cpp="-fa --flash-attn",
                ollama="OLLAMA_FLASH_ATTENTION", **_GGML_ONLY),
    ] = None
    ubatch: Annotated[
        Positive | None,
        Setting("inference", 512, "ub", llama_cpp="-ub --ubatch-size", ollama="num_batch",
                **_GGML_ONLY),
    ] = None
    """The number of tokens in one forward pass of a prompt."""
    cache_type_k: Annotated[
        CacheType | None,
        Setting("inference", "f16", "ctk", llama_cpp="-ctk --cache-type-k",
                ollama="OLLAMA_KV_CACHE_TYPE", **_GGML_ONLY),
    ] = None
    cache_type_v: Annotated[
        CacheType | None,
        Setting("inference", "f16", "ctv", llama_cpp="-ctv --cache-type-v",
                ollama="OLLAMA_KV_CACHE_TYPE", **_GGML_ONLY),
    ] = None
    logical_batch: Annotated[
        Positive | None, Setting("inference", None, "b", llama_cpp="-b --batch-size", **_LLAMA_ONLY)
    ] = None
    """The number of tokens that the engine gets at once, and computes in passes of `ubatch`."""
    split_mode: Annotated[
        Literal["none", "layer", "row", "tensor"] | None,
        Setting("inference", None, "sm", llama_cpp="-sm --split-mode", **_LLAMA_ONLY),
    ] = None
    tensor_split: Annotated[
        Shares | None,
        Setting("inference", None, "ts", llama_cpp="-ts --tensor-split", **_LLAMA_ONLY),
    ] = None
    """Each GPU's share of the model, such as "3/1"."""
    cpu_moe_layers: Annotated[
        Count | Literal["all"] | None,
        Setting("inference", None, "ncmoe", llama_cpp="-ncmoe --n-cpu-moe -cmoe --cpu-moe",
                **_LLAMA_ONLY),
    ] = None
    """The number of layers, from the first, whose experts stay on the CPU."""
    mmap: Annotated[
        bool | None,
        Setting("inference", None, llama_cpp="--mmap -mmp --no-mmap -lm --load-mode",
                ollama="use_mmap", **_GGML_ONLY),
    ] = None
    speculation: Annotated[
        Speculation | None,
        Setting(None, None, llama_cpp="--spec-type --spec-default -md --model-draft "
                "--spec-draft-model -hfd --hf-repo-draft --spec-draft-hf", **_LLAMA_ONLY),
    ] = None
    draft_model: str | None = None
    """The name of the draft model or draft head among the manifest's models."""
    draft_tokens: Annotated[
        Annotated[int, Field(ge=1, le=1024)] | None,
        Setting(None, None, "draft", llama_cpp="--spec-draft-n-max --draft-max --draft",
                **_LLAMA_ONLY),
    ] = None
    """The most tokens in one draft of speculative decoding."""
    dtype: Annotated[
        Dtype | None, Setting("library", "auto", pytorch="dtype", **_TORCH_ONLY)
    ] = None
    attention: Annotated[
        Attention | None, Setting("library", "auto", pytorch="attention", **_TORCH_ONLY)
    ] = None
    # fmt: on
    gradient_checkpointing: bool | None = None
    optimizer: Literal["adamw", "adafactor", "sgd"] | None = None
    args: list[str] = Field(default_factory=list)
    """Further arguments for the engine."""

    launches: Annotated[int, Field(ge=1, le=1000)] = 3
    """The number of fresh engine processes that are measured."""
    warmup: Annotated[int, Field(ge=0, le=1000)] = 1
    """The number of warm-up repeats at the start of each launch, which enter no metric."""
    repeats: Annotated[int, Field(ge=1, le=10_000)] = 5
    min_measured_s: Seconds = 0
    """Repeats are added until one launch measures for this long."""
    timeout_s: Annotated[float, Field(gt=0, le=1e6)] = 600
    """The time limit for one request, and for an engine that prints nothing."""
    cooldown_s: Seconds = 0
    """The pause before each launch, in seconds."""
    cooldown_c: Annotated[float, Field(ge=0, le=120)] | None = None
    """The GPU temperature that each launch waits for, for at most `timeout_s`."""
    target_ci_percent: Annotated[float, Field(gt=0, le=100)] | None = None
    """Launches are added until the 95% interval is within this percentage of the mean."""
    max_launches: Annotated[int, Field(ge=3, le=1000)] | None = None
    """The most launches that `target_ci_percent` may lead to."""
    probe: bool = True
    """Whether a short greedy text is made and checked against what any real model writes."""

    @model_serializer
    def used(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


_IDENTITY = ("workload", "engine", "model", "format", "device", "args")
PROTOCOL = tuple(
    """launches warmup repeats min_measured_s timeout_s probe cooldown_s cooldown_c
    target_ci_percent max_launches""".split()
)
DERIVED = ("format", "prompt_sha256")
# The settings are what an engine is told, apart from the work itself.
SETTINGS = {
    key: row
    for key, field in Params.model_fields.items()
    for row in field.metadata
    if isinstance(row, Setting)
}
# The engine chooses these where they are not set, so `args` may set them instead.
OPTIONAL = SETTINGS.keys() - {"context", "slots", "threads"}
OPTIONAL -= {key for key, row in SETTINGS.items() if row.default is not None}
SPECULATION = ("speculation", "draft_model", "draft_tokens")
# These settings may be left to the library, which then reports what it chose.
TORCH_SETTINGS = tuple(key for key, row in SETTINGS.items() if row.group == "library")
DEFAULTS = {
    name: {key: row.default for key, row in SETTINGS.items() if row.group in workload.settings}
    | workload.keys
    for name, workload in WORKLOADS.items()
}


def applies(key: str, workload: str) -> bool:
    """Return whether a key has any effect on a workload."""
    return key in _IDENTITY or key in PROTOCOL or key in DEFAULTS.get(workload, ())


@cache
def lacked_by(kind: str) -> list[str]:
    """Return the settings that a kind of engine does not have."""
    return [key for key, row in SETTINGS.items() if row.spelling(kind) is UNSUPPORTED]


def spelled(params: Params, kind: str) -> dict[str, Any]:
    """Return the cell's settings, under this kind of engine's first name for each."""
    values = params.used() | {"gpu_layers": layer_count(params)}
    if params.cpu_moe_layers == "all":
        values["cpu_moe_layers"] = ALL_LAYERS
    return {
        name.split()[0]: values[key]
        for key, row in SETTINGS.items()
        if isinstance(name := row.spelling(kind), str) and values.get(key) is not None
    }


def work_of(params: Params, ignored: Container[str]) -> str:
    """Return a text that is equal for cells which differ only in the ignored keys."""
    work = {key: value for key, value in params.used().items() if key not in ignored}
    if params.workload == "generate" and params.batch_size == 1:
        del work["batch_size"]  # Only PyTorch has a batch size in this workload.
    return json.dumps(work, sort_keys=True)


def context_tokens(params: Params) -> int:
    """Return the number of tokens that the KV cache must hold, over all sequences."""
    tokens = (params.depth or 0) + (params.prompt_tokens or 0) + (params.output_tokens or 0)
    return (params.context or tokens) * (params.slots or params.batch_size or 1)


def context_for(prompt_tokens: int, output_tokens: int) -> int:
    """Return a context size for a request, with room for a chat template and a longer prompt."""
    return math.ceil((1.1 * prompt_tokens + output_tokens + 64) / CONTEXT_STEP) * CONTEXT_STEP


def longest_request(params: Params) -> tuple[int, int]:
    """Return the most tokens in one request's generated prompt with its depth, and its answer."""
    return longest_of(vars(params))


def longest_of(values: dict[str, Any]) -> tuple[int, int]:
    prompt = values.get("prompt_tokens") or 0
    output = values.get("output_tokens") or 0
    if turn := values.get("turn_tokens"):
        prompt += (values["turns"] - 1) * (output + turn + TURN_TOKENS)
    most = 1 + (values.get("spread_percent") or 0) / 100
    return (values.get("depth") or 0) + math.ceil(prompt * most), math.ceil(output * most)


def is_streamed_batch(params: Params) -> bool:
    return params.workload == "batch" and params.slots is not None


def speculates(params: Params) -> bool:
    return params.speculation not in (None, "none")


def sends_tasks(params: Params) -> bool:
    """Return whether a repeat is one pass over real prompts, which are sent as they are."""
    return params.workload == "generate" and bool(
        params.task or (params.prompt and params.speculation)
    )


def models_of(params: Params) -> list[str]:
    """Return the names of all the models whose weights the cell needs."""
    return list(filter(None, (params.model, params.draft_model, params.reference)))


def streams_of(params: Params) -> int:
    """Return how many requests are under way at once, or 1 if they are sent at a rate."""
    return (params.batch_size if is_streamed_batch(params) else params.concurrency) or 1


def layer_count(params: Params) -> int | None:
    """Return the number of layers for the GPU, or None if the engine is to choose."""
    if params.gpu_layers == "auto":
        return None
    return ALL_LAYERS if params.gpu_layers == "all" else params.gpu_layers


def short_name(params: Params) -> str:
    return WORKLOADS[params.workload].name(vars(params))


def describe(params: Params) -> str:
    return " ".join([params.engine, params.model, short_name(params), *manner(params)])


def manner(params: Params) -> list[str]:
    """Return the words that tell this test from another one of the same sizes."""
    words = {
        "chat": params.chat and not params.task and params.workload != "conversation",
        "raw": params.task and not params.chat,
        "to-eos": params.ignore_eos is False and not params.task,
        "past-eos": params.task and params.ignore_eos is not False,
        f"±{params.spread_percent}%": params.spread_percent,
        f"pause={params.pause_s or 0:g}s": params.pause_s,
        "uncached": params.prompt_cache is False,
        "cold": params.start == "cold",
        f"shared={params.shared_prefix_tokens}": params.shared_prefix_tokens,
        "checkpointed": params.gradient_checkpointing,
        str(params.optimizer): params.optimizer not in (None, "adamw"),
    }
    return [word for word, holds in words.items() if holds]
