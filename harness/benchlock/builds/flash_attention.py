"""Compiles FlashAttention into the cache folder, with the images' own build steps."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from benchlock.builds import steps, work
from benchlock.cache import cache
from benchlock.recipes.build_inputs import step_file
from benchlock.recipes.native_recipe import FLASH_TOOLCHAIN, NativeRecipe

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
