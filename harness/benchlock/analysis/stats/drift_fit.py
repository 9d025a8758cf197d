"""The one estimator of a paired change, which A/Bs, bisections and speculation all use.

It is an ordinary least-squares regression of the log launch means on the side and on a quadratic
in time, which takes up the machine's drift. Time is counted in launches, so that a pause before
--resume does not crowd them at the two ends.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Self

from benchlock.analysis.stats.estimates import Estimate, student

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# A jump in the machine's speed is reported at this level, after Bonferroni's correction for the
# number of places where it could be, and only if its log ratio is larger than SMALLEST_STEP.
STEP_LEVEL = 0.01
SMALLEST_STEP = 0.02
# The regression has an intercept, two terms in time, and the side.
COEFFICIENTS = 4

Heads = tuple[bool, ...]
"""One flag for each launch, which is true if the head ran."""


@lru_cache(maxsize=256)
def _design(
    heads: Heads, step: int | None, by_round: bool = False
) -> tuple["NDArray[np.float64]", "NDArray[np.float64]"]:
    """Return the design matrix, with the column of interest last, and its pseudo-inverse."""
    import numpy as np

    time = np.linspace(-1, 1, len(heads))
    if by_round:
        time = np.repeat(np.linspace(-1, 1, len(heads) // 2), 2)
    steps = [] if step is None else [np.arange(len(heads)) >= step]
    columns = np.column_stack([time**0, time, time**2, heads, *steps])
    return columns, np.linalg.pinv(columns)


def _unit_standard_error(heads: Heads) -> float:
    """Return the gain's standard error for noise with a standard deviation of 1."""
    weights = _design(heads, None)[1][-1]
    return math.sqrt(weights @ weights)


def alternating(pairs: int) -> Heads:
    """Return the order of an A/B's launches: AB, BA, AB and so on."""
    return tuple(place % 4 in (1, 2) for place in range(2 * pairs))


@dataclass(frozen=True)
class Launches:
    """The launch means of whole pairs of a base and a head, in the order in which they ran."""

    speeds: Sequence[float]
    heads: Heads
    by_round: bool = False
    """True if other work ran between the pairs, so that a pair's launches share one time."""

    @property
    def pairs(self) -> int:
        return len(self.speeds) // 2

    def first(self, pairs: int) -> Self:
        return replace(self, speeds=self.speeds[: 2 * pairs], heads=self.heads[: 2 * pairs])

    def _fit(self, step: int | None = None) -> Estimate:
        columns, inverse = _design(self.heads, step, self.by_round)
        logs = [math.log(speed / self.speeds[0]) for speed in self.speeds]
        coefficients = inverse @ logs
        residuals = logs - columns @ coefficients
        degrees_of_freedom = len(logs) - len(coefficients)
        noise = math.sqrt(residuals @ residuals / degrees_of_freedom)
        error = noise * math.sqrt(inverse[-1] @ inverse[-1])
        return Estimate(float(coefficients[-1]), error, degrees_of_freedom)

    def gain(self, first_pairs: int | None = None) -> Estimate:
        """Estimate the log ratio of the head's speed to the base's, from three pairs or more.

        If the `first_pairs` decided how many pairs ran, the noise is estimated from those alone,
        as Stein's two-stage procedure requires.
        """
        overall = self._fit()
        if first_pairs is None or first_pairs >= self.pairs:
            return overall
        first = self.first(first_pairs)
        first_gain = first.gain()
        noise = first_gain.error / _unit_standard_error(first.heads)
        error = noise * _unit_standard_error(self.heads)
        return Estimate(overall.value, error, first_gain.degrees_of_freedom)

    def needed(self, target_percent: float, limit: int) -> int:
        """Return how many pairs reach the target by Stein's procedure, with these as stage one."""
        gain = self.gain()
        spread = student(gain.degrees_of_freedom) * gain.error / _unit_standard_error(self.heads)
        half_width = math.log1p(target_percent / 100)
        for pairs in range(self.pairs, limit):
            if spread * _unit_standard_error(alternating(pairs)) <= half_width:
                return pairs
        return limit

    def step(self) -> tuple[int, float] | None:
        """Return the launch at which both sides' speed jumped, and the jump's log ratio."""
        places = range(2, len(self.speeds) - 1)
        fits = {place: self._fit(place) for place in places}
        # With evenly spaced launches, two places can fit equally well but for rounding.
        likeliest = max(fits, key=lambda place: round(abs(fits[place].t), 6))
        jump = fits[likeliest]
        is_clear = jump.p_value * len(places) < STEP_LEVEL and abs(jump.value) > SMALLEST_STEP
        return (likeliest, jump.value) if is_clear else None
