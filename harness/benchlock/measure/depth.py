"""Tests at a depth on a server: new tokens on top of a context that the server has cached.

Each stream has a context of its own, as each user of a server has. Before every repeat, an
unmeasured request puts it into the cache, also of a model whose state cannot be rolled back.
"""

from collections.abc import Sequence
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.engines.adapter import Generator, Pace, Prompt, Reply, Task
from benchlock.manifest.conversation import TURN_TOKENS, Chat
from benchlock.manifest.params import DECODE_PROMPT_TOKENS, streams_of
from benchlock.manifest.workloads import WORKLOADS
from benchlock.measure import traffic
from benchlock.measure.prompts import Prompts, Series, Setup, TokenScale

# The context's length is extrapolated from this many tokens, so that it is computed only once.
SCALE_TOKENS = 512
_ONE_WORD = "a"


def _joined(context: str, new: str, chat: bool) -> Prompt:
    """Return the prompt of a context and new text, which begins with that of the context alone.

    So a server can go on from its cache even if it cannot take tokens back out of it.
    """
    if not chat:
        return context + new
    turns = [("user", context), *([("assistant", "OK."), ("user", new)] if new else [])]
    return Chat([{"role": role, "content": text} for role, text in turns])


def _fit(setup: Setup, prompts: Prompts) -> tuple[int, int]:
    """Return how many words give the test's depth, and how many its prompt, on this server."""
    params = setup.task.params
    chat = bool(params.chat)

    def count(context: str, new: str) -> int:
        return setup.prompt_tokens(_joined(context, new, chat), chat) or 0

    scale_tokens = min(params.depth or 0, SCALE_TOKENS)
    context_words = TokenScale.fit(lambda text: count(text, ""), scale_tokens, chat).words(
        params.depth
    )
    if not params.prompt_tokens:
        return context_words, DECODE_PROMPT_TOKENS
    bare = count(_ONE_WORD, "")
    words = prompts.words_for(
        params.prompt_tokens,
        lambda text: bare and count(_ONE_WORD, text) - bare,
        TURN_TOKENS * chat,
    )
    return context_words, words


def measure(task: Task, generator: Generator, salt: str) -> None:
    params = task.params
    setup = Setup(task, generator)
    chat = bool(params.chat)
    trial = _joined(_ONE_WORD, _ONE_WORD, chat)
    if isinstance(trial, Chat) and (lack := generator.refusal(trial)):
        task.note(lacks=lack)
        raise LaunchError(lack)
    fresh_contexts = Prompts(f"{salt}/context", chat=chat)
    prompts = Prompts(salt, chat=chat)
    context_words, words = _fit(setup, prompts)
    if params.probe:
        setup.probe(chat)
    streams = streams_of(params)
    contexts = fresh_contexts.series(context_words, streams)
    owners = sorted(place % streams for place in range(params.requests or streams))
    turns = [owners.count(stream) for stream in range(streams)]
    pace = Pace(streams, turns=turns, is_load=WORKLOADS[params.workload].under_load)
    depths: list[int | None] = []

    def send_unmeasured(texts: Sequence[str], new: str) -> list[Reply]:
        joined = Series(lambda stream: _joined(texts[stream], new, chat), range(streams))
        replies = generator.send(joined, 1, chat, Pace(streams))
        if failed := [reply for reply in replies if reply.error]:
            generator.raise_if_died(failed)
            raise failed[0].failure()
        return replies

    def fields(place: int, _: Sequence[Reply]) -> dict[str, Any]:
        return {"depth_tokens": depths[owners[place]]}

    def load_of(_: int) -> traffic.Load:
        cached = send_unmeasured(contexts, "")
        depths[:] = depths or [reply.measured.prompt_tokens for reply in cached]
        new = prompts.series(words, len(owners))
        joined = Series(lambda n: _joined(contexts[owners[n]], new[n], chat), range(len(owners)))
        return traffic.Load(joined, params.output_tokens or 1, pace, fields)

    traffic.send_repeats(task, generator, load_of, {})
    if any(s.cached_tokens is None and s.computed_tokens is None for s in task.samples):
        # Only their times can show whether the measured requests found their context cached.
        unseen = fresh_contexts.series(context_words, streams)
        replies = send_unmeasured(unseen, prompts.fresh(words))
        task.note(uncached_ns=max(r.measured.end_ns - r.measured.start_ns for r in replies))
    generator.after(prompts.fresh(words))
