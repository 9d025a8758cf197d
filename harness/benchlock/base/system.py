"""The differences between operating systems. Only starting an engine requires Linux."""

import os
import platform
import sys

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
