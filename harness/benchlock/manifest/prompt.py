"""A manifest's prompts, which are texts, tasks or conversations, and their estimated sizes."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from benchlock.base.files import sha256_of
from benchlock.base.validation import Sha256, Text, Typed
from benchlock.manifest.conversation import TURN_TOKENS, Chat, chat_of

# These prompts ship with benchlock. A manifest's own prompt of the same name replaces one.
TASKS = "tasks"
SAMPLE = "sample"
# This pattern cuts a text into about as many pieces as a poor tokenizer does.
_PIECE = re.compile(rb"[a-zA-Z]{1,4}|[\x80-\xff]{1,2}| {2,4}|[^ ]")
# A chat template's instructions about tools take about this many tokens.
_TOOLS_TOKENS = 256


def _normalized_chat(text: str) -> str:
    try:
        chat = chat_of(json.loads(text))
    except RecursionError:
        raise ValueError("this conversation's JSON is nested too deeply. Flatten it") from None
    if not chat:
        raise ValueError("no user speaks in this conversation. Remove it")
    return chat.dumps()


class Prompt(Typed):
    """One `[prompts.NAME]` table, whose text is written in it or read from a file."""

    text: Text | None = None
    file: Text | None = None
    """A file that holds one prompt. A run keeps only its hash, unless `publish` is set."""
    tasks: dict[Text, Annotated[list[Text], Field(min_length=1)]] = Field(default_factory=dict)
    """Prompts by their kind of task. Each kind is a separate test."""
    conversations: list[Annotated[str, AfterValidator(_normalized_chat)]] = Field(
        default_factory=list
    )
    """Conversations, each as JSON text with OpenAI's `messages` and `tools`."""
    dataset: Text | None = None
    """A file of tasks or conversations. A run keeps only their hash, unless `publish` is set."""
    max_tasks: Annotated[int, Field(ge=1, le=10_000)] = 8
    """The number of tasks of each kind that are taken from the start of the dataset."""
    max_conversations: Annotated[int, Field(ge=1, le=10_000)] = 8
    """The number of conversations that are drawn from the whole dataset."""
    publish: bool = False
    """Whether a run may store the text of the `file` or `dataset`, and logs that may quote it."""
    sha256: Sha256 | None = None
    """The hash that the text taken from the `file` or `dataset` must have."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        # Once a private file has been read, its prompt has both the file's name and its text.
        is_read = self.text and self.sha256 == self.set_sha256
        sources = (self.text, self.file and not is_read, self.dataset or self.entries)
        if sum(map(bool, sources)) != 1:
            raise ValueError('a prompt has either "text" or "file", or a "dataset". Set one')
        set_keys = self.model_dump(exclude_defaults=True).keys()
        if not self.dataset and (unused := set_keys & {"max_tasks", "max_conversations"}):
            raise ValueError(f'"{min(unused)}" goes with "dataset". Remove it')
        if not self.is_private and (unused := set_keys & {"publish", "sha256"}):
            raise ValueError(f'"{min(unused)}" goes with "dataset" or "file". Remove it')
        return self

    @property
    def is_private(self) -> bool:
        """Whether the text is from a file. A published prompt drops the file's name once read."""
        return bool(self.file or self.dataset)

    @property
    def entries(self) -> dict[str, list[str]] | list[str]:
        return self.conversations or self.tasks

    @property
    def set_sha256(self) -> str:
        return sha256_of(self.entries or self.text)

    @property
    def every_task(self) -> list[str]:
        return [text for texts in self.tasks.values() for text in texts]

    def texts(self, task: str | None) -> list[str]:
        """Return the prompts of one kind of task, or else the whole prompt as one text."""
        if task:
            return self.tasks[task]
        return [self.text or "\n\n".join(self.every_task)]


def _estimated_tokens(text: str) -> int:
    return _PIECE.subn(b"", text.encode())[1]


def chats_of(texts: Sequence[str], turns: int | None, streams: int) -> list[Chat]:
    """Return the chats of one repeat: each once, and some again if there are more streams."""
    chats = [chat.first(chat.turns[:turns][-1]) for chat in map(Chat.loads, texts)]
    return list(itertools.islice(itertools.cycle(chats), max(len(chats), streams)))


@lru_cache(maxsize=64)
def _longest_turn_tokens(text: str, turns: int | None) -> int:
    [chat] = chats_of([text], turns, 1)
    around = TURN_TOKENS * len(chat.messages) + (_TOOLS_TOKENS if chat.tools else 0)
    return around + sum(map(_estimated_tokens, chat.texts()))


def derive_params(
    prompt: Prompt, values: dict[str, Any], chosen: dict[str, Any]
) -> tuple[dict[str, Any], int]:
    """Return the parameters that the prompt decides, and about the most tokens in one request."""
    derived: dict[str, Any] = {"prompt_tokens": None}
    if prompt.conversations:
        turns = values.get("turns")
        streams = values.get("concurrency") or 1
        requests = sum(len(chat.turns) for chat in chats_of(prompt.conversations, turns, streams))
        derived |= {"prompt_sha256": prompt.set_sha256, "requests": requests}
        return derived, max(_longest_turn_tokens(text, turns) for text in prompt.conversations)
    texts = prompt.texts(chosen.get("task"))
    if chosen.get("task"):
        derived["requests"] = len(texts)
    elif prompt.tasks and values["workload"] == "serve":
        texts = prompt.every_task
        derived["requests"] = chosen.get("requests") or max(len(texts), values["requests"])
        derived["chat"] = chosen.get("chat", True)
    derived["prompt_sha256"] = hashlib.sha256("\0".join(texts).encode()).hexdigest()
    longest = max(map(_estimated_tokens, texts)) if "slots" in values else 0
    return derived, longest + (values.get("shared_prefix_tokens") or 0)
