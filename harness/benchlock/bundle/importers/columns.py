"""The columns of the tables that llama-bench, batched-bench and sweep-bench print."""

import re
from collections.abc import Iterator
from functools import lru_cache

from benchlock.bundle.importers.rows import DAMAGED, NO_MODEL, Row, sizes_of

_NAMES = {
    "model": "model_type",
    "backend": "backends",
    "ngl": "n_gpu_layers",
    "threads": "n_threads",
    "fa": "flash_attn",
    # llama.cpp's scripts/compare-llama-bench.py prints these.
    "gpu": "gpu_info",
    "cpu": "cpu_info",
    "gpu layers": "n_gpu_layers",
    "flashattention": "flash_attn",
    "microbatch size": "n_ubatch",
    "k type": "type_k",
    "v type": "type_v",
    # batched-bench and sweep-bench print these.
    "t_pp s": "t_pp",
    "s_pp t/s": "speed_pp",
    "t_tg s": "t_tg",
    "s_tg t/s": "speed_tg",
    "t s": "t",
    "s t/s": "speed",
}
_BATCHED = ["pp", "tg", "pl", "n_kv", "t_pp", "speed_pp", "t_tg", "speed_tg", "t", "speed"]
_SWEEP = ["pp", "tg", "n_kv", "t_pp", "speed_pp", "t_tg", "speed_tg"]
# These hold regular expressions, whose bars and backslashes llama-bench does not escape.
VERBATIM = ("ot", "override_tensor", "tensor_buft_overrides", "extra_args")
SIZE = re.compile(r"[\d.,]+ [GM]i?B")
UNIT = re.compile(r"\bt(?:ok(?:en)?s?)?/s(?:ec)?\b", re.IGNORECASE)
_FIGURE = r"\d{1,3}(?:[,. '\u202f]\d{3})+[.,]\d\d|\d+(?:\.\d+|,\d\d?)?"
# PowerShell and old editors turn the plus-minus sign into other characters.
_PLUS_MINUS = r"\+ ?/? ?-|&plusmn;|\\?u00b1|\?{1,3}|[^\x00-\x7f\u2010-\u2015\u2190-\u21ff]{1,5}"
_RATE = re.compile(
    rf"({_FIGURE}|-?nan|inf)(?: ?(?:{_PLUS_MINUS}) ?({_FIGURE}|-?nan|inf))?(?: \([^()]*\))?"
)
_NUMBER = re.compile(rf"{_FIGURE}|\d+,\d+|-?nan|inf")
_BACKEND = re.compile(r"[\w ,/+.()-]{0,60}")


class UnreadableRowError(Exception):
    """A row cannot be read. The message is a clause that says why."""


@lru_cache(maxsize=4096)
def plain(cell: str) -> str:
    """Return a cell's text without Markdown's escapes and emphasis."""
    return " ".join(re.sub(r"\\(\W|_)", r"\1", cell).split()).strip("*`")


def head_of(cells: list[str]) -> list[str] | None:
    """Return the field names in a header line, or None if the line is not a header."""
    names = [_NAMES.get(name.lower(), name.lower()) for name in map(plain, cells)]
    if {"pp", "tg", "speed_pp", "speed_tg"} <= set(names):
        names = ["pl" if name == "b" else name for name in names]
        return names if "pl" in names or "n_kv" in names else None
    return names if "test" in names and any(map(UNIT.search, names)) else None


def usual_head(cells: list[str]) -> list[str] | None:
    """Return the likely field names of a row that was pasted without its header."""
    texts = list(map(plain, cells))
    if len(texts) > 5 and SIZE.fullmatch(texts[1]) and sizes_of(texts[-2]):
        unnamed = [f"column{n}" for n in range(5, len(cells) - 1)]
        return ["model_type", "size", "params", "backends", *unnamed, "test", "t/s"]
    for head in (_BATCHED, _SWEEP):
        if len(head) == len(texts) and re.fullmatch(r"\d+\.\d{3}", texts[head.index("t_pp")]):
            return head
    return None


@lru_cache(maxsize=4096)
def _is_rate(name: str) -> bool:
    return bool(UNIT.search(name))


def _figure(text: str | None) -> str | None:
    """Remove the marks between a figure's thousands."""
    return text and re.sub(r"[,. '\u202f](?=\d{3}\D)", "", text)


def rows_of(place: str, head: list[str], cells: list[str]) -> Iterator[Row]:
    """Yield a row for each column of rates in a table's line, or raise UnreadableRowError."""
    named = {
        name: cell.strip(" `").replace("\\|", "|") if name in VERBATIM else plain(cell)
        for name, cell in zip(head, cells, strict=True)
        if name
    }
    if "speed_tg" in named:
        numbers = {name: named.pop(name) for name in _BATCHED if name in named}
        if not all(map(_NUMBER.fullmatch, numbers.values())):
            raise UnreadableRowError(DAMAGED)
        yield Row(place, {name: _figure(text) for name, text in numbers.items()}, remarks=named)
        return
    rates = list(filter(_is_rate, named))
    first = head.index(rates[0])
    if named.get("model_type") == "":
        raise UnreadableRowError(NO_MODEL)
    if not _BACKEND.fullmatch(named.get("backends", "")):
        raise UnreadableRowError(DAMAGED)
    if not (sizes := sizes_of(test := named.pop("test"))):
        raise UnreadableRowError(f'its test, "{test[:40]}", is not one of llama-bench\'s')
    if unread := [name for name in rates if named[name] and not _RATE.fullmatch(named[name])]:
        raise UnreadableRowError(f'its rate, "{named[unread[0]][:40]}", is no plain number')
    figures = {name: match for name in rates if (match := _RATE.fullmatch(named.pop(name)))}
    if not figures:
        raise UnreadableRowError("it has no rate")
    known = (*_NAMES.values(), "size", "params")
    after = {n: named.pop(n) for n in head[first:] if n in named and n not in known}
    for name, rate in figures.items():
        values = named | sizes | {"avg_ts": _figure(rate[1]), "stddev_ts": _figure(rate[2])}
        if len(rates) > 1:
            values["column"] = UNIT.sub("", name).strip(" ()") or name
        yield Row(place, values, is_rounded=True, remarks=after)
