"""A launch whose server dies, or that is stopped in a request, is one that --resume repeats."""

import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import benchlock
from benchlock.engines.service import free_port
from support import STANDINS, inference_server, run, start, wait_until, write_manifest

SIZES = {"prompt_tokens": 64, "output_tokens": 30, "launches": 1, "warmup": 0, "probe": False}
WORDS = ("run", "mine.toml", "--runtime=native", "--hardware=cpu", "--out=out")
SMOL = {"hub": "HuggingFaceTB/SmolLM2-135M-Instruct", "quant": "Q8_0"}


def the_cell():
    [cell] = benchlock.load("out").cells
    return cell


def assert_resumed(repeats):
    run(*WORDS, "--resume")
    assert (the_cell().status, the_cell().metrics["ttft_ms"].n) == ("ok", repeats)


@pytest.mark.slow
@pytest.mark.parametrize("load", [{"workload": "generate"}, {"workload": "serve", "requests": 1}])
def test_a_server_of_ours_dies_in_the_last_request(load):
    fuse = Path("fuse").absolute()
    fuse.write_text("3")
    command = [sys.executable, str(STANDINS / "inference.py"), "{port}"]
    engine = {"kind": "openai", "command": command, "env": {"STANDIN_FUSE": str(fuse)}}
    write_manifest(SIZES | load | {"repeats": 3}, model={"served_as": "plain"}, engine=engine)
    run(*WORDS, code=1)
    assert (the_cell().status, the_cell().requests.succeeded) == ("failed", 2)
    assert "exited with code 9" in the_cell().reason
    assert_resumed(3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["openai", "ollama"])
def test_an_outside_server_dies_in_the_last_request(kind):
    Path("fuse").write_text("3")
    port = free_port()
    with inference_server(port, STANDIN_FUSE="fuse") as url:
        benchmark = SIZES | {"workload": "generate", "repeats": 3, "timeout_s": 3}
        write_manifest(benchmark, model={"served_as": "plain"}, engine={"kind": kind, "url": url})
        run(*WORDS, code=1)
    assert (the_cell().status, the_cell().requests.succeeded) == ("failed", 2)
    assert "for 3 s; start the server, then --resume" in the_cell().reason
    assert "no longer answers" in the_cell().launches[0].error
    with inference_server(port):
        assert_resumed(3)


STOPPED_WHILE_READING = """
import os, signal, sys, time
from benchlock.engines.adapter import Pace
from benchlock.engines.client.transport import Wire
from benchlock.measure.__main__ import interrupt_on_sigterm

def clock():
    if sys._getframe(1).f_code.co_name == "read":
        os.kill(os.getpid(), signal.SIGTERM)
    return time.monotonic_ns()

signal.signal(signal.SIGINT, signal.SIG_IGN)
interrupt_on_sigterm()
body = {"model": "plain", "prompt": "a", "max_tokens": 30, "stream": True}
try:
    wire = Wire(sys.argv[1], {}, 30, clock)
    print(next(wire.post("/v1/completions", 1, lambda _: (body, 30), Pace())).error)
except KeyboardInterrupt:
    print("stopped")
"""


def test_a_stop_while_an_answer_is_read_is_not_taken_for_a_cut_connection():
    with inference_server() as url:
        assert run("-c", STOPPED_WHILE_READING, url, program=[sys.executable]).stdout == "stopped\n"


def descendant(host, words):
    for each in psutil.Process(host.pid).children(recursive=True):
        with suppress(psutil.Error):
            if words in " ".join(each.cmdline()):
                return each
    return None


@contextmanager
def working_runner():
    """The real Ollama's, once it has answered a few requests; and the harness that asks it."""
    benchmark = SIZES | {"workload": "generate", "threads": 1, "repeats": 3}
    write_manifest(benchmark, model=SMOL, engine={"kind": "ollama"})
    with start(*WORDS) as host:
        harness = wait_until(lambda: descendant(host, "benchlock.measure"), seconds=600)
        runner = wait_until(lambda: descendant(host, "ollama runner --model"))
        log = Path(runner.environ()["HOME"], "log")
        wait_until(lambda: log.read_bytes().count(b'"/api/generate"') >= 3)
        yield runner, harness
        host.communicate(timeout=90)
    assert (host.returncode, the_cell().status) == (1, "failed")


@pytest.mark.slow
def test_ollamas_runner_dies_in_a_request():
    with working_runner() as (runner, _):
        begun = runner.cpu_times().user
        wait_until(lambda: runner.cpu_times().user > begun + 0.05)
        runner.kill()
    assert "Ollama's runner died" in the_cell().reason
    assert_resumed(3)


@pytest.mark.slow
def test_ollamas_runner_dies_between_requests():
    with working_runner() as (runner, harness):
        harness.suspend()
        try:
            wait_until(lambda: not runner.cpu_percent(interval=0.5))
            runner.kill()
            runner.wait(30)
        finally:
            harness.resume()
    assert "died between requests" in the_cell().reason
