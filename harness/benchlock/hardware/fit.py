"""Estimate a lower bound on a model's GPU memory, so that only a hopeless cell is skipped."""

from benchlock.base.units import MIB, size_text
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import (
    BYTES_PER_VALUE,
    PLACEMENT_FLAGS,
    Params,
    context_tokens,
    layer_count,
)
from benchlock.records.machine import Gpu, Hardware
from benchlock.records.reasons import LARGER_THAN_THE_GPU
from benchlock.records.weights import Shape

FEWEST_BYTES_PER_VALUE = min(BYTES_PER_VALUE.values())
# Before its header can be read, this much of a file is taken for tables that stay off the card.
LOOKUP_ALLOWANCE = 0.25


def _cards_in_use(params: Params, hardware: Hardware) -> list[Gpu]:
    if params.split_mode == "none":
        # It is not known which GPU the engine will take, so assume the largest.
        return sorted(hardware.gpus, key=lambda gpu: gpu.usable_mib or 0)[-1:]
    if not params.tensor_split:
        return hardware.gpus
    shares = map(float, params.tensor_split.split("/"))
    return [gpu for gpu, share in zip(hardware.gpus, shares, strict=False) if share]


def too_large(params: Params, engine: Engine, hardware: Hardware, model: Shape | int) -> str | None:
    """Return why the model cannot fit. `model` is its shape, or its size before the download."""
    memories = [gpu.usable_mib for gpu in _cards_in_use(params, hardware)]
    is_known = memories and None not in memories and PLACEMENT_FLAGS.isdisjoint(params.args)
    is_library = engine.can.interface == "library"
    # Without `gpu_layers`, an engine offloads only as many layers as fit.
    if params.device != "gpu" or not is_known or (layer_count(params) is None and not is_library):
        return None
    if isinstance(model, int):
        if params.gpu_layers not in ("all", None) or params.cpu_moe_layers:
            return None
        # PyTorch may load float32 weights in half their size.
        kept = 0.5 if is_library else 1 - LOOKUP_ALLOWANCE
        needed = model * kept
        parts = f"the weights are {size_text(model)}"
    else:
        # llama.cpp counts the output as one more layer.
        layers = params.gpu_layers if isinstance(params.gpu_layers, int) else model.layers + 1
        share = min(1, layers / (model.layers + 1))
        types = (params.cache_type_k, params.cache_type_v)
        value_bytes = sum(BYTES_PER_VALUE.get(str(kind), FEWEST_BYTES_PER_VALUE) for kind in types)
        weights = share * (model.tensor_bytes - model.lookup_bytes)
        kept_off = model.layers if params.cpu_moe_layers == "all" else params.cpu_moe_layers or 0
        # Experts leave from the first layer on, and the card gets the last layers.
        both = max(0, min(kept_off, model.layers) - max(0, model.layers + 1 - layers))
        weights = max(0, weights - (model.expert_bytes or 0) * both / (model.layers or 1))
        cache = share * model.cached_values(context_tokens(params)) * value_bytes
        needed = weights + cache
        parts = f"it needs {size_text(weights)} for weights and {size_text(cache)} for the KV cache"
    available = sum(filter(None, memories)) * MIB
    if needed <= available:
        return None
    pools = " (VRAM and GTT)" if any(gpu.integrated for gpu in hardware.gpus) else ""
    advice = "" if is_library else "; lower gpu_layers or the context"
    if isinstance(model, Shape) and model.expert_bytes and params.cpu_moe_layers != "all":
        advice += ", or raise cpu_moe_layers"
    return f"{parts}, {LARGER_THAN_THE_GPU} {size_text(available)}{pools}{advice}"
