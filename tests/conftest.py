import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

from benchlock import cache
from benchlock.base.errors import MissingRequirementError
from benchlock.builds import steps
from benchlock.builds.docker_engine import DockerEngine
from benchlock.recipes.build_inputs import TODAY
from generated import write_model
from standins import nvidia as nvidia_cards
from standins import servers
from support import ROOT, STANDINS, inference_server, lacking

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_machine_lock(tmp_path_factory):
    """Keep the tests apart from this machine's own benchmarks and from the user's history."""
    # No connection can be made to port 0, so no test asks the real GitHub for a release.
    os.environ["GITHUB_API_URL"] = "http://127.0.0.1:0"
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["BENCHLOCK_HOST_LOCK"] = str(tmp_path_factory.mktemp("turn") / "lock")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("BENCHLOCK_CACHE", str(cache.root()))
    # Hundreds of short processes would each compile the package again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHLOCK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf")


@pytest.fixture(scope="session")
def real_llama():
    """A prebuilt llama.cpp, older than the pinned one and with other flags."""
    return {"kind": "llama.cpp", "path": str(steps.installed("quantizer") / "bin")}


@pytest.fixture(scope="module")
def url():
    """The stand-in inference server's."""
    with inference_server() as address:
        yield address


@pytest.fixture
def standin_llama(tmp_path):
    """Gives the manifest's engine table, with the stand-in's settings as keywords."""
    program = tmp_path / "build" / "llama-bench"
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -S "{STANDINS / "llama_bench.py"}" "$@"\n'
    )
    program.chmod(0o755)

    def engine(**env):
        gpu = {name: os.environ[name] for name in ["STANDIN_GPU"] if name in os.environ}
        settings = gpu | {name: str(value) for name, value in env.items()}
        return {"kind": "llama.cpp", "path": str(program.parent), "env": settings}

    return engine


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("gcc"):
        lacking("the stand-in for NVML needs gcc")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, STANDINS / "nvml.c"], check=True)
    return library


@pytest.fixture
def sysroot(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHLOCK_SYSROOT", str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.fixture
def nvidia(nvml_library, sysroot, tmp_path, monkeypatch):
    """Puts cards in the machine, for the processes that the test starts. Returns their UUIDs."""
    folder = tmp_path / "gpu"
    folder.mkdir()
    monkeypatch.setenv("STANDIN_GPU", str(folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent))

    def install(*cards, driver="580.82.07"):
        """A card is a name of `standins.nvidia.KNOWN`, or a `Card`."""
        chosen = [nvidia_cards.KNOWN[each] if isinstance(each, str) else each for each in cards]
        return nvidia_cards.install(folder, sysroot, chosen, driver)

    return install


@pytest.fixture
def standin_docker(tmp_path_factory, monkeypatch):
    with servers.running(servers.Docker(tmp_path_factory.mktemp("d") / "sock")) as server:
        monkeypatch.setenv("DOCKER_HOST", server.url)
        yield server


@pytest.fixture(scope="session")
def docker():
    try:
        return DockerEngine.connect()
    except MissingRequirementError:
        return lacking("no Docker engine answers")


@pytest.fixture
def moved_on(tmp_path):
    """The environment of a later checkout, with another llama.cpp, Ollama and compile step."""
    for name in ("harness", "images", "schemas"):
        shutil.copytree(ROOT / name, tmp_path / "later" / name)
    shutil.copytree(
        ROOT / "results", tmp_path / "later/results", ignore=shutil.ignore_patterns("runs")
    )
    commit = TODAY.version("llama.cpp")
    for path in (tmp_path / "later/images").rglob("*"):
        if path.is_file() and path.name != "released.toml":
            text = path.read_text().replace(commit, "0" * 40)
            if path.name == "ollama.json":
                text = text.replace(TODAY.version("ollama"), "99.0")
            path.write_text(f"{text}exit 1\n" if path.name == "compile.sh" else text)
    return {"PYTHONPATH": str(tmp_path / "later/harness")}
