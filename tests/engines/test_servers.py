"""Servers that misbehave in each known way. One run has a cell for each."""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests

from benchlock.engines.service import free_port
from standins.inference import SHA256
from support import (
    STANDINS,
    details,
    inference_server,
    log_of,
    outcomes,
    run,
    run_in,
    start,
    wait_until,
    write_manifest,
)

BRIEF = {"prompt_tokens": 100, "output_tokens": 40, "launches": 1, "repeats": 2}
# The model's name, which says what goes wrong; the status; the check or reason, and its words.
OPENAI = [
    ("plain", "ok", "output_text", "pass"),
    ("cache,tells", "ok", "cache_hit", "pass"),
    ("hits,timings", "invalid", "cache_hit", "fail: 99 of 100 prompt tokens"),
    ("hits,tells", "invalid", "cache_hit", "fail: 99 of 100"),
    ("keeps=96", "invalid", "prompt_length", "fail: the prompt was cut"),
    ("stops=5", "invalid", "output_length", "fail: the engine made 5 output tokens where 40"),
    ("stops=33", "ok", "output_length", "warn: the engine made 33 output tokens"),
    ("uncounted", "ok", "counts_confirmed", "warn: the engine did not count"),
    ("uncounted,chunks=4", "ok", "counts_confirmed", "warn"),
    ("uncounted,chunks=4,tokenizer", "ok", "counts_confirmed", "by tokenizer"),
    ("usage_beside", "ok", "counts_confirmed", "pass"),
    ("errs", "failed", None, "it broke"),
    ("errs=bare", "failed", None, "the server failed: bare"),
    ("cut", "failed", None, "the connection was cut, after 25 chunks"),
    ("closes", "failed", None, "the stream was cut, after 25 chunks"),
    ("busy", "invalid", "requests", "fail: 1 of 2 requests failed: HTTP 503"),
    ("unframed", "ok", "requests", "pass"),
    ("strict", "ok", "requests", "pass"),
    ("garbage", "invalid", "output_text", "GGG"),
    ("deaf", "ok", "output_text", "warn"),
    ("timings,clock=0.2", "ok", "timers", "warn"),
    ("whole", "ok", "requests", "pass"),
    ("replays,step=8", "ok", "requests", "pass"),
    ("chunks=8-1", "ok", "requests", "pass"),
    ("chunks=8-1,tokenizer", "ok", "requests", "pass"),
    ("chunks=8-1,running_usage", "ok", "requests", "pass"),
]
OLLAMA = [
    ("cache", "ok", "cache_hit", "pass"),
    ("hits", "invalid", "cache_hit", "about the time of one"),
    ("hits,tells", "invalid", "cache_hit", "fail: 99 of 100"),
    ("slow_start", "ok", "cache_hit", "pass"),
    ("uncounted", "ok", "prompt_length", "unknown"),
    ("keeps=52", "invalid", "prompt_length", "fail"),
    ("too_long", "failed", None, "HTTP 400: not this one"),
    ("stops=1", "invalid", "output_length", "fail: the engine made 1 output token"),
    ("hides=30,step=10", "ok", "timers", "keep its thinking from the client"),
    ("errs", "failed", None, "it broke"),
    ("offloads=0.6", "invalid", "offload", "fail: only"),
    ("offloads=0", "ok", "device_used", "warn: the server ran the model on its CPU"),
]
THINKERS = ["thinks=reasoning,first=60", "thinks=reasoning_content,first=60"]
LOADED = ["first=500", "plain", "first=300", "busy", "cache,timings", "hangs", "pauses", "step=10"]
CASES = [("openai", *data) for data in OPENAI] + [("ollama", *data) for data in OLLAMA]


def served(names):
    return {name: {"served_as": name} for name in names}


@pytest.fixture(scope="module")
def faults(url, tmp_path_factory):
    result, table = run_in(
        tmp_path_factory.mktemp("faults"),
        *(
            {"workload": "generate", "engine": kind, "model": [data[0] for data in cells_data]}
            | BRIEF
            for kind, cells_data in (("openai", OPENAI), ("ollama", OLLAMA))
        ),
        models=served(data[1] for data in CASES),
        engines={kind: {"kind": kind, "url": url} for kind in ("openai", "ollama")},
        code=1,
    )
    cells = {(cell.params.engine, cell.params.model): cell for cell in result.cells}
    return cells, table, log_of(url)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "model", "status", "check", "words"), CASES)
def test_each_fault_gets_its_verdict(faults, engine, model, status, check, words):
    cell = faults[0][engine, model]
    assert cell.status == status, cell.reason
    assert words in (details(cell)[check] if check else cell.reason)


@pytest.mark.slow
def test_failures_are_counted_and_none_is_sent_again(faults):
    cells = faults[0]
    assert cells["openai", "busy"].requests.model_dump() == {
        "attempted": 2,
        "succeeded": 1,
        "failed": 1,
    }
    assert cells["openai", "cut"].requests.failed == 2
    assert not cells["openai", "cut"].metrics


@pytest.mark.slow
def test_a_count_is_the_servers_or_a_tokenizers_and_never_the_one_that_was_asked(faults):
    cells = faults[0]
    counts = {model: cells["openai", model].samples[-1].output_tokens for model, *_ in OPENAI}
    assert counts["stops=33"] == 33
    assert counts["uncounted"] == counts["uncounted,chunks=4,tokenizer"] == 40
    assert counts["uncounted,chunks=4"] is None
    assert "decode_tok_s" not in cells["openai", "uncounted,chunks=4"].metrics
    assert "did not count" in cells["ollama", "uncounted"].unknown["prefill_tok_s"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["whole", "replays,step=8"])
def test_an_answer_that_was_made_before_it_was_sent_gives_no_token_timings(faults, model):
    cell = faults[0]["openai", model]
    assert {"ttft_ms", "itl_ms", "decode_tok_s", "prefill_tok_s"} <= cell.unknown.keys()
    assert cell.metrics["output_tok_s"].max < 450  # 40 tokens take 0.1 s or more


@pytest.mark.slow
@pytest.mark.parametrize("model", ["plain", "unframed"])
def test_small_events_are_stamped_as_they_come(faults, model):
    samples = faults[0]["openai", model].samples
    assert min(sample.first_chunks for sample in samples) < 4


@pytest.mark.slow
def test_the_first_chunk_is_counted_by_whoever_can(faults):
    cells = faults[0]
    assert cells["openai", "chunks=8-1"].bounds["itl_ms"]
    for how in ("tokenizer", "running_usage"):
        cell = cells["openai", f"chunks=8-1,{how}"]
        assert min(sample.first_tokens for sample in cell.samples) >= 8
        assert "itl_ms" in cell.metrics
    assert "itl_ms" in cells["ollama", "hides=30,step=10"].unknown


@pytest.mark.slow
def test_an_external_server_is_not_given_this_machines_name_or_sensors(faults):
    cells, table, _ = faults
    assert table.startswith("mine on external servers")
    assert f"served as cache, sha256 {SHA256[:12]}" in table
    assert "external server" in cells["openai", "plain"].unknown["energy_j"]
    assert "chose its own context" in details(cells["openai", "plain"])["settings"]


@pytest.mark.slow
def test_our_model_is_unloaded_between_cells_and_no_other(faults):
    unloaded = [entry["unloaded"] for entry in faults[2] if "unloaded" in entry]
    assert unloaded == [data[0] for data in OLLAMA for _ in ("before", "after")]


@pytest.mark.slow
def test_no_prompt_comes_twice_in_warm_ups_cells_or_runs(url, tmp_path):
    name = write_manifest(
        {"workload": "generate", "chat": [False, True], "prompt_tokens": [40, 60]},
        {"workload": "serve", "concurrency": 3, "prompt": "own"},
        engine={"kind": "openai", "url": url},
        model={"served_as": "cache,tells,step=0.2,first=1"},
        prompts={"own": {"file": "own.txt"}},
    )
    Path("own.txt").write_bytes("\ufeffTell me\r\nof the sea.\r\n".encode())
    log_of(url)
    words = [f"--set={each}" for each in ("launches=1", "repeats=2", "output_tokens=3")]
    for out in "ab":
        cells = json.loads(run("run", name, "--out", out, "--json", *words).stdout)["cells"]
        assert [s["prompt_tokens"] for c in cells for s in c["samples"][-1:]] == [
            40,
            40,
            60,
            60,
            12,
        ]
    prompts = [entry["prompt"] for entry in log_of(url) if entry["tokens"] == 3]
    assert len(prompts) == len(set(prompts)) == 2 * (4 * 3 + 9)
    assert prompts[-1].endswith(" Tell me of the sea.")
    assert "of the sea" not in Path("a/plan.json").read_text()


@pytest.fixture(scope="module")
def loads(url, tmp_path_factory):
    serve = {"workload": "serve", "model": "plain"} | BRIEF | {"output_tokens": 8, "repeats": 1}
    log_of(url)
    result, table = run_in(
        tmp_path_factory.mktemp("loads"),
        serve | {"model": "first=500", "concurrency": 128, "warmup": 0},
        serve | {"concurrency": 4, "requests": 12, "max_ttft_ms": [5, 5000]},
        serve | {"model": "first=300", "rate": 50, "requests": 12, "arrival": "constant"},
        serve | {"model": "busy", "concurrency": 2, "requests": 10},
        serve | {"model": "cache,timings", "shared_prefix_tokens": 60},
        serve | {"model": "hangs", "output_tokens": 40, "timeout_s": 1},
        {"workload": "generate", "model": "pauses", "warmup": 0} | BRIEF | {"repeats": 1},
        {"workload": "generate", "chat": True, "model": list(THINKERS)} | BRIEF,
        {"workload": "batch", "batch_size": 4, "model": "step=10"} | BRIEF | {"repeats": 1},
        models=served([*LOADED, *THINKERS]),
        engines={"e": {"kind": "openai", "url": f"{url}/v1/chat/completions"}},
        code=1,
    )
    return result.cells, table, log_of(url)


@pytest.mark.slow
def test_a_closed_loop_holds_its_streams_open_at_once(loads):
    cell = loads[0][0]
    assert (cell.status, cell.requests.succeeded) == ("ok", 128)
    assert max(s.start_ns for s in cell.samples) < min(s.first_token_ns for s in cell.samples)
    assert cell.metrics["ttft_ms"].p99 >= cell.metrics["ttft_ms"].p90 >= 500
    few = [sample for sample in loads[0][1].samples if not sample.warmup]
    assert max(sum(o.start_ns <= s.start_ns < o.end_ns for o in few) for s in few) == 4


def test_goodput_counts_only_requests_within_the_limits(loads):
    strict, lenient = loads[0][1:3]
    assert strict.metrics["goodput_s"].mean == 0
    assert lenient.metrics["goodput_s"].mean == lenient.metrics["requests_s"].mean > 0
    assert "12 of 12" in loads[1]


def test_an_open_loop_sends_on_time_whatever_is_unanswered_and_counts_from_then(loads):
    samples = [sample for sample in loads[0][3].samples if not sample.warmup]
    assert [s.start_ns - samples[0].start_ns for s in samples] == list(
        range(0, 240_000_000, 20_000_000)
    )
    assert samples[5].start_ns + samples[5].wait_ns < samples[0].first_token_ns


def test_refusals_under_load_make_the_cell_invalid(loads):
    cell = loads[0][4]
    assert (cell.status, cell.requests.attempted, cell.requests.failed) == ("invalid", 10, 5)


def test_a_shared_prefix_is_cached_on_purpose_and_not_counted_as_computed(loads):
    cell = loads[0][5]
    assert (cell.status, cell.samples[-1].cached_tokens) == ("ok", 60)
    assert cell.metrics["prefill_tok_s"].mean == pytest.approx(40 / 0.0001)
    assert "shared=60" in loads[1]


def test_a_stream_that_stalls_gives_no_figure(loads):
    for_good, for_a_while = loads[0][6:8]
    assert (for_good.status, "stalled" in for_good.reason) == ("failed", True)
    assert (for_a_while.status, outcomes(for_a_while)["stall"]) == ("invalid", "fail")


def test_reasoning_is_output_and_an_empty_first_frame_is_not(loads):
    for cell in loads[0][8:10]:
        assert [sample.chunks for sample in cell.samples] == [40] * 3
        assert cell.metrics["ttft_ms"].min >= 60


def test_a_batch_on_a_server_is_so_many_streams_and_says_so(loads):
    cell = loads[0][10]
    assert cell.metrics["decode_tok_s"].mean == pytest.approx(400, rel=0.2)
    assert "batch 4x 100+40 as 4 streams" in loads[1]


@pytest.mark.slow
def test_the_key_comes_from_a_variable_and_is_stored_nowhere(tmp_path):
    key = "open-sesame-4711"
    with inference_server(STANDIN_KEY=key) as address:
        engines = {
            name: {"kind": "openai", "url": address, "api_key_env": name}
            for name in ("GOOD", "BAD")
        }
        with inference_server() as stopped:
            gone = {"gone": {"kind": "ollama", "url": stopped}}
        result, _ = run_in(
            tmp_path,
            {"workload": "generate"} | BRIEF,
            models=served(["plain"]),
            engines=engines | gone,
            env={"GOOD": key, "BAD": "wrong"},
            code=1,
        )
    assert [cell.status for cell in result.cells] == ["ok", "failed", "failed"]
    assert "check api_key_env" in result.cells[1].reason
    assert "nothing answers at" in result.cells[2].reason
    assert not any(key in p.read_text() for p in (tmp_path / "out").rglob("*") if p.is_file())
    assert "is not set" in run("run", tmp_path / "mine.toml", "--dry-run", code=2).stderr


@pytest.mark.slow
def test_a_server_from_a_command_is_waited_for_started_cold_and_stopped(tmp_path):
    command = [sys.executable, "-u", str(STANDINS / "inference.py"), "{port}", "0.3"]
    result, _ = run_in(
        tmp_path,
        {"workload": "generate", "engine": "e", "start": ["warm", "cold"]} | BRIEF,
        {"workload": "generate", "engine": "dies"} | BRIEF,
        models=served(["plain"]),
        engines={
            "e": {"kind": "openai", "command": command, "health": "/health"},
            "dies": {"kind": "openai", "command": [*command[:3], "x{port}"]},
        },
        code=1,
    )
    warm, cold, dead = result.cells
    assert (warm.status, cold.status) == ("ok", "ok")
    assert warm.metrics["load_ms"].min > 300 > warm.metrics["ttft_ms"].min
    assert cold.metrics["ttft_ms"].min > cold.metrics["load_ms"].min > 300
    assert cold.metrics["load_ms"].n == 2
    assert "exited with code 1" in dead.reason
    assert "inference.py" in result.environment.engines["e"].binaries
    with pytest.raises(requests.ConnectionError):
        log_of(f"http://127.0.0.1:{cold.launches[0].evidence.command[3]}")


@pytest.mark.slow
def test_rivals_take_turns_and_get_a_ratio_with_an_interval(url, tmp_path):
    models = {"slow": {"served_as": "timings,step=4"}, "fast": {"served_as": "timings,step=2"}}
    result, table = run_in(
        tmp_path,
        {"workload": "generate", "baseline": "b", "prompt_tokens": [32, 64]}
        | {"output_tokens": 8, "repeats": 1, "warmup": 0, "probe": False}
        | {"exclude": [{"engine": "a", "model": "fast"}, {"engine": "b", "model": "slow"}]},
        models={name: model | {"family": "one"} for name, model in models.items()},
        engines={name: {"kind": "llama.cpp", "url": url} for name in "ab"},
        code=0,
    )
    places = {cell.id: number for number, cell in enumerate(result.cells, 1)}
    steps = json.loads((tmp_path / "out/plan.json").read_text())["schedule"]
    assert [places[step["cell"]] for step in steps] == [1, 3, 2, 4, 3, 1, 4, 2, 1, 3, 2, 4]
    against = result.cells[0].baseline
    assert (places[against.cell], result.cells[2].baseline) == (3, None)
    assert against.ratios["decode_tok_s"].ci95 == pytest.approx((0.5, 0.5))
    assert "0.50x (0.50 to 0.50)" in table
    assert "differs from b: the weights are not known to be the same" in table


@pytest.mark.slow
def test_a_server_whose_clock_flatters_it_gains_nothing_on_another_kind(url, tmp_path):
    # Only Ollama's answers hold the stand-in's own times, which are a hundredth of the truth.
    result, table = run_in(
        tmp_path,
        {"workload": "generate", "baseline": "b"} | BRIEF | {"repeats": 1, "probe": False},
        models=served(["clock=0.01,step=20"]),
        engines={"a": {"kind": "ollama", "url": url}, "b": {"kind": "openai", "url": url}},
        code=0,
    )
    own, other = (cell.metrics["client_decode_tok_s"].mean for cell in result.cells)
    assert result.cells[0].metrics["decode_tok_s"].mean == pytest.approx(5000)
    assert result.cells[0].baseline.ratios["decode_tok_s"].ratio == pytest.approx(own / other)
    assert "compared by when the tokens arrived" in table


@pytest.mark.slow
def test_ctrl_c_under_load_stops_the_run_and_its_server():
    port = free_port()
    command = [sys.executable, str(STANDINS / "inference.py"), "{port}"]
    name = write_manifest(
        {"workload": "serve", "concurrency": 4, "output_tokens": 2000, "probe": False},
        engine={"kind": "openai", "command": command, "url": f"http://127.0.0.1:{port}"},
        model={"served_as": "step=50"},
    )

    def streams():
        own = psutil.Process(process.pid).children(recursive=True)
        with suppress(psutil.Error):
            return sum(c.laddr.port == port for each in own for c in each.net_connections()) > 4

    with start("run", name, "--out", "out") as process:
        wait_until(streams)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=15)[1]
    assert process.returncode == 130
    with pytest.raises(requests.ConnectionError):
        log_of(f"http://127.0.0.1:{port}")
