"""Compare benchlock's own time in a study's round with an older release's.

    study_rounds.py OLDER_PROGRAM [REPEATS]

Both programs run the same studies in turn, natively, on stand-ins that log when they work. A study
is timed from the engine's first work to its last. What the engine did not use of that time, divided
by the number of rounds that it spans, is benchlock's own time in a round.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import requests
import tomli_w

from clients import reference

MOST_RATIO = 0.5
# This engine logs the times of its start and end, and is fastest with the most threads.
ENGINE = """\
import sys, time
began = time.monotonic()
print('{"decode_tok_s": %d}' % (100 + int(sys.argv[1]) + int(sys.argv[2]) // 256))
print(began, time.monotonic(), file=open(sys.argv[3], "a"))
"""
Spans = list[tuple[float, float]]


class Cost(NamedTuple):
    own_s: float
    cpu_s: float
    """The CPU time of the whole command, divided by its rounds."""


def study(
    program: Sequence[str],
    kind: str,
    folder: Path,
    engine: object,
    test: dict[str, Any],
    model: str,
) -> tuple[list[dict[str, Any]], float]:
    """Run a study, and return its rounds and its CPU seconds."""
    manifest = {
        "schema": 1,
        "name": "rounds",
        "models": {"m": {"served_as": model}},
        "engines": {"e": engine},
        "benchmarks": [{"prompt_tokens": 32, "warmup": 0, "probe": False, **test}],
    }
    (folder / "m.toml").write_text(tomli_w.dumps(manifest), encoding="utf-8")
    words = [kind, "m.toml", "--out=out", "--hardware=cpu", "--runtime=native", "--json"]
    env = os.environ | {"BENCHLOCK_HOST_LOCK": str(folder / "lock"), "XDG_STATE_HOME": str(folder)}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*program, *words], cwd=folder, env=env, capture_output=True, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode > 1:
        sys.exit(f"{program[0]} {kind} failed: {(done.stderr + done.stdout).decode()[-2000:]}")
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return json.loads(done.stdout)["asked"], cpu_s


def cost_of(rounds: list[dict[str, Any]], cpu_s: float, spans: Spans) -> Cost:
    """Add up the gaps in the engine's work, less the pauses that wait for a fault to pass."""
    if len(rounds) < 3:
        sys.exit("A study ended at once. Is the machine busy?")
    idle_s = -sum(step.get("wait_s", 0) for step in rounds)
    busy_until = min(spans)[0]
    for start, end in sorted(spans):
        idle_s += max(0, start - busy_until)
        busy_until = max(busy_until, end)
    return Cost(idle_s / (len(rounds) - 1), cpu_s / len(rounds))


def capacity(program: Sequence[str], folder: Path) -> Cost:
    test = {"workload": "serve", "output_tokens": 4, "max_e2e_ms": 5000}
    with reference("") as url:
        engine = {"kind": "openai", "url": url}
        usage = study(
            program, "capacity", folder, engine, test, "slots=6,no_queue,first=150,step=1"
        )
        log = requests.get(f"{url}/log", timeout=60).json()
    return cost_of(*usage, [(entry["received"], entry["last"]) for entry in log])


def tune(program: Sequence[str], folder: Path) -> Cost:
    log = folder / "log"
    (folder / "engine.py").write_text(ENGINE, encoding="utf-8")
    command = [sys.executable, "-S", str(folder / "engine.py"), "{threads}", "{ubatch}", str(log)]
    grid = {"threads": [2, 4, 6, 8], "ubatch": [256, 1024, 2048]}
    test = {"workload": "generate", "repeats": 1, **grid}
    usage = study(program, "tune", folder, {"kind": "command", "command": command}, test, "m")
    lines = (line.split() for line in log.read_text(encoding="utf-8").splitlines())
    return cost_of(*usage, [(float(start), float(end)) for start, end in lines])


def ratio_of(kind: Callable[[Sequence[str], Path], Cost], older: str, repeats: int) -> float:
    """Print the median costs of both programs, and return the ratio of their own times."""
    programs = {"older": [older], "this": [sys.executable, "-m", "benchlock"]}
    costs: dict[str, list[Cost]] = {name: [] for name in programs}
    for _ in range(repeats):
        for name, program in programs.items():
            with tempfile.TemporaryDirectory() as folder:
                costs[name].append(kind(program, Path(folder)))
    old, new = (Cost(*map(statistics.median, zip(*costs[name], strict=True))) for name in programs)
    print(
        f"{kind.__name__:9}own time in a round: {new.own_s:.2f} s against {old.own_s:.2f} s, "
        f"{new.own_s / old.own_s:.2f} times (at most {MOST_RATIO}); "
        f"CPU: {new.cpu_s:.2f} s against {old.cpu_s:.2f} s",
        flush=True,
    )
    return new.own_s / old.own_s


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    count = int(sys.argv[2]) if sys.argv[2:] else 3
    ratios = [ratio_of(kind, str(Path(sys.argv[1]).absolute()), count) for kind in (capacity, tune)]
    sys.exit(max(ratios) > MOST_RATIO)
