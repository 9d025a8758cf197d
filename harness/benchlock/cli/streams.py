"""Standard output and error, whose reader may go away without ending the command."""

import io
import os
import sys
from typing import Any


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            # The programs that are started from now on inherit the discarding descriptor.
            _discard(self.fileno())
            return super().write(data)


def _discard(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def _opened(descriptor: int, encoding: str | None) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_Pipe(descriptor, "w", closefd=False))
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)


def outlive_readers() -> None:
    """Drop the output once a reader such as `head` has gone, and let the command finish."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        if stream is None:  # The shell has closed this stream.
            _discard(descriptor)
    # Tables and JSON are pasted and piped elsewhere, whatever the locale here.
    sys.stdout, sys.stderr = _opened(1, "utf-8"), _opened(2, None)
