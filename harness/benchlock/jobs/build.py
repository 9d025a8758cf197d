"""`benchlock build`."""

import logging
from collections.abc import Sequence

from benchlock.host.docker_engine import DockerEngine, docker_errors
from benchlock.host.image import ImageBuild
from benchlock.host.stages import BuildOptions
from benchlock.spec.catalog import catalog
from benchlock.spec.errors import BadInputError, nearest
from benchlock.spec.recipe import ENGINE_STAGES, engine_kinds

log = logging.getLogger(__name__)


def build(name: str, engines: Sequence[str], options: BuildOptions) -> str:
    """`name` is an image or a card. Returns the built image's tag."""
    cards, images = catalog().cards, catalog().images
    image = cards[name].image if name in cards else name
    if image not in images:
        raise BadInputError(f'unknown image "{name}". {nearest(name, [*images, *cards])}')
    for engine in set(engines) - set(engine_kinds()):
        raise BadInputError(f"--engine {engine}: unknown engine. {nearest(engine, engine_kinds())}")
    if "pytorch" in engines and not images[image].pytorch:
        raise BadInputError(f"--engine pytorch: there is none for {image}. Name another image.")
    image_build = ImageBuild(DockerEngine.connect(), image, engines or list(ENGINE_STAGES), options)
    with docker_errors("list its images"):
        for each in image_build.pending():
            log.info("To do: %s", each)
    return image_build.build()
