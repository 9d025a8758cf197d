"""The `command` engine, and engines that their authors are still working on."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchlock.base.errors import LaunchError
from benchlock.engines import command
from benchlock.engines.process import Line, Output
from benchlock.manifest.engine import Engine
from generated import write_model
from support import STANDINS, details, lacking, outcomes, run, run_in, write_manifest

BRIEF = {"workload": "generate", "output_tokens": 20, "launches": 1, "repeats": 1, "warmup": 0}
OWN_TEXT = "$(touch gone); {model} 'quoted' \"twice\""
JSON = {"text": "text", "prompt_tokens": "usage.0", "output_tokens": "usage.1"}
JSON |= {f"{phase}_ms": f"ms.{phase}" for phase in ("load", "prefill", "decode")}
LINE = r"(?P<output_tokens>\d+) tokens in (?P<decode_ms>[\d.]+) ms"


def engine(style, *more, **keys):
    words = [sys.executable, "-S", "cli.py", style, "{output_tokens}", "{prompt}", *more]
    return {"kind": "command", "command": words, "cwd": "work", **keys}


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "work").mkdir()
    (folder / "work/old.trace").write_text("from an earlier run")
    traced = {"collect": ["*.trace"], "build": ["cp", str(STANDINS / "cli.py"), "."]}
    engines = {
        "json": engine("json", "new.trace", "{artifacts}/profile.txt", json=JSON, **traced),
        "echoes": engine("echoes"),
        "lines": engine("lines", patterns=[LINE]),
        "streams": engine("streams", streams=True),
        "whole-run": engine("whole-run"),
        "no match": engine("json", patterns=[LINE]),
        "no key": engine("json", json={"decode_ms": "ms.gone"}),
        "silent": engine("nothing"),
        "crash": engine("crash"),
    }
    result, _ = run_in(
        folder,
        BRIEF | {"prompt": "own", "engine": ["json", "echoes"]},
        BRIEF | {"prompt": "own", "engine": list(engines)[2:], "probe": False},
        models={"m": {"served_as": "built in"}},
        engines=engines,
        prompts={"own": {"text": OWN_TEXT}},
        public=["command"],
        code=1,
    )
    return folder, result, {cell.params.engine: cell for cell in result.cells}


@pytest.mark.slow
def test_figures_are_read_from_json_or_patterns(commands):
    cells = commands[2]
    means = {name: metric.mean for name, metric in cells["json"].metrics.items()}
    assert means == {"prefill_tok_s": 12 / 0.008, "decode_tok_s": 200, "load_ms": 150}
    assert (cells["json"].status, outcomes(cells["json"])["output_text"]) == ("ok", "pass")
    assert (cells["lines"].status, cells["lines"].metrics["decode_tok_s"].mean) == ("ok", 200)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no match", "nothing that the command printed matches"),
        ("no key", 'has "ms.gone"'),
        ("silent", "printed no figure"),
        ("crash", "exited with code 1: error: no such kernel"),
    ],
)
def test_no_match_is_a_failed_cell_and_never_zero(commands, name, words):
    cell = commands[2][name]
    assert (cell.status, cell.metrics, words in cell.reason) == ("failed", {}, True)


def test_loading_is_not_counted_as_generation(commands):
    timed, told = commands[2]["streams"], commands[2]["whole-run"]
    # Over the whole run, it would be under 15.
    assert 18 < timed.metrics["decode_tok_s"].mean < 28
    assert told.status == "invalid"
    assert "its rate includes the loading" in told.reason


def test_a_repeated_prompt_does_not_hide_garbage(commands):
    assert outcomes(commands[2]["echoes"])["output_text"] == "fail"


def test_the_build_runs_first_and_what_it_made_is_hashed_and_unpinned(commands):
    _, result, _ = commands
    build = result.environment.engines["json"]
    assert (
        build.binaries["cli.py"] == hashlib.sha256((STANDINS / "cli.py").read_bytes()).hexdigest()
    )
    assert (build.pinned, result.environment.runtime.name) == (False, "native")


def test_new_traces_are_collected_and_the_users_text_stays_text(commands):
    folder, _, cells = commands
    kept = [folder / "out" / name for name in cells["json"].launches[0].artifacts]
    assert sorted(path.name for path in kept) == ["new.trace", "profile.txt"]
    assert all(path.read_text().endswith(f"\n\n{OWN_TEXT}\nat ~/secret") for path in kept)
    assert not list(folder.rglob("gone"))


@pytest.mark.parametrize(
    ("printed", "number"), [("1,234.5", 1234.5), ("2e3", 2000), ("12,5", None), ("nan", None)]
)
def test_a_number_is_read_as_it_was_meant_or_not_at_all(printed, number):
    reader = Engine(kind="command", command=["x"], patterns=[r"(?P<decode_tok_s>\S+) t/s"])
    output = Output([Line(0, f"{printed} t/s", True)], [])
    if number:
        assert command.read(reader, output) == {"decode_tok_s": number}
    else:
        with pytest.raises(LaunchError, match="not a valid value"):
            command.read(reader, output)


def test_an_instrumented_program_gets_the_weights_and_a_warning(tmp_path):
    if not shutil.which("gcc"):
        lacking("an instrumented program needs gcc")
    write_model(tmp_path / "model.gguf")
    Path("e.c").write_text(
        '#include <stdio.h>\nint main(int n, char **words) { FILE *f = fopen(words[1], "r");'
        ' printf("{\\"decode_tok_s\\": %d}", fgetc(f)); }'
    )
    subprocess.run(["gcc", "-pg", "-o", "e", "e.c"], check=True)
    result, _ = run_in(
        tmp_path,
        {"workload": "decode", "launches": 1, "repeats": 1, "depth": [0, 8]},
        models={"m": {"path": "model.gguf"}},
        engines={"e": {"kind": "command", "command": ["./e", "{model}"]}},
        code=0,
    )
    cell, deep = result.cells
    assert cell.metrics["decode_tok_s"].mean == ord("G")
    assert "profile counters" in details(cell)["release_build"]
    assert [Path(name).name for name in cell.launches[0].artifacts] == ["gmon.out"]
    assert outcomes(cell)["counts_confirmed"] == "warn"
    assert deep.reason == "the command takes no {depth}"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": ["./gone"]}, "there is no program"),
        ({"command": ["true"], "cwd": "gone"}, "is not a folder"),
        ({"command": ["true"], "build": ["false"]}, "its build failed"),
    ],
)
def test_a_wrong_program_stops_the_run_before_it_begins(keys, message):
    name = write_manifest(BRIEF, engine={"kind": "command"} | keys, model={"served_as": "x"})
    assert message in run("run", name, "--out", "out", code=2).stderr
    assert not Path("out").exists()
