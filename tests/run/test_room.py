"""What will not fit is known at the start, and the client's own limits are not a server's fault."""

import time
import tracemalloc
from pathlib import Path

import pytest

import benchlock
from benchlock.base import allowances, errors
from benchlock.base.errors import BadInputError, LaunchError
from benchlock.bundle import archive
from benchlock.engines.adapter import Pace
from benchlock.engines.client.transport import Wire
from benchlock.measure.prompts import Prompts
from benchlock.report import bundles
from benchlock.run.request import Request
from benchlock.run.resources import Forecast
from made_up import write_run
from support import (
    BENCHLOCK,
    inference_server,
    make_params,
    new_key,
    plan_of,
    run,
    write_manifest,
)

ONCE = {"launches": 1, "warmup": 0, "repeats": 1, "probe": False}


@pytest.fixture(scope="module")
def url():
    with inference_server() as found:
        yield found


def served(url, how="first=0,step=0", **values):
    benchmark = {"workload": "serve", "prompt_tokens": 16, "output_tokens": 4} | values
    engine = {"kind": "openai", "url": f"{url}/v1"}
    return write_manifest(benchmark, model={"served_as": how}, engine=engine)


def under(limit, manifest, code):
    shell = ["bash", "-c", f'ulimit {limit}; exec "$@"', "-", *BENCHLOCK]
    return run("run", manifest, "--runtime=native", "--out=out", code=code, program=shell).stderr


def job(manifest, **more):
    return plan_of(Request(manifest, runtime="native", **more))


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (
            {"launches": 1000, "output_tokens": list(range(1, 11))},
            "10,000 launches .* limit of 20,000",
        ),
        ({"requests": 20_000}, "360,000 samples .* limit of 256 MiB"),
    ],
)
def test_a_run_that_no_bundle_holds_is_refused_only_with_a_key(url, values, said):
    assert job(served(url, **values)).experiment.runnable
    with pytest.raises(BadInputError, match=said):
        job("mine.toml", key=new_key("key"))


def test_launches_that_may_not_be_needed_only_warn(url, caplog):
    sizes = {"output_tokens": list(range(1, 11)), "target_ci_percent": 1, "max_launches": 1000}
    job(served(url, **sizes), key=new_key("key"))
    assert "if all further launches are needed, 10,000 launches" in caplog.text


def test_a_dry_run_tells_of_a_result_that_could_not_be_opened(url):
    notes = job(served(url, requests=100_000, launches=10), dry_run=True).preview().notes
    assert any("6,000,000 samples" in note for note in notes)


def test_logs_do_not_cost_the_bundle(monkeypatch, caplog):
    write_run(Path("out"), [{}])
    Path("out/logs").mkdir(exist_ok=True)
    Path("out/logs/000001-c0.log").write_bytes(bytes(3 << 20))
    key = new_key("key")
    assert "logs/000001-c0.log" in archive.unpacked(bundles.sign(Path("out"), key, None))
    monkeypatch.setattr(archive, "BUNDLE_BYTES", 2 << 20)
    bundle = bundles.sign(Path("out"), key, Path("smaller.tar.gz"))
    assert "logs are left out" in caplog.text
    assert bundles.verify(bundle, Path("key.pub"), None)[0].verdict == "trusted"
    monkeypatch.setattr(archive, "BUNDLE_MEMBERS", 4)
    with pytest.raises(BadInputError, match="the limit is 2 MiB in 4"):
        bundles.sign(Path("out"), key, Path("none.tar.gz"))


@pytest.mark.parametrize(
    ("limit", "values", "said"),
    [
        ("-v 1000000", {"requests": 100_000, "prompt_tokens": 4096}, "`ulimit -v` is 977 MiB"),
        ("-d 1000000", {"output_tokens": 4_000_000}, "`ulimit -d` is 977 MiB"),
        ("-n 256", {"concurrency": 512}, "544 open files, and benchlock's limit (`ulimit -n`) is"),
    ],
)
def test_a_run_past_a_limit_of_the_shell_does_not_begin(url, limit, values, said):
    assert said in under(limit, served(url, **ONCE, **values), code=3)
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_soft_limit_is_raised_and_the_forecast_is_near_the_truth(url):
    under("-Sn 48", served(url, "first=200", **ONCE, concurrency=64, requests=256), code=0)
    [cell] = benchlock.load("out").cells
    assert cell.requests.succeeded == 256
    forecast = Forecast.of([cell.params], is_paired=False)
    size = sum(path.stat().st_size for path in Path("out").rglob("*.json"))
    assert forecast.samples == len(cell.samples)
    assert 0.8 < forecast.result_bytes / Path("out/result.json").stat().st_size <= 1
    assert 0.8 < forecast.bundle_bytes / size <= 1


@pytest.mark.slow
def test_as_many_streams_as_are_allowed_do_run(url):
    under("-n 64", served(url, "first=300", **ONCE, concurrency=32), code=0)


@pytest.mark.slow
def test_requests_that_pile_up_past_the_limit_are_not_the_servers_failures(url):
    under("-n 64", served(url, "first=1500", **ONCE, rate=500, requests=200), code=1)
    [cell] = benchlock.load("out").cells
    assert cell.status == "failed"
    assert "benchlock ran out of open files at its limit (`ulimit -n`) of 64" in cell.reason
    assert not cell.samples


def test_a_harness_elsewhere_checks_its_own_limit(url, monkeypatch):
    monkeypatch.setattr(allowances, "open_files", lambda: 256)
    with pytest.raises(LaunchError, match="512 streams need 544 open files"):
        next(Wire(url, {}, 1, lambda: 0).post("/", 1, lambda _: ({}, 1), Pace(512)))


def test_a_streamed_batch_has_a_sample_for_each_stream():
    cells = [make_params("batch", slots=8), make_params("batch")]
    assert [Forecast.of([each], is_paired=True).samples for each in cells] == [96, 12]


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/gone", "memory/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_may_be_its_parents(line, file):
    files = {f"sys/fs/cgroup/{file}": "1000\n", "sys/fs/cgroup/jobs/7/memory.max": "max\n"}
    for name, text in (files | {"proc/self/cgroup": f"2:cpu:/\n{line}\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert [each.size for each in allowances.memory(Path()) if "group" in each.name] == [1000]


def test_running_out_of_memory_is_no_bug():
    code, said = errors.ending_of(MemoryError())
    assert code == 3
    assert "ran out of memory" in said


@pytest.mark.parametrize("more", [{}, {"shared_words": 2000}, {"own_text": "word " * 4096}])
def test_a_repeats_prompts_are_made_one_at_a_time(more):
    one_by_one, series = Prompts("salt", **more), Prompts("salt", **more).series(4096, 500)
    assert list(series) == [one_by_one.fresh(4096) for _ in series]
    assert len(set(series)) == 500


def test_neither_requests_nor_answers_are_held_through_a_repeat(url):
    wire, prompts = Wire(url, {}, 60, time.monotonic_ns), Prompts("salt").series(4096, 100)

    def made(number):
        body = {"model": "first=0,step=0", "prompt": prompts[number], "stream": True}
        return body | {"max_tokens": 500}, 500

    tracemalloc.start()
    sizes = [len(each.body) for each in wire.post("/v1/completions", 100, made, Pace(2))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(sizes)) == 1
    assert peak < sum(sizes) / 5
