"""The cache folder, which runs share and which may also hold the user's own files.

An entry counts only once it is complete. The lock file under which an entry was made stays beside
it, as the proof that benchlock made it and may remove it.
"""

import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import platformdirs

from benchlock.base import system
from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import sha256_of, sha256_of_file, write_atomically
from benchlock.base.units import GIB, MIB, size_text

log = logging.getLogger(__name__)
# This much space is left free for the run's own files.
SPARE_BYTES = 64 * MIB
COMPLETE = ".complete"
TOOL_MARK = ".benchlock"


def root() -> Path:
    return Path(os.environ.get("BENCHLOCK_CACHE") or default_root()).expanduser().absolute()


def models_folder(models_dir: Path | None) -> Path:
    """Return the folder of downloaded and converted models, which is in the cache by default."""
    return models_dir.expanduser().absolute() if models_dir else root() / "models"


def default_root() -> Path:
    return platformdirs.user_cache_path("benchlock")


def _is_plain(path: Path | str) -> bool:
    return bool(re.fullmatch(r"[\w./+-]+", str(path), re.ASCII))


def plain_root() -> Path:
    """Return a cache folder for compilers, whose path is plain ASCII without spaces.

    Under a path with a space, CMake silently misreads what gcc links with.
    """
    if _is_plain(root()):
        return root()
    key = hashlib.sha256(bytes(root())).hexdigest()[:12]
    folder = Path(f"/var/tmp/benchlock-{os.getuid()}-{key}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        raise MissingRequirementError(
            f"{folder} is not yours, and compilers cannot run from {root()}. "
            "Set $BENCHLOCK_CACHE to a folder without spaces or accents."
        )
    return folder


def build_folder() -> AbstractContextManager[str]:
    parent = None if _is_plain(tempfile.gettempdir()) else plain_root()
    return tempfile.TemporaryDirectory(prefix="benchlock-", dir=parent)


def lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def tool_folder(name: str) -> Path:
    """Return a folder that another program fills, such as the compiler's cache.

    The folder is marked as benchlock's only if it is created here, so one that the user already
    had under the same name is never freed.
    """
    folder = root() / name
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / TOOL_MARK).touch()
    return folder


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the lock that lets one process at a time make `path`."""
    import filelock  # It is slow to import, and a run that makes nothing takes no lock.

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_of(path))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another benchlock that is making %s", path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
        # The lock file proves that benchlock made the entry, and some filelock versions remove it.
        lock_of(path).touch()


def in_use(on_wait: Callable[[], object], alone: bool = False) -> AbstractContextManager[None]:
    """Lock the cache. Runs share the lock, and a command that frees the cache holds it alone."""
    root().mkdir(parents=True, exist_ok=True)
    return system.held(root(), on_wait, alone)


def busy() -> AbstractContextManager[None]:
    """Wait until no benchmark is measuring on this machine, and keep one from starting."""
    waiting = partial(log.info, "Waiting for another benchmark on this machine to end")
    return system.held(system.place(), waiting, alone=False)


def is_made(folder: Path) -> bool:
    return (folder / COMPLETE).exists()


def made(folder: Path, make: Callable[[Path], object]) -> Path:
    """Return `folder`, after filling it with `make` unless it is complete already.

    The folder is filled in place, because a conda prefix cannot be moved.
    """
    if is_made(folder):
        return folder
    if any(folder.glob("*")) and not lock_of(folder).exists():
        raise MissingRequirementError(
            f"benchlock needs the folder {folder}, which holds files that it did not make. "
            "Move them, or set $BENCHLOCK_CACHE to another folder."
        )
    with exclusive(folder):
        # Another process may have made the folder while this one waited for the lock.
        if not is_made(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            with busy():
                make(folder)
            (folder / COMPLETE).touch()
    return folder


def note(kind: str, key: str) -> Path:
    return root() / "notes" / kind / key


def remembered(kind: str, key: str, compute: Callable[[], str]) -> str:
    path = note(kind, key)
    if not path.exists():
        write_atomically(path, compute())
    return path.read_text(encoding="utf-8")


def note_place(sha256: str, path: Path) -> None:
    """Remember where weights are, for suggested commands, since a run stores no local path."""
    if place_of(sha256) != path.absolute():
        write_atomically(note("places", sha256), bytes(path.absolute()))


def place_of(sha256: str) -> Path | None:
    """Return where these weights were when a run last used them, if a file is still there."""
    if not (record := note("places", sha256)).exists():
        return None
    return path if (path := Path(os.fsdecode(record.read_bytes()))).exists() else None


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free


def require_space(folder: Path, size: int, purpose: str) -> None:
    if size and (free := free_bytes(folder)) < size + SPARE_BYTES:
        raise MissingRequirementError(
            f"{folder}: {purpose} needs {size_text(size)} and {size_text(free)} is free. "
            "Free some space, or name another disk with --models-dir or $BENCHLOCK_CACHE."
        )


def sha256(path: Path) -> str:
    """Return the file's SHA-256, which is computed again only when the file has changed."""
    status = path.stat()
    # No program can set the ctime back, so an edit that restores the mtime still shows.
    key = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def compute() -> str:
        if status.st_size > GIB:
            log.info(
                "Hashing %s (%s). The hash is kept for later runs.",
                path.name,
                size_text(status.st_size),
            )
        return sha256_of_file(path)

    return remembered("sha256", sha256_of(key), compute)
