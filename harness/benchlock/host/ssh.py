"""A remote Docker engine on a local socket, through the user's own ssh and so all its settings."""

import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import which
from typing import Any

from benchlock.spec.errors import LackingError

# ssh's own defaults would wait for hours on a host that has gone. The user's settings stand.
_PATIENCE = {"connecttimeout": ("none", "15"), "serveraliveinterval": ("0", "15")}


@dataclass(frozen=True)
class Bridge:
    folder: Path

    @property
    def url(self) -> str:
        return f"unix://{self.folder}/docker"

    def complaint(self) -> str | None:
        lines = (self.folder / "log").read_text(encoding="utf-8", errors="replace").splitlines()
        return lines[-1].strip().rstrip(".") if lines else None


def _options(address: str, folder: Path) -> list[str]:
    shown = subprocess.run(["ssh", "-G", address], capture_output=True, text=True, check=False)
    theirs = dict(line.partition(" ")[::2] for line in shown.stdout.splitlines())
    # Several hosts at once cannot share a terminal for their questions.
    options = {"BatchMode": "yes", "RemoteCommand": "none", "ClearAllForwardings": "yes"}
    options |= {key: own for key, (unset, own) in _PATIENCE.items() if theirs.get(key) == unset}
    if "controlpath" not in theirs:
        options |= {"ControlMaster": "auto", "ControlPath": f"{folder}/ssh", "ControlPersist": "10"}
    return ["-T", *(f"-o{key}={value}" for key, value in options.items())]


@contextmanager
def bridged(address: str) -> Iterator[Bridge]:
    if not which("ssh"):
        raise LackingError("An ssh:// host needs OpenSSH. Install it (openssh-client on Debian).")
    children: list[subprocess.Popen[Any]] = []
    # In /tmp, since a socket's path must be short.
    with (
        tempfile.TemporaryDirectory(prefix="benchlock-", dir="/tmp") as name,
        Path(name, "log").open("ab") as log,
        socket.socket(socket.AF_UNIX) as server,
    ):
        ssh = ["ssh", *_options(address, Path(name))]
        server.bind(f"{name}/docker")
        server.listen()

        def serve() -> None:
            command = [*ssh, address, "docker", "system", "dial-stdio"]
            # Out of reach of Ctrl-C, after which there is still a container to stop.
            start = partial(subprocess.Popen, command, stderr=log, start_new_session=True)
            with suppress(OSError):
                while True:
                    with server.accept()[0] as wire:
                        children.append(start(stdin=wire.fileno(), stdout=wire.fileno()))

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield Bridge(Path(name))
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()
            for child in children:
                child.terminate()
                child.wait()
            if Path(name, "ssh").exists():
                subprocess.run([*ssh, "-O", "exit", address], capture_output=True, check=False)
