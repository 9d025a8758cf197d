"""Runs the images' build steps on the host, and installs conda locks with them."""

import collections
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchlock.base import meter, shipped, system
from benchlock.base.ansi import without_escapes
from benchlock.base.errors import StepError
from benchlock.base.files import write_whole
from benchlock.base.units import size_text
from benchlock.builds import failures, work
from benchlock.cache import cache
from benchlock.recipes.build_inputs import TODAY, BuildInputs, lock_file

log = logging.getLogger(__name__)
TAIL_LINES = 12
LONGEST_LINE = 1000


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


class BuildOutput:
    """Shows a compile's progress in tenths, and keeps the last lines for an error."""

    def __init__(self) -> None:
        self._tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self._tenth = 0
        self._machine_fault: str | None = None

    def add(self, text: str) -> None:
        for line in filter(str.strip, without_escapes(text).splitlines()):
            self._tail.append(line)
            if failures.is_machine_fault(line):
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
        return "".join(f"\n  | {line[:LONGEST_LINE]}" for line in lines)


@meter.ending()
def run(
    command: Sequence[str | Path],
    purpose: str,
    advice: str,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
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


def laid_out(inputs: BuildInputs) -> Path:
    """Return a folder in the cache that holds the inputs' files, laid out as in the project."""

    def write(folder: Path) -> None:
        for name, text in inputs.files.items():
            write_whole(folder / name, text)

    return cache.made(cache.root() / "recipes" / BuildInputs(inputs.files).id[:12], write)


def download_bytes(lock: str, given: BuildInputs = TODAY) -> int:
    return sum(package["size"] for package in given.packages(lock).values())


def _missing_bytes(lock: str, given: BuildInputs) -> int:
    """Return the size of the lock's packages that no earlier install has downloaded."""
    kept = cache.root() / "packages/pkgs"
    packages = given.packages(lock).values()
    name = "{name}-{version}-{build}".format_map
    return sum(package["size"] for package in packages if not (kept / name(package)).is_dir())


def _lock(lock: str, given: BuildInputs) -> BuildInputs:
    return BuildInputs(given.texts(lock_file(lock)))


def prefix_of(lock: str, given: BuildInputs = TODAY) -> Path:
    """Return the lock's prefix. Locks never share one: Ollama crashes on llama.cpp's libggml."""
    root = cache.plain_root() if lock.startswith("toolchain-") else cache.root()
    return root / "prefixes" / f"{lock}-{_lock(lock, given).hashes[lock_file(lock)][:12]}"


def todo(locks: Iterable[str], given: BuildInputs) -> list[work.Work]:
    wanted = (lock for lock in locks if not cache.is_made(prefix_of(lock, given)))
    sizes = {lock: _missing_bytes(lock, given) for lock in wanted}
    return [work.downloading(lock, size) for lock, size in sizes.items() if size]


def install(lock: str, prefix: Path, given: BuildInputs = TODAY) -> None:
    system.require_linux(f"Installing {lock}")
    cache.require_space(prefix, work.UNPACKED * download_bytes(lock, given), lock)
    size = _missing_bytes(lock, given)
    log.info("Installing %s%s", lock, f" ({size_text(size)} to download)" if size else "")
    file = laid_out(_lock(lock, given)) / lock_file(lock)
    run(
        [sys.executable, shipped.STEPS / "install_lock.py", file, prefix],
        f"Installing {lock}",
        "Check the network; $BENCHLOCK_CONDA_MIRROR names a mirror and $SSL_CERT_FILE a CA bundle.",
        env={"RATTLER_CACHE_DIR": str(cache.tool_folder("packages"))},
    )


def installed(lock: str, given: BuildInputs = TODAY) -> Path:
    return cache.made(prefix_of(lock, given), lambda prefix: install(lock, prefix, given))
