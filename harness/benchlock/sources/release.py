"""An official release of llama.cpp or Ollama, downloaded from GitHub and checked by its hash."""

import ctypes.util
import os
import re
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from benchlock import cache
from benchlock.base import system
from benchlock.base.errors import BadInputError, MissingRequirementError, StepError
from benchlock.base.files import sha256_of
from benchlock.builds import steps, work
from benchlock.builds.programs import Programs
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.catalog import Backend
from benchlock.recipes.stack import (
    PLAIN_NAME,
    Asset,
    EngineBuild,
    EngineOrigin,
    Release,
    hash_binaries,
)
from benchlock.records.plan import EngineSite
from benchlock.records.weights import Shape
from benchlock.runtimes.runtime import Installed, ReadyStack, RuntimeSetup
from benchlock.sources import github, model_support, pinned
from benchlock.sources.github import ListedRelease, NoSuchReleaseError, NoSuitableAssetError
from benchlock.sources.source import CachedBuild, Context, with_base

# The newest releases may still be uploading their archives, so `latest` looks at this many.
_RECENT_RELEASES = 10
# This lock has the OpenMP library, which upstream's llama.cpp needs and slim systems lack.
_OPENMP_LOCK = "libraries-cpu"


@dataclass(frozen=True)
class UpstreamRelease(CachedBuild):
    """The archives of one release that suit the target."""

    kind: ClassVar[str]
    repository: ClassVar[str]
    word = "release"
    prefers_container = system.runs_pinned_engines()

    listed: ListedRelease
    choice: github.Choice
    archives: tuple[Asset, ...]
    host_lacks: str | None
    """What this machine's own system lacks to run the build, if anything."""

    @classmethod
    @abstractmethod
    def _candidates(cls, version: str) -> list[ListedRelease]:
        """Return the releases that a version may mean, with the best first."""

    @classmethod
    def from_listing(cls, listed: ListedRelease, target: Target) -> Self:
        """Choose the release's archives for the target."""
        choice = github.choose(cls.kind, listed.files, target)
        archives = tuple(_asset(listed, name) for name in choice.names)
        return cls(listed, choice, archives, None if target.absent else choice.host_lacks())

    @classmethod
    def for_target(cls, version: str, target: Target) -> Self:
        """Return this version's release for the target. An error's message is only a clause."""
        if not re.fullmatch(PLAIN_NAME, version):
            raise NoSuchReleaseError("that is not the name of a release.")
        problems = []
        for listed in cls._candidates(version.lower()):
            try:
                return cls.from_listing(listed, target)
            except NoSuitableAssetError as error:
                problems.append(error)
        raise problems[0] if problems else NoSuchReleaseError("GitHub lists no release of it.")

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        spelling = f"{cls.kind}@{argument}"
        try:
            return cls.for_target(argument, context.target)
        except NoSuchReleaseError as error:
            raise BadInputError(
                f"{spelling}: {error} See https://github.com/{cls.repository}/releases, or take "
                f"{cls.kind}@latest."
            ) from error
        except NoSuitableAssetError as error:
            advice = "Try another release"
            if cls.kind == "llama.cpp":
                tag = "master" if argument == "latest" else argument
                advice += f", or compile it: --engine git:https://github.com/{cls.repository}#{tag}"
            raise MissingRequirementError(f"{spelling} does not suit: {error}. {advice}") from error
        except github.UnreachableError as error:
            raise MissingRequirementError(f"{spelling}: {error}") from error

    @classmethod
    def restore(
        cls, origin: EngineOrigin, files: Mapping[str, str], kinds: Sequence[str], context: Context
    ) -> Self | None:
        # Only the tag is taken from the bundle. The addresses and hashes are upstream's own.
        if not origin.release or origin.release.repository != cls.repository:
            return None
        return cls.for_target(origin.release.tag, context.target)

    @classmethod
    def engine_table(cls, spelling: str, argument: str) -> dict[str, Any]:
        return {"kind": cls.kind, "source": f"{cls.kind}@{argument}"}

    def describe(self) -> str:
        return f"upstream's release {self.listed.tag_name}"

    def version(self, kind: str) -> str:
        return self.listed.tag_name.removeprefix("v")

    def stored(self) -> EngineOrigin:
        tag = self.listed.tag_name
        release = Release(repository=self.repository, tag=tag, assets=list(self.archives))
        return EngineOrigin(name=self.describe(), source=self.word, release=release)

    def kinds(self) -> Collection[str]:
        return [self.kind]

    def backend(self, target: Target) -> Backend:
        return self.choice.backend

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"', False)

    def needs_host(self) -> str | None:
        return "Upstream's ROCm build uses this machine's ROCm." if self.choice.needs_rocm else None

    def needs_container(self) -> str | None:
        reason = f"{self.kind} {self.listed.tag_name} cannot run natively: {self.host_lacks}."
        return reason if self.host_lacks else None

    def adjust(self, setup: RuntimeSetup) -> RuntimeSetup:
        # The usual base has too old a glibc for the CUDA builds, and no OpenSSL. AMD's is
        # far larger than Ollama needs, since its archive brings ROCm along.
        return with_base(setup, "debian_mesa")

    def notes(self, target: Target) -> list[str]:
        if self.choice.needs_ptx:
            return [pinned.PTX_NOTE]
        if self.choice.backend != "vulkan" or self.kind != "llama.cpp":
            return []
        is_amd = any(gpu.vendor == "amd" for gpu in target.hardware.gpus)
        return ["This is the Vulkan build. For ROCm, pass --engine pinned."] if is_amd else []

    @property
    def _prefix(self) -> Path:
        key = sha256_of([archive.sha256 for archive in self.archives])[:12]
        return cache.root() / "prefixes" / f"{self.kind}-{self.listed.tag_name}-{key}"

    def todo(self) -> list[work.Work]:
        from benchlock.models.download import bytes_done  # That module loads requests.

        if cache.is_made(self._prefix):
            return []
        return [
            work.downloading(asset.name, asset.size - bytes_done(github.archive_path(asset)))
            for asset in self.archives
        ]

    def fetch(self) -> None:
        if cache.is_made(self._prefix):
            return
        size = work.DISK_BYTES_PER_DOWNLOADED_BYTE * sum(archive.size for archive in self.archives)
        cache.require_space(self._prefix, size, self.describe())
        # Every hash is checked before anything is unpacked.
        urls = {name: asset.browser_download_url for name, asset in self.listed.files.items()}
        paths = [github.fetch(archive, urls[archive.name]) for archive in self.archives]
        cache.made(self._prefix, partial(self._unpack, paths))
        for path in paths:
            path.unlink(missing_ok=True)

    def _unpack(self, archives: Sequence[Path], prefix: Path) -> None:
        """Unpack the archives so that the programs are in the prefix's bin/."""
        for archive in archives:
            github.unpack(archive, prefix)

    def cannot_load(self, engine: Engine, shape: Shape) -> str | None:
        is_searchable = self.kind == "llama.cpp" and cache.is_made(self._prefix)
        if is_searchable and (programs := Programs.at(self._prefix / "bin", self.kind)):
            return model_support.refusal_by_programs(programs, shape)
        return model_support.refusal_by_version(self.kind, self.version(self.kind), shape)

    def _programs(self, stack: ReadyStack) -> Path:
        return self._prefix / "bin"

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        self.fetch()
        programs = self._programs(stack)
        build = EngineBuild(
            kind=self.kind,
            version=self.version(self.kind),
            commit=self.listed.commit,
            pinned=False,
            binaries=hash_binaries(programs, cache.sha256),
        )
        return self._installed(EngineSite(engine=engine, programs=programs), build, repeatable=True)


def _asset(listed: ListedRelease, name: str) -> Asset:
    if not (sha256 := listed.sha256(name)):
        raise NoSuitableAssetError(f"upstream publishes no SHA-256 of {name}")
    return Asset(name=name, size=listed.files[name].size, sha256=sha256)


class OllamaRelease(UpstreamRelease):
    """A release of Ollama, whose archives hold bin/ and lib/."""

    kind = "ollama"
    repository = "ollama/ollama"

    @classmethod
    def _candidates(cls, version: str) -> list[ListedRelease]:
        route = "/latest" if version == "latest" else f"/tags/v{version.removeprefix('v')}"
        return github.releases(cls.repository, route)


class LlamaRelease(UpstreamRelease):
    """A release of llama.cpp, whose archives each hold one flat folder."""

    kind = "llama.cpp"
    repository = "ggml-org/llama.cpp"

    @classmethod
    def _candidates(cls, version: str) -> list[ListedRelease]:
        if version == "latest":
            # The builds are prereleases, so GitHub's own "latest" is a release with no programs.
            recent = github.releases(cls.repository, f"?per_page={_RECENT_RELEASES}")
            builds = [listed for listed in recent if re.fullmatch(r"b\d+", listed.tag_name)]
            return sorted(builds, key=lambda listed: int(listed.tag_name[1:]), reverse=True)
        if re.fullmatch(r"b?\d+", version):
            return github.releases(cls.repository, f"/tags/b{version.removeprefix('b')}")
        # A stable release only names the build that it stands for.
        stable = github.releases(cls.repository, f"/tags/v{version.removeprefix('v')}")
        pointer = stable[0].files.get("nightly-tag.txt") if stable else None
        build = re.search(r"b\d+", pointer.text()) if pointer else None
        return cls._candidates(build[0]) if build else stable

    def _unpack(self, archives: Sequence[Path], prefix: Path) -> None:
        # The programs look for their libraries, CUDA's included, in their own folder.
        (prefix / "bin").mkdir()
        for archive in archives:
            with tempfile.TemporaryDirectory(dir=prefix) as scratch:
                github.unpack(archive, Path(scratch))
                for path in list(_content_folder(Path(scratch)).iterdir()):
                    path.replace(prefix / "bin" / path.name)
        if not Programs.at(prefix / "bin", self.kind):
            raise MissingRequirementError(
                f"{self.archives[0].name} holds none of llama.cpp's tools. Try another release."
            )

    def _programs(self, stack: ReadyStack) -> Path:
        programs = self._prefix / "bin"
        is_native = stack.info.name == "native"
        has_openmp = is_native and ctypes.util.find_library("gomp")
        if not has_openmp and not (programs / "libgomp.so.1").exists():
            prefix = self._prefix.with_name(f"{self._prefix.name}-openmp")
            fill = partial(_with_openmp, programs, steps.installed(_OPENMP_LOCK))
            programs = cache.made(prefix, fill) / "bin"
        if not is_native:
            self._require_start(programs, stack)
        return programs

    def _require_start(self, programs: Path, stack: ReadyStack) -> None:
        """Start a tool once, since an older release needs libraries that the base image lacks."""
        build = Programs.at(programs, self.kind)
        assert build  # Unpacking has checked this.
        with tempfile.TemporaryDirectory(prefix="benchlock-") as scratch:
            purpose = f"Starting {self.describe()} in the container"
            words: list[str | Path] = [build.main, "--help"]
            try:
                stack.call(steps.Command(words, purpose, Path(scratch), [programs.parent]))
            except StepError as error:
                raise MissingRequirementError(f"{error}\nPass --runtime native.") from error


def _content_folder(unpacked: Path) -> Path:
    """Return the folder of an unpacked archive that has its tools, or else its libraries."""
    patterns = (*KINDS["llama.cpp"].programs, "*.so*")
    files = (path for pattern in patterns for path in unpacked.rglob(pattern))
    return next((path.parent for path in files), unpacked)


def _with_openmp(programs: Path, libraries: Path, prefix: Path) -> None:
    """Make a second folder of the programs, with hard links, that also has the OpenMP library."""
    shutil.copytree(programs, prefix / "bin", symlinks=True, copy_function=os.link)
    shutil.copy(libraries / "lib/libgomp.so.1", prefix / "bin")
