"""Which two commits `bisect` compares next, and where the step is.

Commits are numbered from 0, the good end. Every comparison so far weighs on every place where the
step may be, so that a wrong turn is undone by later ones.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from benchlock.analysis.stats.estimates import Estimate

END_PAIRS, PAIRS, CONFIRMING_PAIRS = 6, 4, 6
END_ROUNDS = 5
# For each look at the ends. Over all looks, equal ends then differ in under 5% of studies.
END_LEVEL = 0.01
CONFIRMING_LEVEL = 0.05
LIKELY, SURE = 0.9, 0.99
RANGE_LEVEL = 0.95
# Of a pair's log ratio. An engine that claims one speed every time has no spread of its own.
LEAST_NOISE = 0.001
MOST_ROUNDS = 60


@dataclass(frozen=True)
class Comparison:
    base: int
    head: int
    logs: Sequence[float]
    """Of each pair's ratio."""
    cell: int = 0


@dataclass(frozen=True)
class Next:
    base: int
    head: int
    pairs: int
    cell: int | None
    """Null for all of them."""


def change(comparisons: Sequence[Comparison]) -> Estimate:
    logs = [value for each in comparisons for value in each.logs]
    noise = max(LEAST_NOISE, statistics.stdev(logs))
    return Estimate(statistics.fmean(logs), noise / math.sqrt(len(logs)), len(logs) - 1)


@dataclass(frozen=True)
class Bisection:
    last: int
    """The bad end."""
    rounds: Sequence[Sequence[Comparison]]
    broken: Collection[int] = ()
    """The commits that do not build, or give no true figure."""

    @cached_property
    def _proof(self) -> tuple[int, int] | None:
        """The cell in which the ends differ most clearly, and the rounds that it took to see."""
        for count in range(1, min(END_ROUNDS, len(self.rounds)) + 1):
            ends = self.ends(count)
            cell = min(ends, key=lambda each: ends[each].p, default=None)
            if cell is not None and ends[cell].p * len(ends) < END_LEVEL:
                return cell, count
        return None

    def ends(self, rounds: int = END_ROUNDS) -> dict[int, Estimate]:
        """By cell."""
        found = [c for each in self.rounds[:rounds] for c in each if c.head - c.base == self.last]
        cells = sorted({each.cell for each in found})
        return {cell: change([each for each in found if each.cell == cell]) for cell in cells}

    @property
    def cell(self) -> int | None:
        return self._proof[0] if self._proof else None

    @property
    def whole(self) -> Estimate | None:
        return self.ends(self._proof[1])[self._proof[0]] if self._proof else None

    @cached_property
    def _comparisons(self) -> list[Comparison]:
        return [c for each in self.rounds for c in each if c.cell == self.cell]

    @property
    def changes(self) -> dict[tuple[int, int], Estimate]:
        """Between each two commits, over their rounds. Confirmations stand without the search's."""
        found = [c for each in self.rounds for c in each if c.cell == (self.cell or 0)]
        changes = {}
        for ends in sorted({(each.base, each.head) for each in found}):
            own = [each for each in found if (each.base, each.head) == ends]
            changes[ends] = change([each for each in own if len(each.logs) > PAIRS] or own)
        return changes

    @cached_property
    def chances(self) -> dict[tuple[int, int], float]:
        """That the step is after the one commit and up to the other. None that works is between."""
        usable = [n for n in range(self.last + 1) if n in (0, self.last) or n not in self.broken]
        spreads = [statistics.variance(each.logs) for each in self._comparisons]
        usual = max(LEAST_NOISE**2, statistics.fmean(spreads))
        # A round on a restless machine counts for less, but a lucky calm one not for more.
        weighed = [
            (each, statistics.fmean(each.logs), len(each.logs) / max(usual, (usual + own) / 2))
            for each, own in zip(self._comparisons, spreads, strict=True)
        ]
        scores = {}
        for low, high in itertools.pairwise(usable):
            across = [
                (mean, w) for each, mean, w in weighed if each.base <= low and high <= each.head
            ]
            weight, pull = sum(w for _, w in across), sum(mean * w for mean, w in across)
            # The log likelihood, over all sizes that the step may have.
            scores[low, high] = pull**2 / weight / 2 - math.log(weight) / 2 + math.log(high - low)
        most = max(scores.values())
        odds = {gap: math.exp(score - most) for gap, score in scores.items()}
        total = sum(odds.values())
        return {gap: each / total for gap, each in odds.items()}

    @property
    def likeliest(self) -> tuple[int, int]:
        return max(self.chances, key=self.chances.__getitem__)

    def _direct(self) -> list[Comparison]:
        """Of the two commits round the likeliest step, as confirmations and not as the search."""
        return [
            each
            for each in self._comparisons
            if (each.base, each.head) == self.likeliest and len(each.logs) > PAIRS
        ]

    @property
    def confirmed(self) -> Estimate | None:
        """The step, once it is sure and has been seen between its two commits."""
        if not self.whole or not (direct := self._direct()):
            return None
        step = change(direct)
        is_seen = step.p < CONFIRMING_LEVEL and step.value * self.whole.value > 0
        return step if is_seen and self.chances[self.likeliest] >= SURE else None

    @property
    def suspects(self) -> range:
        """The shortest stretch of commits that very likely holds the step."""
        gaps, sums = list(self.chances), [0.0, *itertools.accumulate(self.chances.values())]
        stretches = (
            range(gaps[first][0] + 1, gaps[end - 1][1] + 1)
            for first, end in itertools.combinations(range(len(sums)), 2)
            if sums[end] - sums[first] >= RANGE_LEVEL
        )
        return min(stretches, key=len)

    @property
    def rounds_left(self) -> int:
        """Roughly: a round tells nearly one bit."""
        if not self._proof:
            return 2 + math.ceil(1.2 * math.log2(self.last))
        return 1 + math.ceil(-1.2 * sum(p * math.log2(p) for p in self.chances.values() if p))

    def next(self) -> Next | None:
        if not self._proof:
            return Next(0, self.last, END_PAIRS, None) if len(self.rounds) < END_ROUNDS else None
        if self.confirmed or len(self.rounds) >= MOST_ROUNDS:
            return None
        if self.chances[self.likeliest] >= LIKELY:
            return Next(*self.likeliest, CONFIRMING_PAIRS, self.cell)
        up_to = zip(self.chances, itertools.accumulate(self.chances.values()), strict=True)
        (_, middle), _ = min(list(up_to)[:-1], key=lambda each: abs(each[1] - 0.5))
        return Next(0, middle, PAIRS, self.cell)
