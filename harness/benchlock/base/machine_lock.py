"""The lock that lets only one benchmark run on a machine, with no build beside it."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def place() -> Path:
    """Return the lock's path. It is a folder, which any user can lock and Docker can create."""
    return Path(os.environ.get("BENCHLOCK_HOST_LOCK", "/tmp/benchlock.lock"))


def made(folder: Path) -> Path:
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o755)
    return folder


@contextmanager
def held(folder: Path, on_wait: Callable[[], object], alone: bool = True) -> Iterator[None]:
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
