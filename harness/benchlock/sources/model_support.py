"""Finds out whether a build of an engine knows a model's architecture and tensor types.

A name that a build lacks is certain to be rejected. One that it has does not prove that the model
loads, so these functions can only refuse.
"""

import mmap
import re
import tomllib
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from benchlock.base import shipped
from benchlock.builds.programs import Programs
from benchlock.records.weights import Shape

# Every llama.cpp since 2024 has this name, so it shows which file holds the list of names.
_OLD_ARCHITECTURE = "starcoder2"
# Ollama 0.30 is the first to run on llama-server.
_OLLAMA_WITH_MTP = (0, 30)


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((shipped.IMAGES / "architectures.toml").read_text(encoding="utf-8"))


def _refusal(kind: str, shape: Shape, lacking: Collection[str]) -> str | None:
    if shape.architecture in lacking:
        what = f"the architecture {shape.architecture}"
    elif types := [name for name in shape.tensor_types or () if name in lacking]:
        what = f"the tensor type {types[0]}"
    else:
        return None
    return f"this {kind} does not know {what}"


def refusal_by_pinned_commit(shape: Shape) -> str | None:
    """Return why the pinned commit of llama.cpp cannot load the model, or None if it may."""
    lacking = [name for name in shape.tensor_types or () if name.startswith("type ")]
    if shape.architecture not in _table()["architectures"]:
        lacking.append(shape.architecture)
    return _refusal("llama.cpp", shape, lacking)


def refusal_by_version(kind: str, version: str | None, shape: Shape) -> str | None:
    """Return why upstream's release of this version cannot load the model, or None if it may."""
    numbers = _numbers(version or "")
    if not any(numbers):
        return None
    listed = _table()["lacks"].get(kind, {})
    newer = [release for release in listed if numbers <= _numbers(release)]
    if newer and kind == "llama.cpp" and (reason := refusal_by_pinned_commit(shape)):
        return reason
    # See https://github.com/ollama/ollama/issues/16282.
    has_mtp = shape.mtp_layers and shape.architecture.startswith("qwen35")
    if kind == "ollama" and has_mtp and numbers < _OLLAMA_WITH_MTP:
        return f"Ollama {version} cannot load this architecture with an MTP layer"
    return _refusal(kind, shape, {name for release in newer for name in listed[release]})


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def refusal_by_source_text(text: str, shape: Shape) -> str | None:
    """Return why a llama.cpp with this src/llama-arch.cpp cannot load the model."""
    lacks = f'"{_OLD_ARCHITECTURE}"' in text and f'"{shape.architecture}"' not in text
    return _refusal("llama.cpp", shape, [shape.architecture] if lacks else [])


def refusal_by_programs(programs: Programs, shape: Shape) -> str | None:
    """Return why these programs cannot load the model, going by the names that they contain."""
    if programs.kind != "llama.cpp":
        return refusal_by_version(programs.kind, programs.version, shape)
    files = sorted(programs.files.values(), key=lambda path: not path.name.startswith("libllama."))
    names_file = next((path for path in files if _contains(path, _OLD_ARCHITECTURE)), None)
    if not names_file:
        return None
    lacking = [] if _contains(names_file, shape.architecture) else [shape.architecture]
    types_file = next((path for path in files if path.name.startswith("libggml-base")), None)
    for name in set(shape.tensor_types or ()).intersection(_table()["newer_types"]):
        if types_file and not names_type(types_file.read_bytes(), name):
            lacking.append(name)
    return _refusal("llama.cpp", shape, lacking)


def names_type(binary: bytes, name: str) -> bool:
    """Return whether a binary has a tensor type's name. TQ2_0 must not count as Q2_0."""
    return bool(re.search(rf"(?<![a-z]){name.lower()}\0".encode(), binary))


def _contains(path: Path, name: str) -> bool:
    """Return whether a binary has a C string that ends in the name. Linkers merge such endings."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(f"{name}\0".encode()) >= 0
