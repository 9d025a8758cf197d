"""Building an image from its recipe."""

import io
import logging
import os
import re
import tarfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchlock.host import steps, upstream, work
from benchlock.host.docker_engine import DockerEngine, docker_errors
from benchlock.spec import shipped
from benchlock.spec.catalog import pins
from benchlock.spec.errors import BadInputError, LackingError, nearest
from benchlock.spec.files import read_text, sha256_of, sha256_of_file
from benchlock.spec.recipe import CA_FOLDER, ENGINE_STAGES, Recipe
from benchlock.spec.stack import PREFIX

log = logging.getLogger(__name__)
PROXIES = [
    name for each in ("http_proxy", "https_proxy", "no_proxy") for name in (each, each.upper())
]
MIRRORS = {"CONDA_MIRROR": "BENCHLOCK_CONDA_MIRROR", "PIP_INDEX_URL": "PIP_INDEX_URL"}
FINAL = "harness"


@dataclass(frozen=True)
class BuildOptions:
    arguments: Mapping[str, str] = field(default_factory=dict)
    ca_bundle: Path | None = None
    network: str | None = None


class ImageBuild:
    def __init__(
        self, engine: DockerEngine, image: str, engines: Collection[str], options: BuildOptions
    ) -> None:
        self._engine, self._options = engine, options
        whole = Recipe.read(image, ENGINE_STAGES, options.arguments)
        known = [*whole.arguments, *MIRRORS]
        for name in options.arguments.keys() - known:
            raise BadInputError(
                f"--build-arg {name}: {image} has no such argument. {nearest(name, known)}"
            )
        self.recipe = Recipe.read(image, engines, options.arguments).up_to(FINAL)
        self._published = None
        supersets = [whole.up_to(FINAL)] if set(engines) <= ENGINE_STAGES.keys() else []
        for candidate in (*supersets, self.recipe):
            if candidate.stack_id() in pins().published:
                self._published, self.recipe = pins().published[candidate.stack_id()], candidate

    def _buildable(self) -> Recipe:
        """A published image takes the place of the stack's stages, and gets today's harness."""
        if not self._published:
            return self.recipe
        old_harness = " ".join(
            str(PREFIX / name) for name in ("python", "harness", "schemas", "images")
        )
        stack = (f"FROM {self._published} AS stack", f"RUN rm -rf {old_harness}")
        return replace(self.recipe, stages=self.recipe.stages | {"stack": stack}).up_to(FINAL)

    def _outside_images(self) -> dict[str | None, str]:
        """By the argument that names each."""
        arguments = self._buildable().arguments
        named: dict[str | None, str] = {
            k: v for k, v in arguments.items() if k in upstream.IMAGE_ARGUMENTS
        }
        return named | ({None: self._published} if self._published else {})

    def _resolved(self, names: Mapping[str | None, str]) -> Recipe:
        recipe = self._buildable()
        return replace(recipe, arguments=recipe.arguments | {k: v for k, v in names.items() if k})

    def _tag(self, recipe: Recipe, stage: str) -> str:
        """Named by all that goes into it, so an image that has the name needs no build."""
        cut = recipe.up_to(stage)
        images = (
            self._engine.image(v) for k, v in cut.arguments.items() if k in upstream.IMAGE_ARGUMENTS
        )
        files = {name: sha256_of_file(path) for name, path in cut.copied().items()}
        inputs = [cut.dockerfile(), cut.arguments, files, [image and image.id for image in images]]
        name = f"benchlock:{recipe.image}" if stage == FINAL else f"benchlock-stage:{stage}"
        return f"{name}-{sha256_of(inputs)[:12]}"

    def _missing_stages(self, recipe: Recipe) -> list[str]:
        """Costly stages get a tag, which keeps them through `docker image prune`."""
        if self._engine.image(self._tag(recipe, FINAL)):
            return []
        kept = [
            name
            for name in recipe.stages
            if re.fullmatch(r"compile-\w+|llama-cpp|ollama|python", name)
        ]
        return [name for name in kept if not self._engine.image(self._tag(recipe, name))] + [FINAL]

    def pending(self) -> list[work.Work]:
        wanted = self._outside_images()
        found = {key: upstream.at_hand(self._engine, name) for key, name in wanted.items()}
        todo = [
            work.Work(kind="pull", what=wanted[k].partition("@")[0]) for k in wanted if not found[k]
        ]
        recipe = self._resolved({key: found[key] or wanted[key] for key in wanted})
        for stage in self._missing_stages(recipe):
            backend = stage.removeprefix("compile-")
            if backend in pins().crates:
                todo.append(work.compiling(backend))
            elif backend != stage:
                lock = f"toolchain-{backend}"
                todo += [work.SOURCE] * (backend == "cpu")
                todo += [
                    work.downloading(lock, steps.download_bytes(lock)),
                    work.compiling(backend),
                ]
            for lock in re.findall(r"locks/(\S+)\.json", "\n".join(recipe.stages[stage])):
                todo.append(work.downloading(lock, steps.download_bytes(lock)))
        return todo

    def build(self) -> str:
        """The image's tag."""
        with docker_errors(f"build {self.recipe.image}"):
            names = {
                k: upstream.obtain(self._engine, v, k) for k, v in self._outside_images().items()
            }
            recipe = self._resolved(names)
            for stage in self._missing_stages(recipe):
                log.info("Building %s: %s", recipe.image, stage)
                self._build_stage(recipe.up_to(stage), self._tag(recipe, stage))
            return self._tag(recipe, FINAL)

    def _build_stage(self, recipe: Recipe, tag: str) -> None:
        network = {name: os.environ[name] for name in PROXIES if name in os.environ}
        for name, variable in MIRRORS.items():
            if value := self._options.arguments.get(name, os.environ.get(variable)):
                network[name] = value
        output = steps.BuildOutput()
        for event in self._engine.client.api.build(
            fileobj=self._context(recipe),
            custom_context=True,
            tag=tag,
            buildargs=recipe.arguments | network,
            network_mode=self._options.network,
            forcerm=True,
            rm=True,
            decode=True,
        ):
            output.add(event.get("stream", ""))
            if "error" in event:
                raise LackingError(
                    f"The build of {recipe.image} failed: {event['error']}. If a download failed, "
                    f"--ca-bundle FILE or --build-network host may help.{output.tail()}"
                )

    def _context(self, recipe: Recipe) -> io.BytesIO:
        files = {name: path.read_bytes() for name, path in recipe.copied().items()}
        bundle = self._options.ca_bundle
        # The folder as a plain `docker build` finds it, so that the two share their layers.
        files[f"{CA_FOLDER}/README.md"] = (shipped.ROOT / CA_FOLDER / "README.md").read_bytes()
        if bundle:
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
