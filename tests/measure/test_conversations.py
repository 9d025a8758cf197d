"""Conversations and mixed lengths, against the server of known timing."""

import itertools
import json
import subprocess
import tarfile
from pathlib import Path

import pytest

import benchlock
from benchlock.report.tables import number
from support import (
    BENCHLOCK,
    ROOT,
    details,
    inference_server,
    log_of,
    new_key,
    outcomes,
    run,
    run_in,
    write_manifest,
)

SIZES = {"prompt_tokens": 400, "turn_tokens": 30, "output_tokens": 8, "turns": 4}
ONCE = {"launches": 1, "warmup": 0, "repeats": 1, "probe": False}
TALK = {"workload": "conversation", **SIZES, **ONCE}
SLOW_PROMPTS = "echo,first=5,step=1,per_token=0.25"
SERVERS = {
    "caches": "cache,tells",
    "forgets": "tells",
    "hides-a-cache": "cache",
    "hides-none": "none",
}
SECRET = "the merger with Borealis closes before the spring audit"
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"default": None}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
AGENT = [
    {"role": "user", "content": SECRET},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "text " * 50},
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": [{"type": "text", "text": "Thanks. And now?"}]},
    {"role": "assistant", "content": "This is never sent."},
]


def turns_of(log, model):
    """The bodies of the measured requests, in the order in which they came."""
    own = (each for each in log if each["model"] == model and each["body"]["max_tokens"] > 1)
    return [each["body"] for each in sorted(own, key=lambda each: each["received"])]


@pytest.fixture(scope="module")
def talked(tmp_path_factory):
    models = {name: {"served_as": f"{SLOW_PROMPTS},{how}"} for name, how in SERVERS.items()}
    special = TALK | {"model": "caches"}
    benchmarks = (
        TALK,
        special | {"prompt_cache": False, "output_tokens": 9},
        special | {"concurrency": 3, "pause_s": 0.15, "output_tokens": 10, "warmup": 1},
        special | {"engine": "ollama", "output_tokens": 11},
    )
    with inference_server() as url:
        engines = {"e": {"kind": "openai", "url": url}, "ollama": {"kind": "ollama", "url": url}}
        every = ({"engine": "e"} | each for each in benchmarks)
        folder = tmp_path_factory.mktemp("talk")
        result, printed = run_in(folder, *every, code=0, models=models, engines=engines)
        return result.cells, printed, [each for each in log_of(url) if "body" in each]


@pytest.mark.slow
def test_later_turns_cost_only_their_new_tokens(talked):
    (cell, *_), printed, _ = talked
    depths = [each.prompt_tokens for each in cell.by_turn]
    # Of 38 tokens a turn, this server does not count the three that are no words.
    assert depths == [400, 435, 470, 505]
    # The cache holds the last prompt without the template's end, and the server's own 8 tokens.
    assert [sample.cached_tokens for sample in cell.samples[1:]] == [407, 442, 477]
    assert [sample.follows_own_answer for sample in cell.samples] == [None, True, True, True]
    assert cell.metrics["cache_reuse_percent"].mean == pytest.approx(100 * 1326 / sum(depths[1:]))
    first, later = (cell.metrics[f"{each}_turn_ttft_ms"] for each in ("first", "later"))
    assert first.min > 0.25 * 390 > 2 * later.min > 2 * 0.25 * 28
    assert (first.n, later.n) == (1, 3)
    assert [(each.at, each.requests) for each in cell.by_depth] == [(512, 4)]
    assert {outcomes(cell)[name] for name in ("cache_hit", "history_reused")} == {"pass"}
    assert f"later turns begin after {number(later.mean)} ms, with 94% of their" in printed


def test_a_server_that_recomputes_the_history_is_named_whether_or_not_it_counts(talked):
    _, forgets, hides_a_cache, hides_none, *_ = talked[0]
    assert "warn: the server recomputed the history in 3 of 3" in details(forgets)["history_reused"]
    assert forgets.metrics["cache_reuse_percent"].mean == 0
    assert "warn: the server seems to have recomputed" in details(hides_none)["history_reused"]
    assert outcomes(hides_a_cache)["history_reused"] == "unknown"
    assert "does not say" in hides_a_cache.unknown["cache_reuse_percent"]
    assert "prefill_tok_s" not in hides_a_cache.metrics


def test_without_the_cache_no_turn_is_cached(talked):
    cell = talked[0][4]
    assert max(sample.cached_tokens for sample in cell.samples) <= 6
    assert cell.metrics["later_turn_ttft_ms"].min > 0.25 * 430
    assert "history_reused" not in outcomes(cell)


def test_conversations_run_at_once_pause_and_share_nothing(talked):
    cell = talked[0][5]
    measured = [each for each in cell.samples if not each.warmup]
    assert [each.turn for each in measured] == [1, 2, 3, 4] * 3
    firsts = measured[::4]
    assert max(each.start_ns for each in firsts) < min(each.end_ns for each in firsts)
    assert max(each.cached_tokens for each in cell.samples if each.turn == 1) <= 6
    pauses = [b.start_ns - a.end_ns for a, b in itertools.pairwise(measured) if b.turn > 1]
    assert min(pauses) >= 150e6


def test_every_engine_gets_the_same_questions_but_for_its_mark(talked):
    def without_mark(body):
        first, *rest = body["messages"]
        return [first["content"].split(" ", 7)[7], *rest]

    log = [each for each in talked[2] if "options" not in each["body"]]
    one, other = (
        turns_of(log, f"{SLOW_PROMPTS},{SERVERS[name]}")[:4] for name in ("caches", "forgets")
    )
    assert list(map(without_mark, one)) == list(map(without_mark, other))
    assert one[0]["messages"] != other[0]["messages"]
    assert [len(body["messages"]) for body in one] == [1, 3, 5, 7]
    assert all(body["messages"] == one[-1]["messages"][: len(body["messages"])] for body in one)
    of_ollama = [each["body"] for each in talked[2] if "options" in each["body"]][-1]
    assert without_mark(of_ollama)[::2] == without_mark(one[-1])[::2]


@pytest.mark.slow
def test_a_cached_first_turn_is_invalid(url):
    name = write_manifest(TALK, model={"served_as": "hits,tells"}, engine=served(url))
    run("run", name, "--out", "out", code=1)
    assert "came from the cache" in benchlock.load("out").cells[0].reason


def served(url, kind="openai"):
    return {"kind": kind, "url": url}


@pytest.mark.slow
@pytest.mark.parametrize(("server", "choice"), [("vllm", "none"), ("sglang", "auto")])
def test_a_file_of_the_users_is_sent_with_its_tools_and_stays_out_of_the_bundle(server, choice):
    Path("chats.jsonl").write_text(json.dumps({"messages": AGENT, "tools": [TOOL]}))
    benchmark = {"workload": "conversation", "prompt": "mine", "output_tokens": 8, **ONCE}
    with inference_server(STANDIN_AS=server) as url:
        engines = {"e": served(url), "o": served(url, "ollama")}
        prompts = {"mine": {"dataset": "chats.jsonl"}}
        model = {"served_as": "echo,cache,tells"}
        name = write_manifest(benchmark, model=model, engines=engines, prompts=prompts)
        printed = run("run", name, "--out", "out", "--key", new_key("key")).stdout
        bodies = [each["body"] for each in log_of(url) if "body" in each]
    version = {"vllm": "0.36.0", "sglang": "0.5.23"}[server]
    assert f"OpenAI-compatible server {version}" in printed
    last, of_ollama = [body for body in bodies if len(body.get("messages", ())) == 6]
    assert [each["role"] for each in last["messages"]] == [
        "system",
        *(m["role"] for m in AGENT[:5]),
    ]
    assert (last["messages"][2]["tool_calls"], last["tool_choice"]) == ([CALL], choice)
    assert last["tools"][0]["function"]["parameters"] == {"default": None}
    assert of_ollama["messages"][2]["tool_calls"][0]["function"]["arguments"] == {"path": "a"}
    assert last["messages"][4]["content"] == "Done."
    result = benchlock.load("out")
    assert "2 also computed the last answer" in details(result.cells[0])["history_reused"]
    assert [each.at for each in result.cells[0].by_turn] == [1, 2, 3]
    assert result.manifest["prompts"]["mine"]["sha256"] == result.cells[0].params.prompt_sha256
    [bundle] = Path().glob("*.tar.gz")
    with tarfile.open(bundle) as tar:
        assert not any(b"Borealis" in tar.extractfile(each).read() for each in tar)
    run("verify", bundle, "--signers", "key.pub")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    texts = [f"Question {number}:" + " why" * 10 * number for number in range(1, 6)]
    (folder / "set.txt").write_text("\n".join(texts))
    load = {"workload": "serve", "concurrency": 2, "output_tokens": 40} | ONCE
    spread = load | {"prompt_tokens": 200, "spread_percent": 50, "repeats": 2}
    models = {"a": {"served_as": "step=0"}, "b": {"served_as": "step=0,b"}}
    with inference_server() as url:
        benchmarks = spread, load | {"prompt": "set", "model": "a"}
        more = {"engines": {"e": served(url)}, "prompts": {"set": {"dataset": "set.txt"}}}
        return run_in(folder, *benchmarks, code=0, models=models, **more)[0].cells


def test_lengths_are_spread_evenly_and_alike_for_every_cell(mixed):
    one, other = ([(s.prompt_tokens, s.output_tokens) for s in c.samples] for c in mixed[:2])
    assert one == other == [sample.asked_tokens for sample in mixed[0].samples]
    assert one[:8] != one[8:]
    for repeat in (one[:8], one[8:]):
        prompts, outputs = map(sorted, zip(*repeat, strict=True))
        assert (prompts[0], prompts[-1], sum(prompts), sum(outputs)) == (112, 288, 1600, 320)
    assert {outcomes(mixed[0])[name] for name in ("prompt_length", "output_length")} == {"pass"}


def test_a_set_of_prompts_is_served_once_each(mixed):
    lengths = sorted(sample.prompt_tokens for sample in mixed[2].samples)
    assert [each - lengths[0] for each in lengths] == [0, 10, 20, 30, 40]


def test_a_reproduction_keeps_the_written_answers_of_method_3(tmp_path):
    bundle = ROOT / "tests/stored/method-3/conversation.tar.gz"
    with inference_server() as url:
        words = ("--set", f"engines.e.url={url}/v1", "--set", "launches=1", "--trust")
        # The verdict, and so the exit code, depends on this machine's speed.
        command = [*BENCHLOCK, "reproduce", bundle, *words, "--out", tmp_path / "out"]
        subprocess.run(command, capture_output=True, check=False)
    for cell in benchlock.load(tmp_path / "out").cells:
        assert {s.follows_own_answer for s in cell.samples if s.turn > 1} == {False}
