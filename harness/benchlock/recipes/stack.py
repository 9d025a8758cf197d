"""The records of a stack, which is a base image with engines, and of each engine's origin."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from benchlock.base import shipped
from benchlock.base.files import sha256_of, sha256_of_file
from benchlock.base.validation import Record, Sha256
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.build_inputs import CMAKE_OPTIONS, BuildInputs, flash_layers, id_of_hashes
from benchlock.recipes.catalog import Backend, catalog

PATCH = "changes.patch"
# In A/Bs that release 0.1 stored, this CMake option comes before those of the user.
_FORMER_FIRST_OPTION = "-DCMAKE_UNITY_BUILD_RELOCATABLE=ON"
# A release's tag and an asset's name become parts of URLs and of paths in the cache.
PLAIN_NAME = r"^[A-Za-z0-9][\w.+-]{0,119}$"
PREFIX = Path("/opt/benchlock")
RECORD = PREFIX / "stack.json"
# This file holds the build inputs if they differ from those that the image's harness ships.
GIVEN = PREFIX / "ingredients.json"
BOOTSTRAPPED = "benchlock-base:debootstrap"
_BINARIES = [pattern for kind in KINDS.values() for pattern in kind.binaries]
# conda-forge's packages, wheels and AMD's image keep PyTorch's libraries in these folders.
_TORCH_FOLDERS = ("", "python3.??/site-packages/torch/lib/", "rocm/torch/lib/")


class Revision(Record):
    """A source tree of llama.cpp, described so that someone without the checkout can rebuild it."""

    commit: str = Field(pattern=r"^[0-9a-f]{40}$")
    uncommitted: bool = False
    tree: str = Field(pattern=r"^[0-9a-f]{40}$")
    """Git's hash of the tree that was compiled."""
    start: str = Field(pattern=r"^[0-9a-f]{40}$")
    """The newest commit that others can fetch. The stored patch leads from it to the tree."""
    repository: str | None = Field(default=None, pattern=r"^https://[\w./-]+$")
    """The repository's URL, or null if it is not on a public forge."""


class Asset(Record):
    """One archive of an upstream release."""

    name: str = Field(pattern=PLAIN_NAME)
    size: int = Field(ge=0)
    sha256: Sha256


class Release(Record):
    """An upstream release on GitHub, with the archives of it that were used."""

    repository: str
    """The repository, as OWNER/NAME."""
    tag: str = Field(pattern=PLAIN_NAME)
    assets: list[Asset]


class EngineOrigin(Record):
    """Where an engine came from. Each kind of source fills in the fields that it needs."""

    name: str
    """The origin in one line for people, such as "upstream's release b12000"."""
    source: str | None = None
    """The kind of source: pinned, prebuilt, installed, local, release, git, image or server."""
    release: Release | None = None
    revision: Revision | None = None
    image: str | None = None
    """The name in images/ of the image that the build was copied from, if any."""
    reference: str | None = None
    """Another project's container image, as NAME@sha256:DIGEST."""
    command: list[str] = Field(default_factory=list)
    """The command with which the container image in `reference` was started."""
    files: dict[str, Sha256] = Field(default_factory=dict)
    """The hashes of the build's recipe and shared patch, whose texts the run keeps."""
    arguments: dict[str, str] = Field(default_factory=dict)

    @property
    def folder(self) -> str:
        """The folder of a run that holds the recipe's texts. An A/B has them under sides/."""
        return f"engines/{id_of_hashes(self.files, self.arguments)[:12]}"

    @property
    def lacks_source(self) -> bool:
        """True if the build has unpushed or uncommitted changes whose patch was not stored."""
        if not self.revision or PATCH in self.files:
            return False
        return self.revision.uncommitted or self.revision.start != self.revision.commit

    @property
    def options(self) -> str:
        """The CMake options that the user added."""
        return self.arguments.get(CMAKE_OPTIONS, "").removeprefix(_FORMER_FIRST_OPTION).strip()


class EngineBuild(Record):
    """The identity of one engine: its kind, its version and the hashes of its binaries."""

    kind: str
    version: str | None
    """The engine's release or commit. It is null if the engine does not tell."""
    commit: str | None = None
    """The commit that the engine was built from, whole or abbreviated, if that is known."""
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
    """The hash of the base image's own list of installed packages."""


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
    for folder in _TORCH_FOLDERS:
        files += (path for path in libraries.glob(f"{folder}libtorch*.so") if not path.is_symlink())
    return {
        str(path.relative_to(programs.parent)): path
        for path in sorted(files)
        if path.is_file() and not (path.is_symlink() and path.resolve().parent == path.parent)
    }


def hash_binaries(programs: Path, sha256: Callable[[Path], str]) -> dict[str, str]:
    return {name: sha256(path) for name, path in binaries_in(programs).items()}
