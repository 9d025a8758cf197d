"""The Docker runtime on another machine, where a run goes on when the connection drops."""

import logging
import secrets
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING, Any

from benchlock import cache
from benchlock.base import system
from benchlock.base.errors import BadInputError, BenchlockError, MissingRequirementError, nearest
from benchlock.base.units import size_text
from benchlock.builds.docker_engine import (
    CONNECT_TIMEOUT_S,
    LABEL,
    DockerEngine,
    docker_errors,
    sdk_errors,
)
from benchlock.builds.image import ImageBuild
from benchlock.builds.stages import MIRRORS, BuildOptions
from benchlock.records.folder import RunFolder
from benchlock.records.plan import HarnessRequest
from benchlock.runtimes import containers, passthrough
from benchlock.runtimes.docker_runtime import DockerRuntime, host_certificates
from benchlock.runtimes.runtime import (
    MACHINE_LOCK,
    MODELS,
    OUT,
    STOP_WITHIN_S,
    CellNeeds,
    RuntimeSetup,
    follow,
    with_container_paths,
)
from benchlock.telemetry.survey import MachineInfo

if TYPE_CHECKING:
    from docker.models.containers import Container

log = logging.getLogger(__name__)
VOLUME = "benchlock-models"
_CERTIFICATES = ".certificates.pem"
# This script surveys the host, and keeps benchmarks from starting there until its stdin closes.
_HELPER_SCRIPT = f"""
exec 9< {MACHINE_LOCK}
flock --shared --nonblock 9 || {{ echo waiting; flock --shared 9; }}
python -m benchlock.telemetry.survey /host/dev {MODELS} && exec cat
"""
# ssh's own defaults would wait for hours on a host that has gone. The user's settings are kept.
_TIMEOUTS = {"connecttimeout": ("none", "15"), "serveraliveinterval": ("0", "15")}
_call = partial(subprocess.run, capture_output=True, text=True, check=False)


def _endpoint(context: str) -> str:
    """Ask the Docker CLI for a context's address. The SDK finds none without a config.json."""
    listing = ["docker", "context", "ls", "--format", "{{.Name}} {{.DockerEndpoint}}"]
    lines = _call(listing).stdout.splitlines() if which("docker") else []
    known = dict(line.partition(" ")[::2] for line in lines)
    if context not in known:
        raise BadInputError(
            f'Docker has no context "{context}"; for SSH, write ssh://{context}. '
            + nearest(context, known)
        )
    return str(known[context])


@contextmanager
def _ssh(address: str, folder: Path) -> Iterator[list[str]]:
    """Yield the ssh command for a host. Its calls in the block share one connection."""
    if not which("ssh"):
        raise MissingRequirementError(
            "An ssh:// host needs OpenSSH. Install it (openssh-client on Debian)."
        )
    settings = _call(["ssh", "-G", address]).stdout.splitlines()
    theirs = dict(line.partition(" ")[::2] for line in settings)
    # Prompts are turned off, because several hosts at once cannot share one terminal.
    options = {"BatchMode": "yes", "RemoteCommand": "none", "ClearAllForwardings": "yes"}
    options |= {key: ours for key, (unset, ours) in _TIMEOUTS.items() if theirs.get(key) == unset}
    if "controlpath" not in theirs:
        options |= {"ControlMaster": "auto", "ControlPath": f"{folder}/ssh", "ControlPersist": "10"}
    ssh = ["ssh", "-T", *(f"-o{key}={value}" for key, value in options.items())]
    try:
        yield [*ssh, address]
    finally:
        if (folder / "ssh").exists():
            _call([*ssh, "-O", "exit", address])


@contextmanager
def _tunnel(docker: list[str], folder: Path) -> Iterator[None]:
    """Listen on a socket in the folder, and pass each connection to a remote Docker engine."""
    children: list[subprocess.Popen[Any]] = []
    with (folder / "log").open("ab") as errors, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/docker")
        server.listen()
        command = [*docker, "system", "dial-stdio"]
        # A new session keeps the tunnel open after Ctrl-C, when a container must still be stopped.
        start = partial(subprocess.Popen, command, stderr=errors, start_new_session=True)

        def serve() -> None:
            with suppress(OSError):
                while True:
                    with server.accept()[0] as wire:
                        children.append(start(stdin=wire.fileno(), stdout=wire.fileno()))

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()
            for child in children:
                child.terminate()
                child.wait()


@contextmanager
def connected(address: str) -> Iterator[DockerEngine]:
    """Connect to the Docker engine at an ssh:// URL, or in the Docker context of that name."""
    from docker import DockerClient

    url = address if "://" in address else _endpoint(address)
    with ExitStack() as stack:
        # The folder is in /tmp, because a socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "benchlock-", "/tmp")))
        docker = ["docker", "--context", address]
        users_command = " ".join(docker)
        if url.startswith("ssh://"):
            docker = [*stack.enter_context(_ssh(url, folder)), "docker"]
            users_command = f"ssh {url} docker"
        stack.enter_context(_tunnel(docker, folder))
        try:
            client = DockerClient(f"unix://{folder}/docker", timeout=2 * CONNECT_TIMEOUT_S)
            stack.callback(client.close)
            # The SDK keeps a connection for each URL, and each would be an ssh process here.
            adapter: Any = client.api.get_adapter(client.api.base_url)
            pool = partial(adapter.get_connection, client.api.base_url)
            adapter.get_connection = lambda *_: pool()
            engine = DockerEngine.from_client(client, is_remote=True)
        except sdk_errors() as error:
            lines = (folder / "log").read_text(encoding="utf-8", errors="replace").splitlines()
            cause = lines[-1].strip().rstrip(".") if lines else ""
            raise MissingRequirementError(
                f"The host's Docker does not answer: {cause or type(error).__name__}. "
                f"`{users_command} info` must work without a prompt."
            ) from error
        yield engine


def _shared_volumes() -> dict[str, dict[str, str]]:
    return {
        VOLUME: {"bind": str(MODELS), "mode": "ro"},
        str(system.place()): {"bind": str(MACHINE_LOCK), "mode": "ro"},
    }


@dataclass(frozen=True)
class Remote:
    """A remote Docker host that has been surveyed and is ready to receive weights."""

    engine: DockerEngine
    machine: MachineInfo
    helper: "Container"
    """The container that surveys the machine and receives the weights."""
    helper_stack: ExitStack
    """The stack that ends the helper container, which must be closed before measuring."""

    def _missing(self, token: str, hashes: list[str]) -> list[str]:
        """Have the host check and keep what was sent under `token`. Return the hashes it lacks."""
        command = ["python", "-m", "benchlock.measure.store", str(MODELS), token, *hashes]
        code, printed = self.helper.exec_run(command)
        words = bytes(printed).decode(errors="replace")  # type: ignore[arg-type]
        if code != 0:
            raise MissingRequirementError(
                f"The weights on the host cannot be checked: {words[-200:]}. Try again."
            )
        return words.split()

    def send_weights(self, files: Mapping[str, Path]) -> None:
        """Send the weights that the host lacks, and have it check their hashes."""
        token = secrets.token_hex(8)
        if not files or not (missing := self._missing(token, list(files))):
            return
        size = sum(files[sha256].stat().st_size for sha256 in missing)
        free = self.machine.free_disk or 0
        if size > free:
            raise MissingRequirementError(
                f"The weights need {size_text(size)}, and the host has {size_text(free)} free. "
                f"Free some space there; `docker volume rm {VOLUME}` removes earlier weights."
            )
        log.info("Sending %s of weights, once", size_text(size))
        with cache.busy():
            for sha256 in missing:
                part = {f"{sha256}.{token}.part": files[sha256]}
                self.helper.put_archive(str(MODELS), containers.tar_chunks(part))
                if self._missing(token, [sha256]):
                    raise MissingRequirementError(
                        f"{files[sha256]} arrived with another hash. Try again."
                    )


def _start_helper(engine: DockerEngine, image: str, route: str | None, stack: ExitStack) -> Remote:
    volumes = _shared_volumes() | {"/dev": {"bind": "/host/dev", "mode": "ro"}}
    volumes[VOLUME]["mode"] = "rw"
    helper = engine.client.containers.create(
        **containers.confined_settings(engine, image),
        entrypoint=["sh", "-c", _HELPER_SCRIPT],
        volumes=volumes,
        # The survey reads the names of the programs that use the GPUs.
        pid_mode="host",
        device_requests=[passthrough.nvidia_request(route, None)] if route else None,
        labels={LABEL: "helper"},
        stdin_open=True,
        auto_remove=True,
    )
    stack.callback(_remove_helper, helper)
    line = b""
    for line in stack.enter_context(containers.start(helper)):
        if line == b"waiting":
            log.info("Waiting for another benchmark on the host to end")
        elif line.startswith(b"{"):
            machine = MachineInfo.model_validate_json(line)
            # A container sees the name of its own operating system, not the host's.
            host = machine.host.model_copy(update={"os": engine.info.get("OperatingSystem")})
            machine = machine.model_copy(update={"host": host, "nvidia_route": route})
            return Remote(engine, machine, helper, stack)
    raise MissingRequirementError(
        f"The host could not be inspected: {line.decode(errors='replace')}. Try again."
    )


def _remove_helper(helper: "Container") -> None:
    # If this fails, the helper still ends when its connection closes.
    with suppress(*sdk_errors()):
        containers.remove(helper)


@contextmanager
def inspected(engine: DockerEngine, options: BuildOptions) -> Iterator[Remote]:
    """Survey the host, using the image without engines whose layers the other images share."""
    from docker.errors import APIError

    shared = {k: v for k, v in options.arguments.items() if k in ("BASE", *MIRRORS)}
    # Only a container can take the host's lock, and the host may be this very machine.
    with cache.busy():
        image = ImageBuild(engine, "cpu", (), replace(options, arguments=shared)).build()
    with ExitStack() as stack:
        with docker_errors("inspect the host"):
            remote = _start_helper(engine, image, None, stack)
            # NVML is there only in a container that has been given the GPUs.
            has_gpus = remote.machine.nvidia_on_bus or remote.machine.host.wsl
            for route in ("nvidia", "cdi") if has_gpus else ():
                with suppress(APIError, MissingRequirementError):
                    if (with_gpus := _start_helper(engine, image, route, stack)).machine.gpus:
                        remote = with_gpus
                        break
        yield remote


class RemoteRuntime(DockerRuntime):
    """A runtime that sends the weights to a host, measures there and collects the launches."""

    def __init__(self, remote: Remote, setup: RuntimeSetup) -> None:
        super().__init__(remote.engine, setup)
        self._remote = remote

    def refusal(self, needs: CellNeeds) -> str | None:
        if needs.engine.path or needs.engine.command:
            return "your own build is on this machine, and a remote host runs only images"
        if needs.conversion_to_apr:
            return "a remote host does not convert to APR; name an .apr file"
        return None

    def execute(self, request: HarnessRequest) -> None:
        from docker.types import LogConfig, Mount

        folder = RunFolder(request.folder)
        settings = self._harness_settings(request)
        kept = (folder.plan_file, *folder.numbered_files())
        files = {str(path.relative_to(folder.path)): path for path in kept}
        if certificates := host_certificates(settings):
            files[_CERTIFICATES] = certificates
            settings["environment"]["SSL_CERT_FILE"] = str(OUT / _CERTIFICATES)
        folder.result_file.unlink(missing_ok=True)
        with docker_errors("start the run"):
            self._remote.send_weights(request.files)
            container = self._engine.client.containers.create(
                **settings,
                name=_run_name(folder),
                volumes=_shared_volumes(),
                mounts=[Mount(str(OUT), _run_name(folder), "volume")],
                log_config=LogConfig(type="json-file"),
            )
            container.put_archive(str(OUT), containers.tar_chunks(files))
            self._remote.helper_stack.close()
        detached = with_container_paths(request).model_copy(update={"detached": True})
        _follow(container, folder, detached)


def _follow(
    container: "Container", folder: RunFolder, request: HarnessRequest | None = None
) -> None:
    """Follow the harness to its end and collect its files, starting it first if given a request."""
    from urllib3.exceptions import HTTPError

    try:
        try:
            if request:
                with containers.start(container, request) as lines:
                    follow(lines, folder.path)
            else:
                chunks = container.logs(stream=True, follow=True)
                follow(containers.lines_of((0, chunk) for chunk in chunks), folder.path)
        except (BenchlockError, KeyboardInterrupt) as ending:
            container.reload()
            # A broken stream looks like a harness that has ended.
            if container.status == "running" and isinstance(ending, MissingRequirementError):
                container.wait(timeout=STOP_WITHIN_S)
            container.stop(timeout=STOP_WITHIN_S)
            _collect(container, folder)
            raise
        _collect(container, folder)
    except (*sdk_errors(), HTTPError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise MissingRequirementError(
            "The connection dropped. The run may continue on the host; --resume collects it."
        ) from error


def _run_name(folder: RunFolder) -> str:
    """Return the name of the run's container, and of the volume that holds its launches.

    A named volume outlives its container. If the container is pruned before it is collected, the
    resumed run mounts the same volume and finds its launches there.
    """
    return f"benchlock-{folder.plan().run_id}"


def _collect(container: "Container", folder: RunFolder) -> None:
    from docker.errors import NotFound

    containers.collect(container, OUT, folder)
    containers.remove(container)
    with suppress(NotFound):
        container.client.api.remove_volume(_run_name(folder))  # type: ignore[union-attr]


@docker_errors("find the earlier run")
def rejoin(engine: DockerEngine, folder: RunFolder) -> None:
    """Wait for a run that an earlier command left on the host, and collect its launches."""
    from docker.errors import NotFound

    try:
        container = engine.client.containers.get(_run_name(folder))
    except NotFound:
        return
    log.info("Collecting the run that continued on the host")
    try:
        _follow(container, folder)
    except BenchlockError:
        # Once it is collected, the run resumes as after any other interruption.
        if engine.client.api.containers(all=True, filters={"id": container.id}):
            raise
