"""The JSON events of an answer, each with the time its last byte came: SSE, JSON Lines or JSON."""

import itertools
import json
import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from benchlock.engines.transport import Exchange

DONE: dict[str, Any] = {}
"""Stands for `[DONE]`."""
_NO_DATA = (":", "id:", "retry:", "event:")
# An event that is not whole JSON after so many lines never will be.
_MAX_LINES = 1000


class StreamError(Exception):
    """The answer is no whole and successful one."""


def events(exchange: Exchange) -> Iterator[tuple[int, dict[str, Any]]]:
    body = bytes(exchange.body)
    if body.lstrip().startswith(b"{"):
        with suppress(ValueError, RecursionError):
            yield exchange.stamps[-1], _checked(json.loads(body))
            return
    end, failing = 0, False
    pending: list[str] = []
    for raw in body.splitlines(keepends=True):
        end += len(raw)
        line = raw.decode(errors="replace").lstrip("\ufeff").strip()
        failing |= line.startswith("error:") or line.replace(" ", "") == "event:error"
        if not line and pending:
            break
        if not line or line.startswith(_NO_DATA):
            continue
        pending.append(line.removeprefix("data:").strip())
        if failing:
            raise StreamError(f"the server failed: {pending[-1][:200]}")
        try:
            event = DONE if pending == ["[DONE]"] else _checked(json.loads("\n".join(pending)))
        except (ValueError, RecursionError):
            if len(pending) < _MAX_LINES:
                continue
            break
        pending = []
        last_byte = end - len(raw) + len(raw.rstrip())
        yield exchange.stamps[bisect_left(exchange.lengths, last_byte)], event
    if pending:
        raise StreamError(f"an event is not whole JSON: {pending[0][:100]}")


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


@dataclass
class Transcript:
    """What one answer said."""

    times: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    ended: bool = False

    def add(self, at_ns: int, text: str) -> None:
        if text:
            self.times.append(at_ns)
            self.texts.append(text)

    def set(self, **fields: Any) -> None:
        self.fields |= {name: value for name, value in fields.items() if value is not None}

    @property
    def first_chunks(self) -> int:
        return self.times.count(self.times[0]) if self.times else 0

    def timing(self) -> dict[str, Any]:
        gaps = (after - before for before, after in itertools.pairwise(self.times))
        return {
            "first_token_ns": self.times[0] if self.times else None,
            "last_token_ns": self.times[-1] if self.times else None,
            "chunks": len(self.times),
            "first_chunks": self.first_chunks,
            "longest_gap_ns": max(gaps, default=None),
        }
