"""What holds for any input. conftest.py seeds the draws; test_parsers.py has the parsers."""

import itertools
import math
import statistics
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import benchlock
import made_up
from benchlock.analysis.stats import estimates
from benchlock.analysis.stats.drift_fit import Launches, alternating
from benchlock.analysis.stats.statistics import ratio, summarize
from benchlock.bundle import archive, signing
from benchlock.manifest import matrix
from benchlock.manifest.manifest import Manifest
from benchlock.records import cell_key
from benchlock.records.plan import PlannedCell
from benchlock.report import bundles
from support import new_key

AXIS = st.lists(st.integers(1, 6), min_size=1, max_size=4)
RATES = st.lists(st.floats(0.01, 1e5), min_size=1, max_size=6)
SERIES = st.lists(RATES.map(lambda rates: [[rate] for rate in rates]), min_size=2, max_size=8)
NAMES = st.from_regex(r"[a-z0-9][\w.+-]{0,60}(/[a-z][\w.-]{0,60}){0,3}", fullmatch=True).filter(
    str.isascii
)


def expanded(*benchmarks):
    tables = {"models": {"m": {"path": "m"}}, "engines": {"e": {"kind": "llama.cpp"}}}
    manifest = Manifest(schema=1, name="n", benchmarks=list(benchmarks), **tables)
    return matrix.expand(manifest, matrix.MachineDefaults())


@given(AXIS, AXIS, AXIS, st.integers(1, 6), st.integers(1, 4))
def test_a_matrix_is_each_workloads_own_axes_less_the_excluded(
    prompts, outputs, depths, left, launches
):
    axes = {"prompt_tokens": prompts, "output_tokens": outputs, "depth": depths}
    benchmark = axes | {"workload": ["prefill", "decode"], "launches": launches}
    benchmark["exclude"] = [{"workload": "decode", "depth": left}]
    cells = expanded(benchmark)
    due = [(p, None, d) for p, d in itertools.product(prompts, depths)]
    due += [(None, o, d) for o, d in itertools.product(outputs, depths) if d != left]
    assert [(c.prompt_tokens, c.output_tokens, c.depth) for c in cells.values()] == list(
        dict.fromkeys(due)
    )
    assert expanded(benchmark | {"depth": depths[::-1]}, benchmark) == cells
    steps = cell_key.schedule(
        [PlannedCell(id=n, params=p) for n, p in cells.items()], {"m": "m"}, set()
    )
    assert [(s.launch, s.cell) for s in steps] == list(itertools.product(range(launches), cells))


@given(SERIES, st.floats(0.001, 1000))
def test_a_summary_rests_on_the_launch_means_and_scales_with_its_unit(series, factor):
    metric = summarize("decode_tok_s", "engine", series)
    means = [statistics.fmean(rate for [rate] in launch) for launch in series]
    half = stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
    near = {"rel": 1e-6, "abs": 1e-6 * metric.max}
    assert metric.ci95 == pytest.approx((metric.mean - half, metric.mean + half), **near)
    assert metric.min * (1 - 1e-12) <= metric.mean <= metric.max * (1 + 1e-12)
    scaled = [[[factor * rate] for [rate] in launch] for launch in series[::-1]]
    assert summarize("decode_tok_s", "engine", scaled).mean == pytest.approx(factor * metric.mean)
    assert ratio(scaled, series).ratio == pytest.approx(factor)


@given(SERIES, SERIES)
def test_a_ratio_inverts_with_its_sides(one, other):
    there, back = ratio(one, other), ratio(other, one)
    assert there.ci95[0] <= there.ratio * (1 + 1e-12)
    assert (there.ratio, *there.ci95) == pytest.approx(
        [1 / v for v in (back.ratio, *back.ci95[::-1])]
    )


@given(st.integers(3, 30), st.floats(-0.5, 0.5), st.floats(-0.2, 0.2), st.floats(-0.2, 0.2))
def test_the_fit_finds_the_gain_under_any_smooth_drift(pairs, gain, slope, bend):
    heads = alternating(pairs)
    times = (n / len(heads) for n in range(len(heads)))
    speeds = [
        math.exp(gain * h + slope * t + bend * t * t) for h, t in zip(heads, times, strict=True)
    ]
    assert Launches(speeds, heads).gain().value == pytest.approx(gain, abs=1e-9)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12))
def test_holms_correction_keeps_the_order_and_is_between_none_and_bonferronis(p_values):
    pairs = sorted(zip(p_values, estimates.holm(p_values), strict=True))
    assert all(raw <= corrected <= min(1, len(pairs) * raw) for raw, corrected in pairs)
    assert [corrected for _, corrected in pairs] == sorted(corrected for _, corrected in pairs)


@given(st.dictionaries(NAMES, st.binary(max_size=2000), min_size=1, max_size=5), st.data())
def test_files_come_out_of_an_archive_as_they_went_in_and_a_changed_one_is_seen(members, data):
    members[signing.SUMS] = signing.text_for(members)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(archive.packed(members))
        assert archive.unpacked(Path(file.name)) == members
    signing.check_hashes(members)
    members[data.draw(st.sampled_from(sorted(members.keys() - {signing.SUMS})))] += b"\0"
    with pytest.raises(archive.FlawError, match="was changed"):
        signing.check_hashes(members)


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(made_up.EVERYTHING), min_size=1, max_size=3),
    st.floats(20, 2000),
    st.text(min_size=1),
)
def test_a_signed_run_verifies_and_opens_as_it_was(cells, rate, name):
    with tempfile.TemporaryDirectory() as scratch:
        run, key = Path(scratch, "run"), new_key(Path(scratch, "key"))
        result = made_up.write_run(run, cells, rate=rate, name=name)
        bundle = bundles.sign(run, key, None)
        assert bundles.verify(bundle, key.with_suffix(".pub"), None)[0].verdict == "trusted"
        assert benchlock.load(bundle) == result
