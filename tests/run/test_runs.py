"""Whole runs, on real engines."""

import csv
import json
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import benchlock
from benchlock import cache
from benchlock.base import shipped
from benchlock.builds import steps
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.ollama_server import serving
from benchlock.engines.service import Service, free_port
from benchlock.manifest.model_source import Lock
from benchlock.run.request import Request
from generated import write_model
from support import outcomes, plan_of, run, run_in, write_manifest

NATIVE = ("--runtime", "native", "--hardware", "cpu", "--out", "out")
BRIEF = {"threads": 1, "launches": 1, "repeats": 2}
BRIEFLY = [f"--set={key}={value}" for key, value in BRIEF.items()]


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    out = tmp_path_factory.mktemp("quick") / "a run é"
    shorter = ["--set=output_tokens=8", "--set=launches=2"]
    return out, run(
        "run", "quick", "--engine=ollama@pinned", *NATIVE, "--out", out, *BRIEFLY, *shorter
    )


@pytest.mark.slow
def test_quick_converts_the_real_model_and_records_both_hashes(quick):
    out, _ = quick
    weights = benchlock.load(out).models["smol"]
    sources = {file.name: file.sha256 for file in weights.conversion.source_files}
    assert sources["model.safetensors"].startswith("5af571cbf074e6d21a03528d2330792e")
    assert weights.conversion.tools == {"ollama": "0.24.0", "llama.cpp": "9222"}
    assert Lock.read(out / "manifest.lock") == Lock.read(shipped.MANIFESTS / "quick.lock")


@pytest.mark.slow
def test_quick_sends_prompts_of_the_asked_length(quick):
    for cell in benchlock.load(quick[0]).cells:
        assert cell.status == "ok"
        assert {sample.prompt_tokens for sample in cell.samples} == {cell.params.prompt_tokens}
        assert [sample.warmup for sample in cell.samples] == [True, False, False] * 2
        assert cell.metrics["load_ms"].n == 2


@pytest.mark.slow
def test_ollamas_prompt_cache_is_never_hit(quick):
    """With a hit, the whole prompt would take the time of one token."""
    metrics = benchlock.load(quick[0]).cells[1].metrics
    assert metrics["prefill_tok_s"].max < 128 / 3 * metrics["decode_tok_s"].max


@pytest.mark.slow
def test_data_goes_to_stdout_and_fits_the_terminal(quick):
    out, done = quick
    assert "generate 128+8" in done.stdout
    assert "[4/4]" in done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert run("show", out).stdout == done.stdout


@pytest.mark.slow
def test_show_gives_the_same_figures_in_each_format(quick):
    out, _ = quick
    mean = benchlock.load(out).cells[0].metrics["decode_tok_s"].mean
    rows = csv.DictReader(run("show", out, "--format", "csv").stdout.splitlines())
    assert next(float(row["mean"]) for row in rows if row["metric"] == "decode_tok_s") == mean
    shown = json.loads(run("show", out, "--format", "json").stdout)
    assert shown == json.loads((out / "result.json").read_text())


@pytest.mark.slow
def test_validate_refuses_a_result_that_breaks_the_schema(quick):
    assert "a valid result" in run("validate", quick[0] / "result.json").stdout
    data = json.loads((quick[0] / "result.json").read_text())
    Path("later.json").write_text(json.dumps(data | {"a_later_field": 1}))
    assert benchlock.load("later.json").cells == benchlock.load(quick[0]).cells
    data["cells"][0]["status"] = "invalid"
    Path("bad.json").write_text(json.dumps(data))
    assert "cells[0].reason" in run("validate", "bad.json", code=2).stderr


def test_llama_cpp_runs_each_workload_with_each_setting(real_llama, tmp_path):
    folder = tmp_path / "a, b"
    folder.mkdir()
    write_model(folder / "split.gguf", tensors_a_part=8)
    settings = {
        "flash_attention": True,
        "ubatch": 8,
        "cache_type_k": "q8_0",
        "cache_type_v": "q8_0",
    }
    name = write_manifest(
        {"workload": ["prefill", "decode"], "prompt_tokens": 24, "output_tokens": 6, "depth": 16}
        | settings
        | {"args": ["--poll", "7"]},
        {"workload": "batch", "batch_size": 3, "prompt_tokens": 100, "output_tokens": 4},
        model={"path": "a, b/split-00001-of-00003.gguf"},
        engine=real_llama,
    )
    run("run", name, *NATIVE, *BRIEFLY)
    result = benchlock.load("out")
    prefill, decode, batch = result.cells
    report = decode.launches[0].evidence.report
    asked = {"n_depth": 16, "n_ubatch": 8, "type_v": "q8_0", "n_threads": 1, "poll": 7}
    assert {key: report[key] for key in asked} == asked
    assert outcomes(decode)["flash_attention"] == "pass"
    assert decode.metrics["decode_tok_s"].max == pytest.approx(max(report["samples_ts"][1:]), 1e-4)
    assert prefill.samples[0].prompt_tokens == 24
    assert [(s.prompt_tokens, s.decode_tokens) for s in batch.samples] == [(300, 12)] * 3
    assert not result.environment.engines["e"].pinned
    assert "bin/llama-bench" in result.environment.engines["e"].binaries


@pytest.fixture
def smol(quick):
    sha256 = benchlock.load(quick[0]).models["smol"].sha256
    converted = cache.root().glob("models/converted/*/model-Q8_0.gguf")
    return next(path for path in converted if cache.sha256(path) == sha256)


@contextmanager
def users_ollama(weights):
    """With the tag `mine`, in a store under home/."""
    Path("home").mkdir()
    program = steps.installed("ollama") / "bin/ollama"
    with serving(program, Path("home").absolute(), {}, 60) as server:
        server.link({cache.sha256(weights): shutil.copy(weights, Path("copy").absolute())})
        server.create("mine", {"m.gguf": cache.sha256(weights)})
        yield server.endpoint


@pytest.mark.slow
def test_real_servers_that_already_run_are_measured_and_compared(smol, real_llama, tmp_path):
    port = str(free_port())
    command = [f"{real_llama['path']}/llama-server", "-m", str(smol), "--port", port, "-t", "1"]
    llama = Endpoint(f"http://127.0.0.1:{port}", 60)
    service = Service(
        [*command, "-c", "512", "-np", "1", "-a", "mine"], llama, "/health", tmp_path, {}
    )
    with users_ollama(smol) as ollama, ExitStack() as running:
        running.callback(service.stop)
        service.start()
        sizes = {"prompt_tokens": 48, "output_tokens": 6, "warmup": 0, "probe": False}
        result, _ = run_in(
            tmp_path,
            {"workload": "generate", "chat": True, "baseline": "ollama"} | sizes | BRIEF,
            models={"m": {"served_as": "mine"}},
            engines={
                "ollama": {"kind": "ollama", "url": ollama.url},
                "any": {"kind": "openai", "url": f"{llama.url}/v1"},
            },
            words=["--hardware", "cpu"],
            code=0,
        )
        assert ollama.call("/api/ps")["models"] == []
    theirs, other = (cell.launches[0].evidence for cell in result.cells)
    assert theirs.weights_sha256 == cache.sha256(smol)
    assert theirs.parameters == pytest.approx(other.parameters, rel=0.01)
    assert all(abs(s.prompt_tokens - 48) <= 2 for cell in result.cells for s in cell.samples)
    assert "not known to be the same" in result.cells[1].baseline.differs[0]


@pytest.mark.slow
def test_a_tag_from_the_users_store_runs_cold_and_the_store_is_untouched(smol, monkeypatch):
    with users_ollama(smol):
        pass
    monkeypatch.setenv("OLLAMA_MODELS", str(Path("home/models").absolute()))
    before = {path: path.stat().st_mtime_ns for path in Path("home").rglob("*")}
    cold = ["--set=start=cold", "--set=output_tokens=4", "--only=prompt_tokens=32"]
    run("run", "quick", "--engine=ollama@pinned", "--model", "mine", *NATIVE, *BRIEFLY, *cold)
    [cell] = benchlock.load("out").cells
    assert all(s.first_token_ns - s.start_ns > s.load_ns > s.prefill_ns / 10 for s in cell.samples)
    assert before == {path: path.stat().st_mtime_ns for path in Path("home").rglob("*")}


def test_what_cannot_run_is_skipped_with_its_reason(real_llama, model):
    name = write_manifest(
        {"workload": "decode", "engine": ["e", "torch"], "output_tokens": 2},
        {"workload": "decode", "engine": "e", "device": "gpu"},
        {"workload": "decode", "engine": "e", "flash_attention": False, "cache_type_v": "q4_0"},
        {"workload": "decode", "engine": "e", "args": ["-n", "1"]},
        engines={"e": real_llama, "torch": {"kind": "pytorch"}},
    )
    cells = json.loads(run("run", name, *NATIVE, *BRIEFLY, "--json").stdout)["cells"]
    assert [cell["status"] for cell in cells] == ["ok"] + ["skipped"] * 4
    words = ["not run decode", "no GPU", "needs flash", '"output_tokens"']
    assert all(word in cell["reason"] for word, cell in zip(words, cells[1:], strict=True))


def test_a_dry_run_lists_sizes_and_fetches_nothing(empty_cache):
    done = run("run", "small", *NATIVE, "--dry-run", env={"HF_HUB_CACHE": "none", "COLUMNS": "200"})
    assert "batch 4x 32+32" in done.stdout
    assert "SmolLM2-135M-Instruct: 259 MiB" in done.stdout
    assert "compile llama.cpp for cpu: about" in done.stdout
    assert sum(path.stat().st_size for path in empty_cache.rglob("*") if path.is_file()) < 10_000
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--set", "repeets=2"], 2, 'Did you mean "repeats"'),
        (["--model", "gone.gguf"], 2, "gone.gguf does not exist"),
        (["--set", f'models.m.sha256="{"0" * 64}"'], 2, "the manifest asks for"),
        (["--runtime", "docker"], 3, "No Docker engine answers"),
        (["--hardware", "3090"], 3, "This run is for 3090, but"),
        (["--resume"], 2, "holds no run"),
        (["--out", "model.gguf/out"], 2, "not a folder that you may write in"),
    ],
)
def test_a_mistake_gives_one_message_and_its_exit_code(model, words, code, message):
    stopped = {"DOCKER_HOST": f"unix://{Path.cwd()}/none"}
    done = run("run", write_manifest(), *NATIVE, *words, code=code, env=stopped)
    [error] = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert message in error
    assert (done.stdout, os.path.lexists("out")) == ("", False)


@pytest.mark.parametrize(
    ("name", "cells"), [("gemma-bakeoff", 2), ("engine-showdown", 4), ("modality-matrix", 48)]
)
def test_a_ready_manifest_takes_another_model(model, name, cells):
    request = Request(name, hardware="cpu", runtime="native", models=[str(model)])
    assert len(plan_of(request).experiment.runnable) == cells
