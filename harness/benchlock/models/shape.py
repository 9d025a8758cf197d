"""A model's shape, which is computed from the headers of its GGUF files."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from benchlock import cache
from benchlock.base.errors import BadInputError
from benchlock.base.files import sha256_of
from benchlock.models.gguf_header import Header, Tensor
from benchlock.models.origin import Piece
from benchlock.records.weights import Shape

# Raise this when the computation changes, so that cached shapes are computed again.
_VERSION = 7
_NOT_READ_WHOLE = re.compile(r"^(v|a|mm|mtp)\.|(token|position|value)_embd|\.nextn\.")
_EXPERTS = re.compile(r"_(ch)?exps")
_RECURRENT = re.compile(r"blk\.(\d+)\.(?:ssm_|shortconv|time_mix)")
# These values of "general.type" or "general.architecture" mark a file that is not a model.
_NOT_MODELS = {
    "adapter": "a LoRA adapter",
    "clip": "a multimodal projector",
    "dflash": "a draft head",
    "eagle3": "a draft head",
    "gemma4-assistant": "a draft head",
    "imatrix": "an importance matrix",
    "mmproj": "a multimodal projector",
}
# Every Nth layer attends to the whole context, unless the header has a pattern of its own. The
# figures are the defaults that llama.cpp's src/models/ passes to load_swa_pattern.
_FULL_ATTENTION_PERIODS = {
    "phi3": 1,
    **dict.fromkeys(("gemma2", "gpt-oss", "gptoss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone-moe", "llama4", "olmo2"), 4),
    "gemma3n": 5,
    "gemma3": 6,
    "plamo3": 8,
}
_LLAMA4_WINDOW = 8192
# Ollama's own GGUFs have these names for architectures, or hold their projector or MTP head under
# these prefixes: see its llama/compat/README.md.
_OLLAMA_ARCHITECTURES = ("gptoss", "glm4moelite", "qwen25vl", "deepseekocr", "glmocr")
_OLLAMA_PREFIXES = ("v.", "mm.", "a.", "mtp.")


def tokenizer_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return a header's tokenizer settings, with llama.cpp's default for adding a BOS token."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    return {"add_bos_token": keys.get("model") == "llama" or keys.get("pre") == "llama-bpe"} | keys


def shape_of(pieces: Sequence[Piece], is_draft: bool = False) -> Shape:
    """Return the shape of a GGUF, given all of its parts, whether or not they are downloaded.

    Only the headers are read, and the answer is cached. Only a draft may be a draft head.
    """

    def compute() -> str:
        headers = [piece.gguf_header() for piece in pieces]
        try:
            return _shape(pieces[0].place, headers, is_draft).model_dump_json()
        except (TypeError, ValueError, IndexError) as error:
            raise BadInputError(
                f"{pieces[0].place} has invalid dimensions in its header. "
                "Download or convert it again."
            ) from error

    key = sha256_of([_VERSION, is_draft, *(piece.identity for piece in pieces)])
    return Shape.model_validate_json(cache.remembered("shapes", key, compute))


def _architecture(place: str, metadata: dict[str, Any], is_draft: bool) -> str:
    architecture = str(metadata.get("general.architecture", ""))
    what = _NOT_MODELS.get(str(metadata.get("general.type"))) or _NOT_MODELS.get(architecture)
    if what and not (is_draft and what == "a draft head"):
        raise BadInputError(f"{place} is {what}, not a model. Name the model's own GGUF.")
    if not architecture:
        raise BadInputError(f"{place} names no architecture. Name a model's GGUF.")
    return architecture


def _layer_value(value: Any, layer: int) -> Any:
    """Return one layer's value of a key, which is either a list or one value for all layers."""
    if not isinstance(value, list):
        return value
    return value[layer] if layer < len(value) else 0


def _kv_cache(
    architecture: str, keys: dict[str, Any], tensors: Sequence[Tensor], layers: int
) -> dict[str, Any]:
    """Return the fields of Shape that describe the KV cache. They are lower bounds."""
    attention = {key.removeprefix("attention."): value for key, value in keys.items()}
    window = attention.get("sliding_window", _LLAMA4_WINDOW if architecture == "llama4" else 0)
    # If the pattern is unknown, every layer counts as sliding, which keeps the lower bound.
    pattern = attention.get("sliding_window_pattern", _FULL_ATTENTION_PERIODS.get(architecture, 0))
    recurrent = {int(match[1]) for tensor in tensors if (match := _RECURRENT.match(tensor.name))}
    if architecture == "falcon-h1":
        recurrent.clear()  # Each of its layers has attention beside the recurrent part.
    values = Counter[bool]()
    queries = Counter[bool]()
    # The last layers of Gemma 3n and Gemma 4 read the cache of earlier ones.
    for layer in range(layers - int(attention.get("shared_kv_layers", 0))):
        if layer in recurrent or _layer_value(attention.get("recurrent_layers"), layer):
            continue
        if isinstance(pattern, list):
            slides = bool(window and _layer_value(pattern, layer))
        else:
            slides = bool(window and (not pattern or (layer + 1) % pattern))
        sizes = {key: _layer_value(value, layer) for key, value in attention.items()}
        if slides:
            sizes |= {key[:-4]: value for key, value in sizes.items() if key.endswith("_swa")}
        cached = _cached_values(sizes)
        values[slides] += cached
        queries[slides] += cached * _queries_per_key(sizes)
    # The layers that attend to the whole context decide the cost at depth, if there are any.
    deepest = not values[False]
    return {
        "kv_values": values[False],
        "window_kv_values": values[True],
        "window": window or None,
        "recurrent_layers": len(recurrent),
        "queries_per_key": queries[deepest] / values[deepest] if values[deepest] else None,
    }


def _queries_per_key(sizes: dict[str, Any]) -> int:
    heads = int(sizes.get("head_count", 0))
    # In multi-head latent attention every head reads the whole vector, of which K is one half.
    if sizes.get("kv_lora_rank"):
        return 2 * heads
    return heads // (sizes.get("head_count_kv") or heads or 1)


def _cached_values(sizes: dict[str, Any]) -> int:
    """Return how many values one token adds to each of one layer's K and V caches."""
    heads = sizes.get("head_count", 0)
    kv_heads = sizes.get("head_count_kv", heads)
    if kv_heads and (rank := sizes.get("kv_lora_rank")):
        # Multi-head latent attention caches one vector, which stands for both K and V.
        return int(rank + sizes.get("rope.dimension_count", 0)) // 2
    key_length = sizes.get("key_length", sizes.get("embedding_length", 0) // (heads or 1))
    return int(kv_heads * min(key_length, sizes.get("value_length", key_length)))


def _quant(file_type: object, tensors: Sequence[Tensor]) -> str | None:
    """Return the quant that the header states, or else the type that holds the most weights."""
    import gguf  # This import is slow, and most commands do not need it.

    # The pinned llama.cpp has the first two in llama.h, and gguf 0.19 does not.
    names: dict[object, str] = {41: "Q2_0", 42: "F8_E4M3"}
    names |= {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    weights = Counter[str]()
    for tensor in tensors:
        weights[tensor.type] += tensor.weights
    return names.get(file_type) or max(weights, key=weights.__getitem__, default=None)


def _tokenizer(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of Shape that describe the tokenizer."""
    import gguf  # This import is slow, and most commands do not need it.

    keys = tokenizer_keys(metadata)
    tokens = set(keys.get("tokens", ()))
    glyphs = gguf.vocab.bytes_to_unicode()
    return {
        "adds_bos": keys["add_bos_token"],
        "has_unk": "<unk>" in tokens,
        "has_all_bytes": all({f"<0x{n:02X}>", glyph} & tokens for n, glyph in glyphs.items()),
        "vocabulary": len(keys["tokens"]) if tokens else None,
    }


def _is_in_ollama_format(architecture: str, keys: dict[str, Any], tensors: list[Tensor]) -> bool:
    # llama.cpp wants four of these for Qwen3.5, and Ollama writes the config's three.
    sections = keys.get("rope.dimension_sections")
    if architecture.startswith("qwen35") and isinstance(sections, list) and len(sections) == 3:
        return True
    has_projector = any(tensor.name.startswith(_OLLAMA_PREFIXES) for tensor in tensors)
    return has_projector or architecture in _OLLAMA_ARCHITECTURES


def _shape(place: str, headers: Sequence[Header], is_draft: bool) -> Shape:
    metadata = headers[0].metadata
    architecture = _architecture(place, metadata, is_draft)
    prefix = f"{architecture}."
    keys = {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}
    tensors = [tensor for header in headers for tensor in header.tensors]
    layers = keys.get("block_count", 0)
    if layers > max(len(tensors), 1000):
        raise ValueError("the header states more layers than the file can hold")
    # llama.cpp skips the multi-token prediction (MTP) blocks, which come last, unless it drafts.
    mtp_layers = min(layers, keys.get("nextn_predict_layers", 0))
    skipped = tuple(f"blk.{layer}." for layer in range(layers - mtp_layers, layers))
    sizes = {tensor.name: tensor.weights for tensor in tensors}
    output = "output.weight" if "output.weight" in sizes else "token_embd.weight"
    read = [
        tensor
        for tensor in tensors
        if tensor.name == output
        or not (_NOT_READ_WHOLE.search(tensor.name) or tensor.name.startswith(skipped))
    ]
    experts, experts_used = (
        min(filter(None, count), default=0) if isinstance(count, list) else count
        for count in (keys.get("expert_count", 0), keys.get("expert_used_count", 1))
    )
    idle_share = 1 - experts_used / experts if experts else 0
    expert_bytes = sum(tensor.bytes for tensor in read if _EXPERTS.search(tensor.name))
    expert_weights = sum(tensor.weights for tensor in read if _EXPERTS.search(tensor.name))
    tensor_bytes = sum(tensor.bytes for tensor in tensors)
    read_bytes = sum(tensor.bytes for tensor in read)
    return Shape(
        architecture=architecture,
        quant=_quant(metadata.get("general.file_type"), tensors),
        tensor_types=sorted({tensor.type for tensor in tensors}),
        layers=layers,
        mtp_layers=mtp_layers,
        in_ollama_format=_is_in_ollama_format(architecture, keys, tensors),
        trained_context=keys.get("context_length"),
        parameters=sum(sizes.values()),
        tensor_bytes=tensor_bytes,
        lookup_bytes=tensor_bytes - read_bytes,
        pass_bytes=int(read_bytes - idle_share * expert_bytes),
        pass_parameters=int(sum(tensor.weights for tensor in read) - idle_share * expert_weights),
        output_parameters=sizes.get(output, 0),
        expert_bytes=expert_bytes,
        experts=experts or None,
        experts_used=experts_used if experts else None,
        **_kv_cache(architecture, keys, tensors, layers - mtp_layers),
        **_tokenizer(metadata),
    )
