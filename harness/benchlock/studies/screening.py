"""Which candidates `tune` launches next, and which has won."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from benchlock.studies.speed_model import Array, Space, SpeedModel, fit_probabilities

FIRST_ROUND, ROUND = 8, 3
PAIRS = 6
MOST_LAUNCHES = 300
# The candidates that are weighed against each other for a round.
SHORTLIST = 40


@dataclass(frozen=True)
class Trial:
    candidate: int
    speed: float | None
    """Null where it gave no true figure."""
    too_large: bool = False


def launches_for(candidates: int) -> int:
    """For the search. With the confirmation, that is a tenth of a large grid at three each."""
    whole = max(3 * candidates // 10, 60)
    return min(MOST_LAUNCHES, 3 * candidates, whole - 2 * (PAIRS + 1))


def _model(space: Space, trials: Sequence[Trial]) -> SpeedModel | None:
    timed = [(each.candidate, time, each.speed) for time, each in enumerate(trials) if each.speed]
    return SpeedModel(space, *zip(*timed, strict=True)) if timed else None


def _chances(space: Space, trials: Sequence[Trial]) -> Array:
    fitted = [each.candidate for each in trials if each.speed]
    chances = fit_probabilities(
        space, fitted, [each.candidate for each in trials if each.too_large]
    )
    chances[[each.candidate for each in trials if not each.speed]] = 0
    return chances


def _spread_out(space: Space, trials: Sequence[Trial], chances: Array, count: int) -> list[int]:
    """Each as unlike those before it as can be, so that every value is soon seen."""
    everyone, taken = np.arange(len(chances)), [each.candidate for each in trials]
    luck = np.random.default_rng(0).uniform(0, 0.01, len(chances))
    for _ in range(count):
        alike = space.kernels(everyone, np.array(taken, dtype=np.int64)).sum(axis=(0, 2))
        scores = chances / (1 + luck + alike)
        scores[taken] = 0
        if not scores.any():
            break
        taken.append(int(scores.argmax()))
    return taken[len(trials) :]


def _gain(gaps: Array, spreads: Array) -> Array:
    """The mean excess over zero of a normal variable."""
    z = gaps / spreads
    return np.asarray(gaps * ndtr(z) + spreads * np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def next_round(
    space: Space, trials: Sequence[Trial], left: int, barred: Collection[int] = ()
) -> list[int]:
    """Those whose launch is most likely to change the winner for the better."""
    chances, model = _chances(space, trials), _model(space, trials)
    chances[list(barred)] = 0
    if left < 1 or not chances.any():
        return []
    if not model:
        return _spread_out(space, trials, chances, min(left, ROUND if trials else FIRST_ROUND))
    best = winner(space, trials, model=model)
    best = int(model.means.argmax()) if best is None else best
    hopes = chances * _gain(model.means - model.means[best], model.spreads_against(best))
    hopes[best] = math.inf
    some = np.array([each for each in np.argsort(-hopes)[:SHORTLIST] if chances[each]])
    covariances, gaps = model.covariances(some), model.means[some] - model.means[best]
    values, chosen = chances[some].copy(), []
    for _ in range(min(left, ROUND, len(some))):
        # By what is launched and by rival: how far that can move the rival's lead over the best.
        against = covariances - covariances[:, :1]
        scales = np.sqrt(
            np.diag(covariances) - 2 * covariances[0] + covariances[0, 0] + model.noise
        )
        moves = np.abs(against - against[0]) / scales[:, None] + 1e-9
        worth = values * (chances[some] * _gain(-np.abs(gaps), moves)).max(axis=1)
        # One that seems to lead wins only once it has run.
        worth += values * np.maximum(0, gaps)
        worth[0] = values[0] * worth.max() * _is_owed(best, trials)
        pick = int(worth.argmax())
        chosen.append(int(some[pick]))
        values[pick] = 0
        column = covariances[:, pick]
        covariances = covariances - np.outer(column, column) / (column[pick] + model.noise)
    return list(dict.fromkeys(chosen))


def _is_owed(best: int, trials: Sequence[Trial]) -> float:
    """The leader runs in every second round. It may have been lucky, and it shows the drift."""
    return 0 if any(each.candidate == best for each in trials[-2 * ROUND :]) else 2


def winner(
    space: Space,
    trials: Sequence[Trial],
    rejected: Collection[int] = (),
    model: SpeedModel | None = None,
) -> int | None:
    """Of those that have run and never failed, the fastest by all that is known."""
    sound = {each.candidate for each in trials if each.speed}
    sound -= {each.candidate for each in trials if not each.speed} | set(rejected)
    if not sound or not (model := model or _model(space, trials)):
        return None
    return max(sorted(sound), key=model.means.__getitem__)
