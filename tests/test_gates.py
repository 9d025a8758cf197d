"""The gates for CI, `--require` and `compare --fail-on-regression`, and the cost of tokens."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import benchlock
from benchlock.analysis.judge import judge
from benchlock.base.errors import BadInputError
from benchlock.cli.main import app
from benchlock.records.metric import COST
from benchlock.records.plan import Prices
from benchlock.run import requirements
from benchlock.run.request import Request
from made_up import write_run
from support import (
    ONCE,
    decodes,
    make_entry,
    make_params,
    make_plan,
    make_trace,
    paced,
    run,
    write_manifest,
)


def holds(result, text):
    return [met for met, _ in requirements.judge_run(Request(requirements=[text]), result)]


def test_a_requirement_holds_only_where_it_is_shown_to():
    result = write_run(Path("a"), [{}, {"workload": "prefill"}])
    mean = result.cells[0].metrics["decode_tok_s"].mean
    assert holds(result, "decode_tok_s>=50") == holds(result, " Decode tok s ≥ 5e1 ") == [True]
    assert holds(result, "decode_tok_s<50") == holds(result, "decode_tok_s>=70") == [False]
    assert holds(result, f"decode_tok_s>={mean - 0.001}") == [False]
    assert holds(result, "decode_tok_s.min>50") == [True]
    assert holds(result, "decode_tok_s.p99>50") == holds(result, "ttft_ms<=1e9") == [False]
    broken = write_run(Path("b"), [{}, {"output_tokens": 64, "fault": "it crashed"}])
    assert holds(broken, "decode_tok_s>=50") == [True, False]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("decode_toks>=5", '"decode_tok_s"'),
        ("decode_tok_s", "in quotes"),
        ("ttft_ms<=500ms", "without a unit"),
        ("concurrency>=4", "no metric"),
        (f"{COST}<1", "--price-per-hour"),
    ],
)
def test_a_requirement_that_cannot_be_judged_is_refused(text, words):
    with pytest.raises(BadInputError, match=words):
        requirements.parse_requirements(Request(requirements=[text]))


@pytest.mark.slow
def test_a_run_is_gated_labelled_and_recorded_and_a_misspelling_measures_nothing():
    model = {"served_as": "m"}
    words = ["run", write_manifest(ONCE, model=model, engine=paced()), "--runtime", "native"]
    run(*words, "--require", "decode_tks>1", code=2)
    assert not Path("counter").exists()
    done = run(*words, "--out", "a", "--label", "gated", "--require", "decode_tok_s>200", code=1)
    assert "not met" in done.stderr
    assert "gated" in done.stdout
    [series] = json.loads(run("history", "gated", "--json").stdout)["series"]
    assert series["runs"][-1]["mean"] == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(
    ("head", "code", "verdict"),
    [
        ([{}], 0, "No clear change"),
        ([{"speed": 1.5}], 0, "B is faster than A."),
        ([{"speed": 0.5}], 1, "B is slower than A."),
        ([{}, {"output_tokens": 64}], 1, "No clear change"),
        ([{"fault": "it crashed"}], 1, "No verdict"),
    ],
)
def test_compare_fails_unless_no_test_lost(head, code, verdict):
    write_run(Path("a"), [{}])
    write_run(Path("b"), head)
    done = CliRunner().invoke(app, ["compare", "a", "b", "--fail-on-regression", "20"])
    assert (done.exit_code, verdict in done.stdout) == (code, True)


def priced(prices, traces=()):
    plan = make_plan(make_params()).model_copy(update={"prices": prices})
    return judge(plan, [make_entry(decodes(2, 2, 2), traces=list(traces))]).cells[0]


def test_the_cost_adds_time_and_electricity_and_is_unknown_without_a_sensor():
    trace = make_trace(7, lambda _: {"power_w": 200})
    hours = 1e6 / 64 / 3600
    assert priced(Prices(per_hour=2)).metrics[COST].mean == pytest.approx(2 * hours)
    both = Prices(per_hour=2, per_kwh=0.3)
    assert priced(both, [trace]).metrics[COST].mean == pytest.approx((2 + 0.3 * 0.2) * hours)
    assert COST in priced(both).unknown.keys() - priced(both).metrics.keys()
    assert COST not in priced(None).metrics.keys() | priced(None).unknown.keys()


def test_an_edited_cost_is_derived_again():
    stated = write_run(Path("a"), [{}], prices={"per_hour": 2}).cells[0].metrics[COST].mean
    file = Path("a/result.json")
    file.write_text(file.read_text().replace(str(stated), "0.01"))
    Path("alone.json").write_text(file.read_text())
    for place in ("a", "alone.json"):
        assert benchlock.load(place).cells[0].metrics[COST].mean == stated
