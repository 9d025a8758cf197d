"""Makes an image: it pulls or builds the engines, and lays the current harness on them."""

import json
import logging
from collections.abc import Collection
from dataclasses import replace

from benchlock.base.errors import BadInputError, MissingRequirementError, nearest
from benchlock.builds import upstream, work
from benchlock.builds.docker_engine import DockerEngine, docker_errors
from benchlock.builds.stages import FINAL, MIRRORS, BuildOptions, Stages
from benchlock.engines.pytorch.torch_worker import choices
from benchlock.recipes.build_inputs import TODAY, BuildInputs, flash_layers
from benchlock.recipes.catalog import catalog
from benchlock.recipes.pins import pins
from benchlock.recipes.recipe import ENGINE_STAGES, IMAGE_ARGUMENTS, Recipe, engine_kinds
from benchlock.recipes.stack import GIVEN, PREFIX, ImageRecord, harness_sha256

log = logging.getLogger(__name__)


def _require_fit(layer: str, image: str, architecture: str | None) -> None:
    reason = choices.card_lacks("auto", layer, architecture)
    if catalog().images[image].backend != "cuda":
        reason = "it is pinned for NVIDIA's cards only"
    if reason:
        raise BadInputError(f"--engine {layer}, on {image}: {reason}. Name another image.")


class ImageBuild:
    """The work of making one of images/ with some engines. `given` may be an older recipe."""

    def __init__(
        self,
        engine: DockerEngine,
        image: str,
        engines: Collection[str],
        options: BuildOptions,
        given: BuildInputs = TODAY,
    ) -> None:
        self._engine = engine
        self._options = options
        self._image = image
        whole = Recipe.read(image, ENGINE_STAGES, options.arguments)
        known = [*Recipe.read(image, engine_kinds(), {}).arguments, *MIRRORS]
        if name := min(options.arguments.keys() - known, default=None):
            raise BadInputError(
                f"--build-arg {name}: {image} has no such argument. {nearest(name, known)}"
            )
        for layer in flash_layers(engines):
            _require_fit(layer, image, whole.arguments.get("ARCHITECTURE"))
        wanted = Recipe.read(image, engines, options.arguments, given)
        self._stack = Stages(engine, wanted, "stack", options)
        todays = Recipe.read(image, engines, wanted.arguments)
        self._in_one = Stages(engine, todays, FINAL, options)
        self._is_todays = todays.stack() == wanted.stack()
        # A published image with more engines than are needed still saves a compile.
        holds_them = given == TODAY and set(engines) <= ENGINE_STAGES.keys()
        self._candidates = [wanted, whole] if holds_them else [wanted]

    def _published(self) -> tuple[str, BuildInputs] | None:
        """Return the reference and the inputs of a published image that has these engines."""
        for recipe in self._candidates:
            for stack in (
                recipe.stack(),
                replace(self._stack, recipe=recipe).with_local_images().stack(),
            ):
                if reference := pins().published.get(stack.id):
                    return reference, stack
        return None

    def _harness_on(self, image: str, made_of: BuildInputs) -> Stages:
        old = " ".join(str(PREFIX / name) for name in ("python", "harness", "schemas", "images"))
        stack = (f"FROM {image} AS stack", f"RUN rm -rf {old}", f"COPY {GIVEN.name} {GIVEN}")
        recipe = Recipe.read(self._image, (), self._options.arguments)
        given = BuildInputs({GIVEN.name: json.dumps(vars(made_of))})
        recipe = replace(recipe, stages=recipe.stages | {"stack": stack}, given=given)
        return Stages(self._engine, recipe, FINAL, self._options)

    @docker_errors("list its images")
    def todo(self) -> list[work.Work]:
        if published := self._published():
            pull = [] if self._engine.image(published[0]) else [work.pulling(published[0])]
            return [*pull, *self._harness_on(*published).todo()]
        if self._is_todays:
            return self._in_one.todo()
        return [*self._stack.todo(), *self._harness_on("scratch", TODAY).todo()]

    def third_party_images(self) -> list[str]:
        """Return the images that the build starts from."""
        harness = self._harness_on("scratch", TODAY)
        stages = [harness] if self._published() else [self._stack, harness]
        arguments = (
            item for stage in stages for item in stage.with_local_images().arguments.items()
        )
        return list(dict.fromkeys(name for key, name in arguments if key in IMAGE_ARGUMENTS))

    def with_current_harness(self, image: str, record: ImageRecord) -> str:
        """Return the name of a finished image with this release's harness on it."""
        if record.harness == harness_sha256():
            return image
        return self._harness_on(image, BuildInputs(record.recipe, record.stack.arguments)).build()

    @docker_errors("pull an image")
    def pull(self) -> None:
        if not self._published():
            self._stack.pulled()
        self._harness_on("scratch", TODAY).pulled()

    def build(self) -> str:
        """Make the image, and return its tag."""
        with docker_errors(f"build {self._image}"):
            if published := self._published():
                try:
                    upstream.obtain(self._engine, published[0], None)
                except MissingRequirementError as error:
                    log.warning("%s It is built from its recipe instead.", error)
                else:
                    return self._harness_on(*published).build()
            if self._is_todays:
                return self._in_one.build()
            stack = self._stack.build()
            return self._harness_on(stack, self._stack.with_local_images().stack()).build()
