"""Estimate whether a model fits a machine and how fast it will run there, from its shape alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from benchlock.base.units import MIB, size_text
from benchlock.base.validation import Record
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import BYTES_PER_VALUE, PLACEMENT_FLAGS, Params, context_tokens
from benchlock.records.machine import Gpu, Hardware
from benchlock.records.reasons import LARGER_THAN_THE_GPU
from benchlock.records.weights import Shape
from benchlock.speed import devices
from benchlock.speed.devices import NoBasisError
from benchlock.speed.expectation import Observation, Range, expect, machine_factor, shipped_fit
from benchlock.speed.model import F16_KV_BYTES, Case, Phase
from benchlock.speed.verdicts import METRICS

# These are the lengths of llama-bench's default tests, pp512 and tg128.
_TOKENS: dict[Phase, int] = {"prefill": 512, "decode": 128}
# llama.cpp's --fit leaves this much of a GPU free, for its buffers and for other programs.
MARGIN_BYTES = 1024 * MIB
_FEWEST_BYTES_PER_VALUE = min(BYTES_PER_VALUE.values())
# Until a file's header is read, this share of it is assumed to be embeddings that stay in RAM.
_LOOKUP_ALLOWANCE = 0.25


class ModelEstimate(Record):
    """The memory and the speeds to expect of one file of weights."""

    model: str
    quant: str | None
    size_bytes: int
    memory_bytes: int
    """The memory that the weights, the KV cache and the engine's buffers need together."""
    fits: bool | None
    """Whether all of that fits the GPU, or else a CPU's memory. It is null if that is unknown."""
    gpu_layers: int | None = None
    """The layers that fit on the GPU, if not all do."""
    cpu_moe_layers: int | None = None
    """The layers whose experts must stay on the CPU, if any must."""
    prefill_tok_s: Range | None = None
    decode_tok_s: Range | None = None
    from_earlier_runs: bool = False
    """Whether a range rests on this machine's earlier runs."""
    unknown: dict[str, str] = Field(default_factory=dict)
    """The reason for each speed that is null."""


class Estimate(ModelEstimate):
    """The answer of `benchlock estimate`. Its own fields repeat those of the usual quant."""

    hardware: str
    title: str
    available_bytes: int | None
    depth: int
    quants: list[ModelEstimate]


def gpu_bytes(
    shape: Shape, tokens: int, kv_bytes: float, layers: int | None = None, cpu_moe_layers: int = 0
) -> tuple[float, float]:
    """Return the bytes of weights and of KV cache on the GPUs, if they get `layers`, or all."""
    # llama.cpp counts the output as one more layer, and keeps the embedding table in RAM.
    on_cpu = 0 if layers is None else max(0, shape.layers + 1 - layers)
    share = 1 - on_cpu / (shape.layers + 1)
    # The GPUs get the last layers, and experts move to the CPU from the first layer on.
    blocks = shape.layers - on_cpu
    moved = max(0, min(cpu_moe_layers, shape.layers) - on_cpu) / blocks if blocks > 0 else 1
    weights = shape.tensor_bytes - shape.lookup_bytes - moved * (shape.expert_bytes or 0)
    return share * weights, share * shape.cached_values(tokens) * kv_bytes


def _usable_bytes(gpus: Sequence[Gpu]) -> int | None:
    """Return the GPUs' memory, or None if there is no GPU or the memory of one is unknown."""
    memories = [gpu.usable_mib or 0 for gpu in gpus]
    return sum(memories) * MIB if memories and all(memories) else None


@dataclass(frozen=True)
class Estimator:
    """An estimator of memory and speed, for one machine at one depth of context."""

    hardware: Hardware
    host_bytes: int | None
    """The host's memory, which is unknown for a card that is not in this machine."""
    depth: int = 0
    earlier: Sequence[Observation] = ()

    @property
    def available_bytes(self) -> int | None:
        return _usable_bytes(self.hardware.gpus) if self.hardware.gpus else self.host_bytes

    def _gpu_bytes(self, shape: Shape, layers: int | None = None, experts: int = 0) -> float:
        tokens = self.depth + _TOKENS["prefill"]
        return sum(gpu_bytes(shape, tokens, F16_KV_BYTES, layers, experts))

    def _placement(self, shape: Shape) -> tuple[int | None, int]:
        """Return the fastest `gpu_layers` and `cpu_moe_layers` for a model that is too large."""
        gpus = self.hardware.gpus
        if not gpus or any(gpu.integrated for gpu in gpus) or self.hardware.name in devices.UNIFIED:
            raise NoBasisError("it is larger than the machine's memory")
        moe_layers = shape.layers if shape.expert_bytes else 0
        fewer_experts = ((None, count) for count in range(1, moe_layers + 1))
        fewer_layers = ((count, moe_layers) for count in range(shape.layers, 0, -1))
        for placement in (*fewer_experts, *fewer_layers):
            on_gpu = self._gpu_bytes(shape, *placement)
            if on_gpu + MARGIN_BYTES <= (self.available_bytes or 0):
                in_ram = self._gpu_bytes(shape) - on_gpu + shape.lookup_bytes
                if self.host_bytes and in_ram > self.host_bytes:
                    raise NoBasisError("it is larger than the GPU's memory and the RAM together")
                return placement
        raise NoBasisError("not one of its layers fits the GPU")

    def _case(self, shape: Shape, phase: Phase, layers: int | None, experts: int) -> Case:
        if not self.hardware.gpus:
            return Case(phase, _TOKENS[phase], shape, None, "cpu", depth=self.depth, cpu_layers=1)
        device = devices.of_hardware(self.hardware)
        case = Case(phase, _TOKENS[phase], shape, device, device.usual_backend, depth=self.depth)
        cpu_layers = 1 - layers / (shape.layers + 1) if layers else 0
        cpu_experts = max(cpu_layers, experts / shape.layers)
        return replace(case, cpu_layers=cpu_layers, cpu_experts=cpu_experts)

    def estimate(self, name: str, shape: Shape) -> ModelEstimate:
        """Return what to expect of a model with llama.cpp's default settings."""
        embeddings = 0 if self.hardware.gpus else shape.lookup_bytes
        needed = round(self._gpu_bytes(shape)) + embeddings + MARGIN_BYTES
        fits = None if self.available_bytes is None else needed <= self.available_bytes
        fields: dict[str, Any] = {"size_bytes": shape.tensor_bytes, "memory_bytes": needed}
        unknown = {}
        for phase, metric in METRICS.items():
            try:
                layers, experts = self._placement(shape) if fits is False else (None, 0)
                fields |= {"gpu_layers": layers, "cpu_moe_layers": experts or None}
                case = self._case(shape, phase, layers, experts)
                fields[metric] = expect(case, self.earlier)
                if machine_factor(case, self.earlier, shipped_fit()):
                    fields["from_earlier_runs"] = True
            except NoBasisError as error:
                unknown[metric] = str(error)
        return ModelEstimate(model=name, quant=shape.quant, fits=fits, unknown=unknown, **fields)


def _gpus_in_use(params: Params, hardware: Hardware) -> list[Gpu]:
    if params.split_mode == "none":
        # It is not known which GPU the engine will take, so assume the largest.
        return sorted(hardware.gpus, key=lambda gpu: gpu.usable_mib or 0)[-1:]
    if not params.tensor_split:
        return hardware.gpus
    shares = map(float, params.tensor_split.split("/"))
    return [gpu for gpu, share in zip(hardware.gpus, shares, strict=False) if share]


def too_large(params: Params, engine: Engine, hardware: Hardware, model: Shape | int) -> str | None:
    """Return why a test is sure not to fit its GPUs, or None if it may fit.

    Unlike `Estimator`, this leaves no margin. `model` is a shape, or a size before the download.
    """
    available = _usable_bytes(_gpus_in_use(params, hardware))
    is_library = engine.capabilities.interface == "library"
    # Without `gpu_layers`, an engine offloads only as many layers as fit.
    is_placed_by_engine = params.gpu_layers in (None, "auto") and not is_library
    has_own_placement = is_placed_by_engine or not PLACEMENT_FLAGS.isdisjoint(params.args)
    if params.device != "gpu" or not available or has_own_placement:
        return None
    if isinstance(model, int):
        if params.gpu_layers not in ("all", None) or params.cpu_moe_layers:
            return None
        # PyTorch may load float32 weights in half their size.
        needed = model * (0.5 if is_library else 1 - _LOOKUP_ALLOWANCE)
        parts = f"the weights are {size_text(model)}"
    else:
        types = (params.cache_type_k, params.cache_type_v)
        kv_bytes = sum(BYTES_PER_VALUE.get(str(kind), _FEWEST_BYTES_PER_VALUE) for kind in types)
        layers = params.gpu_layers if isinstance(params.gpu_layers, int) else None
        experts = model.layers if params.cpu_moe_layers == "all" else params.cpu_moe_layers or 0
        weights, cache = gpu_bytes(model, context_tokens(params), kv_bytes, layers, experts)
        needed = weights + cache
        parts = f"it needs {size_text(weights)} for weights and {size_text(cache)} for the KV cache"
    if needed <= available:
        return None
    pools = " (VRAM and GTT)" if any(gpu.integrated for gpu in hardware.gpus) else ""
    advice = "" if is_library else "; lower gpu_layers or the context"
    if isinstance(model, Shape) and model.expert_bytes and params.cpu_moe_layers != "all":
        advice += ", or raise cpu_moe_layers"
    return f"{parts}, {LARGER_THAN_THE_GPU} {size_text(available)}{pools}{advice}"
