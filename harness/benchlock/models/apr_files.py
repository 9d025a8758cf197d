"""The conversion of a GGUF to an APR file, which only apr can do."""

import logging
from collections.abc import Callable
from pathlib import Path

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import sha256_of
from benchlock.builds.steps import Command
from benchlock.cache import cache
from benchlock.models.origin import Piece
from benchlock.records.weights import Conversion, Weights
from benchlock.runtimes.runtime import Installed

log = logging.getLogger(__name__)
# apr stores as F32 the tensor types that it has no kernels for.
SPACE_FACTOR = 8


def converted(
    weights: Weights, source: Path, apr: Installed, call: Callable[[Command], None], models: Path
) -> tuple[Weights, dict[str, Path]]:
    """Convert a GGUF with `apr import`, unless that is cached, and return the new weights."""

    def make(folder: Path) -> None:
        log.info("Converting %s to APR", weights.source)
        cache.require_space(folder, SPACE_FACTOR * weights.size, "converting")
        (folder / "model.gguf").symlink_to(source)
        program = (apr.site.programs or Path()) / "apr"
        words = [str(program), "import", "model.gguf", "--output", "model.apr"]
        try:
            call(Command(words, "apr import", folder, reads=[source]))
        except MissingRequirementError as error:
            raise BadInputError(f"{weights.source}: {error}") from error
        (folder / "model.gguf").unlink()

    key = sha256_of([weights.sha256, apr.build.binaries])
    path = cache.made(models / "converted" / key[:16], make) / "model.apr"
    file = Piece.local(path.name, path).fetch()
    conversion = Conversion(
        source_files=weights.files,
        source_sha256=weights.sha256,
        tools={"apr": apr.build.version or f"sha256:{next(iter(apr.build.binaries.values()))}"},
    )
    new = {"format": "apr", "sha256": file.sha256, "files": [file], "conversion": conversion}
    return weights.model_copy(update=new | {"companions": [], "shape": None}), {file.sha256: path}
