"""Time a run without a manifest against the bare tools that it stands in for.

    first_figure.py model MODEL.gguf [PROMPT_TOKENS]
    first_figure.py url TOKENIZER_FOLDER

`model` needs llama-bench on PATH. It times `benchlock run MODEL.gguf` until its first figure, and
bare llama-bench on the same test. `url` needs llama-benchy on PATH, and any tokenizer for it. It
times both clients to their end, against a server of known timing.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import requests

from benchlock.telemetry.survey import MachineInfo
from clients import reference

ROUNDS = 3
BENCHLOCK = (sys.executable, "-m", "benchlock", "run")
MAX_RATIO = 1.2
SPARE_S = 1
# benchlock makes three passes, each with a warm-up and two repeats. llama-benchy warms up once.
BENCHY_RUNS = 8
OUTPUT_TOKENS = 64


def seconds(command: Sequence[object], until: str | None = None) -> float:
    """Return the time until the command ends, or until it prints a line with this text."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"XDG_STATE_HOME": folder}
        start = time.monotonic()
        with subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            lines = []
            for line in process.stdout or ():
                if until and until in line:
                    elapsed = time.monotonic() - start
                    process.send_signal(signal.SIGINT)
                    process.communicate()
                    return elapsed
                lines.append(line)
        if process.returncode or until:
            sys.exit(f"{command} gave no figure:\n{''.join(lines[-20:])}")
        return time.monotonic() - start


def medians(ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, float]:
    """Return the median of each time, over rounds in which the two take turns at going first."""
    times: dict[Callable[[], float], list[float]] = {ours: [], theirs: []}
    for number in range(ROUNDS):
        for timer in (theirs, ours) if number % 2 else (ours, theirs):
            times[timer].append(timer())
    return statistics.median(times[ours]), statistics.median(times[theirs])


def model(path: str, prompt_tokens: str = "512") -> bool:
    file = Path(path).absolute()
    command = [*BENCHLOCK, file, "--prompt-tokens", prompt_tokens]
    threads = MachineInfo.take().threads
    bare = ["llama-bench", "-m", file, "-p", prompt_tokens, "-n", 0, "-t", threads]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BENCHLOCK_CACHE"] = cache
        first = seconds(command, "tok/s")
        ours, theirs = medians(lambda: seconds(command, "tok/s"), lambda: seconds(bare))
    allowed = MAX_RATIO * theirs + SPARE_S
    print(f"llama-bench takes {theirs:.2f} s for pp{prompt_tokens}, which allows {allowed:.2f} s.")
    print(f"The first figure takes {ours:.2f} s, {ours / allowed:.2f} of that.")
    print(f"With nothing hashed yet, it took {first:.2f} s, {first / allowed:.2f} of that.")
    return max(ours, first) <= allowed


def url(tokenizer: str) -> bool:
    sent = {}
    checks_s = {}
    with reference("") as address:

        def timed(name: str, command: Sequence[object]) -> float:
            elapsed = seconds(command)
            log = requests.get(f"{address}/log", timeout=60).json()
            sent[name] = sum(entry["tokens"] == OUTPUT_TOKENS for entry in log)
            others = (entry for entry in log if entry["tokens"] != OUTPUT_TOKENS)
            checks_s[name] = sum(entry["last"] - entry["received"] for entry in others)
            return elapsed

        command = [*BENCHLOCK, address, "--model", "m", "--output-tokens", OUTPUT_TOKENS]
        benchy = [
            *("llama-benchy", "--base-url", f"{address}/v1", "--model", "m", "--skip-coherence"),
            *("--tokenizer", Path(tokenizer).absolute(), "--book-url", f"{address}/book"),
            *("--pp", 512, "--tg", OUTPUT_TOKENS, "--runs", BENCHY_RUNS),
        ]
        ours, theirs = medians(lambda: timed("ours", command), lambda: timed("theirs", benchy))
    print(f"llama-benchy takes {theirs:.2f} s for {sent['theirs']} requests, with its warm-up.")
    print(f"benchlock takes {ours:.2f} s for {sent['ours']}, {ours / theirs:.2f} of that.")
    print(f"Of its time, {checks_s['ours']:.2f} s went to sizing prompts and probing the server.")
    return ours < theirs and sent["ours"] >= sent["theirs"]


if __name__ == "__main__":
    parts: dict[str, Callable[..., bool]] = {"model": model, "url": url}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    is_met = parts[sys.argv[1]](*sys.argv[2:])
    print("met" if is_met else "MISSED")
    sys.exit(not is_met)
