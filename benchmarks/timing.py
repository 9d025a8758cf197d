"""Measure the time and the peak memory of a whole Python process."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path


def capped(limit: str = "") -> list[str]:
    """Return the words that start a command with 1 GB of memory and a further `ulimit`."""
    return ["bash", "-c", f'ulimit -v 1000000 {limit}; exec "$@"', "-"]


def refused(limit: str, named: str, code: int, *words: str | Path) -> tuple[float, float]:
    """Time a refusal within the memory cap, and check that its message names the limit."""
    shell = capped(limit)
    said = subprocess.run([*shell, sys.executable, *words], capture_output=True, check=False).stderr
    if named.encode() not in said:
        sys.exit(f"{words} did not name {named}: {said!r}")
    return timed(code, *words, before=shell)


def timed(
    code: int, *words: str | Path, runs: int = 5, before: Sequence[str] = ()
) -> tuple[float, float]:
    """Return the command's median time in seconds, and its peak memory in megabytes."""
    seconds = []
    for _ in range(runs):
        start = time.monotonic()
        process = subprocess.Popen(
            [*before, sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(time.monotonic() - start)
        if os.waitstatus_to_exitcode(status) != code:
            sys.exit(f"{words} did not exit with {code}")
    return statistics.median(seconds), usage.ru_maxrss * 1024 / 1e6
