"""A real sshd in front of the real Docker engine, as two hosts."""

import json
import os
import signal
from pathlib import Path

import pytest

import benchlock
import clusters
from benchlock.base.files import sha256_of_file
from benchlock.runtimes.remote import VOLUME
from generated import write_model
from support import new_key, run, start, wait_until, write_manifest

pytestmark = pytest.mark.image
RUN = ("run", "mine.toml", "--out", "out")
CELLS = {"workload": "decode", "output_tokens": [600, 700], "threads": 1, "probe": False}
CELLS |= {"launches": 3, "repeats": 2}


@pytest.fixture
def cable(docker, tmp_path_factory, tmp_path, monkeypatch):
    # Weights that no earlier test has sent.
    model = write_model(tmp_path / "model.gguf", seed=hash(tmp_path) % 2**32)
    write_manifest(CELLS)
    with clusters.ssh_hosts(tmp_path_factory.mktemp("ssh")) as (cable, path):
        monkeypatch.setenv("PATH", path)
        yield cable
    in_store(docker, f"rm -f {sha256_of_file(model)}*")


def in_store(docker, script):
    image = docker.client.images.list("benchlock-stage")[0].id
    options = {"volumes": [f"{VOLUME}:/models"], "working_dir": "/models", "remove": True}
    docker.client.containers.run(image, [script], entrypoint=["sh", "-c"], **options)


def left_of(docker, host):
    plan = Path("out", host, "plan.json")
    name = plan.exists() and f"benchlock-{json.loads(plan.read_text())['run_id']}"
    return (
        docker.client.containers.list(all=True, filters={"name": name}, ignore_removed=True)
        if name
        else []
    )


def has_launched(docker, host):
    return any(
        b"samples" in each.logs() for each in left_of(docker, host) if each.status == "running"
    )


def assert_whole(host):
    for cell in benchlock.load(f"out/{host}").cells:
        measured = [(s.launch, s.repeat) for s in cell.samples if not s.warmup]
        assert measured == [(launch, repeat) for launch in range(3) for repeat in range(2)]
        assert (cell.status, len(cell.launches)) == ("ok", 3)
        assert all(Path("out", host, each.log).exists() for each in cell.launches)


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_host_that_is_cut_off_loses_and_doubles_no_sample(docker, cable, goes_on):
    words = (*RUN, "--host", "ssh://a", "--host", "ssh://b")
    with start(*words) as process:
        wait_until(lambda: process.poll() is not None or has_launched(docker, "b"), seconds=3000)
        cable.cut()
        [container] = left_of(docker, "b")
        if not goes_on:
            container.kill()
        said = process.communicate()[1].decode()
    assert (process.returncode, "b: The connection dropped" in said) == (1, True), said
    assert_whole("a")
    container.wait()
    there = container.logs().count(b"samples")
    assert (there == 6) == goes_on
    assert "does not answer" in run(*words, "--resume", code=1).stderr

    cable.is_cut = False
    done = run(*words, "--resume", "--key", new_key("key"), env={"COLUMNS": "200"})
    print(done.stderr, done.stdout)
    assert_whole("b")
    assert ("Running" in done.stderr, "Sending" in done.stderr) == (not goes_on, False)
    assert not left_of(docker, "a") + left_of(docker, "b")
    assert done.stdout.count(") a") == 2
    run("verify", "out/b.tar.gz", "--signers", "key.pub")

    a, b = (
        [e.started_at for c in benchlock.load(f"out/{h}").cells for e in c.launches] for h in "ab"
    )
    if goes_on:
        assert max(a) < min(b) or max(b) < min(a)


def test_launches_outlive_a_pruned_container(docker, cable):
    words = (*RUN, "--host", "ssh://b")
    with start(*words) as process:
        wait_until(lambda: process.poll() is not None or has_launched(docker, "b"), seconds=3000)
        cable.cut()
        process.communicate()
    [container] = left_of(docker, "b")
    container.wait()
    container.remove(v=True)
    cable.is_cut = False
    assert "samples" not in run(*words, "--resume").stderr
    assert_whole("b")
    assert not docker.client.volumes.list(filters={"name": container.name})


def test_ctrl_c_stops_the_remote_run_and_keeps_its_launches(docker, cable, tmp_path):
    config = tmp_path / "docker"
    env = {"DOCKER_CONFIG": str(config)}
    run("context", "create", "lab", "--docker", "host=ssh://a", program=["docker"], env=env)
    with start(*RUN, "--host", "lab", env=env) as process:
        wait_until(lambda: process.poll() is not None or has_launched(docker, "lab"), seconds=3000)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1].decode()
    assert (process.returncode, left_of(docker, "lab")) == (130, []), said
    assert "lab: Sending" in said
    assert list(Path("out/lab").glob("journal/*.json"))

    # Weights that have changed there are sent again.
    in_store(docker, f"printf rot 1<> {sha256_of_file(Path('model.gguf'))}")
    assert "Sending" in run(*RUN, "--host", "lab", "--resume", env=env).stderr
    assert_whole("lab")


def test_a_context_that_is_not_ssh_is_reached_through_dockers_own_client(cable, tmp_path):
    env = {"DOCKER_CONFIG": str(tmp_path / "docker")}
    socket = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    run("context", "create", "near", "--docker", f"host={socket}", program=["docker"], env=env)
    run(*RUN, "--host", "near", env=env)
    assert_whole("near")


def test_an_unknown_host_key_is_refused(cable):
    said = run(*RUN, "--host", "ssh://stranger", code=3).stderr
    assert "Host key verification failed" in said
