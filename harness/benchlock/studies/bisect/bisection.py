"""Bayesian bisection: which two commits to compare next, and where the speed changed.

Commits are numbered from 0, the oldest. The search keeps a posterior probability for each commit
that may have changed the speed, and updates it after every comparison, so one noisy result cannot
mislead it. That model assumes a single step in speed. So once a step is confirmed, the ranges of
commits before and after it are compared too, to see whether the speed changes there as well.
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
MOST_RANGE_ROUNDS = 3
MOST_ROUNDS = 60
# The ends are tested at this level after each round, for a false positive rate under 5% in all.
END_LEVEL = 0.01
CONFIRMING_LEVEL = 0.05
# A range beside the step is compared again while its p-value is between these two levels.
DOUBTFUL_LEVEL = 0.2
OTHER_STEP_LEVEL = 0.005
CONTRADICTION_LEVEL = 0.001
# A further change matters if it is over both 1% and a tenth of the confirmed step.
SMALLEST_CHANGE = 0.01
SMALLEST_SHARE = 0.1
# A commit is compared with its parent once its posterior is LIKELY, and named once it is SURE.
LIKELY = 0.9
SURE = 0.99
SUSPECTS_PROBABILITY = 0.95
# An engine may report the same speed every time, so a pair's log ratio gets at least this spread.
LEAST_NOISE = 0.001

Span = tuple[int, int]
"""The numbers of an older and a newer commit."""


@dataclass(frozen=True)
class Comparison:
    """The change in speed between two commits that one round measured in one test."""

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
    """The number of the newest commit."""
    rounds: Sequence[Sequence[Comparison]]
    """The comparisons of each round that gave any."""
    skipped: Collection[int] = ()
    """The commits that cannot be built or measured."""

    @staticmethod
    def pool(comparisons: Sequence[Comparison]) -> Estimate:
        """Average several rounds' estimates of the change between the same two commits."""
        return total([comparison.gain for comparison in comparisons], 1 / len(comparisons))

    def ends(self, rounds: int = MOST_END_ROUNDS) -> dict[int, Estimate]:
        """Return each test's change from the oldest to the newest commit, in the first rounds."""
        first = [c for c in itertools.chain(*self.rounds[:rounds]) if c.span == (0, self.last)]
        cells = sorted({comparison.cell for comparison in first})
        return {cell: self.pool([c for c in first if c.cell == cell]) for cell in cells}

    @cached_property
    def first_difference(self) -> tuple[int, int] | None:
        """The first test that shows the two ends to differ, and the rounds that this took.

        The p-values have Bonferroni's correction for the number of tests.
        """
        for count in range(1, min(MOST_END_ROUNDS, len(self.rounds)) + 1):
            p_values = {cell: gain.p_value for cell, gain in self.ends(count).items()}
            if p_values and min(p_values.values()) * len(p_values) < END_LEVEL:
                return min(p_values, key=p_values.__getitem__), count
        return None

    @property
    def cell(self) -> int | None:
        return self.first_difference[0] if self.first_difference else None

    @cached_property
    def _comparisons(self) -> list[Comparison]:
        return [c for c in itertools.chain(*self.rounds) if c.cell == (self.cell or 0)]

    def _confirmations(self, span: Span) -> list[Comparison]:
        return [c for c in self._comparisons if c.span == span and c.is_confirming]

    @cached_property
    def changes(self) -> dict[Span, Estimate]:
        """The change over each span that was compared, from its confirming rounds if it has any."""
        return {
            span: self.pool(
                self._confirmations(span) or [c for c in self._comparisons if c.span == span]
            )
            for span in sorted({comparison.span for comparison in self._comparisons})
        }

    @property
    def total_change(self) -> Estimate | None:
        """The change from the oldest commit to the newest, once it is shown to be real."""
        return None if self.cell is None else self.changes[0, self.last]

    @cached_property
    def posterior(self) -> dict[Span, float]:
        """The probability that the step lies in (low, high], for neighbouring usable commits."""
        usable = [n for n in range(self.last + 1) if n in (0, self.last) or n not in self.skipped]
        gaps = list(itertools.pairwise(usable))
        # The ranges beside the step are left out, or a second step would draw the search to it.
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
        """The size of the step, once its place is sure and a direct comparison has shown it."""
        if not self.total_change or not self._confirmations(self.likeliest):
            return None
        step = self.changes[self.likeliest]
        is_seen = step.p_value < CONFIRMING_LEVEL and step.value * self.total_change.value > 0
        return step if is_seen and self.posterior[self.likeliest] >= SURE else None

    def _matters(self, change: Estimate, level: float) -> bool:
        """Tell whether a second change of speed is significant, and not tiny beside the first."""
        assert self.confirmed
        smallest = max(SMALLEST_CHANGE, SMALLEST_SHARE * abs(self.confirmed.value))
        return change.p_value < level and abs(change.value) > smallest

    @property
    def _other_ranges(self) -> list[Span]:
        low, high = self.likeliest
        return [(old, new) for old, new in ((0, low), (high, self.last)) if old < new]

    @property
    def other_steps(self) -> dict[Span, Estimate]:
        """The further changes in speed, in the commits before or after the confirmed step."""
        measured = {span: self.changes[span] for span in self._other_ranges if span in self.changes}
        return {
            span: gain for span, gain in measured.items() if self._matters(gain, OTHER_STEP_LEVEL)
        }

    @property
    def unexplained(self) -> Estimate | None:
        """The part of the total change that no measured range of commits accounts for, if any."""
        assert self.total_change
        if self.likeliest == (0, self.last):
            return None
        parts = [span for span in (self.likeliest, *self._other_ranges) if span in self.changes]
        rest = total([self.total_change, *(-self.changes[span] for span in parts)])
        return rest if self._matters(rest, CONTRADICTION_LEVEL) else None

    @property
    def contradiction(self) -> tuple[Comparison, Comparison] | None:
        """Two comparisons of the same commits that disagree by over half the confirmed step."""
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
        """The shortest range of commits that holds the step with a probability of 95%."""
        gaps = list(self.posterior)
        sums = [0.0, *itertools.accumulate(self.posterior.values())]
        stretches = (
            range(gaps[first][0] + 1, gaps[end - 1][1] + 1)
            for first, end in itertools.combinations(range(len(sums)), 2)
            if sums[end] - sums[first] >= SUSPECTS_PROBABILITY
        )
        return min(stretches, key=len)

    @property
    def rounds_left(self) -> int:
        """A rough count of the rounds to come: about one for each bit of entropy, plus checks."""
        if not self.total_change:
            return 4 + math.ceil(1.2 * math.log2(self.last))
        entropy = -sum(p * math.log2(p) for p in self.posterior.values() if p)
        return 1 if self.confirmed else 3 + math.ceil(1.2 * entropy)

    def _needs_round(self, span: Span) -> bool:
        """Tell whether it is still in doubt if the speed changes across a range of commits."""
        if not (rounds := len(self._confirmations(span))):
            return True
        change = self.changes[span]
        is_doubtful = self._matters(change, DOUBTFUL_LEVEL) and change.p_value >= OTHER_STEP_LEVEL
        return is_doubtful and rounds < MOST_RANGE_ROUNDS

    def next(self) -> Step | None:
        if not self.total_change:
            is_open = len(self.rounds) < MOST_END_ROUNDS
            return Step((0, self.last), CONFIRMING_PAIRS, None) if is_open else None
        if len(self.rounds) >= MOST_ROUNDS:
            return None
        if self.confirmed:
            span = next(filter(self._needs_round, self._other_ranges), None)
            return Step(span, CONFIRMING_PAIRS, self.cell) if span else None
        if self.posterior[self.likeliest] >= LIKELY:
            return Step(self.likeliest, CONFIRMING_PAIRS, self.cell)
        cumulative = zip(self.posterior, itertools.accumulate(self.posterior.values()), strict=True)
        (_, median), _ = min(list(cumulative)[:-1], key=lambda gap: abs(gap[1] - 0.5))
        return Step((0, median), SEARCH_PAIRS, self.cell)
