"""The reader of pasted tables, which may be wrapped, flattened or mixed with log lines."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from benchlock.bundle.importers.log_lines import Log
from benchlock.bundle.importers.rows import DAMAGED, NO_MODEL, ParsedFile, Row, misfit, sizes_of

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


RULE = re.compile(r"[-:|+= \t\u2500-\u257f]+")
_BAR = re.compile(r"(?<!\\)\|")
_SPACES = "  "
_FIRST_COLUMN = re.compile(r"\| *(?:model|pp) *\|", re.IGNORECASE)
_TEST_CELL = re.compile(r"\| *(?:pp|tg) ?\d+[^|]{0,30}\|")
_ONCE_A_ROW = (SIZE, _TEST_CELL)
_ROW_START = re.compile(rf"\|[^|]+\| *{SIZE.pattern}")
_FLATTENED = re.compile(r"t/s *\| *\| *:?-")
_LIKE_A_ROW = re.compile(
    r"\d [GM]iB *[|\t]|\b(?:pp|tg) ?\d+\b.{0,60}(?:\d ?(?:±|\+/-)|[|\t] *\d)"
    r"|(?:^|\|) *[\d.]+ ± [\d.]+ *\||^\|? *\d+ *[|\t] *\d+ *[|\t] *\d+ *[|\t]"
)
# Without its last bar, a figure may have lost digits.
_WHOLE_END = re.compile(r"\d\D+\d+[.,]\d\d\W*$")
_FOREIGN = "its table has none of the headers of llama-bench, batched-bench or sweep-bench"
LONGEST_ROW = 20_000


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        return _BAR.split(line)
    if delimiter == _SPACES:
        return re.split(r"(?<![ ±]) {2,}(?![ ±])", line)
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return []


class Tables:
    """A reader that takes a text line by line, and remembers which table it is in."""

    def __init__(self, parsed: ParsedFile, log: Log) -> None:
        self._parsed = parsed
        self._log = log
        self._head: list[str] = []
        self._delimiter = "|"
        self._is_framed = True
        self._is_inside = self._is_foreign = False
        # These describe an unreadable line, which may be the start of a row that goes on below.
        self._start = self._place = self._reason = ""

    def read(self, place: str, line: str) -> bool:
        """Take in a line if it belongs to a table, and tell whether it did."""
        if _FLATTENED.search(line) or len(_TEST_CELL.findall(line)) > 1:
            pieces = re.split(r"(?<=\|) *(?=\|)", line)
            return any([self._read(place, piece) for piece in pieces])  # noqa: C419
        return self._read(place, line)

    def pause(self) -> None:
        """Note that something else stands between the table's lines."""
        self._is_inside = False

    def close(self) -> None:
        """Leave out the row that was begun, since its rest has not come."""
        if self._start and self._reason:
            self._parsed.leave_out(self._place, self._start, self._reason)
        self._start = ""

    def _read(self, place: str, line: str) -> bool:
        if RULE.fullmatch(line) and (line != "|" or not self._start):
            return True
        if self._start and self._continues(line):
            return True
        reason = DAMAGED
        try:
            if self._take_head(line) or self._take_row(place, line):
                self.close()
                return True
        except UnreadableRowError as error:
            reason = str(error)
        has_bar = line.startswith("|")
        looks_like_row = bool(_LIKE_A_ROW.search(line)) or (
            self._is_inside and (has_bar or self._has_width(line))
        )
        if has_bar and UNIT.search(line) and not re.search(r"\d\.\d", line):
            self._is_foreign = self._is_inside = True
            looks_like_row = False
        elif has_bar and (_FIRST_COLUMN.match(line) or self._is_subheading(line)):
            looks_like_row = False
        elif not has_bar and not looks_like_row:
            self._is_inside = False
            return False
        elif self._is_foreign and self._is_inside:
            reason = _FOREIGN
        self.close()
        self._start = line
        self._place = place
        self._reason = reason if looks_like_row else ""
        return True

    def _has_width(self, line: str) -> bool:
        cells = [cell for cell in _split(line, self._delimiter) if cell.strip()]
        return len(cells) > max(1, len(self._head) // 2)

    def _is_subheading(self, line: str) -> bool:
        texts = [text for cell in _BAR.split(line) if (text := plain(cell))]
        if is_one := len(texts) == 1 and bool(re.search(r"\| *\|$", line)):
            self._log.note(texts[0])
        return is_one

    def _continues(self, line: str) -> bool:
        """Join a line to the row that a terminal wrapped, if any, and tell whether it did."""
        joined = self._start + line
        is_another = any(mark.search(self._start) and mark.search(line) for mark in _ONCE_A_ROW)
        is_another |= bool(_ROW_START.match(line))
        if is_another or len(joined) > LONGEST_ROW or ("|" not in line and " " in line):
            return False
        with suppress(UnreadableRowError):
            is_head = _FIRST_COLUMN.match(self._start) and not _FIRST_COLUMN.match(line)
            if (is_head and self._take_head(joined)) or self._take_row(self._place, joined, True):
                self._start = ""
                return True
        is_open = not self._start.endswith("|") and self._start.startswith("|")
        if is_short := is_open and "|" in line and joined.count("|") <= len(self._head):
            self._start = joined
            self._reason = self._reason or DAMAGED
        return is_short

    def _take_head(self, line: str) -> bool:
        if not UNIT.search(line):
            return False
        if first := _FIRST_COLUMN.search(line):
            line = line if line.startswith("|") else line[first.start() : line.rindex("|") + 1]
        for delimiter in ("|", "\t", ";", ",", _SPACES):
            cells = _split(line, delimiter)
            if is_framed := delimiter == "|" and line.startswith("|"):
                # What follows the last bar is a log's, unless that bar is missing.
                cells = cells[1:] if UNIT.search(cells[-1]) else cells[1:-1]
            while cells and not cells[-1].strip():
                cells.pop()
            if head := head_of(cells):
                self._head = head
                self._delimiter = delimiter
                self._is_framed = is_framed
                self._is_inside = True
                self._is_foreign = False
                self._log.begin_table()
                return True
        return False

    def _take_row(self, place: str, line: str, is_joined: bool = False) -> bool:
        delimiter = "|" if line.count("|") > 2 else self._delimiter if self._head else "\t"
        cells = _split(line, delimiter)
        if len(cells) < 2:
            return False
        is_closed = not cells[-1].strip()
        cells = cells[line.startswith("|") : -1 if is_closed else None]
        head = self._head or usual_head(cells)
        if not head:
            return False
        if delimiter == "|" and len(cells) > len(head):
            if self._is_framed and not is_closed and not _WHOLE_END.search(cells[-1]):
                cells.pop()  # A log line follows the last bar.
                is_closed = True
            cells = self._fitted(head, cells, line.startswith("|"))
        while len(cells) > len(head) and not cells[-1].strip():
            cells.pop()
        if len(cells) == len(head) - 1 and is_closed and delimiter != "|":
            cells.append("")
        if len(cells) != len(head):
            if _TEST_CELL.search(line) and is_closed:
                raise UnreadableRowError(misfit(len(cells), len(head)))
            return False
        if not is_closed and not self._is_whole(head, cells[-1], delimiter, is_joined):
            return False
        for row in list(rows_of(place, head, cells)):
            self._parsed.add(self._log.describe(row))
        self._is_inside = True
        self._is_foreign = False
        return True

    def _is_whole(self, head: list[str], last: str, delimiter: str, is_joined: bool) -> bool:
        """Tell whether the last cell of a row that lacks its closing bar is complete."""
        if not UNIT.search(head[-1]) and head[-1] != "speed_tg":
            return not is_joined
        is_bare = delimiter != "|" or not self._is_framed
        return bool(_WHOLE_END.search(last) or (is_bare and re.fullmatch(r" *\d+[.,]\d\d", last)))

    def _fitted(self, head: list[str], cells: list[str], starts_with_bar: bool) -> list[str]:
        """Drop a log line before the first bar, and rejoin a regular expression that has bars."""
        if not starts_with_bar and self._is_framed and len(cells) > len(head):
            sizes = (n for n, cell in enumerate(cells) if SIZE.fullmatch(plain(cell)))
            cells = cells[max(0, next(sizes, 2) - 1) if head[1:2] == ["size"] else 1 :]
        verbatim = [n for n, name in enumerate(head) if name in VERBATIM]
        if verbatim and len(cells) > len(head):
            start = verbatim[0]
            end = start + len(cells) - len(head) + 1
            # Cells of their own are padded, and the parts of an expression are not.
            if not re.search(r"\s\||\|\s", whole := "|".join(cells[start:end])):
                return [*cells[:start], whole, *cells[end:]]
        return cells
