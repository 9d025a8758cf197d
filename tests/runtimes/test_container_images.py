"""Engines in other projects' images, built here in upstream's layout with real programs."""

import json
import shutil
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

import psutil
import pytest

import benchlock
from benchlock.base.errors import BadInputError
from benchlock.builds import steps, upstream
from benchlock.builds.docker_engine import DockerEngine
from benchlock.engines import service
from benchlock.recipes.build_inputs import pins
from benchlock.sources.container import ContainerImage
from support import lacking, new_key, run, start, wait_until, write_manifest

BRIEF = {"output_tokens": 4, "threads": 1, "launches": 1, "repeats": 1, "warmup": 0, "probe": False}
# With a ubatch this small, llama.cpp needs no BLAS, whose libraries would triple the image.
GENERATE = BRIEF | {"workload": "generate", "prompt_tokens": 8, "ubatch": 16}
RUN = ("run", "mine.toml", "--hardware=cpu", "--out=out")
LLAMA = "benchlock-test/llama.cpp:server"
OLLAMA = "benchlock-test/ollama:latest"


def built(engine, name, files, *instructions):
    """Build an image from the Debian base and these files, which are given by their paths in it."""
    base = upstream.obtain(engine, pins().images["debian"].reference, None)
    recipe = Path(tempfile.mkdtemp(), "Dockerfile")
    recipe.write_text("\n".join([f"FROM {base}", "COPY root /", *instructions]))
    with tempfile.TemporaryFile() as context:
        with tarfile.open(fileobj=context, mode="w", dereference=True) as archive:
            archive.add(recipe, "Dockerfile")
            for inside, path in files.items():
                archive.add(path, f"root{inside}")
        context.seek(0)
        engine.client.images.build(fileobj=context, custom_context=True, tag=name, rm=True)
    shutil.rmtree(recipe.parent)


def with_libraries(program, prefix):
    listed = subprocess.check_output(["ldd", program], text=True).split()
    return [Path(word) for word in listed if word.startswith(str(prefix))]


def build_ollama(engine, name=OLLAMA):
    prefix = steps.installed("ollama")
    files = {"/usr/bin/ollama": prefix / "bin/ollama", "/usr/lib/ollama": prefix / "lib/ollama"}
    for library in (prefix / "bin/ollama", prefix / "lib/ollama/libggml-cpu-x64.so"):
        files |= {f"/usr/lib/{path.name}": path for path in with_libraries(library, prefix)}
    entry = ["ENV OLLAMA_HOST=0.0.0.0:11434", 'ENTRYPOINT ["/bin/ollama"]', 'CMD ["serve"]']
    built(engine, name, files, *entry)


def build_llama(engine, name=LLAMA, programs=("llama-server", "llama-bench")):
    prefix = steps.installed("quantizer")
    files = {f"/app/{program}": prefix / "bin" / program for program in programs}
    libraries = with_libraries(prefix / "bin/llama-server", prefix)
    files |= {f"/app/{path.name}": path for path in libraries}
    entry = ["ENV LLAMA_ARG_HOST=0.0.0.0 LD_LIBRARY_PATH=/app", "WORKDIR /app"]
    built(engine, name, files, *entry, 'ENTRYPOINT ["/app/llama-server"]')


@pytest.fixture(scope="module")
def llama(docker):
    build_llama(docker)
    yield LLAMA
    docker.client.images.remove(LLAMA)


@pytest.fixture
def registry(tmp_path):
    if not shutil.which("docker-registry"):
        lacking("there is no docker-registry")
    address = f"127.0.0.1:{service.free_port()}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    settings = {"version": "0.1", "http": {"addr": address}, "storage": storage}
    Path("registry.yml").write_text(json.dumps(settings))
    command = ["docker-registry", "serve", "registry.yml"]
    with (
        Path("registry.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(lambda: "listening on" in Path("registry.log").read_text())
            yield address
        finally:
            server.kill()


def containers_of(engine, image):
    image_id = engine.client.images.get(image).id
    listed = engine.client.api.containers(all=True)
    return [container for container in listed if container["ImageID"] in image_id]


@pytest.mark.parametrize(
    ("reference", "kind", "program"),
    [
        ("ghcr.io/ggml-org/llama.cpp:full-cuda", "llama.cpp", None),
        ("ollama/ollama:0.24.0-rocm", "ollama", None),
        ("vllm/vllm-openai@sha256:" + "0" * 64, "openai", "vllm"),
        ("docker://lmsysorg/sglang:v0.5.23", "openai", "sglang"),
        ("127.0.0.1:5000/ollama/mine", None, None),
    ],
)
def test_an_images_name_tells_its_kind_of_engine(reference, kind, program):
    table = ContainerImage.engine_table(f"image:{reference}", reference)
    assert (table.get("kind"), table.get("command", [None])[0]) == (kind, program)


@pytest.mark.parametrize("reference", ["a b", "-x", "x@sha256:12", "https://x/y", "x?y=1"])
def test_what_is_no_images_name_is_refused(reference):
    with pytest.raises(BadInputError, match="not the name of an image"):
        ContainerImage.engine_table(f"image:{reference}", reference)


@pytest.mark.image
def test_llama_cpps_image_runs_what_it_has_programs_for(docker, llama, model):
    batch = BRIEF | {"workload": "batch", "prompt_tokens": 8}
    write_manifest(BRIEF | {"workload": "decode"}, GENERATE, batch)
    run(*RUN, f"--engine=image:{llama}")
    result = benchlock.load("out")
    assert [cell.status for cell in result.cells] == ["ok", "ok", "skipped"]
    assert "has no llama-batched-bench" in result.cells[2].reason
    # A launcher alone holds about 10 MiB.
    assert result.cells[1].launches[0].evidence.peak_bytes > 25_000_000
    build = result.environment.engines["e"]
    assert build.origin.reference.endswith(docker.client.images.get(llama).id)
    assert (bool(build.commit), build.repeatable) == (True, False)
    assert not containers_of(docker, llama)


@pytest.mark.image
@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_the_port_is_on_loopback_and_nothing_outlives_a_kill(runtime, model):
    if not shutil.which(runtime):
        lacking(f"there is no {runtime}")
    engine = DockerEngine.connect(runtime)
    build_ollama(engine)
    write_manifest(GENERATE | {"repeats": 5000})
    try:
        with start(*RUN, f"--engine=image:{OLLAMA}", f"--runtime={runtime}") as host:
            try:
                [port] = wait_until(
                    lambda: [p for c in containers_of(engine, OLLAMA) for p in c["Ports"] or ()]
                )
                wait_until(lambda: answers(port["PublicPort"]))
                assert port["IP"] == "127.0.0.1"
            finally:
                # Every process of benchlock's goes at once, so none of them can clean up.
                processes = [psutil.Process(host.pid)]
                processes += processes[0].children(recursive=True)
                ours = [p for p in processes if "benchlock" in " ".join(p.cmdline()[:5])]
                for end in (psutil.Process.suspend, psutil.Process.kill):
                    list(map(end, (p for p in ours if p.name().startswith("python"))))
        wait_until(lambda: not containers_of(engine, OLLAMA), seconds=30)
    finally:
        engine.client.images.remove(OLLAMA, force=True)


def answers(port):
    with socket.socket() as client:
        if client.connect_ex(("127.0.0.1", port)):
            return False
        try:
            client.sendall(b"GET /api/version HTTP/1.0\r\n\r\n")
            return b"200" in client.recv(100)
        except ConnectionError:
            return False


@pytest.mark.builds
def test_a_command_in_an_image_is_a_side_of_an_ab(docker, llama, model):
    command = ["llama-server", "-m", "{model}", "--host", "127.0.0.1", "--port", "{port}"]
    command += ["-ub", "{ubatch}"]
    write_manifest(GENERATE, engine={"kind": "openai", "command": command, "health": "/health"})
    run("ab", *RUN[1:], f"--base=image:{llama}", f"--head=image:{llama}", "--pairs=1")
    assert [cell.status for cell in benchlock.load("out").cells] == ["ok", "ok"]
    assert not containers_of(docker, llama)


@pytest.mark.builds
def test_a_reproduction_pulls_the_digest_only_with_trust(docker, registry, model, tmp_path):
    name = f"{registry}/ollama/ollama:test"
    build_ollama(docker, name)
    docker.client.images.push(name)
    docker.client.images.remove(name)
    write_manifest(GENERATE | {"prompt_tokens": 400})
    run(*RUN, f"--engine=image:{name}", "--key", new_key("key"))
    [build] = benchlock.load("out").environment.engines.values()
    assert build.version
    docker.client.images.remove(build.origin.reference)

    words = ("reproduce", "out.tar.gz", "--signers=key.pub", "--search", model, "--budget=0")
    empty = {"HOME": str(tmp_path / "home"), "BENCHLOCK_CACHE": str(tmp_path / "cache")}
    assert build.origin.reference in run(*words, code=1, env=empty).stderr
    assert not docker.image(build.origin.reference)
    run(*words, "--trust", "--out=again", code=1, env=empty)
    docker.client.images.remove(build.origin.reference)
    [again] = benchlock.load("again").environment.engines.values()
    assert (again.origin, again.binaries) == (build.origin, build.binaries)
