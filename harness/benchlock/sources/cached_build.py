"""What the sources that benchlock builds beside the runtime's stack have in common."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace

from benchlock.base import system
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.recipes.catalog import Backend, catalog
from benchlock.recipes.pins import pins
from benchlock.runtimes.runtime import RuntimeSetup
from benchlock.sources.source import Source


class CachedBuild(Source):
    """An engine in a folder of the cache, which runs on the runtime's base system.

    One harness can therefore alternate between several such builds.
    """

    prefers_container = True

    @abstractmethod
    def kinds(self) -> Collection[str]:
        """Return the kinds of engine that the build holds."""

    def adapt(self, engine: Engine) -> Engine | None:
        is_held = engine.kind in self.kinds() and not engine.outside
        return engine.without_own_build() if is_held else None

    def backend(self, target: Target) -> Backend:
        return target.backend

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"', True)

    def adjust(self, setup: RuntimeSetup) -> RuntimeSetup:
        if setup.target.backend != "hip" or "BASE" in setup.recipe.arguments:
            return setup
        # The build needs ROCm, which a stack without the pinned llama.cpp would leave out.
        base = pins().images[catalog().images[setup.target.image].base].reference
        arguments = {"BASE": base, **setup.options.arguments}
        return replace(setup, options=replace(setup.options, arguments=arguments))
