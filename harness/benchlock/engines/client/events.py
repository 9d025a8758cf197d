"""The JSON events of an answer, each with the time its last byte came: SSE, JSON Lines or JSON."""

import json
import math
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice, repeat
from typing import Any

from pydantic_core import from_json

from benchlock.base.files import without_halves
from benchlock.base.limits import EVENT_BYTES
from benchlock.base.units import size_text
from benchlock.engines.client.exchange import Exchange

DONE: dict[str, Any] = {}
"""Stands for `[DONE]`."""
# A line with no field's name is one of JSON Lines; with an empty name, it is a comment.
_LINE = re.compile(rb"(?=.)(?:(data|event|error|id|retry|):)?(.*)")
# An event that is not whole JSON after so many lines never will be.
_MAX_LINES = 200
_DATA = b"data: "


class StreamError(Exception):
    """The answer is no whole and successful one."""


def events(exchange: Exchange) -> Iterator[tuple[int, dict[str, Any]]]:
    body, stamps, lengths = exchange.body, exchange.stamps, exchange.lengths
    is_one = len(body) <= EVENT_BYTES and body.lstrip().startswith(b"{")
    if is_one and (whole := _parsed(bytes(body))) is not None:
        yield stamps[-1], whole
        return
    if (usual := _usual(exchange)) is not None:
        yield from usual
        return
    todo: list[bytes] = []
    failing, held = False, 0
    lines = body.replace(b"\r", b"\n") if b"\r" in body else body
    for line in _LINE.finditer(lines, len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0):
        start, end = line.span()
        if end - start + held > EVENT_BYTES:
            raise StreamError(f"an event is past the limit of {size_text(EVENT_BYTES)}")
        name, value = line.groups()
        if name == b"event":
            failing = value.strip() == b"error"
        elif failing or name == b"error":
            raise StreamError(f"the server failed: {_shown(value)}")
        elif name in (b"data", None):
            # An event may go on over several lines.
            todo.append(value)
            if (event := _parsed(b"\n".join(todo))) is not None:
                todo, held = [], 0
                yield stamps[bisect_left(lengths, end)], event
            elif len(todo) > _MAX_LINES:
                break
            else:
                held += len(value)
    if any(each.strip() for each in todo):
        raise StreamError(f"an event is not whole JSON: {_shown(todo[0])}")


def _usual(exchange: Exchange) -> list[tuple[int, dict[str, Any]]] | None:
    """A faster way for nearly all streams: one line of data an event, and no error among them."""
    body = bytes(exchange.body)
    is_framed = body.startswith(_DATA) and body.endswith(b"\n\n") and b"\r" not in body
    if not is_framed or b'"error"' in body:
        return None
    lines = body[len(_DATA) : -2].split(b"\n\n" + _DATA)
    if body.count(b"\n") != 2 * len(lines) or max(map(len, lines)) > EVENT_BYTES - len(_DATA):
        return None
    try:
        # A token that comes again has the same event.
        found = {line: from_json(line, cache_strings="keys") for line in set(lines) - {b"[DONE]"}}
    except ValueError:
        return None
    if not {dict} >= set(map(type, found.values())):
        return None
    ends = accumulate((len(line) + len(_DATA) + 2 for line in lines), initial=-2)
    places = map(partial(bisect_left, exchange.lengths), islice(ends, 1, None))
    stamps = map(exchange.stamps.__getitem__, places)
    return list(zip(stamps, map(found.get, lines, repeat(DONE)), strict=True))


def _shown(data: bytes) -> str:
    return data[:200].decode(errors="replace").strip()


def _parsed(data: bytes) -> dict[str, Any] | None:
    try:
        return _checked(from_json(data, cache_strings="keys"))
    except ValueError:
        if data.strip() == b"[DONE]":
            return DONE
    # The slower parser also takes a character that was split between two tokens.
    with suppress(ValueError, RecursionError):
        return _checked(json.loads(without_halves(data.decode(errors="replace"))))
    return None


def _checked(event: object) -> dict[str, Any]:
    if not isinstance(event, dict):
        raise StreamError(f"an event is no JSON object: {str(event)[:100]}")
    if event.get("error") is not None or event.get("object") == "error":
        raise StreamError(f"the server failed: {complaint(event)}")
    return event


def complaint(content: Any) -> str:
    for key in ("error", "message"):
        content = content.get(key) or content if isinstance(content, dict) else content
    return str(content).strip()[:200]


def natural(value: object, scale: int = 1) -> int | None:
    """A count or a time that a server gave, if it is one."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return round(value * scale) if 0 <= value < 2**53 and math.isfinite(value) else None
