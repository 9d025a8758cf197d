"""Lists what would be run or contacted on this machine if a stranger's run were repeated."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params, models_of
from benchlock.recipes.origin import PATCH, EngineOrigin
from benchlock.recipes.released import is_released
from benchlock.recipes.stack import Stack

# Every other key of an engine is shown, including any that is added later. A reproduction goes
# by the stored origin, and not by `source`.
_HARMLESS_KEYS = {"kind", "source", "health", "patterns", "json", "streams"}


def of_cells(manifest: Manifest, cells: Sequence[Params]) -> Iterator[str]:
    """Yield the commands, addresses, arguments and unusual downloads that these cells use."""
    for name in dict.fromkeys(params.engine for params in cells):
        for key, value in manifest.engines[name].model_dump(exclude_defaults=True).items():
            if key not in _HARMLESS_KEYS:
                shown = shlex.join(value) if isinstance(value, list) else value
                yield f"engines.{name}.{key}: {shown}"
    for args in dict.fromkeys(shlex.join(params.args) for params in cells if params.args):
        yield f"args: {args}"
    for name in dict.fromkeys(name for params in cells for name in models_of(params)):
        source = manifest.models[name]
        if is_from_other_registry(source):
            yield f"models.{name}: a download from {source.ollama}"


def is_from_other_registry(source: ModelSource) -> bool:
    return bool(source.ollama and source.ollama.count("/") > 1)


def of_stack(stack: Stack) -> Iterator[str]:
    """Yield a line if the engines' recipe is not one that a release of benchlock shipped."""
    if not is_released(stack):
        arguments = "".join(f"; {name}={value}" for name, value in stack.arguments.items() if value)
        yield f"the build recipe {stack.id[:12]}, which no release shipped: see recipe/{arguments}"


def of_origins(
    origins: Mapping[str, tuple[EngineOrigin, str]], manifest: Manifest
) -> Iterator[str]:
    """Yield a line for each engine that would be compiled, built or pulled.

    `origins` has each engine's origin and the folder of its recipe. A release needs no line, since
    it is looked up upstream by its tag alone.
    """
    for name, (origin, folder) in sorted(origins.items()):
        side = folder.removeprefix("sides/")
        subject = f"engines.{name}" if side == folder else f"the {side}"
        if revision := origin.revision:
            spelling = manifest.engines[name].source or ""
            private = spelling if spelling.lower().startswith("git:") else "llama.cpp"
            source = f"{revision.start} from {revision.repository or private}"
            if PATCH in origin.files:
                source += f", with {folder}/{PATCH}"
            if origin.options:
                source += f", and {origin.options}"
            yield f"{subject}: {source}, compiled by {folder}/images/steps/"
        if origin.reference:
            command = f", started as {shlex.join(origin.command)}" if origin.command else ""
            yield f"{subject}: the image {origin.reference}{command}"
        if origin.image:
            yield f"{subject}: an image that is built from {folder}/"
