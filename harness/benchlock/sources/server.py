"""An external server, which someone else has started."""

from dataclasses import dataclass, replace
from typing import Self

from benchlock.manifest.engine import Engine
from benchlock.recipes.stack import EngineBuild
from benchlock.records.plan import EngineSite
from benchlock.runtimes.runtime import Installed, ReadyStack, RuntimeSetup
from benchlock.sources.source import Context, Source


@dataclass(frozen=True)
class ExternalServer(Source):
    """A server at a URL. Nothing is installed; each launch records what it says of itself."""

    word = "server"

    is_on_loopback: bool

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        return cls(is_on_loopback=argument == "loopback")

    def describe(self) -> str:
        return f"an external server on {'this' if self.is_on_loopback else 'another'} machine"

    def adjust(self, setup: RuntimeSetup) -> RuntimeSetup:
        return replace(setup, uses_loopback=setup.uses_loopback or self.is_on_loopback)

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        build = EngineBuild(
            kind=engine.kind, version=None, pinned=False, binaries={}, outside=engine.outside
        )
        return Installed(EngineSite(engine=engine), self.identified(build, False))
