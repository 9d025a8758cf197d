"""The workloads that send prompts: `generate`, `serve`, and a batch as so many streams."""

import itertools
import random
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.units import SECOND
from benchlock.engines.adapter import Generator, Lengths, Pace, Prompt, Reply, Task, length_of
from benchlock.manifest.params import Params, is_streamed_batch, streams_of
from benchlock.manifest.workloads import WORKLOADS
from benchlock.measure import recounts
from benchlock.measure.prompts import Prompts, Ruler
from benchlock.measure.setup import Setup


def pace_of(params: Params, seed: int) -> Pace:
    """Arrivals depend on the repeat's number alone, so that all engines meet the same ones."""
    is_load = WORKLOADS[params.workload].under_load
    if not (rate := params.rate):
        return Pace(streams_of(params), is_load=is_load)
    count, draw = params.requests or 1, random.Random(seed)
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
    """What each request's sample has besides, by its place among the replies."""


def spread(middle: int, percent: int, count: int, draw: random.Random) -> list[int]:
    """Evenly apart and shuffled, so that every repeat has the same work in another order."""
    shares = (percent / 100 * ((2 * n + 1) / count - 1) for n in range(count))
    return draw.sample([max(1, round(middle * (1 + share))) for share in shares], count)


def _mixed(task: Task, prompts: Prompts, ruler: Ruler | None, index: int) -> Load:
    params, draw = task.params, random.Random(seed_of(task, index))
    count, output = params.requests or 1, params.output_tokens or 1
    pace = pace_of(params, seed_of(task, index))
    if not ruler:
        # The repeats go on through the set, where one does not hold it all.
        order = random.Random(task.launch).sample(task.texts, len(task.texts))
        texts = [order[(index * count + n) % len(order)] for n in range(count)]
        return Load(prompts.mixed(draw.sample(texts, count)), output, pace)
    percent = params.spread_percent or 0
    lengths, outputs = (
        spread(n or 1, percent, count, draw) for n in (params.prompt_tokens, output)
    )
    made = prompts.mixed(list(map(ruler.words, lengths)))
    return Load(made, outputs, pace, lambda n, _: {"asked_tokens": (lengths[n], outputs[n])})


def measure(task: Task, generator: Generator, salt: str, own_text: str | None) -> None:
    params, setup = task.params, Setup(task, generator)
    chat, cold = bool(params.chat), params.start == "cold"
    prompts = Prompts(salt, own_text, chat, params.shared_prefix_tokens or 0)
    words, common, ruler = params.prompt_tokens or 1, {}, None
    if generator.takes_prompts:
        fixed = setup.fixed_tokens(chat)
        if own_text:
            # So that no sample is the first request of its size.
            setup.ask(prompts.fresh(words), 1, chat)
        elif params.spread_percent:
            ruler = setup.ruler(chat)
        elif params.prompt_tokens:
            words = prompts.words_for(words, lambda text: setup.prompt_tokens(text, chat), fixed)
        if generator.caches and not cold:
            common = {"fixed_tokens": fixed, "shared_tokens": params.shared_prefix_tokens}
        if params.probe:
            setup.probe(chat)

    def load_of(index: int) -> Load:
        if ruler or task.texts[1:]:
            return _mixed(task, prompts, ruler, index)
        texts = prompts.series(words, params.requests or streams_of(params))
        return Load(texts, params.output_tokens or 1, pace_of(params, seed_of(task, index)))

    send_repeats(task, generator, load_of, common)
    generator.after(prompts.fresh(words))


def send_repeats(
    task: Task, generator: Generator, load_of: Callable[[int], Load], common: dict[str, Any]
) -> None:
    """`common` is added to the samples that did not fail."""
    params = task.params
    chat, cold = bool(params.chat), params.start == "cold"
    sent: list[tuple[Load, list[Reply]]] = []
    try:
        for index in range(params.warmup + task.repeats):
            load = load_of(index)
            if cold:
                generator.unload()
            replies = generator.send(load.prompts, load.tokens, chat, load.pace)
            _settle(params, replies)
            sent.append((load, replies))
            if all(reply.error for reply in replies) and any(reply.fatal for reply in replies):
                raise LaunchError(next(reply.error for reply in replies if reply.fatal))
            if errors := [reply.error for reply in replies if reply.error]:
                generator.raise_if_died(errors)
        if all(reply.error for _, replies in sent[params.warmup :] for reply in replies):
            raise LaunchError(replies[-1].error)
    except LaunchError:
        for index, (_, replies) in enumerate(sent):
            for reply in replies:
                task.add(index, **reply.fields)
        raise
    # Only now, so that the repeats ran back to back.
    for index, (load, replies) in enumerate(sent):
        for place, reply in enumerate(replies):
            counts = {}
            if not reply.error:
                limit = length_of(load.tokens, place)
                counts = common | recounts.of_answer(generator, reply, limit)
                counts |= recounts.of_prompt(generator, params, load.prompts[place])
            task.add(index, **reply.fields | counts | load.fields(place, replies))
        replies.clear()


def _settle(params: Params, replies: list[Reply]) -> None:
    """Takes what is needed from the times of single chunks, which are not kept."""
    joint_from = max((reply.chunk_times[0] for reply in replies if reply.chunk_times), default=0)
    for reply in replies:
        times, reply.chunk_times = reply.chunk_times, ()
        if is_streamed_batch(params):
            reply.set(joint_chunks=len(times) - bisect_right(times, joint_from))
