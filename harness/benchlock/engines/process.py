"""Running an engine's process so that it cannot outlive the harness, and timing its output."""

import ctypes
import os
import re
import selectors
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from benchlock.base.errors import LaunchError
from benchlock.base.limits import OUTPUT_BYTES
from benchlock.base.units import size_text
from benchlock.engines import ggml_log
from benchlock.engines.adapter import Task, environment
from benchlock.records.reasons import Code, CodedError

# An engine in a container image is started through a launcher; see runtimes/launcher.py. The
# harness then has the first variable, and the second tells a server's launcher its port.
LAUNCHERS = "BENCHLOCK_LAUNCHERS"
PORT = "BENCHLOCK_PORT"
_PR_SET_PDEATHSIG = 1
# A process that is told to stop has this long to write out a trace.
_GRACE_S = 10
# Only Linux has prctl, and engines are started only on Linux.
_prctl = getattr(ctypes.CDLL(None), "prctl", None)
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfDeviceMemory|failed to allocate|unable to allocate|bad_alloc"
    r"|requires more system memory",
    re.IGNORECASE,
)
_DEVICE_LINE = re.compile(f"{ggml_log.CUDA_FAILED}|{ggml_log.WEIGHTS_PLACED}".encode())
_COMPLAINT = re.compile(r"error|failed|assert|invalid", re.IGNORECASE)


@dataclass(frozen=True)
class Line:
    at_ns: int
    text: str
    stdout: bool


@dataclass(frozen=True)
class Output:
    lines: list[Line]
    writes: list[tuple[int, str]]
    """The pieces in which the text on stdout arrived, each with its time."""

    @property
    def stdout(self) -> str:
        return "\n".join(line.text for line in self.lines if line.stdout)


def on_parents_death(sent: signal.Signals) -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, sent)


@contextmanager
def started(
    command: Sequence[str],
    home: Path,
    env: dict[str, str],
    output: IO[Any] | int,
    cwd: Path | None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a program in a clean environment, and stop its whole process group on leaving."""
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd or home,
            env=environment(home, env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # The signal is not SIGKILL, since Ollama must stop its own children.
            preexec_fn=lambda: on_parents_death(signal.SIGTERM),  # noqa: PLW1509
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LaunchError(f"{command[0]} cannot be started: {reason}") from error
    with process:
        try:
            yield process
        finally:
            # A server may run under a wrapper that passes no signal on.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _own_peak_bytes(pid: int) -> int:
    """Return a process's peak resident memory, or 0 once it has ended."""
    with suppress(OSError):
        if match := re.search(rb"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes()):
            return int(match[1]) * 1024
    return 0


def container_pid_file(folder: Path, launcher_pid: int) -> Path:
    """Return the file in which the host notes the first process of a launcher's container."""
    return folder / f"container-of-{launcher_pid}"


def _container_pid(pid: int) -> int | None:
    """Return the first process of this launcher's container, or None if it is no launcher."""
    with suppress(KeyError, FileNotFoundError):
        return int(container_pid_file(Path(os.environ[LAUNCHERS]), pid).read_bytes())
    return None


def peak_bytes(pid: int) -> int:
    """Return the summed peak resident memory of a process and its descendants, or its container."""
    pid = _container_pid(pid) or pid
    with suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
        return sum(map(_own_peak_bytes, [pid, *(child.pid for child in children)]))
    return 0


def run(task: Task, command: Sequence[str]) -> Output:
    """Run a program to its end, and return its output with the time at which it arrived."""
    name = Path(command[0]).name
    limit = task.params.timeout_s
    chunks: list[tuple[int, bool, bytes]] = []
    size = 0
    # Only ggml's programs work in one process and print often enough for their peak to be read.
    reads_memory = task.params.device == "cpu" and task.engine.capabilities.uses_ggml
    with (
        started(command, task.scratch, task.env, subprocess.PIPE, task.site.cwd) as process,
        selectors.DefaultSelector() as selector,
    ):
        for pipe in filter(None, (process.stdout, process.stderr)):
            selector.register(pipe, selectors.EVENT_READ, pipe is process.stdout)
        while selector.get_map() and (ready := selector.select(limit)):
            now = task.clock()
            read_peak = peak_bytes if _container_pid(process.pid) else _own_peak_bytes
            peak = read_peak(process.pid) if reads_memory else 0
            if peak > (task.evidence.peak_bytes or 0):
                task.note(peak_bytes=peak)
            for key, _ in ready:
                if data := os.read(key.fd, 1 << 16):
                    chunks.append((now, key.data, data))
                    size += len(data)
                    if task.gpus and _DEVICE_LINE.search(data):
                        _raise_if_on_cpu(task, chunks)
                else:
                    selector.unregister(key.fileobj)
            if size > OUTPUT_BYTES:
                raise LaunchError(f"{name} printed past the limit of {size_text(OUTPUT_BYTES)}")
        code = None
        with suppress(subprocess.TimeoutExpired):
            code = process.wait(0 if selector.get_map() else limit)
    lines = list(_lines(chunks))
    task.log += [line.text for line in lines]
    if code is None:
        message = f"{name} printed nothing for {limit:g} s; raise timeout_s if it is slow"
        raise CodedError(message, Code.TIMEOUT)
    if code:
        stderr = [line.text for line in lines if not line.stdout]
        raise failure(f"{name} {describe_exit(code)}", stderr, Code.CRASHED)
    writes = [(at_ns, data.decode(errors="replace")) for at_ns, stdout, data in chunks if stdout]
    return Output(lines, writes)


def _raise_if_on_cpu(task: Task, chunks: list[tuple[int, bool, bytes]]) -> None:
    log = [line.text for line in _lines(chunks)]
    try:
        ggml_log.raise_if_on_cpu(task, "\n".join(log))
    except LaunchError:
        task.log += log
        raise


def _lines(chunks: list[tuple[int, bool, bytes]]) -> Iterator[Line]:
    """Split the chunks of stdout and stderr into lines, each with the time of its last byte."""
    rest = {True: b"", False: b""}
    at_ns = 0
    for at_ns, stdout, data in chunks:
        *whole, rest[stdout] = (rest[stdout] + data).split(b"\n")
        yield from (Line(at_ns, line.decode(errors="replace"), stdout) for line in whole)
    yield from (Line(at_ns, cut.decode(errors="replace"), out) for out, cut in rest.items() if cut)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of system memory"
    return f"ended with {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"


def failure(what: str, log: Sequence[str], code: str = Code.OTHER) -> CodedError:
    """Return an error that quotes the cause from the log, and recognizes a lack of memory."""
    if line := next(filter(_OUT_OF_MEMORY.search, (what, *log)), None):
        advice = "lower the context, batch size or gpu_layers"
        return CodedError(f"out of memory: {line.strip()[:200]}; {advice}", Code.OUT_OF_MEMORY)
    line = next(filter(_COMPLAINT.search, log[-20:]), "")
    return CodedError(f"{what}: {line.strip()[:200]}" if line else what, code)
