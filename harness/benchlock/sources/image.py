"""An engine that is copied out of an image which benchlock built."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds.docker_engine import DockerEngine, docker_errors
from benchlock.builds.image import ImageBuild
from benchlock.builds.work import Work
from benchlock.cache import cache
from benchlock.manifest.engine import Engine
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.catalog import catalog
from benchlock.recipes.origin import EngineOrigin
from benchlock.recipes.stack import PREFIX, hash_binaries
from benchlock.records.plan import EngineSite
from benchlock.records.registry import CONTAINERS
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources.cached_build import CachedBuild
from benchlock.sources.source import Context


def connect(context: Context) -> DockerEngine:
    """Connect to the container engine that `--runtime` names, or else to Docker or Podman."""
    return DockerEngine.connect(context.runtime if context.runtime in CONTAINERS else "container")


def is_benchlocks(docker: DockerEngine, name: str) -> bool:
    """Return whether the image is here, and was built from benchlock's recipes."""
    with suppress(BadInputError):
        return bool(docker.image(name) and docker.record(name))
    return False


@dataclass(frozen=True)
class ImageCopy(CachedBuild):
    """The engines of a benchlock image: one that Docker has, or one that a bundle describes."""

    word = "image"

    docker: DockerEngine
    image: str | ImageBuild
    identity: EngineOrigin
    recipe_files: Mapping[str, str]
    engine_kinds: Sequence[str]

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        docker = connect(context)
        with docker_errors(f"read {argument}"):
            record = docker.record(argument)
        context.target.require_fit(argument, record.stack)
        identity = EngineOrigin(
            source=cls.word,
            # The registry is left out of the name, since it may be a private host.
            name=f"image:{argument.rpartition('/')[2]}",
            image=record.stack.image,
            files=BuildInputs(record.recipe).hashes,
            arguments=record.stack.arguments,
        )
        return cls(docker, argument, identity, record.recipe, list(record.stack.engines))

    @classmethod
    def restore(
        cls, origin: EngineOrigin, files: Mapping[str, str], kinds: Sequence[str], context: Context
    ) -> Self | None:
        if not origin.image:
            return None
        target = context.target
        image = catalog().images.get(origin.image)
        if not image or image.backend != target.backend:
            raise MissingRequirementError(
                f"{origin.name} is built as {origin.image}, which does not fit this card. "
                "Use a card like the publisher's."
            )
        docker = connect(context)
        options = context.build.for_architecture(target.architecture)
        build = ImageBuild(
            docker, target.image, kinds, options, BuildInputs(files, origin.arguments)
        )
        return cls(docker, build, origin, files, kinds)

    def describe(self) -> str:
        return self.identity.name

    def stored(self) -> EngineOrigin:
        return self.identity

    def files(self) -> Mapping[str, str]:
        return self.recipe_files

    def kinds(self) -> Collection[str]:
        return self.engine_kinds

    def todo(self) -> list[Work]:
        return [] if isinstance(self.image, str) else self.image.todo()

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        image = self.image if isinstance(self.image, str) else self.image.build()
        with docker_errors(f"read {image}"):
            record = self.docker.record(image).stack
            if record.drivers != stack.record.drivers:
                raise BadInputError(
                    f"The image {image} has other GPU libraries than the system that both sides "
                    "run on. Run it by itself with --image, and use `benchlock compare`."
                )
            image_id = str(self.docker.client.images.get(image).id).partition(":")[2][:12]
            copy = partial(self.docker.copy_out, image, PREFIX / engine.kind)
            prefix = cache.made(cache.root() / "prefixes" / f"image-{engine.kind}-{image_id}", copy)
        programs = prefix / engine.kind / "bin"
        binaries = hash_binaries(programs, cache.sha256)
        build = record.engines[engine.kind].model_copy(update={"binaries": binaries})
        return Installed(EngineSite(engine=engine, programs=programs), self.identified(build, True))
