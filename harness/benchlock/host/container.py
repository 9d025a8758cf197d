"""The Docker runtime."""

import io
import os
import socket
import ssl
import tarfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from docker.errors import APIError, NotFound
from docker.types import Mount
from docker.utils.socket import frames_iter

from benchlock.host import cache, passthrough, steps, upstream
from benchlock.host.docker_engine import DockerEngine, docker_errors
from benchlock.host.image import BuildOptions, ImageBuild
from benchlock.host.runtime import Prepared, follow
from benchlock.host.target import Target
from benchlock.host.work import Work
from benchlock.spec.catalog import catalog
from benchlock.spec.errors import BadInputError, LackingError
from benchlock.spec.plan import Order
from benchlock.spec.stack import PREFIX, RECORD, ImageRecord, Runtime

LABEL = "benchlock.run"
OUT = Path("/out")
CERTIFICATES = "/certificates.pem"


class DockerCarrier:
    def __init__(
        self, engine: DockerEngine, target: Target, image: str | None, options: BuildOptions
    ) -> None:
        self._engine, self._target, self._options = engine, target, options
        self._given = None if image in catalog().images else image

    def _build(self, engines: set[str]) -> ImageBuild:
        return ImageBuild(self._engine, self._target.image, engines, self._options)

    def pending(self, engines: set[str]) -> list[Work]:
        with docker_errors("list its images"):
            if not self._given:
                return self._build(engines).pending()
            return [] if self._engine.image(self._given) else [Work(kind="pull", what=self._given)]

    def prepare(self, engines: set[str]) -> Prepared:
        with docker_errors("prepare the image"):
            name = (
                upstream.obtain(self._engine, self._given, None)
                if self._given
                else self._build(engines).build()
            )
            image_id = str(self._engine.client.images.get(name).id)
            text = cache.remembered(
                "images", image_id.replace(":", "-"), lambda: self._record(name)
            )
        record = ImageRecord.model_validate_json(text)
        stack, target = record.stack, self._target
        if missing := engines - stack.engines.keys():
            raise LackingError(
                f"The image {name} lacks {', '.join(sorted(missing))}. Build it with them."
            )
        built_for = (stack.backend, stack.arguments.get("ARCHITECTURE", target.architecture))
        if self._given and built_for != (target.backend, target.architecture):
            raise LackingError(
                f"The image {name} is built as {stack.image}, but this run is for "
                f"{target.hardware.title}. Use an image of {target.image}."
            )
        runtime = Runtime(
            name="docker", version=self._engine.info.get("ServerVersion"), image_id=image_id
        )
        return Prepared(
            runtime, stack, record.recipe, {kind: PREFIX / kind / "bin" for kind in engines}
        )

    def _record(self, name: str) -> str:
        container = self._engine.client.containers.create(name, ["none"], labels={LABEL: "record"})
        try:
            chunks, _ = container.get_archive(str(RECORD))
            with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
                return (archive.extractfile(RECORD.name) or io.BytesIO()).read().decode()
        except NotFound as error:
            raise BadInputError(
                f"--image {name}: it has no {RECORD}. Name an image made from benchlock's images/."
            ) from error
        finally:
            container.remove(force=True)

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

    def call(
        self, prepared: Prepared, program: Path, arguments: list[str], file: Path, folder: Path
    ) -> None:
        purpose = f"{program.name} {arguments[0]}"
        with docker_errors(f"run {purpose}"):
            container = self._engine.client.containers.create(
                **self._confined(prepared.runtime),
                entrypoint=[str(program), *arguments],
                working_dir=str(OUT),
                mounts=[
                    Mount(str(OUT), str(folder), "bind"),
                    Mount(str(file), str(file), "bind", read_only=True),
                ],
                labels={LABEL: "tool"},
            )
            try:
                container.start()
                if container.wait()["StatusCode"]:
                    output = steps.BuildOutput()
                    output.add(container.logs().decode(errors="replace"))
                    raise LackingError(f"{purpose} failed.{output.tail()}")
            finally:
                _remove(container)

    def settings(self, order: Order) -> dict[str, Any]:
        """Arguments for `containers.create`."""
        mounts = [
            Mount(f"/models/{name}", str(path), "bind", read_only=True)
            for name, path in order.files.items()
        ]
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
