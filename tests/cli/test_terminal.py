"""What a run shows while it goes, and at its end."""

import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from benchlock.records.comparison import AbPlan, Pairing
from benchlock.report.formats import FORMATS
from made_up import EVERYTHING, write_run
from support import BENCHLOCK, ONCE, paced, run, write_manifest


def manifest():
    return write_manifest(
        ONCE | {"launches": 4, "cooldown_s": 0.6}, model={"served_as": "m"}, engine=paced()
    )


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left():
    ours, theirs = pty.openpty()
    command, shown = [*BENCHLOCK, "run", manifest(), "--out", "out"], b""
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    bars, _, end = shown.decode().partition("mine on CPU")
    assert all(each in bars for each in ("Measuring", "0:00:0", "left", "\x1b[?25h"))
    assert "tok/s" in bars
    assert "\x1b" not in end


@pytest.mark.slow
def test_a_file_gets_plain_lines_and_then_the_next_command():
    said = run("run", manifest(), "--out", "my run").stderr
    assert "[4/4]" in said
    assert "\x1b" not in said
    assert said.endswith("Next: benchlock report 'my run' --out report.html\n")


def test_closing_tables_fit_80_columns_with_no_figure_cut():
    long = {
        "engine": "an-engine-with-a-long-name",
        "flash_attention": "auto",
        "cache_type_k": "q8_0",
        "depth": 32768,
    }
    ab_plan = AbPlan(sides={}, pairings=[Pairing(base="c0", head="c1")], margin_percent=1)
    for result in (
        write_run(Path("a"), [*EVERYTHING, long]),
        write_run(Path("b"), [long, long | {"speed": 1.01}], ab_plan=ab_plan),
    ):
        table = FORMATS["table"](result)
        assert max(map(len, table.splitlines())) <= 80
        assert "…" not in table


@pytest.mark.slow
def test_a_table_is_the_same_in_an_ascii_locale():
    write_run(Path("a"), EVERYTHING)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    table = run("show", "a").stdout
    assert not table.isascii()
    assert run("show", "a", env=ascii_only).stdout == table
