"""Edited results, private history and build options, each at its default."""

import json
import math
import random
from pathlib import Path

import pytest

from benchlock.analysis.judge import judge
from benchlock.base.errors import BadInputError
from benchlock.bundle import archive
from benchlock.bundle.results import opened
from benchlock.history import recording
from benchlock.history.series import Segmenter
from benchlock.manifest.known_settings import require_cmake_settings
from benchlock.records.metric import COST
from benchlock.records.plan import Prices
from benchlock.report.exports import spreadsheet
from benchlock.report.html.saving import write_report
from made_up import write_run
from support import decodes, make_entry, make_params, make_plan

STORED = Path(__file__).parent / "stored"


def lone(name):
    Path("lone.json").write_bytes(archive.unpacked(STORED / f"{name}.tar.gz")["result.json"])
    return "lone.json"


def test_an_old_method_excuses_no_edited_speed():
    data = json.loads(Path(lone("nvml")).read_text())
    assert opened("lone.json", strict=True)
    data["cells"][1]["metrics"]["decode_tok_s"]["mean"] = 9999.0
    Path("lone.json").write_text(json.dumps(data))
    with pytest.raises(BadInputError, match=r"decode_tok_s\.mean"):
        opened("lone.json", strict=True)


def test_a_lone_result_gives_no_sensor_figure_or_reproduction_verdict():
    for cell in opened(lone("nvml")).cells:
        assert "energy_j" in cell.unknown.keys() - cell.metrics.keys()
    changes = opened(lone("reproduction")).comparison.cells
    assert {(c.verdict, c.change_percent) for c in changes} == {("inconclusive", None)}


def test_a_report_draws_other_runs_only_when_asked():
    for name in "ab":
        recording.record(write_run(Path(name), [{}]), Path(name))
    for with_history in (False, True):
        write_report([Path("b")], Path("page.html"), None, None, None, with_history)
        assert ("Over time" in Path("page.html").read_text()) == with_history


def test_a_wandering_machine_seldom_shows_a_step():
    chance = random.Random(1)
    alarms = 0
    for _ in range(400):
        logs = [chance.gauss(0, 0.02)]
        while len(logs) < 30:
            logs.append(0.5 * logs[-1] + chance.gauss(0, 0.02 * math.sqrt(0.75)))
        alarms += bool(Segmenter(list(map(math.exp, logs)), 0.01).steps())
    assert alarms <= 0.05 * 400


def test_cmake_settings_are_taken():
    require_cmake_settings(
        "-DGGML_AVX2=ON -DSLOWER=2 -DCMAKE_CUDA_ARCHITECTURES='86;90-real' -DGPU_TARGETS=gfx1151 "
        "'-DCMAKE_CXX_FLAGS_RELEASE=-O0 -march=native -DNDEBUG' -DGGML_BLAS_VENDOR=OpenBLAS "
        "-DCMAKE_PROJECT_INCLUDE=/a/b.cmake -DCMAKE_CUDA_HOST_COMPILER=g++-12",
        "--cmake",
    )


@pytest.mark.parametrize(
    "option",
    [
        "-DX=hunter2x",
        "-DCMAKE_C_FLAGS=-DK=hunter2x",
        "-DCUDA_PATH=a://hunter2x",
        "hunter2x",
    ],
)
def test_other_cmake_values_are_refused_and_not_repeated(option):
    with pytest.raises(BadInputError) as refusal:
        require_cmake_settings(option, "--cmake")
    assert "hunter2x" not in str(refusal.value)


@pytest.mark.parametrize("cached", [600, 0])
def test_the_cost_at_a_depth_is_that_of_the_new_tokens_or_unknown(cached):
    params = make_params("prefill", prompt_tokens=60, depth=600, slots=1)
    plan = make_plan(params).model_copy(update={"prices": Prices(per_hour=3600)})
    counts = {"prompt_tokens": 660, "depth_tokens": 600, "cached_tokens": cached}
    times = {"start_ns": 0, "first_token_ns": 10**9, "last_token_ns": 10**9, "end_ns": 10**9}
    sample = decodes(1)[-1].model_copy(update=counts | times | {"output_tokens": 1, "chunks": 1})
    [cell] = judge(plan, [make_entry([sample])]).cells
    if cached:
        assert cell.metrics[COST].mean == pytest.approx(1e6 / 60)
    else:
        assert "in its cache" in cell.unknown[COST]


def test_the_csv_holds_no_earlier_runs():
    assert "runs_over_time" not in spreadsheet(write_run(Path("a"), [{}]))
