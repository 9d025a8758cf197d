"""Bayesian optimization for `tune`: which candidates to launch next, and which one has won.

Expected improvement makes a shortlist, and a pairwise knowledge gradient picks each round from it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from benchlock.studies.tune.speed_model import Array, Space, SpeedModel, fit_probabilities

FIRST_ROUND_LAUNCHES = 8
ROUND_LAUNCHES = 3
PAIRS = 6
MOST_LAUNCHES = 300
# Only so many candidates are weighed against each other, since that takes quadratic time.
SHORTLIST = 40


@dataclass(frozen=True)
class Trial:
    """One launch of a candidate. Its speed is null if the candidate cannot be used."""

    candidate: int
    speed: float | None
    too_large: bool = False


def launches_for(candidates: int) -> int:
    """Return the launches that screening may take.

    With the confirmation, a large grid gets a tenth of what three launches of each candidate take.
    """
    with_confirmation = max(3 * candidates // 10, 60)
    return min(MOST_LAUNCHES, 3 * candidates, with_confirmation - 2 * (PAIRS + 1))


def _model(space: Space, trials: Sequence[Trial]) -> SpeedModel | None:
    timed = [(t.candidate, time, t.speed) for time, t in enumerate(trials) if t.speed]
    return SpeedModel(space, *zip(*timed, strict=True)) if timed else None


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
    if not (model := _model(space, trials)):
        count = min(left, ROUND_LAUNCHES if trials else FIRST_ROUND_LAUNCHES)
        return _space_filling(space, trials, feasibility, count)
    leader = winner(space, trials, model=model)
    leader = int(model.means.argmax()) if leader is None else leader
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


def winner(
    space: Space,
    trials: Sequence[Trial],
    rejected: Collection[int] = (),
    model: SpeedModel | None = None,
) -> int | None:
    """Return the usable candidate with the highest posterior mean, among those that have run."""
    usable = {trial.candidate for trial in trials if trial.speed}
    usable -= {trial.candidate for trial in trials if not trial.speed} | set(rejected)
    if not usable or not (model := model or _model(space, trials)):
        return None
    return max(sorted(usable), key=model.means.__getitem__)
