"""Creates, runs and removes confined containers, and tries whether one can reach the GPU."""

import io
import logging
import os
import socket
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import write_atomically
from benchlock.base.units import GIB, MIB
from benchlock.builds import docker_engine, upstream
from benchlock.builds.docker_engine import LABEL, DockerEngine, docker_errors, sdk_errors
from benchlock.hardware.doctor import Finding, finding
from benchlock.hardware.target import Target
from benchlock.recipes.build_inputs import pins
from benchlock.records.folder import RunFolder
from benchlock.records.plan import HarnessRequest
from benchlock.runtimes import passthrough

if TYPE_CHECKING:
    from docker.models.containers import Container

log = logging.getLogger(__name__)
_HARNESS_FOLDERS = ("journal", "logs", "artifacts")
_SCRIPT_ENDED = "the script has ended"
# This script's arguments are the device nodes that an engine must be able to open.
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


class ScriptError(Exception):
    """A script did not run to its end in a container. The message is its output or the engine's."""


def confined_settings(engine: DockerEngine, image: str) -> dict[str, Any]:
    """Return the arguments of `containers.create` for a container with the fewest privileges."""
    # In a rootless engine the container's root is the caller, and another host has no caller.
    as_root = engine.is_rootless or engine.is_remote
    # SELinux would block the GPU and the user's files, whose labels are not ours to change.
    may_have_selinux = engine.is_podman or engine.has_security_option("selinux")
    unlabelled = ["label=disable"] if may_have_selinux else []
    return {
        "image": image,
        "user": "0:0" if as_root else f"{os.getuid()}:{os.getgid()}",
        # Without USER, PyTorch fails on an unlisted uid: https://github.com/pytorch/pytorch/issues/140765
        "environment": {"HOME": "/tmp", "USER": "benchlock"},
        "hostname": "benchlock",
        "tmpfs": {"/tmp": "mode=1777"},
        "shm_size": GIB,
        "read_only": True,
        "network_mode": "none",
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges", *unlabelled],
        "use_config_proxy": False,
    }


def bind_mounts(reads: Mapping[Path, Path], writes: Mapping[Path, Path]) -> list[dict[str, Any]]:
    """Return Docker's mounts for the host's paths, which are keyed by their paths inside."""
    return [
        {"Type": "bind", "Source": str(path), "Target": str(inside), "ReadOnly": is_read_only}
        for paths, is_read_only in ((writes, False), (reads, True))
        for inside, path in paths.items()
    ]


def _create_in_podman(engine: DockerEngine, settings: Mapping[str, Any]) -> "Container":
    """Create a container through Podman's own API, from the arguments of `containers.create`.

    Podman's Docker API drops GPU requests: https://github.com/containers/podman/issues/22645
    """
    from docker.errors import APIError

    mounts = [
        {"type": "bind", "source": mount["Source"], "destination": mount["Target"]}
        | {"options": ["rbind", "ro" if mount["ReadOnly"] else "rw"]}
        for mount in settings.get("mounts", ())
    ]
    mounts += (
        {"type": "tmpfs", "source": "tmpfs", "destination": path, "options": [options]}
        for path, options in settings["tmpfs"].items()
    )
    cdi = [name for wanted in settings.get("device_requests", ()) for name in wanted["DeviceIDs"]]
    groups = settings.get("group_add", [])
    keeps_groups = passthrough.KEEP_GROUPS in groups
    network = settings["network_mode"]
    ulimits = docker_engine.podman_ulimits()
    spec = {
        **{key: settings.get(key) for key in ("image", "user", "hostname", "cap_drop", "labels")},
        "entrypoint": settings.get("entrypoint"),
        "work_dir": settings.get("working_dir"),
        "env": settings["environment"],
        "httpproxy": settings["use_config_proxy"],
        "mounts": mounts,
        "shm_size": settings["shm_size"],
        "read_only_filesystem": settings["read_only"],
        # Podman's default is a bridge for root, and a network in user space for anyone else.
        "netns": {} if network == "bridge" else {"nsmode": network},
        "portmappings": [
            {"host_ip": address, "host_port": int(port), "container_port": int(port)}
            for address, port in settings.get("ports", {}).values()
        ],
        "healthconfig": settings.get("healthcheck"),
        "no_new_privileges": "no-new-privileges" in settings["security_opt"],
        "selinux_opts": ["disable"] if "label=disable" in settings["security_opt"] else [],
        "stdin": settings.get("stdin_open", False),
        "remove": settings.get("auto_remove", False),
        "devices": [{"path": path} for path in (*settings.get("devices", ()), *cdi)],
        "groups": [] if keeps_groups else groups,
        "annotations": {"run.oci.keep_original_groups": "1"} if keeps_groups else {},
        "r_limits": [{"type": name, "soft": n, "hard": n} for name, n in ulimits.items()],
    }
    api = engine.client.api
    url = f"{api.base_url}/v4.0.0/libpod/containers/create"
    response = api.post(url, json=spec, timeout=api.timeout)
    if not response.ok:
        raise APIError(response.reason, response, response.json().get("message"))
    return engine.client.containers.get(response.json()["Id"])


@contextmanager
def create(engine: DockerEngine, **settings: Any) -> Iterator["Container"]:
    """Create a container, and remove it when the block ends."""
    with _passthrough_errors():
        if engine.is_podman:
            container = _create_in_podman(engine, settings)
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
def attach(container: "Container") -> Iterator[tuple[socket.socket, Iterator[tuple[int, bytes]]]]:
    """Start a container, and yield its stdin and its output, as frames of stream 1 or 2."""
    from docker.utils.socket import frames_iter

    streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
    with closing(container.attach_socket(params=streams)) as connection:
        wire: socket.socket = connection._sock  # type: ignore[union-attr]  # noqa: SLF001
        wire.settimeout(None)
        with closing(wire):
            with _passthrough_errors():
                container.start()
            yield wire, frames_iter(connection, tty=False)  # type: ignore[no-untyped-call]


@contextmanager
def start(
    container: "Container", request: HarnessRequest | None = None
) -> Iterator[Iterator[bytes]]:
    """Start a container with the request on its stdin, and yield the lines that it prints."""
    with attach(container) as (stdin, frames):
        if request:
            stdin.sendall(f"{request.model_dump_json()}\n".encode())
        yield lines_of(frames)


def run_script(engine: DockerEngine, settings: dict[str, Any], script: str, *arguments: str) -> str:
    """Run a shell script in a new container and return its output, or raise ScriptError."""
    entrypoint = ["/bin/sh", "-c", f"{script}\necho {_SCRIPT_ENDED}", "sh", *arguments]
    try:
        with (
            create(engine, **settings, entrypoint=entrypoint, auto_remove=True) as container,
            start(container) as lines,
        ):
            printed = [line.decode(errors="replace").strip() for line in lines]
    except sdk_errors() as error:
        raise ScriptError(docker_engine.explanation(error).strip()) from error
    except MissingRequirementError as error:
        raise ScriptError(docker_engine.explanation(error.__cause__ or error).strip()) from error
    if _SCRIPT_ENDED not in printed:
        raise ScriptError(" ".join(printed)[-300:] or "it printed nothing")
    return "\n".join(printed)


@contextmanager
def _passthrough_errors() -> Iterator[None]:
    try:
        yield
    except sdk_errors() as error:
        problem = docker_engine.explanation(error)
        if fix := passthrough.known_fix(problem):
            raise MissingRequirementError(
                f"The container cannot get the GPU: {problem}. {fix}."
            ) from error
        raise


def remove(container: "Container") -> None:
    from docker.errors import APIError, NotFound

    with suppress(NotFound):
        try:
            container.remove(force=True, v=True)
        except APIError:
            container.wait(condition="removed", timeout=60)  # It was already removing itself.


def tar_chunks(files: Mapping[str, Path]) -> Iterator[bytes]:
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


def collect(container: "Container", inside: Path, folder: RunFolder) -> None:
    """Copy what the harness wrote in a container into the run folder.

    No local file is replaced and the result comes last, so the copy may be cut off at any point.
    """
    with tempfile.TemporaryFile(dir=folder.path) as packed:
        packed.writelines(container.get_archive(str(inside))[0])
        packed.seek(0)
        with tarfile.open(fileobj=packed, mode="r:") as archive:
            files = {PurePosixPath(file.name).parts[1:]: file for file in archive if file.isfile()}
            wanted = [parts for parts in files if parts[1:] and parts[0] in _HARNESS_FOLDERS]
            last = files.keys() & {(folder.result_file.name,)}
            # A launch's log is written before its journal entry.
            for parts in (*sorted(wanted, key=lambda name: (name[0] == "journal", name)), *last):
                path = folder.path.joinpath(*parts)
                if not any(part.startswith(".") for part in parts) and not path.exists():
                    content = archive.extractfile(files[parts]) or io.BytesIO()
                    write_atomically(path, content.read())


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
    try:
        _run_trial(engine, target, image)
    except ScriptError as error:
        fix = passthrough.fix_for(str(error), engine, target)
        if engine.is_snap and "not permitted" in str(error):
            fix = LEAVE_SNAP
        yield finding("container", False, f"{subject} fails: {error}", fix)
    else:
        detail = f"{subject} can open the card" if target.gpus else f"{subject} starts"
        yield Finding(name="container", outcome="pass", detail=detail)


@docker_errors("list its images")
def _small_image(engine: DockerEngine, may_pull: bool) -> str | None:
    """Return the Debian base of about 30 MB that most runs need anyway, if it can be pulled."""
    reference = pins().images["debian"].reference
    if may_pull and (problem := upstream.pull_if_absent(engine, reference)):
        log.debug("The GPU is not tried in a container, since no image can be pulled: %s", problem)
    return upstream.local_name(engine, reference)


def _run_trial(engine: DockerEngine, target: Target, image: str) -> None:
    """Open the target's device nodes and load its driver in a container, or raise ScriptError."""
    script = _OPEN_NODES
    nodes = passthrough.device_nodes(target)
    if target.gpus and target.backend == "cuda":
        is_wsl = target.machine.host.wsl
        nodes = ["/dev/dxg"] if is_wsl else ["/dev/nvidiactl", "/dev/nvidia-uvm"]
        script += _LOAD_CUDA if is_wsl else _LOAD_CUDA + _CHECK_UVM
    settings = confined_settings(engine, image) | passthrough.settings(engine, target)
    run_script(engine, settings | {"labels": {LABEL: "trial"}}, script, *nodes)
