"""Whole runs on stand-ins for cards. The real pynvml drives the one for NVIDIA's library."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import benchlock
from benchlock.analysis.metrics import energy
from benchlock.base import shipped
from benchlock.base.files import read_json
from benchlock.hardware import target
from benchlock.manifest import matrix
from benchlock.records.folder import RunFolder
from benchlock.run.experiment import defaults_for
from benchlock.run.read import open_manifest
from generated import Llama, write_model
from standins import sysfs
from standins.nvidia import KNOWN
from support import NOX, STACK, outcomes, run, write_manifest

RUN = ("run", "mine.toml", "--out", "out")
BRIEF = {"workload": "decode", "launches": 1, "repeats": 8}
pytestmark = pytest.mark.usefixtures("model")


@pytest.mark.slow
@pytest.mark.parametrize(("card", "method"), [("3090ti", "counter"), ("1080ti", "integrated")])
def test_energy_is_that_of_the_measured_window_on_the_chosen_card(
    nvidia, standin_llama, card, method
):
    """The stand-in draws 90 W loading, 330 W filling, 400 W warming up and 250 W measuring."""
    uuids = nvidia("p40", card)
    benchmark = {"workload": "decode", "depth": 64, "launches": 1}
    write_manifest(benchmark, engine=standin_llama(PAUSE_S=0.5, REPEAT_S=0.25))
    done = run(*RUN, "--hardware", card, env={"CUDA_VISIBLE_DEVICES": "0"})
    result = benchlock.load("out")
    [cell], [gpu] = result.cells, result.environment.hardware.gpus
    seconds = [s.decode_ns / 1e9 for s in cell.samples if not s.warmup]
    assert [launch.pilot for launch in cell.launches] == [True, False]
    assert sum(seconds) >= 5
    joules = cell.metrics["energy_j"]
    assert joules.mean == pytest.approx(250 * sum(seconds) / len(seconds), rel=0.02)
    assert cell.metrics["mj_per_token"].mean == pytest.approx(1000 * joules.mean / 128)
    assert (joules.method, joules.scope) == (method, "board")
    assert result.idle_power_w == {gpu.id: pytest.approx(20, rel=0.02)}
    assert cell.metrics["peak_memory_mib"].mean == 3900
    assert {"mJ/token", "mbu", "mfu"} <= set(done.stdout.split())
    assert (gpu.driver, gpu.power_limit_w, gpu.pcie_width) == ("580.82.07", 300, 8)
    stored = "".join(path.read_text() for path in Path("out").rglob("*") if path.is_file())
    assert uuids[1] not in stored


@pytest.mark.slow
def test_what_the_card_did_not_do_is_never_ok(nvidia, standin_llama):
    nvidia("3090ti")
    expected = {
        "hot": ("ok", "throttling"),
        "flat memory": ("invalid", "device_used"),
        "spill": ("invalid", "offload"),
        "lost": ("invalid", "gpu_present"),
        "after the loss": ("invalid", "gpu_present"),
        "no device": ("invalid", "device_used"),
    }
    write_manifest(
        BRIEF, engines={name: standin_llama(FAULT=name, REPEAT_S=0.04) for name in expected}
    )
    done = run(*RUN, code=1)
    for cell in benchlock.load("out").cells:
        status, check = expected[cell.params.engine]
        assert (cell.status, outcomes(cell)[check]) == (
            status,
            "warn" if status == "ok" else "fail",
        )
    invalid = [line for line in done.stdout.splitlines() if "invalid" in line]
    assert invalid
    assert not any("±" in line for line in invalid)


@pytest.mark.slow
def test_two_cards_are_both_read_and_another_program_is_named_first(nvidia, standin_llama):
    uuids = nvidia(KNOWN["p40"].but(("ollama", "C", 5000)), "3090ti", "p40")
    write_manifest(BRIEF, engine=standin_llama())
    done = run(*RUN, "--gpu", f"0,{uuids[2][:8]}")
    assert done.stderr.index("(5000 MiB)") < done.stderr.index("Running")
    result = benchlock.load("out")
    assert result.environment.hardware.bandwidth_gb_s == 346
    assert outcomes(result.cells[0])["other_programs"] == "warn"
    traces = read_json(Path("out/journal/000001.json"))["traces"]
    assert [len(trace["readings"]) > 1 for trace in traces if trace["sensor"] == "nvml"] == [
        True
    ] * 2
    assert not Path(f"gpu/curve-{uuids[1]}").exists()


@pytest.mark.slow
def test_neither_a_desktop_nor_our_last_launch_is_another_program(nvidia, standin_llama):
    """The card's load is a mean over a second, so it is still high when the next launch is due."""
    nvidia("4080-super")
    write_manifest(BRIEF | {"launches": 2}, engine=standin_llama(REPEAT_S=0.12))
    run(*RUN)
    [cell] = benchlock.load("out").cells
    assert "other_programs" not in outcomes(cell)
    assert cell.metrics["peak_memory_mib"].mean == 3900
    first, second = (entry.traces[0].rest for entry in RunFolder(Path("out")).journal())
    assert first.busy_percent == 0
    assert second.busy_percent <= 10


@pytest.mark.slow
def test_no_baseline_comes_between_the_launches_of_a_pair(nvidia, standin_llama):
    nvidia("4080-super")
    write_manifest(BRIEF | {"probe": False}, engine=standin_llama(REPEAT_S=0.04))
    sides = ("--base", "set:threads=1", "--head", "set:threads=2", "--pairs", "3")
    run("ab", "mine.toml", "--out", "out", *sides)
    pairs = [entry for entry in RunFolder(Path("out")).journal() if not entry.pilot]
    assert [bool(entry.traces[0].rest) for entry in pairs] == [True, False] * 3


@pytest.mark.slow
def test_a_mig_slice_has_its_own_memory_and_no_energy(nvidia, standin_llama):
    uuids = nvidia("h100-mig")
    write_manifest(BRIEF, engine=standin_llama(REPEAT_S=0.04))
    run(*RUN, "--gpu", uuids[3][:8])
    result = benchlock.load("out")
    [cell], [gpu] = result.cells, result.environment.hardware.gpus
    assert (gpu.mig.profile, gpu.memory_mib, result.idle_power_w) == ("1g.10gb", 9984, {})
    assert (cell.status, cell.metrics["peak_memory_mib"].mean) == ("ok", 3900)
    assert "shares the card's power sensor" in cell.unknown["energy_j"]


@pytest.mark.parametrize("path", sorted(shipped.MANIFESTS.glob("*.toml")), ids=lambda p: p.stem)
def test_every_ready_manifest_measures_a_card_long_enough_for_energy(sysroot, path):
    sysfs.amd_gpu(sysroot)
    card = target.resolve(None, (), None)
    cells = matrix.expand(open_manifest(path.stem).variant(card.names), defaults_for(card)).values()
    warm = [each for each in cells if each.device == "gpu" and each.start != "cold"]
    warm = [each for each in warm if each.workload != "quality"]
    assert min(each.min_measured_s for each in warm) >= energy.MIN_MEASURED_S


@pytest.mark.slow
def test_a_ready_manifest_that_sets_repeats_has_energy_on_a_fast_card(nvidia, standin_llama):
    nvidia("4080-super")
    engine = standin_llama(REPEAT_S=0.04)
    changes = {"models.smol.path": "model.gguf", "engines.llama.path": engine["path"]}
    changes |= {f"engines.llama.env.{name}": value for name, value in engine["env"].items()}
    words = [f"--set={key}={value}" for key, value in (changes | {"launches": 1}).items()]
    run("run", "small", "--out", "out", "--runtime=native", "--only=workload=decode", *words)
    [cell] = benchlock.load("out").cells
    assert cell.params.repeats == 3
    assert cell.metrics["power_w"].mean == pytest.approx(250, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("words", [RUN, ("ab", *RUN[1:], "--head=set:threads=1", "--pairs=1")])
def test_a_run_resumes_with_the_measured_time_that_it_began_with(nvidia, standin_llama, words):
    nvidia("4080-super")
    write_manifest({"workload": "decode", "launches": 1}, engine=standin_llama(REPEAT_S=0.06))
    with_another_default = (
        "import runpy, benchlock.run.experiment as plan; plan.MIN_MEASURED_S = 0; "
        "runpy.run_module('benchlock', run_name='__main__')"
    )
    run(*words, program=[sys.executable, "-c", with_another_default])
    before = benchlock.load("out").cells
    Path("out/result.json").unlink()
    run(*words, "--resume")
    assert benchlock.load("out").cells == before
    assert {(cell.status, cell.params.min_measured_s) for cell in before} == {("ok", 0)}


def test_a_context_too_large_for_the_card_is_skipped_with_the_sizes(nvidia, standin_llama):
    nvidia("1080ti")
    write_model(Path("model.gguf"), Llama(width=256))
    write_manifest(BRIEF | {"depth": 8_000_000}, engine=standin_llama())
    run(*RUN, code=1)
    reason = benchlock.load("out").cells[0].reason
    assert "15.3 GiB for the KV cache, and the GPU has 11.0 GiB" in reason


def image_record(backend, architecture):
    engines = {"llama.cpp": {"kind": "llama.cpp", "version": "v", "pinned": True, "binaries": {}}}
    stack = {"backend": backend, "arguments": {"ARCHITECTURE": architecture}, "engines": engines}
    return {"stack": STACK | stack, "recipe": {}}


def created(docker, session, *words):
    """What the session asks Docker to create, and what it says when that will not start."""
    done = run(session, "--", write_manifest(), "--image", "built", *words, program=NOX, code=3)
    return docker.created[-1]["HostConfig"], done.stderr


def test_bench_3090ti_asks_docker_for_the_card_by_uuid(nvidia, standin_docker):
    uuids = nvidia("p40", "3090ti")
    standin_docker.record = image_record("cuda", "86")
    standin_docker.start_error = 'could not select device driver "nvidia" with capabilities'
    host, said = created(standin_docker, "bench-3090ti")
    assert host["DeviceRequests"] == [
        {
            "Driver": "nvidia",
            "Count": 0,
            "DeviceIDs": [uuids[1]],
            "Capabilities": [["gpu"]],
            "Options": {},
        }
    ]
    assert "Install the NVIDIA Container Toolkit" in said


def test_without_the_hook_the_cards_go_by_cdi(nvidia, standin_docker, sysroot):
    uuids = nvidia("p40", "p40")
    standin_docker.record = image_record("cuda", "61")
    standin_docker.info = {"CDISpecDirs": ["/etc/cdi"]}
    standin_docker.start_error = "unresolvable CDI devices nvidia.com/gpu=GPU-0"
    sysfs.write(sysroot, {"etc/cdi/nvidia.yaml": f"kind: nvidia.com/gpu\n{uuids}"})
    host, said = created(standin_docker, "bench-p40", "--gpu", "all")
    [request] = host["DeviceRequests"]
    assert (request["Driver"], request["Count"]) == ("cdi", 0)
    assert request["DeviceIDs"] == [f"nvidia.com/gpu={uuid}" for uuid in uuids]
    assert "nvidia-ctk cdi generate" in said


def test_strix_halo_gets_its_nodes_and_their_groups_by_number(nvidia, standin_docker, sysroot):
    nvidia()
    sysfs.amd_gpu(sysroot, card=2)
    standin_docker.record = image_record("hip", "gfx1151")
    host, _ = created(standin_docker, "bench-strix-halo")
    assert [each["PathOnHost"] for each in host["Devices"]] == ["/dev/kfd", "/dev/dri/renderD129"]
    assert host["GroupAdd"] == [str((sysroot / "dev/kfd").stat().st_gid)]
    assert not host.get("Privileged")


@pytest.mark.parametrize(
    ("words", "setup", "message"),
    [
        (["--hardware=3090"], {}, "for 3090, but this machine has 0: GeForce GTX 1080 Ti"),
        (["--image=cuda-sm86"], {}, "does not fit"),
        (["--gpu=1"], {}, "not one of this machine's GPUs"),
        ([], {"info": {}}, "Install the NVIDIA Container Toolkit"),
        ([], {"component": "Podman Engine"}, "nvidia-ctk cdi generate"),
        (["--set=engines.e.kind=ollama", "--set=workload=generate"], {}, "needs driver 531"),
    ],
)
def test_a_misfit_is_refused_before_anything_is_built(
    nvidia, standin_docker, words, setup, message
):
    nvidia("1080ti", driver="525.147.05")
    vars(standin_docker).update(setup)
    assert message in run("run", write_manifest(), *words, code=3).stderr
    assert not {"/build", "/images/create", "/containers/create"} & set(standin_docker.requests)


def test_an_unlisted_card_gets_an_image_built_for_it(nvidia):
    nvidia(replace(KNOWN["2080"], device="ffff"))
    plan = json.loads(
        run("run", write_manifest(), "--runtime=native", "--dry-run", "--json").stdout
    )
    assert (plan["hardware"], plan["cells"][0]["params"]["device"]) == ("sm75", "gpu")
    assert "llama.cpp for cuda" in [each["what"] for each in plan["work"]]


def test_a_cpu_run_on_a_gpu_machine_names_the_command(nvidia, standin_llama):
    nvidia("3090ti")
    done = run("bench-quick", "--", write_manifest(BRIEF, engine=standin_llama()), program=NOX)
    assert "This measured the CPU" in done.stderr
    assert "--hardware gpu" in done.stderr


def test_doctor_lists_the_cards_and_gives_each_fix(nvidia, standin_docker, sysroot):
    nvidia("3090ti", driver="470.256.02")
    for address in ("0000:01:00.0", "0000:02:00.0"):
        sysfs.write(
            sysroot / "sys/bus/pci/devices" / address, {"vendor": "0x10de", "class": "0x030000"}
        )
    sysfs.write(sysfs.amd_gpu(sysroot), {"fw_version/mes_fw_version": "0x00000083"})
    sysfs.write(sysroot, {"proc/sys/kernel/osrelease": "6.14.0-33-generic"})
    (sysroot / "dev/kfd").unlink()
    found = json.loads(run("doctor", "--json", code=3).stdout)
    assert [(gpu["hardware"], gpu["image"]) for gpu in found["gpus"]] == [
        ("3090ti", "cuda-sm86"),
        ("strix-halo", "rocm-gfx1151"),
    ]
    fixes = {(check["name"], check["outcome"]): check["fix"] for check in found["checks"]}
    assert "525" in fixes["driver", "fail"]
    assert "580 branch" in fixes["driver", "warn"]
    assert "6.18.4" in fixes["kernel", "warn"]
    assert "20251125" in fixes["firmware", "fail"]
    assert "modprobe" in fixes["permissions", "fail"]
