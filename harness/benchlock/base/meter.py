"""Report the progress of a download, a build or a run, as a bar on a terminal or else as lines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Only the handler that draws progress bars gets this logger's records.
ticks = logging.getLogger("benchlock.meter")
ticks.propagate = False
# Pass this as `extra` with a log line that only repeats what the bar shows.
LINE = {"instead_of_bar": True}


@dataclass(frozen=True)
class Tick:
    what: str
    done: int = 0
    total: int | None = None


def tick(what: str, done: int = 0, total: int | None = None) -> None:
    ticks.info("", extra={"tick": Tick(what, done, total)})


@contextmanager
def ending() -> Iterator[None]:
    """Remove the progress bar when the block ends."""
    try:
        yield
    finally:
        ticks.info("", extra={"tick": None})
