"""One model of a manifest: found first, without a download, and fetched only if a cell needs it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.units import size_text
from benchlock.builds import steps, work
from benchlock.cache import cache
from benchlock.manifest.document import Document
from benchlock.manifest.lock import Locked, key_of
from benchlock.manifest.model_source import BEST, ModelSource
from benchlock.models import chat_template, convert, ollama_tags
from benchlock.models.origin import Origin, Piece, config_at, weights_at
from benchlock.models.shape import shape_of
from benchlock.recipes.build_inputs import TODAY, BuildInputs
from benchlock.records.weights import Conversion, File, Weights, joint_sha256

log = logging.getLogger(__name__)
Fetched = tuple[Weights, dict[str, Path]]
"""The weights, and where each of their files is, by hash."""
# What Hugging Face lists for a gated file's hash. Earlier releases pinned it for a split GGUF.
MASK = "*" * 64
_FIX = {
    "the lock": "or run `benchlock lock` again if these are meant",
    "the manifest": 'or change "sha256" if these are meant',
    "the bundle": "and name their folder with --search",
}


@contextmanager
def _about(where: str) -> Iterator[None]:
    try:
        yield
    except BenchlockError as error:
        raise type(error)(f"{where}: {error}") from error


def _sha256(files: dict[File, Path]) -> str:
    return joint_sha256([file.sha256 for file in files])


@dataclass(frozen=True)
class Model:
    where: str
    source: ModelSource
    origin: Origin
    locked: Locked | None
    folder: Path
    locked_by: str = "the lock"
    tools: BuildInputs = TODAY
    needs_chat_format: bool = False

    @classmethod
    def locate(
        cls, document: Document, name: str, source: ModelSource, locked: Locked | None, folder: Path
    ) -> Self:
        where = f"{document.path}, models.{name}"
        with _about(where):
            if source.hub:
                from benchlock.models import hub

                revision = (locked and locked.revision) or source.revision or "main"
                pinned = locked.sha256 if locked else None
                origin = hub.locate(source, source.hub, revision, folder, pinned)
            elif source.path:
                path = document.resolve(source.path)
                elsewhere = folder / source.path
                path = elsewhere if elsewhere.exists() and not path.exists() else path
                as_they_are = source.format == "safetensors"
                origin = config_at(path) if source.config_only else weights_at(path, as_they_are)
            else:
                origin = ollama_tags.locate(source.names, folder)
            if source.format == "safetensors" and not (origin.is_safetensors or source.config_only):
                raise BadInputError('these are no safetensors. Remove "format".')
            if origin.is_safetensors:
                convert.checked_quant(source.quant)
        return cls(where, source, origin, locked, folder)

    @classmethod
    def again(
        cls,
        document: Document,
        name: str,
        source: ModelSource,
        weights: Weights,
        found: Origin | None,
        folder: Path,
    ) -> Self:
        """A bundle's weights: those that were found by hash, or else from their source."""
        where, locked = f"{document.path}, models.{name}", lock_entry(weights)
        tools = convert.of_versions(weights.conversion.tools if weights.conversion else {})
        if found:
            return cls(where, source, found, locked, folder, "the bundle", tools)
        if source.path:
            files = weights.conversion.source_files if weights.conversion else weights.files
            what = "its file"
            if largest := max(files, key=lambda file: file.size, default=None):
                what = f"{largest.name} ({size_text(largest.size)}, SHA-256 {largest.sha256})"
            raise BadInputError(
                f"{where}: the publisher's own {what} was not found. "
                "Name a folder that holds it with --search."
            )
        located = cls.locate(document, name, source, locked, folder)
        return replace(located, locked_by="the bundle", tools=tools)

    @property
    def is_ready_made(self) -> bool:
        """Whether the files that were found are surely the ones that will run."""
        quant, name = self.source.quant, self.origin.pieces[0].name
        named = (
            not quant
            or quant == BEST
            or re.search(rf"(?i)(?<![a-z0-9]){re.escape(quant)}([.-]|_imat)", name)
        )
        return self._is_unconverted or (not self.origin.is_safetensors and bool(named))

    @property
    def _is_unconverted(self) -> bool:
        return self.source.is_apr_file or self.source.format == "safetensors"

    def conversion(self) -> str | None:
        """The quant that is still to be made. Files that are yet to come are taken to need it."""
        if self.is_ready_made:
            return None
        pieces, safetensors = self.origin.pieces, self.origin.is_safetensors
        # What is wrong with the files or the quant is said when they are fetched.
        with suppress(BadInputError):
            quant = convert.checked_quant(self.source.quant)
            if self.origin.missing_bytes:
                return quant
            hashes = [cache.sha256(piece.path) for piece in pieces]
            paths = [piece.path for piece in pieces]
            if not safetensors and shape_of(paths, joint_sha256(hashes)).quant == quant:
                return None
            made = convert.product(hashes, safetensors, quant, self.tools, self.folder)
            return None if cache.is_made(made.parent) else quant
        return None

    def _check_listed(self) -> str | None:
        """Checks the publisher's hash of a ready GGUF against the pinned one, before a download."""
        listed = [piece.sha256 for piece in self.origin.pieces if piece.sha256 and piece.url]
        if not self.is_ready_made or len(listed) < len(self.origin.pieces):
            return None
        self._expect_weights(joint_sha256(listed))
        return joint_sha256(listed)

    def lock_entry(self) -> Locked:
        with _about(self.where):
            if sha256 := self._check_listed():
                return Locked(revision=self.origin.revision, sha256=sha256)
        return lock_entry(self.fetch()[0])

    def fetch(self) -> Fetched:
        """What is to become an APR file comes as a GGUF: only apr can convert it."""
        with _about(self.where):
            self._check_listed()
            if size := self.origin.missing_bytes:
                cache.require_space(self.folder, size, "the download")
                remote = self.source.hub or self.source.ollama
                log.info("Downloading %s (%s)", remote, size_text(size))
            files, conversion = self._converted({p.fetch(): p.path for p in self.origin.pieces})
            sha256, paths = _sha256(files), list(files.values())
            # First, so that a file that was cut short is called that, and not another model.
            shape = None if self._is_unconverted else shape_of(paths, sha256)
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
                chat=chat_template.format_of(paths[0]) if self.needs_chat_format else None,
            )
        cache.note_place(sha256, paths[0])
        return weights, {file.sha256: path.resolve() for file, path in (files | companions).items()}

    def _converted(self, files: dict[File, Path]) -> tuple[dict[File, Path], Conversion | None]:
        if self.is_ready_made:
            return files, None
        safetensors, sha256 = self.origin.is_safetensors, _sha256(files)
        if not safetensors:
            found = shape_of(list(files.values()), sha256).quant
            if found == str(self.source.quant).upper():
                return files, None
            if found not in convert.UNQUANTIZED:
                raise BadInputError(
                    f"the weights are {found}, not {self.source.quant}, and quantizing twice would "
                    'spoil them. Remove "quant" or name unquantized weights.'
                )
        self._expect(sha256, self.locked.source_sha256 if self.locked else None, self.locked_by)
        quant = convert.checked_quant(self.source.quant)
        product = convert.converted(files, safetensors, quant, self.tools, self.folder)
        tools = convert.tools(safetensors, quant, self.tools)
        conversion = Conversion(source_files=list(files), source_sha256=sha256, tools=tools)
        return {Piece.local(product.name, product).fetch(): product}, conversion

    def _expect_weights(self, found: str) -> None:
        masks = joint_sha256([MASK] * len(self.origin.pieces))
        if self.locked and self.locked.sha256 == masks:
            raise BadInputError(
                "the lock was made without access to this gated model, and has no true hash. "
                "Run `benchlock lock` again."
            )
        self._expect(found, self.source.sha256, "the manifest")
        self._expect(found, self.locked.sha256 if self.locked else None, self.locked_by)

    def _expect(self, found: str, wanted: str | None, by: str) -> None:
        if wanted and found != wanted:
            raise BadInputError(
                f"the SHA-256 is {found}, but {by} asks for {wanted}. "
                f"Get the right weights, {_FIX[by]}."
            )


def downloads(models: Iterable[Model]) -> list[work.Work]:
    """A file that several models share counts once, and so does a converter."""
    files, tools = defaultdict[str, dict[Path, int]](dict), []
    for model in models:
        origin, source = model.origin, model.source
        own = {piece.path: piece.missing_bytes for piece in origin.pieces + origin.companions}
        files[str(source.hub or source.ollama)] |= own
        if quant := model.conversion():
            tools += steps.todo(convert.locks_for(origin.is_safetensors, quant), model.tools)
    weights = [work.downloading(name, sum(each.values())) for name, each in files.items()]
    return [each for each in (*weights, *dict.fromkeys(tools)) if each.bytes]


def lock_entry(weights: Weights) -> Locked:
    source = weights.conversion.source_sha256 if weights.conversion else None
    if source and weights.format == "apr":
        return Locked(revision=weights.revision, sha256=source)  # apr's output is not pinned
    return Locked(revision=weights.revision, sha256=weights.sha256, source_sha256=source)
