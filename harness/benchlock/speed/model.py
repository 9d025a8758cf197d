"""The speed model: a token's time is a sum of terms, each an ideal time over an efficiency.

An efficiency is a product of fitted factors, one for each trait of the case, such as its backend
or its GPU's family. A trait that the fit never saw has the factor 1, so a new card gets what its
family and backend have. benchmarks/speed_model.py fits the factors through these same functions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from benchlock.records.weights import Shape
from benchlock.speed.devices import Device

Phase = Literal["prefill", "decode"]
# This holds the logarithm of each factor on a term's time, by term and then by trait.
Factors = Mapping[str, Mapping[str, float]]
# The fit passes arrays of times where a prediction passes single ones.
Times = Any
EVERY_TERM = "every term"
# A GPU does arithmetic on weights while it reads the next ones. So the time of these two groups
# together is their p-norm, which lies between the longer one and their sum.
READING_TERMS = ("weights", "experts")
OVERLAPPED_TERM = "unpacking"
_OVERLAP_POWER = 3

# These costs come with each layer, each layer of experts, each recurrent layer and each pass.
_FIXED_TERMS = ("fixed", "routing", "recurrence", "launch")

# The published rows span these builds of llama.cpp, and the model does not extrapolate past them.
_OLDEST_BUILD = 2800
_NEWEST_BUILD = 10300
_MIDDLE_BUILD = 7000
# The host is taken to be a desktop, with two channels of DDR5-4800 and a PCIe 4 x16 link.
_HOST_BYTES_S = 76.8e9
_HOST_FLOP_S = 1e12
_LINK_BYTES_S = 32e9
# llama.cpp copies the CPU's weights to the GPU for a batch of at least this many tokens.
OFFLOADED_BATCH = 32
# A fixed cost has no ideal time, so it is counted in this unit for each layer.
_LAYER_S = 20e-6
# Shapes that were stored before they had `queries_per_key` are taken to be like Llama 3's.
_USUAL_QUERIES_PER_KEY = 4
F16_KV_BYTES = 4


@dataclass(frozen=True)
class Case:
    """One test of one model, with everything that its speed is predicted from."""

    phase: Phase
    tokens: int
    shape: Shape
    device: Device | None
    """The GPU, or None for a test on the CPU alone."""
    backend: str
    build: int | None = None
    """The number of llama.cpp's build, if it is known."""
    depth: int = 0
    ubatch: int = 512
    flash_attention: bool = True
    kv_bytes: float = F16_KV_BYTES
    """The bytes of one value of the K cache and one of the V cache together."""
    cpu_layers: float = 0
    """The share of the layers that is on the CPU."""
    cpu_experts: float = 0
    """The share of the layers whose experts are on the CPU, which includes `cpu_layers`."""

    @property
    def is_partial(self) -> bool:
        return bool(self.cpu_layers or (self.cpu_experts and self.shape.expert_bytes))

    @property
    def batch(self) -> int:
        """The number of tokens in one forward pass."""
        return min(self.tokens, self.ubatch) if self.phase == "prefill" else 1


def _bytes_read(case: Case) -> tuple[float, float]:
    """Return the bytes of shared weights, and of experts, that one forward pass reads."""
    shape = case.shape
    experts = shape.expert_bytes or 0
    shared = shape.tensor_bytes - shape.lookup_bytes - experts
    active = min(1, max(0, shape.pass_bytes - shared) / experts) if experts else 0
    # A batch reads every expert that at least one of its tokens is routed to.
    return shared, experts * (1 - (1 - active) ** case.batch)


def terms(case: Case) -> dict[str, float]:
    """Return each term's ideal time for one token, in seconds."""
    shape = case.shape
    shared, experts = _bytes_read(case)
    host_bytes = shared * case.cpu_layers + experts * case.cpu_experts
    cached = shape.cached_values(case.depth + case.tokens // 2)
    weights = shape.pass_parameters
    if case.phase == "prefill":
        weights -= shape.output_parameters
    flop = 2 * weights
    attention_flop = 4 * cached * (shape.queries_per_key or _USUAL_QUERIES_PER_KEY)
    fixed = shape.layers * _LAYER_S / case.batch
    if not (device := case.device):
        return {
            "host memory": (shared + experts + cached * case.kv_bytes) / _HOST_BYTES_S / case.batch,
            "host arithmetic": (flop + attention_flop) / _HOST_FLOP_S,
            "host fixed": fixed,
        }
    bandwidth = device.bandwidth_gb_s * 1e9
    matrix_rate = device.peak_tflops * 1e12
    vector_rate = matrix_rate / device.family.matrix_ratio
    host_share = host_bytes / (shared + experts)
    times = {
        "weights": shared * (1 - case.cpu_layers) / bandwidth / case.batch,
        "experts": experts * (1 - case.cpu_experts) / bandwidth / case.batch,
        "fixed": fixed,
        "routing": fixed if experts else 0,
        "recurrence": fixed * (shape.recurrent_layers or 0) / shape.layers,
        "launch": _LAYER_S / case.batch,
    }
    if case.batch >= OFFLOADED_BATCH:
        times["link"] = host_bytes / _LINK_BYTES_S / case.batch
        host_share = 0
    else:
        host_cache = cached * case.kv_bytes * case.cpu_layers
        times["host memory"] = (host_bytes + host_cache) / _HOST_BYTES_S / case.batch
        times["host arithmetic"] = flop * host_share / _HOST_FLOP_S
        # A layer whose experts alone are on the CPU passes its work there and back.
        times["host handover"] = fixed * (case.cpu_experts - case.cpu_layers) if experts else 0
    times["unpacking"] = flop * (1 - host_share) / vector_rate
    if case.phase == "decode":
        times["cache"] = cached * case.kv_bytes * (1 - case.cpu_layers) / bandwidth
        times["attention"] = attention_flop / vector_rate
    else:
        times["multiplying"] = flop * (1 - host_share) / matrix_rate
        times["attention"] = attention_flop / matrix_rate
        times["softmax"] = attention_flop / vector_rate
        # A layer's activations are taken to grow with the square root of its number of weights.
        times["activations"] = 100 * math.sqrt(weights * shape.layers) / bandwidth
        # Without flash attention, the matrix of attention scores goes through memory.
        times["scores"] = 0 if case.flash_attention else attention_flop / 32 / bandwidth
        # A kernel unpacks each weight once for a batch, however small the batch is.
        read_weights = (shared + experts) * shape.parameters / shape.tensor_bytes
        times["tiles"] = 2 * read_weights / vector_rate / case.batch
    return {term: seconds for term, seconds in times.items() if seconds > 0}


def is_on_host(term: str) -> bool:
    """Tell whether a term depends on the host, and on nothing about the GPU."""
    return term.startswith(("host", "link"))


def _weight_type(shape: Shape) -> str:
    quant = (shape.quant or "").upper()
    if 8 * shape.tensor_bytes / shape.parameters > 14:
        return "bf16" if "BF16" in quant else "f16"
    return "i-quant" if "IQ" in quant else "k-quant" if "_K" in quant else "block quant"


def traits(case: Case, term: str) -> dict[str, float]:
    """Return the traits that bear on a term, each with the power to which its factor is raised."""
    if not (device := case.device) or is_on_host(term):
        # The published rows with no layer on the GPU are all from servers.
        return {"all": 1} | ({"host: server": 1} if case.cpu_layers == 1 else {})
    family = device.family
    backend = case.backend
    build = min(max(case.build or _NEWEST_BUILD, _OLDEST_BUILD), _NEWEST_BUILD)
    age = math.log(_MIDDLE_BUILD / build)
    names = [f"backend: {backend}", f"kind: {family.kind}", f"family: {family.name}"]
    powers = {"all": 1, f"age: {backend}": age}
    if term == EVERY_TERM:
        names += f"card: {device.name}", f"pairing: {backend} on {family.name}"
        passes = math.ceil(case.tokens / case.batch) if case.phase == "prefill" else 1
        # GPUs that share a model work on successive batches of a prompt at once.
        powers["pipeline"] = math.log((passes + device.count - 1) / (passes * device.count))
        powers["several gpus"] = math.log(device.count)
    else:
        powers["bandwidth"] = math.log(device.bandwidth_gb_s / 600)
        powers["power"] = math.log(max(1, device.power_scarcity))
        names += device.features
    if term in ("cache", "attention", "softmax"):
        names += [] if case.flash_attention else ["no flash attention"]
        names += [] if case.kv_bytes >= F16_KV_BYTES else ["quantized cache"]
    elif term not in (*_FIXED_TERMS, "scores", "activations"):
        kind = _weight_type(case.shape)
        names += f"weights: {kind}", f"weights on backend: {kind} on {backend}"
        names.append(f"weights on kind: {kind} on {family.kind}")
        names += [f"experts: {backend}", "experts"] if case.shape.expert_bytes else []
    return powers | dict.fromkeys(names, 1)


def exposed_shares(reading: Times, unpacking: Times) -> tuple[Times, Times]:
    """Return the shares of two overlapping times that add up to their p-norm."""
    together = (reading**_OVERLAP_POWER + unpacking**_OVERLAP_POWER) ** (1 / _OVERLAP_POWER)
    power = _OVERLAP_POWER - 1
    return (reading / together) ** power, (unpacking / together) ** power


def term_times(case: Case, factors: Factors) -> dict[str, float]:
    """Return each term's expected time for one token, in seconds."""

    def exponent(term: str) -> float:
        fitted = factors.get(term, {})
        return sum(fitted.get(name, 0) * power for name, power in traits(case, term).items())

    shared = exponent(EVERY_TERM) if case.device else 0
    times = {
        term: ideal * math.exp(exponent(term) + (0 if is_on_host(term) else shared))
        for term, ideal in terms(case).items()
    }
    reading = sum(times.get(term, 0) for term in READING_TERMS)
    unpacking = times.get(OVERLAPPED_TERM, 0)
    if reading and unpacking:
        reading_share, unpacking_share = exposed_shares(reading, unpacking)
        times |= {term: times[term] * reading_share for term in READING_TERMS if term in times}
        times[OVERLAPPED_TERM] *= unpacking_share
    return times
