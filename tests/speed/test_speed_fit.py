"""The fit of the speed model, on the scoreboards that the project holds."""

from dataclasses import replace
from statistics import median

import pytest

import speed_fit
import speed_rows
from benchlock.speed.model import term_times
from speed_fit import Error, Problem

ROWS = [row for row in speed_rows.scoreboards() if row.case.phase == "decode"]


def test_the_product_s_formula_reproduces_the_rows_from_the_fitted_factors():
    factors = Problem("decode", ROWS).fit()
    ratios = [row.tok_s * sum(term_times(row.case, factors).values()) for row in ROWS]
    assert median(abs(ratio - 1) for ratio in ratios) < 0.05


def test_a_held_out_card_s_figures_do_not_reach_the_fit():
    doubled = [replace(row, tok_s=2 * row.tok_s) if row.card == "3090" else row for row in ROWS]
    assert Problem("decode", ROWS).fit(["3090"]) == Problem("decode", doubled).fit(["3090"])
    assert Problem("decode", ROWS).fit() != Problem("decode", doubled).fit()


def test_a_decode_range_is_raised_until_a_halved_speed_is_slow():
    groups = ["decode from a test", "prefill from a test"]
    errors = [Error(groups, f"card {n % 10}", 0.3 if n < 10 else 1.2) for n in range(100)]
    spreads = speed_fit.spreads(errors)
    assert spreads["prefill from a test"].low == pytest.approx(0.3)
    assert spreads["decode from a test"].low == pytest.approx(0.6)
    assert speed_fit.spreads(errors[:4]) == {}
