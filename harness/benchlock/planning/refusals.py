"""Why a cell cannot run, as far as the manifest and the machine tell."""

from collections.abc import Iterator

from benchlock.base.units import MIB, size_text
from benchlock.engines.pytorch.torch_worker import choices
from benchlock.engines.registry import ADAPTERS
from benchlock.hardware.target import Target
from benchlock.manifest import placeholders
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params, longest_request, models_of, sends_tasks, speculates
from benchlock.recipes.catalog import catalog
from benchlock.recipes.pins import pins


def is_given_weights(engine: Engine, source: ModelSource) -> bool:
    return not engine.outside and not source.served_as


def refusal(params: Params, manifest: Manifest, target: Target, memory_mib: int) -> str | None:
    engine, source = manifest.engines[params.engine], manifest.models[params.model]
    if params.workload not in engine.can.workloads:
        return f"{engine.kind} does not run {params.workload}"
    reasons = (
        *_of_model(params, engine, source),
        *_of_device(params, engine, target),
        *(_of_pytorch(params, engine, target) if engine.can.interface == "library" else ()),
        *_of_sizes(params, engine),
        *_of_prompt(params, manifest),
        *_of_other_models(params, manifest),
        *([] if engine.outside else _of_memory(params, source, target, memory_mib)),
    )
    return next(iter(reasons), None) or ADAPTERS[engine.kind].refusal(params, engine, source)


def _of_model(params: Params, engine: Engine, source: ModelSource) -> Iterator[str]:
    if engine.outside:
        if not (source.served_as or (source.ollama and engine.can.manages_models)):
            yield 'a running server has its own weights; name them in a model with "served_as"'
    elif source.served_as:
        if not engine.command:
            yield f"{engine.kind} needs weights, and this model is only served"
    elif engine.command and "model" not in engine.placeholders:
        yield 'the command takes no {model}; name the one that it loads with "served_as"'
    elif source.config_only and engine.can.interface != "library":
        yield f"{engine.kind} needs weights, and this model is only a config"
    elif params.format not in (formats := engine.can.formats):
        advice = f'; give it a model with format = "{formats[0]}"' if "gguf" not in formats else ""
        yield f"{engine.kind} does not read {params.format}{advice}"
    for name in sorted(engine.placeholders.intersection(placeholders.OF_PARAMS)):
        if name != "output_tokens" and getattr(params, name) is None:
            yield f"the command takes {{{name}}}, which this {params.workload} cell does not have"


def _of_prompt(params: Params, manifest: Manifest) -> Iterator[str]:
    engine = manifest.engines[params.engine]
    is_told = engine.kind == "llama.cpp" or "speculation" in engine.placeholders
    if speculates(params) and (engine.outside or not is_told):
        yield "benchlock can set speculation only on a llama-server that it starts"
    if speculates(params) and not params.prompt:
        yield "generated filler says nothing of speculation; remove prompt_tokens, for real tasks"
    prompt = manifest.prompts.get(params.prompt or "")
    if prompt and bool(prompt.conversations) != (params.workload == "conversation"):
        yield 'conversations come from a "dataset" of their own, which no other workload takes'
    if params.workload == "conversation" and not params.chat:
        yield "a conversation is always a chat"
    if prompt and prompt.tasks and params.workload == "serve" and params.shared_prefix_tokens:
        yield "a set of prompts shares no prefix"
    if sends_tasks(params) and engine.can.interface != "server":
        yield "a set of tasks needs a server"
    if sends_tasks(params) and (params.start == "cold" or params.shared_prefix_tokens):
        yield "tasks are asked of a warm server, and share no prefix"


def _of_other_models(params: Params, manifest: Manifest) -> Iterator[str]:
    for name in models_of(params)[1:]:
        source = manifest.models[name]
        if source.served_as or source.config_only or source.given_as != "gguf":
            yield f'"{name}" has no GGUF weights, which a draft or a reference needs'


def _of_device(params: Params, engine: Engine, target: Target) -> Iterator[str]:
    if params.device == "server" and not engine.outside:
        yield 'device = "server" is for a server that already runs'
    # A server that says where its weights are needs no card of this machine to check that.
    if params.device != "gpu" or (engine.outside and engine.can.manages_models):
        return
    if engine.outside == "remote":
        yield 'nothing shows what another machine computes on; leave "device" out'
    if target.device == "cpu":
        yield "this run has no GPU"
    shares, cards = (params.tensor_split or "1").split("/"), len(target.hardware.gpus)
    if len(shares) > cards > 0:
        yield f"tensor_split has {len(shares)} shares, for the run's {cards} cards; see --gpu"
    if engine.is_pinned and target.backend not in ("cpu", *engine.can.gpus):
        yield f"the pinned {engine.kind} has no kernels for {target.backend}"


def _of_pytorch(params: Params, engine: Engine, target: Target) -> Iterator[str]:
    """Of the user's own PyTorch, only its process can tell what it has."""
    lock, gpus = catalog().images[target.image].pytorch, target.hardware.gpus
    if engine.is_pinned and not lock:
        yield f"the {target.image_name} image has no PyTorch"
    if params.device == "gpu" and len(gpus) > 1:
        yield "PyTorch is measured on one card; choose it with --gpu"
    architecture = (target.architecture or "unknown") if params.device == "gpu" else None
    if reason := choices.card_lacks(str(params.dtype), str(params.attention), architecture):
        yield reason
    if params.attention in pins().flash_attention and engine.is_pinned and target.backend != "cuda":
        yield "the pinned FlashAttention is for NVIDIA's cards; name your own PyTorch in path"


def _of_sizes(params: Params, engine: Engine) -> Iterator[str]:
    if params.workload == "generate" and params.batch_size and engine.can.interface != "library":
        yield 'this engine takes one request at a time; use the workload "batch"'
    if params.context and sum(longest_request(params)) > params.context:
        yield f"prompt and output do not fit a context of {params.context}"
    shortest = (params.prompt_tokens or 0) * (1 - (params.spread_percent or 0) / 100)
    if shortest and (params.shared_prefix_tokens or 0) >= shortest:
        yield "the shared prefix leaves nothing of the prompt"
    if params.start == "cold" and (params.rate or params.shared_prefix_tokens):
        yield "a cold start has no arrival rate and no cache to share"
    if params.ignore_eos is False and engine.can.interface != "server":
        yield "only a server can be told to end its answers by itself"
    if (params.requests or 0) < (params.concurrency or 0):
        yield f"{params.requests} requests cannot fill {params.concurrency} streams"


def _of_memory(
    params: Params, source: ModelSource, target: Target, memory_mib: int
) -> Iterator[str]:
    if params.device == "gpu":
        memory_mib = sum(gpu.usable_mib or 0 for gpu in target.hardware.gpus)
    if source.min_memory_gb and 0 < memory_mib * MIB < source.min_memory_gb * 1e9:
        has = size_text(memory_mib * MIB)
        yield f"the model is for {source.min_memory_gb:g} GB and up, and this device has {has}"
