"""Real Podman: an image that compiles nothing, and a stand-in card that comes in by CDI."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import benchlock
from benchlock.builds.docker_engine import LABEL, DockerEngine
from benchlock.hardware import target
from benchlock.runtimes import containers, passthrough
from standins import sysfs
from support import lacking, run, start, wait_until, write_manifest

pytestmark = pytest.mark.image
BRIEF = {"workload": "decode", "output_tokens": 4, "threads": 1, "launches": 1, "repeats": 2}
PREBUILT = ("--hardware=cpu", "--prebuilt", "--out=out")


@pytest.fixture(scope="module")
def podman():
    if not shutil.which("podman"):
        lacking("there is no Podman")
    return DockerEngine.connect("podman")


@pytest.fixture
def image(podman, model):
    run("run", write_manifest(BRIEF), "--runtime=podman", *PREBUILT)
    environment = benchlock.load("out").environment
    shutil.rmtree("out")
    assert (environment.runtime.name, environment.engines["e"].prebuilt) == ("podman", True)
    return environment.runtime.image_id


def printed(podman, image, script, chosen):
    settings = containers.confined_settings(podman, image) | passthrough.settings(podman, chosen)
    with (
        containers.create(podman, **settings, entrypoint=["sh", "-c", script]) as made,
        containers.start(made) as lines,
    ):
        return [line.decode() for line in lines]


def test_auto_takes_podman_where_docker_is_absent_or_podman_answers_for_it(podman, model):
    socket = podman.client.api.get_adapter(podman.client.api.base_url).socket_path
    for address in (Path.cwd() / "none", socket):
        for runtime in ("auto", "container"):
            words = [write_manifest(), f"--runtime={runtime}", *PREBUILT, "--dry-run", "--json"]
            plan = run("run", *words, env={"DOCKER_HOST": f"unix://{address}"}).stdout
            assert json.loads(plan)["runtime"] == "podman"


def test_the_container_is_confined_and_gets_a_radeons_nodes(podman, image, sysroot, monkeypatch):
    sysfs.amd_gpu(sysroot)
    chosen = target.resolve("gpu", [], None)
    settings = passthrough.settings(podman, chosen)
    # No such card is here, so another device takes each node's place.
    settings["devices"] = [f"/dev/zero:{each.partition(':')[2]}" for each in settings["devices"]]
    monkeypatch.setattr(passthrough, "settings", lambda *_: settings | {"group_add": ["992"]})
    script = """ls /dev/kfd /dev/dri/*; id -G; ls /sys/class/net
        grep -E 'CapEff|NoNewPrivs' /proc/self/status; touch /file 2>/dev/null || echo read-only"""
    *nodes, groups, network, capabilities, privileges, root = printed(podman, image, script, chosen)
    assert sorted(nodes) == sorted(passthrough.device_nodes(chosen))
    assert ("992" in groups.split(), network, root) == (True, "lo", "read-only")
    assert (int(capabilities.split()[1], 16), privileges.split()[1]) == (0, "1")


def test_an_nvidia_card_comes_in_by_its_cdi_name(podman, image, nvidia, sysroot):
    if os.geteuid():
        lacking("only root may write a CDI spec")
    uuids = nvidia("p40", "3090ti")
    edits = {uuid: {"env": [f"CARD={uuid}"]} for uuid in uuids}
    devices = [{"name": uuid, "containerEdits": each} for uuid, each in edits.items()]
    text = json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    spec = Path("/var/run/cdi/benchlock-test.json")
    sysfs.write(sysroot, {str(spec).lstrip("/"): text})
    machine = run(program=[sys.executable, "-m", "benchlock.telemetry.survey"])
    chosen = target.resolve(
        "3090ti", [], None, target.MachineInfo.model_validate_json(machine.stdout)
    )
    spec.parent.mkdir(exist_ok=True)
    spec.write_text(text)
    try:
        assert printed(podman, image, "echo $CARD", chosen) == [uuids[1]]
    finally:
        spec.unlink()


def test_nothing_outlives_a_killed_run(podman, image):
    name = write_manifest(BRIEF | {"output_tokens": 3000, "launches": 50})
    with start("run", name, "--runtime=podman", *PREBUILT) as host:
        wait_until(lambda: list(Path("out").glob("journal/[0-9]*")))
        run_id = json.loads(Path("out/plan.json").read_text())["run_id"]
        children = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    listing = ["podman", "ps", "--all", "--quiet", f"--filter=label={LABEL}={run_id}"]
    wait_until(lambda: not subprocess.check_output(listing).strip())
    assert children
    wait_until(lambda: not [c for c in children if c.is_running() and c.status() != "zombie"])
