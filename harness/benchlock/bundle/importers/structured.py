"""The readers of llama-bench's machine-readable formats: JSON, CSV and SQL."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.bundle.importers import rows
from benchlock.bundle.importers.log_lines import Log
from benchlock.bundle.importers.rows import EXCERPT, NO_MODEL, RATES, ParsedFile, Row
from benchlock.bundle.importers.tables import RULE

_MAX_DAMAGED_OBJECTS = 100
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
_OWN_KEY = re.compile(r'"(?:build_commit|model_type|n_prompt|n_gen|avg_ns|avg_ts|n_kv_max)"')
_FLAT = re.compile(r"[^{]*")
_PRINTED = re.compile(r"\| *t/s|S_TG t/s|avg_ts|speed_tg")
_NESTED = (dict, list)
_DELIMITERS = ",;\t|"
_HEADER = re.compile(r"(?:^|[,;\t|])[\" ]*(?:avg[_ ]ts|speed_tg)[\" ]*(?:$|[,;\t|])", re.IGNORECASE)
_TABLE = r"[\w.\"`]+\s*"
# A JSON object or an SQL statement may start anywhere in a text, and may span lines.
BLOCK_START = re.compile(
    r'\{\s*"[\w .-]+"\s*:'
    rf"|(?:CREATE TABLE|create table)(?i: if not exists)? {_TABLE}\("
    rf"|(?:INSERT INTO|insert into) {_TABLE}"
)
_INSERT = re.compile(r"(?:\(([^()]*)\))?\s*VALUES\s*\(", re.IGNORECASE)
# llama-bench does not escape the quotes in a value, so only a separator ends one.
_VALUE = re.compile(r"\s*(?:'([^\n]*?)'|([^\s,'()]+))\s*(,|\)(?=\s*(?:[;,]|$)))", re.MULTILINE)
_NEXT_ROW = re.compile(r"\s*,\s*\(")
_COLUMNS = re.compile(r"[\w\s,\"`]*")
_MAX_COLUMNS = 1000


def _join_lines(text: object) -> str:
    return "".join(map(str, text)) if isinstance(text, list) else str(text or "")


def _dicts(values: object) -> list[dict[str, Any]]:
    return [item for item in values if isinstance(item, dict)] if isinstance(values, list) else []


def _notebook_text(cell: dict[str, Any]) -> str:
    """Return the text of a notebook's cell, with stderr first, since the GPUs are listed there."""
    if cell.get("cell_type") != "code":
        return _join_lines(cell.get("source"))
    outputs = _dicts(cell.get("outputs"))
    streams = (
        "".join(_join_lines(output.get("text")) for output in outputs if output.get("name") == name)
        for name in ("stderr", "stdout")
    )
    shown = (
        _join_lines(data.get("text/markdown") or data.get("text/plain"))
        for data in _dicts([output.get("data") for output in outputs])
    )
    return "\n".join(filter(None, (*streams, *shown)))


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return an object's plain values, and those of its direct children that are not rows."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            if not prefix and not any(rate in value for rate in RATES):
                flat |= _flatten(value, f"{key}.")
        elif not isinstance(value, list) or not any(isinstance(v, _NESTED) for v in value):
            flat[prefix + key] = value
    return flat


def _shorten(values: dict[str, Any]) -> dict[str, Any]:
    """Shorten a wrapper's fields, since every row keeps them and one may be a whole log."""
    return {k: v if len(str(v)) <= EXCERPT else str(v)[:EXCERPT] for k, v in values.items()}


def _rows_in(place: str, value: object, wrapper: dict[str, Any], depth: int = 0) -> Iterator[Row]:
    if depth > limits.NESTING:
        return
    if isinstance(value, list):
        for child in value:
            yield from _rows_in(place, child, wrapper, depth + 1)
    elif isinstance(value, dict) and any(rate in value for rate in RATES):
        yield Row(place, _flatten(value), remarks=wrapper)
    elif isinstance(value, dict):
        wrapper = wrapper | _shorten(_flatten(value))
        for key, child in value.items():
            if isinstance(child, _NESTED):
                under = f"{wrapper['under']}.{key}" if "under" in wrapper else key
                yield from _rows_in(place, child, wrapper | {"under": under}, depth + 1)


class JsonObjects:
    """A reader of the JSON objects that stand anywhere in a text."""

    def __init__(self, parsed: ParsedFile, log: Log, read_text: Callable[[str, str], None]) -> None:
        """Set up the reader, which calls `read_text` on any output that a JSON string holds."""
        self._parsed = parsed
        self._log = log
        self._read_text = read_text
        self._damaged = 0
        self._wrapper_keys: set[str] = set()
        self._without_rows: list[tuple[str, set[str], str]] = []
        self.is_broken = False
        """Whether the text that follows is the rest of a damaged row that is already counted."""

    def read(self, place: str, text: str, start: int) -> int:
        """Read the object that begins at `start`, and return the offset at which to go on."""
        self.is_broken = False
        try:
            values, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            self._damaged += 1
            if self._damaged > _MAX_DAMAGED_OBJECTS:
                raise BadInputError(
                    f"{self._parsed.source}, {place}: this is not JSON. Copy it again."
                ) from error
            if (flat := _FLAT.match(text, start + 1)) and _OWN_KEY.search(flat[0]):
                self._parsed.leave_out(place, flat[0])
                self.is_broken = True
            return start + 1
        if "nbformat" in values or any("cell_type" in c for c in _dicts(values.get("cells"))):
            self._read_notebook(values)
        # A result of benchlock's own holds llama-bench's rows too, but only as evidence.
        elif "benchlock_version" not in values and self._read_rows(place, values):
            self._wrapper_keys |= values.keys()
        elif len(self._without_rows) <= limits.IMPORT_ROWS:
            self._without_rows.append((place, set(values), text[start : min(end, start + 2000)]))
        return end

    def close(self) -> None:
        """Count as left out the records without a rate, which a script writes for a failed run."""
        for place, keys, text in self._without_rows:
            if other := rows.other_format(text):
                self._parsed.leave_out(place, text, f"it is {other}, which is not read")
            elif 2 * len(keys & self._wrapper_keys) > len(keys) or keys & {"n_prompt", "n_gen"}:
                self._parsed.leave_out(place, text, "it has no avg_ts")

    def _read_notebook(self, notebook: dict[str, Any]) -> None:
        for number, cell in enumerate(_dicts(notebook.get("cells")), 1):
            if cell.get("cell_type") == "code":
                for line in _join_lines(cell.get("source")).splitlines():
                    self._log.note(line)
            self._read_text(f"cell {number}, ", _notebook_text(cell))

    def _read_rows(self, place: str, values: dict[str, Any]) -> bool:
        before = len(self._parsed.rows)
        for row in _rows_in(place, values, {}):
            self._parsed.add(self._log.annotate(row))
        if len(self._parsed.rows) == before:
            flat = _flatten(values)
            texts = {k: v for k, v in flat.items() if isinstance(v, str) and _PRINTED.search(v)}
            for key, text in texts.items():
                self._read_text(f"{place}, {key}, ", text)
            wrapper = _shorten({k: v for k, v in flat.items() if k not in texts}) if texts else {}
            for row in self._parsed.rows[before:]:
                row.remarks = wrapper | row.remarks
        return len(self._parsed.rows) > before


class CsvLines:
    """A reader of the CSV lines in a text, which remembers the last header."""

    def __init__(self, parsed: ParsedFile, log: Log) -> None:
        self._parsed = parsed
        self._log = log
        self._head: list[str] = []
        self._delimiter = ","

    def read(self, place: str, line: str, is_last: bool) -> bool:
        """Read a line if it is a CSV header or stands under one, and return whether it was read."""
        if _HEADER.search(line) and not re.search(r"[{:]", line):
            self._delimiter = max(_DELIMITERS, key=line.count)
            names = (name.strip('" ').lower() for name in line.split(self._delimiter))
            self._head = [name.replace(" ", "_") for name in names]
            self._log.begin_table()
            return True
        head = self._head
        delimiter = self._delimiter
        # A log's line has few delimiters, and a spreadsheet's empty row has nothing else.
        if not head or not line.strip(f'{delimiter}" ') or RULE.fullmatch(line):
            return False
        if not line.startswith('"') and 2 * line.count(delimiter) < len(head) - is_last:
            return False
        try:
            [values] = csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True)
        except csv.Error:
            self._parsed.leave_out(place, line)
            return True
        while len(values) > len(head) and not values[-1]:
            values.pop()
        fields = {key: value.strip() for key, value in zip(head, values, strict=False) if key}
        if is_last and len(values) - bool(head[-1] and not values[-1]) < len(head):
            self._parsed.leave_out(place, line)
        elif len(values) != len(head):
            self._parsed.leave_out(place, line, rows.width_mismatch(len(values), len(head)))
        elif fields.get("model_type") == "":
            self._parsed.leave_out(place, line, NO_MODEL)
        else:
            self._parsed.add(self._log.annotate(Row(place, fields)))
        return True


def _column_names(text: str) -> list[str]:
    return [name.lower() for name in re.findall(r"(?:^|,)[\s\"`]*(\w+)", text)]


class SqlStatements:
    """A reader of CREATE TABLE and INSERT statements. Nothing is executed."""

    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._columns: list[str] = []

    def read(self, place: str, text: str, start: re.Match[str]) -> int:
        """Read the statement that begins at `start`, and return the offset at which it ends."""
        if start[0].endswith("(") and (columns := _COLUMNS.match(text, start.end())):
            self._columns = _column_names(columns[0])
            return columns.end()
        insert = _INSERT.match(text, start.end())
        names = _column_names(insert[1]) if insert and insert[1] else self._columns
        at = start.end()
        while True:
            values, at = self._values(text, insert.end()) if insert else (None, at)
            if values is None:
                end = text.find("\n", at) % (len(text) + 1)
                self._parsed.leave_out(place, text[start.start() : end])
                return end
            if len(values) != len(names):
                self._parsed.leave_out(
                    place, str(values), rows.width_mismatch(len(values), len(names))
                )
            elif set(names) & set(RATES):
                self._parsed.add(Row(place, dict(zip(names, values, strict=True))))
            else:
                self._parsed.leave_out(place, str(values), "it has no avg_ts")
            if not (insert := _NEXT_ROW.match(text, at)):
                return at

    def _values(self, text: str, at: int) -> tuple[list[str | None] | None, int]:
        values: list[str | None] = []
        while len(values) < _MAX_COLUMNS and (value := _VALUE.match(text, at)):
            quoted, bare, separator = value.groups()
            at = value.end()
            if bare:
                values.append(None if bare.upper() == "NULL" else bare)
            else:
                values.append(quoted.replace("''", "'"))
            if separator == ")":
                return values, at
        return None, at
