"""Rendering a sheet for the terminal or as Markdown."""

import io
import re
import shutil
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from benchlock.report import layout
from benchlock.report.layout import Answer, Sheet, printable, shareable

# Longer tables than this are laid out without rich, which takes a millisecond a row.
_MOST_WRAPPED_ROWS = 300
# An underscore inside a word starts no emphasis, and names such as Q4_K_M are easier to read bare.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_])")


def _plain_table(table: layout.Table) -> Iterator[str]:
    rows = [table.head, *([printable(value) for value in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if name in table.figures else str.ljust for name in table.head]
    for row in ([], *rows):
        cells = zip(pads, row, widths, strict=False)
        yield "  ".join(pad(value, width) for pad, value, width in cells) + "\n"


def for_terminal(sheet: Sheet) -> str:
    text = io.StringIO()
    console = Console(file=text, width=shutil.get_terminal_size().columns, color_system=None)
    for line in sheet.heading:
        console.print(Text(printable(line)))
    for answer in sheet.answers:
        console.print("", Text(printable(answer.headline)), sep="\n")
        for line in answer.details:
            console.print(Padding.indent(Text(printable(line)), 2))
        for line in answer.command:
            console.print(Text(f"    {printable(line)}"), soft_wrap=True)
    for table in sheet.tables:
        if len(table.rows) > _MOST_WRAPPED_ROWS:
            text.writelines(_plain_table(table))
            continue
        columns = [
            Column(name, justify="right", no_wrap=True)
            if name in table.figures
            else Column(name, overflow="fold", no_wrap=name in ("status", "verdict"))
            for name in table.head
        ]
        grid = Table(
            *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for row in table.rows:
            grid.add_row(*(Text(printable(value)) for value in row))
        console.print("", grid)
    for paragraph in filter(None, (sheet.notes, sheet.closing)):
        console.print()
        for line in paragraph:
            # A long URL could no longer be opened if rich wrapped it.
            is_unbreakable = paragraph is sheet.closing and "://" in line
            console.print(Text(printable(line)), soft_wrap=is_unbreakable)
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def escape_markdown(value: str) -> str:
    """Escape a value so that Markdown shows it as it is."""
    return _MARKUP.sub(r"\\\g<0>", shareable(value))


def _markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown_table(content: layout.Table) -> list[str]:
    rule = ("--:" if name in content.figures else "---" for name in content.head)
    rows = (_markdown_row(map(escape_markdown, row)) for row in content.rows)
    return [_markdown_row(map(escape_markdown, content.head)), _markdown_row(rule), *rows]


def _bullets(lines: Iterable[str]) -> list[str]:
    return [f"- {escape_markdown(line)}" for line in lines]


def _answer_blocks(answer: Answer) -> Iterator[list[str]]:
    yield [f"**{escape_markdown(answer.headline)}**"]
    yield _bullets(answer.details)
    if lines := list(map(shareable, answer.command)):
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", "".join(lines))))
        yield [fence, *lines, fence]


def as_markdown(sheet: Sheet) -> str:
    blocks = [
        _bullets(sheet.heading),
        *(block for answer in sheet.answers for block in _answer_blocks(answer)),
        *map(markdown_table, sheet.tables),
        _bullets(sheet.notes),
        list(map(escape_markdown, sheet.closing[:1])),
        _bullets(sheet.closing[1:]),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
