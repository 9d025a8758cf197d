"""A seeded sample of a file of conversations, which is read as a stream and checked whole."""

import json
import logging
import random
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.base.files import CHECK_PATH, without_halves
from benchlock.base.units import size_text
from benchlock.manifest.prompts.conversation import Chat, chat_of

log = logging.getLogger(__name__)
_EXAMPLE = 'Write each line as {"messages": [{"role": "user", "content": "..."}]}.'
_BLOCK = 1 << 20
# One list of conversations, and not a line that is a list of messages.
_WHOLE_LIST = re.compile(r'\s*\[(?!\s*\{\s*"(role|from|content|value)")', re.IGNORECASE)
_BETWEEN = re.compile(r"[\s,]*")
# How a byte that is no UTF-8 is read.
_UNDECODED = re.compile("[\udc80-\udcff]")
_decode = json.JSONDecoder().raw_decode


class _FlawError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def _checked(text: str, line: int) -> str:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line += text.count("\n", 0, bad.start())
        raise _FlawError(line, "this is not UTF-8 text. Save the file as UTF-8.")
    return text


def _too_long(line: int) -> _FlawError:
    limit = size_text(limits.CONVERSATION_BYTES)
    return _FlawError(line, f"a conversation is past the limit of {limit}. Shorten it.")


def _not_json(line: int, error: Exception) -> _FlawError:
    return _FlawError(line, f"not valid JSON ({getattr(error, 'msg', 'too deep')}). {_EXAMPLE}")


def _lines(file: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(limits.CONVERSATION_BYTES), ""), 1):
        if len(line) == limits.CONVERSATION_BYTES:
            raise _too_long(number)
        # Files that were joined keep their marks.
        if text := _checked(line, number).strip().lstrip("\ufeff"):
            try:
                yield number, json.loads(text)
            except (ValueError, RecursionError) as error:
                raise _not_json(number, error) from None


def _items(file: IO[str]) -> Iterator[tuple[int, Any]]:
    """Of one JSON list, each with the line on which it starts."""
    text = _checked(file.read(_BLOCK), 1)
    at = text.index("[") + 1
    line = 1 + text.count("\n", 0, at)
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]", at):
            if (text[at + 1 :] + file.read(_BLOCK)).strip():
                raise _FlawError(line, f"more follows the end of the list. {_EXAMPLE}")
            return
        try:
            item, end = _decode(text, at)
        except (ValueError, RecursionError) as error:
            stop = getattr(error, "pos", at)
            is_cut = stop > len(text) - 16 or "Unterminated" in str(error)
            if is_cut and len(text) - at > limits.CONVERSATION_BYTES:
                raise _too_long(line) from None
            if not is_cut or not (more := file.read(_BLOCK)):
                raise _not_json(line + text.count("\n", at, stop), error) from None
            text, at = _checked(text[at:] + more, line), 0
            continue
        yield line, item
        line, at = line + text.count("\n", at, end), end


def _chats(file: IO[str]) -> Iterator[Chat]:
    is_list = _WHOLE_LIST.match(file.read(4096))
    file.seek(0)
    for number, (line, entry) in enumerate((_items if is_list else _lines)(file), 1):
        try:
            chat = chat_of(entry)
        except (ValueError, RecursionError) as error:
            which = f"conversation {number}: " if is_list else ""
            raise _FlawError(line, f"{which}{error}. {_EXAMPLE}") from None
        if chat:
            yield chat


def _drawn(chats: Iterator[Chat], most: int) -> tuple[list[str], int]:
    """Each has the same chance, and they keep the file's order. With how many there were."""
    draw, kept, size, count = random.Random(0), list[tuple[int, str]](), 0, 0
    for count, chat in enumerate(chats, 1):
        place = len(kept) if len(kept) < most else int(draw.random() * count)
        if place >= most:
            continue
        text = without_halves(chat.dumps())
        size += len(text) - sum(len(each) for _, each in kept[place : place + 1])
        kept[place : place + 1] = [(count, text)]
        if size > limits.SAMPLE_BYTES:
            limit = size_text(limits.SAMPLE_BYTES)
            raise BadInputError(
                f"{len(kept)} of its conversations are past the limit of {limit}. "
                "Lower max_conversations."
            )
    return [text for _, text in sorted(kept)], count


@lru_cache(maxsize=4)
def _sample(path: Path, most: int, _version: tuple[int, int]) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            found, count = _drawn(_chats(file), most)
        except (_FlawError, BadInputError) as error:
            raise BadInputError(f"{path}, {error}") from None
    if not found:
        raise BadInputError(f"{path} holds no conversation in which a user speaks. {_EXAMPLE}")
    if len(found) < count:
        what = f"{len(found)} of the {count} conversations of {path.name}"
        log.info("Drawing %s; max_conversations sets that.", what)
    return found


def conversations_in(path: Path, most: int) -> list[str]:
    """Each as `Chat.dumps` gives it."""
    try:
        status = path.stat()
        return _sample(path, most, (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror or error}. {CHECK_PATH}") from error
