"""The shape of a model of which only llama-bench's description is known."""

import math
import re
from functools import cache, lru_cache
from pathlib import Path

from benchlock.base.pydantic_models import Typed
from benchlock.base.toml_text import read_toml
from benchlock.records.weights import Shape
from benchlock.speed.devices import NoBasisError

# llama-bench rounds to 0.01 billion, and fine-tunes add a few tokens to the vocabulary.
_ROUNDING_BILLIONS = 0.006
_TOLERANCE = 0.001
# llama-quantize keeps the output in Q6_K or better, and a mixture's shared weights near Q8_0.
_Q6_K_BITS = 6.5625
_Q8_0_BITS = 8.5
# An unlisted model's KV cache is a guess, which matters little up to this many tokens.
MAX_GUESSED_CONTEXT = 4096
_DENSE = re.compile(
    r"(llama|mistral3|qwen(2|3|35|2vl|3vl)?|gemma[23]?|phi[23]|granite|olmo2?|glm4|command-r"
    r"|cohere2|exaone4?|falcon|internlm2|seed_oss|smollm3|starcoder2?|stablelm) "
)
_MIXTURE = re.compile(r"(?i)moe|\dx\d|\bA\d[\d.]*B\b|\dB\.A\d")


class Dimensions(Typed):
    """An entry of shapes.toml, which describes the fields."""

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
    models = read_toml(Path(__file__).with_suffix(".toml"))["models"]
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
    if context > MAX_GUESSED_CONTEXT:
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
