"""The reader of GGUF headers.

The gguf package needs the whole file on a disk, and refuses tensor types that are newer than it
is. This reader takes a stream, so it also works before a download, and accepts any tensor type.
The format is described in docs/gguf.md of https://github.com/ggml-org/ggml.
"""

import functools
import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from benchlock.base.units import MIB

# The largest vocabularies in use make a header of about 16 MiB.
MAX_HEADER_BYTES = 256 * MIB
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 8
# This maps the format's number for a scalar type to its letter in the struct module.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
# Some forks store a scale with each row, so their bytes per weight vary with the row's length.
_ROW_SCALE_ALLOWANCE = 0.9


class HeaderError(ValueError):
    """The file cannot be read as a GGUF. The message is a clause that says why."""


class CutShortError(HeaderError):
    """The file ends before its header or its last tensor does."""


class VersionError(HeaderError):
    """The file is in a version of the format that is not read. It may well be intact."""


class _TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


class _Entry(NamedTuple):
    """One row of the header's table of tensors."""

    name: str
    row_length: int
    rows: int
    type_number: int
    offset: int


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    """The name that ggml gives the type, or "type N" if benchlock does not know it."""
    weights: int
    bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[Tensor]


class _Reader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.position = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise HeaderError("its header does not end")
        if len(data := self._stream.read(size)) < size:
            raise CutShortError("its header does not end")
        return data

    def scalars(self, letter: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(struct.calcsize(f"<{letter}") * count)
        return struct.unpack(f"<{count}{letter}", data)

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """Read strings in a tight loop, since a vocabulary has hundreds of thousands of them."""
        read = self._stream.read
        position = self.position
        strings = []
        for _ in range(count):
            prefix = read(8)
            size = int.from_bytes(prefix, "little")
            position += 8 + size
            if position > MAX_HEADER_BYTES:
                raise HeaderError("its header does not end")
            if len(prefix) < 8 or len(data := read(size)) < size:
                raise CutShortError("its header does not end")
            strings.append(data.decode("utf-8", "replace"))
        self.position = position
        return strings

    def value(self) -> Any:
        [kind] = self.scalars("I")
        count = 1
        if is_array := kind == _ARRAY:
            [kind] = self.scalars("I")
            [count] = self.scalars("Q")
        if kind == _STRING:
            values = self.strings(count)
        elif kind in _SCALARS:
            values = list(self.scalars(_SCALARS[kind], count))
        else:
            raise HeaderError(f"its header has a value of the invalid kind {kind}")
        return values if is_array else values[0]

    def entry(self) -> _Entry:
        name = self.string()
        [dimensions] = self.scalars("I")
        if dimensions > _MAX_DIMENSIONS:
            raise HeaderError(f"its header has a tensor of {dimensions:,} dimensions")
        row_length, *others = self.scalars("Q", dimensions) or (1,)
        return _Entry(name, row_length, math.prod(others), *self.scalars("I"), *self.scalars("Q"))


def read(stream: IO[bytes], file_size: int) -> Header:
    """Read a GGUF's header and nothing after it, and check that the file holds every tensor."""
    reader = _Reader(stream)
    if not b"GGUF".startswith(reader.take(min(4, file_size))):
        raise HeaderError('it does not begin with "GGUF"')
    [version] = reader.scalars("I")
    if version not in (2, 3):
        raise VersionError(f"it is in version {version} of GGUF, and benchlock reads only 2 and 3")
    tensor_count, key_count = reader.scalars("Q", 2)
    metadata = {reader.string(): reader.value() for _ in range(key_count)}
    entries = sorted((reader.entry() for _ in range(tensor_count)), key=lambda entry: entry.offset)
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise HeaderError("its alignment is invalid")
    data_bytes = file_size - reader.position - (-reader.position % alignment)
    return Header(metadata, _with_sizes(entries, data_bytes, alignment) if entries else [])


@functools.cache
def _known_types() -> dict[int, _TensorType]:
    import gguf  # This import is slow, and most commands do not need it.

    types = {n.value: _TensorType(n.name, *size) for n, size in gguf.GGML_QUANT_SIZES.items()}
    # The pinned llama.cpp has these two in ggml.h, and gguf 0.19 does not.
    return {42: _TensorType("Q2_0", 64, 18), 43: _TensorType("F8_E4M3", 1, 1)} | types


def _known_size(entry: _Entry) -> int:
    """Return a tensor's bytes according to its type, or 0 if the type is unknown."""
    known = _known_types().get(entry.type_number)
    return entry.rows * entry.row_length * known.block_bytes // known.block_weights if known else 0


def _with_sizes(entries: Sequence[_Entry], data_bytes: int, alignment: int) -> list[Tensor]:
    """Give each tensor its size, which for an unknown type is the distance to the next tensor.

    Forks reuse llama.cpp's numbers for types of their own, so a type also counts as unknown if the
    offsets contradict its known size.
    """
    last = entries[-1]
    spans = {entry: after.offset - entry.offset for entry, after in itertools.pairwise(entries)}
    unknown = {entry.type_number for entry in entries} - _known_types().keys()
    for entry, span in spans.items():
        if not 0 <= span - _known_size(entry) < alignment:
            unknown.add(entry.type_number)
    spans[last] = data_bytes - last.offset
    needed = _fewest_bytes(last, spans) if last.type_number in unknown else _known_size(last)
    if spans[last] < needed:
        raise CutShortError("its last tensor does not end")
    tensors = []
    for entry in entries:
        is_known = entry.type_number not in unknown
        name = _known_types()[entry.type_number].name if is_known else f"type {entry.type_number}"
        size = _known_size(entry) if is_known else spans[entry]
        tensors.append(Tensor(entry.name, name, entry.rows * entry.row_length, size))
    return tensors


def _fewest_bytes(last: _Entry, spans: dict[_Entry, int]) -> float:
    """Return a lower bound on the size of a last tensor of unknown type, from others like it."""
    row_bytes = {
        entry.row_length: span // entry.rows
        for entry, span in sorted(spans.items(), key=lambda pair: pair[0].rows)
        if entry.type_number == last.type_number and entry != last and entry.rows * entry.row_length
    }
    if last.row_length in row_bytes:
        return last.rows * row_bytes[last.row_length]
    # With nothing to compare it to, a type is taken to need at least one bit for each weight.
    weight_bytes = min((size / length for length, size in row_bytes.items()), default=1 / 8)
    return _ROW_SCALE_ALLOWANCE * weight_bytes * last.rows * last.row_length
