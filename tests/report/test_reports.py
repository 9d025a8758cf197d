import csv

import pytest

from benchlock.analysis.judge import judge
from benchlock.report.formats import FORMATS, Preview, dry_run
from benchlock.report.layout import labels
from support import decodes, make_entry, make_params, make_plan

HOSTILE = "=1+1|<b>[red]x\x1b[2J\n"


@pytest.fixture
def result():
    plan = make_plan(make_params(model=HOSTILE, launches=2))
    return judge(plan, [make_entry(decodes(2)), make_entry([], launch=1, error=HOSTILE)])


@pytest.mark.slow
def test_users_text_stays_text(result):
    assert "=1+1|<b>[red]x\\x1b[2J\\n" in FORMATS["table"](result)
    assert r"=1+1\|\<b\>\[red\]x" in FORMATS["md"](result)
    row = next(csv.DictReader(FORMATS["csv"](result).splitlines()))
    assert row["model"] == row["reason"] == "'=1+1|<b>[red]x\\x1b[2J\\n"


@pytest.mark.parametrize("name", ["table", "md"])
def test_a_cell_that_is_not_ok_shows_no_figure(result, name):
    assert result.cells[0].metrics["decode_tok_s"].mean == 64
    assert "64" not in FORMATS[name](result)


def test_rows_are_told_apart_by_what_differs():
    cells = [make_params(flash_attention=True), make_params(flash_attention=False, depth=8)]
    assert labels(cells).rows == [["tg128 fa=on"], ["tg128 @ d8 fa=off"]]
    assert labels([make_params(repeats=1), make_params(repeats=2)]).rows[1] == ["tg128 repeats=2"]


def test_a_dry_run_ends_with_its_notes():
    names = {"title": "t", "hardware": "4090", "image": "i", "runtime": "podman"}
    preview = Preview(**names, cells=make_plan(make_params()).cells, work=[], notes=["A.", "B."])
    assert dry_run(preview).endswith("\nNothing to download or build.\nA.\nB.\n")
