"""Bayesian optimization for `tune`: which candidates to launch next, and which one has won.

Expected improvement makes a shortlist, and a pairwise knowledge gradient picks each round from it.

The log speed is an additive Gaussian process, with a main effect for each setting, an interaction
for each two, and the machine's drift. So a launch informs all candidates that share a value with
it. The constants are our own choices, tried on the landscapes of benchmarks/searches.py.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
# These are the prior standard deviations of the components, in log speed. The launches refit them.
MAIN_EFFECT = 0.10
INTERACTION = 0.025
RESIDUAL = 0.005
DRIFT = 0.04
NOISE = 0.02
# The priors weigh as much as this many launches.
PRIOR_WEIGHT = 1.0
FIT_ITERATIONS = 8
# The effect of an ordered setting is this smooth, as a share of the setting's range.
LENGTH_SCALE = 0.35
# This share of its variance is particular to each value, which allows for steps.
ROUGHNESS = 0.15
# A slow launch says little about the fast candidates. Its noise grows by this share of how far it
# falls short of the fastest, beyond the slack.
DISCOUNT = 0.12
DISCOUNT_SLACK = 0.05
BOUNDARY_SAMPLES = 2000
# The true memory boundary need not be a hyperplane, so every candidate keeps some chance to fit.
LEAST_FIT_PROBABILITY = 0.02
FIRST_ROUND_LAUNCHES = 8
ROUND_LAUNCHES = 3
# The winner is measured against the defaults in this many pairs of launches.
PAIRS = 6
MOST_LAUNCHES = 300
# Only so many candidates are weighed against each other, since that takes quadratic time.
SHORTLIST = 40


@dataclass(frozen=True)
class Trial:
    """One launch of a candidate. Its speed is None if the candidate cannot be used."""

    candidate: int
    speed: float | None
    too_large: bool = False


@dataclass(frozen=True)
class Space:
    """The candidates as points on a grid, with one axis for each setting."""

    levels: Indices
    """The rank of each value, by candidate and setting."""
    ordered: Sequence[bool]
    memory: Sequence[int]
    """For each setting, 1 if a higher rank takes more memory, -1 if less, and 0 if neither."""

    @property
    def places(self) -> Array:
        """The levels, scaled to lie between 0 and 1."""
        return np.asarray(self.levels / np.maximum(1, self.levels.max(axis=0)))

    def kernels(self, one: Indices, other: Indices) -> Array:
        """Return the kernel matrices of the main effects, the interactions and the residual."""
        places = self.places
        main = []
        for axis, is_ordered in enumerate(self.ordered):
            gap = places[one, axis][..., None] - places[other, axis]
            smooth = np.exp(-0.5 * (gap / LENGTH_SCALE) ** 2) if is_ordered else 0
            main.append((1 - ROUGHNESS) * smooth + (ROUGHNESS if is_ordered else 1) * (gap == 0))
        interactions = [a * b for a, b in itertools.combinations(main, 2)]
        return np.array([*main, *interactions, one[..., None] == other])


class _SpeedModel:
    """The posterior of every candidate's log speed, given the launches so far."""

    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space = space
        times = [time for time, trial in enumerate(trials) if trial.speed]
        speeds = [trial.speed for trial in trials if trial.speed]
        launched = np.array([trials[time].candidate for time in times])
        logs = np.log(speeds) - np.log(speeds).max()
        # The drift is smooth over about half of the study, which counts as 20 launches or more.
        gap = np.subtract.outer(times, times) / max(20, *times)
        drift = np.exp(-2 * gap**2)
        kernels = np.array([*space.kernels(launched, launched), drift, np.eye(len(logs))])
        axes = len(space.ordered)
        deviations = [MAIN_EFFECT] * axes + [INTERACTION] * (len(kernels) - axes - 3)
        prior = variances = np.square([*deviations, RESIDUAL, DRIFT, NOISE])
        # The 1 is the variance of the unknown mean.
        fixed = 1 + np.diag((DISCOUNT * np.minimum(0, logs + DISCOUNT_SLACK)) ** 2)
        for _ in range(FIT_ITERATIONS):
            # This is MacKay's fixed-point update of each variance, shrunk towards its prior.
            precision = np.linalg.inv(np.tensordot(variances, kernels, 1) + fixed)
            alpha = precision @ logs
            explained = variances**2 * (kernels @ alpha @ alpha)
            degrees_of_freedom = variances * np.tensordot(kernels, precision)
            variances = (explained + PRIOR_WEIGHT * prior) / (degrees_of_freedom + PRIOR_WEIGHT)
        self._variances = variances[:-2]
        self.noise = float(variances[-1])
        self._precision = np.linalg.inv(np.tensordot(variances, kernels, 1) + fixed)
        self._cross = self._prior_covariances(np.arange(len(space.levels)), launched)
        self.means: Array = self._cross @ self._precision @ logs

    def _prior_covariances(self, one: Indices, other: Indices) -> Array:
        return np.asarray(np.tensordot(self._variances, self._space.kernels(one, other), 1))

    def covariances(self, candidates: Indices) -> Array:
        """Return the posterior covariance matrix of these candidates."""
        cross = self._cross[candidates]
        prior = self._prior_covariances(candidates, candidates)
        return np.asarray(prior - cross @ self._precision @ cross.T)

    def deviations_from(self, leader: int) -> Array:
        """Return the standard deviation of each candidate's difference from the leader."""
        cross = self._cross - self._cross[leader]
        shared = self._prior_covariances(np.arange(len(self.means)), np.array([leader]))[:, 0]
        variances = 2 * (self._variances.sum() - shared) - (cross @ self._precision * cross).sum(1)
        return np.asarray(np.sqrt(np.maximum(1e-12, variances)))


def fit_probabilities(space: Space, fitted: Sequence[int], too_large: Sequence[int]) -> Array:
    """Return the probability that each candidate fits in memory.

    It is a Monte Carlo estimate: of the hyperplanes that separate the candidates that fitted from
    those that did not, the share that leave this candidate on the side that fits.
    """
    needs = space.places * space.memory
    probabilities = np.ones(len(needs))
    if not too_large or not any(space.memory):
        return probabilities
    random = np.random.default_rng(0)
    sizes = needs @ random.exponential(size=(len(space.memory), BOUNDARY_SAMPLES)) ** 2
    sizes = (sizes - sizes.min(axis=0)) / np.maximum(1e-9, np.ptp(sizes, axis=0))
    low = sizes[list(fitted)].max(axis=0, initial=0)
    high = sizes[list(too_large)].min(axis=0)
    if (room := np.maximum(0, high - low)).any():
        probabilities = np.clip(high - sizes, 0, room).sum(axis=1) / room.sum()
    probabilities = np.maximum(probabilities, LEAST_FIT_PROBABILITY)
    # Whatever the boundary's shape, less of every setting never takes more memory.
    for candidate in too_large:
        probabilities[(needs >= needs[candidate]).all(axis=1)] = 0
    for candidate in fitted:
        probabilities[(needs <= needs[candidate]).all(axis=1)] = 1
    return probabilities


def launches_for(candidates: int) -> int:
    """Return how many launches the screening of so many candidates may take.

    On a large grid, screening and confirmation together take a tenth of the launches that measuring
    every candidate three times would.
    """
    with_confirmation = max(3 * candidates // 10, 60)
    return min(MOST_LAUNCHES, 3 * candidates, with_confirmation - 2 * (PAIRS + 1))


def _feasibility(space: Space, trials: Sequence[Trial]) -> Array:
    """Return the probability that each candidate runs."""
    fitted = [trial.candidate for trial in trials if trial.speed]
    too_large = [trial.candidate for trial in trials if trial.too_large]
    feasibility = fit_probabilities(space, fitted, too_large)
    feasibility[[trial.candidate for trial in trials if not trial.speed]] = 0
    return feasibility


def _space_filling(
    space: Space, trials: Sequence[Trial], feasibility: Array, count: int
) -> list[int]:
    """Return an initial design, in which each candidate is the least like those before it."""
    candidates = np.arange(len(feasibility))
    taken = [trial.candidate for trial in trials]
    tie_breaker = np.random.default_rng(0).uniform(0, 0.01, len(feasibility))
    for _ in range(count):
        similarity = space.kernels(candidates, np.array(taken, dtype=np.int64)).sum(axis=(0, 2))
        scores = feasibility / (1 + tie_breaker + similarity)
        scores[taken] = 0
        if not scores.any():
            break
        taken.append(int(scores.argmax()))
    return taken[len(trials) :]


def expected_improvement(means: Array, deviations: Array) -> Array:
    """Return E[max(0, X)] for normal variables X with these means and standard deviations."""
    z = means / deviations
    return np.asarray(means * ndtr(z) + deviations * np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def next_round(
    space: Space, trials: Sequence[Trial], left: int, barred: Collection[int] = ()
) -> list[int]:
    """Return up to `left` candidates whose launches are most likely to find a better winner."""
    feasibility = _feasibility(space, trials)
    feasibility[list(barred)] = 0
    if left < 1 or not feasibility.any():
        return []
    if not any(trial.speed for trial in trials):
        count = min(left, ROUND_LAUNCHES if trials else FIRST_ROUND_LAUNCHES)
        return _space_filling(space, trials, feasibility, count)
    model = _SpeedModel(space, trials)
    leader = max(_usable(trials), key=model.means.__getitem__, default=int(model.means.argmax()))
    leads = model.means - model.means[leader]
    acquisition = feasibility * expected_improvement(leads, model.deviations_from(leader))
    acquisition[leader] = math.inf
    shortlist = np.array([n for n in np.argsort(-acquisition)[:SHORTLIST] if feasibility[n]])
    covariances = model.covariances(shortlist)
    leads = leads[shortlist]
    available = feasibility[shortlist].copy()
    # The leader runs in every second round, since it may have been lucky, and it shows the drift.
    leader_is_due = all(trial.candidate != leader for trial in trials[-2 * ROUND_LAUNCHES :])
    chosen = []
    for _ in range(min(left, ROUND_LAUNCHES, len(shortlist))):
        # shifts[i, j] is how far a launch of i can move the estimate of j's lead over the leader.
        against = covariances - covariances[:, :1]
        variances = np.diag(covariances) - 2 * covariances[0] + covariances[0, 0] + model.noise
        shifts = np.abs(against - against[0]) / np.sqrt(variances)[:, None] + 1e-9
        gradients = feasibility[shortlist] * expected_improvement(-np.abs(leads), shifts)
        # A candidate that is predicted to lead can win only once it has run.
        values = available * (gradients.max(axis=1) + np.maximum(0, leads))
        values[0] = 2 * available[0] * values.max() if leader_is_due else 0
        pick = int(values.argmax())
        chosen.append(int(shortlist[pick]))
        available[pick] = 0
        # Condition on the pick, so that the rest of the round does not ask the same question.
        column = covariances[:, pick]
        covariances = covariances - np.outer(column, column) / (column[pick] + model.noise)
    return list(dict.fromkeys(chosen))


def _usable(trials: Sequence[Trial]) -> list[int]:
    """Return the candidates that have run and have never failed."""
    failed = {trial.candidate for trial in trials if not trial.speed}
    return sorted({trial.candidate for trial in trials} - failed)


def winner(space: Space, trials: Sequence[Trial], rejected: Collection[int] = ()) -> int | None:
    """Return the usable candidate with the highest posterior mean, or None if there is none."""
    usable = [candidate for candidate in _usable(trials) if candidate not in rejected]
    return max(usable, key=_SpeedModel(space, trials).means.__getitem__) if usable else None
