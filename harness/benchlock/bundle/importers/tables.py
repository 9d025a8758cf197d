"""The reader of pasted tables, which may be wrapped, flattened or mixed with log lines."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from benchlock.bundle.importers import rows
from benchlock.bundle.importers.log_lines import Log
from benchlock.bundle.importers.rows import DAMAGED, NO_MODEL, ParsedFile, Row, sizes_in_name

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
_VERBATIM = ("ot", "override_tensor", "tensor_buft_overrides", "extra_args")
_SIZE = re.compile(r"[\d.,]+ [GM]i?B")
_UNIT = re.compile(r"\bt(?:ok(?:en)?s?)?/s(?:ec)?\b", re.IGNORECASE)
_FIGURE = r"\d{1,3}(?:[,. '\u202f]\d{3})+[.,]\d\d|\d+(?:\.\d+|,\d\d?)?"
# PowerShell and old editors turn the plus-minus sign into other characters.
_PLUS_MINUS = r"\+ ?/? ?-|&plusmn;|\\?u00b1|\?{1,3}|[^\x00-\x7f\u2010-\u2015\u2190-\u21ff]{1,5}"
_RATE = re.compile(
    rf"({_FIGURE}|-?nan|inf)(?: ?(?:{_PLUS_MINUS}) ?({_FIGURE}|-?nan|inf))?(?: \([^()]*\))?"
)
_NUMBER = re.compile(rf"{_FIGURE}|\d+,\d+|-?nan|inf")
_BACKEND = re.compile(r"[\w ,/+.()-]{0,60}")
RULE = re.compile(r"[-:|+= \t\u2500-\u257f]+")
_BAR = re.compile(r"(?<!\\)\|")
_SPACES = "  "
_FIRST_COLUMN = re.compile(r"\| *(?:model|pp) *\|", re.IGNORECASE)
_TEST_CELL = re.compile(r"\| *(?:pp|tg) ?\d+[^|]{0,30}\|")
_ONCE_A_ROW = (_SIZE, _TEST_CELL)
_ROW_START = re.compile(rf"\|[^|]+\| *{_SIZE.pattern}")
_FLATTENED = re.compile(r"t/s *\| *\| *:?-")
_LIKE_A_ROW = re.compile(
    r"\d [GM]iB *[|\t]|\b(?:pp|tg) ?\d+\b.{0,60}(?:\d ?(?:±|\+/-)|[|\t] *\d)"
    r"|(?:^|\|) *[\d.]+ ± [\d.]+ *\||^\|? *\d+ *[|\t] *\d+ *[|\t] *\d+ *[|\t]"
)
# Without its last bar, a figure may have lost digits.
_WHOLE_END = re.compile(r"\d\D+\d+[.,]\d\d\W*$")
_FOREIGN = "its table has none of the headers of llama-bench, batched-bench or sweep-bench"
LONGEST_ROW = 20_000


class _UnreadableRowError(Exception):
    """A row cannot be read. The message is a clause that says why."""


@lru_cache(maxsize=4096)
def _plain_text(cell: str) -> str:
    """Return a cell's text without Markdown's escapes and emphasis."""
    return " ".join(re.sub(r"\\(\W|_)", r"\1", cell).split()).strip("*`")


def _header_names(cells: list[str]) -> list[str] | None:
    """Return the field names in a header line, or None if the line is not a header."""
    names = [_NAMES.get(name.lower(), name.lower()) for name in map(_plain_text, cells)]
    if {"pp", "tg", "speed_pp", "speed_tg"} <= set(names):
        names = ["pl" if name == "b" else name for name in names]
        return names if "pl" in names or "n_kv" in names else None
    return names if "test" in names and any(map(_UNIT.search, names)) else None


def _usual_header(cells: list[str]) -> list[str] | None:
    """Return the likely field names of a row that was pasted without its header."""
    texts = list(map(_plain_text, cells))
    if len(texts) > 5 and _SIZE.fullmatch(texts[1]) and sizes_in_name(texts[-2]):
        unnamed = [f"column{n}" for n in range(5, len(cells) - 1)]
        return ["model_type", "size", "params", "backends", *unnamed, "test", "t/s"]
    for head in (_BATCHED, _SWEEP):
        if len(head) == len(texts) and re.fullmatch(r"\d+\.\d{3}", texts[head.index("t_pp")]):
            return head
    return None


def _ungrouped(text: str | None) -> str | None:
    """Remove the marks between a figure's thousands."""
    return text and re.sub(r"[,. '\u202f](?=\d{3}\D)", "", text)


def _rows_in_line(place: str, head: list[str], cells: list[str]) -> Iterator[Row]:
    """Yield a row for each column of rates in a table's line, or raise _UnreadableRowError."""
    fields = {
        name: cell.strip(" `").replace("\\|", "|") if name in _VERBATIM else _plain_text(cell)
        for name, cell in zip(head, cells, strict=True)
        if name
    }
    if "speed_tg" in fields:
        numbers = {name: fields.pop(name) for name in _BATCHED if name in fields}
        if not all(map(_NUMBER.fullmatch, numbers.values())):
            raise _UnreadableRowError(DAMAGED)
        yield Row(place, {name: _ungrouped(text) for name, text in numbers.items()}, remarks=fields)
        return
    rates = list(filter(_UNIT.search, fields))
    first = head.index(rates[0])
    if fields.get("model_type") == "":
        raise _UnreadableRowError(NO_MODEL)
    if not _BACKEND.fullmatch(fields.get("backends", "")):
        raise _UnreadableRowError(DAMAGED)
    if not (sizes := sizes_in_name(test := fields.pop("test"))):
        raise _UnreadableRowError(f'its test, "{test[:40]}", is not one of llama-bench\'s')
    if unread := [name for name in rates if fields[name] and not _RATE.fullmatch(fields[name])]:
        raise _UnreadableRowError(f'its rate, "{fields[unread[0]][:40]}", is no plain number')
    figures = {name: match for name in rates if (match := _RATE.fullmatch(fields.pop(name)))}
    if not figures:
        raise _UnreadableRowError("it has no rate")
    known = (*_NAMES.values(), "size", "params")
    after = {n: fields.pop(n) for n in head[first:] if n in fields and n not in known}
    for name, rate in figures.items():
        values = fields | sizes | {"avg_ts": _ungrouped(rate[1]), "stddev_ts": _ungrouped(rate[2])}
        if len(rates) > 1:
            values["column"] = _UNIT.sub("", name).strip(" ()") or name
        yield Row(place, values, is_rounded=True, remarks=after)


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        return _BAR.split(line)
    if delimiter == _SPACES:
        return re.split(r"(?<![ ±]) {2,}(?![ ±])", line)
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return []


class Tables:
    """A reader of the tables in a text, which takes one line at a time."""

    def __init__(self, parsed: ParsedFile, log: Log) -> None:
        self._parsed = parsed
        self._log = log
        self._head: list[str] = []
        self._delimiter = "|"
        self._is_framed = True
        self._is_inside = False
        self._is_foreign = False
        # These describe an unreadable line, which may be the start of a row that goes on below.
        self._partial_row = ""
        self._place = ""
        self._reason = ""

    def read(self, place: str, line: str) -> bool:
        """Read a line if it belongs to a table, and return whether it does."""
        if _FLATTENED.search(line) or len(_TEST_CELL.findall(line)) > 1:
            pieces = re.split(r"(?<=\|) *(?=\|)", line)
            return any([self._read(place, piece) for piece in pieces])  # noqa: C419
        return self._read(place, line)

    def pause(self) -> None:
        """Note that something else stands between the table's lines."""
        self._is_inside = False

    def close(self) -> None:
        """Record an incomplete row as left out, since no further line continues it."""
        if self._partial_row and self._reason:
            self._parsed.leave_out(self._place, self._partial_row, self._reason)
        self._partial_row = ""

    def _read(self, place: str, line: str) -> bool:
        if RULE.fullmatch(line) and (line != "|" or not self._partial_row):
            return True
        if self._partial_row and self._continues(line):
            return True
        reason = DAMAGED
        try:
            if self._take_head(line) or self._take_row(place, line):
                self.close()
                return True
        except _UnreadableRowError as error:
            reason = str(error)
        has_bar = line.startswith("|")
        looks_like_row = bool(_LIKE_A_ROW.search(line)) or (
            self._is_inside and (has_bar or self._has_width(line))
        )
        if has_bar and _UNIT.search(line) and not re.search(r"\d\.\d", line):
            self._is_foreign = True
            self._is_inside = True
            looks_like_row = False
        elif has_bar and (_FIRST_COLUMN.match(line) or self._is_subheading(line)):
            looks_like_row = False
        elif not has_bar and not looks_like_row:
            self._is_inside = False
            return False
        elif self._is_foreign and self._is_inside:
            reason = _FOREIGN
        self.close()
        self._partial_row = line
        self._place = place
        self._reason = reason if looks_like_row else ""
        return True

    def _has_width(self, line: str) -> bool:
        cells = [cell for cell in _split(line, self._delimiter) if cell.strip()]
        return len(cells) > max(1, len(self._head) // 2)

    def _is_subheading(self, line: str) -> bool:
        texts = [text for cell in _BAR.split(line) if (text := _plain_text(cell))]
        if is_one := len(texts) == 1 and bool(re.search(r"\| *\|$", line)):
            self._log.note(texts[0])
        return is_one

    def _continues(self, line: str) -> bool:
        """Join a line to the start of a row that a terminal wrapped, and return whether it fit."""
        joined = self._partial_row + line
        is_another = any(
            mark.search(self._partial_row) and mark.search(line) for mark in _ONCE_A_ROW
        )
        is_another |= bool(_ROW_START.match(line))
        if is_another or len(joined) > LONGEST_ROW or ("|" not in line and " " in line):
            return False
        with suppress(_UnreadableRowError):
            is_head = _FIRST_COLUMN.match(self._partial_row) and not _FIRST_COLUMN.match(line)
            if (is_head and self._take_head(joined)) or self._take_row(self._place, joined, True):
                self._partial_row = ""
                return True
        is_open = not self._partial_row.endswith("|") and self._partial_row.startswith("|")
        if is_short := is_open and "|" in line and joined.count("|") <= len(self._head):
            self._partial_row = joined
            self._reason = self._reason or DAMAGED
        return is_short

    def _take_head(self, line: str) -> bool:
        if not _UNIT.search(line):
            return False
        if first := _FIRST_COLUMN.search(line):
            line = line if line.startswith("|") else line[first.start() : line.rindex("|") + 1]
        for delimiter in ("|", "\t", ";", ",", _SPACES):
            cells = _split(line, delimiter)
            if is_framed := delimiter == "|" and line.startswith("|"):
                # What follows the last bar is a log's, unless that bar is missing.
                cells = cells[1:] if _UNIT.search(cells[-1]) else cells[1:-1]
            while cells and not cells[-1].strip():
                cells.pop()
            if head := _header_names(cells):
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
        head = self._head or _usual_header(cells)
        if not head:
            return False
        if delimiter == "|" and len(cells) > len(head):
            if self._is_framed and not is_closed and not _WHOLE_END.search(cells[-1]):
                cells.pop()  # A log line follows the last bar.
                is_closed = True
            cells = self._fit_to_header(head, cells, line.startswith("|"))
        while len(cells) > len(head) and not cells[-1].strip():
            cells.pop()
        if len(cells) == len(head) - 1 and is_closed and delimiter != "|":
            cells.append("")
        if len(cells) != len(head):
            if _TEST_CELL.search(line) and is_closed:
                raise _UnreadableRowError(rows.width_mismatch(len(cells), len(head)))
            return False
        if not is_closed and not self._is_whole(head, cells[-1], delimiter, is_joined):
            return False
        for row in list(_rows_in_line(place, head, cells)):
            self._parsed.add(self._log.annotate(row))
        self._is_inside = True
        self._is_foreign = False
        return True

    def _is_whole(self, head: list[str], last: str, delimiter: str, is_joined: bool) -> bool:
        """Tell whether the last cell of a row that lacks its closing bar is complete."""
        if not _UNIT.search(head[-1]) and head[-1] != "speed_tg":
            return not is_joined
        is_bare = delimiter != "|" or not self._is_framed
        return bool(_WHOLE_END.search(last) or (is_bare and re.fullmatch(r" *\d+[.,]\d\d", last)))

    def _fit_to_header(self, head: list[str], cells: list[str], starts_with_bar: bool) -> list[str]:
        """Mend a row with too many cells: drop log text before it, and rejoin a pattern with |."""
        if not starts_with_bar and self._is_framed and len(cells) > len(head):
            sizes = (n for n, cell in enumerate(cells) if _SIZE.fullmatch(_plain_text(cell)))
            cells = cells[max(0, next(sizes, 2) - 1) if head[1:2] == ["size"] else 1 :]
        verbatim = [n for n, name in enumerate(head) if name in _VERBATIM]
        if verbatim and len(cells) > len(head):
            start = verbatim[0]
            end = start + len(cells) - len(head) + 1
            # Cells of their own are padded, and the parts of an expression are not.
            if not re.search(r"\s\||\|\s", whole := "|".join(cells[start:end])):
                return [*cells[:start], whole, *cells[end:]]
        return cells
