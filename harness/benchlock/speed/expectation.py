"""The range of speeds to expect, from the fitted model and from a machine's earlier runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from benchlock.base.files import read_toml
from benchlock.base.validation import Typed
from benchlock.speed.devices import NoBasisError
from benchlock.speed.model import Case, Phase, term_times

Verdict = Literal["normal", "slow", "fast", "unknown"]
Basis = Literal[
    "other cards' figures",
    "this card's figures",
    "other models' runs",
    "this model's runs",
    "runs of far other sizes",
]
FITTED = Path(__file__).with_name("fitted.toml")
# A model whose file is smaller than this measures the host's processor more than the GPU.
SMALL_BYTES = 1e9
# This llama.cpp build is of November 2025. An unnumbered build is assumed to be no older.
RECENT_BUILD = 7000
# Past this many tokens of context, attention takes much of the time.
_DEEP_TOKENS = 4608
# Desktops have from two channels of DDR4-3200 to two of DDR5-6400, and PCIe 3 to 5. That is a
# factor of about 1.4 in memory bandwidth, and of 2 in the link's, to either side of the model's.
_HOST_SPREAD = {"host memory": math.log(1.4), "host arithmetic": math.log(2), "link": math.log(2)}
# The published rows of one machine are from one session, so they do not show how it drifts from day
# to day. These allow for that: a GPU by about 10%, and a CPU, which has other work, by about 30%.
_DRIFT = {"gpu": 0.1, "cpu": 0.3}
# An earlier test below this share of the machine's best is taken to have had a fault.
HEALTHY_SHARE = 0.7
# Earlier tests count alike if their sizes and lengths are within a factor of 1.5 of the nearest's.
_SIMILAR_DISTANCE = math.log(1.5)
# On a CPU, a model says little about one that is over four times as large or as small.
_NEAR_SIZE = math.log(4)
# A run's ratio to its prediction is partly due to its model, so other models get this power of it.
_CARRIED_OVER = 0.7


@dataclass(frozen=True)
class Range:
    """The range, in tokens a second, in which a healthy machine's speed usually lies."""

    low: float
    typical: float
    high: float

    def verdict(self, measured: float) -> Verdict:
        return "slow" if measured < self.low else "fast" if measured > self.high else "normal"


class Observation(NamedTuple):
    """A test and the speed that was measured in it."""

    case: Case
    tok_s: float


class Spread(Typed):
    """The range of measured over predicted speed, for cards that were held out of the fit."""

    low: float
    high: float
    rows: int
    cards: int


class Fitted(Typed):
    """The contents of fitted.toml: the factors of each phase, and the spread of each group."""

    factors: dict[Phase, dict[str, dict[str, float]]]
    spreads: dict[str, Spread]
    measured: list[str]
    """The cards and backends of which the fit saw many figures from recent builds."""


@cache
def shipped_fit() -> Fitted:
    return Fitted(**read_toml(FITTED))


def typical_speed(case: Case, fit: Fitted) -> float:
    """Return the speed that the model predicts for a machine of which it has seen no run."""
    return 1 / sum(term_times(case, fit.factors[case.phase]).values())


def pairing(case: Case) -> str | None:
    """Name the case's card and backend, if its build is a recent one."""
    is_recent = (case.build or RECENT_BUILD) >= RECENT_BUILD
    return f"{case.device.name} on {case.backend}" if case.device and is_recent else None


def groups(case: Case, basis: Basis) -> list[str]:
    """Return the groups of published rows whose spread could apply, the most specific first."""
    if not case.device:
        kind = "CPU"
    elif case.shape.tensor_bytes < SMALL_BYTES:
        kind = "small"
    elif case.device.count > 1:
        kind = "several GPUs"
    else:
        kind = "experts" if case.shape.expert_bytes else "dense"
    backend = "CUDA" if case.backend == "cuda" else "other backends"
    context = "deep" if case.depth + case.tokens > _DEEP_TOKENS else "shallow"
    parts = [f"{case.phase} from {basis}", kind, *([backend, context] if case.device else [])]
    return [", ".join(parts[:length]) for length in range(len(parts), 0, -1)]


def _bottleneck(case: Case) -> tuple[object, ...]:
    """Return a key that is equal for the tests of one machine that have the same bottleneck."""
    if not case.device:
        return (case.phase,)
    is_small = case.shape.tensor_bytes < SMALL_BYTES
    return case.phase, case.device, case.backend, case.is_partial, is_small


def is_same_model(one: Case, other: Case) -> bool:
    sizes = {(case.shape.tensor_bytes, case.shape.parameters) for case in (one, other)}
    return len(sizes) == 1


def _distance(one: Case, other: Case) -> float:
    ratios = (
        one.shape.pass_bytes / other.shape.pass_bytes,
        (one.depth + one.tokens + 512) / (other.depth + other.tokens + 512),
        one.batch / other.batch,
    )
    return sum(abs(math.log(ratio)) for ratio in ratios) + abs(one.cpu_experts - other.cpu_experts)


def machine_factor(
    case: Case, earlier: Sequence[Observation], fit: Fitted
) -> tuple[float, Basis] | None:
    """Return how much faster than predicted this machine is, by its most similar earlier tests."""
    evidence = [test for test in earlier if _bottleneck(test.case) == _bottleneck(case)]
    of_this_model = [test for test in evidence if is_same_model(test.case, case)]
    if not (evidence := of_this_model or evidence):
        return None
    limit = min(_distance(test.case, case) for test in evidence) + _SIMILAR_DISTANCE
    similar = (test for test in evidence if _distance(test.case, case) <= limit)
    ratios = [test.tok_s / typical_speed(test.case, fit) for test in similar]
    factor = median(ratio for ratio in ratios if ratio >= HEALTHY_SHARE * max(ratios))
    if of_this_model:
        return factor, "this model's runs"
    if case.device:
        return factor**_CARRIED_OVER, "other models' runs"
    gaps = (abs(math.log(test.case.shape.pass_bytes / case.shape.pass_bytes)) for test in evidence)
    return factor, "other models' runs" if min(gaps) < _NEAR_SIZE else "runs of far other sizes"


def _spread(case: Case, basis: Basis, fit: Fitted) -> Spread:
    if spread := next(filter(None, map(fit.spreads.get, groups(case, basis))), None):
        return spread
    raise NoBasisError("too few published figures are of such a test")


def _range(typical: float, spread: Spread, uncertainty: float) -> Range:
    """Return a calibrated range with a further uncertainty, which adds to it in quadrature."""
    low = typical / math.exp(math.hypot(math.log(spread.low), uncertainty))
    high = typical * math.exp(math.hypot(math.log(spread.high), uncertainty))
    return Range(low, typical, high)


def _with_flat_prefill(
    expected: Range, factor: float, case: Case, earlier: Sequence[Observation], fit: Fitted
) -> Range:
    """Widen a CPU's range of prefill, for the case that the prompt's length makes no difference.

    The fit is mostly of servers with many cores, which need long prompts to reach their full rate.
    A CPU with a few cores is about as fast on 32 tokens as on 512.
    """
    as_long = [
        Observation(replace(test.case, tokens=case.tokens, ubatch=case.ubatch), test.tok_s)
        for test in earlier
    ]
    flat = machine_factor(case, as_long, fit)
    ratio = flat[0] / factor if flat else 1
    return Range(
        expected.low * min(1, ratio),
        expected.typical * math.sqrt(ratio),
        expected.high * max(1, ratio),
    )


def expect(case: Case, earlier: Sequence[Observation] = (), fit: Fitted | None = None) -> Range:
    """Return the range to expect, given this machine's `earlier` tests, or raise NoBasisError."""
    fit = fit or shipped_fit()
    times = term_times(case, fit.factors[case.phase])
    typical = 1 / sum(times.values())
    if narrowed := machine_factor(case, earlier, fit):
        factor, basis = narrowed
        drift = _DRIFT["gpu" if case.device else "cpu"]
        expected = _range(typical * factor, _spread(case, basis, fit), drift)
        if case.device or case.phase == "decode":
            return expected
        return _with_flat_prefill(expected, factor, case, earlier, fit)
    if not case.device:
        raise NoBasisError(
            "a CPU's range comes from its own earlier runs, and there is none like this one"
        )
    if case.device.is_rate_assumed and case.phase == "prefill":
        raise NoBasisError("the GPU is not in benchlock's table, so its compute rate is unknown")
    is_measured = case.phase == "prefill" and pairing(case) in fit.measured
    spread = _spread(case, "this card's figures" if is_measured else "other cards' figures", fit)
    host = typical * sum(times.get(term, 0) * width for term, width in _HOST_SPREAD.items())
    expected = _range(typical, spread, host)
    if case.build is None:
        older = typical_speed(replace(case, build=RECENT_BUILD), fit)
        return replace(expected, low=expected.low * older / typical)
    return expected
