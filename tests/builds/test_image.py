"""images/cpu, built for real, with a real model in it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import benchlock
from benchlock.base.files import sha256_of_file
from benchlock.builds.docker_engine import LABEL
from benchlock.engines import service
from benchlock.recipes.build_inputs import pins
from support import (
    NOX,
    ROOT,
    in_image,
    inference_server,
    lacking,
    new_key,
    outcomes,
    run,
    run_in,
    start,
    wait_until,
    write_manifest,
)

pytestmark = pytest.mark.image
IN_DOCKER = ("--runtime", "docker", "--hardware", "cpu", "--out", "out")
SLOW = {"workload": "decode", "output_tokens": 3000, "threads": 1, "launches": 4, "repeats": 1}


@pytest.fixture(scope="module")
def small(docker, tmp_path_factory):
    out = tmp_path_factory.mktemp("small") / "a run: é"
    done = run("bench-cpu", "--", "--out", out, "--set=launches=1", "--set=threads=1", program=NOX)
    print(done.stderr, done.stdout)
    return out, benchlock.load(out)


@pytest.fixture
def image(small):
    return small[1].environment.runtime.image_id


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project to edit, and the environment that makes benchlock use it."""
    for name in ("harness", "images", "schemas"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return {"PYTHONPATH": str(tmp_path / "harness")}


def containers(docker):
    run_id = json.loads(Path("out/plan.json").read_text())["run_id"]
    return docker.client.api.containers(all=True, filters={"label": f"{LABEL}={run_id}"})


def test_both_engines_measure_the_same_weights(small):
    _, result = small
    assert [(cell.params.workload, cell.status) for cell in result.cells] == [
        (workload, "ok") for workload in ("prefill", "decode", "batch", "generate")
    ]
    assert len(result.models) == 1
    assert result.cells[1].unknown["energy_j"] == "the CPU's energy counter is masked in containers"


def test_the_result_says_what_the_image_was_built_from(small):
    out, result = small
    stack = result.environment.stack
    assert {name: sha256_of_file(out / "recipe" / name) for name in stack.files} == stack.files
    assert stack.base.packages_sha256
    assert result.environment.engines["llama"].version == pins().llama_cpp.commit
    assert pins().llama_cpp.commit.startswith(result.cells[0].launches[0].evidence.version)
    assert result.cells[3].launches[0].evidence.version == stack.engines["ollama"].version


@pytest.mark.skipif("BENCHLOCK_CMAKE_OPTIONS" in os.environ, reason="the build has other flags")
def test_the_kernels_are_chosen_for_this_processor(small):
    _, result = small
    assert (
        len([name for name in result.environment.engines["llama"].binaries if "-cpu-" in name]) > 5
    )
    if "avx2" in result.environment.host.cpu_flags:
        # llama-batched-bench loads its kernels before it starts to log.
        cells = (cell for cell in result.cells if cell.params.workload != "batch")
        kernels = {cell.launches[0].evidence.cpu_kernels for cell in cells}
        assert not kernels & {None, "x64", "sse42", "sandybridge"}


@pytest.fixture(scope="module")
def servers(small, tmp_path_factory):
    """Both pinned servers and one on the host's loopback, from one container."""
    smol = small[1].manifest["models"]["smol"]
    brief = {"prompt_tokens": 64, "output_tokens": 16, "threads": 1, "launches": 1, "repeats": 2}
    real = brief | {"engine": ["llama", "ollama"], "model": "smol", "baseline": "ollama"}
    with inference_server() as url:
        result, table = run_in(
            tmp_path_factory.mktemp("servers"),
            real | {"workload": "generate", "chat": [False, True]},
            real | {"workload": ["serve", "batch"], "concurrency": 2, "batch_size": 2},
            real | {"workload": "generate", "start": "cold", "warmup": 0},
            brief | {"workload": "generate", "engine": "host", "model": "theirs"},
            models={"smol": smol, "theirs": {"served_as": "plain"}},
            engines=small[1].manifest["engines"] | {"host": {"kind": "openai", "url": url}},
            words=IN_DOCKER[:4],
            code=0,
        )
    print(table)
    return result.cells


def test_ordinary_cells_are_ok_on_real_servers_and_on_the_hosts_loopback(servers):
    assert [cell.status for cell in servers] == ["ok"] * 11
    for cell in servers:
        assert outcomes(cell)["output_text"] == "pass"
        asked = 64 if cell.params.slots else 128
        assert {abs(sample.prompt_tokens - asked) for sample in cell.samples} <= {0, 1, 2}


def test_rivals_ran_with_the_same_context_and_slots(servers):
    for cell in (cell for cell in servers[:-1] if cell.params.slots):
        evidence = cell.launches[0].evidence
        assert (evidence.context, evidence.slots) == (cell.params.context, cell.params.slots)
    ratios = {(c.params.workload, bool(c.baseline.differs)) for c in servers if c.baseline}
    assert ratios == {("generate", True), ("serve", False), ("batch", True)}


def test_ollama_chats_with_a_template_whose_start_is_subtracted(servers):
    [chat] = [c for c in servers if c.params.chat and c.params.engine == "ollama"]
    assert 20 <= chat.samples[0].fixed_tokens <= 30  # SmolLM2's own system message


def test_a_cold_request_holds_its_loading(servers):
    for cell in (cell for cell in servers if cell.params.start == "cold"):
        assert all(s.first_token_ns - s.start_ns > s.load_ns > 10**7 for s in cell.samples)


def test_real_servers_keep_a_conversations_history_and_never_have_its_start(small, tmp_path):
    sizes = {"prompt_tokens": 256, "turn_tokens": 16, "output_tokens": 4, "turns": 2}
    once = {"threads": 1, "launches": 1, "warmup": 0, "probe": False}
    tables = {key: small[1].manifest[key] for key in ("models", "engines")}
    benchmark = {"workload": "conversation", "prompt_cache": [True, False]} | sizes | once
    result, _ = run_in(tmp_path, benchmark, **tables, words=IN_DOCKER[:4], code=0)
    for cell in result.cells:
        first, later = cell.samples
        assert abs(first.prompt_tokens - 256) <= 5
        # SmolLM2's template begins with 24 tokens of its own.
        assert first.cached_tokens < 30
        assert (later.cached_tokens >= first.prompt_tokens) == (cell.params.prompt_cache is None)
    assert len(result.cells) == 4


def test_no_certificate_or_compiler_is_in_the_image(docker, image):
    names = "-name bundle.crt -o -name extra.crt -o -name cc1plus -o -name llama-bench"
    assert in_image(docker, image, f"find / -xdev {names}").split() == [
        "/opt/benchlock/llama.cpp/bin/llama-bench"
    ]


def test_a_second_call_builds_nothing_and_a_harness_edit_compiles_nothing(
    docker, small, checkout, tmp_path
):
    assert json.loads(run("run", "small", *IN_DOCKER, "--dry-run", "--json").stdout)["work"] == []
    (tmp_path / "harness/benchlock/edit.py").write_text(f"# {tmp_path}\n")
    done = run("build", "cpu", "--verbose", env=checkout)
    docker.client.images.remove(done.stdout.strip())
    assert "Building cpu: harness" in done.stderr
    assert "Building CXX" not in done.stderr


@pytest.mark.builds
def test_a_plain_docker_build_makes_the_same_stack(docker, small, checkout, tmp_path):
    stack = small[1].environment.stack
    if bundle := os.environ.get("BENCHLOCK_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE"):
        shutil.copyfile(bundle, tmp_path / "images/ca/bundle.crt")
    network = os.environ.get("BENCHLOCK_BUILD_NETWORK", "default")
    options = [f"--network={network}", f"--build-arg=BASE={stack.base.image}", "--quiet"]
    # The classic builder, whose layers are at hand. BuildKit would compile again.
    command = ["docker", "build", "-f", "images/cpu/Dockerfile", *options, "."]
    built = run(program=command, env={"DOCKER_BUILDKIT": "0"}).stdout.strip()
    brief = ("--set=launches=1", "--set=threads=1", "--only=workload=decode")
    run("run", "small", *IN_DOCKER, "--image", built, *brief)
    assert benchlock.load("out").environment.stack == stack


@pytest.mark.builds
def test_an_image_for_ollama_alone_has_no_llama_cpp(docker, small):
    tag = run("build", "cpu", "--engine", "ollama").stdout.strip()
    assert "llama.cpp" not in in_image(docker, tag, "ls /opt/benchlock")
    assert "lacks llama.cpp" in run("run", "small", *IN_DOCKER, "--image", tag, code=3).stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_container_is_confined_and_goes_when_the_host_does(docker, image, model, how):
    words = ("run", write_manifest(SLOW), *IN_DOCKER, "--image", image)
    with start(*words) as process:
        wait_until(lambda: list(Path("out").glob("journal/*.json")))
        found = docker.client.api.inspect_container(containers(docker)[0]["Id"])
        process.send_signal(how)
        process.communicate()
    if how == signal.SIGKILL:
        wait_until(lambda: not containers(docker))
    assert not containers(docker)
    assert not Path("out/result.json").exists()

    host = found["HostConfig"]
    assert (host["NetworkMode"], host["Privileged"], host["CapDrop"]) == ("none", False, ["ALL"])
    assert {each["Source"]: each["RW"] for each in found["Mounts"]} == {
        str(model): False,
        os.environ["BENCHLOCK_HOST_LOCK"]: False,
        str(Path("out").absolute()): True,
    }
    run(*words, "--resume")
    assert benchlock.load("out").cells[0].metrics["decode_tok_s"].n == 4


def test_the_files_belong_to_a_caller_whom_the_image_does_not_know(image, model):
    uid = os.getuid() or 12345
    Path("out").mkdir()
    os.chown("out", uid, -1)
    as_caller = f"import os; os.getuid = lambda: {uid}; from benchlock.cli.main import main; main()"
    name = write_manifest(SLOW | {"output_tokens": 4, "launches": 1})
    run("run", name, *IN_DOCKER, "--image", image, program=[sys.executable, "-c", as_caller])
    assert Path("out/result.json").stat().st_uid == uid


@pytest.mark.builds
def test_a_bundles_stack_is_rebuilt_from_its_recipe_after_the_pins_have_moved_on(
    docker, small, moved_on
):
    out, theirs = small
    run("sign", out, "--key", new_key("key"), "--out", "b.tar.gz")
    words = ("reproduce", "b.tar.gz", "--signers=key.pub", "--only=workload=decode", "--trust")
    run(*words, "--out=out", env=moved_on, code=1)
    ours = benchlock.load("out")
    docker.client.images.remove(ours.environment.runtime.image_id, force=True)
    assert ours.environment.stack == theirs.environment.stack
    assert (ours.cells[0].status, ours.comparison.same_binaries) == ("ok", {"llama": True})


@pytest.mark.builds
def test_an_image_is_a_side_of_an_ab_and_is_built_again_to_reproduce_it(image, model):
    name = write_manifest({"workload": "prefill", "prompt_tokens": 8, "threads": 1, "repeats": 1})
    sides = ("--base", f"image:{image}", "--head", "set:ubatch=4")
    run("ab", name, *sides, "--pairs=1", "--out=out", "--key", new_key("key"))
    result = benchlock.load("out")
    assert [(cell.params.ubatch, cell.status) for cell in result.cells] == [(512, "ok"), (4, "ok")]
    assert outcomes(result.cells[1])["perplexity"] == "pass"
    assert not result.environment.stack.engines
    run("reproduce", "out.tar.gz", "--trust", "--search", model, "--out=again", code=1)
    assert set(benchlock.load("again").comparison.same_binaries.values()) == {True}


@pytest.fixture
def registry(tmp_path):
    if not shutil.which("docker-registry"):
        lacking("there is no docker-registry")
    address = f"127.0.0.1:{service.free_port()}"
    settings = {"storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}}
    Path("registry.yml").write_text(
        json.dumps({"version": "0.1", "http": {"addr": address}} | settings)
    )
    with (
        Path("registry.log").open("w") as log,
        subprocess.Popen(
            ["docker-registry", "serve", "registry.yml"], stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_until(lambda: "listening on" in Path("registry.log").read_text())
            yield address
        finally:
            server.kill()


@pytest.mark.builds
def test_a_pushed_image_is_pulled_by_its_digest_and_not_built(
    docker, small, registry, checkout, tmp_path
):
    stack = small[1].environment.stack
    (tmp_path / "noxfile.py").touch()
    line = run("push", "cpu", f"{registry}/benchlock", env=checkout).stdout
    reference = tomllib.loads((tmp_path / "images/pins.toml").read_text())["published"][stack.id]
    assert line == f'"{stack.id}" = "{reference}"\n'
    docker.client.images.remove(f"{registry}/benchlock:cpu-{stack.id[:12]}")
    assert not docker.image(reference)

    done = run("build", "cpu", "--engine", "ollama", "--verbose", env=checkout)
    record = json.loads(in_image(docker, done.stdout.strip(), "cat /opt/benchlock/stack.json"))
    docker.client.images.remove(done.stdout.strip())
    assert f"Pulling {registry}/benchlock" in done.stderr
    assert "compile.sh" not in done.stderr
    assert record["stack"] == stack.model_dump()


@pytest.mark.builds
def test_pytorch_trains_and_generates_in_the_image(docker, tmp_path):
    brief = {"launches": 1, "threads": 1, "repeats": 2, "batch_size": 2}
    result, table = run_in(
        tmp_path,
        brief | {"workload": "train", "sequence_length": 32},
        brief | {"workload": "generate", "prompt_tokens": 32, "output_tokens": 8},
        models={"smol": {"hub": "HuggingFaceTB/SmolLM2-135M-Instruct"}},
        engines={"torch": {"kind": "pytorch"}},
        words=IN_DOCKER[:4],
        code=0,
    )
    print(table)
    trained, generated = result.cells
    assert trained.samples[-1].step.loss < trained.samples[0].step.loss - 1
    assert outcomes(generated)["output_text"] == "pass"
    assert list(result.environment.stack.engines) == ["pytorch"]
