"""The shortcut for events that differ only in their text reads what a full parse reads."""

import json
import random
from array import array
from types import SimpleNamespace

import pytest

from benchlock.engines.client.events import StreamError, events
from benchlock.engines.client.receiver import Exchange
from benchlock.engines.client.transcript import Transcript
from benchlock.engines.openai import OpenAi

TEXTS = [" a", "word", "", " ", "\n", '"', "\\", "é", "😀", "\ud83d", '","', '"error"', None]
DAMAGE = [('"content": "', '"content": "a", "b'), ('"}', '\\"}'), ("{", "["), ("{", "ping")]


def stream(draw):
    key = "content"
    common = {"id": "x", "model": "m", "created": 0}
    lines = []
    for number in range(60):
        if draw.random() < 0.05:
            key = draw.choice(["content", "reasoning_content", "text", "refusal"])
        common["created"] += draw.random() < 0.05
        delta = {key: draw.choice(TEXTS) if draw.random() < 0.2 else f" w{number}"}
        delta |= {"role": "assistant"} if draw.random() < 0.03 else {}
        reason = "stop" if draw.random() < 0.01 else None
        line = json.dumps(common | {"choices": [{"delta": delta, "finish_reason": reason}]})
        lines.append(line.replace(*draw.choice(DAMAGE), 1) if draw.random() < 0.004 else line)
    return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]).encode()


def read(body, with_shortcut):
    # A comment at the end sends the whole stream through the general parser.
    body += b"" if with_shortcut else b": end\n"
    lengths = array("q", range(100, len(body) + 100, 100))
    exchange = Exchange(body=bytearray(body), stamps=lengths, lengths=lengths)
    transcript = Transcript()
    parsed = 0
    try:
        for at_ns, event in events(exchange, transcript.take_alike):
            transcript.counts_before = len(transcript.chunks), transcript.reasoning_chunks
            OpenAi.read(SimpleNamespace(), at_ns, event, transcript)
            parsed += 1
    except StreamError as error:
        return str(error), parsed
    return vars(transcript) | {"counts_before": None}, parsed


@pytest.mark.parametrize("seed", range(3))
def test_the_shortcut_changes_nothing_and_saves_parsing(seed):
    draw = random.Random(seed)
    saved = 0
    for _ in range(100):
        body = stream(draw)
        quick, few = read(body, with_shortcut=True)
        full, many = read(body, with_shortcut=False)
        assert quick == full
        saved += many - few
    assert saved > 1000
