"""Ollama from 0.30 on, which speculates, converts weights and runs llama-server."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import requests

from benchlock.analysis import commands
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.engines.ollama import Ollama
from benchlock.engines.service import free_port
from benchlock.records.reasons import CodedError
from generated import write_model
from support import STANDINS, details, outcomes, run_in, wait_until

STANDIN = STANDINS / "ollama_0_40.py"
CONVERTED = "cd" * 32
SHORT = {"workload": "generate", "prompt_tokens": 40, "output_tokens": 8}
SHORT |= {"launches": 1, "warmup": 0, "repeats": 2, "probe": False}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("later")
    write_model(folder / "model.gguf")
    ways = {name: name for name in ("drafts", "legacy", "blocking", "one-slot", "dies")}
    engines = {}
    for name, how in (ways | {"asked": "drafts"}).items():
        (program := folder / name / "ollama").parent.mkdir()
        program.write_text(f'#!/bin/sh\nexec {sys.executable} -S {STANDIN} "$@"\n')
        program.chmod(0o755)
        env = {"STANDIN_AS": how, "CONVERSIONS": str(folder / f"{name}.txt")}
        engines[name] = {"kind": "ollama", "path": str(program), "env": env}
    engines["asked"]["extra_body"] = {"options": {"draft_num_predict": 3}}
    address = f"127.0.0.1:{free_port()}"
    engines["external"] = {"kind": "ollama", "url": f"http://{address}"}
    env = {"STANDIN_AS": "legacy", "CONVERSIONS": str(folder / "external.txt")}
    env |= {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(folder / "store")}
    benchmarks = (
        {"engine": ["drafts", "asked", "dies"], "model": "m", "depth": 100},
        {"engine": ["legacy", "blocking"], "model": "m", "launches": 2},
        {"engine": "external", "model": "tag", "launches": 2},
        {"engine": "one-slot", "model": "m", "workload": "serve", "concurrency": 2},
    )

    def is_up():
        try:
            return requests.get(f"http://{address}/api/version", timeout=5).ok
        except requests.ConnectionError:
            return False

    with subprocess.Popen([sys.executable, STANDIN, "serve"], env=os.environ | env) as server:
        try:
            wait_until(is_up)
            result, _ = run_in(
                folder,
                *(SHORT | benchmark for benchmark in benchmarks),
                code=1,
                models={"m": {"path": "model.gguf"}, "tag": {"served_as": "model"}},
                engines=engines,
            )
        finally:
            server.kill()
    cells = {cell.params.engine: cell for cell in result.cells}
    return SimpleNamespace(result=result, cells=cells, folder=folder)


def modelfile(ran, engine):
    return commands.lines_for(RunCell(ran.result, ran.cells[engine]), commands.nowhere)


def test_a_tag_that_speculates_by_default_is_measured_without(ran):
    cell = ran.cells["drafts"]
    assert cell.metrics["decode_tok_s"].mean == pytest.approx(500)
    assert "warn: this tag speculates by default" in details(cell)["real_drafts"]
    assert "PARAMETER draft_num_predict 0" in modelfile(ran, "drafts")


def test_speculation_that_was_asked_for_gets_its_checks(ran):
    cell = ran.cells["asked"]
    assert cell.metrics["decode_tok_s"].mean == pytest.approx(1000)
    assert "warn: the server speculated on generated filler" in details(cell)["real_drafts"]
    assert "PARAMETER draft_num_predict 3" in modelfile(ran, "asked")


@pytest.mark.parametrize("engine", ["legacy", "blocking", "external"])
def test_weights_are_converted_once_and_before_the_measuring(ran, engine):
    cell = ran.cells[engine]
    assert cell.status == "ok"
    assert (ran.folder / f"{engine}.txt").read_text() == "converted\n"
    assert [launch.evidence.weights_sha256 for launch in cell.launches] == [CONVERTED] * 2
    assert CONVERTED[:12] in details(cell)["served_model"]


def test_cached_tokens_are_read_from_llama_servers_log(ran):
    cell = ran.cells["drafts"]
    assert all(sample.cached_tokens == sample.depth_tokens == 100 for sample in cell.samples)
    assert cell.metrics["prefill_tok_s"].mean == pytest.approx(1000)


def test_fewer_slots_than_were_asked_for_are_named(ran):
    assert "slots is 1, not 2" in details(ran.cells["one-slot"])["settings"]
    assert outcomes(ran.cells["drafts"]).get("settings") != "warn"


def test_a_death_between_requests_fails_the_launch(ran):
    assert (ran.cells["dies"].status, ran.cells["dies"].reason_code) == ("failed", "crashed")


@pytest.mark.parametrize(
    "error",
    [
        "llama-server process has terminated: signal: killed",
        "llama-server process no longer running: exit status 1",
    ],
)
def test_llama_servers_death_is_known_by_its_errors(error):
    with pytest.raises(CodedError, match="runner died"):
        Ollama.raise_if_died(None, [SimpleNamespace(error=f"HTTP 500: {error}")])
