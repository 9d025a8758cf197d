"""One real kernel file for each architecture, compiled by the images' own steps."""

import re
import subprocess
from pathlib import Path

import pytest

from benchlock.base import shipped
from benchlock.builds import compiling, steps
from benchlock.recipes.build_inputs import TODAY
from benchlock.recipes.catalog import catalog
from support import ROOT, STANDINS, run

pytestmark = pytest.mark.builds
HIP_BASE = "benchlock-standin:hip"


def compile_one(backend, architecture, out):
    """The command, and the folders that it reads."""
    reads = [compiling.pinned_source(TODAY), steps.installed(f"toolchain-{backend}")]
    option = f"'-DCMAKE_PROJECT_INCLUDE={STANDINS / 'one_kernel.cmake'}'"
    return ["bash", shipped.STEPS / "compile.sh", backend, *reads, out, architecture, option], reads


@pytest.mark.parametrize("built", ["75", "80", "89", "100", "120a", "121a"])
def test_cuda(built):
    command, _ = compile_one("cuda", built.removesuffix("a"), Path("out").absolute())
    assert f"cuobjdump lists: sm_{built}.cubin\n" in run(program=command).stdout
    cuobjdump = steps.installed("toolchain-cuda") / "bin/cuobjdump"
    usage = run("--dump-resource-usage", "out/bin/libggml-cuda.so", program=[cuobjdump]).stdout
    assert re.search(r"Function \w*quantize_mmq_q8_1", usage)


def test_hip(docker):
    """All in one library, which is quicker, and which the step's own check must then refuse."""
    if not docker.image(HIP_BASE):
        subprocess.run(["bash", STANDINS / "hip_base.sh", HIP_BASE], check=True)
    targets = catalog().images["rocm-gfx1151"].builds_for
    command, reads = compile_one("hip", ";".join(targets), "/out")
    mounts = (f"--volume={folder}:{folder}:ro" for folder in (ROOT, *reads))
    docker_run = ["docker", "run", "--rm", "--network=none", *mounts, HIP_BASE]
    listing = run(*command, program=docker_run, code=1).stdout.partition("code objects:")[2]
    assert set(re.findall(r"amdhsa--(gfx\w+)", listing)) == set(targets)
