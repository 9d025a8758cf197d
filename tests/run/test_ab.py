"""`benchlock ab` with settings and folders as sides. test_ab_builds.py has those that are built."""

import csv
import io
import json
import signal
from pathlib import Path

import pytest

import benchlock
from benchlock.analysis.compare.paired import gain_of, gate_failures
from benchlock.analysis.judge import judge
from benchlock.base.errors import BadInputError
from benchlock.records.comparison import AbPlan, Pairing
from benchlock.records.folder import RunFolder
from benchlock.records.plan import PlannedCell
from benchlock.records.samples import Probe, Score
from benchlock.run.ab import AbDesign
from benchlock.run.request import Request
from support import (
    ONCE,
    decodes,
    details,
    make_entry,
    make_params,
    make_plan,
    new_key,
    outcomes,
    paced,
    plan_of,
    run,
    start,
    wait_until,
    write_manifest,
)

SERVED = {"served_as": "m"}
FASTER = ("--head", "set:engines.e.env.SPEED=103")


def ab(*words, code=0, benchmarks=(ONCE,), **env):
    name = write_manifest(*benchmarks, model=SERVED, engine=paced(**env))
    done = run("ab", name, "--out", "out", *words, code=code, env={"COLUMNS": "120"})
    return benchlock.load("out"), done.stdout


def sides_as_they_ran():
    result = benchlock.load("out")
    side = {cell.id: cell.params.engine[2] for cell in result.cells}
    journal = RunFolder(Path("out")).journal()
    return "".join(side[e.cell] if e.pilot else side[e.cell].upper() for e in journal)


def test_a_gain_shows_through_a_drift_that_is_larger():
    key = new_key("key")
    result, table = ab(*FASTER, "--key", key, DRIFT=0.008)
    [change] = result.comparison.cells
    assert sides_as_they_ran() == "bh" + "BHHB" * 3
    assert (result.kind, change.verdict, change.won, change.pairs) == ("ab", "faster", 6, 6)
    assert change.ci_percent[0] < 3 < change.ci_percent[1] < 4
    assert change.t > 2 * change.paired_t
    assert result.comparison.geomean_percent == pytest.approx(change.change_percent)
    assert "6 of 6" in table
    assert "| faster |" in run("show", "out", "--format", "md").stdout
    rows = csv.DictReader(io.StringIO(run("show", "out", "--format", "csv").stdout))
    assert [row["verdict"] for row in rows if row["verdict"]] == ["faster"]

    # The stand-in slows with each launch that it counts, so the reproduction starts it afresh.
    Path("counter").unlink()
    done = run("reproduce", "out.tar.gz", "--trust", "--out", "again", "--json", "--tolerance=20")
    again = json.loads(done.stdout)["comparison"]
    assert [each["verdict"] for each in again["cells"]] == ["reproduced"] * 2
    assert again["ab"]["cells"][0]["verdict"] == again["original_ab"]["cells"][0]["verdict"]
    same = "--set=engines.e-head.env.SPEED=100"
    lost = run("reproduce", "out.tar.gz", "--trust", "--tolerance=50", same, code=1).stdout
    assert "faster, and this run does not show that" in " ".join(lost.split())


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "code"), [(2, 1), (10, 0)])
def test_a_regression_fails_ci_only_past_its_limit(limit, code):
    slower = ("--head", "set:engines.e.env.SPEED=95", "--pairs", 4)
    result, _ = ab(*slower, "--fail-on-regression", limit, code=code)
    assert result.comparison.cells[0].verdict == "slower"


@pytest.mark.slow
def test_controls_are_corrected_apart_and_one_that_moves_is_named():
    control = ONCE | {"output_tokens": [5, 6], "control": True}
    result, table = ab(*FASTER, "--pairs", 4, benchmarks=[ONCE, control])
    target, *controls = result.comparison.cells
    assert target.p_holm == target.p
    assert min(each.p_holm for each in controls) == pytest.approx(2 * min(c.p for c in controls))
    assert result.comparison.geomean_percent == pytest.approx(target.change_percent)
    assert "#2, 3: this control moved" in table


@pytest.mark.slow
def test_a_failed_launch_voids_its_pair_and_resuming_runs_that_pair_whole():
    result, table = ab(*FASTER, FAIL=6)
    [change] = result.comparison.cells
    assert (change.verdict, change.pairs, change.void) == ("faster", 5, [1])
    assert "5 of 5, 1 void" in table
    assert [cell.metrics["decode_tok_s"].n for cell in result.cells] == [5, 5]
    assert [sum(not (s.warmup or s.error) for s in cell.samples) for cell in result.cells] == [5, 5]
    result, _ = ab(*FASTER, "--resume", FAIL=6)
    assert sides_as_they_ran() == "bh" + "BHHB" * 3 + "bhHB"
    assert (result.comparison.cells[0].pairs, result.comparison.cells[0].void) == (6, [])


@pytest.mark.slow
def test_a_side_that_always_fails_gives_no_verdict():
    result, _ = ab("--head", "set:engines.e.env.SPEED=none", code=1)
    assert [cell.status for cell in result.cells] == ["failed"] * 2
    assert "the other side failed" in result.cells[0].reason
    assert result.comparison.cells[0].change_percent is None


@pytest.mark.slow
def test_a_pair_that_was_cut_in_two_is_run_again_whole():
    Path("counter.hang").touch()
    name = write_manifest(ONCE, model=SERVED, engine=paced(HANG=6))
    with start("ab", name, "--out", "out", *FASTER, "--pairs", 3) as process:
        wait_until(lambda: Path("counter").exists() and Path("counter").stat().st_size == 6)
        process.send_signal(signal.SIGINT)
        process.communicate()
    Path("counter.hang").unlink()
    assert (
        "choice of sides"
        in run(
            "ab", name, "--out=out", *FASTER, "--pairs=3", "--margin=2", "--resume", code=2
        ).stderr
    )
    result, _ = ab(*FASTER, "--pairs", 3, "--resume", HANG=6)
    assert sides_as_they_ran() == "bhBHH" + "bhHBBH"
    assert [cell.metrics["decode_tok_s"].n for cell in result.cells] == [3, 3]


@pytest.mark.parametrize(
    ("jitter", "fewest", "most"), [(0.001, 4, 4), (0.012, 5, 29), (0.2, 30, 30)]
)
@pytest.mark.slow
def test_a_target_interval_takes_the_pairs_that_it_needs(jitter, fewest, most):
    result, table = ab(*FASTER, "--pairs", 4, "--set", "target_ci_percent=1", JITTER=jitter)
    [change] = result.comparison.cells
    assert fewest <= change.pairs <= most
    assert (
        (change.ci_percent[1] - change.ci_percent[0] > 2.1)
        == (most == 30)
        == ("raise max_launches" in table)
    )


@pytest.mark.parametrize(
    ("jitter", "fewest", "most"), [(0.001, 5, 5), (0.02, 6, 29), (0.2, 30, 30)]
)
@pytest.mark.slow
def test_a_target_interval_takes_the_launches_that_an_ordinary_cell_needs(jitter, fewest, most):
    name = write_manifest(
        ONCE | {"target_ci_percent": 1}, model=SERVED, engine=paced(JITTER=jitter)
    )
    run("run", name, "--out", "out")
    [cell] = benchlock.load("out").cells
    assert fewest <= cell.metrics["decode_tok_s"].n <= most
    assert outcomes(cell)["target_interval"] == ("warn" if most == 30 else "pass")


def test_two_engine_options_are_the_two_sides(standin_llama, model):
    folder = standin_llama()["path"]
    name = write_manifest(engine={"kind": "llama.cpp"})
    request = Request(name, engines=(folder, "prebuilt"), hardware="cpu", dry_run=True)
    sources = plan_of(request, AbDesign()).experiment.used_sources
    assert sorted(type(source).__name__ for source in sources) == ["LocalBuild", "Prebuilt"]


@pytest.mark.slow
def test_real_programs_as_folders_with_a_model_that_is_missing(real_llama, model):
    brief = {"workload": "prefill", "prompt_tokens": 8, "threads": 1, "repeats": 1}
    models = {"here": {"path": "model.gguf"}, "gone": {"path": "gone.gguf"}}
    engines = {"llama": {"kind": "llama.cpp"}, "ollama": {"kind": "ollama"}}
    name = write_manifest(brief, models=models, engines=engines)
    folder = f"dir:{real_llama['path']}"
    run("ab", name, "--base", folder, "--head", folder, "--pairs", 1, "--out", "out")
    result = benchlock.load("out")
    here, gone, *others = result.comparison.cells
    assert "a verdict takes 3 pairs" in here.reason
    assert "gone.gguf does not exist" in gone.reason
    assert all(each.reason.startswith("skipped") for each in others)
    found = outcomes(result.cells[1])
    assert (found["same_text"], found["perplexity"]) == ("pass", "pass")


@pytest.mark.slow
def test_a_perplexity_that_was_lost_on_exit_is_taken_again(standin_llama, model, tmp_path):
    engine = standin_llama()
    program = Path(engine["path"], "llama-perplexity")
    lost = f'[ -e "{tmp_path}/lost" ] && echo "[1]9.5,"; touch "{tmp_path}/lost"'
    program.write_text(f'#!/bin/sh\n[ "$1" = --help ] && exit\n{lost}\n')
    program.chmod(0o755)
    run("ab", write_manifest(engine=engine), "--head=set:threads=1", "--pairs=1", "--out=out")
    assert "9.5 against" in details(benchlock.load("out").cells[1])["perplexity"]


@pytest.mark.slow
def test_each_launch_waits_for_the_card_to_cool(nvidia, standin_llama, model):
    nvidia("1080ti")
    brief = {"workload": "decode", "launches": 1, "repeats": 1, "probe": False, "timeout_s": 2}
    name = write_manifest(
        brief | {"cooldown_c": 100}, brief | {"cooldown_c": 5}, engine=standin_llama(REPEAT_S=0.2)
    )
    run("run", name, "--out", "out")
    cool, hot = benchlock.load("out").cells
    assert (outcomes(cool)["cooled"], outcomes(hot)["cooled"]) == ("pass", "warn")
    assert (hot.launches[0].started_at - cool.launches[0].started_at).total_seconds() >= 2


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"head": "set:threads=1"}, "The base has 2 tests and the head 1"),
        ({"head": "set:launches=4"}, 'same "launches"'),
        ({"head": "set:thraeds=1"}, 'Did you mean "threads"'),
        ({"base": "dir:nowhere", "head": "dir:."}, "no such folder"),
        ({"head": "set:"}, "set:KEY=VALUE"),
        ({}, "Name a checkout with --repo"),
    ],
)
def test_a_side_that_cannot_be_is_refused_with_the_reason(asked, words):
    name = write_manifest(ONCE | {"threads": [1, 2]}, model=SERVED, engine=paced())
    with pytest.raises(BadInputError, match=words):
        plan_of(Request(name), AbDesign(**asked))


def judged_pair(base, head, **head_params):
    """Three pairs whose warm-ups gave these texts and perplexities, with the head twice as fast."""
    cells = [
        PlannedCell(id="base", params=make_params(launches=3)),
        PlannedCell(id="head", params=make_params(launches=3, **head_params)),
    ]
    pairing = Pairing(base="base", head="head")
    ab_plan = AbPlan(sides={}, pairings=[pairing], margin_percent=1)
    plan = make_plan(cells[0].params).model_copy(update={"cells": cells, "ab_plan": ab_plan})

    def entry(cell, launch, **more):
        seconds = (2 if cell == "base" else 1) + launch / 1000
        made = make_entry(decodes(seconds, launch=launch), launch=launch, **more)
        return made.model_copy(update={"cell": cell})

    journal = [
        entry(
            cell,
            0,
            pilot=True,
            evidence={"probe": Probe(texts=[text]), "scores": [Score(ubatch=1, **score)]},
        )
        for cell, (text, score) in (("base", base), ("head", head))
    ]
    return judge(plan, journal + [entry(cell, n) for n in range(3) for cell in pairing.order(n)])


SOUND = ("25, 26, 27", {"perplexity": 10})


@pytest.mark.parametrize(
    ("head", "params", "text", "perplexity", "verdict"),
    [
        (SOUND, {}, "pass", "pass", "faster"),
        (("25, 26, 27.", {"perplexity": 10.1}), {}, "warn", "pass", "faster"),
        (("25, 26, 27", {"perplexity": 11}), {}, "pass", "fail", "inconclusive"),
        (("25, 26, 27", {"not_finite": True}), {}, "pass", "fail", "inconclusive"),
        (("25, 26, 27", {"perplexity": 11}), {"cache_type_k": "q4_0"}, "pass", "warn", "faster"),
        (("25, 26, 27", {"error": "no program"}), {}, "pass", "unknown", "faster"),
    ],
)
def test_text_warns_and_perplexity_decides(head, params, text, perplexity, verdict):
    result = judged_pair(SOUND, head, **params)
    found = outcomes(result.cells[1])
    assert (found["same_text"], found["perplexity"]) == (text, perplexity)
    assert result.comparison.cells[0].verdict == verdict
    assert (result.comparison.geomean_percent is None) == (perplexity == "fail")


def test_where_the_head_mends_a_kernel_the_base_is_the_invalid_one():
    base, head = judged_pair(("25, 26, 27", {"perplexity": 30}), SOUND).cells
    assert (base.status, head.status) == ("invalid", "ok")
    assert "30 against the other side's 10" in details(base)["perplexity"]


def test_a_gate_with_too_few_pairs_is_refused_before_anything_runs():
    name = write_manifest(ONCE | {"launches": 2}, model=SERVED, engine=paced())
    with pytest.raises(BadInputError, match="Pass --pairs"):
        plan_of(Request(name), AbDesign(head="set:threads=1", fail_on_regression=3))


@pytest.mark.parametrize(
    ("change", "interval", "p_holm", "limit", "passes"),
    [
        (-1, (-2, -0.1), 0.001, 3, True),
        (-5, (-6, -4), 0.001, 3, False),
        (-2.5, (-3.5, -1.5), 0.001, 3, False),
        (0, (-9, 9), 1, 3, False),
        (-0.1, (-0.6, 0.4), 0.6, 0, True),
        (-0.5, (-0.6, -0.4), 0.001, 0, False),
        (None, None, None, 3, False),
    ],
)
def test_a_gate_passes_only_what_is_shown_to_be_within_it(change, interval, p_holm, limit, passes):
    result = judged_pair(SOUND, SOUND)
    figures = {"change_percent": change, "ci_percent": interval, "p_holm": p_holm}
    cells = [result.ab.cells[0].model_copy(update=figures | {"verdict": "unchanged"})]
    failures = gate_failures(result.ab.model_copy(update={"cells": cells}), result.cells, limit)
    assert (not list(failures)) == passes


def test_the_estimate_that_bisect_reads_is_the_comparisons_own():
    [change] = judged_pair(SOUND, SOUND).ab.cells
    gain = gain_of(change)
    assert (gain.t, *gain.percents()) == pytest.approx((change.t, *change.ci_percent), rel=1e-6)
