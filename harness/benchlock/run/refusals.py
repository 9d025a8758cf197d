"""The one place that says why a cell cannot run.

Each public function skips the cells that one more piece of knowledge rules out: the manifest and
the machine, then the runtime, then the models' metadata, and last the weights themselves.
"""

from collections.abc import Iterator, Mapping
from functools import cache, partial

from benchlock.base.units import MIB, size_text
from benchlock.engines.adapter import adapter_of
from benchlock.engines.torch_worker import job
from benchlock.hardware.target import Target
from benchlock.manifest import placeholders
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params, longest_request, models_of, sends_tasks, speculates
from benchlock.manifest.workloads import WORKLOADS
from benchlock.models import chat_template
from benchlock.models.model import Fetched, Model
from benchlock.recipes.build_inputs import pins
from benchlock.recipes.catalog import catalog
from benchlock.records.reasons import Code
from benchlock.records.weights import Shape
from benchlock.run.experiment import Experiment
from benchlock.runtimes.runtime import CellNeeds, Runtime
from benchlock.sources.source import Source
from benchlock.speed import estimates


def on_this_machine(experiment: Experiment) -> Experiment:
    """Skip the cells that the manifest, an engine's source or the hardware rules out."""
    return experiment.skipping(partial(reason_on_machine, experiment))


def in_runtime(experiment: Experiment, runtime: Runtime) -> Experiment:
    """Skip the cells that this runtime cannot run, though another could."""

    def reason(params: Params) -> str | None:
        engine, source = experiment.programs[params.engine]
        is_of_stack = engine.kind in source.stack_engines(engine, [params])
        converts = params.model in experiment.apr_conversions
        return runtime.refusal(CellNeeds(engine, is_of_stack and params.device == "gpu", converts))

    return experiment.skipping(reason)


def with_files(
    experiment: Experiment, models: Mapping[str, Model], missing: Mapping[str, str]
) -> Experiment:
    """Skip the cells that a model's listing or header rules out, before it is downloaded."""
    # An Ollama tag brings a chat template of its own.
    flaws = {
        name: chat_template.flaw(model.origin)
        for name, model in models.items()
        if model.needs_chat_format and not model.origin.companions
    }

    def reason(params: Params) -> str | None:
        engine = experiment.manifest.engines[params.engine]
        if needs_chat_format(experiment, params) and (flaw := flaws.get(params.model)):
            return (
                f"the model's chat template makes no prompt for {engine.kind} ({flaw}); "
                "use an Ollama tag, or chat = false"
            )
        if lack := next(filter(None, map(missing.get, models_of(params))), None):
            return lack
        model = models.get(params.model)
        if not model or engine.external or not model.needs_no_conversion:
            return None
        reads_parts = engine.capabilities.reads_split_files and params.format != "apr"
        if len(model.origin.pieces) > 1 and not reads_parts and params.format != "safetensors":
            return f"{engine.kind} cannot load a split GGUF; merge it with llama-gguf-split"
        return None

    experiment = by_engines(experiment.skipping(reason), models)
    ready = (name for name in experiment.needed_models if models[name].needs_no_conversion)
    sizes = {name: models[name].shape() or models[name].origin.size for name in ready}
    return _with_shapes(experiment, sizes)


def by_engines(experiment: Experiment, models: Mapping[str, Model]) -> Experiment:
    """Skip the cells whose engine cannot load their model, as far as its source knows by now."""

    @cache
    def reason_for(engine_name: str, model_name: str) -> str | None:
        engine, source = experiment.programs[engine_name]
        reason = cannot_load(source, engine, models[model_name])
        return reason and f"{reason}; try --engine {engine.kind}@latest, or another build"

    def reason(params: Params) -> str | None:
        engine, source = experiment.programs[params.engine]
        if lack := source.cannot_run(engine, params):
            return lack
        names = (name for name in models_of(params) if name in models)
        return next(filter(None, (reason_for(params.engine, name) for name in names)), None)

    return experiment.skipping(reason)


def cannot_load(source: Source, engine: Engine, model: Model) -> str | None:
    """Return why a source's engine is certain to reject a model, going by the model's header."""
    if engine.external or not engine.capabilities.uses_ggml:
        return None
    if engine.kind == "ollama" and (reason := model.needs_newer_ollama(source.version("ollama"))):
        return reason.partition(";")[0]
    # Ollama's own tags name architectures that only its Go code knows, and say what they need.
    shape = None if engine.kind == "ollama" and model.source.ollama else model.shape()
    return source.cannot_load(engine, shape) if shape else None


def with_weights(experiment: Experiment, fetched: Mapping[str, Fetched]) -> Experiment:
    """Skip the cells that only the weights rule out, such as those of a converted model."""
    sizes = {name: weights.shape or weights.size for name, (weights, _) in fetched.items()}
    return _with_shapes(experiment, sizes)


def needs_chat_format(experiment: Experiment, params: Params) -> bool:
    """Return whether benchlock has to render the model's chat template for this cell's engine."""
    engine = experiment.manifest.engines[params.engine]
    return (
        bool(params.chat) and not engine.external and not engine.capabilities.reads_chat_templates
    )


def _with_shapes(experiment: Experiment, shapes: Mapping[str, Shape | int]) -> Experiment:
    """Skip by each model's shape, or by its size in bytes where the shape is not known."""
    engines = experiment.manifest.engines

    def unsuitable(params: Params) -> str | None:
        engine = engines[params.engine]
        shape = shapes.get(params.model)
        if not isinstance(shape, Shape) or engine.external:
            return None
        reason = adapter_of(engine.kind).cannot_load(engine.kind, shape)
        if reason and engine.is_supplied:
            return reason
        if engine.kind == "llama.cpp" and shape.in_ollama_format:
            return (
                "llama.cpp cannot load a GGUF in Ollama's own layout; use one from Hugging Face, "
                "or --engine ollama"
            )
        if params.speculation == "mtp" and not (params.draft_model or shape.mtp_layers):
            return 'this file has no MTP head; name the file of one in "draft_model"'
        if params.cpu_moe_layers and shape.expert_bytes == 0:
            return "this model has no experts for cpu_moe_layers to keep on the CPU"
        reference = shapes.get(params.reference or "")
        if isinstance(reference, Shape) and not shape.is_like(reference):
            return f'"{params.reference}" is another model; name a file of this one in "reference"'
        return None

    def too_large(params: Params) -> str | None:
        engine = engines[params.engine]
        if params.model not in shapes or engine.external:
            return None
        return estimates.too_large(params, engine, experiment.target.hardware, shapes[params.model])

    return experiment.skipping(unsuitable).skipping(too_large, Code.TOO_LARGE)


def reason_on_machine(experiment: Experiment, params: Params) -> str | None:
    """Return why the manifest, the engine's source or the hardware rules out this cell."""
    manifest = experiment.manifest
    target = experiment.target
    engine = manifest.engines[params.engine]
    model = manifest.models[params.model]
    source = experiment.sources[params.engine]
    if params.workload not in engine.capabilities.workloads:
        return f"{engine.kind} does not run {params.workload}"
    if experiment.partners and not WORKLOADS[params.workload].is_timed:
        return "an A/B compares speeds; for quality, use `benchlock run`"
    if not source.adapt(engine):
        return f"{source.describe()} is no build of this {engine.kind}"
    reasons = (
        *_model_reasons(params, engine, model),
        *_device_reasons(params, engine, target),
        *_pytorch_reasons(params, engine, target),
        *_size_reasons(params, engine),
        *_prompt_reasons(params, manifest),
        *_companion_reasons(params, manifest),
        *([] if engine.external else _memory_reasons(params, model, target)),
    )
    return next(iter(reasons), None) or adapter_of(engine.kind).refusal(params, engine, model)


def _model_reasons(params: Params, engine: Engine, source: ModelSource) -> Iterator[str]:
    if engine.external:
        if not (source.served_as or (source.ollama and engine.capabilities.manages_models)):
            yield 'an external server has its own weights; name them with --model or "served_as"'
    elif source.served_as:
        if not engine.command:
            yield f"{engine.kind} needs weights, and this model is only served"
    elif engine.command and "model" not in engine.placeholders:
        yield 'the command takes no {model}; name the one that it loads with "served_as"'
    elif source.config_only and engine.capabilities.interface != "library":
        yield f"{engine.kind} needs weights, and this model is only a config"
    elif params.format not in (formats := engine.capabilities.formats):
        advice = f'; give it a model with format = "{formats[0]}"' if "gguf" not in formats else ""
        yield f"{engine.kind} does not read {params.format}{advice}"
    for name in sorted(engine.placeholders.intersection(placeholders.OF_PARAMS)):
        if name != "output_tokens" and getattr(params, name) is None:
            yield f"the command takes {{{name}}}, which this {params.workload} test does not have"


def _prompt_reasons(params: Params, manifest: Manifest) -> Iterator[str]:
    engine = manifest.engines[params.engine]
    can_speculate = engine.kind == "llama.cpp" or "speculation" in engine.placeholders
    if speculates(params) and (engine.external or not can_speculate):
        yield "benchlock can set speculation only on a llama-server that it starts"
    if speculates(params) and not params.prompt:
        yield "speculation must be measured on real tasks, not generated text; remove prompt_tokens"
    prompt = manifest.prompts.get(params.prompt or "")
    if prompt and bool(prompt.conversations) != (params.workload == "conversation"):
        yield 'conversations come from a "dataset" of their own, which no other workload takes'
    if params.workload == "conversation" and not params.chat:
        yield "a conversation is always a chat; remove chat = false"
    if prompt and prompt.tasks and params.workload == "serve" and params.shared_prefix_tokens:
        yield "a set of prompts has no shared prefix; remove shared_prefix_tokens"
    if sends_tasks(params) and engine.capabilities.interface != "server":
        yield "a set of tasks needs a server"
    if sends_tasks(params) and (params.start == "cold" or params.shared_prefix_tokens):
        yield "a set of tasks needs a warm start and no shared_prefix_tokens"


def _companion_reasons(params: Params, manifest: Manifest) -> Iterator[str]:
    for name in models_of(params)[1:]:
        source = manifest.models[name]
        if source.served_as or source.config_only or source.given_as != "gguf":
            yield f'"{name}" has no GGUF weights, which a draft or a reference needs'


def _device_reasons(params: Params, engine: Engine, target: Target) -> Iterator[str]:
    if params.device == "server" and not engine.external:
        yield 'device = "server" is for an external server'
    # A server that says where its weights are needs no card of this machine to check that.
    if params.device != "gpu" or (engine.external and engine.capabilities.manages_models):
        return
    if engine.external == "remote":
        yield 'benchlock cannot see which device a remote server uses; remove "device"'
    if target.device == "cpu":
        yield "this run has no GPU"
    shares = (params.tensor_split or "1").split("/")
    cards = len(target.hardware.gpus)
    if len(shares) > cards > 0:
        yield f"tensor_split has {len(shares)} shares, for the run's {cards} cards; see --gpu"
    if engine.is_supplied and target.backend not in ("cpu", *engine.capabilities.gpus):
        yield f"the pinned {engine.kind} has no kernels for {target.backend}"


def _pytorch_reasons(params: Params, engine: Engine, target: Target) -> Iterator[str]:
    """Yield what rules out a PyTorch cell. The user's own PyTorch is checked when it starts."""
    if engine.capabilities.interface != "library":
        return
    if engine.is_supplied and not catalog().images[target.image].pytorch:
        yield f"the {target.image_name} image has no PyTorch"
    if params.device == "gpu" and len(target.hardware.gpus) > 1:
        yield "PyTorch is measured on one card; choose it with --gpu"
    architecture = (target.architecture or "unknown") if params.device == "gpu" else None
    if reason := job.card_lacks(str(params.dtype), str(params.attention), architecture):
        yield reason
    uses_pinned_flash = engine.is_supplied and params.attention in pins().flash_attention
    if uses_pinned_flash and target.backend != "cuda":
        yield "the pinned FlashAttention is for NVIDIA's cards; name your own PyTorch in path"


def _size_reasons(params: Params, engine: Engine) -> Iterator[str]:
    is_library = engine.capabilities.interface == "library"
    if params.workload == "generate" and params.batch_size and not is_library:
        yield 'this engine takes one request at a time; use the workload "batch"'
    if params.context and sum(longest_request(params)) > params.context:
        yield f"prompt and output do not fit a context of {params.context}"
    shortest = (params.prompt_tokens or 0) * (1 - (params.spread_percent or 0) / 100)
    if shortest and (params.shared_prefix_tokens or 0) >= shortest:
        yield "shared_prefix_tokens must be less than the shortest prompt"
    if params.start == "cold" and (params.rate or params.shared_prefix_tokens):
        yield "a cold start cannot be combined with rate or shared_prefix_tokens"
    if params.ignore_eos is False and engine.capabilities.interface != "server":
        yield "ignore_eos = false works only with a server"
    if params.depth and is_library:
        yield f"{engine.kind} is not measured at a depth; add the tokens to prompt_tokens"
    for key in ("prompt", "rate", "spread_percent", "shared_prefix_tokens") if params.depth else ():
        if getattr(params, key):
            yield f'a test at a depth takes no "{key}"; remove one of the two'
    if params.depth and params.start == "cold":
        yield "a cold start has no cache to hold a depth"
    if (params.requests or 0) < (params.concurrency or 0):
        yield f"{params.requests} requests cannot fill {params.concurrency} streams"


def _memory_reasons(params: Params, source: ModelSource, target: Target) -> Iterator[str]:
    memory_mib = target.machine.host.memory_mib or 0
    if params.device == "gpu":
        memory_mib = sum(gpu.usable_mib or 0 for gpu in target.hardware.gpus)
    if source.min_memory_gb and 0 < memory_mib * MIB < source.min_memory_gb * 1e9:
        has = size_text(memory_mib * MIB)
        yield f"the model is for {source.min_memory_gb:g} GB and up, and this device has {has}"
