"""What differs between operating systems, and the lock that allows one benchmark at a time."""

import fcntl
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchlock.base.errors import MissingRequirementError

WHAT_WORKS = "here benchlock can measure a server by its url, and read, verify and compare results"


def name() -> str:
    return f"{platform.system().replace('Darwin', 'macOS')} on {platform.machine()}"


def is_linux() -> bool:
    return sys.platform == "linux"


def runs_pinned_engines() -> bool:
    return is_linux() and platform.machine() == "x86_64"


def require_linux(what: str, is_pinned: bool = True) -> None:
    if not (runs_pinned_engines() if is_pinned else is_linux()):
        needed = "x86-64 Linux" if is_pinned else "Linux"
        raise MissingRequirementError(f"{what} needs {needed}, not {name()}; {WHAT_WORKS}.")


def usable_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def place() -> Path:
    """Return the machine's benchmark lock: a folder, which any user can lock and Docker create."""
    return Path(os.environ.get("BENCHLOCK_HOST_LOCK", "/tmp/benchlock.lock"))


def made(folder: Path) -> Path:
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o755)
    return folder


@contextmanager
def held(folder: Path, on_wait: Callable[[], object], alone: bool = True) -> Iterator[None]:
    """Lock a folder for the block, and call `on_wait` first if another process holds the lock."""
    descriptor = os.open(made(folder), os.O_RDONLY)
    kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)
