"""Quality, speculation and the printed command, on a real llama.cpp with generated weights."""

import json
import re
import shlex
import subprocess
import tarfile
from pathlib import Path

import pytest
import requests

import benchlock
from benchlock.base.errors import LaunchError
from benchlock.builds import steps
from benchlock.engines.adapter import Task
from benchlock.engines.llama_cpp import llama_quality
from benchlock.engines.llama_cpp.llama_quality import chunks_in
from benchlock.engines.service import free_port
from benchlock.manifest import datasets
from benchlock.manifest.engine import Engine
from benchlock.records.plan import EngineSite
from generated import TOY, Llama, write_model
from support import (
    details,
    make_params,
    make_plan,
    new_key,
    run,
    run_in,
    wait_until,
    write_manifest,
)

PREBUILT = ("--prebuilt", "--runtime", "native", "--hardware", "cpu")
ENGINES = {"llama": {"kind": "llama.cpp"}}
SHORT = {"threads": 1, "launches": 1, "repeats": 1, "probe": False}
QUALITY = {"workload": "quality", "context": 128, "chunks": 3, "threads": 1}


def program(name):
    return steps.installed("quantizer") / "bin" / name


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    """A signed run of three quants: its folder, its result and what it printed."""
    folder = tmp_path_factory.mktemp("quants")
    write_model(folder / "toy.gguf", TOY)
    models = {"toy": {"path": "toy.gguf", "quant": ["Q8_0", "Q4_K_M", "Q2_K"]}}
    speed = {"workload": "decode", "output_tokens": 16, "mmap": False} | SHORT
    words = (*PREBUILT, "--key", new_key(folder / "key"), "--models-dir", folder / "models")
    made = run_in(folder, QUALITY, speed, code=0, models=models, engines=ENGINES, words=words)
    return folder, *made


@pytest.mark.slow
def test_kld_rises_as_the_quant_falls_and_is_a_bare_llama_perplexitys(quants):
    folder, result, printed = quants
    floor, *scored = (cell.metrics for cell in result.cells[:4])
    klds = [each["kld"].mean for each in (floor, *scored)]
    assert klds == sorted(set(klds))
    assert floor["same_top_percent"].mean > 99
    assert "#1 is the reference against itself" in printed
    assert not (folder / "out/logits").exists()
    logs = [path.read_text() for path in (folder / "out/logs").iterdir()]
    assert sum("saving all logits" in log for log in logs) == 1

    Path("text").write_text(datasets.shipped("sample")["text"])
    [q2] = folder.glob("models/converted/*/model-Q2_K.gguf")
    shared = ("-t", "1", "-c", "128", "-b", "128", "--kl-divergence-base", "logits")
    bare = [program("llama-perplexity")]
    run("-m", folder / "toy.gguf", "-f", "text", "--chunks", 3, *shared, program=bare)
    theirs = wait_until(
        lambda: re.search(
            r"(?s)PPL\(Q\) +: +(\S+).*Mean +KLD: +(\S+).*Same top p: +(\S+)",
            run("-m", q2, "--kl-divergence", *shared, program=bare).stdout,
        )
    )
    ours = [scored[-1][name].mean for name in ("perplexity", "kld", "same_top_percent")]
    assert ours == pytest.approx(list(map(float, theirs.groups())), rel=1e-9)


@pytest.mark.slow
def test_the_printed_command_starts_a_server(quants):
    _, result, printed = quants
    _, *words = shlex.split(re.search(r"(?m)^ +llama-server .*", printed)[0])
    assert "--no-mmap" in words
    assert all(cell.metrics["peak_memory_mib"].mean > 5 for cell in result.cells[4:])
    port = free_port()

    def answered():
        body = {"prompt": "a " * 300, "n_predict": 2}
        try:
            return requests.post(f"http://127.0.0.1:{port}/completion", json=body, timeout=30).ok
        except requests.ConnectionError:
            return False

    with subprocess.Popen([program("llama-server"), *words, "--port", str(port)]) as server:
        try:
            wait_until(answered, 30)
        finally:
            server.kill()


@pytest.mark.slow
def test_a_bundle_with_quality_cells_verifies_and_reproduces(quants):
    folder, _, _ = quants
    bundle, signers = folder / "out.tar.gz", ("--signers", folder / "key.pub")
    run("verify", bundle, *signers)
    own = ("--search", folder, "--only", "workload=quality", "--set", "launches=6")
    run("reproduce", bundle, *signers, *own, "--out", "again")
    verdicts = [(each.metric, each.verdict) for each in benchlock.load("again").comparison.cells]
    assert verdicts == [("kld", "reproduced")] * 4


@pytest.mark.slow
def test_a_dry_run_names_the_conversions_that_are_still_to_do(quants):
    folder, _, _ = quants
    own = ("--models-dir", folder / "models", "--set", 'models.toy.quant=["Q8_0", "Q5_0"]')
    printed = run("run", folder / "mine.toml", *PREBUILT, *own, "--dry-run").stdout
    assert re.findall("To do: (.*)", printed) == ["convert toy-Q5_0 to Q5_0"]
    assert "logits" in printed


@pytest.mark.slow
def test_a_short_text_another_model_and_no_experts_are_each_named(model):
    models = {"m": {"path": str(model)}, "other": {"path": str(write_model(Path("o.gguf"), TOY))}}
    result, _ = run_in(
        Path(),
        QUALITY | {"model": "m", "prompt": "short"},
        QUALITY | {"model": "m", "reference": "other", "chunks": 2},
        {"workload": "decode", "model": "m", "cpu_moe_layers": 1},
        prompts={"short": {"text": "Too short."}},
        code=1,
        models=models,
        engines=ENGINES,
        words=PREBUILT,
    )
    short, floor, unlike, dense = result.cells
    assert re.match(r"the text has (\d+|too few) tokens, and two chunks take 256", short.reason)
    assert floor.status == "ok"
    assert '"other" is another model' in unlike.reason
    assert "no experts" in dense.reason


def test_the_settings_of_a_mixture_of_experts_reach_llama_bench():
    models = {"m": {"path": str(write_model(Path("moe.gguf"), Llama(experts=4)))}}
    settings = {"cpu_moe_layers": "all", "logical_batch": 512, "split_mode": "row"}
    benchmark = (
        {"workload": "decode", "output_tokens": 4, "tensor_split": [3, 1]} | settings | SHORT
    )
    result, _ = run_in(Path(), benchmark, code=0, models=models, engines=ENGINES, words=PREBUILT)
    report = result.cells[0].launches[0].evidence.report
    told = [report[key] for key in ("n_cpu_moe", "n_batch", "split_mode", "tensor_split")]
    assert told == [2, 512, "row", "3.00/1.00"]


@pytest.mark.slow
def test_a_model_as_its_own_draft_is_accepted_and_the_users_tasks_stay_private(model):
    Path("mine.jsonl").write_text(json.dumps({"prompt": "The Zanzibar ledger", "kind": "own"}))
    ways = {"speculation": ["none", "draft"], "draft_model": "small", "prompt": "mine"}
    benchmark = {"workload": "generate", "output_tokens": 12, "ignore_eos": True} | ways | SHORT
    name = write_manifest(
        benchmark,
        {"workload": "generate", "speculation": "ngram", "prompt_tokens": 8},
        models={name: {"path": str(model)} for name in ("m", "small")},
        prompts={"mine": {"dataset": "mine.jsonl"}},
    )
    done = run("run", name, *PREBUILT, "--out", "out", "--key", new_key("key"))
    plain, draft, filler = benchlock.load("out").cells
    assert "own+12 past-eos threads=1 draft: " in done.stderr
    assert draft.metrics["draft_acceptance_percent"].mean > 80
    assert (draft.plain.cell, draft.plain.differs) == (plain.id, [])
    assert "looping" not in details(draft)
    assert "not generated text" in filler.reason

    with tarfile.open("out.tar.gz") as bundle:
        assert not [each for each in bundle if b"Zanzibar" in bundle.extractfile(each).read()]
    again = ("reproduce", "out.tar.gz", "--signers", "key.pub", "--search", ".", "--dry-run")
    assert "--set prompts.mine.dataset=FILE" in run(*again, code=2).stderr
    run(*again, "--set", "prompts.mine.dataset=mine.jsonl")


def test_a_reference_that_is_too_large_for_the_card_is_computed_on_the_cpu(model):
    """The real program, behind a card that has no room for the reference."""
    Path("build").mkdir()
    Path("build/llama-bench").symlink_to(program("llama-bench"))
    Path("build/llama-perplexity").write_text(
        '#!/bin/sh\ncase "$*" in *"-ngl 999"*" -f "*) echo "out of memory" >&2; exit 1;; esac\n'
        f'exec {program("llama-perplexity")} "$@"\n'
    )
    Path("build/llama-perplexity").chmod(0o755)
    params = make_params("quality", reference="m", context=128, chunks=2, threads=1, warmup=0)
    weights, here = make_plan(params).models, Path.cwd()
    site = EngineSite(engine=Engine(kind="llama.cpp"), programs=here / "build")
    task = Task(params, 0, 1, site, None, weights["m"], {"1" * 64: model}, {}, here, here, int)
    task.models, task.texts, task.logits = weights, ["Some words. " * 50], here / "logits"
    llama_quality.measure(task)
    assert "out of memory" in task.log
    assert [sample.quality.same_top_percent > 95 for sample in task.samples] == [True, True]


# Of SmolLM2-135M-Instruct in Q4_K_M, by build 9222.
PRINTED = """\
   1      35.2933 ±    5.8903       0.03136 ±    0.02226       0.05253 ±    0.00244     4.299 ±  0.344 %    83.137 ±  2.349 %
   2      25.1162 ±    3.2871       0.01943 ±    0.01735       0.05146 ±    0.00208     4.887 ±  0.282 %    83.137 ±  1.660 %
"""  # noqa: E501


def test_output_that_ends_too_soon_gives_no_figure_and_garbage_an_error():
    assert chunks_in(PRINTED) is None
    with pytest.raises(LaunchError, match="not finite"):
        chunks_in(PRINTED.replace("25.1162", "-nan"))
