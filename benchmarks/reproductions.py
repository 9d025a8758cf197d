"""How often a reproduction's verdict is right, on seeded machines: reproductions.py [RUNS]

A launch takes 10 s, and has 2% of noise. Drift is a random wander of the machine's speed, with a
standard deviation of 3%, that forgets itself in about two minutes, or in twenty.
"""

import math
import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from benchlock.analysis.stats import repeatability
from benchlock.analysis.stats.repeatability import Run
from benchlock.measure.runner import pause_s
from benchlock.records.plan import BUDGET_S

LAUNCH_S, NOISE, TOLERANCE = 10, 0.02, 5


@dataclass
class Machine:
    speed: float
    drift: float
    memory_s: float
    draw: random.Random

    def __post_init__(self) -> None:
        self._level, self.speeds = self.draw.gauss(0, self.drift), list[float]()

    def launch(self, after_s: float = 0) -> None:
        kept = math.exp(-(after_s + LAUNCH_S) / self.memory_s)
        self._level = kept * self._level + self.draw.gauss(0, self.drift * math.sqrt(1 - kept**2))
        self.speeds.append(self.speed * math.exp(self._level + self.draw.gauss(0, NOISE)))

    def run(self, first: int, theirs: Run | None, adds: bool = True) -> Run:
        for _ in range(first):
            self.launch()
        left_s: float = BUDGET_S
        while adds and left_s >= LAUNCH_S and len(self.speeds) < repeatability.MOST_LAUNCHES:
            own = Run.of(self.speeds)
            if theirs and not repeatability.is_open(theirs, own, TOLERANCE):
                break
            if not theirs and not repeatability.lacks_support(own, TOLERANCE):
                break
            pause = pause_s(LAUNCH_S, left_s, repeatability.MOST_LAUNCHES - own.n)
            self.launch(pause)
            left_s -= pause + LAUNCH_S
        return Run.of(self.speeds)


def verdicts(
    runs: int, slower: float, first: int, adds: bool, drift: float = 0, memory_s: float = 1
) -> dict[str, float]:
    """`first` and `adds` are the publisher's. The share of each verdict."""
    draw, found = random.Random(3), Counter[str]()
    for _ in range(runs):
        base = Machine(1, drift, memory_s, draw).run(first, None, adds)
        head = Machine(1 - slower / 100, drift, memory_s, draw).run(first, base)
        found[repeatability.verdict(base, head, TOLERANCE)] += 1
    return {name: found[name] / runs for name in ("reproduced", "inconclusive", "differs")}


def rows(runs: int) -> Iterator[tuple[str, dict[str, float], bool]]:
    publishers = {"`standard`": (6, True), "6 launches": (6, False), "3 launches": (3, False)}
    for name, publisher in publishers.items():
        for slower in (0, 5.01, 15):
            found = verdicts(runs, slower, *publisher)
            # Three launches are too few, which is what their publisher is told.
            is_found = found["differs" if slower else "reproduced"] >= 0.9 or publisher[0] == 3
            is_met = found["reproduced"] <= 0.06 if slower == 5.01 else is_found
            yield f"{name}, {slower}% slower", found, is_met
    for minutes in (2, 20):
        for slower in (0, 5.01):
            found = verdicts(runs, slower, 6, True, 0.03, 60 * minutes)
            yield f"`standard`, {slower}% slower, drift over {minutes} min", found, True


def main() -> None:
    met = []
    for title, found, is_met in rows(int(sys.argv[1]) if sys.argv[1:] else 4000):
        shares = "  ".join(f"{name} {share:6.1%}" for name, share in found.items())
        print(f"{title:48}{shares}{'' if is_met else '   MISSED'}", flush=True)
        met.append(is_met)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
