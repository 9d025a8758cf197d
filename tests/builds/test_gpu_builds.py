"""The GPU images, built for real and checked as far as a machine without a card allows.

Ollama's image is replaced by a stand-in made of the CPU build, and AMD's by Debian's HIP.
"""

import io
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import benchlock
from benchlock.builds import steps
from benchlock.engines.torch_worker import job
from benchlock.hardware.target import Target
from benchlock.recipes.build_inputs import pins
from benchlock.recipes.catalog import catalog
from benchlock.records.machine import Hardware
from benchlock.run.request import Request
from generated import TINY_LLAMA, write_config
from support import STANDINS, in_image, measured, outcomes, plan_of, run, write_manifest

pytestmark = pytest.mark.builds
BIN = "/opt/benchlock/llama.cpp/bin"
BRIEF = {"workload": "decode", "output_tokens": 4, "threads": 1, "launches": 1, "repeats": 2}
HIP_BASE = "benchlock-standin:hip"


def build(image, *options):
    return run("build", image, *options).stdout.strip()


def unresolved(docker, image, files):
    listing = in_image(docker, image, f"ldd {files}")
    assert "libc.so.6 => /" in listing
    return set(re.findall(r"(\S+) => not found", listing))


def without_a_card(docker, image, monkeypatch, manifest=None):
    """The cell that a GPU run gives when its container turns out to have no card."""
    stack = json.loads(in_image(docker, image, "cat /opt/benchlock/stack.json"))["stack"]
    target = Target(
        Hardware(name="card", title="Card"), stack["image"], stack["arguments"]["ARCHITECTURE"]
    )
    monkeypatch.setattr("benchlock.hardware.target.resolve", lambda *_, **__: target)
    monkeypatch.setattr("benchlock.runtimes.passthrough.settings", lambda *_: {})
    monkeypatch.setattr("benchlock.runtimes.passthrough.device_nodes", lambda *_: [])
    request = Request(manifest or write_manifest(BRIEF), image=image, out=Path("out"))
    [cell] = measured(plan_of(request)).cells
    return cell


@pytest.mark.parametrize("architecture", ["61", "70", "86", "90"])
def test_cuda(docker, model, monkeypatch, architecture):
    image = build(f"cuda-sm{architecture}", "--engine", "llama.cpp")
    container = docker.client.containers.create(image)
    subprocess.run(["docker", "cp", f"{container.id}:{BIN}/libggml-cuda.so", "."], check=True)
    container.remove()
    cuobjdump = steps.installed("toolchain-cuda") / "bin/cuobjdump"
    listing = run("--list-elf", "--list-ptx", "libggml-cuda.so", program=[cuobjdump]).stdout
    assert set(re.findall(r"sm_\d+\.\w+", listing)) == {f"sm_{architecture}.cubin"}
    assert unresolved(docker, image, f"{BIN}/*") == {"libcuda.so.1"}
    assert not in_image(docker, image, "find / -xdev -name nvcc -o -name ptxas -o -name cc1plus")

    refusal = run("run", write_manifest(BRIEF), "--image", image, code=3).stderr
    assert "this run is for CPU" in refusal
    cell = without_a_card(docker, image, monkeypatch)
    assert (cell.status, outcomes(cell)["device_used"]) == ("invalid", "fail")


def test_ollama_is_layered_in_from_an_image_and_nothing_is_compiled(docker):
    cpu = build("cpu", "--engine", "ollama")
    recipe = f"FROM {cpu}\nRUN cp -a /opt/benchlock/ollama/bin/ollama /usr/bin/"
    recipe += " && cp -a /opt/benchlock/ollama/lib/ollama /usr/lib/\n"
    docker.client.images.build(
        fileobj=io.BytesIO(recipe.encode()), tag="benchlock-standin:ollama", rm=True
    )
    options = ("--engine", "ollama", "--build-arg", "OLLAMA_IMAGE=benchlock-standin:ollama")
    done = run("build", "cuda-sm86", *options)
    assert "compile" not in done.stderr
    record = json.loads(in_image(docker, done.stdout.strip(), "cat /opt/benchlock/stack.json"))
    [(kind, engine)] = record["stack"]["engines"].items()
    assert (kind, engine["pinned"]) == ("ollama", False)
    assert {"bin/ollama", "lib/ollama/libggml-cpu-haswell.so"} <= engine["binaries"].keys()


def test_hip(docker, model, monkeypatch):
    if not docker.image(HIP_BASE):
        subprocess.run(["bash", STANDINS / "hip_base.sh", HIP_BASE], check=True)
    image = build("rocm-gfx1151", "--engine", "llama.cpp", "--base", HIP_BASE, *builder())
    targets = in_image(docker, image, f"grep -aoE 'amdhsa--gfx[0-9a-f]+' {BIN}/libggml-hip.so")
    assert set(targets.split()) == {"amdhsa--gfx1151"}
    assert not unresolved(docker, image, f"{BIN}/*")
    assert without_a_card(docker, image, monkeypatch).status == "invalid"


def builder():
    """Where another base is set for the CPU image, the programs were compiled on that one."""
    base = os.environ.get("BENCHLOCK_BASE")
    return ["--build-arg", f"BUILDER={base}"] if base else []


def test_vulkan_runs_on_lavapipe_and_says_that_it_is_no_gpu(docker, model, monkeypatch):
    options = builder()
    monkeypatch.delenv("BENCHLOCK_BASE", raising=False)
    image = build("vulkan", "--engine", "llama.cpp", *options)
    drivers = "/usr/lib/x86_64-linux-gnu/libvulkan_{radeon,lvp}.so"
    assert not unresolved(docker, image, f"{BIN}/* {drivers}")
    # llama.cpp takes a software device only when it is named.
    named = {"kind": "llama.cpp", "env": {"GGML_VK_VISIBLE_DEVICES": "0"}}
    name = write_manifest(BRIEF, engines={"named": named, "default": {"kind": "llama.cpp"}})
    run("run", name, "--image", "vulkan", "--runtime", "docker", "--out", "out", *options, code=1)
    result = benchlock.load("out")
    software, none = result.cells
    assert result.environment.stack.drivers["mesa"]
    assert software.launches[0].evidence.gpu_weight_bytes > 0
    assert software.metrics["decode_tok_s"].n == 2
    assert (software.status, outcomes(software)["real_gpu"]) == ("invalid", "fail")
    assert (none.status, outcomes(none)["device_used"]) == ("invalid", "fail")


@pytest.mark.parametrize("kind", ["apr", "realizar"])
def test_a_crate_is_compiled_into_the_image_with_no_card_or_driver(docker, kind):
    image, program = build("cuda-sm90", "--engine", kind), f"/opt/benchlock/{kind}/bin/{kind}"
    assert not unresolved(docker, image, program)
    assert pins().crates[kind].version in in_image(docker, image, f"{program} --version")


def test_pytorch_for_cuda_has_kernels_for_every_card_and_needs_one(docker, monkeypatch):
    image, prefix = build("cuda-sm90", "--engine", "pytorch"), "/opt/benchlock/pytorch"
    script = "import torch; print(torch._C._cuda_getArchFlags(), torch.backends.cudnn.version())"
    *built_for, cudnn = in_image(docker, image, f"{prefix}/bin/python -c '{script}'").split()
    own = (each.architecture for each in catalog().images.values() if each.backend == "cuda")
    for architecture in (*own, "75", "80", "89", "100", "120"):
        assert job.covers(built_for, architecture)
    assert int(cudnn) < 91100
    libraries = f"{prefix}/lib/lib{{torch,c10,cudnn}}*.so*"
    assert unresolved(docker, image, libraries) <= {"libcuda.so.1"}

    model = {"path": str(write_config(Path("c"), TINY_LLAMA)), "config_only": True}
    brief = {"workload": "train", "sequence_length": 32, "launches": 1}
    name = write_manifest(brief, model=model, engine={"kind": "pytorch"})
    cell = without_a_card(docker, image, monkeypatch, name)
    assert (cell.status, cell.samples) == ("failed", [])


def test_rocms_pytorch_is_layered_in_from_an_image(docker):
    """The stand-in for AMD's image has a hollow torch, where its Python finds it."""
    cpu = build("cpu", "--engine", "llama.cpp")
    recipe = f"""FROM {cpu}
        ENV PYTHONPATH=/venv/packages
        WORKDIR /venv/packages/torch
        RUN mkdir lib && touch __init__.py _dynamo.py lib/libtorch_cpu.so"""
    tag = "benchlock-standin:pytorch"
    docker.client.images.build(fileobj=io.BytesIO(recipe.encode()), tag=tag, rm=True)
    record = json.loads(in_image(docker, cpu, "cat /opt/benchlock/stack.json"))
    base = record["stack"]["base"]["image"]
    images = (f"--build-arg=PYTORCH_IMAGE={tag}", f"--build-arg=BUILDER={base}", f"--base={base}")
    image = build("rocm-gfx1151", "--engine", "pytorch", *images)
    record = json.loads(in_image(docker, image, "cat /opt/benchlock/stack.json"))
    engine = record["stack"]["engines"]["pytorch"]
    assert (engine["version"], engine["pinned"]) == (tag, False)
    assert "lib/rocm/torch/lib/libtorch_cpu.so" in engine["binaries"]
