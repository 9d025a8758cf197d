"""The native runtime: the images' locks and build steps, run into the cache folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from benchlock import cache
from benchlock.base.head_start import NATIVE_PYTHON
from benchlock.builds import compiling, steps, work
from benchlock.builds.compiling import LlamaBuild
from benchlock.builds.steps import Command
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.build_inputs import flash_layers, pins, step_file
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
        self._inputs = setup.recipe
        self._kept_harness: RunHarness | None = None

    def refusal(self, needs: CellNeeds) -> str | None:
        kind = needs.engine.kind
        if needs.gpu_kernels and self.setup.target.backend not in KINDS[kind].native_gpus:
            return (
                f"the pinned native {kind} has no GPU kernels for this card; "
                "use Docker or Podman, your own build's path, or --hardware cpu"
            )
        return None

    def _crate_prefix(self, kind: str) -> Path:
        return cache.root() / "prefixes" / f"{kind}-{self._recipe.engine(kind).id[:12]}"

    def _install_crate(self, kind: str, prefix: Path) -> None:
        made_of = self._recipe.engine(kind)
        steps.install(self._recipe.libraries, prefix, made_of)
        script = steps.laid_out(made_of) / step_file("install_crate.sh")
        places = steps.installed("toolchain-rust", made_of), prefix
        source = made_of.source(kind)
        features = made_of.arguments["FEATURES"]
        _run(Command(["bash", script, *source, *places, features], f"Compiling {kind}", prefix))

    def todo(self, engines: set[str]) -> list[work.Work]:
        todo = steps.todo(filter(None, map(self._recipe.lock_of, sorted(engines))), self._inputs)
        compiles = "llama.cpp" in engines and not self._inputs.prebuilt
        if compiles and (parts := LlamaBuild(self._recipe).todo()):
            if not cache.is_made(compiling.source_folder(self._inputs)):
                todo.append(work.SOURCE)
            todo += parts
        for kind in sorted(engines & pins().crates.keys()):
            if not cache.is_made(self._crate_prefix(kind)):
                todo += steps.todo([self._recipe.libraries, "toolchain-rust"], self._inputs)
                todo.append(work.compiling(kind))
        return [*todo, *compiling.todo(self._recipe, flash_layers(engines))]

    def _prefix(self, kind: str, layers: list[str]) -> Path:
        if kind in layers:
            return compiling.compiled(self._recipe, kind)
        if kind == "pytorch" and layers:
            return compiling.pytorch_with(self._recipe, layers)
        if lock := self._recipe.lock_of(kind):
            return steps.installed(lock, self._inputs)
        if kind == "llama.cpp":
            source = partial(compiling.pinned_source, self._inputs)
            return LlamaBuild(self._recipe).made(source, _run)
        return cache.made(self._crate_prefix(kind), partial(self._install_crate, kind))

    def install(self, engines: set[str]) -> ReadyStack:
        layers = flash_layers(engines)
        programs = {kind: self._prefix(kind, layers) / "bin" for kind in sorted(engines)}
        binaries = {kind: hash_binaries(path, cache.sha256) for kind, path in programs.items()}
        made_of = self._recipe.stack(engines)
        stack = Stack.of(self._recipe.image, made_of, binaries)
        return ReadyStack(self, RuntimeInfo(name="native"), stack, dict(made_of.files), programs)

    def call(self, command: Command, image: str | None) -> None:
        _run(command)

    @contextmanager
    def keeping_harness(self) -> Iterator[None]:
        with harness_process(NATIVE_PYTHON, "--again") as run:
            self._kept_harness = run
            try:
                yield
            finally:
                self._kept_harness = None

    def execute(self, request: HarnessRequest) -> None:
        with engine_containers.served(request) as (served, env):
            # A harness that starts containers needs variables which a kept one lacks.
            kept = None if env else self._kept_harness
            with nullcontext(kept) if kept else harness_process(NATIVE_PYTHON, env=env) as run:
                run(served, request.folder)


def _run(command: Command) -> None:
    advice = "--verbose shows all of its output."
    steps.run(command.words, command.purpose, advice, command.cwd, command.env)
