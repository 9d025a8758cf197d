"""Builds an image of the engines and the current harness, and pushes it to a registry."""

import json
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import tomli_w

from benchlock.base import shipped, system
from benchlock.base.errors import BadInputError, MissingRequirementError, nearest
from benchlock.base.files import read_toml, write_atomically
from benchlock.base.spelling import fixed_word
from benchlock.builds import upstream, work
from benchlock.builds.docker_engine import DockerEngine, docker_errors
from benchlock.builds.stages import FINAL, MIRRORS, BuildOptions, Stages, upstream_images
from benchlock.engines.torch_worker import job
from benchlock.hardware.target import image_for
from benchlock.recipes.build_inputs import TODAY, BuildInputs, flash_layers, pins
from benchlock.recipes.catalog import card_name, catalog, image_name, image_spelled, suggestion
from benchlock.recipes.recipe import ENGINE_STAGES, Recipe, engine_kinds
from benchlock.recipes.stack import GIVEN, PREFIX, ImageRecord, harness_sha256
from benchlock.records.cards import described_gpu

log = logging.getLogger(__name__)
_REPOSITORY = re.compile(r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*")


def _require_flash_support(layer: str, image: str, architecture: str | None) -> None:
    reason = job.card_lacks("auto", layer, architecture)
    if catalog().images[image].backend != "cuda":
        reason = "it is pinned for NVIDIA's cards only"
    if reason:
        raise BadInputError(f"--engine {layer}, on {image}: {reason}. Name another image.")


class ImageBuild:
    """The build of one of images/ with some engines. `inputs` may hold an older recipe."""

    def __init__(
        self,
        engine: DockerEngine,
        image: str,
        engines: Collection[str],
        options: BuildOptions,
        inputs: BuildInputs = TODAY,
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
            _require_flash_support(layer, image, whole.arguments.get("ARCHITECTURE"))
        wanted = Recipe.read(image, engines, options.arguments, inputs)
        self._stack = Stages(engine, wanted, "stack", options)
        todays = Recipe.read(image, engines, wanted.arguments)
        # Today's recipe builds the stack and the harness in one pass. An older one cannot.
        is_todays = todays.stack() == wanted.stack()
        self._one_pass = Stages(engine, todays, FINAL, options) if is_todays else None
        # A published image with more engines than are needed still saves a compile.
        whole_serves = inputs == TODAY and set(engines) <= ENGINE_STAGES.keys()
        self._candidates = [wanted, whole] if whole_serves else [wanted]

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

    def _harness_on(self, image: str = "scratch", made_of: BuildInputs = TODAY) -> Stages:
        """Return the stages that put this release's harness on an image, replacing any other."""
        old = " ".join(str(PREFIX / name) for name in ("python", "harness", "schemas", "images"))
        stack = (f"FROM {image} AS stack", f"RUN rm -rf {old}", f"COPY {GIVEN.name} {GIVEN}")
        recipe = Recipe.read(self._image, (), self._options.arguments)
        inputs = BuildInputs({GIVEN.name: json.dumps(vars(made_of))})
        recipe = replace(recipe, stages=recipe.stages | {"stack": stack}, given=inputs)
        return Stages(self._engine, recipe, FINAL, self._options)

    @docker_errors("list its images")
    def todo(self) -> list[work.Work]:
        if published := self._published():
            pull = [] if self._engine.image(published[0]) else [upstream.pull_work(published[0])]
            return [*pull, *self._harness_on(*published).todo()]
        if self._one_pass:
            return self._one_pass.todo()
        return [*self._stack.todo(), *self._harness_on().todo()]

    def third_party_images(self) -> list[str]:
        """Return the images that the build starts from."""
        parts = [self._harness_on()] if self._published() else [self._stack, self._harness_on()]
        names: list[str] = []
        for stages in parts:
            names += upstream_images(stages.with_local_images()).values()
        return list(dict.fromkeys(names))

    def with_current_harness(self, image: str, record: ImageRecord) -> str:
        """Return the name of a finished image with this release's harness on it."""
        if record.harness == harness_sha256():
            return image
        return self._harness_on(image, BuildInputs(record.recipe, record.stack.arguments)).build()

    @docker_errors("pull an image")
    def pull(self) -> None:
        if not self._published():
            self._stack.pull()
        self._harness_on().pull()

    def build(self) -> str:
        """Make the image, and return its tag."""
        with docker_errors(f"build {self._image}"):
            if published := self._published():
                try:
                    upstream.obtain(self._engine, published[0], None)
                except MissingRequirementError as error:
                    log.warning("%s Building the image from its recipe instead.", error)
                else:
                    return self._harness_on(*published).build()
            if self._one_pass:
                return self._one_pass.build()
            stack = self._stack.build()
            return self._harness_on(stack, self._stack.with_local_images().stack()).build()


def build(name: str, engines: Sequence[str], options: BuildOptions) -> str:
    """Build the image of this name, or the one for a card of this name, and return its tag."""
    system.require_linux("Building an image")
    card = card_name(name)
    images = catalog().images
    named = image_for(described_gpu(card))[0] if card and card in catalog().cards else name
    if not (recipe := catalog().recipe_of(image_spelled(named))):
        raise BadInputError(f'unknown image "{name}". {suggestion(name, images)}')
    image, architecture = recipe
    options = options.for_architecture(architecture)
    engines = [fixed_word(engine, engine_kinds()) for engine in engines]
    if unknown := [engine for engine in engines if engine not in engine_kinds()]:
        hint = nearest(unknown[0], engine_kinds())
        raise BadInputError(f"--engine {unknown[0]}: unknown engine. {hint}")
    if "pytorch" in engines and not images[image].pytorch:
        raise BadInputError(f"--engine pytorch: there is none for {image}. Name another image.")
    docker = DockerEngine.connect(options.runtime)
    image_build = ImageBuild(docker, image, engines or list(ENGINE_STAGES), options)
    if (built := image_name(image, options.arguments.get("ARCHITECTURE"))) != image:
        log.info("The image %s is the recipe images/%s, built for its architecture.", built, image)
    for step in image_build.todo():
        log.info("To do: %s", step)
    return image_build.build()


def push(image: str, repository: str, engines: Sequence[str], options: BuildOptions) -> str:
    """Build and push an image, and return its line for the `[published]` table of the pins."""
    if not _REPOSITORY.fullmatch(repository):
        raise BadInputError(f"{repository}: expected REGISTRY/NAME, in lower case and with no tag.")
    built = build(image, engines, options)
    docker = DockerEngine.connect(options.runtime)
    with docker_errors(f"push to {repository}"):
        stack = docker.record(built).stack
        architecture = stack.arguments.get("ARCHITECTURE")
        tag = f"{image_name(stack.image, architecture)}-{stack.id[:12]}"
        docker.client.api.tag(built, repository, tag)
        log.info("Pushing %s:%s", repository, tag)
        digest = _send(docker, repository, tag)
    _list_as_published(stack.id, f"{repository}@{digest}")
    pinned = BuildOptions().for_architecture(architecture).arguments
    if stack.id != Recipe.read(stack.image, stack.engines, pinned).stack().id:
        log.warning("Only a run with the same base and build arguments will pull this image.")
    return f'"{stack.id}" = "{repository}@{digest}"\n'


def _send(docker: DockerEngine, repository: str, tag: str) -> str:
    digest = None
    for event in docker.client.api.push(repository, tag, stream=True, decode=True):
        if "error" in event:
            raise MissingRequirementError(
                f"{repository} refused the image: {event['error']}. "
                "Check the address, and `docker login`."
            )
        if match := re.search(r"digest: (sha256:[0-9a-f]{64})", event.get("status", "")):
            digest = match[1]
    if not digest:
        raise MissingRequirementError(f"{repository} gave no digest for {tag}. Push it again.")
    return digest


def _list_as_published(stack_id: str, reference: str) -> None:
    if not (shipped.ROOT / "noxfile.py").exists():
        log.info("Add the printed line under [published] in images/pins.toml of a checkout.")
        return
    file = shipped.IMAGES / "pins.toml"
    # [published] is the file's last table. Rewriting only its lines keeps the comments above it.
    head, heading, _ = file.read_text(encoding="utf-8").rpartition("\n[published]\n")
    published = read_toml(file)["published"] | {stack_id: reference}
    write_atomically(file, head + heading + tomli_w.dumps(published))
    log.info("The image is now listed as published in %s.", file)
