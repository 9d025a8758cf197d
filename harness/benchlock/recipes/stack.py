"""The record of a stack, which is a base image and the engines, without benchlock's harness."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from benchlock.base import shipped
from benchlock.base.files import sha256_of, sha256_of_file
from benchlock.base.pydantic_models import Record, Sha256
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.build_inputs import BuildInputs, flash_layers
from benchlock.recipes.catalog import Backend, catalog
from benchlock.recipes.origin import EngineOrigin

PREFIX = Path("/opt/benchlock")
RECORD = PREFIX / "stack.json"
# This file holds the build inputs if they differ from those that the image's harness ships.
GIVEN = PREFIX / "ingredients.json"
BOOTSTRAPPED = "benchlock-base:debootstrap"
_BINARIES = [pattern for kind in KINDS.values() for pattern in kind.binaries]
# conda-forge's packages, wheels and AMD's image keep PyTorch's libraries in these folders.
_TORCH = ("", "python3.??/site-packages/torch/lib/", "rocm/torch/lib/")


class EngineBuild(Record):
    """The identity of one engine: its kind, its version and the hashes of its binaries."""

    kind: str
    version: str | None
    """The engine's release or commit. It is null if the engine does not tell."""
    commit: str | None = None
    """The commit that it was built from, whole or abbreviated, if that is known."""
    origin: EngineOrigin | None = None
    """Where the engine came from. Runs of release 0.1 and imported runs have none."""
    pinned: bool
    """Whether benchlock ships the engine's recipe or lock."""
    repeatable: bool | None = None
    """Whether a stranger can download the same files, or compile them from the same source."""
    binaries: dict[str, Sha256]
    outside: Literal["loopback", "remote"] | None = None
    """The location of an external server. It is null if benchlock started the engine."""
    instrumented: list[str] = Field(default_factory=list)
    """Signs of a debug or profiled build in the user's own binaries."""
    prebuilt: bool = False
    """Whether this is conda-forge's prebuilt llama.cpp instead of the pinned commit."""


class Base(Record):
    image: str
    origin: Literal["digest", "debootstrap", "unpinned"]
    os: str | None
    packages_sha256: Sha256 | None
    """The hash of the base's own list of installed packages."""


class Stack(Record):
    """The software that a run used: the base image, the engines and the recipe that built them."""

    id: Sha256
    """The hash of `files` and `arguments`."""
    image: str
    backend: Backend | None
    """The kind of device that the engines were built for. It is null in an imported run."""
    files: dict[str, Sha256]
    """The hashes of the recipe's files. The run folder has a copy of each, under recipe/."""
    arguments: dict[str, str]
    base: Base | None = None
    """The base image, or null if the engines ran on the host's own system."""
    engines: dict[str, EngineBuild]
    drivers: dict[str, str] = Field(default_factory=dict)
    """Versions of user-space GPU drivers that are part of the stack."""

    @classmethod
    def of(cls, image: str, made_of: BuildInputs, binaries: Mapping[str, dict[str, str]]) -> Self:
        """Describe a built stack. `binaries` holds the hashes of each engine's files, by kind."""
        return cls(
            id=made_of.id,
            image=image,
            backend=catalog().images[image].backend,
            files=made_of.hashes,
            arguments=dict(made_of.arguments),
            engines={
                kind: EngineBuild(
                    kind="pytorch" if flash_layers([kind]) else kind,
                    version=made_of.version(kind),
                    pinned=made_of.is_pinned(kind),
                    binaries=hashes,
                    prebuilt=kind == "llama.cpp" and bool(made_of.prebuilt),
                )
                for kind, hashes in binaries.items()
            },
        )


class ImageRecord(Record):
    """The description of its stack that an image carries at RECORD."""

    stack: Stack
    recipe: dict[str, str]
    harness: str | None = None
    """The `harness_sha256` of the image's own copy of benchlock."""


def harness_sha256() -> str:
    """Return a hash of this copy of benchlock's source code."""
    return sha256_of([sha256_of_file(path) for path in sorted(shipped.PACKAGE.rglob("*.py"))])


def debian_suite(reference: str) -> str | None:
    """Return the suite, such as bookworm, of an official or a bootstrapped Debian image."""
    suite = re.match(rf"(?:debian:|{BOOTSTRAPPED}-)([a-z]+)-", reference)
    return suite[1] if suite else None


def binaries_in(programs: Path) -> dict[str, Path]:
    """Return an engine's programs and kernel libraries, given its folder of programs."""
    libraries = programs.parent / "lib"
    files = [path for name in _BINARIES for at in (programs, libraries) for path in at.glob(name)]
    files += (p for at in _TORCH for p in libraries.glob(f"{at}libtorch*.so") if not p.is_symlink())
    return {
        str(path.relative_to(programs.parent)): path
        for path in sorted(files)
        if path.is_file() and not (path.is_symlink() and path.resolve().parent == path.parent)
    }


def hash_binaries(programs: Path, sha256: Callable[[Path], str]) -> dict[str, str]:
    return {name: sha256(path) for name, path in binaries_in(programs).items()}
