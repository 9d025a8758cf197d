"""The list of what would be run or contacted on this machine to repeat a stranger's run."""

import itertools
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

import tomli_w

from benchlock.base import shipped
from benchlock.base.files import read_toml
from benchlock.base.validation import Typed, parse
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params, models_of
from benchlock.recipes.build_inputs import TODAY, id_of_hashes, pins
from benchlock.recipes.catalog import catalog
from benchlock.recipes.recipe import (
    ENGINE_STAGES,
    IMAGE_ARGUMENTS,
    NativeRecipe,
    Recipe,
    engine_kinds,
)
from benchlock.recipes.stack import BOOTSTRAPPED, PATCH, EngineOrigin, Stack, debian_suite

FILE = shipped.IMAGES / "released.toml"
_HEAD = "# The stacks that were shipped. `./nox -s pins` adds to it; nothing is ever removed.\n"
# Every other key of an engine is shown, including any that is added later. A reproduction goes
# by the stored origin, and not by `source`.
_HARMLESS_KEYS = {"kind", "source", "health", "patterns", "json", "streams"}


class _Released(Typed):
    """The contents of released.toml, which lists the build recipes that need no --trust."""

    bases: list[str]
    """The Debian images that a bootstrapped base may have stood for."""
    stacks: dict[str, str]


def _read_released() -> _Released:
    return parse(_Released, read_toml(FILE), FILE)


def _current_stacks(image: str, kinds: Collection[str]) -> dict[str, str]:
    """Return the ids and titles of the stacks that this release builds for these engines."""
    entry = catalog().images[image]
    stacks = {}
    locks = [lock for lock, pin in pins().prebuilt.items() if pin.backend == entry.backend]
    for lock in (None, *locks) if "llama.cpp" in kinds else [None]:
        inputs = TODAY.with_prebuilt(lock)
        title = (" and ".join(kinds) or "no engine") + (f", from {lock}" if lock else "")
        native = NativeRecipe(image, entry.architecture, inputs)
        stacks[Recipe.read(image, kinds, {}, inputs).stack().id] = f"{image}: {title}"
        stacks[native.stack(kinds).id] = f"{image}, native: {title}"
    return stacks


def with_todays() -> str:
    """Return the text of released.toml with the current stacks added."""
    released = _read_released()
    stacks = dict(released.stacks)
    for image, entry in catalog().images.items():
        engines = [*ENGINE_STAGES, "pytorch"] if entry.pytorch else list(ENGINE_STAGES)
        for size in range(len(engines) + 1):
            for kinds in itertools.combinations(engines, size):
                for stack_id, title in _current_stacks(image, kinds).items():
                    stacks.setdefault(stack_id, title)
    debian = (pin.reference for pin in pins().images.values() if debian_suite(pin.tag))
    bases = list(dict.fromkeys([*released.bases, *debian]))
    return _HEAD + tomli_w.dumps({"bases": bases, "stacks": stacks})


def _released_values(name: str, value: str, bases: list[str]) -> set[str]:
    """Return the released values of a build argument that a run's `value` safely replaces."""
    if name == "ARCHITECTURE" and re.fullmatch(r"\d+|gfx[0-9a-f]+", value):
        return {image.architecture for image in catalog().images.values() if image.architecture}
    if name not in IMAGE_ARGUMENTS:
        return {value}
    # An engine's upstream release runs on the newer Debian base, so any released base will do.
    suites = map(debian_suite, bases)
    if value in bases or (value.startswith(BOOTSTRAPPED) and debian_suite(value) in suites):
        return {*bases, pins().images["rocm"].reference}
    # A pin without a digest gets one when it is pulled.
    return {value, re.sub(r"@sha256:[0-9a-f]{64}$", "", value)}


def is_released(stack: Stack) -> bool:
    released = _read_released()
    known = set(released.stacks)
    if stack.image in catalog().images:
        kinds = [kind for kind in engine_kinds() if kind in stack.engines]
        known.update(_current_stacks(stack.image, kinds))
    choices = (_released_values(*argument, released.bases) for argument in stack.arguments.items())
    return any(
        id_of_hashes(stack.files, dict(zip(stack.arguments, values, strict=True))) in known
        for values in itertools.product(*choices)
    )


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
