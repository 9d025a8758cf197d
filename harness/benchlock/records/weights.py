"""A model's weights, identified by the hashes of their files."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Self

from pydantic import Field

from benchlock.base.files import sha256_of
from benchlock.base.units import GIB, MIB
from benchlock.base.validation import Record, Sha256
from benchlock.manifest.params import Format


class File(Record):
    name: str
    size: int
    sha256: Sha256


class Shape(Record):
    """The dimensions of a model, as the headers of its GGUF files state them."""

    architecture: str
    quant: str | None
    layers: int
    parameters: int
    adds_bos: bool
    tensor_bytes: int
    lookup_bytes: int
    """The size of the tensors that a pass on text does not read whole, such as embeddings."""
    pass_bytes: int
    """The bytes that one forward pass must read, counting only the active experts."""
    pass_parameters: int
    output_parameters: int
    """The part of `pass_parameters` that a prompt needs for its last token only."""
    kv_values: int
    """The values that a token adds to each of the K and V caches in the full-attention layers."""
    window_kv_values: int | None = None
    """The values that a token adds to each of the K and V caches in the sliding-window layers."""
    window: int | None = None
    """The number of tokens that a sliding-window layer keeps."""
    queries_per_key: float | None = None
    """The number of query heads that read each cached value, which attention's cost grows with."""
    recurrent_layers: int | None = None
    """The number of the `layers` that keep a recurrent state in place of a KV cache."""
    has_unk: bool | None = None
    """Whether the vocabulary has the token <unk>."""
    has_all_bytes: bool | None = None
    vocabulary: int | None = None
    expert_bytes: int | None = None
    """The part of `tensor_bytes` that is a mixture's experts."""
    experts: int | None = None
    experts_used: int | None = None
    """The number of a layer's experts that one token goes through."""
    mtp_layers: int | None = None
    """The number of the `layers` that serve only for multi-token prediction."""
    in_ollama_format: bool | None = None
    """Whether the file is in Ollama's own layout, which only its patched llama.cpp reads."""
    trained_context: int | None = None
    tensor_types: list[str] | None = None
    """The names that ggml gives the types in the file, with "type N" for an unknown one."""

    def cached_values(self, tokens: int) -> int:
        """Return a lower bound on the values in each of the K and V caches for one sequence."""
        in_window = min(tokens, self.window or 0)
        return self.kv_values * tokens + (self.window_kv_values or 0) * in_window

    def is_like(self, other: "Shape") -> bool:
        """Return whether two shapes could be quants of one model."""
        keys = ("architecture", "layers", "vocabulary")
        # Converters differ in the small tables that they store.
        is_near = math.isclose(self.pass_parameters, other.pass_parameters, rel_tol=0.01)
        return is_near and all(getattr(self, key) == getattr(other, key) for key in keys)


class ChatFormat(Record):
    """The text that a model's chat template puts round the user's messages."""

    before: str
    after: str
    trims: bool = False
    """Whether the template strips white space from the ends of a message."""
    joints: dict[str, str] = Field(default_factory=dict)
    """The text between two messages, by their roles, as in "user assistant"."""

    def prompt(self, message: str) -> str:
        return self.before + (message.strip() if self.trims else message) + self.after

    def history(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Return a conversation's prompt, or raise KeyError if the template forbids its order."""
        parts: list[str] = []
        last = "start"
        for message in messages:
            text = message["content"].strip() if self.trims else message["content"]
            parts += self.joints[f"{last} {message['role']}"], text
            last = message["role"]
        return "".join(parts) + self.after


class Conversion(Record):
    source_files: list[File]
    source_sha256: Sha256
    tools: dict[str, str]


class Weights(Record):
    """The files that an engine was given as a model, and where they came from."""

    source: str
    revision: str | None = None
    format: Format = "gguf"
    family: str | None = None
    sha256: Sha256
    """The file's hash or, for several files, the hash of the JSON list of their hashes."""
    files: list[File]
    companions: list[File] = Field(default_factory=list)
    """An Ollama tag's manifest and other layers, or the small files beside safetensors."""
    conversion: Conversion | None = None
    shape: Shape | None
    """The model's dimensions, which are null for weights that are not a GGUF."""
    chat: ChatFormat | None = None
    """The chat format, which is stored only if benchlock renders the template for Ollama."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def name(self) -> str:
        """The model's everyday name: its repository without the owner, its tag or its file."""
        kind, _, place = self.source.partition("#")[0].partition(":")
        if kind == "hub":
            return place.partition("/")[2].partition("/")[0].partition("@")[0]
        return place if kind == "ollama" else PurePosixPath(place).name


class Look(Record):
    """The description of weights in llama-bench's table, rounded as llama-bench rounds it."""

    name: str
    size: str
    parameters: str

    @classmethod
    def of(cls, name: str, size: int, count: int) -> Self:
        return cls(
            name=name,
            size=f"{size / GIB:.2f} GiB" if size >= GIB else f"{size / MIB:.2f} MiB",
            parameters=f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.2f} M",
        )

    @property
    def key(self) -> tuple[str, str, str | None]:
        """A key for matching weights that ignores how each build spells the model's name."""
        quant = re.search(r"\b([IT]?Q\d_\w|B?F16|F32|F8|(MX|NV)FP4)", self.name)
        return self.size or self.name, self.parameters, quant[0] if quant else None


def joint_sha256(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else sha256_of(hashes)
