"""The Docker runtime."""

import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from docker.errors import APIError, NotFound
from docker.types import Mount
from docker.utils.socket import frames_iter

from benchlock.host import image_files, meter, passthrough, steps, upstream
from benchlock.host.docker_engine import LABEL, DockerEngine, docker_errors
from benchlock.host.image import ImageBuild
from benchlock.host.runtime import Command, Prepared, follow
from benchlock.host.stages import BuildOptions
from benchlock.host.target import Target
from benchlock.host.work import Work, pulling
from benchlock.spec.catalog import catalog
from benchlock.spec.errors import LackingError
from benchlock.spec.ingredients import TODAY, Ingredients
from benchlock.spec.plan import Order
from benchlock.spec.stack import PREFIX, Runtime

OUT = Path("/out")
CERTIFICATES = "/certificates.pem"


class DockerCarrier:
    def __init__(
        self,
        engine: DockerEngine,
        target: Target,
        image: str | None,
        options: BuildOptions,
        made_of: Ingredients = TODAY,
    ) -> None:
        self._made_of = made_of
        self._engine, self._target = engine, target
        self._options = options.for_architecture(target.architecture)
        self._given = None if image in catalog().images else image

    def _build(self, engines: set[str]) -> ImageBuild:
        return ImageBuild(self._engine, self._target.image, engines, self._options, self._made_of)

    def pending(self, engines: set[str]) -> list[Work]:
        with docker_errors("list its images"):
            if not self._given:
                return self._build(engines).pending()
            return [] if self._engine.image(self._given) else [pulling(self._given)]

    def prepare(self, engines: set[str]) -> Prepared:
        with docker_errors("prepare the image"):
            name = (
                upstream.obtain(self._engine, self._given, None)
                if self._given
                else self._build(engines).build()
            )
            image_id = str(self._engine.client.images.get(name).id)
            record = image_files.record(self._engine, name)
        stack, target = record.stack, self._target
        if missing := engines - stack.engines.keys():
            raise LackingError(
                f"The image {name} lacks {', '.join(sorted(missing))}. Build it with them."
            )
        if self._given:
            target.require_fit(name, stack)
        runtime = Runtime(
            name="docker", version=self._engine.info.get("ServerVersion"), image_id=image_id
        )
        return Prepared(
            runtime, stack, record.recipe, {kind: PREFIX / kind / "bin" for kind in engines}
        )

    def _confined(self, runtime: Runtime) -> dict[str, Any]:
        return {
            "image": runtime.image_id,
            # In rootless Docker, the container's root is the caller.
            "user": "0:0" if self._engine.is_rootless else f"{os.getuid()}:{os.getgid()}",
            "environment": {"HOME": "/tmp", "USER": "benchlock"},
            "hostname": "benchlock",
            "tmpfs": {"/tmp": "mode=1777"},
            "shm_size": "1g",
            "read_only": True,
            "network_mode": "none",
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "use_config_proxy": False,
        }

    @meter.ending()
    def call(self, prepared: Prepared, command: Command) -> None:
        confined = self._confined(prepared.runtime)
        confined["environment"] |= command.env
        writable = (Mount(str(path), str(path), "bind") for path in (command.cwd, *command.writes))
        with docker_errors("run a container"):
            container = self._engine.client.containers.create(
                **confined,
                entrypoint=list(map(str, command.words)),
                working_dir=str(command.cwd),
                mounts=[*writable, *map(_readable, command.reads)],
                labels={LABEL: "tool"},
            )
            try:
                container.start()
                output = steps.BuildOutput()
                for chunk in container.logs(stream=True, follow=True):
                    output.add(chunk.decode(errors="replace"))
                if container.wait()["StatusCode"]:
                    raise LackingError(f"{command.purpose} failed.{output.tail()}")
            finally:
                _remove(container)

    def settings(self, order: Order) -> dict[str, Any]:
        """Arguments for `containers.create`."""
        mounts = [
            Mount(f"/models/{name}", str(path), "bind", read_only=True)
            for name, path in order.files.items()
        ]
        folders = (site.programs for site in order.engines.values() if site.programs)
        mounts += map(_readable, {f.parent for f in folders if not f.is_relative_to(PREFIX)})
        confined = self._confined(order.plan.environment.runtime)
        if any(site.engine.outside for site in order.engines.values()):
            # So that a URL, loopback too, means what it does on the host.
            confined["network_mode"] = "host"
            if certificates := ssl.get_default_verify_paths().cafile:
                mounts.append(Mount(CERTIFICATES, certificates, "bind", read_only=True))
                confined["environment"]["SSL_CERT_FILE"] = CERTIFICATES
        return {
            **confined,
            "mounts": [Mount(str(OUT), str(order.folder), "bind"), *mounts],
            "labels": {LABEL: order.plan.run_id},
            # If benchlock is killed, stdin closes, the harness ends and the container goes.
            "stdin_open": True,
            "auto_remove": True,
            **passthrough.settings(self._engine, self._target),
        }

    def execute(self, order: Order) -> None:
        inside = {"folder": OUT, "files": {name: Path("/models", name) for name in order.files}}
        with docker_errors("run the container"):
            container = self._engine.client.containers.create(**self.settings(order))
            try:
                streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
                with closing(container.attach_socket(params=streams)) as attached:
                    _start(container)
                    wire: socket.socket = attached._sock  # type: ignore[union-attr]  # noqa: SLF001
                    wire.settimeout(None)
                    wire.sendall(f"{order.model_copy(update=inside).model_dump_json()}\n".encode())
                    follow(_lines(attached), order)
            finally:
                _remove(container)


def _readable(path: Path) -> Mount:
    return Mount(str(path), str(path), "bind", read_only=True)


def _start(container: Any) -> None:
    try:
        container.start()
    except APIError as error:
        for words, fix in passthrough.START_FAILURES.items():
            if words in str(error.explanation):
                raise LackingError(
                    f"Docker cannot pass the GPU: {error.explanation}. {fix}."
                ) from error
        raise


def _remove(container: Any) -> None:
    with suppress(NotFound):
        try:
            container.remove(force=True)
        except APIError:
            container.wait(condition="removed", timeout=60)  # it was already removing itself


def _lines(attached: Any) -> Iterator[bytes]:
    rest: dict[int, bytes] = {}
    for stream, data in frames_iter(attached, tty=False):  # type: ignore[no-untyped-call]
        *whole, rest[stream] = (rest.get(stream, b"") + data).split(b"\n")
        yield from whole
