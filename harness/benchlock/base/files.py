"""Reading files that people save, and writing files that survive a crash."""

import hashlib
import json
import logging
import math
import os
import re
from pathlib import Path
from typing import Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.base.units import size_text

_ESCAPES = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
TOO_DEEP = f"it is nested past the limit of {limits.NESTING} levels"
CHECK_PATH = "Check the path: letter case counts, and folders are separated by /."
_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode
# By default the library also scores how natural a text looks, and it then takes valid UTF-8 with
# much punctuation, such as code or a table, for Windows-1252. That would change a user's prompt.
_DECODING: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "cp1252"],
    "steps": 1,
    "chunk_size": 1,
    "threshold": math.inf,
    "preemptive_behaviour": False,
}
log = logging.getLogger(__name__)


def read_text(path: Path, limit: int = limits.TYPED_BYTES) -> str:
    """Return the text of a file in UTF-8, UTF-16 with a byte order mark, or Windows-1252."""
    from charset_normalizer import from_bytes  # Processes that only write files may lack it.

    try:
        # A pipe reports a size of 0, so it is read until it passes the limit.
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > limit else file.read(size or limit + 1)
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}. {CHECK_PATH}") from error
    if max(size, len(data)) > limit:
        raise BadInputError(
            f"{path} is past the limit of {size_text(limit)}. Is it the right file?"
        )
    if (text := from_bytes(data, **_DECODING).best()) is None:
        raise BadInputError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    if text.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252 (Western European).", path)
    return str(text)


def without_halves(text: str) -> str:
    """Replace each lone surrogate escape in JSON, which UTF-8 cannot store, keeping the length."""
    return _ESCAPES.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)


def read_json(path: Path) -> Any:
    try:
        return json.loads(without_halves(read_text(path, limits.JSON_BYTES)))
    except RecursionError as error:
        raise BadInputError(f"{path}: {TOO_DEEP}. Is it the right file?") from error
    except ValueError as error:
        raise BadInputError(f"{path}: not valid JSON: {error}. Is the file whole?") from error


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file atomically, so that a crash leaves its old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def sha256_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of(value: object) -> str:
    """Return the hash of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(_sorted_json(value).encode()).hexdigest()
