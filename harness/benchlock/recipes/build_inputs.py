"""The inputs of a build: the steps, locks and pins that benchlock ships, or that a run stored."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from pydantic import Field

from benchlock.base import shipped
from benchlock.base.files import read_toml, sha256_of
from benchlock.base.validation import Typed, parse

DOCKERFILE = "Dockerfile"
CMAKE_OPTIONS = "CMAKE_OPTIONS"


class ImagePin(Typed):
    tag: str
    digest: str | None = None
    checked: bool
    reported_gb: float | None = None

    @property
    def reference(self) -> str:
        return f"{self.tag}@{self.digest}" if self.digest else self.tag


class SourcePin(Typed):
    repository: str
    commit: str
    fallback: str
    fallback_sha256: str


class PackagePin(Typed):
    name: str
    version: str
    sha256: str


class PrebuiltPin(Typed):
    backend: str
    machine_code: list[str] = Field(default_factory=list)
    driver: int = 0
    ptx: str | None = None
    ptx_driver: int = 0


class Pins(Typed):
    images: dict[str, ImagePin]
    llama_cpp: SourcePin
    nvidia_drivers: dict[str, dict[str, int]]
    prebuilt: dict[str, PrebuiltPin]
    crates: dict[str, PackagePin]
    flash_attention: dict[str, PackagePin]
    conda: dict[str, list[str]]
    debian: dict[str, list[str]]
    published: dict[str, str]


@cache
def pins() -> Pins:
    path = shipped.IMAGES / "pins.toml"
    return parse(Pins, read_toml(path), path)


@dataclass(frozen=True)
class BuildInputs:
    """The files and arguments of a build. The shipped ones stand in for any that are missing."""

    files: Mapping[str, str] = field(default_factory=dict)
    """The texts of the files, by their paths in the project."""
    arguments: Mapping[str, str] = field(default_factory=dict)

    def __or__(self, other: Self) -> Self:
        return type(self)({**self.files, **other.files}, {**self.arguments, **other.arguments})

    @property
    def hashes(self) -> dict[str, str]:
        return {n: hashlib.sha256(text.encode()).hexdigest() for n, text in self.files.items()}

    @property
    def id(self) -> str:
        return id_of_hashes(self.hashes, self.arguments)

    def text(self, name: str) -> str:
        if name in self.files:
            return self.files[name]
        return (shipped.ROOT / name).read_text(encoding="utf-8")

    def texts(self, *names: str) -> dict[str, str]:
        return {name: self.text(name) for name in names}

    def packages(self, lock: str) -> dict[str, dict[str, Any]]:
        """Return the packages of a conda lock, by name."""
        return {row["name"]: row for row in json.loads(self.text(lock_file(lock)))["packages"]}

    def source(self, kind: str) -> list[str]:
        """Return the arguments that tell a build step where a compiled engine's source is."""
        step = "fetch_llama_cpp.sh" if kind == "llama.cpp" else rf"\w+\.sh(?= {kind} )"
        if words := self.arguments.get(_source_key(kind)):
            return words.split()
        if call := re.search(rf"bash /steps/{step}((?: \S+){{4}})", self.files.get(DOCKERFILE, "")):
            return call[1].split()
        if kind == "llama.cpp":
            pin = pins().llama_cpp
            return [pin.repository, pin.commit, pin.fallback, pin.fallback_sha256]
        package = (pins().crates | pins().flash_attention)[kind]
        return [kind, package.name, package.version, package.sha256]

    def source_argument(self, kind: str) -> dict[str, str]:
        """Return the build argument that names a compiled engine's source."""
        return {_source_key(kind): " ".join(self.source(kind))}

    @property
    def prebuilt(self) -> str | None:
        """The lock of the prebuilt llama.cpp that replaces the compiled one, if there is one."""
        return next((lock for lock in pins().prebuilt if lock_file(lock) in self.files), None)

    def with_prebuilt(self, lock: str | None) -> Self:
        others = set(map(lock_file, pins().prebuilt))
        files = {name: text for name, text in self.files.items() if name not in others}
        return type(self)(files | (self.texts(lock_file(lock)) if lock else {}), self.arguments)

    def version(self, kind: str) -> str:
        if kind == "llama.cpp" and self.prebuilt:
            return f"b{self.packages(self.prebuilt)[kind]['version']}"
        if image := self.arguments.get(f"{kind.upper()}_IMAGE"):
            return image
        if kind not in _compiled_kinds():
            locks = [lock for lock in pins().conda if lock.startswith(kind)]
            kept = (lock for lock in locks if lock_file(lock) in self.files)
            return str(self.packages(next(kept, locks[0]))[kind]["version"])
        if kind in pins().flash_attention:
            return "==".join(self.source(kind)[1:3])
        return self.source(kind)[1 if kind == "llama.cpp" else 2]

    def is_pinned(self, kind: str) -> bool:
        if image := self.arguments.get(f"{kind.upper()}_IMAGE"):
            return "@sha256:" in image
        return kind != "llama.cpp" or not self.arguments.get(CMAKE_OPTIONS)

    def pins_only(self) -> Self:
        """Return the inputs without their build steps, which fit only one runtime and backend."""
        locks = {name: text for name, text in self.files.items() if name.endswith(".json")}
        arguments: dict[str, str] = {}
        for kind in _compiled_kinds():
            arguments |= self.source_argument(kind)
        return type(self)(locks, arguments | {CMAKE_OPTIONS: self.arguments.get(CMAKE_OPTIONS, "")})


TODAY = BuildInputs()


def _compiled_kinds() -> list[str]:
    return ["llama.cpp", *pins().crates, *pins().flash_attention]


def flash_layers(kinds: Collection[str]) -> list[str]:
    """Return the FlashAttention layers among `kinds`, which are named like a cell's `attention`."""
    return [layer for layer in pins().flash_attention if layer in kinds]


def _source_key(kind: str) -> str:
    return kind.upper().replace(".", "_")


def lock_file(lock: str) -> str:
    return f"images/locks/{lock}.json"


def step_file(name: str) -> str:
    return f"images/steps/{name}"


def id_of_hashes(hashes: Mapping[str, str], arguments: Mapping[str, str]) -> str:
    return sha256_of({"files": dict(hashes), "arguments": dict(arguments)})
