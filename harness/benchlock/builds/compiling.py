"""Compiles llama.cpp, Rust engines and FlashAttention into the cache, by the images' own steps."""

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
from benchlock.recipes.build_inputs import (
    CMAKE_OPTIONS,
    TODAY,
    BuildInputs,
    flash_layers,
    lock_file,
    pins,
    step_file,
)
from benchlock.recipes.recipe import FLASH_TOOLCHAIN, NativeRecipe

# The image in which the pinned commit was compiled has a compiler cache and a toolchain here.
_STAGE_VARIABLES = {"CCACHE_REMOTE_STORAGE": "file:/compiler-cache|read-only"}
_STAGE_TOOLCHAIN = Path("/toolchain")
_PYTORCH_LOCK = "pytorch-cuda"
_RUST_LOCK = "toolchain-rust"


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
            raise BadInputError("--host-compiler is for CUDA, and this run has no CUDA. Drop it.")
        if not (compiler := shutil.which(Path(self.host_compiler).expanduser())):
            raise BadInputError(f"--host-compiler {self.host_compiler}: no such program. Check it.")
        # The host compiler also links the CUDA library, and cannot read the locked one's specs.
        linking = [f"-DCMAKE_{kind}_LINKER_FLAGS=" for kind in ("EXE", "MODULE")]
        linking.append(f"-DCMAKE_CUDA_HOST_COMPILER={Path(compiler).absolute()}")
        return shlex.join([*linking, *self.cmake])


def _prefix(recipe: NativeRecipe, kind: str) -> Path:
    return cache.root() / "prefixes" / f"{kind}-{recipe.engine(kind).id[:12]}"


@dataclass(frozen=True)
class LlamaBuild:
    """A compile of llama.cpp, in which each backend is built and cached separately."""

    recipe: NativeRecipe
    stage_runners: Mapping[str, Callable[[Command], None]] = field(default_factory=dict)
    """For each backend, a function that runs a command in the pinned commit's compile image."""

    def _backend_folder(self, backend: str) -> Path:
        return cache.root() / "compiled" / f"{backend}-{self.recipe.part(backend).id[:12]}"

    def todo(self) -> list[work.Work]:
        recipe = self.recipe
        if cache.is_made(_prefix(recipe, "llama.cpp")):
            return []
        missing = [b for b in recipe.backends if not cache.is_made(self._backend_folder(b))]
        locks = [recipe.libraries, *(f"toolchain-{backend}" for backend in missing)]
        return [*steps.todo(locks, recipe.given), *map(work.compiling, missing)]

    def install(self, source: Callable[[], Path], run: Callable[[Command], None]) -> Path:
        """Return the build's prefix. `source` gives the tree, and is called only for a compile."""

        def assemble(prefix: Path) -> None:
            for backend in self.recipe.backends:
                build = partial(self._compile, backend, source, run)
                cache.made(self._backend_folder(backend), build)
            steps.install(self.recipe.libraries, prefix, self.recipe.given)
            for folder in map(self._backend_folder, self.recipe.backends):
                shutil.copytree(folder / "bin", prefix / "bin", symlinks=True, dirs_exist_ok=True)

        return cache.made(_prefix(self.recipe, "llama.cpp"), assemble)

    def _compile(
        self, backend: str, source: Callable[[], Path], run: Callable[[Command], None], out: Path
    ) -> None:
        inputs = self.recipe.part(backend)
        tree = source()
        lock = f"toolchain-{backend}"
        script = steps.write_inputs(inputs) / step_file("compile.sh")
        compiler_cache = Path(os.getenv("CCACHE_DIR") or cache.tool_folder("ccache")).absolute()
        compiler_cache.mkdir(parents=True, exist_ok=True)
        env = {"CCACHE_DIR": str(compiler_cache)}
        reads = [script.parent, tree]
        has_todays_toolchain = inputs.text(lock_file(lock)) == TODAY.text(lock_file(lock))
        if has_todays_toolchain and backend in self.stage_runners:
            run = self.stage_runners[backend]
            toolchain = _STAGE_TOOLCHAIN
            env |= _STAGE_VARIABLES
        else:
            toolchain = steps.installed(lock, inputs)
            reads.append(toolchain)
        options = [inputs.arguments.get("ARCHITECTURE", ""), inputs.arguments[CMAKE_OPTIONS]]
        words: list[str | Path] = ["bash", script, backend, tree, toolchain, out, *options]
        with cache.build_folder() as scratch:
            env["TMPDIR"] = scratch
            writes = [compiler_cache, Path(scratch)]
            try:
                run(Command(words, f"Compiling llama.cpp for {backend}", out, reads, writes, env))
            except StepError as error:
                raise CompileError(str(error)) from error


def _source_folder(inputs: BuildInputs) -> Path:
    return cache.root() / "sources" / inputs.version("llama.cpp")


def fetch_command(inputs: BuildInputs, folder: Path) -> list[str | Path]:
    """Return the command that downloads llama.cpp's source into the folder."""
    name = step_file("fetch_llama_cpp.sh")
    script = steps.write_inputs(BuildInputs(inputs.texts(name))) / name
    return ["env", f"PYTHON={sys.executable}", "bash", script, *inputs.source("llama.cpp"), folder]


def pinned_source(inputs: BuildInputs) -> Path:
    """Return the folder with the pinned llama.cpp's source, downloading that if necessary."""

    def fetch(folder: Path) -> None:
        if not shutil.which("git"):
            raise MissingRequirementError("Fetching llama.cpp needs git. Install it.")
        steps.run(fetch_command(inputs, folder), "Fetching llama.cpp", "Check the network.")

    return cache.made(_source_folder(inputs), fetch)


def _compile_crate(recipe: NativeRecipe, kind: str, prefix: Path) -> None:
    inputs = recipe.engine(kind)
    steps.install(recipe.libraries, prefix, inputs)
    script = steps.write_inputs(inputs) / step_file("install_crate.sh")
    toolchain = steps.installed(_RUST_LOCK, inputs)
    features = inputs.arguments["FEATURES"]
    words: list[str | Path] = ["bash", script, *inputs.source(kind), toolchain, prefix, features]
    steps.run(words, f"Compiling {kind}", cwd=prefix)


def _compile_flash_attention(recipe: NativeRecipe, layer: str, out: Path) -> None:
    inputs = recipe.engine(layer)
    prefixes = [steps.installed(lock, inputs) for lock in (_PYTORCH_LOCK, FLASH_TOOLCHAIN)]
    scripts = steps.write_inputs(inputs)
    with cache.build_folder() as scratch:
        source = Path(scratch, "source")
        for verb, words in (
            ("fetch", [*inputs.source(layer), *prefixes, source]),
            ("compile", [layer, inputs.arguments["ARCHITECTURE"], source, *prefixes, out]),
        ):
            command = ["bash", scripts / step_file(f"{verb}_flash_attention.sh"), *words]
            steps.run(list(map(str, command)), f"Building {layer}", env={"TMPDIR": scratch})


def todo(recipe: NativeRecipe, kinds: Collection[str]) -> list[work.Work]:
    """Return the downloads and compiles that `install` has yet to do for these engines."""
    pending = []
    for kind in sorted(kinds):
        if lock := recipe.lock_of(kind):
            pending += steps.todo([lock], recipe.given)
        elif cache.is_made(_prefix(recipe, kind)):
            continue
        elif kind == "llama.cpp":
            if not cache.is_made(_source_folder(recipe.given)):
                pending.append(work.source_download())
            pending += LlamaBuild(recipe).todo()
        else:
            locks = [recipe.libraries, _RUST_LOCK] if kind in pins().crates else [FLASH_TOOLCHAIN]
            pending += [*steps.todo(locks, recipe.given), work.compiling(kind)]
    return list(dict.fromkeys(pending))


def install(recipe: NativeRecipe, kind: str, kinds: Collection[str]) -> Path:
    """Install or compile one of a stack's `kinds` of engine on the host, and return its prefix."""
    if kind == "pytorch" and (layers := flash_layers(kinds)):
        return _install_pytorch_with(recipe, layers)
    if lock := recipe.lock_of(kind):
        return steps.installed(lock, recipe.given)
    if kind == "llama.cpp":
        return LlamaBuild(recipe).install(partial(pinned_source, recipe.given), Command.run)
    build = _compile_crate if kind in pins().crates else _compile_flash_attention
    return cache.made(_prefix(recipe, kind), partial(build, recipe, kind))


def _install_pytorch_with(recipe: NativeRecipe, layers: Collection[str]) -> Path:
    """Install PyTorch with these layers in a separate prefix, so that other runs lack them."""
    folders = [install(recipe, layer, layers) / "lib" for layer in layers]

    def fill(prefix: Path) -> None:
        steps.install(_PYTORCH_LOCK, prefix, recipe.given)
        [packages] = prefix.glob("lib/python3.??/site-packages")
        (packages / "layers.pth").write_text("\n".join(map(str, folders)), encoding="utf-8")

    key = recipe.stack(layers).id[:12]
    return cache.made(cache.root() / "prefixes" / f"pytorch-layered-{key}", fill)
