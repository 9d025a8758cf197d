"""Measure how often `tune` is right, on seeded machines.

Usage: searches.py [RUNS] [optuna]

Launches have 2% of noise, and the machine loses 10% over a study, evenly or mostly at its start.
With `optuna`, which is not locked, its TPE gets the same launches as `tune`.
"""

import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from benchlock.analysis.compare.paired import verdicts
from benchlock.analysis.stats.drift_fit import Launches, alternating
from benchlock.analysis.stats.estimates import percent
from benchlock.studies.tune import screening
from benchlock.studies.tune.screening import Array, Space, Trial

NOISE, DRIFT, NEAR = 0.02, 0.10, 0.97


@dataclass
class Machine:
    random: np.random.Generator
    length: int
    """The launches over which it drifts."""
    is_even: bool
    launches: int = 0

    def launch(self, speed: float) -> float:
        time = min(1, self.launches / self.length)
        self.launches += 1
        lost = DRIFT * (time if self.is_even else 1 - math.exp(-3 * time))
        return speed * (1 - lost) * self.random.normal(1, NOISE)

    def paired(self, base: float, head: float, pairs: int) -> Launches:
        """As an A/B runs, after a launch of each to warm up."""
        heads = alternating(pairs)
        speeds = [self.launch(head if is_head else base) for is_head in (False, True, *heads)]
        return Launches(speeds[2:], heads)


@dataclass(frozen=True)
class Landscape:
    space: Space
    speeds: Array
    """0 past the memory cliff."""

    @classmethod
    def drawn(cls, random: np.random.Generator) -> "Landscape":
        """Layers on the card, threads, ubatch, flash attention and the cache's type."""
        while True:
            sizes = [*random.integers((3, 3, 3), (9, 6, 6)), 2, random.integers(1, 4)]
            if not 200 <= math.prod(sizes) <= 500:
                continue
            levels = np.array(list(itertools.product(*map(range, sizes))))
            space = Space(levels, [True, True, True, False, True], [1, 0, 1, -1, 1])
            layers, threads, ubatch, flash, cache = space.places.T
            draw = random.uniform
            on_cpu = draw(0.3, 1.5) * (1.1 - layers) * (1 + draw(0.3, 2) * (threads - draw()) ** 2)
            on_card = 1 + draw(0.1, 0.6) * (ubatch - draw() - draw(-0.3, 0.3) * flash) ** 2
            on_card *= (
                1 + draw(-0.15, 0.05) * flash + (1 - cache) * draw(-0.1, 0.2, 2)[levels[:, 3]]
            )
            speeds = 100 / (on_cpu + on_card)
            for one, other in itertools.combinations(range(len(sizes)), 2):
                table = random.normal(1, 0.005, (sizes[one], sizes[other]))
                speeds *= table[levels[:, one], levels[:, other]]
            needs = layers * (1 + draw(0, 0.4) * cache) + ubatch * draw(0.05, 0.4) * (1 - flash / 2)
            speeds[needs > np.quantile(needs, draw(0.55, 0.9))] = 0
            if np.mean(speeds >= NEAR * speeds.max()) < 0.05:
                return cls(space, speeds)

    def fastest(self, machine: Machine, candidates: list[int]) -> int:
        """By one launch of each."""
        return max(candidates, key=lambda candidate: self.trial(machine, candidate).speed or 0)

    def trial(self, machine: Machine, candidate: int) -> Trial:
        speed = machine.launch(self.speeds[candidate])
        return Trial(candidate, speed or None, not speed)


Search = Callable[[Landscape, Machine, int], int]


def tune(land: Landscape, machine: Machine, launches: int) -> int:
    machine.launch(1)  # the defaults are tried first
    trials: list[Trial] = []
    while chosen := screening.next_round(land.space, trials, launches - machine.launches):
        trials += (land.trial(machine, candidate) for candidate in chosen)
    return screening.winner(land.space, trials) or 0


def best_of_n(land: Landscape, machine: Machine, launches: int) -> int:
    tried = machine.random.permutation(len(land.speeds))[:launches].tolist()
    return land.fastest(machine, tried)


def one_at_a_time(land: Landscape, machine: Machine, launches: int) -> int:
    """Each setting in turn takes its best value, with the others held."""
    levels, best = land.space.levels, 0
    for axis in itertools.cycle(range(levels.shape[1])):
        others = np.delete(levels == levels[best], axis, 1).all(axis=1)
        if machine.launches + others.sum() > launches:
            break
        best = land.fastest(machine, np.flatnonzero(others).tolist())
    return best


def optuna_tpe(land: Landscape, machine: Machine, launches: int) -> int:
    optuna, sizes = import_module("optuna"), land.space.levels.max(axis=0) + 1
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def speed(trial: Any) -> float:
        ranks = [trial.suggest_int(str(axis), 0, size - 1) for axis, size in enumerate(sizes)]
        return machine.launch(land.speeds[np.ravel_multi_index(ranks, sizes)])

    sampler = optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(speed, launches)
    return int(np.ravel_multi_index(list(study.best_params.values()), sizes))


Row = tuple[str, bool]
"""A line, and whether it meets its target."""


def _studies(runs: int) -> Iterator[tuple[Landscape, Machine, int]]:
    """With a tenth of the launches of the grid at three each."""
    for seed in range(runs):
        land = Landscape.drawn(random := np.random.default_rng(seed))
        whole = 3 * len(land.speeds) // 10
        yield land, Machine(random, whole, seed % 2 == 0), whole


def tuning(runs: int, peers: Sequence[Search]) -> Iterator[Row]:
    near, errors, most = 0, [], 0.0
    for land, machine, whole in _studies(runs):
        won = land.speeds[tune(land, machine, screening.launches_for(len(land.speeds)))]
        usual = float(np.median(land.speeds[land.speeds > 0]))
        gain = machine.paired(usual, won, screening.PAIRS).gain()
        near += won >= NEAR * land.speeds.max()
        errors.append(percent(gain.value - math.log(won / usual)))
        most = max(most, machine.launches / whole)
    yield f"tune: within 3% of the best in {near / runs:.1%}", near >= 0.9 * runs
    yield f"  with at most {most / 10:.1%} of the grid's launches", most <= 1
    yield _bias("  its reported gain is off by", errors)
    for peer in peers:
        hits = sum(
            land.speeds[peer(land, machine, whole)] >= NEAR * land.speeds.max()
            for land, machine, whole in _studies(runs)
        )
        yield f"{peer.__name__}: within 3% of the best in {hits / runs:.1%}", True


def _bias(what: str, errors: list[float]) -> Row:
    mean, half = statistics.fmean(errors), 1.96 * statistics.stdev(errors) / math.sqrt(len(errors))
    return f"{what} {mean:+.2f} ± {half:.2f}%", abs(mean) <= half


def all_equal(runs: int) -> Iterator[Row]:
    claims, gains, lucky = 0, [], []
    for land, machine, whole in _studies(runs):
        flat = Landscape(land.space, np.ones_like(land.speeds))
        tune(flat, machine, screening.launches_for(len(flat.speeds)))
        gain = machine.paired(1, 1, screening.PAIRS).gain()
        claims += verdicts([gain], 1)[0][0] == "faster"
        gains.append(percent(gain.value))
        machine.launches = 0
        first, *others = (machine.launch(1) for _ in range(whole))
        lucky.append(100 * (max(others) / first - 1))
    yield f"all settings equal: tune claims a gain in {claims / runs:.1%}", claims <= 0.05 * runs
    yield _bias("  and reports", gains)
    share, mean = sum(each > 1 for each in lucky) / runs, statistics.fmean(lucky)
    yield f"  best_of_n claims over 1% in {share:.1%}, and reports {mean:+.2f}%", True


def main() -> None:
    runs, met = int(sys.argv[1]) if sys.argv[1:] else 400, []
    peers = [best_of_n, one_at_a_time, *([optuna_tpe] if "optuna" in sys.argv else [])]
    for text, holds in itertools.chain(tuning(runs, peers), all_equal(runs)):
        print(text if holds else f"{text}   MISSED", flush=True)
        met.append(holds)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
