"""The rows that are read from a file, with the field names of llama.cpp's JSON."""

import re
from dataclasses import dataclass, field
from typing import Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.records.result import LeftOut

DAMAGED = "it is cut off or damaged"
NO_MODEL = "it names no model"
# llama-bench prints the first of these rates, and batched-bench and sweep-bench print the others.
RATES = ("avg_ts", "speed_pp", "speed_tg")
# `tg64@pp512` is from -gp: https://github.com/ikawrakow/ik_llama.cpp/pull/278
_TEST = re.compile(r"(?:pp(\d+))?\+?(?:tg(\d+))?(?:@(?:d|pp)(\d+))?")
_ONCE_PER_ROW = (" ± ", " GiB |", " MiB |", '"avg_ts":', '"speed_tg":', "INSERT INTO ")
# A text that is stored beside a row is cut to this length. imported.txt has all of it.
EXCERPT = 200


@dataclass(frozen=True)
class Gpu:
    """A GPU as one of llama.cpp's backends lists it."""

    backend: str
    index: int
    title: str
    is_integrated: bool = False
    is_used: bool = False
    """Whether the log says that the model was loaded onto it."""
    is_second_listing: bool = False
    """Whether it is probably in the list already, through another driver."""


@dataclass
class Row:
    """One result of a benchmark tool, with what the text round it says."""

    place: str
    values: dict[str, Any]
    is_rounded: bool = False
    """Whether it is from llama-bench's table, which also omits settings that had their default."""
    remarks: dict[str, Any] = field(default_factory=dict)
    """The publisher's additions: a wrapper's fields, or the columns after the rate."""
    captions: dict[str, str] = field(default_factory=dict)
    """The heading, the command and the number of the table that the row stands under."""
    banner: list[Gpu] = field(default_factory=list)
    """The GPUs that the log above the row lists."""


@dataclass
class ParsedFile:
    """The rows that were read from a file, and those that had to be left out."""

    source: object
    rows: list[Row] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    samples: int = 0
    values: int = 0

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.values += len(row.values) + len(row.remarks)
        if isinstance(lengths := row.values.get("samples_ns"), list):
            self.samples += len(lengths)
        self._check_counts()

    def leave_out(self, place: str, text: str, reason: str = DAMAGED) -> None:
        excerpt = " ".join(text[: 10 * EXCERPT].split())[:EXCERPT]
        self.left_out.append(LeftOut(place=place, reason=reason, text=excerpt))
        self._check_counts()

    def check_size(self, text: str) -> None:
        """Refuse a text that is too large by counting telltale marks, before any row is parsed."""
        self._check("rows", max(map(text.count, _ONCE_PER_ROW)), limits.IMPORT_ROWS)
        self._check("values", text.count("|"), limits.IMPORT_VALUES)
        self._check("lines", text.count("\n"), limits.IMPORT_LINES)
        self._check("rows", sum(map(_is_delimited, text.split("\n"))), limits.IMPORT_ROWS)

    def _check_counts(self) -> None:
        self._check("rows", len(self.rows) + len(self.left_out), limits.IMPORT_ROWS)
        self._check("samples", self.samples, limits.IMPORT_SAMPLES)
        self._check("values", self.values, limits.IMPORT_VALUES)

    def _check(self, what: str, count: int, limit: int) -> None:
        if count > limit:
            raise BadInputError(
                f"{self.source} is past the limit of {limit:,} {what}. "
                "Split it, and import each part."
            )


def _is_delimited(line: str) -> bool:
    """Tell a row from a header, which has no figure, and from a log, which has few delimiters."""
    is_wide = line.count("|") > 6 or (len(line) > 60 and max(map(line.count, ",;\t")) > 15)
    return is_wide and "." in line


def misfit(values: int, headers: int) -> str:
    """Return the reason to leave out a row that is wider or narrower than its header."""
    return f"{values} values stand under {headers} headers, so the columns would shift"


def sizes_of(test: str) -> dict[str, str]:
    """Return the sizes in a test's name, such as `tg128 @ d512`, or none if it is not one."""
    match = _TEST.fullmatch(test.lower().replace(" ", ""))
    if not match or not (match[1] or match[2]):
        return {}
    return dict(zip(("n_prompt", "n_gen", "n_depth"), match.groups("0"), strict=True))
