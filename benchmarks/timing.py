"""Timing a whole Python process."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path


def timed(code: int, *words: str | Path, runs: int = 5) -> tuple[float, float]:
    """The median seconds, and the megabytes."""
    seconds = []
    for _ in range(runs):
        start = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(time.monotonic() - start)
        if os.waitstatus_to_exitcode(status) != code:
            sys.exit(f"{words} did not exit with {code}")
    return statistics.median(seconds), usage.ru_maxrss * 1024 / 1e6
