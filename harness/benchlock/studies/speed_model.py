"""What the launches so far say of every candidate's speed, and of whether it fits.

The log speed is a Gaussian process: an effect of each setting, one of each two together, and the
machine's drift. So every launch tells something of all candidates that share a value with it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
# First guesses of the spreads, in log speed. The launches then correct them.
SETTING, INTERACTION, DRIFT, NOISE, OWN = 0.10, 0.025, 0.04, 0.02, 0.005
# How many launches' worth of trust the guesses have.
PRIOR_WEIGHT = 1.0
FITS = 8
# Of an ordered setting's range, over which its effect stays alike.
SMOOTH = 0.35
# A slow candidate's figure says little about the fast ones, and must not bend the model there.
DISCOUNT = 0.12
BOUNDARIES = 2000


@dataclass(frozen=True)
class Space:
    levels: NDArray[np.int64]
    """By candidate and setting, the rank of its value."""
    ordered: Sequence[bool]
    memory: Sequence[int]
    """By setting: 1 if a higher rank takes more memory, -1 if less, and 0 if neither."""

    @property
    def places(self) -> Array:
        return np.asarray(self.levels / np.maximum(1, self.levels.max(axis=0)))

    def kernels(self, one: NDArray[np.int64], other: NDArray[np.int64]) -> Array:
        """How alike these candidates are in each setting, in each two, and as a whole."""
        places, single = self.places, []
        for axis, is_ordered in enumerate(self.ordered):
            gap = places[one, axis][..., None] - places[other, axis]
            near = np.exp(-0.5 * (gap / SMOOTH) ** 2) if is_ordered else 0
            single.append(0.85 * near + (0.15 if is_ordered else 1) * (gap == 0))
        both = [a * b for a, b in itertools.combinations(single, 2)]
        return np.array([*single, *both, one[..., None] == other])


class SpeedModel:
    def __init__(
        self, space: Space, tried: Sequence[int], times: Sequence[int], speeds: Sequence[float]
    ) -> None:
        self._space, self._tried = space, np.array(tried)
        logs, axes = np.log(speeds), len(space.ordered)
        self._logs = logs - logs.max()
        gap = np.subtract.outer(times, times) / max(20, *times)
        parts = np.array(
            [*space.kernels(self._tried, self._tried), np.exp(-2 * gap**2), np.eye(len(logs))]
        )
        guesses = [SETTING] * axes + [INTERACTION] * (len(parts) - axes - 3) + [OWN, DRIFT, NOISE]
        prior = weights = np.square(guesses)
        fixed = 1 + np.diag((DISCOUNT * np.minimum(0, self._logs + 0.05)) ** 2)
        for _ in range(FITS):
            # MacKay's update of each variance, drawn towards its guess.
            inverse = np.linalg.inv(np.tensordot(weights, parts, 1) + fixed)
            pull = inverse @ self._logs
            seen, freedom = (
                weights**2 * (parts @ pull @ pull),
                weights * np.tensordot(parts, inverse),
            )
            weights = (seen + PRIOR_WEIGHT * prior) / (freedom + PRIOR_WEIGHT)
        self._weights, self.noise = weights[:-2], float(weights[-1])
        self._inverse = np.linalg.inv(np.tensordot(weights, parts, 1) + fixed)
        self._cross = self._between(np.arange(len(space.levels)), self._tried)
        self.means: Array = self._cross @ self._inverse @ self._logs

    def _between(self, one: NDArray[np.int64], other: NDArray[np.int64]) -> Array:
        return np.asarray(np.tensordot(self._weights, self._space.kernels(one, other), 1))

    def covariances(self, some: NDArray[np.int64]) -> Array:
        cross = self._cross[some]
        return np.asarray(self._between(some, some) - cross @ self._inverse @ cross.T)

    def spreads_against(self, best: int) -> Array:
        """Of each candidate's difference from that one."""
        everyone, cross = np.arange(len(self.means)), self._cross - self._cross[best]
        prior = 2 * (self._weights.sum() - self._between(everyone, np.array([best]))[:, 0])
        return np.asarray(
            np.sqrt(np.maximum(1e-12, prior - (cross @ self._inverse * cross).sum(1)))
        )


def fit_probabilities(space: Space, fitted: Sequence[int], too_large: Sequence[int]) -> Array:
    """The share of the straight boundaries between the two that leave a candidate inside."""
    needs = space.places * space.memory
    chances = np.ones(len(needs))
    if not too_large or not any(space.memory):
        return chances
    random = np.random.default_rng(0)
    sizes = needs @ random.exponential(size=(len(space.memory), BOUNDARIES)) ** 2
    sizes = (sizes - sizes.min(axis=0)) / np.maximum(1e-9, np.ptp(sizes, axis=0))
    low, high = sizes[list(fitted)].max(axis=0, initial=0), sizes[list(too_large)].min(axis=0)
    if (room := np.maximum(0, high - low)).any():
        chances = np.clip(high - sizes, 0, room).sum(axis=1) / room.sum()
    # No boundary need be straight, but less never takes more.
    chances = np.maximum(chances, 0.02)
    for each in too_large:
        chances[(needs >= needs[each]).all(axis=1)] = 0
    for each in fitted:
        chances[(needs <= needs[each]).all(axis=1)] = 1
    return chances
