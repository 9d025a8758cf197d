"""`benchlock bisect`, with real git, on an engine that has its own build."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

import benchlock
from benchlock.bundle import archive
from support import ONCE, STANDINS, lacking, new_key, run, start, wait_until, write_manifest

CPU = ("--hardware", "cpu")
ENGINE = """\
import json, os, random
print(json.dumps({"decode_tok_s": %s * random.uniform(0.999, 1.001)}))
"""


def git(*words):
    names = ("-c", "user.name=n", "-c", "user.email=n@invalid")
    return run("-C", "repo", *names, *words, program=["git"]).stdout.strip()


def history(speeds):
    """A commit for each speed, of which None does not build."""
    Path("repo/engine").mkdir(parents=True)
    git("init")
    commits = []
    for number, speed in enumerate(speeds):
        Path("repo/engine/source.py").write_text(ENGINE % speed if speed else "not python")
        git("add", ".")
        git("commit", "--allow-empty", "-m", f"change {number}")
        commits.append(git("rev-parse", "HEAD"))
    return commits


def words(commits, cwd="repo/engine"):
    python = [sys.executable, "-S"]
    build = ["sh", "-c", "grep -q json source.py && cp source.py built.py"]
    engine = {"kind": "command", "cwd": cwd, "build": build, "command": [*python, "built.py"]}
    name = write_manifest(ONCE, model={"served_as": "m"}, engine=engine)
    return ("bisect", name, *CPU, "--repo", "repo", "--good", commits[0], "--bad", commits[-1])


def state():
    return {path: path.read_bytes() for path in Path("repo").rglob("*") if path.is_file()}


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.slow
def test_it_skips_a_commit_survives_a_kill_and_leaves_the_checkout_alone():
    commits = history([100, 100, 100, None, 100, 90, 90])
    Path("repo/engine/source.py").write_text("uncommitted work")
    before, command = state(), (*words(commits), "--out", "out")
    with start(*command) as process:
        wait_until(Path("out/round-002/journal/000003.json").exists)
        process.send_signal(signal.SIGKILL)
    assert list(json.loads(Path("out/study.json").read_text())["unbuilt"]) == [commits[3]]
    done = run(*command, "--resume", "--key", new_key("key"))
    study = json.loads(Path("out/study.json").read_text())
    assert (study["status"], study["answer"]["commit"]) == ("answered", commits[5])
    assert study["answer"]["change_percent"] == pytest.approx(-10, abs=0.3)
    [confirming] = (n for n, step in enumerate(study["asked"]) if step["commits"] == [4, 5])
    [change] = benchlock.load(f"out/{study['rounds'][confirming]}").ab.cells
    assert study["answer"]["ci_percent"] == pytest.approx(change.ci_percent)
    assert "change 5" not in run("show", "out", "--format", "md").stdout
    assert not any(b"change 5" in data for data in archive.unpacked(Path("out.tar.gz")).values())
    assert f"{commits[5][:12]} change 5: -" in done.stdout
    assert state() == before
    run("verify", "out.tar.gz", "--signers", "key.pub")


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
def test_a_gain_beside_a_commit_that_does_not_build_is_a_range():
    commits = history([100, None, 120])
    answer = json.loads(run(*words(commits[::-1]), "--json").stdout)["answer"]
    assert (answer["commit"], answer["commits"]) == (None, commits[1:])
    assert answer["change_percent"] == pytest.approx(20, abs=0.3)


@pytest.mark.usefixtures("empty_cache", "model")
@pytest.mark.slow
def test_a_commit_that_computes_wrongly_is_skipped():
    if not shutil.which("gcc"):
        lacking("the stand-in for llama.cpp needs gcc")
    kernel = shutil.copytree(STANDINS / "tiny_llama", Path("repo")) / "ggml/kernel.c"
    sound, commits = kernel.read_text(), []
    git("init")
    for text in (sound, sound.replace("10.0", "12.0"), sound.replace("1000000", "1250000")):
        kernel.write_text(text)
        git("add", ".")
        git("commit", "-m", "change")
        commits.append(git("rev-parse", "HEAD"))
    build = "gcc -DSLOWER=1 main.c ggml/kernel.c -o llama-bench && cp llama-bench llama-perplexity"
    engine = {"kind": "llama.cpp", "cwd": "repo", "path": "repo", "build": ["sh", "-c", build]}
    name = write_manifest({"workload": "decode"}, engine=engine)
    ends = ("--good", commits[0], "--bad", commits[2])
    done = run("bisect", name, *CPU, "--repo", "repo", *ends, "--budget", "30s", "--out", "out")
    assert f"Skipped commit {commits[1][:12]}: invalid: the perplexity is 12" in done.stdout
    assert json.loads(Path("out/study.json").read_text())["answer"]["commits"] == commits[1:]


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.slow
def test_what_cannot_be_bisected_is_said():
    commits = history([100, 100, None])
    same = run(*words(commits[:2]), "--budget", "0.1s", code=1)
    assert "the two ends are not shown to differ" in same.stdout
    assert f"At {commits[2][:12]}" in run(*words(commits), "--out", "o", code=2).stderr
    assert "outside" in run(*words(commits, cwd="."), code=2).stderr
    assert 'no commit "nope"' in run(*words(["nope", "HEAD"]), code=2).stderr
