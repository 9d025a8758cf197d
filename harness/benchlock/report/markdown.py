"""A sheet as Markdown."""

import re
from collections.abc import Iterable

from benchlock.report.layout import Sheet, printable

# An underscore inside a word starts no emphasis, and names such as Q4_K_M are easier to read bare.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_])")


def _text(value: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(value))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def render(sheet: Sheet) -> str:
    blocks = [[f"- {_text(line)}" for line in sheet.heading]]
    for table in sheet.tables:
        rule = ("--:" if name in table.figures else "---" for name in table.head)
        rows = (_row(map(_text, row)) for row in table.rows)
        blocks.append([_row(map(_text, table.head)), _row(rule), *rows])
    blocks.append([f"- {_text(note)}" for note in sheet.notes])
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
