"""Measure how quickly benchlock starts: `python benchmarks/startup.py`.

Run `./nox -s bench-cpu` once before it, so that the image and the model are at hand.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchlock
from benchlock.base.units import SECOND

NOX = Path(__file__).resolve().parents[1] / "nox"
MAX_HELP_S, MAX_FIRST_SAMPLE_S = 0.3, 5


def seconds(*command: str | Path) -> float:
    times = []
    for _ in range(9):
        began = time.monotonic()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def first_sample() -> float:
    """Return the time from starting the command to the end of the first repeat."""
    with tempfile.TemporaryDirectory() as out:
        began = time.time()
        subprocess.run(
            [NOX, "-s", "bench-cpu", "--", f"--out={out}", "--set=launches=1"], check=True
        )
        cell = benchlock.load(out).cells[0]
    return cell.launches[0].started_at.timestamp() + cell.samples[0].end_ns / SECOND - began


def main() -> None:
    python = seconds(sys.executable, "-c", "pass")
    usage = seconds(Path(sys.executable).with_name("benchlock"), "--help")
    sample = first_sample()
    print(f"benchlock --help: {usage:.3f} s, {usage / python:.1f} times an empty Python")
    print(f"./nox -s bench-cpu to its first sample: {sample:.1f} s, {sample / python:.0f} times")
    sys.exit(usage >= MAX_HELP_S or sample >= MAX_FIRST_SAMPLE_S)


if __name__ == "__main__":
    main()
