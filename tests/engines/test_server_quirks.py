"""What real servers and proxies do: tokens without text, other models, refused fields, outages."""

from pathlib import Path

import pytest

import benchlock
from benchlock.base.errors import BadInputError
from benchlock.engines.service import free_port
from benchlock.run.read import open_manifest
from support import (
    details,
    inference_server,
    log_of,
    run,
    run_in,
    start,
    wait_until,
    write_manifest,
)

BRIEF = {"workload": "generate", "prompt_tokens": 40, "output_tokens": 40, "probe": False}
BRIEF |= {"launches": 1, "repeats": 2, "warmup": 0, "chat": True}
# The stand-in's first token is due after 50 ms, and each further one after 10.
PACE = "first=50,step=10"
TRUE = [
    "textless=10-40",
    "textless=10-40,running_usage",
    "textless=0-20",
    "textless=0-20,running_usage",
    "textless=10-30,unsent,running_usage",
    "proxy_lines=8",
    "proxy_lines=8,running_usage",
]
WITHHELD = [
    ("textless=10-30,unsent", "decode_tok_s", "count is not known"),
    ("textless=0-20,unsent,tokenizer", "ttft_ms", "20 tokens came without text"),
    ("textless=0-20,unsent,running_usage,tokenizer", "ttft_ms", "20 tokens came without text"),
    ("textless=10-40,unsent", "decode_tok_s", "went on after its last text"),
]
CHECKED = [
    ("textless=0-8,unsent", "ok", "chunks", "warn: 40 tokens came in 32 chunks"),
    ("proxy_lines=8", "ok", "chunks", "warn: 8 chunks came before an answer"),
    ("answers_as=other", "ok", "served_model", 'answered with "other"'),
    ("alternates", "invalid", "served_model", "fail: the answers came from several models"),
    ("refuses=temperature", "ok", "request_fields", "warn: the server refused temperature"),
    ("eos=5,refuses=cache_prompt", "ok", "output_length", "pass"),
    (
        "eos=5,refuses=ignore_eos",
        "invalid",
        "output_length",
        "fail: the engine made 5 output tokens",
    ),
]
# How the server behaves, the fields that it then gets, and those recorded as refused.
SENT = {"max_tokens", "temperature", "ignore_eos", "cache_prompt", "stream_options"}
NEWER = SENT - {"max_tokens"} | {"max_completion_tokens"}
NEGOTIATED = [
    ("refuses=cache_prompt", SENT - {"cache_prompt"}, ["cache_prompt"]),
    ("refuses=continuous_usage_stats", SENT, ["stream_options.continuous_usage_stats"]),
    ("refuses=max_tokens", NEWER, []),
    ("ignores=max_tokens", NEWER, []),
    ("refuses=max_tokens+temperature", NEWER - {"temperature"}, ["temperature"]),
]
OLLAMA = ["forwarded", "large:120b-cloud", "loops"]


@pytest.fixture(scope="module")
def quirks(url, tmp_path_factory):
    paced = {name: f"{name},{PACE}" for name in [*TRUE, *(each[0] for each in WITHHELD)]}
    paced |= {"textless=0-8,unsent": f"textless=0-8,unsent,{PACE}"}
    names = {each[0]: f"{each[0]},echo" for each in [*CHECKED, *NEGOTIATED]} | paced
    others = {"unannounced": f"proxy_lines=8,{PACE}", "eos": "eos=33,echo", "endless": "endless"}
    openai = BRIEF | {"engine": "openai"}
    result, table = run_in(
        tmp_path_factory.mktemp("quirks"),
        openai | {"model": [*names, "endless"]},
        openai | {"model": "unannounced", "chat": False},
        openai | {"model": "eos", "ignore_eos": False},
        BRIEF | {"engine": "ollama", "model": OLLAMA, "chat": False},
        models={
            name: {"served_as": served}
            for name, served in (names | others | {each: each for each in OLLAMA}).items()
        },
        engines={kind: {"kind": kind, "url": url} for kind in ("openai", "ollama")},
        code=1,
    )
    bodies = {each["model"]: each["body"] for each in log_of(url) if "body" in each}
    return {cell.params.model: cell for cell in result.cells}, table, bodies


@pytest.mark.slow
@pytest.mark.parametrize("model", TRUE)
def test_a_token_without_text_is_timed_and_a_proxys_text_is_not(quirks, model):
    cell = quirks[0][model]
    assert cell.status == "ok", cell.reason
    # Taking text for tokens gives 430 tokens/s, or a TTFT of 250 or of 1 ms.
    assert 50 <= cell.metrics["ttft_ms"].min < 200
    assert 60 < cell.metrics["decode_tok_s"].median < 150


@pytest.mark.parametrize(("model", "metric", "reason"), WITHHELD)
def test_a_figure_that_the_counts_cannot_settle_is_withheld(quirks, model, metric, reason):
    cell = quirks[0][model]
    assert metric not in cell.metrics
    assert reason in cell.unknown[metric]
    assert cell.metrics["e2e_ms"].min >= 440


def test_more_chunks_than_tokens_give_no_token_timings(quirks):
    cell = quirks[0]["unannounced"]
    for metric in ("ttft_ms", "decode_tok_s"):
        assert "48 chunks came for 40 tokens" in cell.unknown[metric]


@pytest.mark.parametrize(("model", "status", "check", "words"), CHECKED)
def test_each_quirk_gets_its_verdict(quirks, model, status, check, words):
    cell = quirks[0][model]
    assert cell.status == status, cell.reason
    assert words in details(cell)[check]


@pytest.mark.parametrize(("model", "fields", "refused"), NEGOTIATED)
def test_only_what_is_refused_is_dropped_and_what_was_sent_is_kept(quirks, model, fields, refused):
    cell, sent = quirks[0][model], quirks[2][f"{model},echo"]
    evidence = cell.launches[0].evidence
    assert [sample.output_tokens for sample in cell.samples] == [40, 40]
    assert sent.keys() - {"model", "messages", "stream"} == fields
    assert sent["stream_options"]["include_usage"]
    assert (evidence.request.keys(), evidence.refused_fields) == (sent.keys(), refused)


def test_answers_may_end_by_themselves(quirks):
    cell = quirks[0]["eos"]
    assert "ignore_eos" not in quirks[2]["eos=33,echo"]
    assert details(cell)["output_length"] == "pass: the answers had 33 tokens"
    assert "to-eos" in quirks[1]


@pytest.mark.parametrize("model", OLLAMA[:2])
def test_a_cloud_model_is_not_this_machines_figure(quirks, model):
    assert "another machine's" in details(quirks[0][model])["ran_here"]


def test_ollamas_stop_on_a_repeated_token_is_named(quirks):
    assert "the model repeated the token 'la'" in quirks[0]["loops"].reason


def test_an_endless_answer_is_cut_off_early(quirks):
    cell = quirks[0]["endless"]
    assert cell.status == "failed"
    assert "the answer does not end: it passed 1" in cell.reason


@pytest.mark.slow
def test_own_fields_and_headers_are_sent_and_their_secrets_stored_nowhere(url, tmp_path):
    secrets = {"GATE": "open-sesame-4711", "WHO": "ali-baba-0815"}
    engine = {
        "url": url,
        "headers": {"X-Team": "blue", "X-Api-Key": {"env": "GATE"}},
        "extra_body": {"options": {"top_k": 3}, "user": {"env": "WHO"}, "temperature": 0.5},
    }
    log_of(url)
    result, _ = run_in(
        tmp_path,
        BRIEF | {"chat": False},
        models={"m": {"served_as": "echo"}},
        engines={kind: engine | {"kind": kind} for kind in ("openai", "ollama")},
        env=secrets,
        code=0,
    )
    sent = [each for each in log_of(url) if "body" in each]
    assert {(e["headers"]["x-team"], e["headers"]["x-api-key"]) for e in sent} == {
        ("blue", secrets["GATE"])
    }
    assert {(e["body"]["user"], e["body"]["temperature"]) for e in sent} == {(secrets["WHO"], 0.5)}
    assert sent[-1]["body"]["options"].items() >= {"top_k": 3, "num_predict": 40}.items()
    assert result.cells[0].launches[0].evidence.request["user"] == {"env": "WHO"}
    stored = "".join(p.read_text() for p in (tmp_path / "out").rglob("*") if p.is_file())
    assert not any(value in stored for value in secrets.values())
    refusal = run("run", tmp_path / "mine.toml", "--dry-run", code=2).stderr
    assert "headers.X-Api-Key names is not set" in refusal


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"headers": {"X-Team": "a\r\nHost: b"}}, "not one line"),
        ({"headers": {"X Team": "a"}}, "not a valid header name"),
        ({"headers": {"Content-Length": "1"}}, "set by the client"),
        ({"extra_body": {"max_tokens": 5}}, 'Set "output_tokens"'),
        ({"extra_body": {"options": {"num_ctx": 5}}}, 'Set "context"'),
    ],
)
def test_an_addition_that_would_leak_or_change_the_cell_is_refused(given, words):
    engine = {"kind": "openai", "url": "http://127.0.0.1:9"} | given
    with pytest.raises(BadInputError, match=words):
        open_manifest(write_manifest(BRIEF, engine=engine, model={"served_as": "m"}))


@pytest.mark.slow
def test_a_server_that_answered_before_is_waited_for():
    port, fuse = free_port(), Path("fuse")
    fuse.write_text("3")
    name = write_manifest(
        BRIEF | {"prompt_tokens": [40, 60]},
        engine={"kind": "openai", "url": f"http://127.0.0.1:{port}"},
        model={"served_as": "plain"},
    )
    with inference_server(port, STANDIN_FUSE=str(fuse.absolute())):
        process = start("run", name, "--out", "out")
        wait_until(lambda: len(list(Path("out/journal").glob("*.json"))) == 2)
    with inference_server(port, load_s=1), process:
        said = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 0, said
    first, second = benchlock.load("out").cells
    assert (first.status, second.status) == ("ok", "ok")
    assert "server_away" not in details(first)
    assert details(second)["server_away"].startswith("warn: the server was down")
    assert "no longer answers" in details(second)["relaunched"]
