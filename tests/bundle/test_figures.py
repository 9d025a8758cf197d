"""Whatever a stored result claims, it opens with the figures that its raw samples give."""

import json
import shutil
from pathlib import Path

import pytest

import benchlock
from benchlock.analysis.judge import METHOD, judge
from benchlock.base.errors import BadInputError
from benchlock.bundle import archive, contents
from benchlock.bundle.results import opened
from benchlock.records.folder import RunFolder
from made_up import write_run
from support import decodes, make_entry, make_params, make_plan, new_key, signed_again

STORED = Path(__file__).parents[1] / "stored"
BUNDLES = sorted(
    p for p in STORED.glob("*.tar.gz") if p.stem not in ("import.tar", "unfinished.tar")
)
BUNDLES += sorted(STORED.glob("method-3/*.tar.gz"))


def write_edited(method, version):
    """Return the true result, after giving its folder, a lone copy and a bundle a false figure."""
    true = write_run(Path("run"), [{}])
    data = true.model_dump(mode="json") | {"method": method, "benchlock_version": version}
    data["cells"][0]["metrics"]["decode_tok_s"]["mean"] = 9999.0
    Path("run/result.json").write_text(json.dumps(data))
    shutil.copy("run/result.json", "lone.json")
    members = contents.of_folder(RunFolder(Path("run")))
    Path("run.tar.gz").write_bytes(signed_again(members, new_key("key")))
    return true


def timings(cell):
    return {name: metric for name, metric in cell.metrics.items() if metric.clock != "sensor"}


@pytest.mark.parametrize("path", ["run", "run/result.json", "lone.json", "run.tar.gz"])
@pytest.mark.parametrize(
    ("method", "version"), [(1, "0.1.0"), (3, benchlock.__version__), (METHOD, "0.1.0")]
)
def test_an_edited_figure_is_never_given(path, method, version, caplog):
    true = write_edited(method, version)
    if path == "run.tar.gz" and method == METHOD:
        with pytest.raises(BadInputError, match="does not follow"):
            benchlock.load(path)
        return
    due = timings(true.cells[0]) if path == "lone.json" else true.cells[0].metrics
    assert benchlock.load(path).cells[0].metrics == due
    assert caplog.records
    assert "9999" not in caplog.text
    with pytest.raises(BadInputError, match=r"decode_tok_s\.mean"):
        opened(path, strict=True)


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.name)
def test_a_result_gives_the_same_figures_without_its_journal(bundle):
    result = contents.judge_again(archive.unpacked(bundle)).result
    Path("lone.json").write_text(result.model_dump_json())
    lone = opened("lone.json", strict=True)
    assert [cell.metrics for cell in lone.cells] == list(map(timings, result.cells))


def test_a_failed_attempts_samples_do_not_count_in_a_lone_result():
    failed = make_entry(decodes(9), error="it crashed")
    entries = [failed, make_entry(decodes(2, 3)), make_entry(decodes(2, 2, launch=1), launch=1)]
    result = judge(make_plan(make_params(launches=2)), entries)
    Path("lone.json").write_text(result.model_dump_json())
    assert opened("lone.json", strict=True).cells[0].metrics == result.cells[0].metrics


def test_a_lone_result_cannot_pass_a_figure_that_its_samples_refute():
    data = write_run(Path("run"), [{"speed": 20}]).model_dump(mode="json")
    assert data["cells"][0]["status"] == "invalid"
    data["cells"][0] |= {"status": "ok", "reason": None, "checks": []}
    Path("lone.json").write_text(json.dumps(data))
    assert benchlock.load("lone.json").cells[0].status == "invalid"


def test_an_edited_verdict_or_import_is_put_right():
    true = contents.judge_again(archive.unpacked(STORED / "ab.tar.gz")).result
    data = true.model_dump(mode="json")
    data["comparison"]["cells"][0] |= {"change_percent": 99.0, "verdict": "faster"}
    Path("ab.json").write_text(json.dumps(data))
    assert benchlock.load("ab.json").comparison == true.comparison

    data = json.loads(archive.unpacked(STORED / "import.tar.gz")["result.json"])
    [metric] = data["cells"][0]["metrics"].values()
    mean, metric["mean"] = metric["mean"], 9999.0
    Path("import.json").write_text(json.dumps(data))
    assert [m.mean for m in benchlock.load("import.json").cells[0].metrics.values()] == [mean]
