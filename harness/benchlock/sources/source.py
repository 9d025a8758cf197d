"""The interface that every source of engines implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchlock.base import system
from benchlock.builds.compiling import Toolchain
from benchlock.builds.stages import BuildOptions
from benchlock.builds.work import Work
from benchlock.hardware.target import Target
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import Params
from benchlock.recipes.build_inputs import pins
from benchlock.recipes.catalog import Backend, catalog
from benchlock.recipes.stack import EngineBuild, EngineOrigin
from benchlock.records.plan import EngineSite
from benchlock.records.weights import Shape
from benchlock.runtimes.runtime import Installed, ReadyStack, RuntimeSetup


@dataclass(frozen=True)
class Context:
    """The manifest, the card and the options against which a source is resolved."""

    document: Document
    target: Target
    build: BuildOptions
    repo: str | None = None
    """The checkout or URL in which a bare git reference is looked up."""
    toolchain: Toolchain = field(default_factory=Toolchain)
    share_source: bool = False
    """True if unpushed and uncommitted changes may be stored with the run."""
    with_uncommitted: bool = False
    """True if HEAD stands for the working tree, and not for its last commit."""
    folder: Path = Path()
    """The folder in which a relative path starts."""
    runtime: str = "auto"
    """The runtime that the user asked for."""


class Source(ABC):
    """An exact origin of an engine, such as the pinned build or one commit of a fork.

    `resolve` turns what a user typed into a source, `provide` turns the source into programs that
    the harness can start, and `describe` names it for people. The other methods have defaults.
    A new source is a subclass, and one row in `registry.SOURCES`.
    """

    word: str | None = None
    """The name of this kind of source in a stored origin."""
    prefers_container = False
    """True if `--runtime auto` should choose a container for this source."""
    starts_containers = False
    """True if the native harness starts this engine in a container of its own."""

    @classmethod
    def resolve(cls, argument: str, context: Context) -> "Source":
        """Return the source that `argument`, the text after its prefix, names today."""
        return cls()

    @abstractmethod
    def describe(self) -> str:
        """Return the source's name in one line."""

    @abstractmethod
    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        """Download or build the manifest's engine of this name, and record what it is."""

    @classmethod
    def restore(
        cls, origin: EngineOrigin, files: Mapping[str, str], kinds: Sequence[str], context: Context
    ) -> "Source | None":
        """Return the source that a bundle stored, or None if it stored another kind of source."""
        return None

    def stored(self) -> EngineOrigin:
        """Return the identity that a run keeps, from which `restore` gets the source again."""
        return EngineOrigin(name=self.describe(), source=self.word)

    @property
    def is_locked(self) -> bool:
        """True if `stored` alone says how to get the engine, without the manifest's table."""
        origin = self.stored()
        return bool(origin.files or origin.release or origin.reference)

    def _installed(self, site: EngineSite, build: EngineBuild, *, repeatable: bool) -> Installed:
        """Return a provided engine, with this source recorded as its origin."""
        origin = {"origin": self.stored(), "repeatable": repeatable}
        return Installed(site, build.model_copy(update=origin))

    @classmethod
    def engine_table(cls, spelling: str, argument: str) -> dict[str, Any]:
        """Return the manifest keys for `--engine`. Without a `kind`, they suit any engine."""
        return {"source": spelling}

    def files(self) -> Mapping[str, str]:
        """Return the texts of the recipe that a run keeps beside that identity."""
        return {}

    def adapt(self, engine: Engine) -> Engine | None:
        """Return the manifest's engine as this source supplies it, or None if it cannot."""
        return engine

    def needs_host(self) -> str | None:
        """Return a sentence that says why the engine cannot run in a container, if it cannot."""
        return None

    def needs_container(self) -> str | None:
        """Return a sentence that says why the engine cannot run natively, if it cannot."""
        return None

    def cannot_load(self, engine: Engine, shape: Shape) -> str | None:
        """Return why the engine is certain to reject a model, as far as is known by now."""
        return None

    def cannot_run(self, engine: Engine, params: Params) -> str | None:
        """Return why the fetched engine cannot run a cell, such as for lack of a program."""
        return None

    def version(self, kind: str) -> str | None:
        """Return the engine's version, if it is known before the engine is provided."""
        return None

    def backend(self, target: Target) -> Backend | None:
        """Return the GPU backend that the runtime must be set up for, if the build has one."""
        return None

    def fetch(self) -> None:  # noqa: B027
        """Download the engine ahead of the weights, so that `cannot_load` can look into it."""

    def stack_engines(self, engine: Engine, cells: Collection[Params]) -> set[str]:
        """Return the pinned engines and layers that the runtime must install for these cells."""
        return set()

    def adjust(self, setup: RuntimeSetup) -> RuntimeSetup:
        """Return the runtime's setup with the changes that this source needs."""
        return setup

    def check(self, name: str, engine: Engine) -> None:  # noqa: B027
        """Raise an error for a mistake that can be seen before anything is downloaded."""

    def todo(self) -> list[Work]:
        """Return the downloads and compiles that `provide` has yet to do."""
        return []

    def notes(self, target: Target) -> list[str]:
        """Return what a user should know about this source before the run."""
        return []


class CachedBuild(Source):
    """An engine in a folder of the cache, which runs on the runtime's base system.

    One harness can therefore alternate between several such builds.
    """

    prefers_container = True

    @abstractmethod
    def kinds(self) -> Collection[str]:
        """Return the kinds of engine that the build holds."""

    def adapt(self, engine: Engine) -> Engine | None:
        is_held = engine.kind in self.kinds() and not engine.external
        return engine.without_own_build() if is_held else None

    def backend(self, target: Target) -> Backend:
        return target.backend

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"')

    def adjust(self, setup: RuntimeSetup) -> RuntimeSetup:
        if setup.target.backend != "hip":
            return setup
        # The build needs ROCm, which a stack without the pinned llama.cpp would leave out.
        return with_base(setup, catalog().images[setup.target.image].base)


def with_base(setup: RuntimeSetup, pin: str) -> RuntimeSetup:
    """Return the setup with this pinned base image, unless the user or a bundle names another."""
    if "BASE" in setup.recipe.arguments:
        return setup
    arguments = {"BASE": pins().images[pin].reference, **setup.options.arguments}
    return replace(setup, options=replace(setup.options, arguments=arguments))
