"""The models of a manifest, which are located without a download and fetched if needed."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from benchlock import cache
from benchlock.base import shipped
from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.files import read_text, write_atomically
from benchlock.base.units import size_text
from benchlock.builds import steps, work
from benchlock.manifest import quants, withheld
from benchlock.manifest.document import Document
from benchlock.manifest.model_source import BEST, Lock, Locked, ModelSource, key_of
from benchlock.models import chat_template, convert, ollama_tags
from benchlock.models.download import UnreachableError
from benchlock.models.origin import Origin, Piece, config_at, weights_at
from benchlock.models.shape import shape_of
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.records.weights import Conversion, File, Shape, Weights, joint_sha256

log = logging.getLogger(__name__)
Fetched = tuple[Weights, dict[str, Path]]
"""The weights, and the path of each of their files by its hash."""
# Hugging Face lists this as a gated file's hash. Earlier releases pinned it for a split GGUF.
_MASK = "*" * 64
_ADVICE = {
    "the lock": "or run `benchlock lock` again if these are meant",
    "the manifest": 'or change "sha256" if these are meant',
    "the bundle": "and name their folder with --search",
}


@contextmanager
def _errors_at(where: str) -> Iterator[None]:
    try:
        yield
    except BenchlockError as error:
        raise type(error)(f"{where}: {error}") from error


def _where(document: Document, name: str) -> str:
    """Return how errors name a model, with the manifest only if the user can edit it there."""
    models = document.manifest.models
    is_written = any(name in (key, *source.by_quant(key)) for key, source in models.items())
    if is_written and not document.path.is_relative_to(shipped.MANIFESTS):
        return f"{document.path}, models.{name}"
    return f'Model "{name}"'


def _origin(document: Document, source: ModelSource, locked: Locked | None, folder: Path) -> Origin:
    if source.hub:
        from benchlock.models import hub  # This import is slow, and local models do not need it.

        revision = (locked and locked.revision) or source.revision or "main"
        return hub.locate(source, source.hub, revision, folder, locked)
    if not source.path:
        pinned = (locked.source_sha256 or locked.sha256) if locked else source.sha256
        return ollama_tags.locate(source.names, folder, pinned)
    path = document.resolve(source.path)
    if not path.exists() and (folder / source.path).exists():
        path = folder / source.path
    if source.config_only:
        return config_at(path)
    return weights_at(path, unconverted=source.format == "safetensors")


@dataclass(frozen=True)
class Model:
    """A model whose files have been located, and which can be inspected before it is fetched."""

    where: str
    """The words that begin an error about this model."""
    source: ModelSource
    origin: Origin
    locked: Locked | None
    folder: Path
    """The folder for downloads and conversions."""
    is_draft: bool
    """Whether the model only drafts for other models, and so may be a draft head."""
    locked_by: str = "the lock"
    tools: BuildInputs = field(default_factory=lambda: convert.shipped_locks({}))
    needs_chat_format: bool = False

    @classmethod
    def locate(
        cls, document: Document, name: str, source: ModelSource, locked: Locked | None, folder: Path
    ) -> Self:
        """Find a model's files, and refuse it now if it is already clear that `fetch` would."""
        where = _where(document, name)
        is_draft = name not in document.manifest.measured_models
        with _errors_at(where):
            origin = _origin(document, source, locked, folder)
            return cls(where, source, origin, locked, folder, is_draft).validate()

    @classmethod
    def again(
        cls,
        document: Document,
        name: str,
        source: ModelSource,
        weights: Weights,
        origin: Origin | None,
        folder: Path,
    ) -> Self:
        """Locate the weights of an earlier run, at `origin` or else where that run got them."""
        where = f"{document.path}, models.{name}"
        is_draft = name not in document.manifest.measured_models
        locked = lock_entry(weights)
        tools = convert.shipped_locks(weights.conversion.tools if weights.conversion else {})
        if source.path and not origin:
            files = weights.conversion.source_files if weights.conversion else weights.files
            what = "file"
            if largest := max(files, key=lambda file: file.size, default=None):
                what = f"{largest.name} ({size_text(largest.size)}, SHA-256 {largest.sha256})"
            raise BadInputError(
                f"{where}: the publisher's own {what} was not found. "
                "Name a folder that holds it with --search."
            )
        with _errors_at(where):
            origin = origin or _origin(document, source, locked, folder)
            model = cls(where, source, origin, locked, folder, is_draft, "the bundle", tools)
            return model.validate()

    @property
    def needs_no_conversion(self) -> bool:
        """Whether the names of the files already show that they need no conversion."""
        if self._is_unconverted or self.origin.is_safetensors:
            return self._is_unconverted
        quant = self.source.quant
        # Without "file", a repository's GGUF was chosen because it has this quant.
        if not quant or quant == BEST or (self.source.hub and not self.source.file):
            return True
        return quants.has_quant(self.origin.pieces[0].name, quant)

    @property
    def _is_unconverted(self) -> bool:
        source = self.source
        return source.is_apr_file or source.config_only or source.format == "safetensors"

    def shape(self) -> Shape | None:
        """Return the shape of the GGUF before any quantizing, or None if no header can be read."""
        with _errors_at(self.where):
            return self._shape()

    def _shape(self) -> Shape | None:
        if not self._is_unconverted and not self.origin.is_safetensors:
            with suppress(UnreachableError):
                return shape_of(self.origin.pieces, self.is_draft)
        return None

    def needs_newer_ollama(self, version: str | None) -> str | None:
        """Return why this version of Ollama cannot run the model's tag, or None if it may."""
        return ollama_tags.unmet_requirement(self.origin, version) if self.source.ollama else None

    def _target_quant(self) -> str | None:
        """Return the quant that the files must be converted to, or None if they run as they are."""
        if self.needs_no_conversion:
            return None
        if self.origin.is_safetensors:
            return convert.checked_quant(self.source.quant)
        wanted = str(self.source.quant).upper()
        if not (shape := self._shape()):
            return wanted  # The header will settle this after the download.
        if shape.quant == quants.quant_in(wanted):
            return None
        if shape.quant not in convert.UNQUANTIZED:
            raise BadInputError(
                f"the weights are already {shape.quant}, and quantizing twice, to {wanted}, would "
                "spoil them. Name a repository, safetensors or an F16 or BF16 GGUF to make quants "
                "from, or measure this file as it is, with no quant set."
            )
        return convert.checked_quant(wanted)

    def validate(self) -> Self:
        """Return the model, after raising any error that shows without a download or conversion."""
        pieces = self.origin.pieces
        is_safetensors = self.origin.is_safetensors or self.source.config_only
        if self.source.format == "safetensors" and not is_safetensors:
            raise BadInputError('these weights are not safetensors. Remove "format".')
        # The headers come first, so that a file that was cut short is not called another model.
        for piece in pieces:
            piece.check_safetensors()
        if all(piece.is_on_disk for piece in pieces):
            self._shape()
        expect = self._expect_source if self._target_quant() else self._expect_weights
        if self.locked or self.source.sha256:
            hashes = [p.sha256 or ("" if p.url else cache.sha256(p.path)) for p in pieces]
            if all(hashes):
                expect(joint_sha256(hashes))
        return self

    def conversion(self) -> str | None:
        """Return the quant that is still to be made, or None if there is none or it is cached."""
        quant = self._target_quant()
        if not quant or self.origin.missing_bytes:
            return quant
        hashes = [cache.sha256(piece.path) for piece in self.origin.pieces]
        is_safetensors = self.origin.is_safetensors
        made = convert.product_path(hashes, is_safetensors, quant, self.tools, self.folder)
        return None if cache.is_made(made.parent) else quant

    def lock_entry(self) -> Locked:
        """Return the model's entry in a lock, without a download if its publisher lists hashes."""
        listed = [piece.sha256 for piece in self.origin.pieces if piece.sha256 and piece.url]
        if self.needs_no_conversion and len(listed) == len(self.origin.pieces):
            return Locked(revision=self.origin.revision, sha256=joint_sha256(listed))
        return lock_entry(self.fetch()[0])

    def fetch(self) -> Fetched:
        """Download, convert and verify the weights. A conversion to APR is left to apr itself."""
        with _errors_at(self.where):
            if size := self.origin.missing_bytes:
                cache.require_space(self.folder, size, "the download")
                remote = self.source.hub or self.source.ollama
                log.info("Downloading %s (%s)", remote, size_text(size))
            files, conversion = self._convert({p.fetch(): p.path for p in self.origin.pieces})
            sha256 = joint_sha256([file.sha256 for file in files])
            pieces = [Piece.local(file.name, path) for file, path in files.items()]
            shape = None if self._is_unconverted else shape_of(pieces, self.is_draft)
            self._expect_weights(sha256)
            companions = {piece.fetch(): piece.path for piece in self.origin.companions}
            weights = Weights(
                source=key_of(self.source),
                revision=self.origin.revision,
                format=self.source.given_as if self._is_unconverted else "gguf",
                family=self.source.family,
                sha256=sha256,
                files=list(files),
                companions=list(companions),
                conversion=conversion,
                shape=shape,
                chat=chat_template.format_of(pieces[0].path) if self.needs_chat_format else None,
            )
        cache.note_place(sha256, pieces[0].path)
        return weights, {file.sha256: path.resolve() for file, path in (files | companions).items()}

    def _convert(self, files: dict[File, Path]) -> tuple[dict[File, Path], Conversion | None]:
        if not (quant := self._target_quant()):
            return files, None
        safetensors = self.origin.is_safetensors
        sha256 = joint_sha256([file.sha256 for file in files])
        self._expect_source(sha256)
        product = convert.to_gguf(files, safetensors, quant, self.tools, self.folder)
        tools = convert.tool_versions(safetensors, quant, self.tools)
        conversion = Conversion(source_files=list(files), source_sha256=sha256, tools=tools)
        return {Piece.local(product.name, product).fetch(): product}, conversion

    def _expect_source(self, sha256: str) -> None:
        _expect(sha256, self.locked.source_sha256 if self.locked else None, self.locked_by)

    def _expect_weights(self, sha256: str) -> None:
        if self.locked and self.locked.sha256 == joint_sha256([_MASK] * len(self.origin.pieces)):
            raise BadInputError(
                "the lock was made without access to this gated model, and has no true hash. "
                "Run `benchlock lock` again."
            )
        _expect(sha256, self.source.sha256, "the manifest")
        _expect(sha256, self.locked.sha256 if self.locked else None, self.locked_by)


def _expect(sha256: str, wanted: str | None, wanted_by: str) -> None:
    if wanted and sha256 != wanted:
        raise BadInputError(
            f"the SHA-256 is {sha256}, but {wanted_by} asks for {wanted}. "
            f"Get the right weights, {_ADVICE[wanted_by]}."
        )


def downloads(models: Iterable[Model]) -> list[work.Work]:
    """List what these models need to download. A shared file or converter counts once."""
    files = defaultdict[str, dict[Path, int]](dict)
    tools = []
    for model in models:
        origin = model.origin
        missing = {piece.path: piece.missing_bytes for piece in origin.pieces + origin.companions}
        files[str(model.source.hub or model.source.ollama)] |= missing
        if quant := model.conversion():
            tools += steps.todo(convert.locks_for(origin.is_safetensors, quant), model.tools)
    weights = [work.downloading(name, sum(sizes.values())) for name, sizes in files.items()]
    return [item for item in (*weights, *dict.fromkeys(tools)) if item.bytes]


def lock_entry(weights: Weights) -> Locked:
    """Return the entry in a lock that pins these weights."""
    source = weights.conversion.source_sha256 if weights.conversion else None
    if source and weights.format == "apr":
        return Locked(revision=weights.revision, sha256=source)  # The output of apr is not pinned.
    return Locked(revision=weights.revision, sha256=weights.sha256, source_sha256=source)


def write_lock(document: Document, folder: Path) -> Lock:
    """Write a lock that pins every model of a manifest, including those of one card or host."""
    path = document.lock_path
    # A damaged lock is written again, but another program's file of the same name is not.
    text = read_text(path).strip() if path.exists() else ""
    if text and not re.search(r"(?m)^schema *= *\d", text):
        raise BadInputError(
            f"{path} is not a benchlock lock, so it is not replaced. "
            "Move it, or rename the manifest."
        )
    variants = [
        document.variant([]),
        *(document.variant([name]) for name in document.manifest.hardware),
        *(document.variant([], host=name) for name in document.manifest.hosts),
    ]
    sources = {
        key_of(source): (name, source)
        for variant in variants
        for name, source in variant.models.items()
        if not source.served_as
    }
    entries = {}
    for key, (name, source) in sources.items():
        # The manifest that a run saved has marks for its folders, and its lock keeps them.
        local = source.model_copy(update={"path": withheld.filled(source.path)})
        entries[key] = Model.locate(document, name, local, None, folder).lock_entry()
    lock = Lock(schema=1, models=entries)
    write_atomically(path.resolve(), lock.text())
    return lock
