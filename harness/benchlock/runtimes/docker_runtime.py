"""The Docker and Podman runtimes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchlock import cache
from benchlock.base import head_start, meter
from benchlock.base.errors import MissingRequirementError, StepError
from benchlock.builds import steps, upstream
from benchlock.builds.docker_engine import LABEL, DockerEngine, docker_errors
from benchlock.builds.image import ImageBuild
from benchlock.builds.stages import Stages
from benchlock.builds.steps import Command
from benchlock.builds.work import Work
from benchlock.hardware.doctor import Finding
from benchlock.hardware.target import CUDA_CACHE
from benchlock.recipes.catalog import catalog
from benchlock.recipes.recipe import Recipe
from benchlock.records.machine import RuntimeInfo
from benchlock.records.plan import HarnessRequest
from benchlock.runtimes import containers, passthrough
from benchlock.runtimes.runtime import (
    OUT,
    ReadyStack,
    Runtime,
    RuntimeSetup,
    command_mounts,
    container_inputs,
    follow,
    with_container_paths,
)

_CERTIFICATES = Path("/certificates.pem")


class DockerRuntime(Runtime):
    """The runtime that builds or pulls an image, and runs the harness in a confined container."""

    def __init__(self, engine: DockerEngine, setup: RuntimeSetup) -> None:
        super().__init__(setup)
        self.name = engine.name
        self._engine = engine
        self._options = setup.options.for_architecture(setup.target.architecture)
        # A compressed layer has about half of its unpacked size.
        self.disk_factor = 1.5 if engine.keeps_compressed_layers else 1
        self._built_image = None if catalog().recipe_of(setup.image) else setup.image
        is_cut_off = engine.is_rootless and not engine.is_podman and not engine.is_remote
        if setup.uses_loopback and is_cut_off:
            raise MissingRequirementError(
                "A rootless Docker's containers cannot reach this machine's loopback. "
                "Pass --runtime native, or name the server by another address."
            )

    @property
    def store(self) -> Path:
        return self._engine.store

    def findings(self) -> Iterable[Finding]:
        return containers.findings(self._engine, self.setup.target)

    def _build(self, engines: set[str]) -> ImageBuild:
        image = self.setup.target.image
        return ImageBuild(self._engine, image, engines, self._options, self.setup.recipe)

    @docker_errors("list its images")
    def todo(self, engines: set[str]) -> list[Work]:
        if image := self._built_image:
            return [] if self._engine.image(image) else [upstream.pull_work(image)]
        return self._build(engines).todo()

    @docker_errors("list its images")
    def compile_stage(self, backend: str) -> str | None:
        recipe = Recipe.read(self.setup.target.image, ["llama.cpp"], self._options.arguments)
        return Stages(self._engine, recipe, f"compile-{backend}", self._options).image_id()

    @docker_errors("list its images")
    def unobtainable_image(self, engines: set[str]) -> str | None:
        """Return the name of an image that the build needs and that cannot be pulled, if any."""
        needed = self._build(engines).third_party_images()
        lacking = (name for name in needed if not upstream.can_obtain(self._engine, name))
        return next((name.partition("@")[0] for name in lacking), None)

    def pull(self, engines: set[str]) -> None:
        if not self._built_image:
            self._build(engines).pull()

    def install(self, engines: set[str]) -> ReadyStack:
        with docker_errors("prepare the image"):
            if self._built_image:
                name = upstream.obtain(self._engine, self._built_image, None)
                record = self._engine.record(name)
                self.setup.target.require_fit(name, record.stack)
                # The image's own harness may be of another release, which takes another request.
                runnable = self._build(set()).with_current_harness(name, record)
            else:
                name = runnable = self._build(engines).build()
                record = self._engine.record(name)
            image_id = self._engine.image_id(runnable)
        version = self._engine.info.get("ServerVersion")
        runtime = RuntimeInfo(name=self._engine.name, version=version, image_id=image_id)
        return self._from_image(name, record, runtime, engines)

    @meter.ending()
    @docker_errors("run a container")
    def call(self, command: Command, image: str | None) -> None:
        settings = containers.confined_settings(self._engine, str(image))
        settings["environment"] |= command.env
        settings |= {"entrypoint": list(map(str, command.words)), "working_dir": str(command.cwd)}
        settings["mounts"] = containers.bind_mounts(*command_mounts(command))
        with containers.create(self._engine, **settings, labels={LABEL: "tool"}) as container:
            container.start()
            output = steps.BuildOutput()
            for chunk in container.logs(stream=True, follow=True):
                output.add(chunk.decode(errors="replace"))
            if container.wait()["StatusCode"]:
                raise StepError(f"{command.purpose} failed.{output.tail()}")

    def _harness_settings(self, request: HarnessRequest) -> dict[str, Any]:
        """Return the arguments of `containers.create` for the harness, without the mounts."""
        image = str(request.plan.environment.runtime.image_id)
        settings = containers.confined_settings(self._engine, image)
        if any(site.engine.external for site in request.engines.values()):
            # On the host's network a URL, a loopback one too, means what it means on the host.
            settings["network_mode"] = "host"
        for_harness = {"labels": {LABEL: request.plan.run_id}, "stdin_open": True}
        return settings | for_harness | passthrough.settings(self._engine, self.setup.target)

    @docker_errors("run the container")
    def execute(self, request: HarnessRequest) -> None:
        head_start.cancel()
        settings = self._harness_settings(request)
        reads = container_inputs(request)
        if certificates := host_certificates(settings):
            reads[_CERTIFICATES] = certificates
            settings["environment"]["SSL_CERT_FILE"] = str(_CERTIFICATES)
        writes = {OUT: request.folder}
        if self.setup.target.gpus and self.setup.target.backend == "cuda":
            writes[Path(CUDA_CACHE)] = cache.tool_folder("cuda")
        settings["mounts"] = containers.bind_mounts(reads, writes)
        # If benchlock is killed, stdin closes, the harness ends and the container is removed.
        with (
            containers.create(self._engine, **settings, auto_remove=True) as container,
            containers.start(container, with_container_paths(request)) as lines,
        ):
            follow(lines, request.folder)


def host_certificates(settings: dict[str, Any]) -> Path | None:
    """Return this machine's file of certificates, if the container has a network."""
    import ssl

    file = ssl.get_default_verify_paths().cafile
    return Path(file) if file and settings["network_mode"] == "host" else None
