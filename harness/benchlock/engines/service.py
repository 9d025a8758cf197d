"""A server process that benchlock starts, waits for and stops."""

import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTP_PORT
from pathlib import Path
from urllib.parse import urlsplit

from benchlock.base.errors import LaunchError
from benchlock.engines import ggml_log, process
from benchlock.engines.adapter import Task
from benchlock.engines.client.endpoint import Endpoint
from benchlock.records.reasons import Code


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def read_log(home: Path) -> str:
    """Return what the server in this folder has printed, which is nothing if it never started."""
    path = home / "log"
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


@dataclass
class Service:
    """A server's process, which can be started and stopped several times in one launch."""

    command: Sequence[str]
    endpoint: Endpoint
    health: str
    home: Path
    env: dict[str, str]
    cwd: Path | None = None
    _cleanup: ExitStack = field(default_factory=ExitStack, init=False)
    _child: subprocess.Popen[bytes] | None = field(default=None, init=False)

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def log(self) -> str:
        return read_log(self.home)

    def start(self) -> None:
        if self.endpoint.status(self.health) is not None:
            raise LaunchError(f"another server answers at {self.endpoint.url}; stop it first")
        env = dict(self.env)
        if process.LAUNCHERS in os.environ:
            env[process.PORT] = str(urlsplit(self.endpoint.url).port or HTTP_PORT)
        with (self.home / "log").open("ab") as log:
            started = process.started(self.command, self.home, env, log, self.cwd)
            self._child = self._cleanup.enter_context(started)
        self.endpoint.wait(self.health, lambda _status: self.raise_if_ended())

    def raise_if_ended(self, within_s: float = 0) -> None:
        assert self._child
        with suppress(subprocess.TimeoutExpired):
            ending = process.describe_exit(self._child.wait(within_s))
            message = f"{Path(self.command[0]).name} {ending}"
            raise process.failure(message, self.log().splitlines(), Code.CRASHED)

    def note_peak(self, task: Task) -> None:
        """Record the peak memory of a server on the CPU. On a GPU, the sensors measure it."""
        if task.params.device == "cpu" and self._child:
            task.note(peak_bytes=process.peak_bytes(self._child.pid) or None)

    def stop(self) -> None:
        self._cleanup.close()
        self._child = None


@contextmanager
def running(task: Task, command: list[str], endpoint: Endpoint, health: str) -> Iterator[Service]:
    """Run the task's engine as a server, and record its load time and its log."""
    service = Service(command, endpoint, health, task.scratch, task.env, task.site.cwd)
    task.note_command(command)
    begun = task.clock()
    try:
        service.start()
        task.note(load_ns=task.clock() - begun)
        ggml_log.raise_if_on_cpu(task, service.log())
        yield service
        service.note_peak(task)
    finally:
        service.stop()
        task.log += service.log().splitlines()
