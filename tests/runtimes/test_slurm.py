"""Real jobs on a real Slurm."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import benchlock
import clusters
from benchlock.builds import steps
from support import ONCE, new_key, paced, run, start, wait_until, write_manifest

RUN = ("run", "mine.toml", "--runtime", "slurm", "--out", "out")
SERVED = {"served_as": "any"}


@pytest.fixture(scope="module")
def configuration(tmp_path_factory):
    with clusters.slurm(tmp_path_factory.mktemp("slurm")) as file:
        yield file


@pytest.fixture(autouse=True)
def _on_the_cluster(configuration, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", configuration)
    yield
    if ids := queue().split():
        subprocess.run(["scancel", *ids], check=True)
    wait_until(lambda: not queue())


def queue(*words):
    return run("--noheader", "--format=%i", *words, program=["squeue"]).stdout


def hanging():
    """A run of four launches, whose third waits while the returned file exists."""
    write_manifest(ONCE | {"launches": 4}, model=SERVED, engine=paced(HANG=3))
    Path("counter.hang").touch()
    return Path("counter.hang")


def is_in_the_third_launch():
    return Path("counter").exists() and Path("counter").stat().st_size == 3


def assert_whole():
    [cell] = benchlock.load("out").cells
    assert (cell.status, [sample.launch for sample in cell.samples]) == ("ok", [0, 1, 2, 3])


@pytest.mark.slow
def test_a_real_engine_runs_as_a_job_to_a_signed_and_valid_result(real_llama, model):
    brief = {"workload": "decode", "output_tokens": 4, "launches": 2, "probe": False}
    write_manifest(brief, engine=real_llama)
    options = ("--partition", "main", "--time-limit", "5", "--key", new_key("key"))
    assert json.loads(run(*RUN, *options, "--dry-run", "--json").stdout)["runtime"] == "slurm"
    done = run(*RUN, *options)
    assert "[2/2]" in done.stderr
    assert "native runtime under Slurm" in done.stdout
    assert "a valid result" in run("validate", "out").stdout
    run("verify", "out.tar.gz", "--signers", "key.pub")
    assert "Invalid partition" in run(*RUN[:-2], "--partition", "mian", code=2).stderr


@pytest.mark.slow
def test_each_card_gets_a_job_and_only_its_own_card(nvidia, standin_llama, model, empty_cache):
    nvidia("p40", "3090ti")
    write_manifest(
        {"workload": "decode", "launches": 1, "repeats": 8}, engine=standin_llama(REPEAT_S=0.04)
    )
    run(*RUN, "--gres", "gpu:3090ti:1", "--gres", "gpu:p40:1")
    for card in ("3090ti", "p40"):
        result = benchlock.load(f"out/gpu-{card}-1")
        assert (result.environment.hardware.name, len(result.environment.hardware.gpus)) == (
            card,
            1,
        )
        assert result.cells[0].params.threads <= 2
    assert "gpu-3090ti-1" in Path("out/comparison.md").read_text()


@pytest.mark.slow
def test_an_ab_runs_as_a_job():
    write_manifest(ONCE, model=SERVED, engine=paced())
    run("ab", *RUN[1:], "--head", "set:engines.e.env.SPEED=110")
    assert benchlock.load("out").comparison.cells[0].verdict == "faster"


@pytest.mark.slow
def test_ctrl_c_cancels_the_job():
    flag = hanging()
    with start(*RUN) as process:
        wait_until(is_in_the_third_launch)
        job = queue().strip()
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    wait_until(lambda: job in queue("--states=CANCELLED").split() and not queue())
    flag.unlink()
    run(*RUN, "--resume")
    assert_whole()


@pytest.mark.slow
def test_a_job_outlives_a_lost_login_and_is_followed_again():
    flag = hanging()
    with start(*RUN) as process:
        wait_until(is_in_the_third_launch)
        process.kill()
    job = queue().strip()
    with start(*RUN, "--resume") as again:
        assert f"Following job {job}" in next(
            e for e in map(bytes.decode, again.stderr) if "job" in e
        )
        flag.unlink()
        again.communicate()
    assert (again.returncode, Path("counter").stat().st_size) == (0, 4)
    assert_whole()


@pytest.mark.slow
@pytest.mark.parametrize("state", ["PREEMPTED", "TIMEOUT"])
def test_a_job_that_slurm_ends_goes_on_from_its_journal(state):
    flag = hanging()
    with start(*RUN, "--time-limit=10") as process:
        wait_until(is_in_the_third_launch)
        job, kept = queue().strip(), {p: p.read_bytes() for p in Path("out").glob("journal/*")}
        if state == "TIMEOUT":
            run("update", f"JobId={job}", "EndTime=now+2", program=["scontrol"])
        else:
            urgent = ("--partition=urgent", "--exclusive", f"--output={os.devnull}", "--wrap=true")
            run(*urgent, program=["sbatch"])
        wait_until(lambda: job not in queue().split(), seconds=150)
        flag.unlink()
        said = process.communicate()[1].decode()
    assert f"Job {job} ended as {state}" in said
    assert process.returncode == 0
    assert all(path.read_bytes() == data for path, data in kept.items())
    assert_whole()


@pytest.mark.builds
def test_the_image_runs_under_apptainer(docker, model, monkeypatch):
    apptainer = steps.installed("apptainer") / "bin"
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{apptainer}")
    # As it runs for a cluster's users, who are not root.
    monkeypatch.setenv("APPTAINER_USERNS", "1")
    tag = run("build", "cpu", "--engine", "llama.cpp").stdout.strip()
    subprocess.run(["docker", "save", "--output", "image.tar", tag], check=True)
    write_manifest({"workload": "decode", "output_tokens": 4, "threads": 1, "probe": False})
    out = "a run, é: 1"
    run(*RUN[:-1], out, "--image", "docker-archive:image.tar")
    environment = benchlock.load(out).environment
    assert (environment.runtime.name, environment.runtime.scheduler) == ("apptainer", "slurm")
    assert environment.stack == docker.record(tag).stack
