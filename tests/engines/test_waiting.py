"""How the client waits: for a server that has failed, and for the end of a stream under load."""

import time

import pytest

from benchlock.engines.adapter import Pace, Task
from benchlock.engines.client import receiver, server
from benchlock.engines.openai import external
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.measure import launch
from benchlock.measure.prompts import Setup
from benchlock.records.plan import EngineSite
from benchlock.records.reasons import CodedError
from support import make_params


@pytest.fixture
def connect(url, tmp_path):
    def connected(model, warn=lambda _: None, **params):
        site = EngineSite(engine=Engine(kind="openai", url=url))
        source = ModelSource(served_as=model)
        params = make_params("serve", **params)
        task = Task(params, 0, 1, site, source, None, {}, {}, tmp_path, tmp_path, time.monotonic_ns)
        task.warn = warn
        return external(task)

    return connected


def test_a_server_that_fails_and_then_hangs_ends_the_launch_with_its_first_error(
    connect, monkeypatch
):
    monkeypatch.setattr(server, "RECOVERY_S", 0.2)
    shown = []
    engine = connect("breaks", shown.append)
    with pytest.raises(CodedError, match="HTTP 500: it broke") as raised:
        Setup(engine.task, engine).ask("a", 1, chat=False)
    assert (raised.value.code, raised.value.http_status) == ("server_error", 500)
    assert (shown, engine.task.evidence.hung) == (["HTTP 500: it broke"], True)
    with pytest.raises(CodedError) as again:
        engine.raise_if_hung(raised.value)
    assert again.value.fields == raised.value.fields


def test_an_error_under_load_is_shown_while_the_other_requests_still_hang(connect):
    shown = []
    engine = connect("breaks,again", lambda _: shown.append(time.monotonic_ns()), timeout_s=0.5)
    replies = engine.send(["a", "b"], 4, False, Pace(2))
    assert sorted(reply.measured.error_code for reply in replies) == ["server_error", "timeout"]
    assert shown[0] < max(reply.measured.end_ns for reply in replies)


def test_only_the_first_error_is_shown_and_reminders_follow_it(monkeypatch):
    monkeypatch.setattr(launch, "REMINDER_S", 0.01)
    shown = []
    with launch._first_error_shown(shown.append, 600) as warn:  # noqa: SLF001
        time.sleep(0.05)
        assert not shown
        warn("first")
        warn("second")
        while len(shown) < 2:
            time.sleep(0.01)
    assert shown[0] == "first"
    assert "still running" in shown[1]


@pytest.mark.parametrize("ignore_eos", [None, False])
def test_streams_are_read_at_intervals_only_while_they_run_to_their_limit(
    connect, monkeypatch, ignore_eos
):
    monkeypatch.setattr(receiver, "MANY_STREAMS", 2)
    # An answer that waited for this timer would not end in time.
    monkeypatch.setattr(receiver, "SHORTEST_WAIT_S", 30)
    engine = connect("stops=40,step=5", ignore_eos=ignore_eos, timeout_s=20)
    first, second = (engine.send("ab", 10**7, False, Pace(2, is_load=True)) for _ in range(2))
    assert {reply.measured.output_tokens for reply in first + second} == {40}
    assert any(reply.measured.ended_unread for reply in first) == (ignore_eos is None)
    assert all(reply.measured.longest_gap_ns for reply in second)


def test_the_last_tokens_are_read_as_they_come_without_any_timer(connect, monkeypatch):
    monkeypatch.setattr(receiver, "MANY_STREAMS", 2)
    monkeypatch.setattr(receiver, "SHORTEST_WAIT_S", 30)
    waiting = []
    read = receiver.Receiver.read

    def spied(self, connection, has_waited):
        waiting.append((self.events, has_waited))
        read(self, connection, has_waited)

    monkeypatch.setattr(receiver.Receiver, "read", spied)
    replies = connect("varied,step=5", timeout_s=20).send("ab", 200, False, Pace(2, is_load=True))
    assert [reply.measured.chunks for reply in replies] == [200, 200]
    assert 2 <= sum(has_waited for _, has_waited in waiting) <= 12
    assert not any(waited for events, waited in waiting if events >= 200 - receiver.LAST_EVENTS)


@pytest.mark.parametrize("quirk", ["llama", "inclusive"])
def test_without_a_usage_a_repeated_prompt_shows_whether_prompt_n_includes_the_cache(
    connect, quirk
):
    engine = connect(f"cache,timings,uncounted,step=0,{quirk}")
    engine.send(["a b c d e"], 2, False, Pace())
    [reply] = engine.send(["a b c d f g h i j k"], 2, False, Pace())
    assert (reply.measured.prompt_tokens, reply.measured.cached_tokens) == (10, 4)
