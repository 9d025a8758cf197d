"""A sheet as Markdown."""

import re
from collections.abc import Iterable, Iterator

from benchlock.report.layout import Answer, Sheet, Table, shareable

# An underscore inside a word starts no emphasis, and names such as Q4_K_M are easier to read bare.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_])")


def text(value: str) -> str:
    """Escape a value so that Markdown shows it as it is."""
    return _MARKUP.sub(r"\\\g<0>", shareable(value))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(content: Table) -> list[str]:
    rule = ("--:" if name in content.figures else "---" for name in content.head)
    rows = (_row(map(text, row)) for row in content.rows)
    return [_row(map(text, content.head)), _row(rule), *rows]


def _bullets(lines: Iterable[str]) -> list[str]:
    return [f"- {text(line)}" for line in lines]


def _answer(answer: Answer) -> Iterator[list[str]]:
    yield [f"**{text(answer.headline)}**"]
    yield _bullets(answer.details)
    if lines := list(map(shareable, answer.command)):
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", "".join(lines))))
        yield [fence, *lines, fence]


def render(sheet: Sheet) -> str:
    blocks = [
        _bullets(sheet.heading),
        *(block for answer in sheet.answers for block in _answer(answer)),
        *map(table, sheet.tables),
        _bullets(sheet.notes),
        list(map(text, sheet.closing[:1])),
        _bullets(sheet.closing[1:]),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
