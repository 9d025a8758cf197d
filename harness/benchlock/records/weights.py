"""A model's weights, identified by the hashes of their files."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Self

from pydantic import Field

from benchlock.base.files import sha256_of
from benchlock.base.pydantic_models import Record, Sha256
from benchlock.base.units import GIB, MIB
from benchlock.manifest.params import Format


class File(Record):
    name: str
    size: int
    sha256: Sha256


class Shape(Record):
    """Read from the weights' own header."""

    architecture: str
    quant: str | None
    layers: int
    parameters: int
    adds_bos: bool
    tensor_bytes: int
    lookup_bytes: int
    """Embedding tables and other tensors that a forward pass on text does not read whole."""
    pass_bytes: int
    """What one forward pass must read. Of a mixture of experts, the active ones only."""
    pass_parameters: int
    output_parameters: int
    """The part of `pass_parameters` that a prompt needs for its last token only."""
    kv_values: int
    """The fewest values that one token adds to each of the K and V caches; 0 if unknown."""
    has_unk: bool | None = None
    """Whether the vocabulary has the token <unk>."""
    has_all_bytes: bool | None = None
    vocabulary: int | None = None
    expert_bytes: int | None = None
    """The part of `tensor_bytes` that is a mixture's experts."""

    def is_like(self, other: "Shape") -> bool:
        """As the quants of one model are."""
        keys = ("architecture", "layers", "vocabulary")
        # Converters differ in the small tables that they store.
        is_near = math.isclose(self.pass_parameters, other.pass_parameters, rel_tol=0.01)
        return is_near and all(getattr(self, key) == getattr(other, key) for key in keys)


class ChatFormat(Record):
    """What a model's chat template puts round a lone message of the user's."""

    before: str
    after: str
    trims: bool = False
    """Whether it takes the white space off the message's ends."""
    joints: dict[str, str] = Field(default_factory=dict)
    """What it puts between two messages of a conversation, as under "user assistant"."""

    def prompt(self, message: str) -> str:
        return self.before + (message.strip() if self.trims else message) + self.after

    def history(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Raises KeyError where the template has no such order of speakers."""
        parts, last = list[str](), "start"
        for each in messages:
            text = each["content"].strip() if self.trims else each["content"]
            parts += self.joints[f"{last} {each['role']}"], text
            last = each["role"]
        return "".join(parts) + self.after


class Conversion(Record):
    source_files: list[File]
    source_sha256: Sha256
    tools: dict[str, str]


class Weights(Record):
    source: str
    revision: str | None = None
    format: Format = "gguf"
    family: str | None = None
    sha256: Sha256
    """The file's hash. For several files, the hash of the JSON list of theirs."""
    files: list[File]
    companions: list[File] = Field(default_factory=list)
    """An Ollama tag's manifest, template and other layers."""
    conversion: Conversion | None = None
    shape: Shape | None
    """Null for weights that are no GGUF."""
    chat: ChatFormat | None = None
    """Only where a private Ollama is to chat with them."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def name(self) -> str:
        """What people call the model: its repository without the owner, its tag or its file."""
        kind, _, place = self.source.partition("#")[0].partition(":")
        if kind == "hub":
            return place.partition("/")[2].partition("/")[0].partition("@")[0]
        return place if kind == "ollama" else PurePosixPath(place).name


class Look(Record):
    """All that llama-bench's table says of weights, rounded as it rounds them."""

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
        """Without the spelling of the name, which changes between builds."""
        quant = re.search(r"\b(I?Q\d_\w|B?F16|F32|MXFP4)", self.name)
        return self.size or self.name, self.parameters, quant[0] if quant else None


def joint_sha256(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else sha256_of(hashes)
