"""The offline kit: what is packed, and the script that runs it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import benchlock
import pack
import package_list
import parcel
import toolchain
import wheels
from benchlock.base.errors import MissingRequirementError
from benchlock.builds import steps
from benchlock.records.machine import Gpu
from stages import Stages
from support import CARD, ROOT, STANDINS, lacking, run, wait_until

OWN_PYTHON = f"3.{sys.version_info.minor}"
PACK = [sys.executable, ROOT / "kit/pack.py"]
RUN_AGAIN = 75


def installed():
    return package_list.parse(" ".join(f"{d.name} {d.version}" for d in metadata.distributions()))


@pytest.mark.parametrize(
    "text",
    [
        "Package Version\n------- -------\nnumpy 2.5.2\nPyYAML 6.0.1\n\n[notice] rich 99.0 is out",
        "# rich==1.0\n-e git+https://example.org/a@1#egg=rich\nnumpy==2.5.2\nPyYAML==6.0.1\n",
        '[{"name": "numpy", "version": "2.5.2"}, {"name": "PyYAML", "version": "6.0.1"}]',
        "# Name Version Build\nnumpy 2.5.2 py312h1_0 conda-forge\npyyaml 6.0.1 0 conda-forge\n",
        "numpy 2.5.2, pyyaml 6.0.1.",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_list_is_read_however_it_was_saved(text, encoding):
    Path("list").write_text(text, encoding=encoding, newline="\r\n")
    listed = package_list.read("list")
    assert (listed["numpy"], listed["pyyaml"]) == (Version("2.5.2"), Version("6.0.1"))
    assert "rich" not in listed


@pytest.mark.parametrize(
    ("has", "wanted", "is_left_out"),
    [
        ("rich 15.0.0", "rich>=14", True),
        ("rich 13.7.1", "rich>=14", False),
        ("rich", "rich>=14", False),
        ("rich @ file:///build/rich_17/work", "rich>=14", False),
        ("tomli_w", "Tomli-W", True),
        ("numpy, scipy.", "scipy>=1.14", True),
        ("scipy==1.11.4", "scipy>=1.14", False),
        ("numpy", "scipy>=1.14", False),
    ],
)
def test_a_wheel_is_left_out_only_if_the_machines_will_do(has, wanted, is_left_out):
    assert package_list.meets(package_list.parse(has), Requirement(wanted)) == is_left_out


def test_the_lock_gives_each_python_its_own_versions():
    old, new = (wheels.locked(each)["scipy"].split()[0] for each in ("3.11", "3.12"))
    assert old != new
    assert "pywin32" not in wheels.locked("3.12")


def test_a_wheel_with_another_hash_is_refused(tmp_path, monkeypatch):
    pin = wheels.locked(OWN_PYTHON)["tomli-w"].split()[0]
    monkeypatch.setattr(wheels, "locked", lambda _: {"tomli-w": f"{pin} --hash=sha256:{'0' * 64}"})
    with pytest.raises(MissingRequirementError, match="DO NOT MATCH THE HASHES"):
        wheels.gather(OWN_PYTHON, installed() | {"tomli-w": Version("0.1")}, tmp_path)


@pytest.mark.parametrize(
    ("words", "said"),
    [(["--python", "3.9"], "3.11 or later"), (["--has", "pip-list.txt"], "pip-list.txt")],
)
def test_packing_refuses_bad_input(words, said):
    assert said in run(*words, program=PACK, code=2).stderr


def test_the_compiler_is_chosen_by_the_card(tmp_path, monkeypatch):
    for name in ("nvcc", "hipconfig"):
        Path(name).write_text('#!/bin/sh\necho "/rocm$1"\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    geforce = Gpu(**CARD, architecture="90")
    radeon = Gpu(**CARD | {"vendor": "amd"}, architecture="gfx1151", integrated=True)
    assert "-DCMAKE_CUDA_ARCHITECTURES=90-real" in toolchain.choose([radeon, geforce]).options
    assert "-DGPU_TARGETS=gfx1151" in toolchain.choose([radeon]).options
    monkeypatch.setattr(toolchain, "find", lambda *_: None)
    assert toolchain.choose([geforce]) == toolchain.Toolchain(
        "cpu", "the card needs CUDA's nvcc on the PATH"
    )


def test_nothing_that_is_sent_back_names_the_user_the_host_or_the_card(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    Path("notes/sensors").mkdir(parents=True)
    Path("notes/build.log").write_text("node7 node7.lab.example /scratch/ada/kit")
    Path("notes/sensors/smi.txt").write_text(
        "    Serial Number      : 1654922006536\n"
        "    GPU UUID           : GPU-00aabbcc-1111-2222-3333-444455556666\n"
        "    GPU PDI            : 0x5f3a\n"
        "        Power Draw     : 71.50 W\n"
        "            Name       : /home/grace/env/python\n"
        "|    0   N/A  N/A      4242      C   ...e/grace/env/python     512MiB |\n"
        "GPU[0]\t\t: Unique ID: 0x9246\n"
        "unique_id 1054247\n"
    )
    parcel.write(Path("notes"), {}, Path("out"), Path("out.tar.gz"))
    with tarfile.open("out.tar.gz") as tar:
        assert {(each.uname, each.uid) for each in tar} == {("", 0)}
        sent = b"".join(tar.extractfile(each).read() for each in tar if each.isfile()).decode()
    assert "Power Draw     : 71.50 W" in sent
    assert "512MiB" in sent
    private = "ada node7 grace python 1654922006536 00aabbcc 0x5f3a 0x9246 1054247"
    assert [each for each in private.split() if each in sent] == []


def test_the_kit_removes_and_sends_only_its_own_files():
    Path("notes").mkdir()
    for name in ("old.log", "new.log"):
        Path("notes/old.log").unlink(missing_ok=True)
        Path("notes", name).write_text("log")
        parcel.write(Path("notes"), {}, Path("out"), Path("out.tar.gz"))
        assert Path("out/mine.txt").exists() == (name == "new.log")
        Path("out/mine.txt").write_text("private")
    assert not Path("out/old.log").exists()
    with tarfile.open("out.tar.gz") as tar:
        assert tar.getnames() == ["benchlock-results/new.log"]
    start = [sys.executable, ROOT / "kit/start.py"]
    run("--work", "work", "--archive", "out/mine.txt", program=start, code=2)
    run("--out", "out/mine.txt", program=PACK, code=2)
    assert Path("out/mine.txt").read_text() == "private"


@pytest.fixture(scope="module")
def tiny_kit(tmp_path_factory):
    """For this Python, with a tiny project in llama.cpp's place, and one wheel."""
    folder = tmp_path_factory.mktemp("kit")
    source = shutil.copytree(STANDINS / "tiny_llama", folder / "source")
    (source / "COMMIT").write_text("0" * 40)
    pack.pack(folder / "kit.pyz", OWN_PYTHON, installed() | {"tomli-w": Version("0.1")}, source)
    return folder / "kit.pyz"


@pytest.fixture
def cmake(monkeypatch):
    if not shutil.which("gcc"):
        lacking("the kit compiles with the machine's gcc")
    if not shutil.which("cmake"):
        tools = steps.installed("toolchain-cpu") / "bin"
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{tools}")
    monkeypatch.delenv("BENCHLOCK_CMAKE_OPTIONS", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def outcomes():
    state = json.loads(Path("benchlock-results/kit.steps.json").read_text())
    return {name: step["outcome"] for name, step in state.items()}


def stop_when(condition, *command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as kit:
        wait_until(lambda: kit.poll() is not None or condition(), seconds=900)
        kit.send_signal(signal.SIGTERM)
        said = kit.stderr.read().decode()
    assert (kit.returncode, "again to go on" in said) == (RUN_AGAIN, True), said


def launches():
    return list(Path("work").glob("*/standard/journal/*1.json"))


@pytest.mark.slow
@pytest.mark.usefixtures("cmake")
def test_the_kit_goes_on_after_a_stop_in_the_compile_and_one_in_standard(tiny_kit, monkeypatch):
    Path("absent").mkdir()
    for name in ("huggingface_hub", "rattler"):
        Path(f"absent/{name}.py").write_text("raise ImportError('the kit does not pack this')")
    monkeypatch.setenv("PYTHONPATH", str(Path("absent").absolute()))
    kit = [sys.executable, tiny_kit, "--work", "work", "--cpu"]
    run("--minutes", "0.00001", program=kit, code=RUN_AGAIN)
    assert outcomes()["standard"] == "to do"

    held, hold = Path("held").absolute(), Path("hold").absolute()
    hold.write_text(
        f'#!/bin/sh\ncase "$*" in *main.c*) mkdir "{held}" && exec sleep 999;; esac\nexec "$@"\n'
    )
    hold.chmod(0o755)
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", str(hold))
    stop_when(held.exists, *kit)
    assert (outcomes()["idle"], outcomes()["compile"]) == ("done", "unfinished")

    stop_when(launches, *kit)
    assert outcomes()["standard"] == "unfinished"
    first = Path("benchlock-results/runs/standard/journal/000001.json")
    before = first.read_text()

    # The tiny project has no server.
    printed = run(program=kit, code=1).stdout
    assert first.read_text() == before
    result = benchlock.load("benchlock-results/runs/standard")
    assert [cell.status for cell in result.cells] == ["ok"] * 10 + ["failed"] * 3
    assert list(result.models) == ["random-toy"]
    assert "Nothing was proved about a GPU" in printed
    assert outcomes()["gpu-check"] == "skipped"
    with tarfile.open("benchlock-results.tar.gz") as tar:
        assert "benchlock-results/sensors/idle/proc/meminfo" in tar.getnames()


@pytest.mark.slow
def test_the_kit_says_what_the_machine_lacks(tiny_kit):
    venv.create("bare", symlinks=True)
    said = run("--work", "work", program=["bare/bin/python", "-I", tiny_kit], code=3).stderr
    assert "pack it again with --has" in said
    with zipfile.ZipFile(tiny_kit) as kit, zipfile.ZipFile("other.pyz", "w") as other:
        other.writestr("__main__.py", kit.read("__main__.py"))
        other.writestr("kit.json", json.dumps({"python": "3.99"}))
    said = run("--work", "work", program=[sys.executable, "other.pyz"], code=3).stderr
    assert "is for Python 3.99" in said


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--out", "--work"])
def test_the_kit_empties_no_folder_but_its_own(tiny_kit, option):
    Path("mine/project").mkdir(parents=True)
    done = run("--work", "work", option, "mine", program=[sys.executable, tiny_kit], code=2)
    assert "holds other files" in done.stderr
    assert Path("mine/project").is_dir()


def test_pytorch_sees_the_machines_packages_and_none_of_the_kits(tmp_path):
    stages = Stages(tmp_path, tmp_path, toolchain.choose([]), "toy", "/modules/a b")
    python = [stages.own_python() / "bin/python", "-c"]
    # An engine is started with the worker's folder alone.
    path = run(
        "import sys; print(sys.prefix, sys.path[1:3])", program=python, env={"PYTHONPATH": "/w"}
    )
    assert path.stdout == f"{sys.prefix} ['/w', '/modules/a b']\n"


def test_nvml_is_recorded_as_it_answers(nvidia):
    nvidia("1080ti")
    run("idle", program=[sys.executable, ROOT / "kit/readings.py"])
    recorded = json.loads(Path("idle/nvml.json").read_text())
    assert recorded["cards"][0]["Name"] == "NVIDIA GeForce GTX 1080 Ti"
    [first] = recorded["series"][0]
    assert first["MemoryInfo"]["total"] == 11264 << 20
    assert "NotSupported" in first["TotalEnergyConsumption"]


@pytest.mark.builds
@pytest.mark.usefixtures("cmake")
def test_a_bare_python_runs_the_kit_to_its_end_with_no_network():
    if subprocess.run(["unshare", "--net", "ip", "link"], check=False).returncode:
        lacking("a network namespace needs root, unshare and ip")
    run("--out", "kit.pyz", program=PACK)
    assert Path("kit.pyz").stat().st_size < 60e6
    venv.create("bare", symlinks=True)
    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    kit = [*offline, "bare/bin/python", "kit.pyz", "--work", "work", "--cpu"]
    stop_when(lambda: any(Path("work/build/ggml").rglob("*.o")), *kit)
    assert outcomes()["compile"] == "unfinished"
    run(program=kit)
    cells = benchlock.load("benchlock-results/runs/standard").cells
    assert [cell.status for cell in cells] == ["ok"] * 13
