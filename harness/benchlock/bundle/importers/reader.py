"""The single pass over an imported text, which gives each part to the reader of its format."""

import re

from benchlock.base.errors import BadInputError
from benchlock.base.files import replace_lone_surrogates, without_escapes
from benchlock.bundle.importers.log_lines import Log
from benchlock.bundle.importers.rows import DAMAGED, ParsedFile, other_format
from benchlock.bundle.importers.structured import BLOCK_START, CsvLines, JsonObjects, SqlStatements
from benchlock.bundle.importers.tables import LONGEST_ROW, Tables

_SPELLINGS = {"\r\n": "\n", "\r": "\n", "\N{NO-BREAK SPACE}": " ", "\ufeff": "", "\u200b": ""}
_SPELLINGS |= dict.fromkeys("\u2502\u2503\u2551", "|")
_QUOTING = re.compile(r"\n(?:[ >]+|\t+(?=[|>{\"]))")
# Such a comma is left where someone deleted an object's last field.
_LAST_COMMA = re.compile(r',(?:(?<=["\]}],)(?= *[\]}])|(?=\n *[\]}]))')
_LINE = re.compile(r"[^\n]+")
_LOOSE_RATE = re.compile(r"(?:avg_ts|speed_tg)\W{1,5}\d")
_NOTHING_MORE = re.compile(r"[\s`]*\Z")
_WHAT_IS_READ = (
    "Import what llama-bench, llama-batched-bench or llama-sweep-bench printed: "
    "a table, JSON, JSON Lines, CSV or SQL, or a notebook with one of them."
)


def _clean(text: str) -> str:
    """Undo what terminals, editors and forums do to pasted text."""
    for old, new in _SPELLINGS.items():
        text = text.replace(old, new)
    text = _LAST_COMMA.sub("", text)
    return replace_lone_surrogates(_QUOTING.sub("\n", "\n" + without_escapes(text))[1:])


class _Reader:
    """A reader of one text. `within` says where that text stands, if it is inside another."""

    def __init__(self, parsed: ParsedFile, log: Log, within: str, text: str) -> None:
        self._parsed = parsed
        self._log = log
        self._within = within
        self._text = _clean(text)
        self._line = 1
        self._counted = 0
        self._tables = Tables(parsed, log)
        self._csv = CsvLines(parsed, log)
        self._sql = SqlStatements(parsed)
        self._json = JsonObjects(
            parsed, log, lambda place, inner: _Reader(parsed, log, within + place, inner).read()
        )

    def read(self) -> None:
        at = 0
        text = self._text
        while block := BLOCK_START.search(text, at):
            self._read_lines(at, block.start())
            place = self._place(block.start())
            if block[0].startswith("{"):
                at = self._json.read(place, text, block.start())
            else:
                at = self._sql.read(place, text, block)
        self._read_lines(at, len(text))
        self._tables.close()
        self._json.close()

    def _place(self, at: int) -> str:
        self._line += self._text.count("\n", self._counted, at)
        self._counted = at
        return f"{self._within}line {self._line}"

    def _read_lines(self, start: int, end: int) -> None:
        for match in _LINE.finditer(self._text, start, end):
            place = self._place(match.start())
            line = match[0].rstrip(" ")
            if self._text[max(0, match.start() - 2) : match.start()] == "\n\n":
                self._tables.pause()
            is_last = bool(_NOTHING_MORE.match(self._text, match.end()))
            if not line.strip() or (self._json.is_broken and line.startswith('"')):
                continue
            if len(line) > LONGEST_ROW:
                if "|" in line or "," in line:
                    self._parsed.leave_out(place, line, f"it is over {LONGEST_ROW:,} characters")
            elif self._csv.read(place, line, is_last) or self._log.read(line):
                self._tables.pause()
                # A log line without its end has the next row glued to it.
                if line.endswith("|") and not line.startswith("|"):
                    self._tables.read(place, line)
            elif self._tables.read(place, line):
                continue
            elif _LOOSE_RATE.search(line):
                self._parsed.leave_out(place, line)
            else:
                self._log.note(line)


def read(text: str, source: object) -> ParsedFile:
    """Return the rows in a text, or raise an error that says why it has none."""
    if not text or text.isspace():
        raise BadInputError(f"{source} is empty. {_WHAT_IS_READ}")
    parsed = ParsedFile(source)
    parsed.check_size(text)
    _Reader(parsed, Log(), "", text).read()
    if parsed.rows:
        return parsed
    name = other_format(text)
    # batched-bench and sweep-bench end with llama-cli's timings.
    if name and not (parsed.left_out and re.search(r"n_kv_max|S_TG", text)):
        raise BadInputError(f"{source} is {name}, which is not read. {_WHAT_IS_READ}")
    if causes := [row for row in parsed.left_out if row.reason != DAMAGED] or parsed.left_out:
        raise BadInputError(
            f"{source} holds no whole result. In {causes[0].place}, {causes[0].reason}. "
            "Copy the rows again, with their own header."
        )
    raise BadInputError(f"{source} holds no whole result. {_WHAT_IS_READ}")
