"""Measure how much the harness slows an engine: `overhead.py [--pairs N] [RUN OPTION...]`.

Each round runs one decode cell through benchlock, natively, and twice bare with the binary,
arguments and environment that benchlock recorded. The order rotates from round to round.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import benchlock
from benchlock.analysis.stats.statistics import mean_interval
from benchlock.engines.adapter import environment

CELL = ["--only=workload=decode", "--set=launches=1", "--set=output_tokens=64", "--set=repeats=5"]
MAX_CORE_SHARE, MAX_SLOWDOWN = 0.01, 0.02


class Rounds:
    def __init__(self, scratch: Path, options: list[str]) -> None:
        self.scratch, self.options = scratch, options
        self.count = 0
        self.cpu_s = self.wall_s = 0.0
        self.command: list[str] = []
        self.env: dict[str, str] = {}

    def harnessed(self) -> float:
        self.count += 1
        out = self.scratch / str(self.count)
        words = ["run", "small", "--runtime=native", f"--out={out}", *CELL, *self.options]
        with psutil.Popen(
            [sys.executable, "-m", "benchlock", *words], stdout=subprocess.DEVNULL
        ) as host:
            self._watch(host)
        [cell] = benchlock.load(out).cells
        self.env = cell.launches[0].evidence.env
        return cell.metrics["decode_tok_s"].mean

    def _watch(self, host: psutil.Popen) -> None:
        """Add up the CPU time of host and harness from the engine's start to its end."""
        while not (engine := _engine_under(host)):
            if host.poll() is not None:
                sys.exit("benchlock started no llama-bench")
            time.sleep(0.02)
        ours = [host, engine.parent() or host]
        began, before = time.monotonic(), _cpu_s(ours)
        if not self.command:
            self.command = engine.cmdline()
            model = self.command[self.command.index("-m") + 1]
            (self.scratch / model).symlink_to(Path(engine.cwd(), model).resolve())
        ended, after = began, before
        while True:
            time.sleep(0.25)
            now, spent = time.monotonic(), _cpu_s(ours)
            if not engine.is_running():
                break
            ended, after = now, spent
        self.wall_s += ended - began
        self.cpu_s += after - before

    def bare(self) -> float:
        env = environment(self.scratch, self.env)
        with (self.scratch / "log").open("wb") as log:
            output = subprocess.check_output(self.command, cwd=self.scratch, env=env, stderr=log)
        return statistics.fmean(json.loads(output)["samples_ts"][1:])


def _engine_under(host: psutil.Process) -> psutil.Process | None:
    try:
        return next(
            (child for child in host.children(recursive=True) if "jsonl" in child.cmdline()), None
        )
    except psutil.Error:
        return None


def _cpu_s(processes: list[psutil.Process]) -> float:
    """Return CPU time from the scheduler's nanoseconds, since ticks are too coarse for 1%."""
    files = (
        path for child in processes for path in Path(f"/proc/{child.pid}/task").glob("*/schedstat")
    )
    return sum(int(path.read_text().split()[0]) for path in files) / 1e9


def slowdown(name: str, base: list[float], other: list[float]) -> float:
    """Print the slowdown with its 95% interval, and return the interval's lower end."""
    ratios = [math.log(one / two) for one, two in zip(base, other, strict=True)]
    low, high = map(math.expm1, mean_interval(ratios) or (-math.inf, math.inf))
    print(f"{name}: {math.expm1(statistics.fmean(ratios)):+.1%} ({low:+.1%} to {high:+.1%})")
    return low


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=12)
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        rounds = Rounds(Path(scratch), options)
        rounds.harnessed()
        sides = [("harness", rounds.harnessed), ("bare", rounds.bare), ("again", rounds.bare)]
        rates: dict[str, list[float]] = {name: [] for name, _ in sides}
        for index in range(arguments.pairs):
            for name, measure in sides[index % 3 :] + sides[: index % 3]:
                rates[name].append(measure())
    share = rounds.cpu_s / rounds.wall_s
    print(f"{arguments.pairs} rounds; bare: {statistics.fmean(rates['bare']):.1f} tok/s")
    print(f"benchlock's CPU while llama-bench runs: {share:.3%} of a core")
    low = slowdown("slowdown, harness against bare", rates["bare"], rates["harness"])
    slowdown("slowdown, bare against bare", rates["bare"], rates["again"])
    sys.exit(share >= MAX_CORE_SHARE or low > MAX_SLOWDOWN)


if __name__ == "__main__":
    main()
