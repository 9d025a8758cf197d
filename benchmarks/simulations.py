"""Measure how often the verdicts are wrong, on seeded launch means.

Usage: simulations.py [RUNS]

Every cell meets the whole drift: the machine loses 10% over the cell's first stage, evenly or with
a time constant of a third of it. No margin hides a false verdict.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from benchlock.analysis.compare import paired
from benchlock.analysis.stats import statistics
from benchlock.analysis.stats.drift_fit import Launches, alternating
from benchlock.analysis.stats.estimates import Estimate, holm
from benchlock.manifest.matrix import FIRST_STAGE, MAX_LAUNCHES

Array = NDArray[np.float64]
DRIFTS: dict[str, Callable[[Array], Array]] = {
    "no": lambda time: 0 * time,
    "linear": lambda time: 0.1 * time,
    "exponential": lambda time: 0.1 * (1 - np.exp(-3 * time)),
}
TARGET_PERCENT = 1


@dataclass(frozen=True)
class Trial:
    targets: int
    pairs: int
    drift: str
    noise: float
    gain: float = 0
    stops_early: bool = False

    def machine(self, runs: int) -> Array:
        """The base's speed, by run, cell and launch."""
        launches = 2 * (MAX_LAUNCHES if self.stops_early else self.pairs)
        noise = np.random.default_rng(1).normal(0, self.noise, (runs, self.targets, launches))
        return (1 - DRIFTS[self.drift](np.arange(launches) / (2 * self.pairs - 1))) * (1 + noise)

    def _gain(self, speeds: list[float], heads: tuple[bool, ...]) -> Estimate:
        launches = Launches(speeds, heads)
        if self.stops_early:
            needed = launches.first(self.pairs).needed(TARGET_PERCENT, MAX_LAUNCHES)
            return launches.first(needed).gain(self.pairs)
        return launches.gain()

    def verdicts(self, runs: int) -> Array:
        """1 for faster and -1 for slower, by run and cell."""
        machine = self.machine(runs)
        heads = alternating(machine.shape[-1] // 2)
        outcomes = (
            paired.verdicts([self._gain(cell, heads) for cell in run.tolist()], 0)
            for run in machine * (1 + self.gain * np.array(heads))
        )
        return np.array(
            [[{"faster": 1, "slower": -1}.get(v, 0) for v, _ in each] for each in outcomes]
        )

    def verdicts_in_blocks(self, runs: int) -> Array:
        """The same launches as all of A and then all of B, by Welch's test, corrected alike."""
        base, head = np.split(self.machine(runs)[..., : 2 * self.pairs], 2, axis=-1)
        test = stats.ttest_ind(head * (1 + self.gain), base, axis=-1, equal_var=False)
        significant = np.array([holm(each) for each in test.pvalue.tolist()]) < 0.05
        return np.array(np.sign(test.statistic) * significant)


Row = tuple[str, float, bool, float | None]
"""What was asked, how often it came, whether that meets the target, and how often in blocks."""


def false_alarms(runs: int) -> Iterator[Row]:
    for targets, pairs, stops_early in ((1, 6, False), (5, 10, False), (5, 6, True)):
        for drift in DRIFTS:
            for noise in (0.01, 0.03):
                trial = Trial(targets, pairs, drift, noise, stops_early=stops_early)
                share, blocks = (
                    each(runs).any(axis=1).mean()
                    for each in (trial.verdicts, trial.verdicts_in_blocks)
                )
                how = f"{pairs}+ pairs" if stops_early else f"{pairs} pairs"
                yield (
                    f"flagged: {targets} targets, {how}, {drift} drift, {noise:.0%} noise",
                    share,
                    share <= 0.025,
                    blocks,
                )


def power(runs: int) -> Iterator[Row]:
    for targets, pairs in ((1, 6), (5, 10)):
        for drift in DRIFTS:
            trial = Trial(targets, pairs, drift, 0.01, gain=0.03)
            share, blocks = (
                (each(runs) == 1).mean() for each in (trial.verdicts, trial.verdicts_in_blocks)
            )
            yield (
                f"3% found: {targets} targets, {pairs} pairs, {drift} drift",
                share,
                share >= 0.9,
                blocks,
            )


def coverage(runs: int) -> Iterator[Row]:
    for noise in (0.01, 0.03):
        covered = 0
        for means in np.random.default_rng(2).normal(1, noise, (runs, MAX_LAUNCHES)).tolist():
            needed = statistics.needed(means[:FIRST_STAGE], TARGET_PERCENT, MAX_LAUNCHES)
            interval = statistics.mean_interval(means[:needed], FIRST_STAGE)
            covered += interval is not None and interval[0] <= 1 <= interval[1]
        yield (
            f"covered: one cell to ±1%, {noise:.0%} noise",
            covered / runs,
            covered >= 0.94 * runs,
            None,
        )


def main() -> None:
    runs, met = int(sys.argv[1]) if sys.argv[1:] else 20_000, []
    for part in (coverage, power, false_alarms):
        for what, share, holds, blocks in part(runs):
            beside = "" if blocks is None else f"   all A, then all B: {blocks:6.1%}"
            print(f"{what:62}{share:7.2%}{beside}{'' if holds else '   MISSED'}", flush=True)
            met.append(holds)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
