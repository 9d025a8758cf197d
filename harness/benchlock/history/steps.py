"""Finding the steps in a series of runs, by seeded binary segmentation (Kovács et al., 2023).

A step is judged against the variation between the runs. A run's own launches only say what to
assume while the series is too short to show that variation.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

# This share of the series without any step is allowed to show one.
FALSE_ALARMS = 0.03
# A smaller step is not reported, however sure it is. It is the margin of an A/B too.
SMALLEST_STEP = 0.01
# The assumed variation weighs as much as this many degrees of freedom of evidence.
ASSUMPTION_WEIGHT = 3
# Successive differences overlap, so each is worth only about this part of a degree of freedom.
DIFFERENCE_WEIGHT = 2 / 3
# A difference of this many times the median one is a step or an outlier, and is not noise.
OUTLYING = 6
# A stretch is also searched in halves, quarters and eighths, where two steps do not cancel.
LEVELS = 4
# Each halving makes the test this much stricter, since it gives chance more windows to act in.
STRICTER = 3
# A short series hides much of its wander, so it is taken to be this many standard errors more than
# is seen. That keeps the false alarms under 5% in benchmarks/histories.py.
WANDER_ERRORS = 1.25


def _p_value(t: float, degrees_of_freedom: float) -> float:
    """Return the two-sided p-value of Student's t, by Wallace's (1959) approximation.

    SciPy has the exact one, but importing it would take longer than all the rest.
    """
    z = math.sqrt(degrees_of_freedom * math.log1p(t * t / degrees_of_freedom))
    z *= (8 * degrees_of_freedom + 1) / (8 * degrees_of_freedom + 3)
    return math.erfc(z / math.sqrt(2))


def _windows(start: int, end: int, level: int) -> Iterator[tuple[int, int]]:
    """Yield the windows of a stretch that is halved `level` times. They overlap by half."""
    width = (end - start) / 2**level
    for place in range(2 ** (level + 1) - 1) if width >= 2 else ():
        left = start + place * width / 2
        yield math.floor(left), math.ceil(left + width)


class Segmenter:
    """The logarithms of a series' means, with the variation between its runs."""

    def __init__(self, means: Sequence[float], assumed_deviation: float) -> None:
        logs = [math.log(mean / means[0]) for mean in means]
        self._sums = [0, *itertools.accumulate(logs)]
        self._squares = [0, *itertools.accumulate(log * log for log in logs)]
        self._assumed = assumed_deviation**2
        gaps = [abs(after - before) for before, after in itertools.pairwise(logs)]
        limit = OUTLYING * max(statistics.median(gaps or [0]), assumed_deviation)
        # Half the square of a successive difference estimates the variance, whatever the level.
        self._noise = {at: gap * gap / 2 for at, gap in enumerate(gaps, 1) if gap <= limit}
        self._noise_total = sum(self._noise.values())

    def variance(self, without: int | None = None) -> tuple[float, float]:
        """Return the variance between runs and its degrees of freedom.

        The difference that leads to the run `without` is left out, since it may be a step.
        """
        count = len(self._noise) - (without in self._noise)
        seen = max(0, self._noise_total - self._noise.get(without or 0, 0)) / max(1, count)
        weight = DIFFERENCE_WEIGHT * count
        pooled = (ASSUMPTION_WEIGHT * self._assumed + weight * seen) / (ASSUMPTION_WEIGHT + weight)
        if seen > pooled:
            # The runs vary more than was assumed, so the assumption adds no certainty.
            return seen, max(weight, ASSUMPTION_WEIGHT)
        return pooled, ASSUMPTION_WEIGHT + weight

    def _best_split(self, start: int, end: int) -> tuple[float, int]:
        """Return the p-value and the place of the split that explains most of a window."""
        sums = self._sums
        count = end - start
        mean = (sums[end] - sums[start]) / count
        before = sums[start]
        gains = [
            (gap := total - before - left * mean) * gap / (left * (count - left))
            for left, total in enumerate(sums[start + 1 : end], 1)
        ]
        left = 1 + gains.index(max(gains))
        explained = count * gains[left - 1]
        if math.sqrt(explained * count / (left * (count - left))) < SMALLEST_STEP:
            return 1, start + left
        variance, degrees_of_freedom = self.variance(without=start + left)
        scatter = self._squares[end] - self._squares[start] - count * mean**2 - explained
        excess = max(1, scatter / max(1, count - 2) / variance)
        # A slow wander moves neighbours together, so it shows as scatter beyond their differences.
        # This is the long-run variance of an AR(1) process, at the most that the scatter allows.
        most = excess * (1 + WANDER_ERRORS / math.sqrt(count))
        shorter_side = min(left, count - left)
        variance *= min(most * (2 * most - 1), excess * shorter_side)
        return _p_value(math.sqrt(explained / variance), degrees_of_freedom), start + left

    def steps(self) -> list[int]:
        """Return the index of each run with which a new level begins."""
        runs = len(self._sums) - 1
        steps = []
        stretches = [(0, runs)]
        while stretches:
            start, end = stretches.pop()
            for level in range(LEVELS):
                splits = (self._best_split(*window) for window in _windows(start, end, level))
                p_value, at = min(splits, default=(1, 0))
                # This is Bonferroni's correction, for all the places at which a step could be.
                if at and p_value * STRICTER**level * (runs - 1) < FALSE_ALARMS:
                    steps.append(at)
                    stretches += (start, at), (at, end)
                    break
        return sorted(steps)
