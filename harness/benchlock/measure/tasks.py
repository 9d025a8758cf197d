"""The workload `generate` on real tasks, where a repeat is one pass over them."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from benchlock.engines.adapter import Generator, Pace, Reply, Task
from benchlock.measure import traffic
from benchlock.measure.prompts import Prompts, Setup

# The warm-up is not a task, which an n-gram cache would learn. Its answer repeats enough to draft.
WARM_UP = (
    "Repeat this sentence twice: The ferry leaves the north pier at nine, if the fog has lifted."
)
# An answer loops if it ends in this many characters of one piece, said three times or more.
LOOP_CHARACTERS = 100
# It also loops if it ends in a piece of this length, said twice.
LONG_PIECE = 200
_ITEM_NUMBER = re.compile(r"(?m)^\s*\d+(?=[.)] )")


def loops(text: str) -> bool:
    """Return whether the text ends in repetitions, ignoring the numbers of a list's items."""
    text = _ITEM_NUMBER.sub("", text)
    for period in range(1, len(text) // 2 + 1):
        span = max(LOOP_CHARACTERS, period * (2 if period >= LONG_PIECE else 3))
        if span <= len(text) and text.endswith(text[-span:-period]):
            return True
    return False


def _answer_fields(place: int, replies: Sequence[Reply]) -> dict[str, Any]:
    """Return what is stored of an answer. Its text is not, since it may repeat the user's own."""
    if (reply := replies[place]).error:
        return {}
    return {
        "answer": hashlib.sha256(reply.text.encode()).hexdigest()[:16],
        "looped": reply.measured.finish_reason != "stop" and loops(reply.text),
    }


def measure(task: Task, generator: Generator, salt: str) -> None:
    params = task.params
    setup = Setup(task, generator)
    common = {"fixed_tokens": setup.fixed_tokens(bool(params.chat))}
    if params.probe:
        setup.probe(bool(params.chat))

    def load_of(index: int) -> traffic.Load:
        texts = [WARM_UP] if index < params.warmup else task.texts
        # llama-server can be told not to cache, and then answers the same text in every launch.
        if task.engine.kind != "llama.cpp":
            texts = [Prompts(f"{salt}/{index}/{n}", text).fresh(0) for n, text in enumerate(texts)]
        return traffic.Load(texts, params.output_tokens or 1, Pace(), _answer_fields)

    traffic.send_repeats(task, generator, load_of, common)
    generator.after(WARM_UP)
