"""The index of past runs, and the changes that `benchlock history` finds in it."""

import json
import math
import random
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchlock.cli.main import app
from benchlock.history import index, recording
from benchlock.history.series import Segmenter
from benchlock.records.folder import RunFolder
from benchlock.report.html import report
from made_up import write_run


@pytest.fixture(autouse=True)
def _own_history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def past(day, rate, cells=({},), version="abc", top="results/runs", **more):
    folder = Path(top, f"day-{day}")
    date = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
    environment = write_run(folder, cells).environment.model_dump()
    for build in environment["engines"].values():
        build["version"] = version
    more |= {"created_at": date, "label": f"day {day}", "environment": environment}
    result = write_run(folder, cells, rate=rate, **more)
    recording.record(result, folder)
    return result


def history(*words):
    done = CliRunner().invoke(app, ["history", *words], catch_exceptions=False)
    return json.loads(done.stdout)["series"] if "--json" in words else done.stdout


def test_a_step_is_placed_and_a_flat_series_has_none():
    chance = random.Random(1)

    def steps(levels):
        return Segmenter([x * math.exp(chance.gauss(0, 0.02)) for x in levels], 0.005).steps()

    places = [chance.randrange(1, 30) for _ in range(200)]
    assert sum(steps([1] * at + [0.9] * (30 - at)) == [at] for at in places) >= 180
    assert sum(bool(steps([1] * 30)) for _ in range(200)) <= 10


@pytest.mark.parametrize(
    ("means", "steps"),
    [
        ([100, 150], [1]),
        ([100, 100, 150, 150, 200, 200], [2, 4]),
        ([100, 101, 100, 80, 80, 100, 101, 100], [3, 5]),
        # The runs themselves scatter widely, however closely their launches agree.
        ([100, 108, 94, 103, 91, 106, 97, 110], []),
        ([100] * 50 + [100.5] * 50, []),
    ],
)
def test_steps_are_judged_by_the_variation_between_runs(means, steps):
    assert Segmenter(means, 0.005).steps() == steps


def test_a_change_names_the_update_and_outlives_the_run_folders():
    for day, rate in enumerate((50, 50.2, 49.9, 60, 60.1)):
        past(day, rate, version="b1" if rate < 55 else "b2")
    shutil.rmtree("results")
    [series] = history("--json")
    assert [run["label"] for run in series["runs"]] == [f"day {day}" for day in range(5)]
    [change] = series["changes"]
    assert (change["label"], change["verdict"]) == ("day 3", "faster")
    assert change["change_percent"] == pytest.approx(20, abs=0.5)
    assert change["also_changed"] == {"engine": ["b1", "b2"]}
    assert "engine b1 to b2" in " ".join(history().split())


def test_other_weights_cards_and_settings_are_other_series():
    past(0, 50)
    past(1, 50, [{"ubatch": 64}])
    other = write_run(Path("results/runs/other"), [{}], card="Another", sha256="2")
    assert [len(series["runs"]) for series in history("--json")] == [1, 1, 1]
    [series] = history("ANOTHER", "tg128", "--json")
    assert series["runs"][0]["run"] == other.run_id
    assert history("nothing", "--json") == []


def test_a_lost_or_damaged_index_is_rebuilt_from_the_folders(caplog):
    past(0, 50)
    past(1, 50, top="elsewhere")
    whole = history("--json")
    index.index_file().write_text(index.index_file().read_text()[:100])
    assert len(history("--json")[0]["runs"]) == 1
    assert "damaged" in caplog.text
    assert history("--add", "elsewhere", "--json") == whole == history("--json")


def test_an_index_that_cannot_be_written_fails_no_run(tmp_path, caplog):
    (tmp_path / "state").write_text("a file")
    past(0, 50)
    assert "XDG_STATE_HOME" in caplog.text


def test_only_runs_of_the_same_build_since_its_last_step_are_evidence_of_drift():
    for day, rate in enumerate((30, 30.1, 50, 50.2, 49.9)):
        past(day, rate)
    past(5, 50, version="other")
    past(6, 50)
    evidence = recording.runs_over_time(RunFolder(Path("results/runs/day-6")).plan())
    assert [run.created_at.day for run in evidence["c0"]["decode_tok_s"]] == [3, 4, 5]


def test_a_report_draws_the_series_and_opens_with_its_change():
    results = [past(day, rate) for day, rate in enumerate((50, 50.2, 49.9, 40, 40.1))]
    shown = [report.Shown(str(day), result) for day, result in enumerate(results)]
    [chart] = report.sections(shown[-1:], index.past_runs())["Over time"]
    assert "from 2026-01-04" in chart.svg
    assert "Over time" not in report.sections(shown[-1:])
    drawn = report.sections(shown)
    assert drawn["At a glance"][0] == chart
    assert "<b>Slower since" in report.render(shown, drawn)
