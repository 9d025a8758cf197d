"""Builds a recipe's stages with a container engine."""

import hashlib
import io
import logging
import os
import re
import tarfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from benchlock import cache
from benchlock.base import meter, shipped
from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import read_text, sha256_of
from benchlock.builds import steps, upstream, work
from benchlock.builds.docker_engine import DockerEngine
from benchlock.recipes.build_inputs import pins
from benchlock.recipes.catalog import image_name
from benchlock.recipes.recipe import CA_FOLDER, IMAGE_ARGUMENTS, Recipe

log = logging.getLogger(__name__)
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
MIRRORS = {"CONDA_MIRROR": "BENCHLOCK_CONDA_MIRROR", "PIP_INDEX_URL": "PIP_INDEX_URL"}
FINAL = "harness"
# These stages get a tag of their own, which keeps them through `docker image prune`.
_COSTLY_STAGE = re.compile(r"compile-\w+|llama-cpp|ollama|python|pytorch")


@dataclass(frozen=True)
class BuildOptions:
    """The user's options for every image build."""

    arguments: Mapping[str, str] = field(default_factory=dict)
    ca_bundle: Path | None = None
    network: str | None = None
    runtime: str = "container"
    """The container engine that the commands `build` and `push` use."""

    @property
    def engine_argument(self) -> str | None:
        """The first argument that changes the pinned engines, as a base or a mirror does not."""
        return next((name for name in self.arguments if name not in ("BASE", *MIRRORS)), None)

    def for_architecture(self, architecture: str | None) -> Self:
        default = {"ARCHITECTURE": architecture} if architecture else {}
        return replace(self, arguments=default | dict(self.arguments))


def upstream_images(recipe: Recipe) -> dict[str, str]:
    """Return the third-party images that a recipe starts from, by their build arguments."""
    return {key: name for key, name in recipe.arguments.items() if key in IMAGE_ARGUMENTS}


@dataclass(frozen=True)
class Stages:
    """The stages of a recipe up to `target`, on one container engine."""

    engine: DockerEngine
    recipe: Recipe
    target: str
    options: BuildOptions

    def _with_images(self, name_for: Callable[[str, str], str]) -> Recipe:
        cut = self.recipe.up_to(self.target)
        names = {key: name_for(name, key) for key, name in upstream_images(cut).items()}
        return replace(cut, arguments=cut.arguments | names)

    def with_local_images(self) -> Recipe:
        """Return the recipe with the exact name of each upstream image that is already here."""
        return self._with_images(lambda name, _: upstream.local_name(self.engine, name) or name)

    def _tag(self, recipe: Recipe, stage: str) -> str:
        """Return a tag that hashes all the stage's inputs, so an image with it needs no build."""
        cut = recipe.up_to(stage)
        images = map(self.engine.image, upstream_images(cut).values())
        files = {name: hashlib.sha256(data).hexdigest() for name, data in cut.copied().items()}
        inputs = [cut.dockerfile(), cut.arguments, files, [image and image.id for image in images]]
        built_as = image_name(recipe.image, recipe.arguments.get("ARCHITECTURE"))
        name = f"benchlock:{built_as}" if stage == FINAL else f"benchlock-stage:{stage}"
        return f"{name}-{sha256_of(inputs)[:12]}"

    def image_id(self) -> str | None:
        """Return the id of the target's image, if that has been built."""
        image = self.engine.image(self._tag(self.with_local_images(), self.target))
        return str(image.id) if image else None

    def _missing(self, recipe: Recipe) -> list[str]:
        """List the stages that have still to be built and tagged."""
        if self.engine.image(self._tag(recipe, self.target)):
            return []
        kept = filter(_COSTLY_STAGE.fullmatch, recipe.stages)
        return [*(n for n in kept if not self.engine.image(self._tag(recipe, n))), self.target]

    def todo(self) -> list[work.Work]:
        recipe = self.with_local_images()
        todo = [
            upstream.pull_work(upstream.pullable_name(self.engine, name))
            for name in upstream_images(recipe).values()
            if not self.engine.image(name)
        ]
        for stage in self._missing(recipe):
            part = stage.removeprefix("compile-")
            compiles = part != stage
            locks = re.findall(r"locks/(\S+)\.json", "\n".join(recipe.stages[stage]))
            if stage == "compile-cpu":
                todo.append(work.source_download())
            if compiles and part not in pins().crates | pins().flash_attention:
                locks.append(f"toolchain-{part}")
            todo += (work.downloading(n, steps.download_bytes(n, recipe.given)) for n in locks)
            if compiles:
                todo.append(work.compiling(part))
        return todo

    def pull(self) -> Recipe:
        """Pull the upstream images, and return the recipe with their exact names."""
        return self._with_images(lambda name, key: upstream.obtain(self.engine, name, key))

    def build(self) -> str:
        """Build the missing stages, and return the target's tag."""
        recipe = self.pull()
        for stage in self._missing(recipe):
            log.info("Building %s: %s", recipe.image, stage)
            with nullcontext() if self.engine.is_remote else cache.busy():
                self._build_stage(recipe.up_to(stage), self._tag(recipe, stage))
        return self._tag(recipe, self.target)

    @meter.ending()
    def _build_stage(self, recipe: Recipe, tag: str) -> None:
        network = {name: os.environ[name] for name in _PROXIES if name in os.environ}
        for name, variable in MIRRORS.items():
            if value := self.options.arguments.get(name, os.environ.get(variable)):
                network[name] = value
        output = steps.BuildOutput()
        meter.tick(f"Building {recipe.image}")
        for event in self.engine.client.api.build(
            fileobj=self._context(recipe),
            custom_context=True,
            tag=tag,
            buildargs=recipe.arguments | network,
            network_mode=self.options.network,
            forcerm=True,
            rm=True,
            decode=True,
        ):
            output.add(event.get("stream", ""))
            if "error" in event:
                raise MissingRequirementError(
                    f"The build of {recipe.image} failed: {event['error']}. If a download failed, "
                    f"--ca-bundle FILE or --build-network host may help.{output.tail()}"
                )

    def _context(self, recipe: Recipe) -> io.BytesIO:
        files = recipe.copied()
        # A plain `docker build` finds this file too, so the two builds share their layers.
        files[f"{CA_FOLDER}/README.md"] = (shipped.ROOT / CA_FOLDER / "README.md").read_bytes()
        if bundle := self.options.ca_bundle:
            files[f"{CA_FOLDER}/bundle.crt"] = read_text(bundle).encode()
        files["Dockerfile"] = recipe.dockerfile().encode()
        context = io.BytesIO()
        with tarfile.open(fileobj=context, mode="w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        context.seek(0)
        return context
