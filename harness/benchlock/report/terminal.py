"""A sheet for the terminal."""

import io
import shutil

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from benchlock.report.layout import Sheet, printable


def render(sheet: Sheet) -> str:
    text = io.StringIO()
    console = Console(file=text, width=shutil.get_terminal_size().columns, color_system=None)
    for line in sheet.heading:
        console.print(Text(printable(line)))
    for table in sheet.tables:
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
    if sheet.notes:
        console.print()
    for note in sheet.notes:
        console.print(Text(printable(note)))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())
