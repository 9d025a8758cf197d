"""The bytes of one answer and their arrival times, kept on disk until they are parsed."""

import marshal
import os
from array import array
from dataclasses import dataclass, field, replace
from typing import IO, Self

from benchlock.base.limits import ANSWER_BYTES
from benchlock.records.reasons import Code

# A stream holds this much in memory. With 1,024 streams that is 16 MiB.
HELD_BYTES = 16 << 10


@dataclass(slots=True)
class Exchange:
    """One request and its answer.

    Each has its own connection, because a reused one may turn out dead and nothing is sent twice.
    """

    path: str = ""
    token_limit: int = 0

    most_bytes: int = ANSWER_BYTES
    ready_ns: int = 0
    """The time at which the request was due, or at which its stream became free."""
    sent_ns: int = 0
    end_ns: int = 0
    status: int = 0
    body: bytearray = field(default_factory=bytearray)
    stamps: "array[int]" = field(default_factory=lambda: array("q"))
    lengths: "array[int]" = field(default_factory=lambda: array("q"))
    """The whole body's length at each stamp."""
    error: str | None = None
    error_code: str = Code.OTHER
    fatal: bool = False
    """Whether it ran into a limit of time or size, as the next request would."""
    has_waited: bool = False
    """Whether chunks in its middle were read together, so that they share one stamp."""
    ended_unread: bool = False
    """Whether that also happened to its last chunks."""
    spooled: list[tuple[int, int]] = field(default_factory=list)
    """The offset and size of each part that has been written to disk."""

    def spool(self, file: IO[bytes]) -> None:
        part = marshal.dumps((self.body, self.stamps, self.lengths))
        self.spooled.append((file.tell(), len(part)))
        file.write(part)
        del self.body[:], self.stamps[:], self.lengths[:]

    def unspooled(self, file: IO[bytes]) -> Self:
        """Return a copy that has the whole answer in memory."""
        file.flush()
        whole = replace(self, body=bytearray(), stamps=array("q"), lengths=array("q"))
        for offset, size in self.spooled:
            body, stamps, lengths = marshal.loads(os.pread(file.fileno(), size, offset))
            whole.body += body
            whole.stamps.frombytes(stamps)
            whole.lengths.frombytes(lengths)
        return whole
