"""The workloads that send prompts, such as `generate`, `serve` and a batch of streams."""

import itertools
import random
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.units import SECOND
from benchlock.engines.adapter import Generator, Lengths, Pace, Prompt, Reply, Task, length_of
from benchlock.manifest.params import DECODE_PROMPT_TOKENS, Params, is_streamed_batch, streams_of
from benchlock.manifest.workloads import WORKLOADS
from benchlock.measure.prompts import Prompts, Setup, TokenScale

# No tokenizer makes tokens of more letters than this from ordinary text, on average.
LONGEST_TOKEN = 8
# A text that is tokenized again may fall into slightly more or fewer tokens, by this share.
RECOUNT_TOLERANCE = 0.05


def pace_of(params: Params, seed: int) -> Pace:
    """Return a repeat's schedule. It depends only on the seed, so all engines get the same."""
    is_load = WORKLOADS[params.workload].under_load
    if not (rate := params.rate):
        return Pace(streams_of(params), is_load=is_load)
    count = params.requests or 1
    draw = random.Random(seed)
    if params.arrival == "scattered":
        draw = random.Random(f"{seed}/{count}/{rate}")
        times = sorted(draw.uniform(0, count / rate) for _ in range(count))
    else:
        is_even = params.arrival == "constant"
        gaps = (1 / rate if is_even else draw.expovariate(rate) for _ in range(count - 1))
        times = list(itertools.accumulate(gaps, initial=0.0))
    return Pace(offsets_ns=[round((at - times[0]) * SECOND) for at in times], is_load=is_load)


def seed_of(task: Task, index: int) -> int:
    return task.launch * 10_000 + index


@dataclass(frozen=True)
class Load:
    """One repeat's requests."""

    prompts: Sequence[Prompt]
    tokens: Lengths
    pace: Pace
    fields: Callable[[int, Sequence[Reply]], dict[str, Any]] = lambda *_: {}
    """A function from a request's index and all replies to further fields of its sample."""


def spread(middle: int, percent: int, count: int, draw: random.Random) -> list[int]:
    """Return evenly spaced lengths, shuffled, so that all repeats do the same work."""
    shares = (percent / 100 * ((2 * n + 1) / count - 1) for n in range(count))
    return draw.sample([max(1, round(middle * (1 + share))) for share in shares], count)


def _mixed(task: Task, prompts: Prompts, scale: TokenScale | None, index: int) -> Load:
    """Return a repeat of the user's prompts, or of generated ones with spread lengths."""
    params = task.params
    draw = random.Random(seed_of(task, index))
    count = params.requests or 1
    output = params.output_tokens or 1
    pace = pace_of(params, seed_of(task, index))
    if not scale:
        # If one repeat cannot hold all the prompts, the next goes on where it stopped.
        order = random.Random(task.launch).sample(task.texts, len(task.texts))
        texts = [order[(index * count + n) % len(order)] for n in range(count)]
        return Load(prompts.mixed(draw.sample(texts, count)), output, pace)
    percent = params.spread_percent or 0
    lengths = spread(params.prompt_tokens or 1, percent, count, draw)
    outputs = spread(output, percent, count, draw)
    mixed = prompts.mixed(list(map(scale.words, lengths)))
    return Load(mixed, outputs, pace, lambda n, _: {"asked_tokens": (lengths[n], outputs[n])})


def measure(task: Task, generator: Generator, salt: str) -> None:
    """Fit the prompts to the engine's tokenizer, probe it, and send the launch's repeats."""
    params = task.params
    setup = Setup(task, generator)
    chat = bool(params.chat)
    own_text = task.texts[0] if params.prompt else None
    prompts = Prompts(salt, own_text, chat, params.shared_prefix_tokens or 0)
    words = params.prompt_tokens or (DECODE_PROMPT_TOKENS if generator.caches else 1)
    common = {}
    scale = None
    if generator.takes_prompts:
        fixed = setup.fixed_tokens(chat)
        if own_text:
            # No measured request should be the first of its size.
            setup.ask(prompts.fresh(words), 1, chat)
        elif params.spread_percent:
            scale = setup.token_scale(chat)
        elif params.prompt_tokens:
            count = partial(setup.prompt_tokens, chat=chat)
            words = task.prompt_words or prompts.words_for(words, count, fixed)
            task.note(prompt_words=words)
        if generator.caches and params.start != "cold":
            common = {"fixed_tokens": fixed, "shared_tokens": params.shared_prefix_tokens}
        if params.probe:
            setup.probe(chat)

    def load_of(index: int) -> Load:
        if scale or task.texts[1:]:
            return _mixed(task, prompts, scale, index)
        texts = prompts.series(words, params.requests or streams_of(params))
        return Load(texts, params.output_tokens or 1, pace_of(params, seed_of(task, index)))

    send_repeats(task, generator, load_of, common)
    generator.after(prompts.fresh(words))


def send_repeats(
    task: Task, generator: Generator, load_of: Callable[[int], Load], common: dict[str, Any]
) -> None:
    """Send all repeats, and add their samples to the task, with `common` in each that succeeded."""
    params = task.params
    sent: list[tuple[Load, list[Reply]]] = []
    try:
        for index in range(params.warmup + task.repeats):
            load = load_of(index)
            if params.start == "cold":
                generator.unload()
            replies = generator.send(load.prompts, load.tokens, bool(params.chat), load.pace)
            _count_joint_chunks(params, replies)
            sent.append((load, replies))
            if failed := [reply for reply in replies if reply.error]:
                if len(failed) == len(replies) and (fatal := [r for r in failed if r.fatal]):
                    raise fatal[0].failure()
                task.warn(str(failed[0].error))
                generator.raise_if_died(failed)
        if all(reply.error for _, replies in sent[params.warmup :] for reply in replies):
            raise replies[-1].failure()
    except LaunchError:
        for index, (_, replies) in enumerate(sent):
            for reply in replies:
                task.add(index, **reply.fields)
        raise
    # Recounting needs further requests, so it waits until the repeats have run back to back.
    for index, (load, replies) in enumerate(sent):
        for place, reply in enumerate(replies):
            counts = {}
            if not reply.error:
                limit = length_of(load.tokens, place)
                counts = common | _recount_answer(generator, reply, limit)
                counts |= _recount_prompt(generator, params, load.prompts[place])
            task.add(index, **reply.fields | counts | load.fields(place, replies))
        replies.clear()


def _count_joint_chunks(params: Params, replies: list[Reply]) -> None:
    """Count a batch's chunks after every stream had its first, and drop the chunks' times."""
    joint_from = max((reply.chunk_times[0] for reply in replies if reply.chunk_times), default=0)
    for reply in replies:
        times = reply.chunk_times
        reply.chunk_times = ()
        if is_streamed_batch(params):
            reply.set(joint_chunks=len(times) - bisect_right(times, joint_from))


def _recount_prompt(generator: Generator, params: Params, prompt: Prompt) -> dict[str, Any]:
    """Return a lower bound on the prompt's tokens, against which the server's count is checked."""
    if not generator.takes_prompts or "prefill" not in WORKLOADS[params.workload].phases:
        return {}
    counted = generator.count(prompt) if params.prompt and isinstance(prompt, str) else None
    if not isinstance(prompt, str):
        # A template may leave out the thinking of earlier turns, and the results of tools.
        kept = (message["content"] for message in prompt.messages if message["role"] != "tool")
        prompt = " ".join(text.rpartition("</think>")[2] for text in kept)
    letters = sum(map(len, words := prompt.split()))
    return {"fewest_prompt_tokens": counted or max(len(words), letters // LONGEST_TOKEN)}


def _recount_answer(generator: Generator, reply: Reply, limit: int) -> dict[str, Any]:
    """Return the counts that the engine did not give, where its tokenizer or the limit tells."""
    counts: dict[str, Any] = {}
    tokens = reply.measured.output_tokens
    chunks = reply.measured.chunks
    if not chunks or tokens == chunks or reply.measured.unsent_reasoning:
        return counts
    if tokens is None and chunks == limit:
        # Each chunk holds a token or more, and no more tokens were allowed.
        return {"output_tokens": chunks, "counted_by": "chunks"}
    if tokens and (first := reply.measured.first_tokens):
        if first > (reply.measured.first_chunks or 1):
            recount = generator.count(reply.first_text)
            counts["textless_tokens"] = _textless(first, reply.first_text, recount)
        return counts
    recount = generator.count(reply.text)
    if tokens is None:
        if not recount or not chunks <= recount <= limit:
            return counts
        tokens = recount
        counts |= {"output_tokens": recount, "counted_by": "tokenizer"}
    if (textless := _textless(tokens, reply.text, recount)) is not None:
        counts["textless_tokens"] = textless
    # If tokens were kept from the client, the first chunk's text does not tell how many it follows.
    if recount and abs(recount - tokens) <= max(1, RECOUNT_TOLERANCE * tokens):
        counts["first_tokens"] = generator.count(reply.first_text)
    return counts


def _textless(tokens: int, text: str, recount: int | None) -> int | None:
    """Return how many of the tokens the text cannot hold. Each needs at least one byte."""
    if recount is None:
        return max(0, tokens - len(text.encode())) or None
    return tokens - recount if tokens - recount > max(1, RECOUNT_TOLERANCE * tokens) else 0
