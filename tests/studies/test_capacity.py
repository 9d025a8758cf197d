"""`capacity`: its strategy on simulated servers, and the command on one that really queues."""

import json
from pathlib import Path

import pytest

import benchlock
from capacities import LIFE_S, Server, outcome, searched
from support import new_key, run, write_manifest

LOAD = {"workload": "serve", "prompt_tokens": 32, "output_tokens": 3, "probe": False, "warmup": 0}


@pytest.mark.parametrize("slots", [1, 2, 3, 7, 8, 16, 18, 19, 33, 100])
def test_it_finds_the_streams_in_few_rounds(slots):
    error, spare = outcome(slots, "concurrency")
    assert error == 0
    # Only an answer of one stream has no round to spare for ruling out a dip.
    assert spare >= (0 if slots > 1 else -1)


@pytest.mark.parametrize("slots", [2, 11])
def test_a_growing_queue_ends_a_rate_that_no_limit_would(slots):
    study = searched(Server(slots), "rate", arrival="constant", max_ttft_ms=60_000)
    assert study.answer.limited_by == "queue"
    assert study.answer.rate == pytest.approx(slots / LIFE_S, rel=0.1)
    last = study.asked[-2:]
    assert [(each.purpose, each.requests >= 60) for each in last] == [("confirm", True)] * 2
    assert {each.load for each in last} == {study.answer.rate, study.answer.broke_at}


@pytest.mark.parametrize("by", ["concurrency", "rate"])
def test_where_a_lone_stream_is_too_slow_the_answer_is_none(by):
    answer = searched(Server(4), by, max_itl_ms=5).answer
    assert (getattr(answer, by), answer.limited_by) == (0, "max_itl_ms")


def test_a_slow_client_gives_no_answer():
    study = searched(Server(64, client_ms=8), "concurrency")
    assert (study.status, study.answer) == ("inconclusive", None)
    assert "the client is the bottleneck at 32 streams" in study.reason


def test_the_command_answers_and_its_bundle_verifies(url):
    model = {"served_as": "slots=2,first=30,step=1,no_queue"}
    engine = {"kind": "openai", "url": url}
    name = write_manifest(LOAD | {"max_e2e_ms": 5000}, model=model, engine=engine)
    printed = run("capacity", name, "--out", "out", "--key", new_key("key")).stdout
    study = json.loads(Path("out/study.json").read_text())
    assert (study["answer"]["concurrency"], study["answer"]["limited_by"]) == (2, "errors")
    assert "2 streams, with 95% of requests within e2e 5000 ms." in printed
    cells = [benchlock.load(Path("out", each)).cells[0] for each in study["rounds"]]
    assert [each.params.concurrency for each in cells] == [1, 2, 4, 3, 2, 3]
    assert {(each.params.slots, each.params.context) for each in cells} == {(8, 256)}
    [bundle] = Path().glob("*.tar.gz")
    run("verify", bundle, "--signers", "key.pub")
    run("report", bundle)
    assert "against throughput" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("benchmark", "words", "said"),
    [
        (LOAD, [], "sets no limit"),
        ({"workload": "generate"}, [], "puts no server under load"),
        ({"workload": "conversation", "max_itl_ms": 9}, ["--by", "rate"], "have no rate"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(url, benchmark, words, said):
    name = write_manifest(
        benchmark, model={"served_as": "m"}, engine={"kind": "openai", "url": url}
    )
    assert said in run("capacity", name, *words, code=2).stderr
