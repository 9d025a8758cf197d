"""What can be named in place of a manifest: models, folders, servers and earlier runs."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests

import benchlock
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.cli.options import counts_of
from benchlock.engines.service import free_port
from benchlock.manifest import matrix
from benchlock.run.ab import AbDesign
from benchlock.run.read import read
from benchlock.run.request import Request
from generated import write_model
from support import inference_server, plan_of, run, write_manifest

ONE_MODEL = {"data": [{"id": "m"}]}
PLAIN = {"/v1/models": ONE_MODEL, "/v1/completions": {}}
OLLAMA = {
    "/v1/models": {"data": [{"id": "smol:latest", "owned_by": "library"}]},
    "/api/tags": {"models": [{"name": "smol:latest"}]},
    "/api/version": {"version": "0.24.0"},
}


def manifest_of(*words, **options):
    request = Request(words[0] if words else "", further_words=words[1:], **options)
    return read(request).variant([], request.settings)


def cells_of(*words, **options):
    return list(matrix.expand(manifest_of(*words, **options), matrix.MachineDefaults()).values())


@contextmanager
def serving(routes, otherwise=404):
    """Yield a server's URL and the keys that it gets. A route has JSON, a page or a status."""
    keys = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            answer = routes.get(self.path, otherwise)
            is_redirect = isinstance(answer, str) and answer.startswith("http")
            self.send_response(307 if is_redirect else answer if isinstance(answer, int) else 200)
            if is_redirect:
                self.send_header("Location", answer)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", keys
        finally:
            server.shutdown()


def test_a_folder_gives_its_whole_models_and_says_what_it_leaves_out(caplog):
    Path("models/deep").mkdir(parents=True)
    good = write_model(Path("models/good.GGUF"))
    write_model(Path("models/deep/split.gguf"), tensors_a_part=8)
    write_model(Path("models/mmproj-good.gguf"))
    Path("models/cut.gguf").write_bytes(good.read_bytes()[:-100])
    Path("models/._good.gguf").write_bytes(b"\0")
    caplog.set_level("INFO")
    assert list(manifest_of("models").models) == ["good", "split"]
    assert [name for name in ("mmproj", "cut.gguf", "._good") if name in caplog.text] == [
        "mmproj",
        "cut.gguf",
    ]
    by_shell = manifest_of(*sorted(map(str, Path("models").rglob("[!.]*.*"))))
    assert by_shell.models.keys() == manifest_of("models/**/*.*").models.keys() == {"good", "split"}


def test_a_folder_of_200_models_is_400_tests(model):
    Path("many").mkdir()
    for number in range(200):
        os.link(model, f"many/m{number}.gguf")
    assert len(cells_of("many")) == 400


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["empty"], "no GGUF file in the folder empty"),
        (["none/*.gguf"], "No file matches"),
        (["nosuch"], r"(?s)You can name GGUF files.*which-quant +Speed"),
        (["quik"], 'Did you mean "quick"'),
        (["quick", "4096"], "with commas"),
        (["owner/name"], "hf:owner/name"),
        (["quick", "small"], "cannot run in one command"),
        ([], "Name what to measure"),
        (["http://me:hunter2@127.0.0.1/v1"], "^(?!.*hunter2).*may not hold a user"),
    ],
)
def test_a_word_that_names_nothing_gets_its_cause(words, cause):
    Path("empty").mkdir()
    with pytest.raises(BadInputError, match=cause):
        manifest_of(*words)


def test_every_model_is_kept_and_those_of_one_name_are_told_apart():
    for folder in "ab":
        Path(folder).mkdir()
        write_model(Path(folder, "m.gguf"))
    page = "https://huggingface.co/o/n/blob/main/n-Q2_K.gguf"
    words = ["a/m.gguf", "b/m.gguf", "./a/m.gguf", "hf:o/n:Q4_0", page, "smol:q8"]
    models = manifest_of("quick", models=words).models
    assert list(models) == ["a-m", "b-m", "n-Q4_0", "n-Q2_K", "smol:q8"]
    assert (models["n-Q2_K"].hub, models["n-Q2_K"].file) == ("o/n", "n-Q2_K.gguf")


def test_the_options_choose_the_workload_and_the_names_the_engine(model):
    def tests(word, **options):
        return [(c.engine, c.workload, c.depth, c.concurrency) for c in cells_of(word, **options)]

    assert tests(str(model), axes={"depth": [0, 64]}) == [
        ("llama", workload, depth, None) for workload in ("prefill", "decode") for depth in (0, 64)
    ]
    served = [("ollama", "serve", None, streams) for streams in (1, 2)]
    assert tests("smol:q8", axes={"concurrency": [1, 2]}) == served
    assert tests("smol:q8", settings=["concurrency=1,2"]) == served
    [limited] = cells_of(str(model), command="capacity")
    [own] = cells_of(str(model), command="capacity", axes={"max_e2e_ms": [900]})
    assert (limited.max_ttft_ms, own.max_ttft_ms, own.max_e2e_ms) == (2000, None, 900)


def test_quants_that_exist_are_compared_without_a_conversion():
    files = [str(write_model(Path(f"m-{quant}.gguf"), quant=quant)) for quant in ("Q4_0", "F16")]
    for manifest in (manifest_of(*files, quality=True), manifest_of("which-quant", *files)):
        assert [model.quant for model in manifest.models.values()] == [None, None]
        cells = matrix.expand(manifest, matrix.MachineDefaults()).values()
        assert {cell.reference for cell in cells if cell.workload == "quality"} == {"m-F16"}
    with pytest.raises(BadInputError, match="two or more"):
        manifest_of(files[0], quality=True)


def test_set_takes_commas_a_load_and_the_keys_of_the_only_engine():
    name = write_manifest({"workload": "generate"})
    settings = ["concurrency=1, 2", "flash_attention=on,off", "tensor_split=3,1", "path=bin"]
    cells = cells_of(name, settings=settings)
    assert {(c.workload, c.tensor_split) for c in cells} == {("serve", "3/1")}
    assert len({(c.concurrency, c.flash_attention) for c in cells}) == 4
    assert manifest_of(name, settings=settings).engines["e"].path == str(Path("bin").absolute())


def test_a_pattern_in_a_manifest_is_a_model_for_each_file():
    for name in "ab":
        write_model(Path(f"{name}.gguf"))
    name = write_manifest({"workload": "decode", "model": "m"}, model={"path": "*.gguf"})
    assert [cell.model for cell in cells_of(name)] == ["a", "b"]


def test_lists_of_numbers():
    assert counts_of("depth", ["0, 4k", "[512,0]"]) == [0, 4096, 512]
    for text in ("1,024", "-1", "1.5", "", "many"):
        with pytest.raises(BadInputError, match="--prompt-tokens"):
            counts_of("prompt_tokens", [text])


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/#/chat"])
def test_a_url_is_taken_with_any_ending(ending):
    with serving(PLAIN) as (url, _):
        manifest = manifest_of(url + ending)
    assert manifest.engines["server"].url == f"{url}/v1"
    assert manifest.models["m"].served_as == "m"


@pytest.mark.parametrize(
    ("routes", "name", "kind", "chat"),
    [
        (PLAIN | {"/props": {"default_generation_settings": {}}}, "llama", "llama.cpp", False),
        (
            PLAIN | {"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}},
            "vllm",
            "openai",
            False,
        ),
        (OLLAMA, "ollama", "ollama", False),
        ({"/v1/models": ONE_MODEL, "/v1/chat/completions": {}}, "server", "openai", True),
    ],
)
def test_the_engine_and_its_route_are_recognized(routes, name, kind, chat):
    with serving(routes) as (url, _):
        manifest = manifest_of(url.removeprefix("http://"))
    assert manifest.engines[name].kind == kind
    assert [cell.chat for cell in matrix.expand(manifest, matrix.MachineDefaults()).values()] == [
        chat
    ]


def test_one_of_several_models_must_be_chosen():
    with serving(PLAIN | {"/v1/models": {"data": [{"id": "a:latest"}, {"id": "b"}]}}) as (url, _):
        with pytest.raises(BadInputError, match="--model a:latest\n  --model b"):
            manifest_of(url)
        with pytest.raises(BadInputError, match='no model "c"'):
            manifest_of(url, models=["c"])
        assert [cell.model for cell in cells_of(url, models=["A", "b"])] == ["a:latest", "b"]


@pytest.mark.parametrize(
    ("routes", "otherwise", "cause"),
    [
        ({}, "<!doctype html><title>Open WebUI</title>", "serves a web page"),
        ({"/": "<html>"}, 404, "serves a web page"),
        ({}, 401, "wants a key .* --api-key-env"),
        ({"/v1/models": ONE_MODEL}, 401, "wants a key"),
        ({"/v1/models": ONE_MODEL}, 404, "neither /completions"),
        ({}, 500, "no list of models .HTTP 500"),
    ],
)
def test_a_url_that_cannot_be_measured_gets_its_cause(routes, otherwise, cause):
    with serving(routes, otherwise) as (url, _), pytest.raises(BadInputError, match=cause):
        manifest_of(url)


def test_a_server_that_is_down_is_a_missing_requirement():
    with pytest.raises(MissingRequirementError, match="No server answers"):
        manifest_of(f"http://127.0.0.1:{free_port()}")


def test_a_key_goes_only_to_the_server_that_it_is_for(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "never-asked-for")
    monkeypatch.setenv("MINE", "a-secret-key")
    with serving(PLAIN) as (first, to_first), serving(PLAIN) as (second, to_second):
        with pytest.raises(BadInputError, match="only to the server"):
            manifest_of(first, second, key_variables=["MINE"])
        manifest = manifest_of(first, second, key_variables=[f"{first}=MINE"])
        redirecting = serving({}, f"{second}/v1/models")
        with redirecting as (front, _), pytest.raises(BadInputError, match="redirects"):
            manifest_of(front, key_variables=["MINE"])
        with pytest.raises(BadInputError, match=r"^(?!.*a-secret-key)"):
            manifest_of(first, key_variables=["a-secret-key"])
    assert (set(to_first), set(to_second)) == ({"Bearer a-secret-key"}, {None})
    assert [engine.api_key_env for engine in manifest.engines.values()] == ["MINE", None]


def test_an_ab_takes_two_servers_as_its_sides():
    with serving(PLAIN) as (first, _), serving(OLLAMA) as (second, _):
        request = Request(first, further_words=[second], command="ab", runtime="native")
        experiment = plan_of(request, AbDesign()).experiment
        with pytest.raises(BadInputError, match="two sides"):
            plan_of(Request(first, command="ab", runtime="native"), AbDesign())
    engines, models = experiment.manifest.engines, experiment.manifest.models
    assert [(engines[c.engine].url, models[c.model].served_as) for c in experiment.runnable] == [
        (f"{first}/v1", "m"),
        (second, "smol:latest"),
    ]


@pytest.mark.slow
def test_the_manifest_that_a_run_saved_can_be_locked(model, standin_llama):
    engine = ("--engine", standin_llama()["path"])
    brief = ("--only=workload=decode", "--output-tokens=8", "--set=launches=1")
    run("run", model, *engine, *brief, "--out=one")
    saved = Path("one/manifest.lock").read_text()
    assert run("lock", "one/manifest.toml").stdout == saved


@pytest.mark.slow
def test_a_url_is_measured_and_its_run_can_be_done_again():
    sizes = ("--prompt-tokens", "32", "--output-tokens", "8,16", "--set", "launches=1")
    with inference_server() as url:
        # This spelling of the address is taken for another machine, whose name is not stored.
        far = url.replace("127.0.0.1", "127.1")
        table = run("run", far, "--model", "plain", *sizes, "--only=output_tokens=8", "--out=one")
        run("run", "one", "--out=two")
        edited = manifest_of("one/manifest.toml")
    for title in ("total tok/s", "per request", "TTFT ms", "ITL ms"):
        assert title in next(line for line in table.stdout.splitlines() if "status" in line)
    assert "127.1" not in Path("one/manifest.toml").read_text()
    assert edited.engines["server"].url == f"{far}/v1"
    [first], [second] = (benchlock.load(name).cells for name in ("one", "two"))
    assert (second.status, second.params) == ("ok", first.params)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, None),
        ({"key": Path("key")}, 5),
        ({"key": Path("key"), "command": "tune"}, None),
        ({"key": Path("key"), "settings": ["launches=2"]}, None),
    ],
)
def test_a_signed_run_takes_the_launches_that_a_reproduction_needs(model, options, tolerance):
    assert manifest_of(str(model), **options).tolerance_percent == tolerance


@pytest.mark.parametrize(("warmup", "fits_again"), [(1, False), (0, True)])
def test_later_passes_reuse_the_fitted_prompt_if_they_have_a_warm_up(warmup, fits_again):
    sizes = ("--prompt-tokens=200", "--output-tokens=8", "--set=probe=false")

    def unmeasured_requests(passes):
        with inference_server() as url:
            settings = (f"--set=launches={passes}", f"--set=warmup={warmup}", f"--out={passes}")
            run("run", url, "--model=plain", *sizes, *settings)
            return sum(entry["tokens"] == 1 for entry in requests.get(f"{url}/log").json())

    assert (unmeasured_requests(2) > unmeasured_requests(1)) == fits_again
    [cell] = benchlock.load("2").cells
    assert cell.status == "ok"
    assert {sample.prompt_tokens for sample in cell.samples} == {200}


def test_a_run_of_a_url_loads_no_library_for_containers_or_downloads(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with inference_server() as url:
        words = ["run", url, "--model=plain", "--output-tokens=2", "--set=launches=1"]
        ended = subprocess.run(
            [sys.executable, "-m", "benchlock", *words], capture_output=True, text=True, check=True
        )
    loaded = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "pydantic" in loaded
    assert not loaded & {"docker", "requests", "huggingface_hub", "jinja2", "filelock"}
