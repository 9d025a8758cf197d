"""Reading files that people save, and writing files that survive a crash."""

import codecs
import hashlib
import json
import os
import tomllib
from pathlib import Path
from typing import Any

from benchlock.spec.errors import BadInputError


def read_text(path: Path, fallback: str | None = None) -> str:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        if fallback:
            return data.decode(fallback)
        raise BadInputError(
            f"{path}: byte {error.start} is not UTF-8 text. Save the file as UTF-8."
        ) from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInputError(f"{path}: not valid TOML: {error}. Mend that line.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path}: not valid JSON: {error}. Is the file whole?") from error


def write_whole(path: Path, content: str | bytes) -> None:
    """After a crash or on a full disk, `path` holds its old content or the new, never a part."""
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
    """The hash of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
