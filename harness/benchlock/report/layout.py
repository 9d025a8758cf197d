"""A report as plain rows and notes, which each format then lays out."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from benchlock.manifest.matrix import labels_of
from benchlock.manifest.params import Params

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NUMBER = re.compile(r"((?<![\w.+-])[+-]?\d+(?:\.\d+)?(?![\w]|\.\d))")
_PATH = re.compile(
    r"""
    # A path starts a word or follows a flag such as -I. It is no part of a URL, unit or hash.
    (?: (?<![\w./\\<>\]%+~-]) (?<!SHA256:) | (?<=-[A-Z]) )
    # The routes of an API and the kernel's own files say nothing about the user.
    (?!/(?:v\d|api|dev|proc|sys)/)
    (?P<root> (?:file://)?(?=/[^/\s]{1,255}/) | ~(?=/) | "\$HOME"(?=/) | [A-Za-z]:(?=[/\\][^/]) )
    # A folder's name may have several words, but a flag, another path or a unit ends it.
    (?P<folders> (?: [/\\]{1,2} [^/\\\s:"]{1,255}
        (?: (?<!\.gguf)(?<![,;.]) [ ] (?!-\S|[~.']) [^/\\\s:"=]{1,255} ){0,5}?
        (?=[/\\]) (?!/s\b) )* )
    [/\\]{1,2} (?P<name> [^/\\\s:"',;)]* )
    """,
    re.VERBOSE,
)
_HOME = re.compile(r"[/\\](home|Users)[/\\]+[^/\\]*[/\\]?$")


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[str]]
    figures: Collection[str] = ()
    """The titles of the columns that hold numbers, which are aligned to the right."""

    @classmethod
    def of(cls, rows: Sequence[dict[str, str]], figures: Collection[str] = ()) -> Self:
        """Make a table from rows that map titles to texts. Empty columns are left out."""
        head = [title for title in rows[0] if any(row[title] for row in rows)]
        return cls(head, [[row[title] for title in head] for row in rows], figures)


@dataclass(frozen=True)
class Answer:
    """One finding of a run, in a sentence, with its details."""

    headline: str
    details: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    """The lines of a command to paste, which no format may wrap."""


@dataclass(frozen=True)
class Sheet:
    """All that is printed about one result, in no particular format."""

    heading: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    closing: list[str] = field(default_factory=list)
    """The sentence that ends the sheet, followed by its details."""
    answers: list[Answer] = field(default_factory=list)
    """The findings that stand above the tables."""


def labels(cells: Sequence[Params]) -> Table:
    """Return the columns that tell these cells apart."""
    return Table(*labels_of(cells)) if cells else Table([], [])


def cell_names(cells: Sequence[Params]) -> list[str]:
    """Return a one-line name for each cell, made of what tells it from the others."""
    return [" · ".join(row) for row in labels(cells).rows]


def printable(text: str) -> str:
    """Escape the characters that steer a terminal or end a line."""
    return text if text.isprintable() else _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def shareable(text: str) -> str:
    """Make text printable, and shorten each absolute path or path under `~` to its last name.

    Every format that is meant for other people passes all its text through here, so a path stays
    out whichever field held it, and whichever release stored it.
    """

    def shortened(path: re.Match[str]) -> str:
        # The last name of a home folder is its owner's.
        return "~" if _HOME.search(path[0]) else f".../{path['name']}"

    return printable(_PATH.sub(shortened, text) if "/" in text or "\\" in text else text)


def consecutive(numbers: Iterable[int]) -> Iterator[list[int]]:
    """Split numbers into groups of consecutive integers."""
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        yield [number for _, number in pairs]


def _ranges(numbers: Iterable[int]) -> Iterator[str]:
    for group in consecutive(numbers):
        yield f"{group[0]}-{group[-1]}" if len(group) > 2 else ", ".join(map(str, group))


def _merge_figures(texts: Sequence[str]) -> str:
    """Merge texts that differ only in their figures, giving the range of each figure."""

    def span(values: Sequence[str]) -> str:
        if len(set(values)) == 1:
            return values[0]
        return f"{min(values, key=float)} to {max(values, key=float)}"

    return "".join(map(span, zip(*map(_NUMBER.split, texts), strict=True)))


def numbered_notes(remarks: Sequence[Iterable[str]]) -> list[str]:
    """List each remark once, with the numbers of the table rows that it is about.

    Warnings that differ only in their figures are merged into one.
    """
    alike = defaultdict(list)
    for number, texts in enumerate(remarks, 1):
        for text in texts:
            words = _NUMBER.split(text)[::2] if " warns: " in text else [text]
            alike[tuple(words)].append((number, text))
    notes = []
    for group in alike.values():
        numbers = dict.fromkeys(number for number, _ in group)
        rows = "All" if len(numbers) == len(remarks) > 1 else f"#{', '.join(_ranges(numbers))}"
        notes.append(f"{rows}: {_merge_figures([text for _, text in group])}")
    return notes
