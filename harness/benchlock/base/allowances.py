"""The system's limits on the memory and open files of this process and its children."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# These files hold a control group's memory limit, by controller. Version 2 names no controller.
_CGROUP_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
# Besides its connections, benchlock opens files for its event loop, sensors, locks and pipes.
_OWN_FILES = 32
# macOS has no hard limit on open files, but refuses an unlimited soft one.
_MACOS_OPEN_MAX = 10240


class Allowance(NamedTuple):
    size: int
    name: str
    """The limit's name, in the words that a user would search for."""
    counts_reserved: bool = False


def memory(root: Path = Path("/")) -> Iterator[Allowance]:
    """Yield each memory limit that is set, by ulimit or by a control group."""
    for kind, name in ((resource.RLIMIT_AS, "`ulimit -v`"), (resource.RLIMIT_DATA, "`ulimit -d`")):
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Allowance(size, name, kind == resource.RLIMIT_AS)
    for file in _cgroup_files(root):
        with suppress(OSError, ValueError):  # The group is missing, or its limit is "max".
            yield Allowance(int(file.read_text()), f"the control group's {file.name}")


def _cgroup_files(root: Path) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if name := _CGROUP_FILES.get(controller):
                innermost = Path(path.lstrip("/"))
                for group in (innermost, *innermost.parents):
                    yield root / "sys/fs/cgroup" / controller / group / name


def open_files() -> int:
    """Return the hard limit on open files, up to which a process may raise its soft limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def lack_of_files(streams: int) -> str | None:
    """Return a message if the limit on open files is too low for this many streams."""
    needed = streams + _OWN_FILES
    most = open_files()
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
