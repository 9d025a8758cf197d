"""`benchlock compare`: runs that were made apart."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from benchlock.analysis.compare import matching
from benchlock.analysis.judge import judge
from benchlock.analysis.stats.repeatability import DRIFT_PER_NOISE
from benchlock.bundle.importers import reader
from benchlock.bundle.importers.result import result_of
from benchlock.recipes.stack import EngineBuild
from benchlock.records.plan import Plan, PlannedCell
from benchlock.report.formats import comparisons
from support import decodes, make_entry, make_params, make_plan, run

SECONDS = [2.0, 2.04, 1.98]


def made(*cells, sha256="1", family=None, version="a", driver="550", seconds=SECONDS):
    """Each cell is its parameters, and `speed`. Engines are named after their kinds."""
    planned, journal = [], []
    for number, cell in enumerate(cells):
        values = {"engine": "llama.cpp", "launches": len(seconds)} | cell
        speed, evidence = values.pop("speed", 1), values.pop("evidence", None)
        planned.append(PlannedCell(id=f"c{number}", params=make_params(**values)))
        for launch, each in enumerate(seconds):
            samples = decodes(each / speed, 1.01 * each / speed, launch=launch)
            entry = make_entry(samples, launch=launch, evidence=evidence)
            journal.append(entry.model_copy(update={"cell": f"c{number}"}))
    plan = make_plan(planned[0].params).model_dump()
    [(model, weights)] = plan["models"].items()
    weights["sha256"] = sha256 * 64
    plan["environment"]["hardware"]["gpus"][0]["driver"] = driver
    plan["environment"]["engines"] = {
        name: EngineBuild(kind=name.rstrip("2"), version=version, pinned=True, binaries={})
        for name in (cell.params.engine for cell in planned)
    }
    plan |= {"cells": planned, "manifest": {"name": "mine", "models": {model: {"family": family}}}}
    return judge(Plan.model_validate(plan), journal)


def test_cells_match_by_weights_and_work_whatever_their_names_and_order():
    base = made({"depth": 0}, {"depth": 512, "speed": 0.5})
    other = {"model": "other", "engine": "llama.cpp2"}
    head = made(
        other | {"depth": 512},
        other | {"depth": 0},
        seconds=[2.0, 2.1, 1.9, 2.0],
        version="b",
        driver="580",
    )
    found = matching.compare(base, head)
    assert [(each.base, each.differs) for each in found.cells] == [("c1", []), ("c0", [])]
    logs = [
        np.log(cell.metrics["decode_tok_s"].launch_means) for cell in (head.cells[0], base.cells[1])
    ]
    # The allowance for drift widens each side's spread, and the interval is then Welch's.
    widened = [x.mean() + (x - x.mean()) * np.sqrt(1 + len(x) * DRIFT_PER_NOISE**2) for x in logs]
    expected = np.exp(stats.ttest_ind(*widened, equal_var=False).confidence_interval())
    assert found.cells[0].ratios["decode_tok_s"].ci95 == pytest.approx(tuple(expected))
    assert [each.what for each in found.differences] == ["llama.cpp", "driver"]


def test_noisy_launches_do_not_look_slower_than_one_launch_with_their_mean():
    noisy, single = made({}, seconds=[1, 2, 4]), made({}, seconds=[3 / (1 + 1 / 2 + 1 / 4)])
    [found] = matching.compare(single, noisy).cells
    assert found.head_mean == pytest.approx(found.base_mean)
    assert found.ratios["decode_tok_s"].ratio == pytest.approx(1)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (made({}, sha256="2"), "other weights"),
        (made({"output_tokens": 64}), "its nearest has output_tokens 128"),
        (made({"evidence": {"gpu_weight_bytes": 0}}), "B's test is invalid"),
    ],
)
def test_what_is_not_alike_is_not_ranked(head, words):
    [match] = matching.compare(made({}), head).cells
    assert (match.ratios, match.base_mean) == ({}, None)
    assert words in match.refused


def test_a_family_or_a_setting_compares_and_is_labelled():
    [match] = matching.compare(
        made({}, family="f"), made({"ubatch": 64}, sha256="2", family="f")
    ).cells
    assert match.ratios
    assert match.differs == ["different files", "ubatch 64 against 512"]


def test_like_goes_with_like_and_a_cell_is_used_once():
    base = made({"engine": "ollama"}, {"ubatch": 64})
    found = matching.compare(base, made({"ubatch": 32}, {"ubatch": 64}, {"engine": "ollama"}))
    assert [each.base for each in found.cells] == [None, "c1", "c0"]


@pytest.mark.slow
def test_the_command_prints_each_run_against_the_first():
    runs = {"a": made({}), "b": made({"speed": 2}, seconds=[2.0]), "c": made({}, sha256="2")}
    for name, result in runs.items():
        Path(name).write_text(result.model_dump_json())
    table = run("compare", "a", "b").stdout
    assert "2.01x (" in table
    assert "one launch" in table
    first, second = json.loads(run("compare", *runs, "--json", code=1).stdout)["comparisons"]
    assert (bool(first["cells"][0]["ratios"]), second["cells"][0]["ratios"]) == (True, {})
    assert "Name a second" in run("compare", "a", code=2).stderr


@pytest.mark.parametrize("seconds", [[1, 2, 4], [2]])
def test_the_ratio_is_that_of_the_means_beside_it(seconds):
    [match] = matching.compare(made({}, seconds=seconds), made({})).cells
    assert match.ratios["decode_tok_s"].ratio == pytest.approx(match.head_mean / match.base_mean)


@pytest.mark.parametrize("status", ["failed", "skipped"])
def test_a_run_that_never_learnt_its_weights_is_not_said_to_have_others(status):
    whole = made({})
    cell = whole.cells[0].model_copy(update={"status": status, "reason": "stopped", "launches": []})
    stopped = whole.model_copy(update={"models": {}, "cells": [cell]})
    for pair in ((whole, stopped), (stopped, whole)):
        text = comparisons(pair[0], pair[1:], [matching.compare(*pair)], "md")
        assert ": stopped" in text
        assert "weights" not in text


def test_weights_without_a_hash_are_not_called_other_weights():
    [match] = matching.compare(made({}), made({}).model_copy(update={"models": {}})).cells
    assert "not known to be the same" in match.refused


def test_imported_rows_of_one_size_are_told_apart_by_their_files():
    def imported(*files):
        row = {"model_type": "llama 7B Q4_0", "model_size": 1 << 32, "n_gen": 8, "avg_ts": 2.5}
        text = json.dumps([row | {"model_filename": name} for name in files])
        return result_of(reader.read(text, "in"), "in", None)

    base = imported("base.gguf", "tuned.gguf")
    [same] = matching.compare(base, imported("tuned.gguf")).cells
    assert same.base == base.cells[1].id
    [other] = matching.compare(imported("base.gguf"), imported("tuned.gguf")).cells
    assert "(tuned.gguf against base.gguf)" in other.differs[0]
