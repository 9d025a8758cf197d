"""The speed model's case for a cell, whether it is planned, measured or imported."""

import re
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base.units import GIB, MIB
from benchlock.manifest.params import BYTES_PER_VALUE, PLACEMENT_FLAGS, Params, speculates
from benchlock.recipes.catalog import catalog
from benchlock.records.result import Imported
from benchlock.records.weights import Shape
from benchlock.speed import devices, shapes
from benchlock.speed.devices import Device, NoBasisError
from benchlock.speed.model import Case, Phase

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
    *("tensor_buft_overrides", "override_tensor", "ot"),
    *("no_kv_offload", "nkvo", "fit_target", "fitt"),
)
_UNSET = ("", "0", "none", "false")


def _share(layers: int | str | None, of_layers: int) -> float:
    """Return the share of the layers that a setting names. A word, such as all, names them all."""
    return 1 if isinstance(layers, str) else min(1, (layers or 0) / max(1, of_layers))


def case_of(params: Params, phase: Phase, shape: Shape, device: Device | None) -> Case:
    """Return the case of one sequence with these settings, on the GPU's usual backend."""
    if not shape.layers or not shape.pass_bytes or shape.pass_parameters <= shape.output_parameters:
        raise NoBasisError("the model's header lists no layers")
    # llama.cpp counts the output as one more layer.
    on_gpu = _share("all" if params.gpu_layers is None else params.gpu_layers, shape.layers + 1)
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
        cpu_experts=max(cpu_layers, _share(params.cpu_moe_layers, shape.layers)),
    )


def _require_modelled(run_cell: RunCell, row: Mapping[str, Any]) -> None:
    params = run_cell.cell.params
    is_placed = any(str(row.get(key) or "").lower() not in _UNSET for key in _PLACEMENT_FIELDS)
    is_alone = params.workload in ("prefill", "decode", "generate") or params.batch_size == 1
    reasons = {
        "benchlock does not know what hardware the server has": run_cell.is_elsewhere,
        "the result does not say which device it ran on": params.device == "server",
        "the speed model covers only llama.cpp and Ollama": run_cell.kind not in ENGINES,
        "the speed model covers only one request at a time": not is_alone,
        "speculation's speed depends on the text": (
            speculates(params) or run_cell.conditions.reported("draft_tokens")
        ),
        "the engine's arguments place tensors in a way that the speed model does not cover": (
            is_placed or not PLACEMENT_FLAGS.isdisjoint(params.args)
        ),
        "the speed model covers several GPUs only if they share the model by layers": (
            (params.split_mode or row.get("split_mode") or row.get("sm"))
            in ("row", "tensor", "graph")
        ),
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        raise NoBasisError(reason)


def _amount(text: str) -> float:
    """Return the number in a size such as "3.56 GiB" or a count such as "6.74 B", or else 0."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(GiB|MiB|B|M)", text)
    return float(match[1]) * _UNITS[match[2]] if match else 0


def _shape(run_cell: RunCell) -> Shape:
    params = run_cell.cell.params
    if imported := run_cell.cell.imported:
        look = imported.look
        context = (params.depth or 0) + (params.prompt_tokens or 0) + (params.output_tokens or 0)
        return shapes.inferred(look.name, _amount(look.size), _amount(look.parameters), context)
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


def _build(run_cell: RunCell, row: Mapping[str, Any]) -> int | None:
    versions = (run_cell.build and run_cell.build.version, run_cell.conditions.reported("version"))
    for text in (f"b{row.get('build_number')}", *map(str, versions)):
        match = re.match(r"b(\d{1,6})(?![0-9a-z])", text)
        if match and int(match[1]) >= _LOWEST_BUILD:
            return int(match[1])
    return None


def _as_imported(case: Case, imported: Imported) -> Case:
    """Add the settings that only an imported row has, and refuse one whose placement is unclear."""
    if (layers := str(imported.row.get("n_cpu_moe") or imported.row.get("ncmoe"))).isdecimal():
        share = _share(int(layers[:6]), case.shape.layers)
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


def _as_served(case: Case, run_cell: RunCell) -> Case:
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

    It has the placement that was asked for, so that layers which fell to the CPU count as a fault.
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
    case = replace(case, build=_build(run_cell, row))
    if (used := run_cell.conditions.reported("flash_attention")) is not None:
        case = replace(case, flash_attention=used)
    if case.device:
        stated = imported.backend if imported else str(row.get("backends", ""))
        case = replace(case, backend=_backend(case.device, run_cell, stated))
    if imported:
        return _as_imported(case, imported)
    if params.workload == "generate":
        case = _as_served(case, run_cell)
    is_brief = params.start == "cold" or case.tokens < _FEWEST_SERVED_TOKENS
    if params.slots and phase == "prefill" and is_brief:
        raise NoBasisError("a cold start or a very short prompt says little about prefill")
    return case
