"""Describing a planned, measured or imported test as a `Case`, the input of the speed model.

An imported test states only its model's name and size, so the model's shape is inferred from those.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base.files import read_toml
from benchlock.base.units import GIB, MIB
from benchlock.base.validation import Typed
from benchlock.manifest.params import BYTES_PER_VALUE, PLACEMENT_FLAGS, Params, speculates
from benchlock.recipes.catalog import catalog
from benchlock.records.result import Imported
from benchlock.records.weights import Shape
from benchlock.speed import devices
from benchlock.speed.devices import Device, NoBasisError
from benchlock.speed.model import Case, Phase

# llama-bench rounds to 0.01 billion, and fine-tunes add a few tokens to the vocabulary.
_ROUNDING_BILLIONS = 0.006
_TOLERANCE = 0.001
# llama-quantize keeps the output in Q6_K or better, and a mixture's shared weights near Q8_0.
_Q6_K_BITS = 6.5625
_Q8_0_BITS = 8.5
# An unlisted model's KV cache is a guess, which matters little up to this many tokens.
_MAX_GUESSED_CONTEXT = 4096
_DENSE = re.compile(
    r"(llama|mistral3|qwen(2|3|35|2vl|3vl)?|gemma[23]?|phi[23]|granite|olmo2?|glm4|command-r"
    r"|cohere2|exaone4?|falcon|internlm2|seed_oss|smollm3|starcoder2?|stablelm) "
)
_MIXTURE = re.compile(r"(?i)moe|\dx\d|\bA\d[\d.]*B\b|\dB\.A\d")
# Ollama runs the same kernels as llama.cpp.
ENGINES = ("llama.cpp", "ollama")
_BACKENDS = {"CUDA": "cuda", "ROCM": "hip", "HIP": "hip", "VULKAN": "vulkan", "SYCL": "sycl"}
_BACKENDS |= {"METAL": "metal", "MTL": "metal"}
_UNITS = {"GiB": GIB, "MiB": MIB, "B": 1e9, "M": 1e6}
# A build from a source archive or a shallow clone counts too few commits to be dated by them.
_LOWEST_BUILD = 1000
# For a shorter prompt, a server's time goes mostly to the request and not to the model.
_FEWEST_SERVED_TOKENS = 128
# These are llama-bench's fields for the settings that PLACEMENT_FLAGS has as arguments.
_PLACEMENT_FIELDS = (
    "tensor_buft_overrides override_tensor ot no_kv_offload nkvo fit_target fitt".split()
)
_UNSET = ("", "0", "none", "false")


class Dimensions(Typed):
    """A model's entry in shapes.toml, whose opening comment describes the fields."""

    billions: list[float]
    layers: int
    width: int
    vocabulary: int
    tied: bool = False
    lookup: float = 0
    attention: list[int]
    sliding: list[int] | None = None
    experts: list[float] | None = None
    expert_bits: float | None = None


@cache
def listed() -> dict[str, Dimensions]:
    """Return the dimensions of widely used models, by name."""
    models = read_toml(Path(__file__).with_name("shapes.toml"))["models"]
    return {name: Dimensions(**entry) for name, entry in models.items()}


def _usual_dense(billions: float) -> Dimensions:
    """Return the proportions of Llama 3, scaled to this number of parameters."""
    layers = max(12, round(16 * billions ** (1 / 3)))
    width = round(math.sqrt(billions * 1e9 / (15 * layers)))
    return Dimensions(
        billions=[billions],
        layers=layers,
        width=width,
        vocabulary=min(128_000, round(billions * 1e9 / 4 / width)),
        tied=billions < 5,
        attention=[layers, 32, 8, 128],
    )


def _dimensions(name: str, billions: float, context: int) -> Dimensions:
    is_mixture = bool(_MIXTURE.search(name))
    is_dense = bool(_DENSE.match(name)) and not is_mixture
    gaps = {
        title: min(abs(count - billions) for count in entry.billions)
        for title, entry in listed().items()
        if not (is_dense if entry.experts else is_mixture)
    }
    nearest = min(gaps, key=gaps.__getitem__)
    if gaps[nearest] <= max(_ROUNDING_BILLIONS * (billions >= 1), _TOLERANCE * billions):
        return listed()[nearest]
    if not is_dense:
        raise NoBasisError(f'the result does not say how much of "{name}" one token reads')
    if context > _MAX_GUESSED_CONTEXT:
        raise NoBasisError(f'the result does not say how large the KV cache of "{name}" is')
    return _usual_dense(billions)


@lru_cache(maxsize=1024)
def inferred(name: str, size: float, parameters: float, context: int = 0) -> Shape:
    """Return the likely shape of a model from llama-bench's name, bytes and parameters for it.

    `context` is the number of tokens that the shape's KV cache must be right for.
    """
    if not 0 < parameters / 8 < size <= parameters * 4.1:
        raise NoBasisError("the result does not state the model's size and parameters")
    model = _dimensions(name, parameters / 1e9, context)
    bits = 8 * size / parameters
    table = model.width * model.vocabulary
    unread = model.lookup * 1e9 + (0 if model.tied else table)
    count, used, expert_billions = model.experts or (0, 0, 0)
    experts = expert_billions * 1e9
    if model.expert_bits:
        expert_bytes = experts * model.expert_bits / 8
    else:
        shared_bits = max(bits, (bits + _Q8_0_BITS) / 2)
        expert_bytes = size - (parameters - experts) * shared_bits / 8 if experts else 0
    # The embedding table has the type of most other weights, and so fewer bits than the output.
    output_excess = 0 if experts else table * max(0, _Q6_K_BITS - bits) / 8
    lookup_bytes = (size - expert_bytes - output_excess) * unread / (parameters - experts)
    idle_share = 1 - used / count if count else 0
    layers, heads, kv_heads, head_size = model.attention
    sliding_layers, window, sliding_heads, sliding_size = model.sliding or (0, 0, 0, 0)
    return Shape(
        architecture=name.partition(" ")[0],
        quant=name,
        layers=model.layers,
        parameters=round(parameters),
        adds_bos=False,
        tensor_bytes=round(size),
        lookup_bytes=round(lookup_bytes),
        pass_bytes=round(size - lookup_bytes - idle_share * expert_bytes),
        pass_parameters=round(parameters - unread - idle_share * experts),
        output_parameters=table,
        kv_values=layers * kv_heads * head_size,
        window_kv_values=sliding_layers * sliding_heads * sliding_size,
        window=window or None,
        queries_per_key=heads / kv_heads,
        recurrent_layers=0 if model.sliding else model.layers - layers,
        expert_bytes=round(expert_bytes),
    )


def _layer_share(layers: int | str | None, of_layers: int) -> float:
    """Return the share of the layers that a setting names. A word, such as all, names them all."""
    return 1 if isinstance(layers, str) else min(1, (layers or 0) / max(1, of_layers))


def case_of(params: Params, phase: Phase, shape: Shape, device: Device | None) -> Case:
    """Return the case of one sequence with these settings, on the GPU's usual backend."""
    if not shape.layers or not shape.pass_bytes or shape.pass_parameters <= shape.output_parameters:
        raise NoBasisError("the model's header lists no layers")
    # llama.cpp counts the output as one more layer.
    on_gpu = _layer_share(
        "all" if params.gpu_layers is None else params.gpu_layers, shape.layers + 1
    )
    device = device if on_gpu else None
    cpu_layers = 1 - on_gpu if device else 1
    prompt = params.prompt_tokens or 0
    types = (params.cache_type_k or "f16", params.cache_type_v or "f16")
    return Case(
        phase=phase,
        tokens=(prompt if phase == "prefill" else params.output_tokens) or 1,
        shape=shape,
        device=replace(device, count=1) if device and params.split_mode == "none" else device,
        backend=device.usual_backend if device else "cpu",
        depth=(params.depth or 0) + (prompt if phase == "decode" else 0),
        ubatch=params.ubatch or 512,
        flash_attention=bool(params.flash_attention),
        kv_bytes=sum(BYTES_PER_VALUE[kind] for kind in types),
        cpu_layers=cpu_layers,
        cpu_experts=max(cpu_layers, _layer_share(params.cpu_moe_layers, shape.layers)),
    )


def _require_modelled(run_cell: RunCell, row: Mapping[str, Any]) -> None:
    params = run_cell.cell.params
    is_placed = any(str(row.get(key) or "").lower() not in _UNSET for key in _PLACEMENT_FIELDS)
    is_alone = params.workload in ("prefill", "decode", "generate") or params.batch_size == 1
    is_placed = is_placed or not PLACEMENT_FLAGS.isdisjoint(params.args)
    drafts = speculates(params) or run_cell.conditions.reported("draft_tokens")
    split_mode = params.split_mode or row.get("split_mode") or row.get("sm")
    is_split = split_mode in ("row", "tensor", "graph")
    reasons = {
        "benchlock does not know what hardware the server has": run_cell.is_elsewhere,
        "the result does not say which device it ran on": params.device == "server",
        "the speed model covers only llama.cpp and Ollama": run_cell.kind not in ENGINES,
        "the speed model covers only one request at a time": not is_alone,
        "speculation's speed depends on the text": drafts,
        "the speed model does not cover engine arguments that place tensors": is_placed,
        "the speed model covers several GPUs only if they share the model by layers": is_split,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        raise NoBasisError(reason)


def _parse_amount(text: str) -> float:
    """Return the number in a size such as "3.56 GiB" or a count such as "6.74 B", or else 0."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(GiB|MiB|B|M)", text)
    return float(match[1]) * _UNITS[match[2]] if match else 0


def _shape(run_cell: RunCell) -> Shape:
    params = run_cell.cell.params
    if imported := run_cell.cell.imported:
        look = imported.look
        context = (params.depth or 0) + (params.prompt_tokens or 0) + (params.output_tokens or 0)
        return inferred(
            look.name, _parse_amount(look.size), _parse_amount(look.parameters), context
        )
    weights = run_cell.run.models.get(params.model)
    if not weights or not weights.shape:
        raise NoBasisError("benchlock did not read the model's file, so its size is unknown")
    return weights.shape


def _backend(device: Device, run_cell: RunCell, stated: str) -> str:
    names = [name for name in re.findall(r"\w+", stated.upper()) if name not in ("BLAS", "RPC")]
    backend = next((_BACKENDS[name] for name in names if name in _BACKENDS), None)
    if names and not backend and run_cell.cell.imported:
        raise NoBasisError(f"the speed model has no figures for the backend {stated}")
    built_for = run_cell.run.environment.stack.backend
    backend = backend or (built_for if built_for != "cpu" else None) or device.usual_backend
    # Builds for ROCm used to call themselves CUDA.
    return "hip" if backend == "cuda" and device.family.kind.startswith("amd") else backend


def _build_number(run_cell: RunCell, row: Mapping[str, Any]) -> int | None:
    versions = (run_cell.build and run_cell.build.version, run_cell.conditions.reported("version"))
    for text in (f"b{row.get('build_number')}", *map(str, versions)):
        match = re.match(r"b(\d{1,6})(?![0-9a-z])", text)
        if match and int(match[1]) >= _LOWEST_BUILD:
            return int(match[1])
    return None


def _with_imported_settings(case: Case, imported: Imported) -> Case:
    """Add the settings that only an imported row has, and refuse one whose placement is unclear."""
    if (layers := str(imported.row.get("n_cpu_moe") or imported.row.get("ncmoe"))).isdecimal():
        share = _layer_share(int(layers[:6]), case.shape.layers)
        case = replace(case, cpu_experts=max(case.cpu_experts, share))
    card = case.device and catalog().cards.get(case.device.name)
    if case.device and card and card.memory_mib and not case.is_partial:
        memory = card.memory_mib * MIB * case.device.count
        if case.shape.tensor_bytes - case.shape.lookup_bytes > memory:
            raise NoBasisError(
                f"the model is larger than the {card.title}'s memory, and the result does not "
                "say where the rest of it was"
            )
    return case


def _with_served_lengths(case: Case, run_cell: RunCell) -> Case:
    """Use the lengths that a server counted, since a real prompt has no stated length."""
    params = run_cell.cell.params
    samples = [sample for sample in run_cell.cell.samples if not sample.warmup]
    prompt = round(fmean([sample.prompt_tokens or 0 for sample in samples] or [0]))
    prompt = prompt or params.prompt_tokens or 0
    if case.phase == "decode":
        return replace(case, depth=prompt)
    cached = params.shared_prefix_tokens or 0
    return replace(case, tokens=prompt - cached, depth=cached)


def measured_case(run_cell: RunCell, phase: Phase) -> Case:
    """Return the case of one phase of a result's cell, or raise NoBasisError.

    The case has the requested offload, so that layers which fell to the CPU show as a slow figure.
    """
    params = run_cell.cell.params
    imported = run_cell.cell.imported
    row = imported.row if imported else run_cell.conditions.reported("report") or {}
    _require_modelled(run_cell, row)
    hardware = run_cell.run.environment.hardware
    if imported and params.device == "cpu":
        raise NoBasisError("the speed model has no figures for other people's CPUs")
    device = devices.of_hardware(hardware) if params.device == "gpu" else None
    case = case_of(params, phase, _shape(run_cell), device)
    case = replace(case, build=_build_number(run_cell, row))
    if (used := run_cell.conditions.reported("flash_attention")) is not None:
        case = replace(case, flash_attention=used)
    if case.device:
        stated = imported.backend if imported else str(row.get("backends", ""))
        case = replace(case, backend=_backend(case.device, run_cell, stated))
    if imported:
        return _with_imported_settings(case, imported)
    if params.workload == "generate":
        case = _with_served_lengths(case, run_cell)
    is_brief = params.start == "cold" or case.tokens < _FEWEST_SERVED_TOKENS
    if params.slots and phase == "prefill" and is_brief:
        raise NoBasisError("a cold start or a very short prompt says little about prefill")
    return case
