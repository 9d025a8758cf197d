"""Secrets, private text and private paths are in nothing that a run stores or shares."""

import base64
import json
import random
import shlex
import shutil
import string
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import pytest

import benchlock
from benchlock.base.errors import BadInputError
from benchlock.bundle.results import opened
from benchlock.manifest import matrix
from benchlock.manifest.document import with_withheld_values
from benchlock.manifest.known_settings import require_cmake_settings
from benchlock.manifest.manifest import Manifest
from benchlock.records.redaction import Redactor
from benchlock.report import formats
from generated import write_model
from standins import servers
from support import ONCE, STANDINS, new_key, run, write_manifest

SCRIPTS = [(0x4E00, 0x9FA5), (0x0410, 0x044F), (0x0627, 0x063A), (0xAC00, 0xD7A3), (0x0E01, 0x0E2E)]


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


class Planter:
    """Makes random secrets and texts, and finds them again."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.planted = []

    def _drawn(self, alphabet, length):
        self.planted.append("".join(self.random.choices(alphabet, k=length)))
        return self.planted[-1]

    def name(self):
        return "".join(self.random.choices(string.ascii_lowercase, k=7))

    def token(self):
        return self._drawn(string.ascii_letters + string.digits, 14)

    def number(self):
        return int("7" + self._drawn(string.digits, 11))

    def text(self):
        first, last = self.random.choice(SCRIPTS)
        return self._drawn([chr(code) for code in range(first, last + 1)], 7)

    def ascii_secret(self):
        shapes = ["{}", "Bearer {}", "sk-{}", "/{}/x+==", "-{}", "a='{}' \"b\"", "{}=", "u:{}@h"]
        return self.random.choice(shapes).format(self.token())

    def secret(self):
        return str(self.random.choice([self.ascii_secret, self.text, self.number])())

    def arguments(self):
        flag, variable = f"--{self.name()}", self.name().upper()
        words = [flag, self.secret(), f"{flag}={self.secret()}", self.secret()]
        return [*words, f"{variable}={self.secret()}", f"-n {{output_tokens}} {self.secret()}"]

    def variables(self):
        return {f"V{self.name().upper()}": self.secret() for _ in range(3)}

    def server(self, url):
        nested = {self.name(): [self.secret(), {self.name(): self.number()}]}
        return {
            "kind": "openai",
            "url": f"{url}/{self.token()}/v1",
            "health": f"/{self.token()}",
            "headers": {self.name(): self.ascii_secret()},
            "extra_body": {self.name(): self.secret(), self.name(): nested},
        }

    def command(self):
        program = [sys.executable, "-S", str(STANDINS / "echo.py")]
        return {
            "kind": "command",
            "command": [*program, "{prompt}", "{model}", *self.arguments()],
            "build": ["true", *self.arguments()],
            "env": self.variables(),
        }

    def found_in(self, text):
        def spellings(secret):
            escaped = json.dumps(secret)[1:-1]
            yield from (secret, escaped, json.dumps(escaped)[1:-1], quote(secret), " ".join(secret))
            yield from (secret.encode().hex(), base64.b64encode(secret.encode()).decode())

        # A message may be cut short in the middle of a secret. Short numbers occur by chance.
        starts = (secret if secret.isdigit() else secret[:6] for secret in self.planted)
        return [start for start in starts if any(form in text for form in spellings(start))]


def manifest_of(engine, public=(), **benchmark):
    tables = {"models": {"m": {"served_as": "m"}}, "engines": {"e": engine}, "public": list(public)}
    benchmarks = [{"workload": "generate"} | benchmark]
    return Manifest.model_validate({"schema": 1, "name": "n", "benchmarks": benchmarks} | tables)


def stored(manifest):
    return Redactor.for_manifest(manifest).data(manifest.as_stored())


def stored_command(*words, public=()):
    manifest = manifest_of({"kind": "command", "command": ["mine", *words]}, public)
    return stored(manifest)["engines"]["e"]["command"][1:]


@pytest.mark.parametrize("seed", range(40))
def test_no_planted_value_is_in_a_stored_manifest_or_log(seed):
    planter = Planter(seed)
    engine = planter.command() if seed % 2 else planter.server("http://127.0.0.1:1")
    rule = {"args": planter.arguments()}
    manifest = manifest_of(engine, args=planter.arguments(), exclude=[rule])
    redactor, data = Redactor.for_manifest(manifest), stored(manifest)
    assert len(planter.found_in(json.dumps(manifest.as_written()))) == len(planter.planted)
    assert not planter.found_in(json.dumps(data))
    assert not planter.found_in(redactor.prose(f"{manifest.as_written()} {json.dumps(engine)}"))
    assert redactor.data(data) == data
    Manifest.model_validate(data)


@pytest.mark.parametrize(
    "line",
    [
        "-S bench.py {model} --prompt {prompt} -n {output_tokens} --temp 0.7 --seed 12345 --fast",
        "serve {model} --host 127.0.0.1 --port {port} --max-model-len=30000 --dtype bfloat16",
        r"-sm row -ts 3/1 -ot blk\.\d+\.ffn=CPU -c 20000 -ctk q8_0 --poll -1 --cache-reuse 4096",
        "-m my_engine.main --out {artifacts}/trace --config ./conf/fast.yaml -j8 -DGGML_CUDA=ON",
    ],
)
def test_a_typical_command_is_stored_whole(line):
    assert stored_command(*line.split()) == line.split()


@pytest.mark.parametrize(
    "line", ["--door 4821", "4821", "--x=4821", "-t 4821", "--pin 482", "--key a.txt", "-phunter2"]
)
def test_a_pin_or_a_short_password_is_withheld(line):
    assert "<withheld:" in stored_command(*line.split())[-1]


@pytest.mark.parametrize("secret", ["hunter2x", "Zq81LmXw04pT", "715928104455"])
@pytest.mark.parametrize(
    "shape",
    [
        "-DCUDA_PATH={}",
        "-DCMAKE_PREFIX_PATH=/tmp/{}",
        "-DCMAKE_PREFIX_PATH:PATH=/usr/local;/usr/{}",
        "-DCUDAToolkit_ROOT=/srv/{}/cuda",
        "-DCMAKE_TOOLCHAIN_FILE=./{}",
        "-DEXTRA={}/a.so",
        "-DCMAKE_PROJECT_NAME={}",
        "-DCMAKE_BUILD_TYPE={}",
        "-DCMAKE_C_COMPILER=gcc-{}",
        "-DCMAKE_C_FLAGS=-O2 -I/srv/{}",
        "-DCMAKE_C_FLAGS=-march={}",
        "-DCMAKE_C_FLAGS=-frandom-name={}",
        "-DCMAKE_C_FLAGS=-Dx{}",
        "-DCMAKE_C_FLAGS=-x{}",
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--build-id={}",
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,-rpath,/opt/{}",
        "-L/srv/{}/libx.so",
    ],
)
def test_a_secret_in_a_cmake_path_or_compiler_flag_is_refused_or_withheld(shape, secret):
    option = shape.format(secret)
    with pytest.raises(BadInputError) as refusal:
        require_cmake_settings(shlex.quote(option), "--cmake")
    assert secret not in str(refusal.value)
    manifest = manifest_of({"kind": "llama.cpp", "path": "bin", "build": ["cmake", option]})
    assert secret not in json.dumps(stored(manifest))
    assert secret not in Redactor.for_manifest(manifest).prose(f"cmake {option} failed")


@pytest.mark.parametrize(
    "option",
    [
        "-DCUDAToolkit_ROOT=/usr/local/cuda-12.4",
        "-DCMAKE_HIP_COMPILER:FILEPATH=/opt/rocm/llvm/bin/clang++",
        "-DCMAKE_INSTALL_RPATH=$ORIGIN/../lib",
        "-DAMDGPU_TARGETS=gfx90a;gfx1100",
        "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod",
        "-DGGML_BLAS_VENDOR=Intel10_64lp",
        "-DCMAKE_C_FLAGS=-Ofast -g -march=znver4 -mno-avx512f -flto=thin -fno-math-errno -Wall",
        "-DCMAKE_CUDA_FLAGS=--use_fast_math -arch=sm_86 -std=c++17 -DGGML_CUDA_MMV_Y=2",
        "-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=mold -Wl,--as-needed -L/usr/lib/x86_64-linux-gnu -lm",
    ],
)
def test_a_standard_path_or_common_compiler_flag_is_taken(option):
    require_cmake_settings(shlex.quote(option), "--cmake")


def test_a_secret_that_a_message_cuts_short_is_replaced():
    manifest = manifest_of({"kind": "command", "command": ["mine", "715928104455"]})
    assert Redactor.for_manifest(manifest).prose("refused: 71592") == "refused: <secret>"


def test_a_withheld_value_leaves_the_rest_of_a_record_whole():
    url = "https://github.com/ggml-org/llama.cpp"
    manifest = manifest_of({"kind": "llama.cpp", "env": {"FROM": url, "WHAT": "llama.cpp"}})
    record = {"kind": "llama.cpp", "arguments": {"LLAMA_CPP": url}}
    assert Redactor.for_manifest(manifest).data(record) == record


@pytest.mark.parametrize("public", ["--mode", "turbo", "command"])
def test_a_value_is_marked_public_by_its_flag_itself_or_its_key(public):
    assert stored_command("--mode", "turbo", public=[public]) == ["--mode", "turbo"]


def test_a_mark_and_a_cell_id_follow_the_value_and_the_accounts_key(monkeypatch):
    def identity(pin):
        manifest = manifest_of({"kind": "llama.cpp"}, args=["--door", pin])
        [cell_id] = matrix.expand(manifest, matrix.MachineDefaults())
        return {cell_id, stored(manifest)["benchmarks"][0]["args"][1]}

    first = identity("4821")
    assert identity("4821") == first
    assert not identity("4822") & first
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another").absolute()))
    assert not identity("4821") & first


def test_the_missing_values_are_named_and_then_taken_from_variables(monkeypatch, tmp_path):
    command = ["sh", "-c", "serve --port {port}", str(tmp_path / "e.py")]
    manifest = manifest_of({"kind": "openai", "command": command, "extra_body": {"id": 48213}})
    theirs = Manifest.model_validate(stored(manifest))
    cells = matrix.expand(theirs, matrix.MachineDefaults())
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    with pytest.raises(BadInputError) as refusal:
        with_withheld_values(theirs, cells, Path("theirs"))
    lines = str(refusal.value).splitlines()[1:]
    places = {"after -c": command[2], "e.py": str(tmp_path), "extra_body.id": "48213"}
    for place, value in places.items():
        [line] = (line for line in lines if place in line)
        monkeypatch.setenv(line.split()[1].removesuffix("=..."), value)
    assert with_withheld_values(theirs, cells, Path("theirs"))[0].engines == manifest.engines


class QuotingHandler(BaseHTTPRequestHandler):
    """Lists one model, and refuses every request for text with all that the request held."""

    def log_message(self, *_):
        pass

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self._answer(200, {"data": [{"id": "m"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        parts = [*body.values(), self.path, *self.headers.values()]
        telling = sorted(map(str, parts), key=str.isascii)
        self._answer(400, {"error": {"message": " ".join(telling)}})


def everything_shared(*names):
    """Return the text of the runs' folders, bundles, exports, report and site."""
    Path("results").mkdir()
    Path("results/allowed_signers").write_text(f"signer {Path('key.pub').read_text()}")
    texts = []
    for name in names:
        shutil.copy(f"{name}.tar.gz", "results")
        with tarfile.open(f"{name}.tar.gz") as archive:
            texts += (archive.extractfile(member).read().decode() for member in archive)
        whole = opened(Path(name))
        is_run = Path(name, "result.json").exists()
        for result in [whole] if is_run else map(benchlock.load, Path(name).glob("round-*")):
            # The table is for the user's terminal, and a scoreboard needs a decode test.
            unused = {"table"} if name == "tune" else {"table", "scoreboard"}
            texts += (formats.FORMATS[form](result) for form in formats.FORMATS.keys() - unused)
        if not is_run:
            texts += (formats.study(whole, form) for form in ("json", "md"))
    run("report", *names, "--out", "pages/report.html")
    run("site", "--out", "pages/site")
    files = [path for name in (*names, "pages") for path in Path(name).rglob("*") if path.is_file()]
    return "\n".join([*texts, *(path.read_text(errors="replace") for path in files)])


@pytest.mark.slow
def test_nothing_planted_is_shared_by_a_run_an_ab_or_a_study(tmp_path):
    planter = Planter(seed=1)
    folder = tmp_path / planter.token() / "models"
    folder.mkdir(parents=True)
    models = {"m": {"path": str(write_model(folder / "m.gguf"))}, "s": {"served_as": "m"}}
    Path("prompt.txt").write_text(f"{planter.text()} {planter.number()}")
    Path("tasks.txt").write_text(planter.text())
    Path("chats.jsonl").write_text(json.dumps([{"role": "user", "content": planter.text()}]))
    files = {"tasks": {"dataset": "tasks.txt"}, "chats": {"dataset": "chats.jsonl"}}
    prompts = files | {"file": {"file": "prompt.txt"}}
    once, engine = ONCE | {"launches": 1}, planter.command()
    local, served = once | {"engine": "e", "model": "m"}, once | {"engine": "s", "model": "s"}
    options = ("--runtime", "native", "--key", new_key("key"))
    with servers.running(ThreadingHTTPServer(("127.0.0.1", 0), QuotingHandler)) as server:
        name = write_manifest(
            local | {"args": [planter.arguments(), ["--fail"]], "prompt_tokens": 8},
            local | {"args": [[], ["--fail"]], "prompt": "file"},
            served | {"prompt_tokens": 8},
            served | {"prompt": ["file", "tasks"]},
            served | {"workload": "conversation", "prompt": "chats"},
            models=models,
            engines={"e": engine, "s": planter.server(f"http://127.0.0.1:{server.server_port}")},
            prompts=prompts,
        )
        setting = f"engines.e.env.VSET={planter.secret()}"
        run("run", name, "--set", setting, "--out", "run", *options, code=1)
    statuses = [cell.status for cell in benchlock.load("run").cells]
    assert statuses == ["ok", "failed"] * 2 + ["failed"] * 4

    tables = {"model": models["m"], "engine": engine, "prompts": {"file": prompts["file"]}}
    name = write_manifest(ONCE | {"prompt": "file"}, **tables)
    base, head = f"args={json.dumps(planter.arguments())}", f"engines.e.env.V={planter.secret()}"
    sides = ("--base", f"set:{base}", "--head", f"set:{head}", "--pairs", 1)
    run("ab", name, *sides, "--out", "ab", *options)
    candidates = [planter.arguments(), [planter.secret()]]
    name = write_manifest(ONCE | {"workload": "decode", "args": candidates}, **tables)
    run("tune", name, "--out", "tune", *options)

    shared = everything_shared("run", "ab", "tune")
    assert "<withheld:" in shared
    assert not planter.found_in(shared)
    assert str(tmp_path) not in shared
    assert str(STANDINS) not in shared


@pytest.mark.slow
def test_resume_notices_a_changed_secret_and_reproduce_asks_for_it(model):
    Path("prompt.txt").write_text("A private memo.")
    engine = Planter(0).command() | {"env": {"VPIN": "4821"}}
    engine |= {"command": engine["command"][:5], "build": ["true"]}
    benchmark = ONCE | {"launches": 1, "prompt": "p"}
    name = write_manifest(benchmark, engine=engine, prompts={"p": {"file": "prompt.txt"}})
    words = ("run", name, "--runtime", "native", "--out", "out")
    run(*words, "--key", new_key("key"))
    assert "changed" in run(*words, "--resume", "--set", "engines.e.env.VPIN=4822", code=2).stderr
    run(*words, "--resume")
    again = ("reproduce", "out.tar.gz", "--trust", "--search", model.parent, "--dry-run")
    assert "--set prompts.p.file=FILE" in run(*again, code=2).stderr
    again += ("--set", "prompts.p.file=prompt.txt")
    variable = run(*again, code=2).stderr.partition("export ")[2].partition("=")[0]
    run(*again, env={variable: "1234"})
