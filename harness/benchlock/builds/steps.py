"""Runs build steps on the host, installs conda locks, and finds out why a build failed."""

import collections
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchlock import cache
from benchlock.base import meter, shipped, system
from benchlock.base.errors import (
    BadInputError,
    CompileError,
    MissingRequirementError,
    OwnBuildError,
    StepError,
)
from benchlock.base.files import without_escapes, write_atomically
from benchlock.base.units import size_text
from benchlock.builds import work
from benchlock.recipes.build_inputs import TODAY, BuildInputs, lock_file

log = logging.getLogger(__name__)
# The C library, compilers, curl, git, pip, cargo and npm report a machine's faults in these words.
_MACHINE_FAULT = re.compile(
    r"no space left|disk quota exceeded|disk is full|read-only file system|input/output error"
    r"|too many open files|cannot allocate memory|out of memory|memory exhausted"
    r"|resource temporarily unavailable|\bkilled\b|SIGKILL|SIGTERM|signal:? (9|15)\b|error 137\b"
    r"|(could not|couldn't|unable to) resolve (host|proxy)|temporary failure in name resolution"
    r"|name or service not known|network (is unreachable|error|failure)|no route to host"
    r"|connection (refused|reset|timed out)|(operation|read) timed out|(failed to|couldn't) connect"
    r"|\b(ENOSPC|ETIMEDOUT|ECONNRESET|ECONNREFUSED|ENOTFOUND|EAI_AGAIN)\b"
    r"|(returned error:|http( error)?) (429|50[234])|service unavailable|too many requests",
    re.IGNORECASE,
)
# Compilers quote source lines after a line number and a bar, and source can hold any words.
_QUOTED_SOURCE = re.compile(r"[\s|]*\d+ +\| ")
RETRY_PAUSE_S = 2
_LONGEST_REASON = 200
_TAIL_LINES = 12
_LONGEST_LINE = 1000


def _is_machine_fault(line: str) -> bool:
    """Tell whether a line of a build's output reports a full disk, a kill or a network error."""
    return bool(_MACHINE_FAULT.search(line)) and not _QUOTED_SOURCE.match(line)


def _output_lines(message: str) -> list[str]:
    """Return the build's own lines in an error message, or else the message without its prefix."""
    heading, *output = message.split("\n  | ")
    return output or [re.sub(r"^.*, engines\.[^:]+: ", "", heading)]


def _machine_fault(error: Exception) -> str | None:
    if cache.free_bytes(cache.root()) < cache.SPARE_BYTES:
        return f"the disk that holds {cache.root()} is full"
    return next(filter(_is_machine_fault, _output_lines(str(error))), None)


def lasting_error(build: Callable[[], None], build_known_good: Callable[[], None]) -> str | None:
    """Build a commit, and return the error message if the commit itself is at fault.

    That takes two failures, with a build of a commit that is known to work between them. If the
    machine is at fault, this raises MissingRequirementError, so that nothing is concluded.
    """
    try:
        build()
    except (CompileError, OwnBuildError) as error:
        log.info("The build failed. Trying it again, in case the cause was temporary.")
        if _machine_fault(error):
            time.sleep(RETRY_PAUSE_S)
    else:
        return None
    advice = "Fix that, and repeat the command with --resume."
    try:
        build_known_good()
    except (CompileError, OwnBuildError) as error:
        raise MissingRequirementError(
            f"A commit that was built earlier now fails too, so the machine is at fault. {advice}"
            f"\n{error}"
        ) from error
    try:
        build()
    except (CompileError, OwnBuildError) as error:
        if fault := _machine_fault(error):
            raise MissingRequirementError(
                f"The build failed because of this machine or its network: {fault.strip()}\n"
                f"{advice} If this commit can never be built, choose a range without it."
            ) from error
        return str(error)
    return None


def build_end(build: Callable[[], None]) -> None:
    """Build one end of a range, which cannot be skipped. A failure is tried once more."""
    if message := lasting_error(build, lambda: None):
        raise BadInputError(f"Both ends must build. {message}")


def first_error(message: str) -> str:
    """Return the line of a failed build that best names the cause. Redact the message first."""
    lines = _output_lines(message)
    line = next((line for line in lines if re.search(r"error\b", line)), lines[-1])
    return line.strip()[:_LONGEST_REASON]


@dataclass(frozen=True)
class Command:
    """A build step, which a runtime may run inside a container."""

    words: Sequence[str | Path]
    purpose: str
    cwd: Path
    reads: Sequence[Path] = ()
    writes: Sequence[Path] = ()
    """The folders that it writes besides `cwd`. A container sees only these and `reads`."""
    env: Mapping[str, str] = field(default_factory=dict)

    def run(self) -> None:
        """Run the step on the host."""
        run(self.words, self.purpose, cwd=self.cwd, env=self.env)


class BuildOutput:
    """Shows a compile's progress in tenths, and keeps the last lines for an error."""

    def __init__(self) -> None:
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._tenth = 0
        self._machine_fault: str | None = None

    def add(self, text: str) -> None:
        for line in filter(str.strip, without_escapes(text).splitlines()):
            self._tail.append(line)
            if _is_machine_fault(line):
                self._machine_fault = line
            log.debug("%s", line)
            if "is out of reach" in line or line.startswith(("cuobjdump lists", "code objects")):
                log.info("  %s", line)
            if step := re.match(r"\[(\d+)/(\d\d+)] ", line):
                meter.tick("Compiling", int(step[1]), int(step[2]))
                tenth = 10 * int(step[1]) // int(step[2])
                if tenth > self._tenth:
                    log.info("  compiled %s of %s", step[1], step[2], extra=meter.LINE)
                self._tenth = tenth

    def tail(self) -> str:
        """Return the last lines, after any earlier one that reported a fault of the machine."""
        lines = list(self._tail)
        if self._machine_fault and self._machine_fault not in lines:
            lines.insert(0, self._machine_fault)
        return "".join(f"\n  | {line[:_LONGEST_LINE]}" for line in lines)


@meter.ending()
def run(
    command: Sequence[str | Path],
    purpose: str,
    advice: str = "--verbose shows all of its output.",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
    """Run a program and show its progress. If it fails, raise StepError with its last lines."""
    output = BuildOutput()
    meter.tick(purpose)
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            for line in process.stdout or ():
                output.add(line)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            raise
    # A shell reports a child's signal as 128 plus its number.
    if any(process.returncode in (-kill, 128 + kill) for kill in (signal.SIGKILL, signal.SIGTERM)):
        output.add("The process was killed, perhaps for lack of memory.")
    if process.returncode:
        raise StepError(f"{purpose} failed. {advice}{output.tail()}")


def write_inputs(inputs: BuildInputs) -> Path:
    """Return a folder in the cache that holds the inputs' files, laid out as in the project."""

    def write(folder: Path) -> None:
        for name, text in inputs.files.items():
            write_atomically(folder / name, text)

    return cache.made(cache.root() / "recipes" / BuildInputs(inputs.files).id[:12], write)


def download_bytes(lock: str, inputs: BuildInputs = TODAY) -> int:
    return sum(package["size"] for package in inputs.packages(lock).values())


def _missing_bytes(lock: str, inputs: BuildInputs) -> int:
    """Return the size of the lock's packages that no earlier install has downloaded."""
    kept = cache.root() / "packages/pkgs"
    packages = inputs.packages(lock).values()
    name = "{name}-{version}-{build}".format_map
    return sum(package["size"] for package in packages if not (kept / name(package)).is_dir())


def _lock(lock: str, inputs: BuildInputs) -> BuildInputs:
    return BuildInputs(inputs.texts(lock_file(lock)))


def _prefix(lock: str, inputs: BuildInputs) -> Path:
    """Return the lock's prefix. Locks never share one: Ollama crashes on llama.cpp's libggml."""
    root = cache.plain_root() if lock.startswith("toolchain-") else cache.root()
    return root / "prefixes" / f"{lock}-{_lock(lock, inputs).hashes[lock_file(lock)][:12]}"


def todo(locks: Iterable[str], inputs: BuildInputs) -> list[work.Work]:
    """Return the downloads that installing these locks still needs."""
    wanted = (lock for lock in locks if not cache.is_made(_prefix(lock, inputs)))
    sizes = {lock: _missing_bytes(lock, inputs) for lock in wanted}
    return [work.downloading(lock, size) for lock, size in sizes.items() if size]


def install(lock: str, prefix: Path, inputs: BuildInputs = TODAY) -> None:
    system.require_linux(f"Installing {lock}")
    disk_bytes = work.DISK_BYTES_PER_DOWNLOADED_BYTE * download_bytes(lock, inputs)
    cache.require_space(prefix, disk_bytes, lock)
    size = _missing_bytes(lock, inputs)
    log.info("Installing %s%s", lock, f" ({size_text(size)} to download)" if size else "")
    file = write_inputs(_lock(lock, inputs)) / lock_file(lock)
    run(
        [sys.executable, shipped.STEPS / "install_lock.py", file, prefix],
        f"Installing {lock}",
        "Check the network; $BENCHLOCK_CONDA_MIRROR names a mirror and $SSL_CERT_FILE a CA bundle.",
        env={"RATTLER_CACHE_DIR": str(cache.tool_folder("packages"))},
    )


def installed(lock: str, inputs: BuildInputs = TODAY) -> Path:
    """Install a conda lock into the cache unless it is there, and return its prefix."""
    return cache.made(_prefix(lock, inputs), lambda prefix: install(lock, prefix, inputs))
