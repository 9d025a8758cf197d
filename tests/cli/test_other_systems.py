"""The portable commands, with Linux's calls and /proc hidden."""

import sys
from pathlib import Path

import pytest

import benchlock
from support import ROOT, STANDINS, new_key, run, write_manifest

BUNDLE = min(ROOT.glob("results/cpu/small-*.tar.gz"))


@pytest.fixture(autouse=True)
def _elsewhere(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(STANDINS / "other_system"))


@pytest.mark.parametrize(
    "line",
    [
        "open('/proc/meminfo')",
        "import os; os.sched_getaffinity",
        "import ctypes; ctypes.CDLL(None).prctl",
    ],
)
def test_they_are_hidden(line):
    with pytest.raises(AssertionError, match=r"FileNotFoundError|AttributeError"):
        run("-c", line, program=[sys.executable])


@pytest.mark.slow
def test_results_are_read_verified_compared_and_reported():
    assert "tg32" in run("show", BUNDLE).stdout
    assert "trusted: " in run("verify", BUNDLE).stdout
    assert "1.00x" in run("compare", BUNDLE, BUNDLE).stdout
    run("report", BUNDLE)
    run("site", "--results", ROOT / "results")
    assert "tg32" in Path("report.html").read_text()
    assert "tg32" in Path("site/index.html").read_text()
    assert "macOS on arm64" in run("doctor").stdout


@pytest.mark.slow
def test_a_server_is_measured_by_its_url_and_the_run_is_signed(url):
    workloads = {"workload": ["serve", "conversation"], "concurrency": 40, "turns": 2}
    benchmark = workloads | {"prompt_tokens": 64, "output_tokens": 8, "launches": 1, "repeats": 1}
    name = write_manifest(
        benchmark, model={"served_as": "m"}, engine={"kind": "openai", "url": url}
    )
    run("run", name, "--out", "out", "--key", new_key("key"))
    result = benchlock.load("out.tar.gz")
    assert [cell.requests.succeeded for cell in result.cells] == [40, 80]
    assert result.cells[0].metrics["ttft_ms"].min >= 20
    assert result.environment.host.os == "macOS on arm64"


@pytest.mark.slow
@pytest.mark.parametrize("words", [("run", "quick"), ("build", "cpu"), ("reproduce", BUNDLE)])
def test_the_rest_is_refused_in_a_sentence(words):
    # Were the system not hidden, these would compile for half an hour.
    run("-c", "import sys; sys.exit(sys.platform != 'darwin')", program=[sys.executable])
    said = run(*words, code=3).stderr.splitlines()[-1]
    assert "needs x86-64 Linux, not macOS on arm64; here benchlock can measure a server" in said
