"""An engine in a container image, which is locked by its digest."""

import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import requests
from docker.auth import resolve_repository_name
from docker.errors import DockerException
from docker.utils import parse_repository_tag

from benchlock import cache
from benchlock.base import shipped, system
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import programs, upstream, work
from benchlock.builds.docker_engine import DockerEngine, docker_errors, short_name
from benchlock.builds.image import ImageBuild
from benchlock.builds.work import Work, pulling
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


_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/-]{0,300}(@sha256:[0-9a-f]{64})?", re.ASCII)
_PUBLIC_REGISTRY = re.compile(r"(docker|ghcr|quay|nvcr)\.io|public\.ecr\.aws|registry\.gitlab\.com")
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1)(:\d+)?")
# In a stored reference, these stand for a registry that may be private, and for none at all.
PRIVATE = "<private>"
UNPUSHED = "<unpushed>"
# llama.cpp's own images have their programs in /app, which is not on their PATH.
_FIND = f"""
PATH="$PATH:/app:{PREFIX}/llama.cpp/bin:{PREFIX}/ollama/bin"
for name; do echo "$name=$(command -v "$name")"; done
"""


def _checked(reference: str) -> str:
    """Return the reference without the scheme that some tools put before it."""
    reference = reference.strip().removeprefix("docker://")
    if not _REFERENCE.fullmatch(reference) or "//" in reference:
        raise BadInputError(
            f'"{reference[:100]}" is not the name of an image. Write it as '
            "image:[REGISTRY/]NAME[:TAG][@sha256:DIGEST]."
        )
    return reference


def _repository(reference: str) -> str:
    """Return an image's name without its tag and its digest."""
    return str(parse_repository_tag(reference.partition("@")[0])[0])


def _remote_digest(docker: DockerEngine, reference: str) -> str:
    # Docker asks with the user's credentials and its own proxy. Podman lacks this route.
    with suppress(DockerException, requests.RequestException):
        return str(docker.client.images.get_registry_data(reference).id)
    if digest := work.digest_of(reference):
        return digest
    raise MissingRequirementError(
        f"{docker.name.title()} has no image {reference}, and its registry does not give it. Check "
        f"the name and the network, or fetch it yourself: {docker.name} pull {reference}"
    )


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
    _found: dict[str, str] = field(default_factory=dict)
    """The path in the image of each program that was looked for. It is empty if there is none."""

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Source:
        argument = _checked(argument)
        docker = connect(context)
        repository = _repository(argument)
        digest = argument.partition("@")[2]
        with docker_errors(f"read {argument}"):
            if is_benchlocks(docker, argument):
                return ImageCopy.resolve(argument, context)
            host = resolve_repository_name(repository)[0]
            image = docker.image(f"{repository}@{digest}" if digest else argument)
        if image and not digest:
            pushed = map(short_name, image.attrs.get("RepoDigests") or ())
            same = (name for name in pushed if _repository(name) == short_name(repository))
            # Podman gives a digest to the images that it builds, under the name "localhost".
            is_built = f"localhost/{short_name(repository)}@" in str(image.attrs.get("RepoDigests"))
            digest = "" if is_built else next(same, "").partition("@")[2]
        elif not digest:
            digest = _remote_digest(docker, argument)
        basename = repository.rpartition("/")[2]
        name = argument.partition("@")[0].rpartition("/")[2]
        if image and not digest:
            reference = f"{UNPUSHED}/{basename}@{image.id}"
        elif _PUBLIC_REGISTRY.fullmatch(host) or _LOOPBACK.fullmatch(host):
            reference = f"{repository}@{digest}"
        else:
            reference = f"{PRIVATE}/{basename}@{digest}"
        handle = str(image.id) if image else _pullable(f"{repository}@{digest}")
        return cls(docker, context.target, handle, f"image:{name}", reference)

    @classmethod
    def restore(
        cls, origin: EngineOrigin, files: Mapping[str, str], kinds: Sequence[str], context: Context
    ) -> Source | None:
        if not (reference := origin.reference):
            return ImageCopy.restore(origin, files, kinds, context)
        docker = connect(context)
        digest = reference.partition("@")[2]
        with docker_errors("list its images"):
            listed = docker.client.api.images()
        for image in listed:
            names = [image["Id"], *(image.get("RepoDigests") or ())]
            if digest in (name.rpartition("@")[2] for name in names):
                return cls(docker, context.target, image["Id"], origin.name, reference)
        if not digest or reference.startswith((PRIVATE, UNPUSHED)):
            raise MissingRequirementError(
                f"{origin.name} is in no public registry, and {docker.name.title()} has no image "
                f"with its digest, {digest}. Get it from the publisher, and pull or load it."
            )
        return cls(docker, context.target, _pullable(_checked(reference)), origin.name, reference)

    @classmethod
    def engine_table(cls, spelling: str, argument: str) -> dict[str, Any]:
        """Tell the kind of engine by the image's name. An unknown image suits any kind."""
        name = _repository(_checked(argument)).lower().rpartition("/")[2]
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
        return [] if self.docker.image(self.handle) else [pulling(self.handle)]

    def fetch(self) -> None:
        if self.todo() and (problem := upstream.pull_if_absent(self.docker, self.handle)):
            raise MissingRequirementError(
                f"{self.handle} cannot be pulled: {problem}. Check the network, and log in to its "
                f"registry if it is private ({self.docker.name} login)."
            )
        with docker_errors(f"read {self.name}"):
            self._image_id = str(self.docker.client.images.get(self.handle).id)

    def _printed(self, script: str, *arguments: str) -> str:
        """Return what a shell script prints in the image, which has no GPU and no network then."""
        settings = EngineImage(self.docker, self._image_id, self.target, {}).settings()
        entrypoint = ["/bin/sh", "-c", f"{script}\necho done", "sh", *arguments]
        try:
            printed = containers.output(self.docker, **settings, entrypoint=entrypoint)
        except (DockerException, requests.RequestException) as error:
            printed = [str(getattr(error, "explanation", None) or error)]
        if "done" not in printed:
            raise MissingRequirementError(
                f"{self.name} cannot run /bin/sh: {' '.join(printed)[-300:]}. benchlock needs a "
                "shell in the image, to end the container even if benchlock is killed."
                + (f" {containers.LEAVE_SNAP}" if self.docker.is_snap else "")
            )
        return "\n".join(printed)

    def _programs(self, engine: Engine) -> dict[str, list[str]]:
        """Return the words that start each of the engine's programs that the image has."""
        subcommands = programs.SUBCOMMANDS if engine.kind == "llama.cpp" else {}
        wanted = (engine.command or [])[:1] or list(subcommands or engine.capabilities.programs)
        single = [programs.SINGLE_PROGRAM] if subcommands else []
        if unknown := [name for name in (*wanted, *single) if name not in self._found]:
            printed = self._printed(_FIND, *unknown)
            for name in unknown:
                line = re.search(rf"(?m)^{re.escape(name)}=(.*)$", printed)
                self._found[name] = line[1] if line else ""
        words = {}
        for name in wanted:
            if path := self._found[name]:
                words[Path(name).name] = [path]
            elif single and (path := self._found[programs.SINGLE_PROGRAM]):
                words[name] = [path, subcommands[name]]
        return words

    def cannot_run(self, engine: Engine, params: Params) -> str | None:
        if not self._image_id:
            return None
        program = (
            Path(engine.command[0]).name if engine.command else engine.capabilities.programs[0]
        )
        advice = "check the command" if engine.command else "check the engine's kind"
        if engine.kind == "llama.cpp":
            program = programs.llama_tool(params.workload)
            advice = "llama.cpp's images that are tagged full have all its programs"
        return (
            None if program in self._programs(engine) else f"{self.name} has no {program}; {advice}"
        )

    def _version(self, words: Mapping[str, list[str]]) -> tuple[str | None, str | None]:
        """Return the version and the commit that the engine states."""
        if not (program := words.get("llama-server") or words.get("ollama")):
            return None, None
        printed = self._printed('"$1" --version 2>&1', program[0])
        if stated := programs.LLAMA_VERSION.search(printed):
            # A build that was made without llama.cpp's history has the number 0 or 1.
            return f"b{stated[1]}" if int(stated[1]) > 1 else None, stated[2]
        return next(iter(re.findall(r"version is (\d\S*)", printed)), None), None

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        self.fetch()
        words = self._programs(engine)
        version, commit = (None, None) if engine.command else self._version(words)
        repository, _, digest = self.reference.partition("@sha256:")
        build = EngineBuild(
            kind=engine.kind,
            version=version,
            commit=commit,
            pinned=False,
            binaries={"image": digest},
        )
        # Docker 29 gives a digest to the images that it builds too, and those have a bare name.
        host = "" if repository.startswith("<") else resolve_repository_name(repository)[0]
        is_public = "/" in repository and bool(_PUBLIC_REGISTRY.fullmatch(host))
        image = EngineImage(self.docker, self._image_id, self.target, words)
        return Installed(ImageSite(engine=engine, image=image), self.identified(build, is_public))


def _pullable(reference: str) -> str:
    """Return the reference with its registry, since Podman assumes none."""
    host, name = resolve_repository_name(_repository(reference))
    return f"{host}/{name}@{reference.partition('@')[2]}"
