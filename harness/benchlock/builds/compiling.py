"""Compiling llama.cpp and FlashAttention into the cache folder, by the images' own steps."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchlock import cache
from benchlock.base.errors import BadInputError, CompileError, MissingRequirementError, StepError
from benchlock.builds import steps, work
from benchlock.builds.steps import Command
from benchlock.hardware.target import Target
from benchlock.manifest.known_settings import require_cmake_settings
from benchlock.recipes.build_inputs import CMAKE_OPTIONS, TODAY, BuildInputs, lock_file, step_file
from benchlock.recipes.recipe import FLASH_TOOLCHAIN, NativeRecipe

# What the image of a pinned compile holds.
_IN_STAGE = {"CCACHE_REMOTE_STORAGE": "file:/compiler-cache|read-only"}
_STAGE_TOOLCHAIN = Path("/toolchain")


@dataclass(frozen=True)
class Toolchain:
    """The compiler options that the user adds to every build of an A/B or a bisection."""

    architecture: str | None = None
    host_compiler: str | None = None
    cmake: Sequence[str] = ()

    def options(self, target: Target) -> str:
        """Return the options for CMake, after checking that they suit the target."""
        for option in self.cmake:
            if not option.startswith("-D") or "\n" in option:
                raise BadInputError(f"--cmake {option}: expected -DNAME=VALUE.")
        require_cmake_settings(shlex.join(self.cmake), "--cmake")
        if self.architecture and not target.architecture:
            raise BadInputError(f"--architecture is for CUDA and HIP, not {target.image}. Drop it.")
        if not self.host_compiler:
            return shlex.join(self.cmake)
        if target.backend != "cuda":
            raise BadInputError("--host-compiler is nvcc's, and this run has no CUDA. Drop it.")
        if not (compiler := shutil.which(Path(self.host_compiler).expanduser())):
            raise BadInputError(f"--host-compiler {self.host_compiler}: no such program. Check it.")
        # The host compiler also links the CUDA library, and cannot read the locked one's specs.
        linking = [f"-DCMAKE_{kind}_LINKER_FLAGS=" for kind in ("EXE", "MODULE")]
        linking.append(f"-DCMAKE_CUDA_HOST_COMPILER={Path(compiler).absolute()}")
        return shlex.join([*linking, *self.cmake])


@dataclass(frozen=True)
class LlamaBuild:
    recipe: NativeRecipe
    in_stage: Mapping[str, Callable[[Command], None]] = field(default_factory=dict)
    """By backend, what runs a command in the image where the pinned commit was compiled."""

    def _part(self, backend: str) -> Path:
        return cache.root() / "compiled" / f"{backend}-{self.recipe.part(backend).id[:12]}"

    @property
    def prefix(self) -> Path:
        return cache.root() / "prefixes" / f"llama.cpp-{self.recipe.engine('llama.cpp').id[:12]}"

    def todo(self) -> list[work.Work]:
        if cache.is_made(self.prefix):
            return []
        recipe = self.recipe
        missing = [backend for backend in recipe.backends if not cache.is_made(self._part(backend))]
        locks = [recipe.libraries, *(f"toolchain-{backend}" for backend in missing)]
        return [*steps.todo(locks, recipe.given), *map(work.compiling, missing)]

    def made(self, source: Callable[[], Path], run: Callable[[Command], None]) -> Path:
        """Return the build's prefix. `source` gives the tree, and is called only for a compile."""

        def assemble(prefix: Path) -> None:
            parts = [
                cache.made(self._part(backend), partial(self._compile, backend, source, run))
                for backend in self.recipe.backends
            ]
            steps.install(self.recipe.libraries, prefix, self.recipe.given)
            for part in parts:
                shutil.copytree(part / "bin", prefix / "bin", symlinks=True, dirs_exist_ok=True)

        return cache.made(self.prefix, assemble)

    def _compile(
        self, backend: str, source: Callable[[], Path], run: Callable[[Command], None], out: Path
    ) -> None:
        part, tree = self.recipe.part(backend), source()
        lock = f"toolchain-{backend}"
        is_todays = part.text(lock_file(lock)) == TODAY.text(lock_file(lock))
        in_stage = self.in_stage.get(backend) if is_todays else None
        toolchain = _STAGE_TOOLCHAIN if in_stage else steps.installed(lock, part)
        script = steps.laid_out(part) / step_file("compile.sh")
        compiler_cache = Path(os.getenv("CCACHE_DIR") or cache.tool_folder("ccache")).absolute()
        compiler_cache.mkdir(parents=True, exist_ok=True)
        options = part.arguments.get("ARCHITECTURE", ""), part.arguments[CMAKE_OPTIONS]
        with cache.build_folder() as scratch:
            words: list[str | Path] = ["bash", script, backend, tree, toolchain, out, *options]
            reads, writes = [script.parent, tree], [compiler_cache, Path(scratch)]
            env = {"CCACHE_DIR": str(compiler_cache), "TMPDIR": scratch}
            if in_stage:
                run, env = in_stage, env | _IN_STAGE
            else:
                reads.append(toolchain)
            try:
                run(Command(words, f"Compiling llama.cpp for {backend}", out, reads, writes, env))
            except StepError as error:
                raise CompileError(str(error)) from error


def source_folder(given: BuildInputs) -> Path:
    return cache.root() / "sources" / given.version("llama.cpp")


def fetch_command(given: BuildInputs, folder: Path) -> list[str | Path]:
    name = step_file("fetch_llama_cpp.sh")
    script = steps.laid_out(BuildInputs(given.texts(name))) / name
    return ["env", f"PYTHON={sys.executable}", "bash", script, *given.source("llama.cpp"), folder]


def pinned_source(given: BuildInputs) -> Path:
    def fetch(folder: Path) -> None:
        if not shutil.which("git"):
            raise MissingRequirementError("Fetching llama.cpp needs git. Install it.")
        steps.run(fetch_command(given, folder), "Fetching llama.cpp", "Check the network.")

    return cache.made(source_folder(given), fetch)


PYTORCH = "pytorch-cuda"


def _prefix(recipe: NativeRecipe, layer: str) -> Path:
    return cache.root() / "prefixes" / f"{layer}-{recipe.engine(layer).id[:12]}"


def todo(recipe: NativeRecipe, layers: Collection[str]) -> list[work.Work]:
    missing = [layer for layer in layers if not cache.is_made(_prefix(recipe, layer))]
    tools = steps.todo([FLASH_TOOLCHAIN], recipe.given) if missing else []
    return [*tools, *map(work.compiling, missing)]


def _compile(recipe: NativeRecipe, layer: str, out: Path) -> None:
    made_of = recipe.engine(layer)
    prefixes = [steps.installed(lock, made_of) for lock in (PYTORCH, FLASH_TOOLCHAIN)]
    scripts = steps.laid_out(made_of)
    advice = "--verbose shows all of its output."
    with cache.build_folder() as scratch:
        source = Path(scratch, "source")
        for verb, words in (
            ("fetch", [*made_of.source(layer), *prefixes, source]),
            ("compile", [layer, made_of.arguments["ARCHITECTURE"], source, *prefixes, out]),
        ):
            command = ["bash", scripts / step_file(f"{verb}_flash_attention.sh"), *words]
            steps.run(list(map(str, command)), f"Building {layer}", advice, env={"TMPDIR": scratch})


def compiled(recipe: NativeRecipe, layer: str) -> Path:
    return cache.made(_prefix(recipe, layer), partial(_compile, recipe, layer))


def pytorch_with(recipe: NativeRecipe, layers: Collection[str]) -> Path:
    """Install PyTorch with these layers in a separate prefix, so that other runs lack them."""
    folders = [compiled(recipe, layer) / "lib" for layer in layers]

    def install(prefix: Path) -> None:
        steps.install(PYTORCH, prefix, recipe.given)
        [packages] = prefix.glob("lib/python3.??/site-packages")
        (packages / "layers.pth").write_text("\n".join(map(str, folders)), encoding="utf-8")

    key = recipe.stack(layers).id[:12]
    return cache.made(cache.root() / "prefixes" / f"pytorch-layered-{key}", install)
