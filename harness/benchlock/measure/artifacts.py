"""Collects the traces and profiles that an engine wrote during one launch."""

import shutil
from pathlib import Path

from benchlock.base.units import MIB
from benchlock.records.redaction import Redactor

# A larger file is copied as it is.
MAX_REDACTED_BYTES = 256 * MIB

Snapshot = dict[Path, tuple[int, int]]


def snapshot(folder: Path, patterns: list[str]) -> Snapshot:
    """Return the modification time and the size of each file that matches a pattern."""
    matches = (path for pattern in patterns for path in folder.glob(pattern))
    # The weights are there as links.
    files = (path for path in matches if path.is_file() and not path.is_symlink())
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def collect(
    folder: Path, patterns: list[str], before: Snapshot, into: Path, redactor: Redactor
) -> list[Path]:
    """Copy the files that are new or changed since the snapshot, and return the copies."""
    copies = []
    for path, state in sorted(snapshot(folder, patterns).items()):
        # The run folder may be inside the engine's own.
        if before.get(path) == state or path.is_relative_to(into.parents[1]):
            continue
        copy = into / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if (text := _text_of(path)) is None:
            shutil.copyfile(path, copy)
        else:
            copy.write_bytes(redactor.prose(text).encode())
        copies.append(copy)
    return copies


def _text_of(path: Path) -> str | None:
    if path.stat().st_size > MAX_REDACTED_BYTES:
        return None
    try:
        text = path.read_bytes().decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
