"""The search for weights among the user's own files, by their hashes and not their names."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from benchlock.base.errors import BadInputError
from benchlock.cache import cache
from benchlock.models.origin import Origin, Piece
from benchlock.records.weights import File, Weights


class Search:
    """The files and folders that were named with --search."""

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
        """Return a piece for every one of these files, or nothing if any is missing."""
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
            # A repository has all the small files. A publisher's own folder may have had strays.
            needs_companions = weights.source.startswith("hub:")
            if not needs_companions:
                companions = [p for file in weights.companions for p in self._pieces([file])]
        if not pieces or (needs_companions and weights.companions and not companions):
            return None
        return Origin(pieces, weights.revision, companions)
