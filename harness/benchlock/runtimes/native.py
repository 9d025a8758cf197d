"""The native runtime: the images' locks and build steps, run into the cache folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from benchlock import cache
from benchlock.base.head_start import NATIVE_PYTHON
from benchlock.builds import compiling
from benchlock.builds.steps import Command
from benchlock.builds.work import Work
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.recipe import NativeRecipe
from benchlock.recipes.stack import Stack, hash_binaries
from benchlock.records.machine import RuntimeInfo
from benchlock.records.plan import HarnessRequest
from benchlock.runtimes import engine_containers
from benchlock.runtimes.runtime import (
    CellNeeds,
    ReadyStack,
    RunHarness,
    Runtime,
    RuntimeSetup,
    harness_process,
)


class NativeRuntime(Runtime):
    """The runtime that needs no container engine. Its engines use the host's own C library."""

    name = "native"

    def __init__(self, setup: RuntimeSetup) -> None:
        super().__init__(setup)
        self._recipe = NativeRecipe(setup.target.image, setup.target.architecture, setup.recipe)
        self._kept_harness: RunHarness | None = None

    def refusal(self, needs: CellNeeds) -> str | None:
        kind = needs.engine.kind
        if needs.gpu_kernels and self.setup.target.backend not in KINDS[kind].native_gpus:
            return (
                f"the pinned native {kind} has no GPU kernels for this card; "
                "use Docker or Podman, your own build's path, or --hardware cpu"
            )
        return None

    def todo(self, engines: set[str]) -> list[Work]:
        return compiling.todo(self._recipe, engines)

    def install(self, engines: set[str]) -> ReadyStack:
        programs = {
            kind: compiling.install(self._recipe, kind, engines) / "bin" for kind in sorted(engines)
        }
        binaries = {kind: hash_binaries(path, cache.sha256) for kind, path in programs.items()}
        made_of = self._recipe.stack(engines)
        stack = Stack.of(self._recipe.image, made_of, binaries)
        return ReadyStack(self, RuntimeInfo(name="native"), stack, dict(made_of.files), programs)

    def call(self, command: Command, image: str | None) -> None:
        command.run()

    @contextmanager
    def keeping_harness(self) -> Iterator[None]:
        with harness_process(NATIVE_PYTHON, "--again") as run:
            self._kept_harness = run
            try:
                yield
            finally:
                self._kept_harness = None

    def execute(self, request: HarnessRequest) -> None:
        with engine_containers.serve_launchers(request) as (with_launchers, env):
            # A harness that starts containers needs variables which a kept one lacks.
            kept = None if env else self._kept_harness
            with nullcontext(kept) if kept else harness_process(NATIVE_PYTHON, env=env) as run:
                run(with_launchers, request.folder)
