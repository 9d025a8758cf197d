"""Check `benchlock history` on simulated series, and time it on an index of 10,000 runs."""

import math
import os
import random
import sys
import tempfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchlock import load
from benchlock.history import index
from benchlock.history.index import PastRun
from benchlock.history.recording import past_run
from benchlock.history.series import series_of
from timing import timed

HISTORIES = 1000
RUNS = 30
NOISE_BETWEEN_RUNS = 0.02
STEP = 0.10
# This is the correlation between successive runs on a machine whose speed wanders.
WANDER = 0.5
LEAST_PLACED = 0.90
MOST_FALSE = 0.05
INDEXED_RUNS = 10_000
TESTS_PER_RUN = 4
LIMIT_S = 2


def simulated(
    model: PastRun,
    levels: list[float],
    launch_noise: float,
    chance: random.Random,
    wander: float = 0,
) -> list[PastRun]:
    """Return daily copies of a real run, each scaled by its level and by noise."""
    runs = []
    noise = chance.gauss(0, NOISE_BETWEEN_RUNS)
    for day, level in enumerate(levels):
        noise = wander * noise + chance.gauss(0, NOISE_BETWEEN_RUNS * math.sqrt(1 - wander**2))
        factor = level * math.exp(noise)
        tests = []
        for test in model.tests:
            means = {
                name: [values[0] * factor * (1 + chance.gauss(0, launch_noise)) for _ in range(3)]
                for name, values in test.launch_means.items()
            }
            tests.append(replace(test, launch_means=means))
        date = datetime(2000, 1, 1, tzinfo=UTC) + timedelta(days=day)
        runs.append(replace(model, id=str(day), date=date.isoformat(), tests=tests))
    return runs


def judges_well(model: PastRun, launch_noise: float) -> bool:
    """Print how often a step is placed alone, and how often a flat series shows one."""
    chance = random.Random(1)

    def steps_in(levels: list[float], wander: float = 0) -> list[int]:
        [series] = series_of(simulated(model, levels, launch_noise, chance, wander))
        return [change.index for change in series.changes]

    placed = false = wandering = 0
    for _ in range(HISTORIES):
        at = chance.randrange(1, RUNS)
        steps = steps_in([1] * at + [1 + chance.choice((-STEP, STEP))] * (RUNS - at))
        placed += len(steps) == 1 and abs(steps[0] - at) <= 1
        false += bool(steps_in([1] * RUNS))
        wandering += bool(steps_in([1] * RUNS, WANDER))
    print(
        f"launch noise {launch_noise:.1%}: step placed in {placed / HISTORIES:.1%}, "
        f"a change in {false / HISTORIES:.1%} of flat histories, "
        f"and in {wandering / HISTORIES:.1%} of those that wander"
    )
    return placed >= LEAST_PLACED * HISTORIES and max(false, wandering) <= MOST_FALSE * HISTORIES


def is_quick(model: PastRun) -> bool:
    levels = [1 + STEP * (day // 500 % 2) for day in range(INDEXED_RUNS)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        os.chdir(folder)
        index.append(simulated(model, levels, 0.005, random.Random(1)))
        empty, _ = timed(0, "-c", "pass")
        times = [timed(0, "-m", "benchlock", "history", *more)[0] for more in ([], ["--json"])]
    print(
        f"{INDEXED_RUNS} runs of {len(model.tests)} tests: {times[0]:.2f} s, and {times[1]:.2f} s "
        f"with --json; {max(times) / empty:.0f} times an empty Python"
    )
    return max(times) <= LIMIT_S


def main() -> None:
    model = past_run(load(Path(__file__).parents[1] / "tests/stored/served.tar.gz"), Path("run"))
    model = replace(model, tests=model.tests[:TESTS_PER_RUN])
    one_test = replace(model, tests=model.tests[:1])
    outcomes = [judges_well(one_test, noise) for noise in (0.001, 0.005, 0.02)]
    sys.exit(not all([*outcomes, is_quick(model)]))


if __name__ == "__main__":
    main()
