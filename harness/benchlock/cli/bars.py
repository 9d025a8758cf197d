"""Messages on a terminal, above a bar with the time left."""

import logging

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from benchlock.base.meter import Tick
from benchlock.report.layout import printable

# Launches and compiles advance unevenly, so the time left is estimated from all progress so far.
PACE_OVER_S = 24 * 3600


class Bars(logging.Handler):
    """A log handler that prints messages above a progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False)
        self._shown: tuple[tuple[str, bool], Progress] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "tick"):
            self._draw(record.tick)
        elif not hasattr(record, "instead_of_bar"):
            self._console.print(Text(self.format(record)), soft_wrap=True)

    def _draw(self, tick: Tick | None) -> None:
        key = (tick.what, tick.total is None) if tick else None
        if self._shown and self._shown[0] != key:
            self._shown[1].stop()
            self._shown = None
        if not tick or not key:
            return
        if not self._shown:
            time_left = [] if tick.total is None else [TimeRemainingColumn(), TextColumn("left")]
            bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
                *time_left,
                console=self._console,
                transient=True,
                speed_estimate_period=PACE_OVER_S,
                # Drawing must not take the CPU from what is measured.
                refresh_per_second=1,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            bar.add_task(printable(tick.what)[:40], completed=tick.done, total=tick.total)
            bar.start()
            self._shown = key, bar
        bar = self._shown[1]
        bar.update(bar.task_ids[0], completed=tick.done, total=tick.total)
