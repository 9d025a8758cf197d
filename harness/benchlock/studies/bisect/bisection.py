"""Bayesian bisection: which two commits to compare next, and where the speed changed.

Commits are numbered from 0, the older end. The search keeps a posterior probability for each place
where the step may be, and updates it after every comparison, so one noisy result cannot mislead it.
That model has a single step. So once a step is confirmed, the commits on each side of it, its
flanks, are compared too, to see whether the step is the whole change.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from benchlock.analysis.stats.estimates import Estimate, total

SEARCH_PAIRS = 4
CONFIRMING_PAIRS = 6
MOST_END_ROUNDS = 5
MOST_FLANK_ROUNDS = 3
MOST_ROUNDS = 60
# This level applies to each look at the ends, so equal ends differ in under 5% of studies.
END_LEVEL = 0.01
CONFIRMING_LEVEL = 0.05
# A flank is compared again while its p-value is between these two, and has changed below both.
FLANK_DOUBT_LEVEL = 0.2
FLANK_LEVEL = 0.005
CONTRADICTION_LEVEL = 0.001
# A further change matters if it is over both 1% and a tenth of the confirmed step.
SMALLEST_CHANGE = 0.01
SMALLEST_SHARE = 0.1
# These are the posterior probabilities at which a step is tested directly, and is named.
LIKELY = 0.9
SURE = 0.99
RANGE_LEVEL = 0.95
# An engine may report the same speed every time, so a pair's log ratio gets at least this spread.
LEAST_NOISE = 0.001

Span = tuple[int, int]
"""The numbers of an older and a newer commit."""


@dataclass(frozen=True)
class Comparison:
    """What one round's A/B found in one test."""

    span: Span
    gain: Estimate
    pairs: int
    """The number of pairs that were asked for."""
    cell: int = 0

    @property
    def is_confirming(self) -> bool:
        return self.pairs > SEARCH_PAIRS


class Step(NamedTuple):
    """The comparison to run next."""

    span: Span
    pairs: int
    cell: int | None
    """The index of the test to run, or None for all of them."""


@dataclass(frozen=True)
class Bisection:
    """The state of the search after some rounds."""

    last: int
    """The number of the newer end."""
    rounds: Sequence[Sequence[Comparison]]
    """The comparisons of each round that gave any."""
    skipped: Collection[int] = ()
    """The commits that cannot be built or measured."""

    @staticmethod
    def pooled(comparisons: Sequence[Comparison]) -> Estimate:
        """Average the rounds' estimates. For a single round, this is that A/B's own figure."""
        return total([comparison.gain for comparison in comparisons], 1 / len(comparisons))

    def ends(self, rounds: int = MOST_END_ROUNDS) -> dict[int, Estimate]:
        """Return each test's change from end to end, over the first rounds."""
        first = [c for c in itertools.chain(*self.rounds[:rounds]) if c.span == (0, self.last)]
        cells = sorted({comparison.cell for comparison in first})
        return {cell: self.pooled([c for c in first if c.cell == cell]) for cell in cells}

    @cached_property
    def proof(self) -> tuple[int, int] | None:
        """The first test in which the ends differ (by Bonferroni), and the rounds that it took."""
        for count in range(1, min(MOST_END_ROUNDS, len(self.rounds)) + 1):
            p_values = {cell: gain.p_value for cell, gain in self.ends(count).items()}
            if p_values and min(p_values.values()) * len(p_values) < END_LEVEL:
                return min(p_values, key=p_values.__getitem__), count
        return None

    @property
    def cell(self) -> int | None:
        return self.proof[0] if self.proof else None

    @cached_property
    def _comparisons(self) -> list[Comparison]:
        return [c for c in itertools.chain(*self.rounds) if c.cell == (self.cell or 0)]

    def _confirmations(self, span: Span) -> list[Comparison]:
        return [c for c in self._comparisons if c.span == span and c.is_confirming]

    @cached_property
    def changes(self) -> dict[Span, Estimate]:
        """The change over each span that was compared, from its confirming rounds if it has any."""
        return {
            span: self.pooled(
                self._confirmations(span) or [c for c in self._comparisons if c.span == span]
            )
            for span in sorted({comparison.span for comparison in self._comparisons})
        }

    @property
    def whole(self) -> Estimate | None:
        """The change from end to end, once the ends are shown to differ."""
        return None if self.cell is None else self.changes[0, self.last]

    @cached_property
    def posterior(self) -> dict[Span, float]:
        """The probability that the step lies in (low, high], for neighbouring usable commits."""
        usable = [n for n in range(self.last + 1) if n in (0, self.last) or n not in self.skipped]
        gaps = list(itertools.pairwise(usable))
        # The flanks only test the answer. A second step in one would draw the search back to it.
        spans = {*gaps, (0, self.last)}
        evidence = [c for c in self._comparisons if c.span in spans or not c.is_confirming]
        variances = [comparison.gain.error**2 * comparison.pairs for comparison in evidence]
        usual = max(LEAST_NOISE**2, statistics.fmean(variances))
        # A round on a noisy machine counts for less, but one that was calm by luck not for more.
        weighted = [
            (comparison, comparison.pairs / max(usual, (usual + variance) / 2))
            for comparison, variance in zip(evidence, variances, strict=True)
        ]
        scores = {}
        for low, high in gaps:
            across = [(c.gain, w) for c, w in weighted if c.span[0] <= low and high <= c.span[1]]
            precision = sum(weight for _, weight in across)
            weighted_sum = sum(gain.value * weight for gain, weight in across)
            # This is the log marginal likelihood, under a flat prior on the size of the step.
            likelihood = weighted_sum**2 / precision / 2 - math.log(precision) / 2
            scores[low, high] = likelihood + math.log(high - low)
        highest = max(scores.values())
        odds = {gap: math.exp(score - highest) for gap, score in scores.items()}
        all_odds = sum(odds.values())
        return {gap: odd / all_odds for gap, odd in odds.items()}

    @cached_property
    def likeliest(self) -> Span:
        return max(self.posterior, key=self.posterior.__getitem__)

    @cached_property
    def confirmed(self) -> Estimate | None:
        """The step, once its place is sure and it has been measured between its two commits."""
        if not self.whole or not self._confirmations(self.likeliest):
            return None
        step = self.changes[self.likeliest]
        is_seen = step.p_value < CONFIRMING_LEVEL and step.value * self.whole.value > 0
        return step if is_seen and self.posterior[self.likeliest] >= SURE else None

    def _matters(self, change: Estimate, level: float) -> bool:
        """Tell whether a change is significant, and large enough beside the confirmed step."""
        assert self.confirmed
        smallest = max(SMALLEST_CHANGE, SMALLEST_SHARE * abs(self.confirmed.value))
        return change.p_value < level and abs(change.value) > smallest

    @property
    def _flanks(self) -> list[Span]:
        low, high = self.likeliest
        return [(old, new) for old, new in ((0, low), (high, self.last)) if old < new]

    @property
    def other_steps(self) -> dict[Span, Estimate]:
        """The flanks of the confirmed step across which the speed changes too."""
        measured = {span: self.changes[span] for span in self._flanks if span in self.changes}
        return {span: gain for span, gain in measured.items() if self._matters(gain, FLANK_LEVEL)}

    @property
    def unexplained(self) -> Estimate | None:
        """The part of the whole change that the confirmed step and its flanks do not add up to."""
        assert self.whole
        if self.likeliest == (0, self.last):
            return None
        parts = [span for span in (self.likeliest, *self._flanks) if span in self.changes]
        rest = total([self.whole, *(-self.changes[span] for span in parts)])
        return rest if self._matters(rest, CONTRADICTION_LEVEL) else None

    @property
    def contradiction(self) -> tuple[Comparison, Comparison] | None:
        """Two rounds of the step's own commits, or of the ends, that differ by half the step."""
        assert self.confirmed
        for one, other in itertools.combinations(self._comparisons, 2):
            if one.span == other.span and one.span in (self.likeliest, (0, self.last)):
                difference = total([one.gain, -other.gain])
                is_large = abs(difference.value) > abs(self.confirmed.value) / 2
                if is_large and self._matters(difference, CONTRADICTION_LEVEL):
                    return one, other
        return None

    @property
    def suspects(self) -> range:
        """The shortest stretch of commits that holds the step with a probability of RANGE_LEVEL."""
        gaps = list(self.posterior)
        sums = [0.0, *itertools.accumulate(self.posterior.values())]
        stretches = (
            range(gaps[first][0] + 1, gaps[end - 1][1] + 1)
            for first, end in itertools.combinations(range(len(sums)), 2)
            if sums[end] - sums[first] >= RANGE_LEVEL
        )
        return min(stretches, key=len)

    @property
    def rounds_left(self) -> int:
        """A rough count of the rounds to come. Each gives nearly one bit, and three more check."""
        if not self.whole:
            return 4 + math.ceil(1.2 * math.log2(self.last))
        entropy = -sum(p * math.log2(p) for p in self.posterior.values() if p)
        return 1 if self.confirmed else 3 + math.ceil(1.2 * entropy)

    def _is_open(self, flank: Span) -> bool:
        """Tell whether a flank needs another round to show if the speed changes across it."""
        if not (rounds := len(self._confirmations(flank))):
            return True
        change = self.changes[flank]
        is_doubtful = self._matters(change, FLANK_DOUBT_LEVEL) and change.p_value >= FLANK_LEVEL
        return is_doubtful and rounds < MOST_FLANK_ROUNDS

    def next(self) -> Step | None:
        if not self.whole:
            is_open = len(self.rounds) < MOST_END_ROUNDS
            return Step((0, self.last), CONFIRMING_PAIRS, None) if is_open else None
        if len(self.rounds) >= MOST_ROUNDS:
            return None
        if self.confirmed:
            flank = next(filter(self._is_open, self._flanks), None)
            return Step(flank, CONFIRMING_PAIRS, self.cell) if flank else None
        if self.posterior[self.likeliest] >= LIKELY:
            return Step(self.likeliest, CONFIRMING_PAIRS, self.cell)
        cumulative = zip(self.posterior, itertools.accumulate(self.posterior.values()), strict=True)
        (_, median), _ = min(list(cumulative)[:-1], key=lambda gap: abs(gap[1] - 0.5))
        return Step((0, median), SEARCH_PAIRS, self.cell)
