"""Runs the engines of other projects' images, in one container for each start of a program.

The harness runs natively, and finds a launcher where it expects an engine's program. The launcher
calls this module in the host's process, which has the connection to the container engine.
"""

import json
import os
import re
import shlex
import signal
import socket
import socketserver
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

from pydantic import GetPydanticSchema

from benchlock import cache
from benchlock.base.errors import BenchlockError
from benchlock.base.files import write_atomically
from benchlock.base.units import GIB
from benchlock.builds.docker_engine import LABEL, DockerEngine, docker_errors
from benchlock.engines import process
from benchlock.hardware.target import Target
from benchlock.records.folder import RunFolder
from benchlock.records.plan import EngineSite, HarnessRequest
from benchlock.runtimes import containers, launcher, passthrough
from benchlock.telemetry.sensor import text_of

if TYPE_CHECKING:
    from docker.models.containers import Container

# This script is the container's first process. Its stdin closes however benchlock ends, even by
# SIGKILL, and the container then stops and removes itself. $0 is the file for the exit code.
_GUARD = """
exec 3<&0
"$@" </dev/null &
program=$!
(read -r _ <&3; kill "$program"; sleep 5; kill -9 "$program") >/dev/null 2>&1 &
wait "$program"
echo "$?" >"$0"
"""
# A container that ends without an exit code was killed as a whole, as for lack of memory.
_KILLED = 128 + signal.SIGKILL
# These variables describe the host. A container has its own paths, and only the chosen GPUs.
_HOST_VARIABLES = re.compile(
    r"(LD_LIBRARY_|ROCM_)?PATH|(OLD)?PWD|SHLVL|_|LC_CTYPE|VK_(DRIVER_FILES|ICD_FILENAMES)"
    r"|ROCR_VISIBLE_DEVICES|MESA_VK_DEVICE_SELECT"
)
# vLLM and SGLang pass tensors through shared memory. This is a limit, and takes no memory itself.
_SHARED_MEMORY = 16 * GIB
# No container stays unstarted for this long, unless benchlock was killed just as it made one.
_ABANDONED_S = 60


@dataclass(frozen=True)
class EngineImage:
    """An image that is present in a container engine, with the programs that it has."""

    docker: DockerEngine
    image_id: str
    target: Target
    programs: Mapping[str, list[str]]
    """The words that start each program in the container, by the name that the harness uses."""

    def settings(self) -> dict[str, Any]:
        """Return the arguments of `containers.create` that all containers of this image share."""
        settings = containers.confined_settings(self.docker, self.image_id)
        # Other projects' programs write where they like, and all of it goes with the container.
        settings |= {"read_only": False, "tmpfs": {}, "shm_size": _SHARED_MEMORY}
        # An image's own health check would send requests while the engine is measured.
        return settings | {"healthcheck": {"test": ["NONE"]}, "labels": {LABEL: "engine"}}


class ImageSite(EngineSite):
    """An engine in an image. The harness gets a plain site with launchers in its place."""

    # This field is never validated or stored, so pydantic is kept from looking into its type.
    image: Annotated[EngineImage, GetPydanticSchema(lambda _, schema_of: schema_of(Any))]


@dataclass(frozen=True)
class _Launches:
    """The host's side of the launchers of one run."""

    request: HarnessRequest
    sites: list[ImageSite]
    scratch: Path
    """The harness's temporary folder, which each container has at the same path."""

    def serve(self, connection: socket.socket, *_: object) -> None:
        """Run one program for a launcher, and answer with its exit code."""
        descriptors = socket.recv_fds(connection, 1, 2)[1]
        with suppress(OSError, ValueError), ExitStack() as files:
            streams = [files.enter_context(os.fdopen(fd, "wb")) for fd in descriptors]
            launch = json.loads(files.enter_context(connection.makefile("rb")).readline())
            try:
                with docker_errors("run the engine's container"):
                    code = self._run(launch, connection, streams)
            except BenchlockError as error:
                streams[1].write(f"error: {error}\n".encode())
                streams[1].flush()
                code = 1
            connection.sendall(str(code).encode())

    def _run(
        self, launch: dict[str, Any], caller: socket.socket, streams: Sequence[IO[bytes]]
    ) -> int:
        site = self.sites[int(launch["engine"])]
        exit_file = self.scratch / f"exit-of-{launch['pid']}"
        exit_file.unlink(missing_ok=True)
        settings = self._settings(site, launch, exit_file)
        with (
            containers.create(site.image.docker, **settings) as container,
            containers.attach(container) as (stdin, frames),
        ):
            pid_file = process.container_pid_file(self.scratch, launch["pid"])
            write_atomically(pid_file, str(_pid_of(container)))
            threading.Thread(target=_stop_with, args=(caller, stdin), daemon=True).start()
            for stream, data in frames:
                streams[stream - 1].write(data)
                streams[stream - 1].flush()
        return int(text_of(exit_file) or _KILLED)

    def _settings(self, site: ImageSite, launch: dict[str, Any], exit_file: Path) -> dict[str, Any]:
        image = site.image
        settings = image.settings() | passthrough.settings(image.docker, image.target)
        words = [*image.programs[launch["program"]], *launch["arguments"]]
        env = {
            name: value
            for name, value in launch["env"].items()
            if name in site.engine.env or not _HOST_VARIABLES.fullmatch(name)
        }
        if port := env.pop(process.PORT, None):
            # The server listens on all of the container's addresses, and the host on loopback.
            settings |= {"network_mode": "bridge", "ports": {f"{port}/tcp": ("127.0.0.1", port)}}
            flags = r"^(--?[\w-]+=)?(127\.0\.0\.1|localhost)" + f"(:{port})?$"
            words = [re.sub(flags, r"\g<1>0.0.0.0\g<3>", word) for word in words]
            env = {n: v.replace(f"127.0.0.1:{port}", f"0.0.0.0:{port}") for n, v in env.items()}
        # Compiled kernels and downloads are kept between launches, apart from the user's own.
        home = cache.tool_folder("image-homes") / image.image_id[-12:]
        home.mkdir(exist_ok=True)
        folders = {"HOME": str(home), "CUDA_CACHE_PATH": str(home / "cuda")}
        if not Path(env.get("TMPDIR", "/")).is_relative_to(self.scratch):
            folders["TMPDIR"] = str(self.scratch)
        env |= {name: path for name, path in folders.items() if name not in site.engine.env}
        weights = {path: path for path in self.request.files.values()}
        written = (self.scratch, home, RunFolder(self.request.folder).logits)
        return settings | {
            "environment": env,
            "entrypoint": ["/bin/sh", "-c", _GUARD, str(exit_file), *words],
            "mounts": containers.bind_mounts(weights, {p: p for p in written if p.exists()}),
            "stdin_open": True,
            "auto_remove": True,
        }


def _stop_with(caller: socket.socket, stdin: socket.socket) -> None:
    """Stop the container's program when its launcher is told to stop, or is gone."""
    with suppress(OSError):
        caller.recv(1)
    with suppress(OSError):
        stdin.sendall(b"\n")


def _pid_of(container: "Container") -> int:
    """Return the container's first process, or 0 if it has ended or runs in a virtual machine."""
    from docker.errors import NotFound

    with suppress(NotFound):
        container.reload()
        pid = int(container.attrs["State"]["Pid"])
        if str(container.id) in (text_of(Path(f"/proc/{pid}/mountinfo")) or ""):
            return pid
    return 0


@docker_errors("list its containers")
def _remove_abandoned(docker: DockerEngine) -> None:
    from docker.errors import NotFound

    unstarted = {"label": f"{LABEL}=engine", "status": "created"}
    for listed in docker.client.api.containers(all=True, filters=unstarted):
        if time.time() - listed["Created"] > _ABANDONED_S:
            with suppress(NotFound):
                docker.client.api.remove_container(listed["Id"], v=True)


def _with_launchers(site: ImageSite, index: int, folder: Path) -> EngineSite:
    """Write a launcher for each of the image's programs, and return the site that has those."""
    programs = folder / str(index)
    programs.mkdir()
    for name in site.image.programs:
        words = [sys.executable, "-I", "-S", launcher.__file__, str(folder), str(index), name]
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n', "utf-8")
        (programs / name).chmod(0o755)
    engine = site.engine
    if engine.command:
        command = [str(programs / Path(engine.command[0]).name), *engine.command[1:]]
        engine = engine.model_copy(update={"command": command})
    return EngineSite(engine=engine, programs=programs, secrets=site.secrets)


@contextmanager
def serve_launchers(request: HarnessRequest) -> Iterator[tuple[HarnessRequest, dict[str, str]]]:
    """Yield the request with launchers for its images, and the variables that the harness needs."""
    in_images = {n: site for n, site in request.engines.items() if isinstance(site, ImageSite)}
    if not in_images:
        yield request, {}
        return
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchlock-")))
        # The launchers are in the cache, since /tmp may forbid running programs.
        cached = tempfile.TemporaryDirectory(dir=cache.tool_folder("launchers"))
        folder = Path(stack.enter_context(cached))
        sites = dict(request.engines)
        for index, (name, site) in enumerate(in_images.items()):
            _remove_abandoned(site.image.docker)
            sites[name] = _with_launchers(site, index, folder)
        # A socket's path can have at most 107 bytes, so it is named through a descriptor.
        descriptor = os.open(folder, os.O_PATH)
        stack.callback(os.close, descriptor)
        address = f"/proc/self/fd/{descriptor}/{launcher.SOCKET}"
        launches = _Launches(request, list(in_images.values()), scratch)
        server = socketserver.ThreadingUnixStreamServer(address, launches.serve)  # type: ignore[arg-type]
        stack.enter_context(server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        variables = {"TMPDIR": str(scratch), process.LAUNCHERS: str(scratch)}
        yield request.model_copy(update={"engines": sites}), variables
