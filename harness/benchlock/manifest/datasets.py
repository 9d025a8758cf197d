"""Reading prompts, tasks and conversations from the user's files or from benchlock's own."""

import io
import json
import logging
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import IO, Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.base.files import CHECK_PATH, parse_toml, read_text, replace_lone_surrogates
from benchlock.base.units import size_text
from benchlock.manifest.conversation import Chat, chat_of
from benchlock.manifest.prompt import TASKS

log = logging.getLogger(__name__)
_TASK_EXAMPLE = 'Write each line as {"prompt": "...", "kind": "code"}, or name the file .txt.'
_CHAT_EXAMPLE = 'Write each line as {"messages": [{"role": "user", "content": "..."}]}.'
_LONGEST_KIND = 40
_BLOCK = 1 << 20
# This matches the start of a JSON list of conversations, but not that of a list of messages.
_WHOLE_LIST = re.compile(r'\s*\[(?!\s*\{\s*"(role|from|content|value)")', re.IGNORECASE)
_BETWEEN = re.compile(r"[\s,]*")
# A byte that is not UTF-8 is read as one of these surrogates.
_UNDECODED = re.compile("[\udc80-\udcff]")
_decode = json.JSONDecoder().raw_decode


def shipped(name: str) -> dict[str, Any]:
    """Return the table of a prompt that ships with benchlock."""
    folder = resources.files(__package__) / "texts"
    if name == TASKS:
        return {"tasks": parse_toml((folder / "tasks.toml").read_text(encoding="utf-8"))}
    return {"text": (folder / "sample.txt").read_text(encoding="utf-8").rstrip()}


def text_in(path: Path) -> str:
    return _tidy(read_text(path, limits.PROMPT_BYTES))


def _tidy(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip()


def tasks_in(path: Path, default_kind: str, most: int) -> dict[str, list[str]]:
    """Return the first `most` tasks of each kind in a dataset."""
    text = read_text(path, limits.DATASET_BYTES)
    tasks = defaultdict[str, list[str]](list)
    count = 0
    with _errors_in(path):
        for line, entry in _task_entries(text, is_plain=path.suffix.lower() == ".txt"):
            try:
                kind, prompt = _task(entry)
            except ValueError as error:
                raise _flaw(line, f"{error}. {_TASK_EXAMPLE}") from error
            count += 1
            if len(kept := tasks[kind or default_kind]) < most:
                kept.append(prompt)
            if len(tasks) > limits.TASK_KINDS:
                limit = f"the limit of {limits.TASK_KINDS} kinds of task"
                raise _flaw(line, f"the file is past {limit}, each a separate test. Merge some.")
    if not tasks:
        raise BadInputError(f"{path} holds no prompt. {_TASK_EXAMPLE}")
    if (taken := sum(map(len, tasks.values()))) < count:
        log.info("Taking %d of the %d prompts of %s; max_tasks sets that.", taken, count, path.name)
    return dict(tasks)


def _task_entries(text: str, is_plain: bool) -> Iterator[tuple[int, Any]]:
    if is_plain:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        return ((number, line) for number, line in lines if line.strip())
    read = _json_list if text.lstrip().startswith("[") else _json_lines
    return read(io.StringIO(replace_lone_surrogates(text), newline=None), _TASK_EXAMPLE)


def _task(entry: object) -> tuple[str, str]:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    fields = {key.strip().lower(): value for key, value in fields.items()}
    match fields:
        case {"prompt": str(text)} | {"text": str(text)}:
            pass
        case {"messages": [{"role": "user", "content": str(text)}]}:
            pass
        case {"messages": _}:
            raise ValueError('"messages" is not one message from the user, as a task must be')
        case _:
            raise ValueError('it has no text under "prompt"')
    if not text.strip() or "\0" in text:
        raise ValueError("its prompt is empty, or holds a NUL")
    kind = str(fields.get("kind") or fields.get("category") or "")
    kind = " ".join(unicodedata.normalize("NFKC", kind).lower().split())
    if len(kind) > _LONGEST_KIND:
        raise ValueError(f"its kind is longer than {_LONGEST_KIND} characters")
    return kind, _tidy(text)


@contextmanager
def _errors_in(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"{path}, {error}") from None


def _flaw(line: int, problem: str) -> BadInputError:
    return BadInputError(f"line {line}: {problem}")


def _checked_utf8(text: str, line: int) -> str:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line += text.count("\n", 0, bad.start())
        raise _flaw(line, "this is not UTF-8 text. Save the file as UTF-8.")
    return text


def _too_long(line: int) -> BadInputError:
    limit = size_text(limits.CONVERSATION_BYTES)
    return _flaw(line, f"this entry is past the limit of {limit}. Shorten it.")


def _not_json(line: int, error: Exception, advice: str) -> BadInputError:
    return _flaw(line, f"not valid JSON ({getattr(error, 'msg', 'too deep')}). {advice}")


def _json_lines(file: IO[str], advice: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(limits.CONVERSATION_BYTES), ""), 1):
        if len(line) == limits.CONVERSATION_BYTES:
            raise _too_long(number)
        # Files that were joined keep their byte order marks.
        if text := _checked_utf8(line, number).strip().lstrip("\ufeff"):
            try:
                yield number, json.loads(text)
            except (ValueError, RecursionError) as error:
                raise _not_json(number, error, advice) from None


def _json_list(file: IO[str], advice: str) -> Iterator[tuple[int, Any]]:
    """Yield the items of one JSON list as they are read, each with the line on which it starts."""
    text = _checked_utf8(file.read(_BLOCK), 1)
    at = text.find("[") + 1
    line = 1 + text.count("\n", 0, at)
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if text.startswith("]", at):
            if (text[at + 1 :] + file.read(_BLOCK)).strip():
                raise _flaw(line, f"more follows the end of the list. {advice}")
            return
        try:
            item, end = _decode(text, at)
        except (ValueError, RecursionError) as error:
            stop = getattr(error, "pos", at)
            is_cut = stop > len(text) - 16 or "Unterminated" in str(error)
            if is_cut and len(text) - at > limits.CONVERSATION_BYTES:
                raise _too_long(line) from None
            if not is_cut or not (more := file.read(_BLOCK)):
                raise _not_json(line + text.count("\n", at, stop), error, advice) from None
            text = _checked_utf8(text[at:] + more, line)
            at = 0
            continue
        yield line, item
        line += text.count("\n", at, end)
        at = end


def _chats(file: IO[str]) -> Iterator[Chat]:
    is_list = _WHOLE_LIST.match(file.read(4096))
    file.seek(0)
    read = _json_list if is_list else _json_lines
    for number, (line, entry) in enumerate(read(file, _CHAT_EXAMPLE), 1):
        try:
            chat = chat_of(entry)
        except (ValueError, RecursionError) as error:
            which = f"conversation {number}: " if is_list else ""
            raise _flaw(line, f"{which}{error}. {_CHAT_EXAMPLE}") from None
        if chat:
            yield chat


def _reservoir_sample(chats: Iterator[Chat], most: int) -> tuple[list[str], int]:
    """Return a seeded uniform sample of the chats in the file's order, and how many there were."""
    draw = random.Random(0)
    kept: list[tuple[int, str]] = []
    size = 0
    count = 0
    for count, chat in enumerate(chats, 1):
        place = len(kept) if len(kept) < most else int(draw.random() * count)
        if place >= most:
            continue
        text = replace_lone_surrogates(chat.dumps())
        size += len(text) - sum(len(old) for _, old in kept[place : place + 1])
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
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file, _errors_in(path):
        sample, count = _reservoir_sample(_chats(file), most)
    if not sample:
        raise BadInputError(f"{path} holds no conversation in which a user speaks. {_CHAT_EXAMPLE}")
    if len(sample) < count:
        what = f"{len(sample)} of the {count} conversations of {path.name}"
        log.info("Drawing %s; max_conversations sets that.", what)
    return sample


def conversations_in(path: Path, most: int) -> list[str]:
    """Return a sample of a file's conversations, each as `Chat.dumps` gives it.

    The file is read as a stream, and all of it is checked.
    """
    try:
        status = path.stat()
        return _sample(path, most, (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror or error}. {CHECK_PATH}") from error
