"""Reading a prompt's text or tasks: from the user's files, or those that ship with benchlock."""

import json
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.base.files import read_text, without_halves
from benchlock.base.toml_text import parse_toml
from benchlock.manifest.prompts.prompt import TASKS

log = logging.getLogger(__name__)
_EXAMPLE = 'Write each line as {"prompt": "...", "kind": "code"}.'
LONGEST_KIND = 40


def shipped(name: str) -> dict[str, Any]:
    folder = resources.files(__package__) / "texts"
    if name == TASKS:
        return {"tasks": parse_toml((folder / "tasks.toml").read_text(encoding="utf-8"))}
    return {"text": (folder / "sample.txt").read_text(encoding="utf-8").rstrip()}


def text_in(path: Path) -> str:
    return _tidy(read_text(path, limits.PROMPT_BYTES))


def _tidy(text: str) -> str:
    return text.replace("\r\n", "\n").rstrip()


def tasks_in(path: Path, unnamed: str, most: int) -> dict[str, list[str]]:
    """The first so many of each kind. `unnamed` is the kind of those that name none."""
    tasks, count = defaultdict[str, list[str]](list), 0
    for place, entry in _entries(path):
        try:
            kind, text = _task(entry)
        except ValueError as error:
            raise BadInputError(f"{path}, {place}: {error}. {_EXAMPLE}") from error
        count += 1
        if len(kept := tasks[kind or unnamed]) < most:
            kept.append(text)
        if len(tasks) > limits.TASK_KINDS:
            raise BadInputError(
                f"{path}, {place}: it is past the limit of {limits.TASK_KINDS} kinds of task, "
                "each of which is a cell. Join some."
            )
    if not tasks:
        raise BadInputError(f"{path} holds no prompt. {_EXAMPLE}")
    if (taken := sum(map(len, tasks.values()))) < count:
        log.info("Taking %d of the %d prompts of %s; max_tasks sets that.", taken, count, path.name)
    return dict(tasks)


def _entries(path: Path) -> Iterator[tuple[str, object]]:
    text = read_text(path, limits.DATASET_BYTES)
    if text.lstrip().startswith("[") and path.suffix.lower() != ".txt":
        yield from ((f"entry {n}", each) for n, each in enumerate(_json(text, path, 0), 1))
        return
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n")):
        if line.strip():
            is_plain = path.suffix.lower() == ".txt"
            yield f"line {number + 1}", line if is_plain else _json(line, path, number)


def _json(text: str, path: Path, lines_before: int) -> Any:
    try:
        return json.loads(without_halves(text))
    except (ValueError, RecursionError) as error:
        line, why = lines_before + getattr(error, "lineno", 1), getattr(error, "msg", "too deep")
        raise BadInputError(
            f"{path}, line {line}: not valid JSON ({why}). {_EXAMPLE} "
            "For one plain prompt a line, name the file .txt."
        ) from error


def _task(entry: object) -> tuple[str, str]:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    fields = {key.strip().lower(): value for key, value in fields.items()}
    match fields:
        case {"prompt": str(text)} | {"text": str(text)}:
            pass
        case {"messages": [{"role": "user", "content": str(text)}]}:
            pass
        case {"messages": _}:
            raise ValueError('"messages" must be one text of the user\'s, but in a "conversation"')
        case _:
            raise ValueError('it has no text under "prompt"')
    if not text.strip() or "\0" in text:
        raise ValueError("its prompt is empty, or holds a NUL")
    kind = str(fields.get("kind") or fields.get("category") or "")
    kind = " ".join(unicodedata.normalize("NFKC", kind).lower().split())
    if len(kind) > LONGEST_KIND:
        raise ValueError(f"its kind is longer than {LONGEST_KIND} characters")
    return kind, _tidy(text)
