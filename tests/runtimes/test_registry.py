"""A runtime or a platform is one module and one row."""

import sys
from types import SimpleNamespace

import pytest

from benchlock.base.errors import BadInputError
from benchlock.builds.docker_engine import DockerEngine
from benchlock.records.machine import Gpu
from benchlock.records.registry import PLATFORMS, RUNTIMES, Platform, RuntimeKind
from benchlock.records.samples import Reading
from benchlock.run.request import Request
from benchlock.runtimes.native import NativeRuntime
from benchlock.telemetry import sampler
from benchlock.telemetry.sensor import FoundGpu, Program
from benchlock.telemetry.survey import MachineInfo
from support import plan_of, run, write_manifest


class Jail(NativeRuntime):
    name = "jail"

    def refusal(self, needs):
        return f"no {needs.engine.kind} in a jail"


@pytest.mark.parametrize(
    ("images", "asked"), [(None, {"runtime": "jail"}), (r".*\.jail$", {"image": "mine.jail"})]
)
def test_a_new_runtime_is_chosen_and_makes_its_own_refusals(images, asked, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "benchlock.runtimes.jail", SimpleNamespace(Jail=Jail))
    monkeypatch.setitem(RUNTIMES, "jail", RuntimeKind("jail:Jail", images=images))
    plan = plan_of(Request(write_manifest(), hardware="cpu", **asked)).preview()
    assert (plan.runtime, plan.cells[0].skipped) == ("jail", "no llama.cpp in a jail")


def test_a_docker_image_is_refused_by_a_runtime_that_is_no_container(model):
    with pytest.raises(BadInputError, match="runs only in Docker"):
        plan_of(Request(write_manifest(), hardware="cpu", runtime="native", image="mine:1"))


def test_a_new_platforms_cards_are_found_and_read(sysroot, monkeypatch):
    card = FoundGpu(Gpu(id="gpu-0", vendor="acme", name="Anvil", pci_id="1234:0001"), "slot")
    sensor = SimpleNamespace(
        read=lambda at: Reading(at_ns=at, power_w=7), programs=lambda: [Program(9, 500)]
    )
    module = SimpleNamespace(
        discover=lambda: [card], scope=lambda *_: "board", GpuSensor=lambda _: sensor
    )
    monkeypatch.setitem(sys.modules, "benchlock.telemetry.xe", module)
    monkeypatch.delitem(PLATFORMS, "intel")
    monkeypatch.setitem(PLATFORMS, "acme", Platform("xe"))
    found = MachineInfo.take().gpus[-1]
    assert (found.facts, found.programs) == (card.facts, ("process 9 (500 MiB)",))
    with sampler.sampling([sampler.gpu_source(card.facts, "slot")], lambda: 0) as traces:
        pass
    assert (traces[0].sensor, traces[0].readings[0].power_w) == ("xe", 7)


@pytest.mark.parametrize("words", [("build", "cpu"), ("push", "cpu", "localhost/mine")])
def test_build_and_push_take_a_runtime(words, standin_docker):
    said = run(*words, "--runtime=podman", code=3, env={"PATH": ""}).stderr
    assert "Podman is not installed" in said


def test_a_podman_that_answers_for_docker_is_listed_once(standin_docker):
    standin_docker.component = "Podman Engine"
    assert [each.name for each in DockerEngine.all_present()] == ["podman"]
