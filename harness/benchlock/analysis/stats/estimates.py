"""Estimates that follow Student's t distribution. Speeds are compared by their logarithms."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

# A smaller standard error is only rounding, and would make t differ from machine to machine.
SMALLEST_ERROR = 1e-9


def student(degrees_of_freedom: float, level: float = 0.95) -> float:
    """Return the two-sided critical value of Student's t distribution."""
    # SciPy is slow to import, and is not needed before a run ends.
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))


def percent(log_ratio: float) -> float:
    return 100 * math.expm1(log_ratio)


@dataclass(frozen=True)
class Estimate:
    """An estimated value with its standard error."""

    value: float
    error: float
    degrees_of_freedom: float

    def __neg__(self) -> Self:
        return type(self)(-self.value, self.error, self.degrees_of_freedom)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        half_width = student(self.degrees_of_freedom, level) * self.error
        return self.value - half_width, self.value + half_width

    def percents(self, level: float = 0.95) -> tuple[float, float]:
        """Return the confidence interval of a log ratio as changes in percent."""
        low, high = self.interval(level)
        return percent(low), percent(high)

    @property
    def t(self) -> float:
        return self.value / max(self.error, SMALLEST_ERROR)

    @property
    def p_value(self) -> float:
        """The two-sided p-value of the hypothesis that the true value is zero."""
        from scipy.special import stdtr

        return 2 * float(stdtr(self.degrees_of_freedom, -abs(self.t)))


@dataclass(frozen=True)
class Spread:
    """The mean and the sample variance of the logarithms of `n` values."""

    mean: float
    variance: float
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        logs = list(map(math.log, values))
        variance = statistics.variance(logs) if len(logs) > 1 else 0
        return cls(statistics.fmean(logs), variance, len(logs))

    def estimate(self) -> Estimate:
        return Estimate(self.mean, math.sqrt(self.variance / self.n), self.n - 1)


def total(parts: Sequence[Estimate], factor: float = 1) -> Estimate:
    """Add up independent estimates, with the Welch-Satterthwaite degrees of freedom."""
    variance = sum(part.error**2 for part in parts)
    if denominator := sum(part.error**4 / part.degrees_of_freedom for part in parts):
        degrees_of_freedom = variance**2 / denominator
    else:
        degrees_of_freedom = sum(part.degrees_of_freedom for part in parts)
    value = sum(part.value for part in parts)
    return Estimate(factor * value, factor * math.sqrt(variance), degrees_of_freedom)


def welch(base: Spread, head: Spread) -> Estimate:
    """Estimate the head's mean minus the base's, as in Welch's unequal-variances t-test."""
    return total([head.estimate(), -base.estimate()])


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for multiple comparisons, by Holm's step-down method."""
    corrected = list(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1, (len(p_values) - rank) * p_values[index]))
        corrected[index] = highest
    return corrected
