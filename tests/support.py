"""Running benchlock as a user does, and building the values that the pure layers take."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest
import requests
import tomli_w

import benchlock
import fork_server
from benchlock.analysis.judge import judge
from benchlock.base.units import SECOND
from benchlock.builds import steps
from benchlock.bundle import archive, signing
from benchlock.manifest.params import DEFAULTS, Params
from benchlock.records.plan import Plan
from benchlock.records.samples import Entry, Evidence, Reading, Sample, Trace
from benchlock.run import pipeline
from benchlock.run.design import Design
from benchlock.run.provide import provide

ROOT = Path(__file__).resolve().parents[1]
STANDINS = ROOT / "tests/standins"
BENCHLOCK = [sys.executable, "-m", "benchlock"]
NOX = [sys.executable, "-m", "nox", "--noxfile", ROOT / "noxfile.py", "--session"]


def run(*words, code=0, program=BENCHLOCK, env=None):
    command = [str(word) for word in (*program, *words)]
    env = os.environ | {name: str(value) for name, value in (env or {}).items()}
    if program is BENCHLOCK and fork_server.can_run(env):
        done = fork_server.run(command[len(program) :], env)
    else:
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def plan_of(request, design=None):
    """Take a request through the pipeline as far as a dry run goes, in this process."""
    design = design or Design()
    with pipeline.planned(request, design, design.read(request)) as plan:
        return plan


def measured(plan):
    """Provide and measure a plan in this process, and return its result."""
    with provide(plan) as provisions:
        return pipeline.measure_anywhere(provisions)


def torch_tool(*words):
    program = [steps.installed("pytorch-cpu") / "bin/python", "-P", STANDINS / "torch_tools.py"]
    return run(*words, program=program, env={"PYTHONPATH": str(ROOT / "harness")}).stdout


def start(*words, env=None):
    command = [str(word) for word in (*BENCHLOCK, *words)]
    return subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | (env or {}),
        # A shell starts its background jobs with Ctrl-C ignored, and these tests may be one.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    )


def in_image(docker, image, script):
    """What a shell script prints in an image."""
    options = {"entrypoint": ["bash", "-c"], "detach": True, "network_mode": "none"}
    container = docker.client.containers.run(image, [script], **options)
    container.wait()
    printed = container.logs(stderr=False).decode()
    container.remove()
    return printed


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def log_of(url):
    return requests.get(f"{url}/log", timeout=10).json()


def lacking(reason):
    (pytest.fail if os.environ.get("BENCHLOCK_TESTS_REQUIRE_TOOLS") else pytest.skip)(reason)


def write_manifest(*benchmarks, model=None, engine=None, name="mine.toml", **more):
    data = {
        "schema": 1,
        "name": "mine",
        "models": {"m": model or {"path": "model.gguf"}},
        "engines": {"e": engine or {"kind": "llama.cpp"}},
        "benchmarks": list(benchmarks) or [{"workload": "decode"}],
    }
    Path(name).write_text(tomli_w.dumps(data | more), encoding="utf-8")
    return name


ONCE = {"workload": "generate", "output_tokens": 4, "warmup": 0, "repeats": 1, "probe": False}


def paced(counter="counter", model=(), **env):
    """The table of an engine that claims $SPEED."""
    settings = {"COUNTER": Path(counter).absolute(), "SPEED": 100} | env
    command = [sys.executable, "-S", str(STANDINS / "paced.py"), *model]
    return {"kind": "command", "command": command, "env": {k: str(v) for k, v in settings.items()}}


def new_key(path, passphrase=""):
    if not shutil.which("ssh-keygen"):
        lacking("signatures need OpenSSH")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return Path(path)


def signed_again(members, key):
    members = {name: data for name, data in members.items() if not name.startswith(signing.SUMS)}
    members[signing.SUMS] = signing.text_for(members)
    return archive.packed(
        members | {signing.SIGNATURE: signing.signature(members[signing.SUMS], key)}
    )


def outcomes(cell):
    return {check.name: check.outcome for check in cell.checks}


# Llama 2 7B at Q4_0, in round numbers.
SHAPE = {
    "architecture": "llama",
    "quant": "Q4_0",
    "layers": 32,
    "parameters": 6_740_000_000,
    "adds_bos": True,
    "tensor_bytes": 3_820_000_000,
    "lookup_bytes": 70_000_000,
    "pass_bytes": 3_750_000_000,
    "pass_parameters": 6_600_000_000,
    "output_parameters": 130_000_000,
    "kv_values": 32 * 4096,
}
CARD = {"id": "gpu-0", "vendor": "nvidia", "name": "card", "pci_id": "10de:0", "memory_mib": 8192}
ON_GPU = {"devices": ["card"], "gpu_weight_bytes": 3_750_000_000, "gpu_layers": 33, "layers": 33}
STACK = {"id": "0" * 64, "image": "cpu", "backend": "cpu", "files": {}, "arguments": {}}


def make_params(workload="decode", **values):
    names = {"engine": "e", "model": "m", "format": "gguf", "device": "gpu", "launches": 1}
    names |= {"slots": 1} if workload in ("generate", "serve") else {}
    names |= dict.fromkeys(("dtype", "attention", "batch_size")) if workload == "generate" else {}
    return Params(**(DEFAULTS[workload] | names | {"workload": workload} | values))


def make_plan(params, *, hardware=None, shape=None, host=None, size=0):
    card = {"name": "card", "title": "Card", "gpus": [CARD], "bandwidth_gb_s": 1000}
    torch = {"kind": "pytorch", "version": None, "pinned": False, "binaries": {}}
    environment = {
        "hardware": card | {"peak_tflops": 100} | (hardware or {}),
        "host": host or {},
        "runtime": {"name": "native"},
        "stack": STACK | {"engines": {}},
        "engines": {params.engine: torch} if params.dtype else {},
    }
    files = [{"name": "m.gguf", "size": size, "sha256": "1" * 64}]
    weights = {"source": "s", "sha256": "1" * 64, "files": files, "shape": SHAPE | (shape or {})}
    return Plan(
        schema=1,
        run_id="run",
        created_at=datetime.now(UTC),
        salt="salt",
        manifest={"name": "mine"},
        environment=environment,
        models={params.model: weights},
        cells=[{"id": "cell", "params": params}],
        schedule=[],
    )


def judged(*entries, params=None, **plan):
    return judge(make_plan(params or make_params(), **plan), entries).cells[0]


def decodes(*seconds, launch=0, tokens=128, start=0.0, gap=0.0):
    """Samples of llama-bench's kind, one after another."""
    samples = []
    for repeat, length in enumerate(seconds):
        times = {"start_ns": round(start * SECOND), "end_ns": round((start + length) * SECOND)}
        counts = {"output_tokens": tokens, "decode_tokens": tokens}
        counts["decode_ns"] = round(length * SECOND)
        samples.append(Sample(launch=launch, repeat=repeat, warmup=False, **times, **counts))
        start += length + gap
    return samples


def make_trace(seconds, reading, sensor="nvml", **more):
    """`reading` gives the fields at each tenth of a second."""
    times = [tenth / 10 + 0.03 for tenth in range(-1, seconds * 10)]
    readings = [Reading(at_ns=round(at * SECOND), **reading(at)) for at in times]
    return Trace(sensor=sensor, device="gpu-0", scope="board", readings=readings, **more)


def make_entry(samples, *, launch=0, evidence=None, **more):
    fields = {"cell": "cell", "started_at": datetime.now(UTC), "log": "log", "samples": samples}
    return Entry(launch=launch, evidence=Evidence(**(ON_GPU | (evidence or {}))), **fields, **more)


@contextmanager
def inference_server(port=0, load_s=0, **env):
    """The URL of a stand-in server."""
    command = [sys.executable, STANDINS / "inference.py", str(port), str(load_s)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def run_in(folder, *benchmarks, code, models, engines, words=(), env=None, **more):
    """A whole run in a folder of its own: its result, and what it printed."""
    name = write_manifest(
        *benchmarks, name=folder / "mine.toml", models=models, engines=engines, **more
    )
    wide = {"COLUMNS": "200", "HOME": str(Path.home())} | (env or {})
    done = run("run", name, "--out", folder / "out", *words, code=code, env=wide)
    return benchlock.load(folder / "out"), done.stdout


def details(cell):
    return {check.name: f"{check.outcome}: {check.detail}" for check in cell.checks}
