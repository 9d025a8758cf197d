"""Read images/released.toml, which lists the shipped stacks. Rebuilding one needs no --trust."""

import itertools
import re
from collections.abc import Collection

import tomli_w

from benchlock.base import shipped
from benchlock.base.pydantic_models import Typed
from benchlock.base.toml_text import read_toml
from benchlock.base.validation import parse
from benchlock.recipes.build_inputs import TODAY, id_of_hashes
from benchlock.recipes.catalog import catalog
from benchlock.recipes.native_recipe import NativeRecipe
from benchlock.recipes.pins import pins
from benchlock.recipes.recipe import ENGINE_STAGES, IMAGE_ARGUMENTS, Recipe, engine_kinds
from benchlock.recipes.stack import BOOTSTRAPPED, Stack, debian_suite

FILE = shipped.IMAGES / "released.toml"
_HEAD = "# The stacks that were shipped. `./nox -s pins` adds to it; nothing is ever removed.\n"


class Released(Typed):
    bases: list[str]
    """The Debian images that a bootstrapped base may have stood for."""
    stacks: dict[str, str]


def _read() -> Released:
    return parse(Released, read_toml(FILE), FILE)


def _current(image: str, kinds: Collection[str]) -> dict[str, str]:
    """Return the ids and titles of the stacks that this release builds for these engines."""
    entry = catalog().images[image]
    stacks = {}
    locks = [lock for lock, pin in pins().prebuilt.items() if pin.backend == entry.backend]
    for lock in (None, *locks) if "llama.cpp" in kinds else [None]:
        given = TODAY.with_prebuilt(lock)
        named = (" and ".join(kinds) or "no engine") + (f", from {lock}" if lock else "")
        native = NativeRecipe(image, entry.architecture, given)
        stacks[Recipe.read(image, kinds, {}, given).stack().id] = f"{image}: {named}"
        stacks[native.stack(kinds).id] = f"{image}, native: {named}"
    return stacks


def with_todays() -> str:
    """Return the text of released.toml with the current stacks added."""
    listed = _read()
    stacks = dict(listed.stacks)
    for image, entry in catalog().images.items():
        engines = [*ENGINE_STAGES, "pytorch"] if entry.pytorch else list(ENGINE_STAGES)
        for size in range(len(engines) + 1):
            for kinds in itertools.combinations(engines, size):
                stacks |= {k: v for k, v in _current(image, kinds).items() if k not in stacks}
    debian = (pin.reference for pin in pins().images.values() if debian_suite(pin.tag))
    return _HEAD + tomli_w.dumps(
        {"bases": list(dict.fromkeys([*listed.bases, *debian])), "stacks": stacks}
    )


def _as_released(name: str, value: str, bases: list[str]) -> set[str]:
    """Return the released values of a build argument that a run's `value` safely replaces."""
    if name == "ARCHITECTURE" and re.fullmatch(r"\d+|gfx[0-9a-f]+", value):
        return {image.architecture for image in catalog().images.values() if image.architecture}
    # An upstream release runs on the newer Debian base, whichever the image's own is.
    is_bootstrapped = value.startswith(BOOTSTRAPPED) and debian_suite(value) in map(
        debian_suite, bases
    )
    if name in IMAGE_ARGUMENTS and (is_bootstrapped or value in bases):
        return {*bases, pins().images["rocm"].reference}
    if name in IMAGE_ARGUMENTS:
        # A pin without a digest gets one when it is pulled.
        return {value, re.sub(r"@sha256:[0-9a-f]{64}$", "", value)}
    return {value}


def is_released(stack: Stack) -> bool:
    listed = _read()
    known = set(listed.stacks)
    if stack.image in catalog().images:
        known |= _current(stack.image, [k for k in engine_kinds() if k in stack.engines]).keys()
    choices = (_as_released(name, value, listed.bases) for name, value in stack.arguments.items())
    return any(
        id_of_hashes(stack.files, dict(zip(stack.arguments, values, strict=True))) in known
        for values in itertools.product(*choices)
    )
