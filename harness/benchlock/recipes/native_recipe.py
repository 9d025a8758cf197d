"""The inputs of the native runtime's stack, part by part. Each part's id names its folder."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from operator import or_

from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.build_inputs import (
    CMAKE_OPTIONS,
    TODAY,
    BuildInputs,
    lock_file,
    source_argument,
    step_file,
)
from benchlock.recipes.catalog import catalog
from benchlock.recipes.pins import pins
from benchlock.recipes.recipe import crate_features

FLASH_TOOLCHAIN = "toolchain-flash"


@dataclass(frozen=True)
class NativeRecipe:
    """The build inputs of the engines that the native runtime installs in place of an image."""

    image: str
    architecture: str | None
    given: BuildInputs = TODAY

    @property
    def libraries(self) -> str:
        return catalog().images[self.image].libraries

    @property
    def backends(self) -> list[str]:
        """The backends of llama.cpp, each of which is compiled as a separate part."""
        return list(dict.fromkeys(("cpu", catalog().images[self.image].backend)))

    def _source(self, kind: str) -> dict[str, str]:
        return {source_argument(kind): " ".join(self.given.source(kind))}

    def part(self, backend: str) -> BuildInputs:
        steps = map(step_file, ("fetch_llama_cpp.sh", "compile.sh", f"backend_{backend}.sh"))
        arguments = self._source("llama.cpp")
        arguments[CMAKE_OPTIONS] = self.given.arguments.get(CMAKE_OPTIONS, "")
        if backend != "cpu" and self.architecture:
            arguments["ARCHITECTURE"] = self.architecture
        return BuildInputs(self.given.texts(*steps, lock_file(f"toolchain-{backend}")), arguments)

    def lock_of(self, kind: str) -> str | None:
        """Return the lock of a prebuilt engine. PyTorch for ROCm has none, and needs an image."""
        if kind == "pytorch":
            return "pytorch-cuda" if "cuda" in self.backends else "pytorch-cpu"
        if kind == "llama.cpp":
            return self.given.prebuilt
        return KINDS[kind].lock if kind in KINDS else None

    def engine(self, kind: str) -> BuildInputs:
        if lock := self.lock_of(kind):
            return BuildInputs(self.given.texts(lock_file(lock)))
        if kind in pins().flash_attention:
            steps = (step_file(f"{verb}_flash_attention.sh") for verb in ("fetch", "compile"))
            files = self.given.texts(*steps, lock_file(FLASH_TOOLCHAIN))
            arguments = self._source(kind) | {"ARCHITECTURE": self.architecture or ""}
            return self.engine("pytorch") | BuildInputs(files, arguments)
        libraries = BuildInputs(self.given.texts(lock_file(self.libraries)))
        if kind == "llama.cpp":
            return sum_of([libraries, *map(self.part, self.backends)])
        files = self.given.texts(step_file("install_crate.sh"), lock_file("toolchain-rust"))
        features = {"FEATURES": crate_features(self.backends[-1])}
        return libraries | BuildInputs(files, self._source(kind) | features)

    def stack(self, kinds: Collection[str]) -> BuildInputs:
        return sum_of([self.engine(kind) for kind in sorted(kinds)])


def sum_of(parts: list[BuildInputs]) -> BuildInputs:
    return reduce(or_, parts, BuildInputs())
