"""What a first run meets: drivers, sizes, the disk, a registry out of reach, and --prebuilt."""

import json
import logging
from http.server import ThreadingHTTPServer

import docker
import pytest

from benchlock import cache
from benchlock.base.errors import MissingRequirementError
from benchlock.base.units import GIB
from benchlock.builds import upstream
from benchlock.builds.docker_engine import DockerEngine
from benchlock.bundle.risks import is_released
from benchlock.hardware import doctor
from benchlock.hardware.target import Target, resolve
from benchlock.recipes.build_inputs import TODAY, pins
from benchlock.recipes.catalog import catalog
from benchlock.recipes.recipe import Recipe
from benchlock.records.machine import Gpu, Hardware
from benchlock.run.request import Request
from benchlock.runtimes import containers, passthrough
from benchlock.sources import pinned
from benchlock.telemetry.sensor import FoundGpu
from standins import servers, sysfs
from support import measured, plan_of, run, run_in, write_manifest


def nvidia_target(architecture, driver):
    facts = {"id": "gpu-0", "vendor": "nvidia", "name": "card", "pci_id": "10de:0"}
    gpu = Gpu(**facts, architecture=architecture, driver=driver)
    hardware = Hardware(name="card", title="card", gpus=[gpu])
    return Target(hardware, "cuda-sm86", architecture, [FoundGpu(gpu, "GPU-0")])


def findings(target, engine=None, **versions):
    return {
        each.name: each
        for each in (*doctor.for_target(target, versions), *passthrough.findings(target, engine))
    }


@pytest.mark.parametrize("architecture", ["61", "86"])
@pytest.mark.parametrize(("driver", "outcome"), [("535.104.05", "pass"), ("530.30.02", "fail")])
def test_ollama_is_asked_the_driver_of_its_pinned_version(architecture, driver, outcome):
    target = nvidia_target(architecture, driver)
    for version in (TODAY.version("ollama"), pins().images["ollama"].reference):
        assert findings(target, ollama=version)["driver for Ollama"].outcome == outcome
    assert "driver for Ollama" not in findings(target, ollama="ollama/ollama:0.1.0")


def test_rootless_docker_is_told_how_to_pass_an_nvidia_card(standin_docker, sysroot):
    target, rootless = nvidia_target("86", "580.1"), {"SecurityOptions": ["name=rootless"]}
    standin_docker.info |= rootless
    assert "no-cgroups" in findings(target, DockerEngine.connect())["rootless"].fix
    config = "[nvidia-container-cli]\nno-cgroups = true"
    sysfs.write(sysroot, {"etc/nvidia-container-runtime/config.toml": config})
    assert findings(target, DockerEngine.connect())["rootless"].outcome == "pass"
    standin_docker.info = rootless
    assert "systemctl --user" in findings(target, DockerEngine.connect())["toolkit"].fix


def test_rootless_podman_runs_as_the_caller_and_keeps_the_groups(standin_docker, sysroot):
    sysfs.amd_gpu(sysroot)
    # As Podman 4.3.1 answers an ordinary user.
    standin_docker.info = {"Rootless": True, "SecurityOptions": ["name=seccomp,profile=default"]}
    standin_docker.component = "Podman Engine"
    podman = DockerEngine.connect()
    assert containers.confined_settings(podman, "image")["user"] == "0:0"
    assert passthrough.settings(podman, resolve("gpu", [], None))["group_add"] == ["keep-groups"]


def test_ollama_on_a_radeon_pulls_nothing_of_amds_development_image():
    def images(*engines):
        return set(Recipe.read("rocm-gfx1151", engines, {}).up_to("harness").arguments.values())

    rocm = pins().images["rocm"].reference
    assert rocm not in images("ollama")
    assert pins().images["ollama_rocm"].reference in images("ollama")
    assert rocm in images("ollama", "llama.cpp")


class Registry(servers.Handler):
    """As the distribution specification has it: a token first, then an index, then a manifest."""

    def do_GET(self):  # noqa: N802
        if self.path == "/token?service=here&scope=repository%3Aa%2Fb%3Apull":
            return self.answer({"token": "anyone"})
        if self.headers["Authorization"] != "Bearer anyone":
            realm = f"http://{self.headers['Host']}/token"
            challenge = f'Bearer realm="{realm}",service="here",scope="repository:a/b:pull"'
            return self.answer({}, 401, {"WWW-Authenticate": challenge})
        kinds = [
            {"digest": each, "platform": {"architecture": each}} for each in ("arm64", "amd64")
        ]
        known = {
            "/v2/a/b/manifests/sha256:1": {"manifests": kinds},
            "/v2/a/b/manifests/arm64": {"layers": [{"size": 1}]},
            "/v2/a/b/manifests/amd64": {"layers": [{"size": GIB}, {"size": GIB // 2}]},
        }
        return self.answer(known.get(self.path, {}), 200 if self.path in known else 404)


def test_a_pull_is_announced_with_its_registrys_size():
    with servers.running(ThreadingHTTPServer(("127.0.0.1", 0), Registry)) as server:
        name = f"127.0.0.1:{server.server_port}/a/b:1"
        assert str(upstream.pull_work(f"{name}@sha256:1")) == f"pull {name}: 1.5 GiB"
        assert str(upstream.pull_work(name)) == f"pull {name}: its registry did not give its size"


def unreachable(*_):
    raise docker.errors.APIError("no such host")


@pytest.fixture
def no_images(standin_docker, monkeypatch):
    """An engine that answers, has no image and can pull none."""
    monkeypatch.setattr(DockerEngine, "image", lambda *_: None)
    monkeypatch.setattr(DockerEngine, "tags", lambda *_: {})
    monkeypatch.setattr(upstream, "_pull", lambda *_: "manifest unknown")
    monkeypatch.setattr(upstream.shutil, "which", lambda _: None)
    monkeypatch.setattr(upstream, "download_bytes", lambda _: None)
    monkeypatch.setattr(upstream, "_fetch_manifest", unreachable)
    monkeypatch.setattr(docker.APIClient, "inspect_distribution", unreachable)


def test_a_full_disk_stops_a_run_that_compiles_nothing(no_images, monkeypatch):
    prepared = plan_of(Request("quick", hardware="cpu", runtime="docker", engines=["ollama"]))
    monkeypatch.setattr(upstream, "download_bytes", lambda _: 3 * GIB)
    monkeypatch.setattr(cache, "free_bytes", lambda _: 5 * GIB)
    assert "compile" not in {each.kind for each in prepared.todo}
    with pytest.raises(
        MissingRequirementError, match=r"5.0 GiB is free in .*; the engines take about 12"
    ):
        measured(prepared)


def test_a_base_that_cannot_be_pulled_shows_before_any_download(no_images, empty_cache):
    prepared = plan_of(Request("quick", hardware="cpu", runtime="docker", engines=["ollama"]))
    with pytest.raises(MissingRequirementError, match="manifest unknown"):
        measured(prepared)
    assert not list(empty_cache.rglob("*.safetensors*"))


@pytest.mark.slow
def test_auto_goes_on_natively_and_resumes_there(no_images, model, caplog, tmp_path):
    brief = {"workload": "decode", "output_tokens": 4, "launches": 1, "repeats": 2, "threads": 1}
    request = Request(write_manifest(brief), hardware="cpu", prebuilt=True, out=tmp_path / "out")
    with caplog.at_level(logging.WARNING):
        result = measured(plan_of(request))
    assert "cannot be reached, so the engines run natively" in caplog.text
    assert (result.environment.runtime.name, result.good) == ("native", True)
    resumed = plan_of(Request(**vars(request) | {"resume": True}))
    assert resumed.runtime.name == "native"


@pytest.mark.parametrize("card", ["3090ti", "1080ti"])
def test_quick_without_a_container_still_measures_an_nvidia_card(nvidia, card):
    nvidia(card)
    done = run("run", "quick", "--runtime=native", "--dry-run", "--json")
    plan = json.loads(done.stdout)
    cells = {(c["params"]["engine"], c["params"]["device"], c["skipped"]) for c in plan["cells"]}
    assert cells == {("llama", "gpu", None)}
    assert "compile" not in {each["kind"] for each in plan["work"]}


@pytest.mark.parametrize(
    ("architecture", "driver", "build"),
    [
        *[(each, "580.82.07", "7880") for each in ("86", "89", "100", "120")],
        *[(each, "580.82.07", "6800") for each in ("61", "70", "75", "80", "90")],
        ("86", "535.104.05", "6800"),
    ],
)
def test_each_nvidia_card_gets_a_ready_build_that_runs_on_it(architecture, driver, build):
    lock = pinned.lock_for(nvidia_target(architecture, driver))
    assert TODAY.packages(lock)["llama.cpp"]["version"] == build


def test_a_card_that_no_ready_build_fits_is_refused():
    radeon = Target(Hardware(name="card", title="Radeon"), "rocm-gfx1151", "gfx1151")
    for target in (radeon, nvidia_target("100", "570.86.10")):
        with pytest.raises(MissingRequirementError, match=r"No prebuilt llama\.cpp fits"):
            pinned.lock_for(target)


@pytest.mark.parametrize("lock", pins().prebuilt)
def test_a_prebuilt_image_compiles_nothing_and_keeps_its_lock_in_another_runtime(lock):
    backend = pins().prebuilt[lock].backend
    image = next(name for name, each in catalog().images.items() if each.backend == backend)
    recipe = Recipe.read(image, ["llama.cpp"], {}, TODAY.with_prebuilt(lock))
    assert "compile.sh" not in recipe.up_to("harness").dockerfile()
    assert recipe.stack().pins_only().prebuilt == lock


@pytest.mark.slow
def test_prebuilt_is_offered_before_a_compile_and_is_a_stack_of_its_own(model, tmp_path):
    other_flags = {"BENCHLOCK_CMAKE_OPTIONS": "-DNEVER_COMPILED=ON"}
    words = ["--runtime=native", "--hardware=cpu"]
    offer = run("run", write_manifest(), *words, "--dry-run", "--json", env=other_flags).stdout
    assert "nor does --prebuilt" in json.loads(offer)["notes"][0]

    result, table = run_in(
        tmp_path,
        {"workload": "decode", "output_tokens": 4, "launches": 1, "repeats": 2, "threads": 1},
        models={"m": {"path": "model.gguf"}},
        engines={"e": {"kind": "llama.cpp"}},
        words=[*words, "--prebuilt"],
        env=other_flags,
        code=0,
    )
    build, stack = result.environment.engines["e"], result.environment.stack
    assert (build.version, build.prebuilt, build.pinned) == ("b9222", True, True)
    assert list(stack.files) == ["images/locks/quantizer.json"]
    assert is_released(stack)
    assert "2 to 2.8 times" in " ".join(table.split())
