"""Estimate whether a model fits a machine and how fast it will run there, from its shape alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pydantic import Field

from benchlock.base.units import MIB, size_text
from benchlock.base.validation import Record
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
from benchlock.speed import devices
from benchlock.speed.devices import NoBasisError
from benchlock.speed.expectation import Observation, Range, expect, machine_factor, shipped_fit
from benchlock.speed.model import Case, Phase
from benchlock.speed.verdicts import METRICS

# These are the lengths of llama-bench's default tests, pp512 and tg128.
TOKENS: dict[Phase, int] = {"prefill": 512, "decode": 128}
# llama.cpp's --fit leaves this much of a GPU free, for its buffers and for other programs.
MARGIN_BYTES = 1024 * MIB
_F16_KV_BYTES = 4


class ModelEstimate(Record):
    """What to expect of one file of weights."""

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


@dataclass(frozen=True)
class Estimator:
    """The estimates for one machine at one depth."""

    hardware: Hardware
    host_bytes: int | None
    """The host's memory, which is unknown for a card that is not in this machine."""
    depth: int = 0
    earlier: Sequence[Observation] = field(default_factory=list)

    @property
    def available_bytes(self) -> int | None:
        if not self.hardware.gpus:
            return self.host_bytes
        memories = [gpu.usable_mib for gpu in self.hardware.gpus]
        return sum(filter(None, memories)) * MIB if all(memories) else None

    def _cache_bytes(self, shape: Shape) -> int:
        return shape.cached_values(self.depth + TOKENS["prefill"]) * _F16_KV_BYTES

    def _placements(self, shape: Shape) -> Iterator[tuple[int | None, int | None, float]]:
        """Yield `gpu_layers`, `cpu_moe_layers` and the GPU's bytes, the fastest placement first."""
        whole = shape.tensor_bytes - shape.lookup_bytes + self._cache_bytes(shape)
        yield None, None, whole
        experts = shape.expert_bytes or 0
        for layers in range(1, shape.layers + 1) if experts else ():
            yield None, layers, whole - experts * layers / shape.layers
        for layers in range(shape.layers, 0, -1):
            share = layers / (shape.layers + 1)
            yield layers, shape.layers if experts else None, (whole - experts) * share

    def _placement(self, shape: Shape) -> tuple[int | None, int | None]:
        """Return `gpu_layers` and `cpu_moe_layers` for a model that does not fit whole."""
        gpus = self.hardware.gpus
        room = (self.available_bytes or 0) - MARGIN_BYTES
        fitting = next((place for place in self._placements(shape) if place[2] <= room), None)
        if not gpus or any(gpu.integrated for gpu in gpus) or self.hardware.name in devices.UNIFIED:
            raise NoBasisError("it is larger than the machine's memory")
        if not fitting:
            raise NoBasisError("not one of its layers fits the GPU")
        if self.host_bytes and shape.tensor_bytes - fitting[2] > self.host_bytes:
            raise NoBasisError("it is larger than the GPU's and the machine's memory together")
        return fitting[:2]

    def _case(self, shape: Shape, phase: Phase, layers: int | None, experts: int | None) -> Case:
        if not self.hardware.gpus:
            return Case(phase, TOKENS[phase], shape, None, "cpu", depth=self.depth, cpu_layers=1)
        device = devices.of_hardware(self.hardware)
        case = Case(phase, TOKENS[phase], shape, device, device.usual_backend, depth=self.depth)
        cpu_layers = 1 - layers / (shape.layers + 1) if layers else 0
        cpu_experts = max(cpu_layers, (experts or 0) / shape.layers)
        return replace(case, cpu_layers=cpu_layers, cpu_experts=cpu_experts)

    def estimate(self, name: str, shape: Shape) -> ModelEstimate:
        """Return what to expect of a model with llama.cpp's default settings."""
        # A GPU does not get the embedding table, which stays in the host's memory.
        weights = shape.tensor_bytes - (shape.lookup_bytes if self.hardware.gpus else 0)
        needed = weights + self._cache_bytes(shape) + MARGIN_BYTES
        available = self.available_bytes
        fits = None if available is None else needed <= available
        fields: dict[str, object] = {}
        unknown = {}
        for phase, metric in METRICS.items():
            try:
                layers, experts = self._placement(shape) if fits is False else (None, None)
                fields |= {"gpu_layers": layers, "cpu_moe_layers": experts}
                case = self._case(shape, phase, layers, experts)
                fields[metric] = expect(case, self.earlier)
                if machine_factor(case, self.earlier, shipped_fit()):
                    fields["from_earlier_runs"] = True
            except NoBasisError as error:
                unknown[metric] = str(error)
        sizes = {"size_bytes": shape.tensor_bytes, "memory_bytes": needed, "fits": fits}
        return ModelEstimate.model_validate(
            {"model": name, "quant": shape.quant, "unknown": unknown} | sizes | fields
        )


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
    is_library = engine.capabilities.interface == "library"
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
