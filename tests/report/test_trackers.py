"""`show --format bencher` and `github-benchmark`."""

import json

import pytest

import benchlock
from benchlock.report.formats import FORMATS
from support import ROOT, run

BUNDLE = min(ROOT.glob("results/cpu/small-*.tar.gz"))


@pytest.mark.slow
def test_bencher_gets_each_figure_with_its_interval():
    """https://bencher.dev/bmf.json: benchmarks of measures, each a value with optional bounds."""
    found = json.loads(run("show", BUNDLE, "--format", "bencher").stdout)
    decode = benchlock.load(BUNDLE).cells[1].metrics["decode_tok_s"]
    ends = dict(zip(("lower_value", "upper_value"), decode.ci95, strict=True))
    assert found["llama smol tg32"]["decode-tok-s"] == {"value": decode.mean, **ends}
    assert len(found) == 4
    for slug, measure in (pair for each in found.values() for pair in each.items()):
        assert len(slug) <= 64
        assert {"value"} <= measure.keys() <= {"value", *ends}
        assert {type(each) for each in measure.values()} == {float}


@pytest.mark.slow
def test_github_action_benchmark_gets_only_what_is_better_higher():
    """BenchmarkResult in its src/extract.ts."""
    found = json.loads(run("show", BUNDLE, "--format", "github-benchmark").stdout)
    types = {"name": str, "unit": str, "value": float, "range": str, "extra": str}
    assert all({key: type(value) for key, value in each.items()} == types for each in found)
    assert {each["unit"] for each in found} == {"tok/s"}
    by_name = {each["name"]: each for each in found}
    assert len(by_name) == len(found)
    decode = benchlock.load(BUNDLE).cells[1].metrics["decode_tok_s"]
    entry = by_name["llama smol tg32: decode_tok_s"]
    assert entry["value"] == decode.mean
    assert float(entry["range"].removeprefix("± ")) == pytest.approx(
        decode.ci95[1] - decode.mean, 1e-3
    )


@pytest.mark.parametrize("form", ["bencher", "github-benchmark"])
def test_an_invalid_cell_gives_no_figure(form, caplog):
    result = benchlock.load(BUNDLE)
    result.cells[1] = result.cells[1].model_copy(update={"status": "invalid", "reason": "why"})
    assert "tg32" not in FORMATS[form](result)
    assert "llama smol tg32 is left out, since it is invalid: why" in caplog.text
