"""A GPU run that cannot work ends at once: before any build, or else at its first launch."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import benchlock
from benchlock.builds import upstream
from benchlock.builds.docker_engine import DockerEngine
from benchlock.engines import ggml_log
from benchlock.hardware import target
from benchlock.recipes.build_inputs import pins
from benchlock.records.folder import RunFolder
from benchlock.run.request import Request
from benchlock.runtimes import containers, passthrough
from benchlock.telemetry.survey import MachineInfo
from standins import sysfs
from standins.nvidia import KNOWN
from support import STANDINS, outcomes, plan_of, run, write_manifest

RUN = ("run", "mine.toml", "--out", "out")
BRIEF = {"workload": "decode", "launches": 3, "repeats": 2, "min_measured_s": 0, "probe": False}
pytestmark = pytest.mark.usefixtures("model")


@pytest.fixture
def libcuda(nvidia, nvml_library, tmp_path, monkeypatch):
    library = tmp_path / "cuda/libcuda.so.1"
    library.parent.mkdir()
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, STANDINS / "libcuda.c"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{library.parent}:{nvml_library.parent}")


def surveyed():
    """Return the machine as a new process sees it, since only that loads the stand-in for NVML."""
    program = [sys.executable, "-m", "benchlock.telemetry.survey"]
    return MachineInfo.model_validate_json(run(program=program).stdout)


@pytest.mark.slow
def test_cuda_that_does_not_start_ends_the_run_before_any_build(nvidia, libcuda, standin_docker):
    nvidia("3090ti")
    broken = {"STANDIN_CUINIT": "999"}
    said = run("run", write_manifest(), "--runtime=docker", code=3, env=broken).stderr
    assert "CUDA_ERROR_UNKNOWN" in said
    assert "modprobe nvidia_uvm" in said
    assert not {"/build", "/images/create", "/containers/create"} & set(standin_docker.requests)
    checks = json.loads(run("doctor", "--json", code=3, env=broken).stdout)["checks"]
    failed = [check["name"] for check in checks if check["outcome"] == "fail"]
    assert {"CUDA", "container"} <= set(failed)


@pytest.mark.slow
def test_a_fallback_ends_the_run_at_once_and_resume_repeats_it(nvidia, libcuda, standin_llama):
    nvidia("3090ti")
    Path("broken").touch()
    engine = standin_llama(FAULT="slow on the CPU", FAULT_WHILE=Path("broken").absolute())
    write_manifest(BRIEF, BRIEF | {"depth": 8}, engine=engine)
    said = run(*RUN, code=1).stderr
    assert '"ggml_cuda_init: failed to initialize CUDA: unknown error"' in said
    assert "modprobe nvidia_uvm" in said
    [entry] = RunFolder(Path("out")).journal()
    assert (entry.error_code, entry.samples) == ("cpu_fallback", [])
    first = benchlock.load("out").cells[0]
    assert (first.status, outcomes(first)["device_used"]) == ("invalid", "fail")

    Path("broken").unlink()
    said = run(*RUN, "--resume").stderr
    cell = benchlock.load("out").cells[0]
    assert f"{cell.metrics['decode_tok_s'].launch_means[0]:,.1f} tok/s, 2 samples" in said


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        (
            "ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient for "
            "CUDA runtime version",
            "update the driver",
        ),
        ("ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device is detected", "doctor"),
        ("warning: no usable GPU found, --gpu-layers option will be ignored", "backend"),
        ('level=INFO msg="inference compute" id=cpu library=cpu compute=""', "backend"),
    ],
)
def test_a_fallback_quotes_the_line_that_says_why(line, fix):
    log = ["build: 1", line, "load_tensors:   CPU_Mapped model buffer size =    70.31 MiB"]
    quoted, _, advice = str(ggml_log.error(log)).rpartition('"; ')
    assert quoted.endswith(line)
    assert fix in advice


@pytest.mark.slow
def test_a_container_that_cannot_get_the_card_shows_before_any_build(nvidia, standin_docker):
    nvidia("3090ti")
    standin_docker.start_error = (
        'error mounting "/usr/lib/x86_64-linux-gnu/libEGL_nvidia.so.550.54.14" to rootfs: '
        "no such file or directory"
    )
    said = run("run", write_manifest(), code=3).stderr
    assert "The CDI spec is stale" in said
    assert standin_docker.created[-1]["HostConfig"]["DeviceRequests"]
    assert "/build" not in standin_docker.requests


def test_a_spec_that_podman_cannot_read_is_not_written_again(nvidia, standin_docker, sysroot):
    [uuid] = nvidia("3090ti")
    standin_docker.component = "Podman Engine"
    spec = f"cdiVersion: 0.7.0\nkind: nvidia.com/gpu\n{uuid}"
    sysfs.write(sysroot, {"etc/cdi/nvidia.yaml": spec})
    card = target.resolve(None, [], None, surveyed())
    fix = passthrough.fix_for("unresolvable CDI devices", DockerEngine.connect(), card)
    assert "0.7.0" in fix
    assert "cdi generate" not in fix


def test_a_snap_docker_is_tried_for_the_cpu_too(standin_docker):
    cpu = target.resolve("cpu", [], None)
    assert not list(containers.findings(DockerEngine.connect(), cpu))
    standin_docker.info["DockerRootDir"] = "/var/snap/docker/common/var-lib-docker"
    standin_docker.start_error = "exec /bin/sh: operation not permitted"
    [finding] = containers.findings(DockerEngine.connect(), cpu)
    assert (finding.outcome, "snap remove docker" in finding.fix) == ("fail", True)
    request = Request(write_manifest(), hardware="cpu", prebuilt=True, dry_run=True)
    assert plan_of(request).runtime.name == "native"


@pytest.mark.image
def test_a_real_container_says_which_node_it_cannot_open(docker, sysroot, monkeypatch):
    sysfs.amd_gpu(sysroot)
    card = target.resolve("gpu", [], None)
    nodes = passthrough.device_nodes(card)
    upstream.obtain(docker, pins().images["debian"].reference, None)

    def outcome(*given):
        # No such card is here, so another device takes each node's place.
        devices = {"devices": [f"/dev/zero:{node}:rw" for node in given]}
        monkeypatch.setattr(passthrough, "settings", lambda *_: devices)
        *_, finding = containers.findings(docker, card)
        return finding.outcome, finding.detail

    assert outcome(*nodes)[0] == "pass"
    assert outcome(nodes[0]) == ("fail", f"a Docker container fails: {nodes[1]} is missing")
    monkeypatch.setattr(passthrough, "findings", lambda *_: [])
    card = replace(card, image="cuda-sm86")
    assert outcome("/dev/nvidiactl", "/dev/nvidia-uvm")[1].endswith("libcuda.so.1 is missing")


@pytest.mark.parametrize(
    ("config", "store"), [("", "/var/lib/containerd"), ('root = "/big/c"', "/big/c")]
)
def test_docker_29_keeps_its_images_with_containerd(standin_docker, sysroot, config, store):
    sysfs.write(sysroot, {"etc/containerd/config.toml": config})
    standin_docker.info["DockerRootDir"] = "/data/docker"
    assert DockerEngine.connect().store == Path("/data/docker")
    standin_docker.info["DriverStatus"] = [["driver-type", "io.containerd.snapshotter.v1"]]
    assert DockerEngine.connect().store == Path(store)


def test_windows_own_desktop_is_no_hidden_program(nvidia, sysroot):
    nvidia(KNOWN["3090ti"].but(used_mib=8200))
    assert surveyed().gpus[0].programs
    sysfs.write(sysroot, {"proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2"})
    assert not surveyed().gpus[0].programs


def test_v100_names_the_sxm2_module_too(nvidia):
    nvidia(replace(KNOWN["p40"], name="Tesla V100-SXM2-32GB", device="1db5", capability="7.0"))
    assert target.resolve("v100", [], None, surveyed()).hardware.name == "v100-sxm2"
