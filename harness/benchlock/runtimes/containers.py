"""Creating and removing a container, talking to it, and copying files in and out."""

import io
import logging
import os
import socket
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import requests
from docker.errors import APIError, DockerException, NotFound
from docker.models.containers import Container
from docker.utils.socket import frames_iter

from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import write_atomically
from benchlock.base.units import MIB
from benchlock.builds import docker_engine, upstream
from benchlock.builds.docker_engine import LABEL, DockerEngine, docker_errors
from benchlock.hardware.doctor import Finding, finding
from benchlock.hardware.target import Target
from benchlock.recipes.build_inputs import pins
from benchlock.records.folder import RunFolder
from benchlock.records.plan import HarnessRequest
from benchlock.runtimes import passthrough

_WRITTEN_THERE = ("journal", "logs", "artifacts")


def confined(engine: DockerEngine, image: str) -> dict[str, Any]:
    """Return the arguments of `containers.create` for a container with the fewest privileges."""
    # In a rootless engine the container's root is the caller, and another host has no caller.
    as_root = engine.is_rootless or engine.is_remote
    # SELinux would block the GPU and the user's files, whose labels are not ours to change.
    unlabelled = (
        ["label=disable"] if engine.is_podman or engine.has_security_option("selinux") else []
    )
    return {
        "image": image,
        "user": "0:0" if as_root else f"{os.getuid()}:{os.getgid()}",
        # Without USER, PyTorch fails on an unlisted uid: https://github.com/pytorch/pytorch/issues/140765
        "environment": {"HOME": "/tmp", "USER": "benchlock"},
        "hostname": "benchlock",
        "tmpfs": {"/tmp": "mode=1777"},
        "shm_size": "1g",
        "read_only": True,
        "network_mode": "none",
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges", *unlabelled],
        "use_config_proxy": False,
    }


@contextmanager
def created(engine: DockerEngine, **settings: Any) -> Iterator[Container]:
    """Create a container, and remove it when the block ends."""
    with _passthrough_errors():
        if engine.is_podman:
            container = docker_engine.create(engine.client, settings)
        else:
            container = engine.client.containers.create(**settings)
    try:
        yield container
    finally:
        remove(container)


def lines_of(frames: Iterable[tuple[int, bytes]]) -> Iterator[bytes]:
    """Reassemble the lines of a container's streams from their interleaved frames."""
    rest: dict[int, bytes] = {}
    for stream, data in frames:
        *whole, rest[stream] = (rest.get(stream, b"") + data).split(b"\n")
        yield from whole


@contextmanager
def attached(container: Container) -> Iterator[tuple[socket.socket, Iterator[tuple[int, bytes]]]]:
    """Start a container, and give its stdin and its output, as frames of stream 1 or 2."""
    streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
    with closing(container.attach_socket(params=streams)) as connection:
        wire: socket.socket = connection._sock  # type: ignore[union-attr]  # noqa: SLF001
        wire.settimeout(None)
        with closing(wire):
            with _passthrough_errors():
                container.start()
            yield wire, frames_iter(connection, tty=False)  # type: ignore[no-untyped-call]


@contextmanager
def started(
    container: Container, request: HarnessRequest | None = None
) -> Iterator[Iterator[bytes]]:
    """Start a container with the request on its stdin, and give the lines that it prints."""
    with attached(container) as (stdin, frames):
        if request:
            stdin.sendall(f"{request.model_dump_json()}\n".encode())
        yield lines_of(frames)


def output(engine: DockerEngine, **settings: Any) -> list[str]:
    """Run a short-lived container, and return the lines that it prints."""
    with created(engine, **settings, auto_remove=True) as container, started(container) as lines:
        return [line.decode(errors="replace").strip() for line in lines]


@contextmanager
def _passthrough_errors() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        if fix := passthrough.known_fix(str(error.explanation)):
            raise MissingRequirementError(
                f"The container cannot get the GPU: {error.explanation}. {fix}."
            ) from error
        raise


def remove(container: Container) -> None:
    with suppress(NotFound):
        try:
            container.remove(force=True, v=True)
        except APIError:
            container.wait(condition="removed", timeout=60)  # It was already removing itself.


def packed(files: Mapping[str, Path]) -> Iterator[bytes]:
    """Yield a tar of the files in pieces, so that large weights never sit in memory."""
    for name, path in files.items():
        member = tarfile.TarInfo(name)
        member.size = path.stat().st_size
        yield member.tobuf()
        with path.open("rb") as file:
            yield from iter(lambda: file.read(MIB), b"")
        # An empty chunk would end the request.
        yield from filter(None, [bytes(-member.size % tarfile.BLOCKSIZE)])
    yield bytes(2 * tarfile.BLOCKSIZE)


def collect(container: Container, there: Path, folder: RunFolder) -> None:
    """Copy what the harness wrote in a container into the run folder.

    No local file is replaced and the result comes last, so the copy may be cut off at any point.
    """
    with tempfile.TemporaryFile(dir=folder.path) as packed:
        packed.writelines(container.get_archive(str(there))[0])
        packed.seek(0)
        with tarfile.open(fileobj=packed, mode="r:") as archive:
            files = {PurePosixPath(file.name).parts[1:]: file for file in archive if file.isfile()}
            wanted = [parts for parts in files if parts[1:] and parts[0] in _WRITTEN_THERE]
            last = files.keys() & {(folder.result_file.name,)}
            # A launch's log is written before its journal entry.
            for parts in (*sorted(wanted, key=lambda name: (name[0] == "journal", name)), *last):
                path = folder.path.joinpath(*parts)
                if not any(part.startswith(".") for part in parts) and not path.exists():
                    write_atomically(
                        path, (archive.extractfile(files[parts]) or io.BytesIO()).read()
                    )


log = logging.getLogger(__name__)
_PASSED = "the trial passed"
# The arguments are the device nodes that an engine must be able to open.
_OPEN_NODES = """
for node; do
  [ -e "$node" ] || { echo "$node is missing"; exit; }
  true 2>&1 <>"$node" || exit
done
"""
_LOAD_CUDA = """
LD_PRELOAD=libcuda.so.1 /bin/true 2>&1 | grep -q libcuda && { echo libcuda.so.1 is missing; exit; }
"""
# The device number of nvidia-uvm changes between boots, and a CDI spec may hold an old one:
# https://github.com/NVIDIA/nvidia-container-toolkit/issues/1934
_CHECK_UVM = """
loaded=$(sed -n 's/^ *\\([0-9]*\\) nvidia-uvm$/\\1/p' /proc/devices)
given=$((0x$(stat -L -c %t /dev/nvidia-uvm)))
[ "${loaded:-$given}" = "$given" ] || { echo "nvidia-uvm is device $given, not $loaded"; exit; }
"""
# See https://bugs.launchpad.net/snapd/+bug/1908448.
LEAVE_SNAP = (
    "Ubuntu's snap of Docker cannot start a container that gives up its privileges. Install Docker "
    "from apt instead (sudo snap remove docker && sudo apt install docker.io), or Podman."
)


def findings(engine: DockerEngine, target: Target, may_pull: bool = True) -> Iterator[Finding]:
    """Check that the engine can pass the target's GPUs, and then try it in a small container."""
    static = list(passthrough.findings(target, engine))
    yield from static
    is_in_doubt = bool(target.gpus) or engine.is_snap
    # A remote host has run such a container already, for its survey.
    if not is_in_doubt or engine.is_remote or any(f.outcome == "fail" for f in static):
        return
    subject = f"a {engine.name.title()} container"
    if not (image := _small_image(engine, may_pull)):
        if engine.is_snap:
            yield finding("container", False, "Docker is a snap", LEAVE_SNAP)
        return
    if not (problem := _problem(engine, target, image)):
        detail = f"{subject} can open the card" if target.gpus else f"{subject} starts"
        yield Finding(name="container", outcome="pass", detail=detail)
        return
    fix = passthrough.fix_for(problem, engine, target)
    if engine.is_snap and "not permitted" in problem:
        fix = LEAVE_SNAP
    yield finding("container", False, f"{subject} fails: {problem}", fix)


@docker_errors("list its images")
def _small_image(engine: DockerEngine, may_pull: bool) -> str | None:
    """Return the Debian base of about 30 MB that most runs need anyway, if it can be had."""
    reference = pins().images["debian"].reference
    if may_pull and (problem := upstream.pull_if_absent(engine, reference)):
        log.debug("No container is tried: %s", problem)
    return upstream.local_name(engine, reference)


def _script(target: Target) -> list[str]:
    """Return the shell's arguments: a script that prints what is wrong, and the nodes to open."""
    steps = [_OPEN_NODES]
    nodes = passthrough.device_nodes(target)
    if target.gpus and target.backend == "cuda":
        is_wsl = target.machine.host.wsl
        nodes = ["/dev/dxg"] if is_wsl else ["/dev/nvidiactl", "/dev/nvidia-uvm"]
        steps += [_LOAD_CUDA] if is_wsl else [_LOAD_CUDA, _CHECK_UVM]
    return ["-c", "".join([*steps, f"echo {_PASSED}"]), "sh", *nodes]


def _problem(engine: DockerEngine, target: Target, image: str) -> str | None:
    """Run the trial, and return the container's or the engine's own words on what went wrong."""
    settings = confined(engine, image) | passthrough.settings(engine, target)
    settings |= {"entrypoint": ["sh", *_script(target)], "labels": {LABEL: "trial"}}
    try:
        printed = output(engine, **settings, mounts=[])
    except (DockerException, requests.RequestException, MissingRequirementError) as error:
        cause = error.__cause__ if isinstance(error, MissingRequirementError) else error
        return str(getattr(cause, "explanation", None) or error).strip()
    return None if _PASSED in printed else " ".join(printed)[-300:] or "it printed nothing"
