"""What earlier releases stored still opens, verifies and gives the same figures.

The files are in stored/. These tests use only the command line and `import benchlock`.
"""

import csv
import io
import json
import math
import shutil
import subprocess
import sys
import tarfile
import tomllib
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import typer

import benchlock
from benchlock.cli.main import app

STORED = Path(__file__).with_name("stored")
BUNDLES = "served toy invalid nvml two-cards amdgpu pytorch ab reproduction".split()
BUNDLES += [f"method-3/{name}" for name in ("added", "paired", "repeated", "conversation")]
FINISHED = [*BUNDLES, "import"]
ON_THE_CPU = ("--hardware", "cpu", "--runtime", "native")
COMMANDS = typer.main.get_command(app)
ABSENT = "(absent)"
# These may be reworded without a new method.
PROSE = {"detail", "reason", "refused", "differs"}

# Where today's method is meant to differ from the release's, each under a comment that says why.
# A key is a place as a failure prints it, and may hold *. Its value is today's figure, ABSENT, or
# ... for any. An unlisted difference fails, and so does an entry that matches none.
CORRECTIONS = {
    # Unlike engines are compared by the client's clock, and the result says so.
    "served: cells.generate-*.metrics.client_prefill_tok_s.*": ...,
    "served: cells.generate-bc4990d401.baseline.differs*": ...,
    "served: cells.generate-bc4990d401.baseline.ratios.decode_tok_s.ratio": 0.1775542685951691,
    "served: cells.generate-bc4990d401.baseline.ratios.prefill_tok_s.ratio": 0.9159934935281668,
    "served: cells.generate-bc4990d401.baseline.ratios.decode_tok_s.ci95.*": ...,
    "served: cells.generate-bc4990d401.baseline.ratios.prefill_tok_s.ci95.*": ...,
    # A reproduction says how near it came, and what limited it.
    **{
        f"reproduction: comparison.cells.*.{name}*": ...
        for name in ("within_percent", "supported_percent", "drift_percent", "launches")
    },
    # A reproduction's interval allows for drift that its runs cannot show, and it compares ratios.
    "reproduction: comparison.cells.3.verdict": "inconclusive",
    "method-3/repeated: comparison.cells.0.verdict": "inconclusive",
    **{
        f"reproduction: comparison.cells.*.{name}*": ...
        for name in ("ci_percent", "more_launches", "allowance", "runs_over_time", "relative")
    },
    **{
        f"method-3/repeated: comparison.cells.0.{name}*": ...
        for name in ("ci_percent", "within", "supported", "allowance", "runs_over_time")
    },
    # An A/B calls a side faster or slower at the 2% level, no longer at 5%.
    "reproduction: comparison.ab.cells.1.verdict": "inconclusive",
    # Cards that split the layers take turns, so their bandwidths do not add up.
    "two-cards: cells.*.metrics.mbu.mean": 0.413739117837286,
    # The share of the bandwidth counts the KV cache too.
    "nvml: cells.*.metrics.mbu.mean": 0.14063233071541253,
    "amdgpu: cells.*.metrics.mbu.mean": 0.554151150036639,
    **{f"{run}: cells.*.metrics.mbu.*": ... for run in ("two-cards", "invalid", "nvml", "amdgpu")},
}


def command(*words, code=0):
    """Its stdout. It runs in this process, since a new one is slow to start."""
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as ending:
        COMMANDS.main([str(word) for word in words], "benchlock")
    assert code in (None, ending.value.code), printed.getvalue()
    return printed.getvalue()


def program(*words, code=0):
    """In a process of its own. With `code=None`, it may end as it likes."""
    words = [sys.executable, "-m", "benchlock", *map(str, words)]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert code in (None, done.returncode), done.stdout + done.stderr
    return done


def key_of(name):
    return (STORED / name).with_name("key.pub")


def unpacked(name, into=Path()):
    with tarfile.open(STORED / f"{name}.tar.gz") as archive:
        archive.extractall(into / name, filter="data")
    return into / name


def forms(name):
    """Each way in which a user may hold this run."""
    folder = unpacked(name)
    return [
        folder,
        folder / "result.json",
        *([STORED / f"{name}.tar.gz"] if name in BUNDLES else []),
    ]


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def leaves(value, at=""):
    """Each value by its place. Cells go by their ids and checks by their names."""
    if isinstance(value, list) and value:
        name = {"cells": "id", "checks": "name"}.get(at.rpartition(".")[2])
        value = {each.get(name, index) if name else index: each for index, each in enumerate(value)}
    if not isinstance(value, dict):
        return {at: value}
    return {
        place: leaf
        for key, each in value.items()
        for place, leaf in leaves(each, f"{at}.{key}" if at else key).items()
    }


def same(one, other):
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-9)
    return one == other


def lost(then, now):
    """What `now` lacks of `then`, or has otherwise. It may have more."""
    found = leaves(now)
    return {
        place: (value, found.get(place, ABSENT))
        for place, value in leaves(then).items()
        if not same(value, found.get(place, ABSENT))
    }


def is_prose(place):
    parts = place.split(".")
    return not PROSE.isdisjoint(parts) or parts[-2:-1] == ["unknown"]


def figures(result):
    """Return every value by its place, keeping of a text only the fact that there is one."""
    data = result.model_dump(mode="json", exclude={"method", "benchlock_version"})
    return {
        place: "(some words)" if is_prose(place) and isinstance(value, str) else value
        for place, value in leaves(data).items()
    }


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    """By run and place: the release's value and today's, wherever they differ."""
    found = {}
    for name in BUNDLES:
        folder = unpacked(name, tmp_path_factory.mktemp("judged"))
        then = figures(benchlock.Result.model_validate(read(folder / "result.json")))
        (folder / "result.json").unlink()
        now = figures(benchlock.load(folder))
        pairs = {at: (then.get(at, ABSENT), now.get(at, ABSENT)) for at in then | now}
        found[name] = {f"{name}: {at}": pair for at, pair in pairs.items() if not same(*pair)}
    return found


def is_listed(place, value):
    listed = [due for at, due in CORRECTIONS.items() if fnmatchcase(place, at)]
    return bool(listed) and all(due is ... or same(due, value) for due in listed)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_journal_is_judged_as_it_was_but_for_the_listed_corrections(name, changes):
    unlisted = [
        f"{place} was {then!r} and is {now!r}"
        for place, (then, now) in changes[name].items()
        if not is_listed(place, now)
    ]
    assert not unlisted, "\n".join(["Fix these, or list them in CORRECTIONS:", *unlisted])


def test_each_listed_correction_is_made(changes):
    places = [place for each in changes.values() for place in each]
    assert [at for at in CORRECTIONS if not any(fnmatchcase(each, at) for each in places)] == []


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_verifies_and_is_said_to_be_corrected_only_if_it_is(name, changes):
    bundle = STORED / f"{name}.tar.gz"
    found = json.loads(command("verify", bundle, "--signers", key_of(name), "--json"))
    assert found["verdict"] == "trusted"
    assert bool(found["corrections"]) == bool(changes[name]), found["corrections"]


@pytest.mark.parametrize("name", FINISHED)
def test_a_result_opens_with_every_value_that_it_had_or_its_correction(name, changes):
    paths = forms(name)
    stored = read(paths[1])
    result = benchlock.load(paths[0])
    shown = json.loads(command("show", paths[-1], "--format", "json"))
    assert shown == result.model_dump(mode="json")
    gone = set(lost(stored, shown))
    if corrected := changes.get(name):
        gone = {
            at for at in gone - {"method"} if not is_prose(at) and f"{name}: {at}" not in corrected
        }
    assert not gone
    for path in paths:
        assert benchlock.load(path) == result
        assert f"with {len(stored['cells'])} test" in command("validate", path)


@pytest.mark.parametrize("name", FINISHED)
def test_a_result_is_shown_in_every_format_and_reported(name):
    folder, *_, last = forms(name)
    cells = benchlock.load(folder).model_dump(mode="json")["cells"]
    rows = list(csv.DictReader(io.StringIO(command("show", last, "--format", "csv"))))
    assert {(row["cell"], row["status"]) for row in rows} == {(c["id"], c["status"]) for c in cells}
    means = {(row["cell"], row["metric"]): float(row["mean"]) for row in rows if row["mean"]}
    assert means == {(c["id"], key): m["mean"] for c in cells for key, m in c["metrics"].items()}

    first = next(cell for cell in cells if cell["status"] == "ok")
    command("report", last, "--signers", key_of(name), "--out", "report.html")
    texts = [command("show", last, "--format", each) for each in ("table", "md")]
    for text in (*texts, Path("report.html").read_text(encoding="utf-8")):
        assert any(shows(text, metric["mean"]) for metric in main_metrics(first))
    if first["params"]["workload"] in ("prefill", "decode"):
        board = command("show", last, "--format", "scoreboard")
        assert any(shows(board, metric["mean"]) for metric in main_metrics(first))


def main_metrics(cell):
    return [metric for name, metric in cell["metrics"].items() if name.endswith("_tok_s")]


def shows(text, figure):
    return any(f"{figure:.{digits}f}" in text.replace(",", "") for digits in (0, 1, 2))


def test_a_run_folder_is_signed_into_a_bundle_that_verifies():
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "mine"], check=True)
    command("sign", unpacked("nvml"), "--key", "mine", "--out", "again.tar.gz")
    found = json.loads(command("verify", "again.tar.gz", "--signers", "mine.pub", "--json"))
    assert found["verdict"] == "trusted"


def test_the_same_input_is_imported_to_the_same_cells():
    folder = unpacked("import")
    again = json.loads(command("import", folder / "bench.json", "--out", "again", "--json"))
    stored = read(folder / "result.json")
    for key in ("id", "params", "status", "metrics"):
        assert lost([c[key] for c in stored["cells"]], [c[key] for c in again["cells"]]) == {}


@pytest.fixture
def unfinished(monkeypatch):
    """Its folder is the current one, and its stand-in for /proc names the processor and kernel."""
    monkeypatch.chdir(unpacked("unfinished"))
    monkeypatch.setenv("BENCHLOCK_SYSROOT", str(Path("root").absolute()))


@pytest.mark.usefixtures("unfinished")
def test_an_unfinished_run_opens_and_resumes_without_repeating_a_launch():
    assert "an unfinished run" in command("validate", "run")
    assert "--resume" in command("show", "run")
    before = benchlock.load("run")
    assert [cell.status for cell in before.cells] == ["failed", "failed", "failed", "skipped"]

    program("run", "unfinished.toml", "--out", "run", "--resume", *ON_THE_CPU)
    after = benchlock.load("run")
    assert (after.run_id, after.good) == (before.run_id, True)
    assert [len(cell.launches) for cell in after.cells] == [3, 3, 3, 0]
    assert [cell.status for cell in after.cells] == ["ok", "ok", "ok", "skipped"]
    for old, new in zip(before.cells, after.cells, strict=True):
        assert new.samples[: len(old.samples)] == old.samples


@pytest.mark.usefixtures("unfinished")
@pytest.mark.parametrize("name", ["toy", "ab", "reproduction"])
def test_a_reproduction_plans_the_bundles_sound_cells(name):
    bundle = shutil.copy(STORED / f"{name}.tar.gz", ".")
    stored = read(unpacked(name) / "result.json")
    # Its own build of llama.cpp is looked for beside it, and is not run.
    Path("llama").symlink_to("bin")
    trusting = ("--signers", STORED / "key.pub", "--trust")
    plan = json.loads(
        command("reproduce", bundle, *trusting, "--search", ".", "--dry-run", "--json")
    )
    sound = {cell["id"]: cell["params"] for cell in stored["cells"] if cell["status"] == "ok"}
    planned = {cell["id"]: cell["params"] for cell in plan["cells"] if not cell["skipped"]}
    assert planned.keys() == sound.keys()
    assert lost(sound, planned) == {}


@pytest.fixture
def everything(unfinished):
    for path in STORED.glob("everything.*"):
        shutil.copy(path, ".")
    Path("prompt.txt").write_text("Tell a long story about a lighthouse.\n")


# All but the server that already runs.
ENGINES = "llama,own,ollama,torch,apr,realizar,started,prints,streams"
PLANNING = ("--model", "model.gguf", "--only", f"engine={ENGINES}", "--set", "threads=2")


@pytest.mark.usefixtures("everything")
def test_a_manifest_with_every_key_gives_the_cells_that_it_gave():
    assert "a valid manifest" in command("validate", "everything.toml")
    plan = command("run", "everything.toml", *PLANNING, *ON_THE_CPU, "--dry-run", "--json")
    planned = {cell["id"]: cell["params"] for cell in json.loads(plan)["cells"]}
    stored = read("everything.json")
    assert list(planned) == list(stored)
    assert lost(stored, planned) == {}


@pytest.mark.usefixtures("everything")
def test_a_lock_opens_and_is_obeyed():
    locked = tomllib.loads(Path("everything.lock").read_text())["models"]
    assert f"of {len(locked)} models" in command("validate", "everything.lock")
    with Path("model.gguf").open("ab") as weights:
        weights.write(bytes(32))
    one = ("--only", "engine=llama", "--only", "model=local", "--set", "engines.llama.path=bin")
    done = program("run", "everything.toml", *one, *ON_THE_CPU, code=2)
    assert locked["path:model.gguf"]["sha256"][:12] in done.stderr
