"""What the system allows this process and its children: memory and open files."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# By the controller's name in /proc/self/cgroup, which is empty in version 2.
_CGROUP_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
# Beside its connections: the event loop's, the sensors', the locks and an engine's pipes.
OWN_FILES = 32
# macOS has no hard limit, but refuses an unlimited soft one.
_MACOS_OPEN_MAX = 10240


class Allowance(NamedTuple):
    size: int
    name: str
    """As the user would look for it."""
    counts_reserved: bool = False


def memory(root: Path = Path("/")) -> Iterator[Allowance]:
    """Each limit that is set."""
    for kind, name in ((resource.RLIMIT_AS, "`ulimit -v`"), (resource.RLIMIT_DATA, "`ulimit -d`")):
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Allowance(size, name, kind == resource.RLIMIT_AS)
    for file in _cgroup_files(root):
        with suppress(OSError, ValueError):  # no such group, or "max"
            yield Allowance(int(file.read_text()), f"the control group's {file.name}")


def _cgroup_files(root: Path) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if name := _CGROUP_FILES.get(controller):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield root / "sys/fs/cgroup" / controller / group / name


def open_files() -> int:
    """The hard limit, up to which a process may raise its own."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def lack_of_files(streams: int) -> str | None:
    needed, most = streams + OWN_FILES, open_files()
    if needed <= most or most == resource.RLIM_INFINITY:
        return None
    return (
        f"{streams} streams need {needed} open files, and benchlock's limit (`ulimit -n`) is "
        f"{most}. Raise it, or ask for fewer streams"
    )


def raise_open_files() -> None:
    hard = open_files()
    soft = hard if hard != resource.RLIM_INFINITY else _MACOS_OPEN_MAX
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
