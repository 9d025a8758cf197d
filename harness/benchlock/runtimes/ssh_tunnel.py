"""Reaching a remote Docker engine on a local socket, through the user's ssh or Docker context."""

import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import which
from typing import Any

from benchlock.base.errors import BadInputError, MissingRequirementError, nearest

# ssh's own defaults would wait for hours on a host that has gone. The user's settings are kept.
_TIMEOUTS = {"connecttimeout": ("none", "15"), "serveraliveinterval": ("0", "15")}
_call = partial(subprocess.run, capture_output=True, text=True, check=False)


@dataclass(frozen=True)
class Tunnel:
    url: str
    log: Path
    docker: str
    """The command with which the user would reach the same engine."""

    def error(self) -> str | None:
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        return lines[-1].strip().rstrip(".") if lines else None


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
def _serving(docker: list[str], folder: Path) -> Iterator[None]:
    children: list[subprocess.Popen[Any]] = []
    with (folder / "log").open("ab") as log, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/docker")
        server.listen()
        # A new session keeps the tunnel open after Ctrl-C, when a container must still be stopped.
        command = [*docker, "system", "dial-stdio"]
        start = partial(subprocess.Popen, command, stderr=log, start_new_session=True)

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
def tunnelled(address: str) -> Iterator[Tunnel]:
    """Open a tunnel to an ssh:// URL, or to the Docker context of that name."""
    url = address if "://" in address else _endpoint(address)
    with ExitStack() as stack:
        # The folder is in /tmp, because a socket's path must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "benchlock-", "/tmp")))
        docker = plain = ["docker", "--context", address]
        if url.startswith("ssh://"):
            docker = [*stack.enter_context(_ssh(url, folder)), "docker"]
            plain = ["ssh", url, "docker"]
        stack.enter_context(_serving(docker, folder))
        yield Tunnel(f"unix://{folder}/docker", folder / "log", " ".join(plain))
