"""The user's own build of an engine, which is already on this machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from benchlock.base import system
from benchlock.base.errors import BadInputError
from benchlock.builds.own_build import OwnBuild
from benchlock.builds.programs import Programs
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine
from benchlock.manifest.engine_kinds import KINDS
from benchlock.records.weights import Shape
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources import model_support
from benchlock.sources.source import Context, Source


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
        if engine.outside or not (engine.command or Programs.at(folder, engine.kind)):
            return None
        return engine.model_copy(update={"path": str(folder), "build": None, "source": None})

    def needs_host(self) -> str | None:
        return "An engine's own path or command runs natively."

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"', False)
        if not engine.build:
            OwnBuild(self.document, name, engine).site()

    def _programs(self, engine: Engine) -> Programs | None:
        """Return the programs if they are there already, and no `build` is about to change them."""
        if not engine.path or engine.build or engine.kind not in ("llama.cpp", "ollama"):
            return None
        return Programs.at(self.document.resolve(engine.path), engine.kind)

    def cannot_load(self, engine: Engine, shape: Shape) -> str | None:
        programs = self._programs(engine)
        return (
            model_support.of_programs(programs, shape)
            if programs and programs.is_compiled
            else None
        )

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        own_build = OwnBuild(self.document, name, engine)
        command = repr((engine.build, engine.cwd, engine.env))
        if command not in self._built:
            own_build.build()
            self._built.add(command)
        site = own_build.site()
        return Installed(site, self.identified(own_build.record(site), False))
