"""The readers of llama-bench's -o csv and -o sql, also as spreadsheets and SQLite save them."""

import csv
import re

from benchlock.bundle.importers.log_lines import Log
from benchlock.bundle.importers.rows import DAMAGED, NO_MODEL, RATES, ParsedFile, Row, misfit
from benchlock.bundle.importers.tables import RULE

_DELIMITERS = ",;\t|"
_HEADER = re.compile(r"(?:^|[,;\t|])[\" ]*(?:avg[_ ]ts|speed_tg)[\" ]*(?:$|[,;\t|])", re.IGNORECASE)
_TABLE = r"[\w.\"`]+\s*"
SQL_START = (
    rf"(?:CREATE TABLE|create table)(?i: if not exists)? {_TABLE}\("
    rf"|(?:INSERT INTO|insert into) {_TABLE}"
)
_INSERT = re.compile(r"(?:\(([^()]*)\))?\s*VALUES\s*\(", re.IGNORECASE)
# llama-bench does not escape the quotes in a value, so only a separator ends one.
_VALUE = re.compile(r"\s*(?:'([^\n]*?)'|([^\s,'()]+))\s*(,|\)(?=\s*(?:[;,]|$)))", re.MULTILINE)
_NEXT_ROW = re.compile(r"\s*,\s*\(")
_COLUMNS = re.compile(r"[\w\s,\"`]*")
MAX_COLUMNS = 1000


class CsvLines:
    """A reader of the CSV lines in a text, which remembers the last header."""

    def __init__(self, parsed: ParsedFile, log: Log) -> None:
        self._parsed = parsed
        self._log = log
        self._head: list[str] = []
        self._delimiter = ","

    def read(self, place: str, line: str, is_last: bool) -> bool:
        """Take in a line if it is a CSV header or stands under one, and tell whether it did."""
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
        named = {key: value.strip() for key, value in zip(head, values, strict=False) if key}
        if is_last and len(values) - bool(head[-1] and not values[-1]) < len(head):
            self._parsed.leave_out(place, line, DAMAGED)
        elif len(values) != len(head):
            self._parsed.leave_out(place, line, misfit(len(values), len(head)))
        elif named.get("model_type") == "":
            self._parsed.leave_out(place, line, NO_MODEL)
        else:
            self._parsed.add(self._log.describe(Row(place, named)))
        return True


def _names(text: str) -> list[str]:
    return [name.lower() for name in re.findall(r"(?:^|,)[\s\"`]*(\w+)", text)]


class SqlStatements:
    """A reader of CREATE TABLE and INSERT statements. Nothing is executed."""

    def __init__(self, parsed: ParsedFile) -> None:
        self._parsed = parsed
        self._columns: list[str] = []

    def read(self, place: str, text: str, start: re.Match[str]) -> int:
        """Read the statement that begins at `start`, and return the offset at which it ends."""
        if start[0].endswith("(") and (columns := _COLUMNS.match(text, start.end())):
            self._columns = _names(columns[0])
            return columns.end()
        insert = _INSERT.match(text, start.end())
        names = _names(insert[1]) if insert and insert[1] else self._columns
        at = start.end()
        while True:
            values, at = self._values(text, insert.end()) if insert else (None, at)
            if values is None:
                end = text.find("\n", at) % (len(text) + 1)
                self._parsed.leave_out(place, text[start.start() : end])
                return end
            if len(values) != len(names):
                self._parsed.leave_out(place, str(values), misfit(len(values), len(names)))
            elif set(names) & set(RATES):
                self._parsed.add(Row(place, dict(zip(names, values, strict=True))))
            else:
                self._parsed.leave_out(place, str(values), "it has no avg_ts")
            if not (insert := _NEXT_ROW.match(text, at)):
                return at

    def _values(self, text: str, at: int) -> tuple[list[str | None] | None, int]:
        values: list[str | None] = []
        while len(values) < MAX_COLUMNS and (value := _VALUE.match(text, at)):
            quoted, bare, separator = value.groups()
            at = value.end()
            if bare:
                values.append(None if bare.upper() == "NULL" else bare)
            else:
                values.append(quoted.replace("''", "'"))
            if separator == ")":
                return values, at
        return None, at
