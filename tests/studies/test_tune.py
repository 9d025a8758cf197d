"""`benchlock tune`, on a command that claims its speed, and on a real llama.cpp."""

import json
import signal
import sys
from pathlib import Path

import pytest

import benchlock
from benchlock.bundle import archive, study_contents
from benchlock.records.result import Check
from benchlock.report.study import sheet_of
from generated import TOY, write_model
from support import ONCE, STANDINS, new_key, run, signed_again, start, wait_until, write_manifest

GRID = {"threads": [2, 4, 6, 8], "ubatch": [256, 1024, 2048]}
CPU = ("--hardware", "cpu", "--runtime", "native")


def manifest(folder=Path(), grid=GRID, **env):
    command = [sys.executable, "-S", str(STANDINS / "tunable.py"), "{threads}", "{ubatch}"]
    variables = {"COUNTER": str((folder / "counter").absolute())} | env
    engine = {"kind": "command", "command": command, "env": variables}
    name = folder / "mine.toml"
    return write_manifest(ONCE | grid, model={"served_as": "m"}, engine=engine, name=name)


def study_in(folder):
    return json.loads(Path(folder, "study.json").read_text())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A study that was killed in its second round, resumed and signed."""
    folder = tmp_path_factory.mktemp("tuned")
    words = ("tune", manifest(folder, HANG="6"), *CPU, "--out", folder / "out")
    (folder / "counter.hang").touch()
    with start(*words) as process:
        wait_until(
            lambda: (folder / "counter").exists() and (folder / "counter").stat().st_size > 5
        )
        process.send_signal(signal.SIGKILL)
    (folder / "counter.hang").unlink()
    assert "--resume" in run("show", folder / "out").stdout
    assert (
        "no finished" in run("sign", folder / "out", "--key", new_key(folder / "k"), code=2).stderr
    )
    before = {path: path.read_bytes() for path in folder.glob("out/*/journal/*")}
    done = run(*words, "--resume", "--key", folder / "k", "--json")
    assert before
    assert all(path.read_bytes() == content for path, content in before.items())
    return folder, done


@pytest.mark.slow
def test_it_finds_the_best_that_fits_and_reports_only_the_fresh_pairs(tuned):
    folder, done = tuned
    study = json.loads(done.stdout)
    answer, last = study["answer"], benchlock.load(folder / "out" / study["rounds"][-1])
    assert study == study_in(folder / "out")
    assert (study["kind"], study["status"], answer["verdict"]) == ("tune", "answered", "faster")
    assert answer["settings"] == {"threads": 6, "ubatch": 1024}
    assert answer["change_percent"] == last.comparison.cells[0].change_percent
    assert last.cells[0].params.ubatch == 512
    assert "left" in done.stderr
    assert "did not fit in memory" in run("show", folder / "out").stdout


@pytest.mark.slow
def test_a_study_is_shown_reported_and_verified_from_its_bundle(tuned):
    folder, _ = tuned
    bundle = folder / "out.tar.gz"
    assert "the answer from the rounds" in " ".join(
        run("verify", bundle, "--signers", folder / "k.pub").stdout.split()
    )
    assert "threads=6, ubatch=1024" in run("show", bundle, "--format", "md").stdout
    assert "a valid study" in run("validate", bundle).stdout
    run("report", bundle, "--out", "report.html")
    assert "over the defaults" in Path("report.html").read_text()
    assert "is a study" in run("reproduce", bundle, code=2).stderr


@pytest.mark.parametrize(
    "change",
    [
        lambda study: study["answer"].update(change_percent=99.0),
        lambda study: study["answer"]["settings"].update(threads=8),
        lambda study: study["answer"].update(command="rm -r ~"),
        lambda study: study["asked"][-1].update(candidates=[0]),
        lambda study: study["asked"][-1].update(candidates=[999]),
    ],
)
@pytest.mark.slow
def test_an_answer_that_the_rounds_do_not_give_is_tampering(tuned, change):
    folder, _ = tuned
    members = archive.unpacked(folder / "out.tar.gz")
    change(study := json.loads(members["study.json"]))
    members["study.json"] = json.dumps(study).encode()
    Path("b.tar.gz").write_bytes(signed_again(members, folder / "k"))
    assert "tampered" in run("verify", "b.tar.gz", "--signers", folder / "k.pub", code=1).stdout


def sheet_with(tuned, change):
    whole = study_contents.stated(archive.unpacked(tuned[0] / "out.tar.gz"))
    kept = change(list(zip(whole.study.rounds, whole.study.asked, whole.results, strict=True)))
    names, asked, results = map(list, zip(*kept, strict=True))
    study = whole.study.model_copy(update={"rounds": names, "asked": asked})
    return sheet_of(study_contents.StudyResults(study, results))


@pytest.mark.slow
def test_a_study_shows_the_warnings_of_its_confirmation_only(tuned):
    def warned(rounds):
        for name, _, result in rounds:
            result.cells[0].checks.append(Check(name=f"c-{name}", outcome="warn", detail="cut"))
        return rounds

    last = study_in(tuned[0] / "out")["rounds"][-1]
    notes = [note for note in sheet_with(tuned, warned).notes if "warns: cut" in note]
    assert notes == [f"{last}: c-{last} warns: cut"]


@pytest.mark.slow
def test_a_search_that_was_cut_short_says_so(tuned):
    def cut(rounds):
        first = rounds[1][1].model_copy(update={"candidates": rounds[1][1].candidates[:1]})
        return [rounds[0], (rounds[1][0], first, rounds[1][2]), rounds[-1]]

    assert "--budget" in sheet_with(tuned, cut).answers[0].details[-1]
    assert "--budget" not in sheet_with(tuned, list).answers[0].details[-1]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (("--goal", "prefill"), "question changed"),
        (("--set", 'engines.e.env.FLAT="1"'), "engine or server changed"),
    ],
)
@pytest.mark.slow
def test_another_question_or_engine_is_not_resumed(tuned, change, said):
    folder, _ = tuned
    words = ("tune", folder / "mine.toml", *CPU, "--out", folder / "out", "--resume")
    launches = (folder / "counter").read_text()
    assert said in run(*words, *change, code=2).stderr
    assert (folder / "counter").read_text() == launches


@pytest.mark.slow
@pytest.mark.parametrize(("file", "said"), [("engine", "build changed"), ("m.gguf", "weights")])
def test_another_program_or_other_weights_are_refused_before_any_launch(file, said):
    script = f'#!/bin/sh\nexec "{sys.executable}" -S "{STANDINS / "tunable.py"}" "$@"\n'
    Path("engine").write_text(script)
    Path("engine").chmod(0o755)
    write_model(Path("m.gguf"), TOY)
    command = ["./engine", "{threads}", "{ubatch}", "{model}"]
    engine = {"kind": "command", "command": command, "env": {"COUNTER": f"{Path.cwd()}/counter"}}
    name = write_manifest(ONCE | GRID, model={"path": "m.gguf"}, engine=engine)
    run("tune", name, *CPU, "--out", "out", "--budget", "0.01s", code=1)
    with Path(file).open("ab") as changed:
        changed.write(b"\n")
    assert said in run("tune", name, *CPU, "--out", "out", "--resume", code=2).stderr
    assert Path("counter").read_text() == "x"


@pytest.mark.slow
def test_a_round_that_overruns_the_budget_is_stopped_and_run_again_on_resume():
    words = ("tune", manifest(grid={"threads": [2, 6]}, HANG="3"), *CPU, "--out", "out", "--json")
    Path("counter.hang").touch()
    # The launches hang, so only the budget can end this command.
    stopped = json.loads(run(*words, "--budget", "20s", code=1).stdout)
    assert "--resume --budget" in stopped["reason"]
    assert [path.name for path in Path("out").glob("round-*")] == stopped["rounds"]
    Path("counter.hang").unlink()
    assert json.loads(run(*words, "--resume").stdout)["answer"]["settings"] == {"threads": 6}


@pytest.mark.slow
def test_the_goal_decides_and_equal_settings_leave_the_defaults():
    name = manifest(grid={"threads": [1, 64]}, FLAT="1")
    assert "No gain over the defaults" in run("tune", name, *CPU).stdout
    done = run("tune", name, *CPU, "--goal", "prefill", "--out", "prefill", "--json")
    assert json.loads(done.stdout)["answer"]["settings"] == {"threads": 1}


def test_where_the_defaults_do_not_fit_there_is_a_winner_and_no_gain():
    done = run("tune", manifest(grid={"ubatch": [128, 1024]}, FITS="256"), *CPU, "--json")
    answer = json.loads(done.stdout)["answer"]
    assert (answer["settings"], answer["change_percent"]) == ({"ubatch": 128}, None)


@pytest.mark.slow
def test_too_short_a_budget_is_inconclusive_and_a_bare_number_is_no_budget():
    assert (
        "budget is too short" in run("tune", manifest(), *CPU, "--budget", "0.01s", code=1).stdout
    )
    assert "with its unit" in run("tune", manifest(), *CPU, "--budget", "20", code=2).stderr


@pytest.mark.slow
def test_where_nothing_runs_there_is_no_answer():
    name = manifest(grid={"ubatch": [128, 1024]}, FITS="1")
    study = json.loads(run("tune", name, *CPU, "--json", code=1).stdout)
    assert (study["status"], study["answer"]) == ("inconclusive", None)


@pytest.mark.slow
def test_a_cache_that_rounds_is_tried_only_within_max_kld():
    write_model(Path("model.gguf"), TOY)
    caches = {"cache_type_v": ["f16", "q8_0", "q4_0"], "threads": 1, "probe": False}
    name = write_manifest({"workload": "decode", "output_tokens": 4, "repeats": 1} | caches)
    words = ("tune", name, *CPU, "--prebuilt")
    assert "only with --max-kld" in run(*words, "--dry-run").stderr
    run(*words, "--max-kld", "0", "--out", "out")
    study = study_in("out")
    quality, *others = (benchlock.load(f"out/{each}") for each in study["rounds"])
    lossy = {c.params.cache_type_v for c in quality.cells if c.metrics["kld"].mean > 0}
    assert "q4_0" in lossy
    assert not lossy & {cell.params.cache_type_v for each in others for cell in each.cells}
    assert study["answer"]["command"].startswith("llama-server -m ")
