"""Crashes, kills and full disks."""

import getpass
import resource
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import benchlock
from generated import write_model
from support import BENCHLOCK, outcomes, run, start, wait_until, write_manifest

RUN = ("run", "mine.toml", "--hardware", "cpu", "--out", "out")
TWO_CELLS = {"workload": "prefill", "prompt_tokens": [8, 16], "launches": 3, "repeats": 2}
pytestmark = pytest.mark.usefixtures("model")


def journal():
    return {path: path.read_bytes() for path in Path("out").glob("journal/*.json")}


def assert_whole():
    for cell in benchlock.load("out").cells:
        measured = [(s.launch, s.repeat) for s in cell.samples if not s.warmup]
        assert sorted(measured) == [(launch, repeat) for launch in range(3) for repeat in range(2)]


@pytest.mark.slow
def test_each_way_to_fail_costs_only_its_own_cell(standin_llama):
    reasons = {
        "crash": "Segmentation fault",
        "hang": "printed nothing for 2 s",
        "out of memory": "out of memory: ggml_backend_cuda",
        "cut": "not whole JSON",
        "null": "lacks samples_ns",
        "two rows": "2 results where 1",
        "late exit": "exited with code 1",
    }
    engines = {fault: standin_llama(FAULT=fault) for fault in [*reasons, "none"]}
    write_manifest({"workload": "prefill", "launches": 1, "timeout_s": 2}, engines=engines)
    run(*RUN, code=1)
    *failed, good = benchlock.load("out").cells
    assert good.status == "ok"
    for cell in failed:
        assert (cell.status, cell.metrics) == ("failed", {})
        assert reasons[cell.params.engine] in cell.reason
        assert Path("out", cell.launches[0].log).read_text()


@pytest.mark.slow
def test_resume_makes_up_failed_launches_and_keeps_them_on_record(standin_llama):
    flag = Path("broken").absolute()
    flag.touch()
    write_manifest(TWO_CELLS, engine=standin_llama(FAULT="crash", FAULT_AT=8, FAULT_WHILE=flag))
    run(*RUN, code=1)
    flag.unlink()
    run(*RUN, "--resume")
    assert_whole()
    assert outcomes(benchlock.load("out").cells[0])["relaunched"] == "warn"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how", "code"),
    [
        ("host", signal.SIGKILL, -signal.SIGKILL),
        ("harness", signal.SIGKILL, 3),
        ("host", signal.SIGINT, 130),
    ],
)
def test_a_kill_loses_one_launch_and_leaves_no_process(standin_llama, victim, how, code):
    write_manifest(TWO_CELLS, engine=standin_llama(PAUSE_S=0.4))
    with start(*RUN) as process:
        host = psutil.Process(process.pid)
        wait_until(lambda: len(journal()) >= 2 and len(host.children(recursive=True)) == 2)
        family = host.children(recursive=True)
        (host if victim == "host" else family[0]).send_signal(how)
        process.communicate()
    assert process.returncode == code
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))
    kept = journal()
    assert "--resume" in benchlock.load("out").cells[1].reason
    run(*RUN, "--resume")
    assert kept.items() <= journal().items()
    assert_whole()


@pytest.mark.slow
def test_a_write_that_fails_loses_nothing_that_was_finished(standin_llama):
    """A limit on file size lets the launches through, and stops the larger result."""
    write_manifest(TWO_CELLS, engine=standin_llama())
    done = subprocess.run(
        [*BENCHLOCK, *RUN],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, len(journal())) == (3, 6)
    assert "result.json: File too large" in done.stderr
    kept = journal()
    run(*RUN, "--resume")
    assert kept == journal()
    assert_whole()


@pytest.mark.slow
def test_a_run_folder_is_never_overwritten_or_resumed_as_another_run(standin_llama, model):
    write_manifest(TWO_CELLS | {"launches": 1}, engine=standin_llama())
    run(*RUN)
    before = Path("out/result.json").read_bytes()
    assert "already exists" in run(*RUN, code=2).stderr
    assert "the manifest changed" in run(*RUN, "--resume", "--set=repeats=3", code=2).stderr
    with Path("build/llama-bench").open("a") as program:
        program.write("# rebuilt\n")
    assert "the build of the engines changed" in run(*RUN, "--resume", code=2).stderr
    write_model(model, seed=1)
    assert "the lock asks for" in run(*RUN, "--resume", code=2).stderr
    assert Path("out/result.json").read_bytes() == before


@pytest.mark.slow
def test_resume_finds_the_latest_run_and_two_cannot_share_one(standin_llama):
    write_manifest(TWO_CELLS, engine=standin_llama(FAULT="hang"))
    with start(*RUN[:-2]) as first:
        wait_until(lambda: list(Path("results/runs").glob("*/plan.json")))
        assert "another benchlock is running" in run(*RUN[:-2], "--resume", code=2).stderr
        first.terminate()
        first.communicate()


@pytest.mark.slow
def test_the_run_folder_holds_no_secret_home_or_name(standin_llama, tmp_path):
    private = ["s3cret-value", str(tmp_path), f"@{socket.gethostname()}:", f" {getpass.getuser()}@"]
    said = f"{getpass.getuser()}@{socket.gethostname()}:{tmp_path}/x"
    engine = standin_llama(MY_API_KEY=private[0])
    Path("build/llama-bench").write_text(
        Path("build/llama-bench").read_text().replace("exec", f"SAY='{said}' exec")
    )
    write_manifest(TWO_CELLS | {"launches": 1}, model={"path": "~/model.gguf"}, engine=engine)
    run(*RUN, env={"HOME": str(tmp_path)})
    stored = "".join(path.read_text() for path in Path("out").rglob("*") if path.is_file())
    assert "for <secret> in <user>@<host>:~/x" in stored
    assert not [word for word in private if word in stored]
