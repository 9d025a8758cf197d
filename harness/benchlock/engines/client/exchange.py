"""One request's answer as it came: its bytes and their times, kept on disk until they are read."""

import marshal
import os
from array import array
from dataclasses import dataclass, field
from typing import IO

from benchlock.base.limits import ANSWER_BYTES

# What a stream holds in memory. With 1,024 streams that is 16 MiB.
HELD_BYTES = 16 << 10


@dataclass(slots=True)
class Exchange:
    """On a connection of its own: a kept one may turn out dead, and no request is sent again."""

    most_bytes: int = ANSWER_BYTES
    ready_ns: int = 0
    """When it was due, or its stream became free."""
    sent_ns: int = 0
    end_ns: int = 0
    status: int = 0
    body: bytearray = field(default_factory=bytearray)
    stamps: "array[int]" = field(default_factory=lambda: array("q"))
    lengths: "array[int]" = field(default_factory=lambda: array("q"))
    """The whole body's length at each stamp."""
    error: str | None = None
    fatal: bool = False
    """It ran into a limit of time or size, as the next one would."""
    has_waited: bool = False
    """Chunks in its middle were read together, and have one stamp."""
    spooled: list[tuple[int, int]] = field(default_factory=list)
    """The offset and size of each earlier part."""

    def spool(self, file: IO[bytes]) -> None:
        part = marshal.dumps((self.body, self.stamps, self.lengths))
        self.spooled.append((file.tell(), len(part)))
        file.write(part)
        del self.body[:], self.stamps[:], self.lengths[:]

    def unspool(self, file: IO[bytes]) -> None:
        file.flush()
        for offset, size in self.spooled:
            body, stamps, lengths = marshal.loads(os.pread(file.fileno(), size, offset))
            self.body += body
            self.stamps.frombytes(stamps)
            self.lengths.frombytes(lengths)
