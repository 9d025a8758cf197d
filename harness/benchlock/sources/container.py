"""Engines in container images: copied out of a benchlock image, or run in another project's."""

import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from benchlock import cache
from benchlock.base import shipped, system
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import programs, upstream
from benchlock.builds.docker_engine import DockerEngine, docker_errors, short_name
from benchlock.builds.image import ImageBuild
from benchlock.builds.upstream import host_and_path, repository_of
from benchlock.builds.work import Work
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import Params
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.catalog import catalog
from benchlock.recipes.stack import PREFIX, EngineBuild, EngineOrigin, hash_binaries
from benchlock.records.plan import EngineSite
from benchlock.records.registry import CONTAINERS
from benchlock.runtimes import containers
from benchlock.runtimes.engine_containers import EngineImage, ImageSite
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources.source import CachedBuild, Context, Source

_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/-]{0,300}(@sha256:[0-9a-f]{64})?", re.ASCII)
_PUBLIC_REGISTRY = re.compile(r"(docker|ghcr|quay|nvcr)\.io|public\.ecr\.aws|registry\.gitlab\.com")
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1)(:\d+)?")
# In a stored reference, these stand for a registry that may be private, and for none at all.
_PRIVATE = "<private>"
_UNPUSHED = "<unpushed>"
# llama.cpp's own images have their programs in /app, which is not on their PATH.
_FIND_PROGRAMS = f"""
PATH="$PATH:/app:{PREFIX}/llama.cpp/bin:{PREFIX}/ollama/bin"
for name; do echo "$name=$(command -v "$name")"; done
"""


def _connect(context: Context) -> DockerEngine:
    """Connect to the container engine that `--runtime` names, or else to Docker or Podman."""
    return DockerEngine.connect(context.runtime if context.runtime in CONTAINERS else "container")


def _is_benchlock_image(docker: DockerEngine, name: str) -> bool:
    """Return whether the image is here, and was built from benchlock's recipes."""
    with suppress(BadInputError):
        return bool(docker.image(name) and docker.record(name))
    return False


@dataclass(frozen=True)
class _ImageCopy(CachedBuild):
    """The engines of a benchlock image: one that Docker has, or one that a bundle describes."""

    word = "image"

    docker: DockerEngine
    image: str | ImageBuild
    identity: EngineOrigin
    recipe_files: Mapping[str, str]
    engine_kinds: Sequence[str]

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        docker = _connect(context)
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
        docker = _connect(context)
        options = context.build.for_architecture(target.architecture)
        inputs = BuildInputs(files, origin.arguments)
        build = ImageBuild(docker, target.image, kinds, options, inputs)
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
            image_id = self.docker.image_id(image).partition(":")[2][:12]
            copy = partial(self.docker.copy_out, image, PREFIX / engine.kind)
            prefix = cache.made(cache.root() / "prefixes" / f"image-{engine.kind}-{image_id}", copy)
        folder = prefix / engine.kind / "bin"
        binaries = hash_binaries(folder, cache.sha256)
        build = record.engines[engine.kind].model_copy(update={"binaries": binaries})
        return self._installed(EngineSite(engine=engine, programs=folder), build, repeatable=True)


def _clean_reference(reference: str) -> str:
    """Return the reference without the scheme that some tools put before it."""
    reference = reference.strip().removeprefix("docker://")
    if not _REFERENCE.fullmatch(reference) or "//" in reference:
        raise BadInputError(
            f'"{reference[:100]}" is not the name of an image. Write it as '
            "image:[REGISTRY/]NAME[:TAG][@sha256:DIGEST]."
        )
    return reference


def _pullable(reference: str, digest: str) -> str:
    """Return a reference to the digest that names its registry, since Podman assumes none."""
    host, path = host_and_path(reference)
    return f"{host}/{path}@{digest}"


@dataclass(eq=False)
class ContainerImage(Source):
    """An image whose programs the native harness starts, each time in a new container."""

    word = "image"
    starts_containers = True

    docker: DockerEngine
    target: Target
    handle: str
    """The name by which the container engine has the image, or can pull it."""
    name: str
    reference: str
    """The image as a run stores it: NAME@sha256:DIGEST, with no private host in the name."""
    _image_id: str = ""
    """The container engine's id of the image, once it is fetched."""
    _program_paths: dict[str, str] = field(default_factory=dict)
    """The path in the image of each program that was looked for. It is empty if there is none."""

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Source:
        argument = _clean_reference(argument)
        docker = _connect(context)
        repository = repository_of(argument)
        digest = argument.partition("@")[2]
        with docker_errors(f"read {argument}"):
            if _is_benchlock_image(docker, argument):
                return _ImageCopy.resolve(argument, context)
            host = host_and_path(repository)[0]
            image = docker.image(f"{repository}@{digest}" if digest else argument)
        if image and not digest:
            # Podman gives a digest to the images that it builds, under the name "localhost".
            is_built = f"localhost/{short_name(repository)}@" in str(image.attrs.get("RepoDigests"))
            digest = "" if is_built else upstream.pulled_digest(image.attrs, repository)
        elif not digest:
            digest = upstream.remote_digest(docker, argument) or ""
        if not image and not digest:
            raise MissingRequirementError(
                f"Neither {docker.name.title()} nor the registry has the image {argument}. Check "
                f"the name and the network, or fetch it yourself: {docker.name} pull {argument}"
            )
        basename = repository.rpartition("/")[2]
        name = argument.partition("@")[0].rpartition("/")[2]
        if image and not digest:
            reference = f"{_UNPUSHED}/{basename}@{image.id}"
        elif _PUBLIC_REGISTRY.fullmatch(host) or _LOOPBACK.fullmatch(host):
            reference = f"{repository}@{digest}"
        else:
            reference = f"{_PRIVATE}/{basename}@{digest}"
        handle = str(image.id) if image else _pullable(repository, digest)
        return cls(docker, context.target, handle, f"image:{name}", reference)

    @classmethod
    def restore(
        cls, origin: EngineOrigin, files: Mapping[str, str], kinds: Sequence[str], context: Context
    ) -> Source | None:
        if not (reference := origin.reference):
            return _ImageCopy.restore(origin, files, kinds, context)
        docker = _connect(context)
        digest = reference.partition("@")[2]
        with docker_errors("list its images"):
            listed = docker.client.api.images()
        for image in listed:
            names = [image["Id"], *(image.get("RepoDigests") or ())]
            if digest in (name.rpartition("@")[2] for name in names):
                return cls(docker, context.target, image["Id"], origin.name, reference)
        if not digest or reference.startswith((_PRIVATE, _UNPUSHED)):
            raise MissingRequirementError(
                f"{origin.name} is in no public registry, and {docker.name.title()} has no image "
                f"with its digest, {digest}. Get it from the publisher, and pull or load it."
            )
        handle = _pullable(_clean_reference(reference), digest)
        return cls(docker, context.target, handle, origin.name, reference)

    @classmethod
    def engine_table(cls, spelling: str, argument: str) -> dict[str, Any]:
        """Tell the kind of engine by the image's name. An unknown image suits any kind."""
        name = repository_of(_clean_reference(argument)).lower().rpartition("/")[2]
        if known := next((kind for kind in ("vllm", "sglang") if kind in name), None):
            text = (shipped.MANIFESTS / f"{known}.toml").read_text(encoding="utf-8")
            return {**tomllib.loads(text)["engines"][known], "source": spelling}
        kind = "ollama" if "ollama" in name else "llama.cpp" if "llama" in name else None
        return {"source": spelling} | ({"kind": kind} if kind else {})

    def describe(self) -> str:
        return self.name

    def stored(self) -> EngineOrigin:
        return EngineOrigin(name=self.name, source=self.word, reference=self.reference)

    def adapt(self, engine: Engine) -> Engine | None:
        is_startable = engine.command or engine.kind in ("llama.cpp", "ollama")
        return engine.without_own_build() if is_startable and not engine.external else None

    def needs_host(self) -> str | None:
        return f"{self.name} is started by benchlock on this machine."

    def check(self, name: str, engine: Engine) -> None:
        system.require_linux(f'Starting the engine "{name}"', False)
        if engine.cwd or engine.build:
            raise BadInputError(
                f'engines.{name}: "cwd" and "build" have no effect on an image. Remove them.'
            )

    @docker_errors("list its images")
    def todo(self) -> list[Work]:
        return [] if self.docker.image(self.handle) else [upstream.pull_work(self.handle)]

    def fetch(self) -> None:
        if self.todo() and (problem := upstream.pull_if_absent(self.docker, self.handle)):
            raise MissingRequirementError(
                f"{self.handle} cannot be pulled: {problem}. Check the network, and log in to its "
                f"registry if it is private ({self.docker.name} login)."
            )
        with docker_errors(f"read {self.name}"):
            self._image_id = self.docker.image_id(self.handle)

    def _run_script(self, script: str, *arguments: str) -> str:
        """Return what a shell script prints in the image, which has no GPU and no network then."""
        settings = EngineImage(self.docker, self._image_id, self.target, {}).settings()
        try:
            return containers.run_script(self.docker, settings, script, *arguments)
        except containers.ScriptError as error:
            raise MissingRequirementError(
                f"{self.name} cannot run /bin/sh: {error}. benchlock needs a shell in the image, "
                "to end the container even if benchlock is killed."
                + (f" {containers.LEAVE_SNAP}" if self.docker.is_snap else "")
            ) from error

    def _programs(self, engine: Engine) -> dict[str, list[str]]:
        """Return the words that start each of the engine's programs that the image has."""
        subcommands = programs.SUBCOMMANDS if engine.kind == "llama.cpp" else {}
        wanted = (engine.command or [])[:1] or list(subcommands or engine.capabilities.programs)
        single = [programs.SINGLE_PROGRAM] if subcommands else []
        if unknown := [name for name in (*wanted, *single) if name not in self._program_paths]:
            printed = self._run_script(_FIND_PROGRAMS, *unknown)
            for name in unknown:
                line = re.search(rf"(?m)^{re.escape(name)}=(.*)$", printed)
                self._program_paths[name] = line[1] if line else ""
        words = {}
        for name in wanted:
            if path := self._program_paths[name]:
                words[Path(name).name] = [path]
            elif single and (path := self._program_paths[programs.SINGLE_PROGRAM]):
                words[name] = [path, subcommands[name]]
        return words

    def cannot_run(self, engine: Engine, params: Params) -> str | None:
        if not self._image_id:
            return None
        program = Path((engine.command or engine.capabilities.programs)[0]).name
        advice = "check the command" if engine.command else "check the engine's kind"
        if engine.kind == "llama.cpp":
            program = programs.llama_tool(params.workload)
            advice = "llama.cpp's images that are tagged full have all its programs"
        if program in self._programs(engine):
            return None
        return f"{self.name} has no {program}; {advice}"

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        self.fetch()
        words = self._programs(engine)
        server = None if engine.command else words.get("llama-server") or words.get("ollama")
        printed = self._run_script('"$1" --version 2>&1', server[0]) if server else ""
        version, commit = programs.parse_version(printed)
        repository, _, digest = self.reference.partition("@sha256:")
        build = EngineBuild(
            kind=engine.kind,
            version=version,
            commit=commit,
            pinned=False,
            binaries={"image": digest},
        )
        # Docker 29 gives a digest to the images that it builds too, and those have a bare name.
        host = "" if repository.startswith("<") else host_and_path(repository)[0]
        is_public = "/" in repository and bool(_PUBLIC_REGISTRY.fullmatch(host))
        image = EngineImage(self.docker, self._image_id, self.target, words)
        return self._installed(ImageSite(engine=engine, image=image), build, repeatable=is_public)
