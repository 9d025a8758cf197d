"""What follows for a cell from a prompt of the manifest's: its hash, its requests, its length."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from benchlock.manifest.params import TURN_TOKENS
from benchlock.manifest.prompts.conversation import Chat
from benchlock.manifest.prompts.prompt import Prompt

# About as many pieces as a poor tokenizer makes of a text.
_PIECE = re.compile(rb"[a-zA-Z]{1,4}|[\x80-\xff]{1,2}| {2,4}|[^ ]")
# For what a template says about tools.
_TOOLS_TOKENS = 256


def _pieces(text: str) -> int:
    return _PIECE.subn(b"", text.encode())[1]


def chats_of(texts: Sequence[str], turns: int | None, streams: int) -> list[Chat]:
    """Those of one repeat: each once, and some again if there are more streams."""
    chats = [each.first(each.turns[:turns][-1]) for each in map(Chat.loads, texts)]
    return list(itertools.islice(itertools.cycle(chats), max(len(chats), streams)))


@lru_cache(maxsize=64)
def _length(text: str, turns: int | None) -> int:
    [chat] = chats_of([text], turns, 1)
    around = TURN_TOKENS * len(chat.messages) + (_TOOLS_TOKENS if chat.tools else 0)
    return around + sum(map(_pieces, chat.texts()))


def sized(
    prompt: Prompt, values: dict[str, Any], given: dict[str, Any]
) -> tuple[dict[str, Any], int]:
    """The cell's values that it decides, and about the most tokens that one request holds."""
    own: dict[str, Any] = {"prompt_tokens": None}
    if prompt.conversations:
        turns, streams = values.get("turns"), values.get("concurrency") or 1
        requests = sum(len(each.turns) for each in chats_of(prompt.conversations, turns, streams))
        own |= {"prompt_sha256": prompt.set_sha256, "requests": requests}
        return own, max(_length(each, turns) for each in prompt.conversations)
    texts = prompt.texts(given.get("task"))
    if given.get("task"):
        own["requests"] = len(texts)
    elif prompt.tasks and values["workload"] == "serve":
        texts = prompt.every_task
        own["requests"] = given.get("requests") or max(len(texts), values["requests"])
        own["chat"] = given.get("chat", True)
    own["prompt_sha256"] = hashlib.sha256("\0".join(texts).encode()).hexdigest()
    longest = max(map(_pieces, texts)) if "slots" in values else 0
    return own, longest + (values.get("shared_prefix_tokens") or 0)
