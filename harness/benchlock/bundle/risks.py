"""Lists what would be run or contacted on this machine if a stranger's run were repeated."""

import shlex
from collections.abc import Iterator, Sequence

from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import Params, models_of
from benchlock.recipes.origin import PATCH
from benchlock.recipes.released import is_released
from benchlock.recipes.stack import Stack
from benchlock.records.ab_plan import AbPlan

# Every other key of an engine is shown, including any that is added later.
_HARMLESS_KEYS = {"kind", "health", "patterns", "json", "streams"}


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
        if source.ollama and source.ollama.count("/") > 1:
            yield f"models.{name}: a download from {source.ollama}"


def of_stack(stack: Stack) -> Iterator[str]:
    """Yield a line if the engines' recipe is not one that a release of benchlock shipped."""
    if not is_released(stack):
        arguments = "".join(f"; {name}={value}" for name, value in stack.arguments.items() if value)
        yield f"the stack {stack.id[:12]}, which no release shipped: see recipe/{arguments}"


def of_sides(ab_plan: AbPlan) -> Iterator[str]:
    """Yield a line for each side of an A/B that would be compiled or built."""
    for name, side in ab_plan.sides.items():
        if revision := side.revision:
            source = f"{revision.start} from {revision.repository or 'llama.cpp'}"
            if PATCH in side.files:
                source += f", with sides/{name}/{PATCH}"
            if side.options:
                source += f", and {side.options}"
            yield f"the {name}: {source}, compiled by sides/{name}/images/steps/"
        elif side.engines:
            yield f"the {name}: an image that is built from sides/{name}/"
