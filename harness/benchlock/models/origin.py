"""The files of a model, and the ways to find them on this machine: by path and by hash."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

from benchlock import cache
from benchlock.base.errors import BadInputError, nearest
from benchlock.base.files import CHECK_PATH
from benchlock.base.units import MIB
from benchlock.models import download, gguf_header
from benchlock.records.weights import File, Weights

CONFIG = "config.json"
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# The converter reads these files besides the weights.
_CONVERTER_INPUTS = set(
    "config.json generation_config.json tokenizer.json tokenizer.model tokenizer_config.json "
    "special_tokens_map.json added_tokens.json".split()
)
# These also count towards the hash of unconverted safetensors. Changing the set breaks locks.
_SERVER_INPUTS = {"model.safetensors.index.json", "chat_template.jinja", "vocab.json", "merges.txt"}
# The largest tokenizers in use take about half of this.
_MAX_SIDE_FILE_BYTES = 64 * MIB
# No engine needs hidden files, subfolders, documents, data, keys or weights in a second format.
_NOT_A_SIDE_FILE = re.compile(
    r"(?i)^\.|/|^[^.]*$|\.(md|pdf|png|jpe?g|gif|svg|webp|mp4|wav|ipynb|log|toml|lock"
    r"|jsonl|csv|parquet|zip|gz|pem|key|pub"
    r"|safetensors|gguf|bin|pth?|ckpt|h5|msgpack|onnx)$"
)
# The safetensors format allows a little less than this.
_MAX_SAFETENSORS_HEADER_BYTES = 100 * MIB


@dataclass(frozen=True)
class Piece:
    """One file of a model, which may not have been downloaded yet."""

    name: str
    size: int
    path: Path
    """The path where the file is, or will be after its download."""
    sha256: str | None = None
    """The hash that the file's publisher lists."""
    url: str | None = None
    """The address to download it from. The user's own files have none, and are only ever read."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def local(cls, name: str, path: Path, sha256: str | None = None) -> "Piece":
        return cls(name, path.stat().st_size, path, sha256)

    @property
    def missing_bytes(self) -> int:
        return max(0, self.size - download.bytes_done(self.path))

    @property
    def is_on_disk(self) -> bool:
        return not self.url or download.is_whole(self.path, self.size)

    @property
    def place(self) -> str:
        """The path or URL that a message about the file's content should name."""
        return str(self.path if self.is_on_disk else self.url)

    @property
    def identity(self) -> str:
        """A cache key that changes with the file's content, and needs no hashing."""
        if not self.is_on_disk:
            return self.sha256 or self.place
        status = self.path.stat()
        return f"{self.path.resolve()} {status.st_ino} {status.st_size} {status.st_ctime_ns}"

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the start of the file, on the disk if it is there and otherwise on its server."""
        if self.url and not self.is_on_disk:
            with download.start_of(self.url, self.headers, gguf_header.MAX_HEADER_BYTES) as stream:
                yield stream
        else:
            with self.path.open("rb") as file:
                yield file

    def gguf_header(self) -> gguf_header.Header:
        """Read the file's GGUF header, and refuse a file on the disk that is not a whole GGUF."""
        try:
            with self.open() as stream:
                return gguf_header.read(stream, self.size)
        except gguf_header.VersionError as error:
            raise BadInputError(
                f"{self.place} cannot be read: {error}. Use another GGUF of this model."
            ) from error
        except gguf_header.HeaderError as error:
            if not self.is_on_disk:
                raise download.UnreachableError(f"{self.url}: {error}.") from error
            is_cut = isinstance(error, gguf_header.CutShortError)
            cause = f"it was cut short, at {self.size:,} bytes" if is_cut else error
            raise BadInputError(
                f"{self.path} is not a whole GGUF file ({cause}). Download or convert it again."
            ) from error

    def check_safetensors(self) -> None:
        """Refuse a safetensors file of the user's that is shorter than its header says."""
        if self.url or not self.name.endswith(".safetensors"):
            return
        with self.open() as file:
            length = int.from_bytes(file.read(8), "little")
            if not 0 < length <= _MAX_SAFETENSORS_HEADER_BYTES:
                return  # It is not safetensors at all, which the engine will report.
            size = 8 + length
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                tensors = json.loads(file.read(length))
                tensors.pop("__metadata__", None)
                size += max(tensor["data_offsets"][1] for tensor in tensors.values())
        if self.size < size:
            raise cut_short(self.path, size)

    def fetch(self) -> File:
        """Download the file if it is missing, and check it against its publisher's hash."""
        if self.url and not self.is_on_disk:
            download.download(self.url, self.headers, self.path, self.size)
        sha256 = cache.sha256(self.path)
        if self.sha256 and sha256 != self.sha256:
            if self.url:
                self.path.unlink()
            advice = "It was removed; repeat the command." if self.url else "Download it again."
            raise BadInputError(
                f"{self.path}: its SHA-256 is {sha256}, but its publisher lists "
                f"{self.sha256}. {advice}"
            )
        return File(name=self.name, size=self.path.stat().st_size, sha256=sha256)


@dataclass(frozen=True)
class Origin:
    """All the files of one model."""

    pieces: list[Piece]
    """The files whose joint hash identifies the model."""
    revision: str | None = None
    companions: list[Piece] = field(default_factory=list)
    """The other files that an engine gets: an Ollama tag's layers, or a folder's small files."""

    @property
    def is_safetensors(self) -> bool:
        return any(piece.name.endswith(".safetensors") for piece in self.pieces)

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def missing_bytes(self) -> int:
        return sum(piece.missing_bytes for piece in self.pieces + self.companions)


def cut_short(path: Path, size: int, advice: str = "Download it again.") -> BadInputError:
    """Return the error for a file that should have `size` bytes and has fewer."""
    return BadInputError(
        f"{path} was cut short: it has {path.stat().st_size:,} of {size:,} bytes. {advice}"
    )


def parts_of(name: str) -> list[str]:
    """Return the names of all parts of a split GGUF, given any one. Other files have one part."""
    if split := _SPLIT.fullmatch(name):
        return [f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf" for part in range(int(split[2]))]
    return [name]


def safetensors_among(names: list[str], unconverted: bool) -> list[str]:
    """Return the files that make up a safetensors model, or none if it lacks weights or config."""
    weights = [name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if not weights or CONFIG not in names:
        return []
    wanted = _CONVERTER_INPUTS | _SERVER_INPUTS if unconverted else _CONVERTER_INPUTS
    return sorted([*weights, *wanted.intersection(names)])


def side_files(sizes: Mapping[str, int]) -> list[str]:
    """Return the other small files of a safetensors model, such as its processor's config.

    vLLM and SGLang stop without them on many models, even for text, and each model has its own.
    """
    small = {name for name, size in sizes.items() if size <= _MAX_SIDE_FILE_BYTES}
    others = small - _CONVERTER_INPUTS - _SERVER_INPUTS
    return sorted(name for name in others if not _NOT_A_SIDE_FILE.search(name))


def config_at(path: Path) -> Origin:
    """Return a model that is only its config.json, given that file or its folder."""
    file = path / CONFIG if path.is_dir() else path
    if not file.is_file() or file.suffix.lower() != ".json":
        raise BadInputError(f"{file} is not a model's {CONFIG}. Name one, or its folder.")
    return Origin([Piece.local(CONFIG, file)])


def weights_at(path: Path, unconverted: bool) -> Origin:
    """Return the model at a path, which is a GGUF, an APR file or a folder of safetensors."""
    if path.suffix == ".safetensors" and path.is_file():
        path = path.parent
    if path.is_dir():
        sizes = {file.name: file.stat().st_size for file in path.iterdir() if file.is_file()}
        if not (names := safetensors_among(list(sizes), unconverted)):
            raise BadInputError(
                f"{path} has no config.json with model*.safetensors. "
                "Name a folder that has them, or one GGUF file."
            )
        return Origin(
            [Piece.local(name, path / name) for name in names],
            companions=[Piece.local(n, path / n) for n in side_files(sizes) if unconverted],
        )
    parts = [path.with_name(name) for name in parts_of(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        others = [file.name for file in path.parent.glob("*.gguf") if file not in parts]
        advice = nearest(missing.name, others) if others else CHECK_PATH
        raise BadInputError(f"{missing} does not exist. {advice}")
    return Origin([Piece.local(part.name, part) for part in parts])


class Search:
    """A search for an earlier run's weights by their hashes, in the places that --search names."""

    def __init__(self, places: Sequence[Path]) -> None:
        self._places = [place.expanduser() for place in places]
        for place in self._places:
            if not place.exists():
                raise BadInputError(f"--search {place}: it does not exist. Check the path.")

    @cached_property
    def _by_size(self) -> dict[int, list[Path]]:
        """The readable files by their size, so that only those of the right size are hashed."""
        files = defaultdict(list)
        for place in self._places:
            inside = (Path(at, name) for at, _, names in os.walk(place) for name in sorted(names))
            for path in (place, *inside):
                if os.access(path, os.R_OK) and path.is_file():
                    files[path.stat().st_size].append(path)
        return files

    def _pieces(self, files: Sequence[File]) -> list[Piece]:
        """Find all of these files by their hashes, or return an empty list if any is missing."""
        pieces = []
        for file in files:
            same_size = self._by_size.get(file.size, ())
            if not (path := next((p for p in same_size if cache.sha256(p) == file.sha256), None)):
                return []
            pieces.append(Piece.local(Path(file.name).name, path))
        return pieces

    def origin(self, weights: Weights, needs_companions: bool) -> Origin | None:
        """Find the weights themselves, or else the files that they were made from."""
        sources = weights.conversion.source_files if weights.conversion else []
        # The output of apr is not pinned, so it is always made again.
        made = [] if sources and weights.format == "apr" else self._pieces(weights.files)
        pieces = made or self._pieces(sources)
        companions = self._pieces(weights.companions)
        if weights.format == "safetensors":
            # All of a repository's small files are needed, but a publisher's folder may have had
            # unrelated ones.
            needs_companions = weights.source.startswith("hub:")
            if not needs_companions:
                companions = [p for file in weights.companions for p in self._pieces([file])]
        if not pieces or (needs_companions and weights.companions and not companions):
            return None
        return Origin(pieces, weights.revision, companions)
