"""The workload `conversation`: turns with a growing history.

A generated conversation goes on from the engine's own answers, as a real chat does, so that the
engine finds them in its cache. A dataset keeps its answers, since its later turns refer to them.
"""

from collections.abc import Sequence
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.units import SECOND
from benchlock.engines.adapter import Generator, Pace, Reply, Task
from benchlock.manifest.conversation import Chat
from benchlock.manifest.params import Params, streams_of
from benchlock.manifest.prompt import chats_of
from benchlock.measure import traffic
from benchlock.measure.prompts import Prompts, Series, Setup, TokenScale, passage

# Two turns run both the kernels of a first turn and those of a later one.
WARM_UP_TURNS = 2


def generated(params: Params, scale: TokenScale) -> Chat:
    """Return a conversation with written answers, which stay where the engine's cannot be used."""
    messages = [{"role": "user", "content": passage(scale.body_words(params.prompt_tokens), 0)}]
    for turn in range(1, params.turns or 1):
        answer = passage(scale.added_words(params.output_tokens), 2 * turn - 1, asks=False)
        question = passage(scale.added_words(params.turn_tokens), 2 * turn)
        messages += {"role": "assistant", "content": answer}, {"role": "user", "content": question}
    return Chat(messages)


def marked(chat: Chat, mark: str) -> Chat:
    """Put the mark at the start of the messages and of the tools, since either may come first."""
    messages = list(chat.messages)
    tools = list(chat.tools)
    if tools:
        function = tools[0]["function"]
        described = {"description": f"{mark} {function.get('description') or ''}"}
        tools[0] = tools[0] | {"function": function | described}
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
    messages[0] = messages[0] | {"content": f"{mark} {messages[0]['content']}".strip()}
    return Chat(messages, tools)


def _load(task: Task, chats: Sequence[Chat], marks: Prompts, most: int | None) -> traffic.Load:
    params = task.params
    turns = [chat.turns[:most] for chat in chats]
    places = [(n, turn) for n, lengths in enumerate(turns) for turn in range(len(lengths))]
    is_cached = params.prompt_cache is not False
    own_marks = marks.marks(len(chats) if is_cached else len(places))
    answers: dict[int, str] = {}

    def on_answer(place: int, text: str) -> None:
        # A chat template drops the reasoning of earlier turns, so no cache holds such an answer.
        if text.strip() and "<think>" not in text and "</think>" not in text:
            answers[place] = text

    def request(place: int) -> Chat:
        number, turn = places[place]
        messages = list(chats[number].messages[: turns[number][turn]])
        for earlier in range(turn):
            if answer := answers.get(place - turn + earlier):
                messages[turns[number][earlier]] = {"role": "assistant", "content": answer}
        history = Chat(messages, chats[number].tools)
        return marked(history, own_marks[number if is_cached else place])

    pace = Pace(
        streams_of(params),
        turns=list(map(len, turns)),
        pause_ns=round((params.pause_s or 0) * SECOND),
        is_load=True,
        on_answer=on_answer if is_cached and not (params.prompt or task.written_answers) else None,
    )

    def fields(place: int, replies: Sequence[Reply]) -> dict[str, Any]:
        turn = places[place][1]
        before = replies[place - 1].measured.prompt_tokens if turn and is_cached else None
        is_own = place - 1 in answers if turn else None
        return {"turn": turn + 1, "shared_tokens": before, "follows_own_answer": is_own}

    return traffic.Load(
        Series(request, range(len(places))), params.output_tokens or 1, pace, fields
    )


def _fixed_tokens(setup: Setup, chats: Sequence[Chat]) -> int:
    """Return the tokens before a conversation's mark, where a template may explain tools."""
    if not (tools := next((chat.tools for chat in chats if chat.tools), None)):
        return setup.fixed_tokens(chat=True)
    bare = {"name": tools[0]["function"]["name"], "description": "a", "parameters": {}}
    least = Chat([{"role": "user", "content": "a"}], [{"type": "function", "function": bare}])
    return setup.ask(least, 1, chat=True).measured.prompt_tokens or 0


def measure(task: Task, generator: Generator, salt: str) -> None:
    params = task.params
    setup = Setup(task, generator)
    marks = Prompts(salt)
    chats = chats_of(task.texts, params.turns, streams_of(params)) if params.prompt else []
    common = {"fixed_tokens": _fixed_tokens(setup, chats)}
    chats = chats or [generated(params, setup.token_scale(chat=True))] * streams_of(params)
    if lack := next(filter(None, (generator.refusal(marked(c, "a")) for c in chats)), None):
        task.note(lacks=lack)
        raise LaunchError(lack)
    if params.probe:
        setup.probe(chat=True)

    def load_of(index: int) -> traffic.Load:
        if index < params.warmup:
            return _load(task, chats[: streams_of(params)], marks, WARM_UP_TURNS)
        return _load(task, chats, marks, None)

    traffic.send_repeats(task, generator, load_of, common)
    generator.after(marks.fresh(1))
