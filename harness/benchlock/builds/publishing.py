"""`benchlock build`, and `push`, which also sends the image to a registry and pins its digest."""

import logging
import re
from collections.abc import Sequence

import tomli_w

from benchlock.base import shipped, system
from benchlock.base.errors import BadInputError, MissingRequirementError, nearest
from benchlock.base.files import write_whole
from benchlock.base.spelling import fixed_word
from benchlock.base.toml_text import read_toml
from benchlock.builds.docker_engine import DockerEngine, docker_errors
from benchlock.builds.image import ImageBuild
from benchlock.builds.stages import BuildOptions
from benchlock.hardware.target import image_for
from benchlock.recipes.card_names import card_name, image_spelled, suggestion
from benchlock.recipes.catalog import catalog, image_name
from benchlock.recipes.recipe import ENGINE_STAGES, Recipe, engine_kinds
from benchlock.records.cards import imagined

log = logging.getLogger(__name__)
_REPOSITORY = re.compile(r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*")


def build(name: str, engines: Sequence[str], options: BuildOptions) -> str:
    """Build the image of this name, or the one for a card of this name, and return its tag."""
    system.require_linux("Building an image")
    card = card_name(name)
    images = catalog().images
    named = image_for(imagined(card))[0] if card and card in catalog().cards else name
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
    for work in image_build.todo():
        log.info("To do: %s", work)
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
        log.warning(
            "It is not the pinned recipe: only a run with this base and arguments pulls it."
        )
    return f'"{stack.id}" = "{repository}@{digest}"\n'


def _send(docker: DockerEngine, repository: str, tag: str) -> str:
    digest = None
    for event in docker.client.api.push(repository, tag, stream=True, decode=True):
        if "error" in event:
            raise MissingRequirementError(
                f"{repository} did not take it: {event['error']}. "
                "Check the address, and `docker login`."
            )
        if match := re.search(r"digest: (sha256:[0-9a-f]{64})", event.get("status", "")):
            digest = match[1]
    if not digest:
        raise MissingRequirementError(f"{repository} gave no digest for {tag}. Push it again.")
    return digest


def _list_as_published(stack_id: str, reference: str) -> None:
    if not (shipped.ROOT / "noxfile.py").exists():
        log.info("This is no checkout. Put the line under [published] in images/pins.toml of one.")
        return
    file = shipped.IMAGES / "pins.toml"
    # [published] is the file's last table. Rewriting only its lines keeps the comments above it.
    head, heading, _ = file.read_text(encoding="utf-8").rpartition("\n[published]\n")
    published = read_toml(file)["published"] | {stack_id: reference}
    write_whole(file, head + heading + tomli_w.dumps(published))
    log.info("It is now listed in %s.", file)
