"""Reading text, JSON and TOML as people save them, writing files atomically, and hashing."""

import hashlib
import json
import logging
import math
import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.base.units import size_text

log = logging.getLogger(__name__)
_ESCAPES = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
_TOO_DEEP = f"it is nested past the limit of {limits.NESTING} levels"
CHECK_PATH = "Check the path: letter case counts, and folders are separated by /."
_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode
# By default charset-normalizer also scores how natural a text looks, and then takes valid UTF-8
# with much punctuation, such as code, for Windows-1252. That would change a user's prompt.
_DECODING: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "cp1252"],
    "steps": 1,
    "chunk_size": 1,
    "threshold": math.inf,
    "preemptive_behaviour": False,
}
# tomllib's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[{{,\[])[ \t]*+(?:{_KEY_PART}){{{limits.NESTING}}}")
_TOML_MISTAKES = {
    "[\u201c\u201d\u2018\u2019]": "The line has curly quotes; type straight ones.",
    "[\xa0\u200b\u202f\ufeff]": "The line has a no-break or invisible space; type it again.",
    "^```": "The line is a Markdown fence; remove it and the closing one.",
    "\0": "The file is UTF-16 without a byte order mark; save it as UTF-8.",
    "\r(?!$)": "The file's lines end in a bare CR; save it with LF or CRLF.",
    r'"[^"]*\\': "In double quotes a backslash is special; write a path with /.",
    r"= *(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
}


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


def replace_lone_surrogates(text: str) -> str:
    """Replace each lone surrogate escape in JSON, which UTF-8 cannot store, keeping the length."""
    return _ESCAPES.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)


def read_json(path: Path) -> Any:
    try:
        return json.loads(replace_lone_surrogates(read_text(path, limits.JSON_BYTES)))
    except RecursionError as error:
        raise BadInputError(f"{path}: {_TOO_DEEP}. Is it the right file?") from error
    except ValueError as error:
        raise BadInputError(f"{path}: not valid JSON: {error}. Is the file whole?") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file so that a crash leaves its old content or the new, but never a part."""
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


def without_escapes(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, and raise ValueError if it is invalid or nested too deeply."""
    with suppress(RecursionError):
        if not _DEEP_KEY.search(text) and _depth(data := tomllib.loads(text)) <= limits.NESTING:
            return data
    raise ValueError(_TOO_DEEP)


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return parse_toml(text)
    except ValueError as error:
        raise BadInputError(f"{path}: not valid TOML: {error}. {_cause(text, error)}") from error


def _cause(text: str, error: ValueError) -> str:
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    causes = (cause for pattern, cause in _TOML_MISTAKES.items() if re.search(pattern, line))
    return next(causes, "Fix it.")
