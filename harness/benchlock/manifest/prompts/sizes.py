"""The parameters that a cell derives from its prompt: the hash, the requests and the length."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from benchlock.manifest.prompts.conversation import TURN_TOKENS, Chat
from benchlock.manifest.prompts.prompt import Prompt

# This pattern cuts a text into about as many pieces as a poor tokenizer does.
_PIECE = re.compile(rb"[a-zA-Z]{1,4}|[\x80-\xff]{1,2}| {2,4}|[^ ]")
# A template's instructions about tools take about this many tokens.
_TOOLS_TOKENS = 256


def _pieces(text: str) -> int:
    return _PIECE.subn(b"", text.encode())[1]


def chats_of(texts: Sequence[str], turns: int | None, streams: int) -> list[Chat]:
    """Return the chats of one repeat: each once, and some again if there are more streams."""
    chats = [chat.first(chat.turns[:turns][-1]) for chat in map(Chat.loads, texts)]
    return list(itertools.islice(itertools.cycle(chats), max(len(chats), streams)))


@lru_cache(maxsize=64)
def _length(text: str, turns: int | None) -> int:
    [chat] = chats_of([text], turns, 1)
    around = TURN_TOKENS * len(chat.messages) + (_TOOLS_TOKENS if chat.tools else 0)
    return around + sum(map(_pieces, chat.texts()))


def sized(
    prompt: Prompt, values: dict[str, Any], given: dict[str, Any]
) -> tuple[dict[str, Any], int]:
    """Return the parameters that the prompt decides, and about the most tokens in one request."""
    derived: dict[str, Any] = {"prompt_tokens": None}
    if prompt.conversations:
        turns = values.get("turns")
        streams = values.get("concurrency") or 1
        requests = sum(len(chat.turns) for chat in chats_of(prompt.conversations, turns, streams))
        derived |= {"prompt_sha256": prompt.set_sha256, "requests": requests}
        return derived, max(_length(text, turns) for text in prompt.conversations)
    texts = prompt.texts(given.get("task"))
    if given.get("task"):
        derived["requests"] = len(texts)
    elif prompt.tasks and values["workload"] == "serve":
        texts = prompt.every_task
        derived["requests"] = given.get("requests") or max(len(texts), values["requests"])
        derived["chat"] = given.get("chat", True)
    derived["prompt_sha256"] = hashlib.sha256("\0".join(texts).encode()).hexdigest()
    longest = max(map(_pieces, texts)) if "slots" in values else 0
    return derived, longest + (values.get("shared_prefix_tokens") or 0)
