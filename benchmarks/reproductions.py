"""Measure how often a reproduction's verdict is right, on seeded machines.

Usage: reproductions.py [RUNS]

A launch takes 10 s and has independent noise. Drift is a random wander of the machine's speed (an
Ornstein-Uhlenbeck process) that lasts for a given time. The publisher and the reproducer drift
independently, and both add launches by benchlock's own rules.
"""

import math
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from benchlock.analysis.stats import repeatability
from benchlock.analysis.stats.repeatability import Run
from benchlock.measure.runner import pause_s
from benchlock.records.metric import DatedRun
from benchlock.records.plan import BUDGET_S

LAUNCH_S = 10
USUAL_PERCENT = 5
MINUTE_S = 60
DAY_S = 86400
DURATIONS = {"2 minutes": 2 * MINUTE_S, "20 minutes": 20 * MINUTE_S, "a day": DAY_S}


@dataclass(frozen=True)
class Publisher:
    """How a publisher measures: `standard` takes six launches, and adds more to reach 5%."""

    name: str
    launches: int
    adds_launches: bool = False
    earlier_days: int = 0
    """The number of daily runs that are signed together with the last one."""


STANDARD = Publisher("`standard`", 6, adds_launches=True)
SIGNED = Publisher("`run MODEL --key`", 3, adds_launches=True)
BRIEF = Publisher("3 launches", 3)
WEEK = Publisher("7 daily runs", 3, earlier_days=6)


@dataclass(frozen=True)
class Row:
    """One publisher on one kind of machine. The drift is a multiple of the noise."""

    publisher: Publisher
    noise: float
    drift: float = 0
    lasting: str = "a day"


class Machine:
    """A simulated machine, with a clock."""

    def __init__(self, row: Row, speed: float, draw: random.Random) -> None:
        self._row = row
        self._speed = speed
        self._draw = draw
        self._level = draw.gauss(0, row.drift * row.noise)
        self._time_s = 0.0

    def launch(self, after_s: float = 0) -> float:
        row = self._row
        self._time_s += after_s + LAUNCH_S
        kept = math.exp(-(after_s + LAUNCH_S) / DURATIONS[row.lasting])
        step = self._draw.gauss(0, row.drift * row.noise * math.sqrt(1 - kept**2))
        self._level = kept * self._level + step
        return self._speed * math.exp(self._level + self._draw.gauss(0, row.noise))

    def run(self, launches: int, wants_more: Callable[[Run], bool]) -> Run:
        speeds = [self.launch() for _ in range(launches)]
        left_s: float = BUDGET_S
        run = Run.of(speeds)
        while left_s >= LAUNCH_S and run.n < repeatability.MOST_LAUNCHES and wants_more(run):
            pause = pause_s(LAUNCH_S, left_s, repeatability.MOST_LAUNCHES - run.n)
            speeds.append(self.launch(pause))
            left_s -= pause + LAUNCH_S
            run = Run.of(speeds)
        return run

    def run_next_day(self, launches: int) -> DatedRun:
        speeds = [self.launch(DAY_S if index == 0 else 0) for index in range(launches)]
        return DatedRun(created_at=datetime.fromtimestamp(self._time_s, UTC), launch_means=speeds)


def published(row: Row, draw: random.Random) -> Run:
    machine = Machine(row, 1, draw)
    publisher = row.publisher
    if publisher.earlier_days:
        runs = [machine.run_next_day(publisher.launches) for _ in range(publisher.earlier_days + 1)]
        return Run.of(runs[-1].launch_means, runs)
    return machine.run(
        publisher.launches,
        lambda run: publisher.adds_launches and repeatability.lacks_support(run, USUAL_PERCENT),
    )


def reproduced(row: Row, base: Run, speed: float, tolerance: float, draw: random.Random) -> str:
    head = Machine(row, speed, draw).run(
        row.publisher.launches, lambda run: repeatability.is_open(base, run, tolerance)
    )
    return repeatability.verdict(base, head, tolerance)


def shares(row: Row, runs: int) -> dict[str, float]:
    """Return the median claimed tolerance and how often each outcome came, all in percent."""
    draw = random.Random(3)
    counts = Counter[str]()
    claims = []
    for _ in range(runs):
        base = published(row, draw)
        claim = repeatability.supported_percent(base) or 0
        claims.append(claim)
        counts[f"equal {reproduced(row, base, 1, claim, draw)}"] += 1
        # On the very edge of the tolerance, either verdict is as wrong as it can be.
        counts[f"claim's edge {reproduced(row, base, 1 + claim / 100, claim, draw)}"] += 1
        counts[f"5% slower {reproduced(row, base, 0.95, USUAL_PERCENT, draw)}"] += 1
    outcomes = [
        f"{case} {verdict}"
        for case in ("equal", "claim's edge", "5% slower")
        for verdict in ("reproduced", "differs")
    ]
    return {"claim": statistics.median(claims)} | {o: 100 * counts[o] / runs for o in outcomes}


def is_met(row: Row, figures: dict[str, float]) -> bool:
    """Check a row's targets. Three launches are too few to claim 5%, as their publisher is told."""
    wrong = [share for name, share in figures.items() if name not in ("claim", "equal reproduced")]
    is_tight = figures["claim"] <= USUAL_PERCENT or row.noise > 0.005 or row.publisher == BRIEF
    return max(wrong) <= 5 and figures["equal reproduced"] >= 90 and is_tight


def rows() -> Iterator[Row]:
    for publisher in (STANDARD, SIGNED, BRIEF, WEEK):
        for noise in (0.005, 0.02):
            yield Row(publisher, noise)
            yield Row(publisher, noise, 0.75, "20 minutes")
            yield from (Row(publisher, noise, 1.5, lasting) for lasting in DURATIONS)


def main() -> None:
    met = []
    for row in rows():
        figures = shares(row, int(sys.argv[1]) if sys.argv[1:] else 2000)
        drift = f"drift {row.drift:g}x for {row.lasting}" if row.drift else "no drift"
        title = f"{row.publisher.name}, noise {row.noise:.1%}, {drift}"
        text = "  ".join(f"{name} {figure:.1f}%" for name, figure in figures.items())
        met.append(is_met(row, figures))
        print(f"{title:58}{text}{'' if met[-1] else '   MISSED'}", flush=True)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
