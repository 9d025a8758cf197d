"""Load the model exactly as the job asks or not at all, and work out its shape and memory."""

import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from .device import Device
from .job import PACKAGES, Job, LacksError, attention_for, card_lacks, dtype_for, tell

_NOT_READ_WHOLE = re.compile(r"embed|\.wte\.|\.wpe\.|vision|visual|audio")
# An optimizer keeps this many values for each weight. Adafactor keeps next to nothing.
_OPTIMIZER_STATES = {"adamw": 2, "adafactor": 0, "sgd": 0}
# A layer keeps about 17 activations per token and hidden unit. This is a safe lower bound.
_FEWEST_ACTIVATIONS = 8


def choose_kernels(job: Job, architecture: str | None) -> Job:
    """Return the job with `auto` replaced by a dtype and an attention implementation."""
    dtype = dtype_for(job.dtype, job.attention, architecture)
    modules = {module for _, module in PACKAGES.values() if find_spec(module)}
    if reason := card_lacks(dtype, job.attention, architecture):
        raise LacksError(reason)
    # Without the package, transformers would download a third party's kernel instead.
    if (package := PACKAGES.get(job.attention)) and package[1] not in modules:
        raise LacksError(f"this PyTorch has no {package[0]}")
    attention = attention_for(job.attention, dtype, architecture, modules)
    return replace(job, dtype=dtype, attention=attention)


def _options(job: Job) -> dict[str, Any]:
    # Small updates would vanish in float16 weights, so training uses float16 only in the passes.
    dtype = "float32" if job.trains and job.dtype == "float16" else job.dtype
    return {
        "dtype": getattr(torch, dtype),
        "attn_implementation": job.attention,
        "trust_remote_code": False,
    }


def _from_config(job: Job, device: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(job.model, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise LacksError("these weights are quantized; name the model's unquantized ones")
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, **_options(job))


def check_on_meta_device(job: Job, is_auto: bool) -> Job:
    """Check the job on a model without weights. Only `auto` may fall back to another attention."""
    try:
        meta_model = _from_config(job, "meta")
    except ValueError as error:
        if job.attention == "eager" or "does not support" not in str(error):
            raise
        if not is_auto:
            raise LacksError(f"transformers has no {job.attention} for this model") from error
        fallback = "eager" if job.attention == "sdpa" else "sdpa"
        return check_on_meta_device(replace(job, attention=fallback), is_auto)
    config = meta_model.config.get_text_config()
    # Rotary position embeddings work past this limit, but a learned table of positions does not.
    limit = getattr(config, "max_position_embeddings", None)
    if limit and not hasattr(config, "rope_parameters") and job.length + job.output_tokens > limit:
        raise LacksError(f"the model takes at most {limit} tokens; shorten the sequence")
    _require_memory(job, meta_model)
    return job


def load_model(job: Job, device: Device) -> Any:
    torch.manual_seed(0)
    start = device.now()
    if job.config_only:
        model = _from_config(job, device.name)
    else:
        model, outcome = transformers.AutoModelForCausalLM.from_pretrained(
            job.model, use_safetensors=True, output_loading_info=True, **_options(job)
        )
        if missing := outcome["missing_keys"]:
            raise RuntimeError(f"the weights lack {min(missing)}, so they are not this config's")
        model.to(device.name)
    load_ns = device.now() - start
    shape = _shape_of(model)
    on_gpu = sum(tensor.nbytes for tensor in model.parameters() if tensor.is_cuda)
    tell(
        load_ns=load_ns,
        load_clock="engine",
        dtype=job.dtype if job.trains and job.dtype == "float16" else shape["quant"],
        attention=model.config._attn_implementation,  # noqa: SLF001
        shape=shape,
        parameters=shape["parameters"],
        gpu_weight_bytes=on_gpu,
        layers=shape["layers"],
        gpu_layers=shape["layers"] if on_gpu == shape["tensor_bytes"] else 0,
    )
    return model


def _shape_of(model: Any) -> dict[str, Any]:
    """Return the model's shape, with the fields that benchlock reads from a GGUF file."""
    config = model.config.get_text_config()
    output = model.get_output_embeddings().weight
    tensors = dict(model.named_parameters())
    read = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor is output or not _NOT_READ_WHOLE.search(name)
    }
    experts = (getattr(config, f"{n}_experts", 0) for n in ("num", "num_local", "n_routed"))
    active = (getattr(config, "num_experts_per_tok", 0) or 1) / (next(filter(None, experts), 1))
    shares = {name: active if ".experts." in name else 1 for name in read}
    size = sum(tensor.nbytes for tensor in tensors.values())
    return {
        "architecture": config.model_type,
        "quant": str(output.dtype).removeprefix("torch."),
        "layers": config.num_hidden_layers,
        "parameters": sum(tensor.numel() for tensor in tensors.values()),
        "adds_bos": False,
        "tensor_bytes": size,
        "lookup_bytes": size - sum(tensor.nbytes for tensor in read.values()),
        "pass_bytes": int(sum(tensor.nbytes * shares[name] for name, tensor in read.items())),
        "pass_parameters": int(sum(tensor.numel() * shares[name] for name, tensor in read.items())),
        "output_parameters": output.numel(),
        "kv_values": 0,
    }


def _require_memory(job: Job, model: Any) -> None:
    """Refuse a job if even a lower bound on its memory is more than the device has."""
    config = model.config.get_text_config()
    weights = sum(tensor.nbytes for tensor in model.parameters())
    parts = {"weights": weights}
    if job.trains:
        kept = config.num_hidden_layers * config.hidden_size
        kept *= (1 if job.checkpointing else _FEWEST_ACTIVATIONS) * (
            4 if job.dtype == "float32" else 2
        )
        # The loss takes the logits and their softmax in float32.
        activations = job.batch_size * job.length * (kept + 2 * 4 * config.vocab_size)
        parts["the optimizer"] = _OPTIMIZER_STATES[job.optimizer] * weights
        # Activations are freed as gradients are made, so only the larger of the two counts.
        parts["activations" if activations > weights else "gradients"] = max(activations, weights)
    if not job.memory_bytes or sum(parts.values()) <= job.memory_bytes:
        return
    needs = ", ".join(f"{size / 2**30:.1f} GiB for {what}" for what, size in parts.items() if size)
    device = "GPU" if job.on_gpu else "machine"
    available = f"{job.memory_bytes / 2**30:.1f} GiB"
    raise LacksError(f"it needs at least {needs}, and the {device} has {available}")
