"""The answer above a table with axes, on invented runs."""

import random
import shlex
import subprocess
from pathlib import Path

import pytest

from benchlock.analysis import commands
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.analysis.judge import judge
from benchlock.records.plan import Plan, PlannedCell
from benchlock.records.redaction import Redactor
from benchlock.records.samples import Quality, Sample
from benchlock.report.choices import choices
from benchlock.report.formats import FORMATS
from benchlock.report.html import run_charts
from benchlock.report.layout import Answer, Sheet, numbered_notes
from benchlock.report.rendering import for_terminal
from benchlock.report.sheet import sheet_of
from support import decodes, make_entry, make_params, make_plan

ARGS = {"server_args": ["-m", "model/model.gguf", "-ngl", "999"]}
# By model: tokens a second, and KLD.
QUANTS = {"q8": (50, 0.002), "q4": (80, 0.02), "q4-slow": (60, 0.03), "q2; rm": (100, 0.4)}


def result_of(rows, noise=0.005, seed=0, layers=(), launches=4, kind="llama.cpp"):
    cells, journal, draw = [], [], random.Random(seed).gauss
    for number, (model, (speed, kld)) in enumerate(rows.items()):
        params = make_params(model=model, launches=launches)
        cells.append(PlannedCell(id=f"speed-{number}", params=params))
        for launch in range(launches):
            samples = decodes(128 / speed / draw(1, noise), launch=launch)
            entry = make_entry(samples, launch=launch, evidence=ARGS)
            journal.append(entry.model_copy(update={"cell": cells[-1].id}))
        if kld:
            params = make_params("quality", model=model, reference="q8")
            cells.append(PlannedCell(id=f"quality-{number}", params=params))
            chunks = [
                Quality(kld=kld * f, same_top_percent=90, log_perplexity=2) for f in (0.9, 1.1)
            ]
            place = {"launch": 0, "warmup": False, "start_ns": 0, "end_ns": 1}
            samples = [Sample(repeat=n, quality=each, **place) for n, each in enumerate(chunks)]
            journal.append(make_entry(samples).model_copy(update={"cell": cells[-1].id}))
    data = make_plan(make_params(), size=1 << 30).model_dump()
    weights = data["models"]["m"]
    data["models"] = {
        name: weights
        | {"files": [weights["files"][0] | {"name": f"{name}.gguf"}]}
        | {"shape": weights["shape"] | ({"layers": 16} if name in layers else {})}
        for name in rows
    }
    build = {"kind": kind, "version": "abc", "pinned": True, "binaries": {}}
    data["environment"]["engines"] = {"e": build}
    return judge(Plan.model_validate(data | {"cells": cells}), journal)


def test_it_names_the_fastest_and_the_fastest_that_has_lost_little():
    result = result_of(QUANTS)
    fastest, closer = sheet_of(result).answers
    assert fastest.headline.startswith("Fastest decode in tg128: #7 q2; rm, 100")
    assert "faster than the next, #3 q4" in fastest.details[0]
    assert "KLD 0.400" in fastest.details[1]
    assert "1.0 GiB" in fastest.details[1]
    assert shlex.split(fastest.command[0]) == ["llama-server", "-m", "./q2; rm.gguf", "-ngl", "999"]
    assert ": #3 q4, " in closer.headline
    assert "20% slower" in closer.headline
    for form in ("table", "md"):
        text = FORMATS[form](result)
        assert text.index("./q4.gguf") < text.index("decode tok/s")


def test_the_frontier_leaves_out_a_row_that_is_slower_and_worse():
    result = result_of(QUANTS)
    [choice] = choices(result)
    assert [row.cell.params.model for row in choice.frontier] == ["q2; rm", "q4", "q8"]
    [chart] = run_charts.frontiers(result)
    assert len(chart.svg.partition('points="')[2].partition('"')[0].split()) == 3
    assert "#5 q4-slow" in chart.svg


@pytest.mark.slow
def test_of_equal_rows_the_luckiest_is_seldom_said_to_beat_any():
    rows = {f"m{number}": (50, None) for number in range(8)}
    found = (choices(result_of(rows, 0.03, seed))[0] for seed in range(200))
    assert sum(len(choice.ties) < 7 for choice in found) <= 0.05 * 200


def test_another_model_is_no_rival_and_one_launch_gives_no_winner():
    rows = {"large": (50, None), "small": (200, None)}
    assert not sheet_of(result_of(rows, layers=["small"])).answers
    [answer] = sheet_of(result_of(rows, launches=1)).answers
    assert answer.headline.startswith("No verdict")


def test_ollamas_answer_is_a_modelfile():
    [answer] = sheet_of(result_of({"a": (50, None), "b": (60, None)}, kind="ollama")).answers
    assert answer.command[1:4] == [
        "FROM ./b.gguf",
        "PARAMETER num_gpu 999",
        "PARAMETER num_batch 512",
    ]


def test_an_interval_that_is_wider_than_its_figure_is_not_printed():
    sheet = sheet_of(result_of({"m": (32, None)}, noise=0.4, launches=2))
    [figure] = [each for each in sheet.tables[0].rows[0] if each.startswith("~")]
    assert "±" not in figure
    assert any(note.startswith("~ marks") for note in sheet.notes)


def test_warnings_that_differ_in_their_figures_are_one_line():
    remarks = [[f"variation warns: the samples vary by {n}.5%; Q4_0"] for n in range(9, 24)]
    remarks[0] += ["failed: code 1"]
    remarks[1] += ["failed: code 2"]
    assert numbered_notes(remarks) == [
        "All: variation warns: the samples vary by 9.5 to 23.5%; Q4_0",
        "#1: failed: code 1",
        "#2: failed: code 2",
    ]


def test_a_wide_gap_that_the_noise_hides_is_no_tie():
    [answer] = sheet_of(result_of({"a": (50, None), "b": (40, None)}, noise=0.3)).answers
    assert answer.headline.startswith("No verdict")
    assert "--set launches=" in answer.details[0]


def test_a_tie_is_not_headlined_as_a_win():
    [answer] = sheet_of(result_of({"a": (50, None), "b": (50.2, None)}, noise=0.05)).answers
    assert answer.headline.startswith("A tie")
    assert all(name in answer.headline for name in ("#1 a", "#2 b"))


def test_the_terminal_prints_a_headline_once():
    assert for_terminal(Sheet([], [], ["note"] * 100, answers=[Answer("Won.")])).count("Won.") == 1


def command_for(kind, args=(), stated=None, place=None, env=None, **params):
    params = make_params(**params)
    result = judge(
        make_plan(params), [make_entry(decodes(2), evidence={"server_args": list(args)})]
    )
    build = result_of({"m": (50, None)}, kind=kind).environment.engines["e"]
    result.environment.engines["e"] = build
    result.manifest.update(benchmarks=[{"context": stated}], engines={"e": {"env": env or {}}})
    return "\n".join(commands.lines_for(RunCell(result, result.cells[0]), lambda _: place))


@pytest.mark.parametrize(
    ("context", "stated", "printed"),
    [(256, None, 4096), (256, 256, 4096), (16384, None, 16384), (2048, 2048, 2048)],
)
def test_a_command_has_a_usable_context_or_the_users_own(context, stated, printed):
    given = {"context": context, "slots": 4, "stated": stated}
    assert f"PARAMETER num_ctx {printed}\n" in command_for("ollama", **given)
    args = ["-c", str(4 * context), "-np", "4"]
    assert command_for("llama.cpp", args, **given) == f"llama-server -c {4 * printed} -np 4"


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_shell_finds_paths_under_the_home_folder(is_stored):
    args = ["-m", "x", "--lora", "~/it's; a/l.gguf", "--file=~/a b", "~"]
    line = command_for("llama.cpp", args, place=Path("/h/u/a b/x.gguf"), env={"L": "~/l:~/m"})
    if is_stored:
        line = Redactor(secrets=[], home="/h/u", user="", host="").data(line)
    shell = ["/bin/sh", "-c", f"printf '%s\\n' {line}"]
    assert subprocess.check_output(shell, env={"HOME": "/h/u"}, text=True).splitlines() == [
        *("env", "L=/h/u/l:/h/u/m", "llama-server", "-m", "/h/u/a b/x.gguf"),
        *("--lora", "/h/u/it's; a/l.gguf", "--file=/h/u/a b", "~"),
    ]
