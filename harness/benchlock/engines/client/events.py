"""The parser of answers in SSE, JSON Lines or JSON. An event has the time of its last byte."""

import json
import math
import operator
import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, count, islice
from typing import Any

from pydantic_core import from_json

from benchlock.base.files import replace_lone_surrogates
from benchlock.base.limits import EVENT_BYTES
from benchlock.base.units import size_text
from benchlock.engines.client.receiver import Exchange
from benchlock.records.reasons import Code, CodedError, code_of_status

DONE: dict[str, Any] = {}
"""The event that stands for `[DONE]`."""
# A line without a field name is a line of JSON Lines. A line with an empty name is a comment.
_LINE = re.compile(rb"(?=.)(?:(data|event|error|id|retry|):)?(.*)")
# Servers use these words as the name or the data of an event that keeps the connection alive.
_KEEP_ALIVE = re.compile(rb"(?i)\W*(ping|keep.?alive|heartbeat)\W*")
# An event that is not whole JSON after this many lines never will be.
_MAX_LINES = 200
_DATA = b"data: "
# This matches a field that holds a token's text, and captures the text as a JSON string.
_TEXT = re.compile(rb'"(?:content|text|reasoning|reasoning_content)": ?("(?:[^"\\]|\\.)+")')
# Events that are alike are no longer looked for after this many in a row were not.
_MOST_MISSES = 8
TakeAlike = Callable[[str, Sequence[int], Sequence[str]], bool]
"""A function that is offered the events which differ from the latest only in their text.

It gets the latest event's text, and their times and texts. If it takes them, they are not parsed.
"""


class StreamError(CodedError):
    """The answer is malformed, or it reports an error."""


def events(
    exchange: Exchange, take_alike: TakeAlike = lambda *_: False
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each event of the answer with its time, and raise StreamError at an error."""
    body = exchange.body
    may_be_one = len(body) <= EVENT_BYTES and body.lstrip().startswith(b"{")
    if may_be_one and (whole := _parse_event(bytes(body))) is not None:
        yield exchange.stamps[-1], whole
        return
    offset = yield from _simple_events(exchange, take_alike)
    pending: list[bytes] = []
    pending_bytes = 0
    kind = b""
    lines = body.replace(b"\r", b"\n") if b"\r" in body else body
    for line in _LINE.finditer(lines, len(BOM_UTF8) if body.startswith(BOM_UTF8) else offset):
        start, end = line.span()
        if end - start + pending_bytes > EVENT_BYTES:
            raise StreamError(f"an event is past the limit of {size_text(EVENT_BYTES)}")
        name, value = line.groups()
        if name == b"event":
            kind = value.strip()
        elif b"error" in (kind, name):
            raise StreamError(f"the server failed: {_excerpt(value)}", Code.SERVER_ERROR)
        elif name in (b"data", None):
            # An event may go on over several lines.
            pending.append(value)
            if (event := _parse_event(b"\n".join(pending))) is not None:
                yield exchange.stamps[bisect_left(exchange.lengths, end)], event
            elif len(pending) > _MAX_LINES:
                break
            elif pending_bytes or not any(map(_KEEP_ALIVE.fullmatch, (kind, value[:30]))):
                pending_bytes += len(value.strip())
                continue
            pending = []
            pending_bytes = 0
            kind = b""
    if pending_bytes:
        raise StreamError(f"an event is not whole JSON: {_excerpt(pending[0])}")


def _simple_events(
    exchange: Exchange, take_alike: TakeAlike
) -> Generator[tuple[int, dict[str, Any]], None, int]:
    """Yield events faster while each is one line of data. Return the offset at which that ends."""
    body = bytes(exchange.body)
    if not body.startswith(_DATA) or not body.endswith(b"\n\n") or b"\r" in body:
        return 0
    lines = body[len(_DATA) : -2].split(b"\n\n" + _DATA)
    if body.count(b"\n") != 2 * len(lines) or max(map(len, lines)) > EVENT_BYTES - len(_DATA):
        return 0
    framing = count(len(_DATA), len(_DATA) + 2)
    ends = list(map(operator.add, accumulate(map(len, lines)), framing))
    places = map(partial(bisect_left, exchange.lengths), ends)
    stamps = list(map(exchange.stamps.__getitem__, places))
    index = 0
    misses = 0
    while index < len(lines):
        if (event := _parse_event(lines[index])) is None:
            return ends[index - 1] if index else 0
        yield stamps[index], event
        misses += 1
        if misses <= _MOST_MISSES and len(texts := _texts_of_alike(lines, index)) > 1:
            later_stamps = stamps[index + 1 : index + len(texts)]
            if take_alike(texts[0], later_stamps, texts[1:]):
                index += len(later_stamps)
                misses = 0
        index += 1
    return len(body)


def _texts_of_alike(lines: Sequence[bytes], first: int) -> list[str]:
    """Return the text of an event, and of those right after it that differ in nothing else."""
    matches = list(islice(_TEXT.finditer(lines[first]), 2))
    if len(matches) != 1:
        return []
    start, end = matches[0].span(1)
    head = lines[first][:start]
    tail = lines[first][end:]
    strings = []
    for index in range(first, len(lines)):
        line = lines[index]
        string = line[start : len(line) - len(tail)]
        if len(string) <= len('""') or not line.startswith(head) or not line.endswith(tail):
            break
        strings.append(string)
    try:
        # No JSON string holds a line break, so two malformed strings cannot pass as one.
        texts: list[str] = from_json(b"[%b]" % b",\n".join(strings), cache_strings=False)
    except ValueError:
        return []
    is_whole = len(texts) == len(strings) and set(map(type, texts)) == {str} and all(texts)
    return texts if is_whole else []


def _excerpt(data: bytes) -> str:
    return data[:200].decode(errors="replace").strip()


def _parse_event(data: bytes) -> dict[str, Any] | None:
    try:
        return _without_error(from_json(data, cache_strings="keys"))
    except ValueError:
        if data.strip() == b"[DONE]":
            return DONE
    # The slower parser also takes a character that was split between two tokens.
    with suppress(ValueError, RecursionError):
        return _without_error(json.loads(replace_lone_surrogates(data.decode(errors="replace"))))
    return None


def _without_error(event: object) -> dict[str, Any]:
    if not isinstance(event, dict):
        raise StreamError(f"an event is not a JSON object: {str(event)[:100]}")
    if event.get("error") is not None or event.get("object") == "error":
        # A gateway that has already answered 200 puts the upstream status into the event.
        error = event.get("error")
        status = natural((error if isinstance(error, dict) else event).get("code")) or 0
        message = f"the server failed: {complaint(event)}"
        if 400 <= status < 600:
            raise StreamError(message, code_of_status(status), status)
        raise StreamError(message, Code.SERVER_ERROR)
    return event


def complaint(content: Any) -> str:
    """Return the message in a server's error, which may be nested in JSON."""
    for key in ("error", "message"):
        content = content.get(key) or content if isinstance(content, dict) else content
    return str(content).strip()[:200]


def natural(value: object, scale: int = 1) -> int | None:
    """Return a count or a time that a server gave as an integer, or None if it is neither."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return round(value * scale) if 0 <= value < 2**53 and math.isfinite(value) else None
