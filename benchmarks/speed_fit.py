"""Fit the speed model's factors by robust ridge regression, and calibrate its ranges."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from benchlock.speed.expectation import Spread
from benchlock.speed.model import (
    EVERY_TERM,
    OVERLAPPED_TERM,
    READING_TERMS,
    Phase,
    exposed_shares,
    is_on_host,
    terms,
    traits,
)
from speed_rows import Row

# The fit starts from these factors on each term's ideal time, and from 1 for every other trait.
_PRIORS: dict[Phase, dict[str, float]] = {
    "decode": {
        "weights": 1.05,
        "experts": 1.1,
        "cache": 1.1,
        "unpacking": 6,
        "fixed": 2,
        "routing": 2,
        "recurrence": 2,
        "launch": 10,
        "attention": 3,
        "host memory": 1.5,
        "host handover": 5,
    },
    "prefill": {
        "unpacking": 0.3,
        "tiles": 10,
        "attention": 3,
        "fixed": 3,
        "routing": 3,
        "softmax": 0.5,
        "recurrence": 3,
        "launch": 20,
        "host memory": 1.5,
        "link": 2,
    },
}
# These are the standard deviations of the priors on the factors' logarithms, by kind of trait.
_WIDTHS = {
    "all": 1,
    "host": 1,
    "no flash attention": 0.7,
    "pipeline": 1,
    "bandwidth": 0.2,
    "age": 0.5,
    "power": 0.5,
}
_WIDTH = 0.3
_AGE_PRIOR = 0.2
_SHARED_WIDTHS = {"ecc": 0.1, "age": 0.1, "card": 0.06, "pairing": 0.06, "pipeline": 1}
_SHARED_WIDTH = 0.05
# Memory is read at nearly its rated speed everywhere, so these terms vary far less than the others.
_STEADY_TERMS = {"weights": 0.25, "experts": 0.5, "host memory": 0.3, "link": 0.3}
# The scale of the Cauchy loss, as the logarithm of a ratio.
_NOISE = {"decode": 0.05, "prefill": 0.1}
_ITERATIONS = 12
_STIFFNESS = 1e4
_MAX_STEP = 1
_DAMPING = 0.8
# A range leaves out these shares of its group's rows, below and above.
_TAILS = (0.02, 0.005)
_TAILS_AFTER_A_RUN = (0.04, 0.02)
# The slowest published rows come from faulty builds and drivers. So the low end of a decode range
# is raised, if need be, until this share of the rows would be below it at half their speed.
_CAUGHT = 0.95
_HIGHEST_FLOOR = 0.7
# Two published rows are over ten times what their GPU can do. They calibrate no range.
_IMPOSSIBLE_RATIO = 10
_FEWEST_CARDS = 5
_FEWEST_HOSTS = 3


class Problem:
    """The rows of one phase, with the derivatives of each term's time by every factor."""

    def __init__(self, phase: Phase, rows: Sequence[Row]) -> None:
        twins = defaultdict(list)
        for row in rows:
            if row.case.phase == phase:
                twins[row.test].append(row)
        self.phase = phase
        self.rows = [same[0] for same in twins.values()]
        self.times = -np.log([median(row.tok_s for row in same) for same in twins.values()])
        self.columns: dict[tuple[str, str], int] = {}
        entries = []
        owners: list[int] = []
        ideals = []
        names = []
        for index, row in enumerate(self.rows):
            shared = traits(row.case, EVERY_TERM)
            for term, ideal in terms(row.case).items():
                parts = {
                    term: traits(row.case, term),
                    EVERY_TERM: {} if is_on_host(term) else shared,
                }
                for part, powers in parts.items():
                    for name, power in powers.items():
                        column = self.columns.setdefault((part, name), len(self.columns))
                        entries.append((power, len(owners), column))
                owners.append(index)
                ideals.append(ideal)
                names.append(term)
        values, lines, columns = zip(*entries, strict=True)
        self.design = sparse.csr_array((values, (lines, columns)))
        self.owners = np.array(owners)
        self.ideals = np.array(ideals)
        self.is_reading = np.isin(names, READING_TERMS)
        self.is_unpacking = np.array(names) == OVERLAPPED_TERM
        # Most rows have near twins, so a source's rows of one card count as their square root.
        kinds = [(row.source, row.card, row.case.backend) for row in self.rows]
        counts = Counter(kinds)
        self.weights = np.array([counts[kind] ** -0.5 for kind in kinds])

    def _prior(self, term: str, name: str) -> tuple[float, float]:
        kind = name.partition(":")[0]
        if term == EVERY_TERM:
            return 0, _SHARED_WIDTHS.get(kind, _SHARED_WIDTH) * _NOISE[self.phase] / _NOISE[
                "decode"
            ]
        if kind == "age":
            return _AGE_PRIOR * _STEADY_TERMS.get(term, 1) ** 2, _WIDTHS[kind] * _STEADY_TERMS.get(
                term, 1
            )
        mean = math.log(_PRIORS[self.phase].get(term, 1)) if name == "all" else 0
        return mean, _WIDTHS.get(kind, _WIDTH) * (
            1 if kind == "host" else _STEADY_TERMS.get(term, 1)
        )

    def _term_times(self, factors: NDArray[np.float64]) -> NDArray[np.float64]:
        """Compute `model.term_times` for all rows at once."""
        times: NDArray[np.float64] = self.ideals * np.exp(self.design @ factors)
        masks = self.is_reading, self.is_unpacking
        totals = (np.bincount(self.owners, times * mask) + 1e-12 for mask in masks)
        for mask, shares in zip(masks, exposed_shares(*totals), strict=True):
            times[mask] *= shares[self.owners[mask]]
        return times

    def fit(self, held_out: Container[str] = ()) -> dict[str, dict[str, float]]:
        """Return the factors that fit all but the held-out cards, by Gauss-Newton steps."""
        weights = self.weights * [row.card not in held_out for row in self.rows]
        means, widths = np.array([self._prior(*key) for key in self.columns]).T
        factors = means.copy()
        is_age = np.array([name.startswith("age") for _, name in self.columns])
        places = self.owners, np.arange(len(self.owners))
        noise = _NOISE[self.phase]
        for iteration in range(_ITERATIONS):
            parts = self._term_times(factors)
            totals = np.bincount(self.owners, parts)
            errors = self.times - np.log(totals)
            jacobian = sparse.csr_array((parts / totals[self.owners], places)) @ self.design
            # The loss starts wide, so that no row is taken for an outlier of the first guess.
            scale = 2 * noise * (1 + 8 * 0.5**iteration)
            precisions = weights / (1 + (errors / scale) ** 2) / noise**2
            weighted = jacobian.T.multiply(precisions)
            # Engines get faster, so a factor for age is held at 1 where it would fall below it.
            penalties = _STIFFNESS * (is_age & (factors < 0))
            curvature = (weighted @ jacobian).toarray() + np.diag(widths**-2 + penalties)
            gradient = weighted @ errors - (factors - means) / widths**2 - penalties * factors
            step = linalg.cho_solve(linalg.cho_factor(curvature), gradient)
            factors += _DAMPING * step * min(1, _MAX_STEP / np.abs(step).max())
        fitted: dict[str, dict[str, float]] = defaultdict(dict)
        for (term, name), factor in sorted(zip(self.columns, factors.round(3), strict=True)):
            if factor > 0 or (factor and not name.startswith("age")):
                fitted[term][name] = float(factor)
        return dict(fitted)


class Error(NamedTuple):
    """A row's measured speed over its predicted one, with the groups that it calibrates."""

    groups: Sequence[str]
    card: str
    ratio: float


def spreads(errors: Iterable[Error]) -> dict[str, Spread]:
    """Return each group's range, from weighted quantiles of its rows' errors."""
    members = defaultdict(list)
    for error in errors:
        for group in error.groups if error.ratio < _IMPOSSIBLE_RATIO else ():
            members[group].append((error.ratio, error.card))
    result = {}
    for group, pairs in sorted(members.items()):
        counts = Counter(card for _, card in pairs)
        if len(counts) < (_FEWEST_HOSTS if "CPU" in group else _FEWEST_CARDS):
            continue
        pairs.sort()
        shares = np.cumsum([counts[card] ** -0.5 for _, card in pairs])
        is_after_run = "runs" in group
        tails = _TAILS_AFTER_A_RUN if is_after_run else _TAILS
        places = np.searchsorted(shares / shares[-1], [tails[0], _CAUGHT, 1 - tails[1]])
        low, caught, high = (pairs[place][0] for place in places)
        if group.startswith("decode") and "CPU" not in group:
            low = max(low, min(caught / 2, _HIGHEST_FLOOR))
        result[group] = Spread(
            low=round(low, 3), high=round(high, 3), rows=len(pairs), cards=len(counts)
        )
    return result
