"""An engine that is already on this machine: on the PATH, or in a folder that the user names."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from benchlock.base import system
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds.own_build import OwnBuild, record_of
from benchlock.builds.programs import Programs
from benchlock.hardware.doctor import Finding
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.stack import EngineBuild
from benchlock.records.plan import EngineSite
from benchlock.records.weights import Shape
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources import model_support
from benchlock.sources.source import Context, Source

_INSTALLABLE_KINDS = ("llama.cpp", "ollama")


def _existing(text: str) -> Path:
    if not (path := Path(text).expanduser().absolute()).exists():
        raise BadInputError(f"{text}: there is no such folder or program. Check the path.")
    return path


@dataclass(frozen=True)
class LocalBuild(Source):
    """An engine with its own `path` or `command`, or a folder of programs named as dir:PATH."""

    word = "local"

    document: Document
    spelled_folder: str | None = None
    _built: set[str] = field(default_factory=set, compare=False)
    """The `build` commands that have run, which a study's later rounds do not repeat."""

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        _existing(argument)
        return cls(context.document, argument)

    @classmethod
    def engine_table(cls, spelling: str, argument: str) -> dict[str, Any]:
        path = _existing(argument)
        kind = next((kind for kind in KINDS if Programs.at(path, kind)), None)
        return {"path": str(path)} | ({"kind": kind} if kind else {})

    def describe(self) -> str:
        return f"dir:{self.spelled_folder}" if self.spelled_folder else "your own build"

    def adapt(self, engine: Engine) -> Engine | None:
        if not self.spelled_folder:
            return engine
        folder = Path(self.spelled_folder).expanduser().absolute()
        if engine.external or not (engine.command or Programs.at(folder, engine.kind)):
            return None
        return engine.model_copy(update={"path": str(folder), "build": None, "source": None})

    def needs_host(self) -> str | None:
        return "An engine's own path or command runs natively."

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"', False)
        if not engine.build:
            OwnBuild(self.document, name, engine).site()

    def cannot_load(self, engine: Engine, shape: Shape) -> str | None:
        # A `build` command is about to change the programs, so they tell nothing yet.
        if not engine.path or engine.build or engine.kind not in _INSTALLABLE_KINDS:
            return None
        programs = Programs.at(self.document.resolve(engine.path), engine.kind)
        if not programs or not programs.is_compiled:
            return None
        return model_support.refusal_by_programs(programs, shape)

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        own_build = OwnBuild(self.document, name, engine)
        command = repr((engine.build, engine.cwd, engine.env))
        if command not in self._built:
            own_build.build()
            self._built.add(command)
        site = own_build.site()
        return self._installed(site, own_build.record(site), repeatable=False)


@dataclass(frozen=True)
class OnPath(Source):
    """The installed build of an engine, which is the one that comes first on the PATH."""

    word = "installed"

    _builds: dict[str, Programs | None] = field(default_factory=dict, compare=False)

    def describe(self) -> str:
        return "the installed build"

    def programs(self, kind: str) -> Programs | None:
        """Return the installed build of this kind of engine, if there is one."""
        if kind in _INSTALLABLE_KINDS and kind not in self._builds:
            self._builds[kind] = Programs.on_path(kind)
        return self._builds.get(kind)

    def _required(self, kind: str) -> Programs:
        if not (programs := self.programs(kind)):
            others = filter(self.programs, _INSTALLABLE_KINDS)
            offer = "".join(f" --engine {other}@installed takes your {other}." for other in others)
            raise MissingRequirementError(
                f"No {kind} is installed: none of its programs is on the PATH. Name its folder "
                f"with --engine, or take upstream's with --engine {kind}@latest.{offer}"
            )
        return programs

    def adapt(self, engine: Engine) -> Engine | None:
        if engine.external or engine.kind not in _INSTALLABLE_KINDS:
            return None
        return engine.without_own_build().model_copy(update={"source": self.word})

    def needs_host(self) -> str | None:
        return "An installed engine runs natively."

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"', False)
        self._required(engine.kind)

    def version(self, kind: str) -> str | None:
        programs = self.programs(kind)
        return programs.version if programs else None

    def cannot_load(self, engine: Engine, shape: Shape) -> str | None:
        programs = self.programs(engine.kind)
        return model_support.refusal_by_programs(programs, shape) if programs else None

    def record(self, kind: str) -> EngineBuild:
        """Return the version and the hashes of the installed build."""
        programs = self._required(kind)
        return record_of(kind, programs.files, programs.version, programs.commit)

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        site = EngineSite(engine=engine, programs=self._required(engine.kind).folder)
        return self._installed(site, self.record(engine.kind), repeatable=False)


def title(programs: Programs | EngineBuild) -> str:
    """Return the kind, version and commit of a build, as far as it tells them."""
    commit = programs.commit and f"(commit {programs.commit})"
    return " ".join(filter(None, (programs.kind, programs.version, commit)))


def findings() -> Iterator[Finding]:
    """Yield a line for `benchlock doctor` about each installed engine."""
    for kind in _INSTALLABLE_KINDS:
        if programs := Programs.on_path(kind):
            detail = f"{title(programs)} is installed in {programs.folder}"
            detail += f"; --engine {kind}@installed measures it"
            yield Finding(name=kind, outcome="pass", detail=detail)
