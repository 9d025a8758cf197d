"""The parser of answers in SSE, JSON Lines or JSON. An event has the time of its last byte."""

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


class StreamError(CodedError):
    """The answer is malformed, or it reports an error."""


def events(exchange: Exchange) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each event of the answer with its time, and raise StreamError at an error."""
    body = exchange.body
    may_be_one = len(body) <= EVENT_BYTES and body.lstrip().startswith(b"{")
    if may_be_one and (whole := _parsed(bytes(body))) is not None:
        yield exchange.stamps[-1], whole
        return
    if (simple := _simple_events(exchange)) is not None:
        yield from simple
        return
    pending: list[bytes] = []
    pending_bytes = 0
    kind = b""
    lines = body.replace(b"\r", b"\n") if b"\r" in body else body
    for line in _LINE.finditer(lines, len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0):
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
            if (event := _parsed(b"\n".join(pending))) is not None:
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


def _simple_events(exchange: Exchange) -> list[tuple[int, dict[str, Any]]] | None:
    """Parse the usual stream faster: one line of data for each event, and no error among them."""
    body = bytes(exchange.body)
    is_framed = body.startswith(_DATA) and body.endswith(b"\n\n") and b"\r" not in body
    if not is_framed or b'"error"' in body:
        return None
    lines = body[len(_DATA) : -2].split(b"\n\n" + _DATA)
    if body.count(b"\n") != 2 * len(lines) or max(map(len, lines)) > EVENT_BYTES - len(_DATA):
        return None
    try:
        # A token that comes again often has the same event, which is then parsed only once.
        parsed = {line: from_json(line, cache_strings="keys") for line in set(lines) - {b"[DONE]"}}
    except ValueError:
        return None
    if not {dict} >= set(map(type, parsed.values())):
        return None
    ends = accumulate((len(line) + len(_DATA) + 2 for line in lines), initial=-2)
    places = map(partial(bisect_left, exchange.lengths), islice(ends, 1, None))
    stamps = map(exchange.stamps.__getitem__, places)
    return list(zip(stamps, map(parsed.get, lines, repeat(DONE)), strict=True))


def _excerpt(data: bytes) -> str:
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
