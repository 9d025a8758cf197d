"""The engines that benchlock pins: its own builds, and conda-forge's prebuilt llama.cpp."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

from benchlock.base import system
from benchlock.base.errors import MissingRequirementError
from benchlock.hardware.doctor import driver_branch
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import Params
from benchlock.recipes.build_inputs import TODAY, BuildInputs, PrebuiltPin, flash_layers, pins
from benchlock.recipes.catalog import Backend
from benchlock.records.plan import EngineSite
from benchlock.records.weights import Shape
from benchlock.runtimes.runtime import Installed, ReadyStack, RuntimeSetup
from benchlock.sources import model_support
from benchlock.sources.source import Context, Source

PTX_NOTE = "The driver compiles this build's kernels for the card first, which takes minutes."


@dataclass(frozen=True)
class Pinned(Source):
    """An engine that the runtime builds from the recipes in images/, as part of its stack."""

    word = "pinned"
    prefers_container = True

    recipe: BuildInputs = field(default=TODAY, compare=False)
    """The build steps and locks, which in a reproduction are the bundle's."""

    def describe(self) -> str:
        return "the pinned build"

    def adapt(self, engine: Engine) -> Engine | None:
        return None if engine.external or engine.command else engine.without_own_build()

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"')

    def version(self, kind: str) -> str | None:
        return self.recipe.version(kind) if kind in ("llama.cpp", "ollama") else None

    def backend(self, target: Target) -> Backend:
        return target.backend

    def cannot_load(self, engine: Engine, shape: Shape) -> str | None:
        version = self.version(engine.kind) or ""
        if version == pins().llama_cpp.commit:
            return model_support.refusal_by_pinned_commit(shape)
        if re.fullmatch(r"b\d+|\d+\.\d+\.\d+", version):
            return model_support.refusal_by_version(engine.kind, version, shape)
        return None

    def stack_engines(self, engine: Engine, cells: Collection[Params]) -> set[str]:
        return {engine.kind, *flash_layers({str(params.attention) for params in cells})}

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        site = EngineSite(engine=engine, programs=stack.programs[engine.kind])
        build = stack.record.engines[engine.kind]
        if re.fullmatch(r"[0-9a-f]{40}", build.version or ""):
            build = build.model_copy(update={"commit": build.version})
        return self._installed(site, build, repeatable=True)


@dataclass(frozen=True)
class Prebuilt(Pinned):
    """The build of llama.cpp from conda-forge that fits the card. It replaces the pinned one."""

    word = "prebuilt"

    lock: str | None = None
    """The name of the build's conda lock, or None if no build suits the card."""

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        return cls(lock=best_lock(context.target))

    def version(self, kind: str) -> str | None:
        return self.recipe.with_prebuilt(self.lock).version(kind) if self.lock else None

    @classmethod
    def engine_table(cls, spelling: str, argument: str) -> dict[str, Any]:
        return {"kind": "llama.cpp", "source": cls.word}

    def describe(self) -> str:
        return "conda-forge's prebuilt llama.cpp"

    def adapt(self, engine: Engine) -> Engine | None:
        return super().adapt(engine) if engine.kind == "llama.cpp" else None

    def adjust(self, setup: RuntimeSetup) -> RuntimeSetup:
        # A bundle's recipe names its own prebuilt build, which a reproduction keeps.
        lock = setup.recipe.prebuilt or lock_for(setup.target)
        return replace(setup, recipe=setup.recipe.with_prebuilt(lock))

    def notes(self, target: Target) -> list[str]:
        lock = best_lock(target)
        return [PTX_NOTE] if lock and needs_ptx(pins().prebuilt[lock], target) else []


def needs_ptx(build: PrebuiltPin, target: Target) -> bool:
    """Return whether a build lacks machine code for a card, so that its driver must compile PTX."""
    return any(gpu.architecture not in build.machine_code for gpu in target.hardware.gpus)


def needed_driver(build: PrebuiltPin, target: Target) -> int | None:
    """Return the oldest driver branch that runs a build on the cards, or None if none does."""
    if not needs_ptx(build, target):
        return build.driver
    oldest_card = min(int(gpu.architecture or 0) for gpu in target.hardware.gpus)
    return build.ptx_driver if build.ptx and oldest_card >= int(build.ptx) else None


def oldest_driver(target: Target) -> float:
    """Return the cards' oldest driver branch. An absent card sets no limit."""
    return min((driver_branch(gpu) for gpu in target.hardware.gpus if gpu.driver), default=math.inf)


def fits(lock: str, target: Target) -> bool:
    """Return whether the prebuilt llama.cpp of this lock runs on the target's cards and driver."""
    build = pins().prebuilt[lock]
    needed = needed_driver(build, target) if build.backend == target.backend else None
    return needed is not None and oldest_driver(target) >= needed


def best_lock(target: Target) -> str | None:
    """Return the prebuilt llama.cpp that fits best. Machine code is preferred to PTX."""
    locks = [lock for lock in pins().prebuilt if fits(lock, target)]
    return min(locks, key=lambda lock: needs_ptx(pins().prebuilt[lock], target), default=None)


def lock_for(target: Target) -> str:
    """Return the name of the prebuilt llama.cpp's lock for this target."""
    if lock := best_lock(target):
        return lock
    why = "and its driver" if target.backend == "cuda" else "(they are for CPUs and NVIDIA's cards)"
    raise MissingRequirementError(
        f"No prebuilt llama.cpp fits the {target.hardware.title} {why}. "
        "Take --engine llama.cpp@latest, or compile one with --engine pinned."
    )


def prebuilt_offer(target: Target) -> list[str]:
    """Return the advice for a user who is about to compile llama.cpp and need not."""
    offer = "--engine llama.cpp@latest needs no compile"
    if best_lock(target):
        how = "much slower" if target.backend == "cpu" else "older"
        offer += f", and nor does --prebuilt, whose build is {how}"
    return [f"{offer}."]
