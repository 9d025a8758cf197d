"""Servers count tokens in different ways. Each way gives the true figure, or none and the cause.

The streams are made with known times: the first token after 50 ms, and then one every 10 ms.
"""

import json
from array import array
from itertools import accumulate
from types import SimpleNamespace

import pytest

from benchlock.base.units import MILLISECOND as MS
from benchlock.engines.adapter import Pace
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.client.receiver import Exchange
from benchlock.engines.openai import OpenAi
from benchlock.records.reasons import code_in, status_in
from benchlock.records.samples import Evidence, Probe, Sample
from support import details, judged, make_entry, make_params

LIMIT = 128
WALL_S = (50 + 10 * (LIMIT - 1) + 1) / 1000


def event(delta, finish=None, **more):
    return {"id": "a", "model": "m", "choices": [{"delta": delta, "finish_reason": finish}], **more}


def tokens(start=0, end=LIMIT, key="content", size=1, counted=False):
    """Events of `size` tokens each, sent when their last token is made."""
    for made in range(start + size, end + 1, size):
        more = {"usage": {"completion_tokens": made}} if counted else {}
        yield 40 + 10 * made, event({key: " word" * size}, **more)


def ending(completion=LIMIT, after_ms=1, finish="length", timings=None, **usage):
    usage = {"prompt_tokens": 512, "completion_tokens": completion} | usage
    at_ms = 40 + 10 * LIMIT + after_ms
    return [(at_ms, event({}, finish)), (at_ms, {"usage": usage, "timings": timings})]


def reply_to(*stream, status=200, path="/v1/completions", secrets=()):
    parts = [e if isinstance(e, str) else f"data: {json.dumps(e)}\n\n" for _, e in stream]
    exchange = Exchange(
        path=path,
        token_limit=LIMIT,
        status=status,
        end_ns=stream[-1][0] * MS,
        body=bytearray("".join(parts).encode()),
        stamps=array("q", [at_ms * MS for at_ms, _ in stream]),
        lengths=array("q", accumulate(map(len, parts))),
    )
    noted = {}
    server = OpenAi.__new__(OpenAi)
    server.endpoint = Endpoint("", 1, secrets=secrets)
    server.task = SimpleNamespace(weights=None, evidence=Evidence(), note=noted.update)
    reply = server.reply(exchange, Pace())
    assert noted.get("models_answered", ["m"]) == ["m"]
    return reply


def cell_of(*stream, evidence=None, **params):
    sample = Sample(launch=0, repeat=0, warmup=False, **reply_to(*stream).fields)
    entry = make_entry([sample], evidence=evidence)
    return judged(entry, params=make_params("generate", **params))


def means(cell, *names):
    return [cell.metrics[name].mean for name in names]


def assert_true_figures(cell):
    assert cell.status == "ok", cell.reason
    figures = means(cell, "ttft_ms", "itl_ms", "output_tok_s")
    assert figures == pytest.approx([50, 10, LIMIT / WALL_S])


@pytest.mark.parametrize(
    "keep_alive",
    [
        event({"content": ""}) | {"id": "keepalive", "model": "keepalive"},
        event({"role": "assistant", "content": ""}) | {"model": "keepalive"},
        event({"content": " "}) | {"model": "keepalive"},
        {"model": "keepalive", "choices": []},
        event({}, usage={"prompt_tokens": 0, "completion_tokens": 0}),
        ": keep-alive\n\n",
        "data: ping\n\n",
        "data: \n\n",
        "event: ping\ndata: 2026-01-01 12:00:00\n\n",
    ],
)
def test_a_keep_alive_is_no_token_and_no_other_model(keep_alive):
    assert_true_figures(cell_of((1, keep_alive), (20, keep_alive), *tokens(), *ending()))


def test_a_keep_alive_does_not_stand_in_for_a_token_that_shared_a_chunk():
    keep_alive = event({"content": ""}) | {"id": "keepalive"}
    cell = cell_of((1, keep_alive), *tokens(end=126), *tokens(start=126, size=2), *ending())
    assert means(cell, "ttft_ms") == [50]


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(
    "usage",
    [
        {"completion": 80, "completion_tokens_details": {"reasoning_tokens": 48}},
        {"completion": 80, "reasoning_tokens": 48, "total_tokens": 640},
        {"completion": 80, "total_tokens": 640},
        {"completion_tokens_details": {"reasoning_tokens": 48}, "total_tokens": 640},
    ],
)
def test_reasoning_counts_once_wherever_the_server_counts_it(usage, counted):
    thinking = tokens(end=48, key="reasoning_content")
    answer = [
        (at_ms, sent | {"usage": {"completion_tokens": made}} if counted else sent)
        for made, (at_ms, sent) in enumerate(tokens(start=48), usage.get("completion", LIMIT) - 79)
    ]
    cell = cell_of(*thinking, *answer, *ending(**usage))
    assert cell.samples[0].output_tokens == LIMIT
    # A running count that begins at 49 says that the tokens before it came in the earlier chunks.
    assert means(cell, "ttft_ms", "output_tok_s") == pytest.approx([50, LIMIT / WALL_S])


@pytest.mark.parametrize("size", [1, 4])
def test_reasoning_that_no_count_includes_withholds_the_rates_and_is_named(size):
    stream = *tokens(end=48, key="reasoning", size=size), *tokens(start=48, size=size)
    cell = cell_of(*stream, *ending(80))
    for metric in ("output_tok_s", "decode_tok_s"):
        assert "leaves out the reasoning" in cell.unknown[metric]


def test_reasoning_that_is_counted_and_not_sent_withholds_only_the_ttft():
    cell = cell_of(*tokens(start=48), *ending(completion_tokens_details={"reasoning_tokens": 48}))
    assert "48 reasoning tokens" in cell.unknown["ttft_ms"]
    assert means(cell, "itl_ms", "output_tok_s") == pytest.approx([10, LIMIT / WALL_S])


@pytest.mark.parametrize(
    ("timings", "usage"),
    [
        ({"prompt_n": 112, "cache_n": 400}, {}),
        ({"prompt_n": 512, "cache_n": 400}, {}),
        ({"prompt_n": 512}, {"prompt_tokens_details": {"cached_tokens": 400}}),
        ({"prompt_n": 512}, {"prompt_cache_hit_tokens": 400}),
        ({"prompt_n": 112}, {"prompt_tokens": 112, "cache_read_input_tokens": 400}),
    ],
)
def test_cached_tokens_are_not_counted_as_computed(timings, usage):
    stream = *tokens(), *ending(timings=timings | {"prompt_ms": 40}, **usage)
    cell = cell_of(*stream, shared_prefix_tokens=400)
    assert (cell.samples[0].prompt_tokens, *means(cell, "prefill_tok_s")) == (512, 112 / 0.04)
    assert details(cell)["cache_hit"].startswith("pass: 400 tokens")


@pytest.mark.parametrize("size", [4, 32, 64])
def test_many_tokens_in_a_chunk_give_the_true_rate_however_late_the_usage_comes(size):
    probe = Probe(one_token_ns=50 * MS, first_token_ns=240 * MS, last_token_ns=240 * MS)
    stream = *tokens(size=size, counted=True), *ending(after_ms=2000)
    assert means(cell_of(*stream, evidence={"probe": probe}), "decode_tok_s") == [100]


def test_an_answer_in_one_chunk_has_no_decode_rate_and_no_false_warning():
    cell = cell_of(*tokens(size=LIMIT), *ending())
    assert "whole answer" in cell.unknown["decode_tok_s"]
    assert "chunks" not in details(cell)


@pytest.mark.parametrize(
    ("status", "code", "fatal"),
    [
        (400, "bad_request", False),
        (401, "unauthorized", True),
        (404, "bad_request", True),
        (429, "rate_limited", False),
        (500, "server_error", False),
        (503, "unavailable", False),
    ],
)
def test_an_http_error_has_a_code_that_its_sentence_gives_too(status, code, fatal):
    reply = reply_to((1, '{"error": "no"}'), status=status)
    assert (reply.measured.error_code, reply.measured.http_status) == (code, status)
    assert (code_in(reply.error), status_in(reply.error), reply.fatal) == (code, status, fatal)


def test_an_error_event_has_the_code_of_its_status():
    sample = reply_to((1, {"error": {"code": 429, "message": "slow down"}})).measured
    assert (sample.error_code, sample.http_status) == ("rate_limited", 429)


def test_an_http_error_says_what_to_do():
    def error(status, **more):
        return reply_to((1, "no"), status=status, **more).error

    assert "none was sent" in error(401)
    assert "refused the key" in error(401, secrets=["sesame"])
    assert "/v1/completions" in error(404)
    assert "chat = true" in error(404)
    assert "chat = true" not in error(404, path="/v1/chat/completions")


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ("out of memory: cudaMalloc failed; lower the context", "out_of_memory"),
        ("llama-server exited with code 1: error loading model", "crashed"),
        ("the server no longer answers: no connection (Connection refused)", "server_gone"),
        ("the request stalled, or needs more than timeout_s = 600, after 0 chunks", "timeout"),
        ("the text has 12 tokens, and two chunks take 256", "other"),
    ],
)
def test_a_launch_that_was_stored_without_a_code_gets_one(sentence, code):
    assert judged(make_entry([], error=sentence)).reason_code == code
