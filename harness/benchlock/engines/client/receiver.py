"""Reading the bytes of answers from their connections, with the time at which each arrived."""

import asyncio
import marshal
import os
import socket
import struct
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Self

import httptools

from benchlock.base import system
from benchlock.base.limits import ANSWER_BYTES
from benchlock.base.units import SECOND, size_text
from benchlock.records.reasons import Code

# A stream holds this much in memory. With 1,024 streams that is 16 MiB.
HELD_BYTES = 16 << 10
# Linux notes when a packet arrives, so a stamp holds none of the client's own delays.
HAS_KERNEL_STAMPS = system.is_linux()
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = 32
_READ_BYTES = 1 << 16
_EVENT_END = b"}\n"
# With fewer streams, the client has time to read every chunk as it comes.
MANY_STREAMS = 32
# This many events hold a chat's role and its first tokens.
FIRST_EVENTS = 4
# A waiting stream is read when half of its remaining events have come, until this many remain.
LAST_EVENTS = 8
# It is also read after the time of this many events, in case the answer has ended early.
WAIT_EVENTS = 32
SHORTEST_WAIT_S = 0.05
_MOST_WAKE_BYTES = 1 << 15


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
    """Whether the request ran into a limit of time or size, as the next one would."""
    has_waited: bool = False
    """Whether chunks in the middle of the answer were read together, and so share one stamp."""
    ended_unread: bool = False
    """Whether the answer's last chunks were also read together."""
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


def stamping(connection: socket.socket) -> socket.socket:
    """Ask the kernel for the arrival time of each packet on a socket, and return the socket."""
    if HAS_KERNEL_STAMPS:
        connection.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    return connection


class Receiver(asyncio.Protocol):
    """The reader of one answer. The event loop feeds it, or it reads a plain socket itself."""

    def __init__(self, exchange: Exchange, clock: Callable[[], int], spool: IO[bytes]) -> None:
        self.exchange = exchange
        self._clock = clock
        self._spool = spool
        self.on_body = exchange.body.extend
        self._parser = httptools.HttpResponseParser(self)
        self._framed = False
        self._spooled_bytes = 0
        self._first = (0, 0, 0)
        self.last_ns = 0
        self.events = 0
        """The approximate number of events so far. None of them is parsed yet."""
        self.is_stamped = False
        """Whether the kernel stamps packets. Some sandboxes accept the option and give none."""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self._take(data, self._clock())

    def read(self, connection: socket.socket, has_waited: bool = False) -> None:
        try:
            data, stamp, _, _ = connection.recvmsg(_READ_BYTES, _STAMP_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self.connection_lost(error)
            return
        if not data:
            self.connection_lost(None)
            return
        # In this order, a delay between the two makes a stamp later and never earlier.
        wall_ns = time.time_ns()
        at_ns = self._clock()
        if stamp:
            seconds, nanoseconds = _TIMESPEC.unpack(stamp[0][2])
            age_ns = wall_ns - seconds * SECOND - nanoseconds
            # The wall clock may have been set since the packet came.
            if age_ns >= 0 and at_ns - age_ns >= self.exchange.sent_ns:
                at_ns = max(at_ns - age_ns, self.last_ns)
                self.is_stamped = True
        self.exchange.has_waited |= has_waited
        self._take(data, at_ns)

    def pace(self) -> tuple[float, float]:
        """Return the mean seconds and bytes of an event, since the first token."""
        first_ns, first_events, first_bytes = self._first
        events = max(1, self.events - first_events)
        size = self._spooled_bytes + len(self.exchange.body) - first_bytes
        return (self.last_ns - first_ns) / SECOND / events, size / events

    def _take(self, data: bytes, at_ns: int) -> None:
        exchange = self.exchange
        self.last_ns = at_ns
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.end(f"the answer is not HTTP ({error})")
        held = len(exchange.body)
        is_first = self.events < 2
        self.events += data.count(_EVENT_END)
        if is_first:
            self._first = at_ns, self.events, self._spooled_bytes + held
        exchange.stamps.append(at_ns)
        exchange.lengths.append(self._spooled_bytes + held)
        if held > HELD_BYTES:
            exchange.spool(self._spool)
            self._spooled_bytes += held
            if self._spooled_bytes > exchange.most_bytes and not self.ended.done():
                exchange.fatal = True
                limit = size_text(exchange.most_bytes)
                self.end(f"the answer does not end: it passed {limit}, the limit for so few tokens")

    def on_header(self, name: bytes, _value: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.exchange.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self.exchange.status >= 200:
            self.end(None)

    def connection_lost(self, exc: Exception | None) -> None:
        # Without a length or chunks, closing is how an answer ends.
        whole = self.exchange.status and not self._framed
        self.end(None if whole else "the connection was cut", Code.CONNECTION_LOST)

    def end(self, error: str | None, code: str = Code.OTHER) -> None:
        if not self.ended.done():
            self.exchange.error = error
            self.exchange.error_code = code
            self.ended.set_result(None)

    def close(self) -> None:
        """Break the cycle with the parser, since no garbage is collected during a repeat."""
        self.end(None)
        del self._parser


@dataclass(slots=True)
class _Stream:
    receiver: Receiver
    connection: socket.socket
    may_wait: bool
    timer: asyncio.TimerHandle | None = None


class Readers:
    """The schedule on which sockets are read: chunk by chunk, or under load in batches.

    Waking for every chunk is most of a client's work. The kernel stamps a packet when it arrives,
    but chunks that wait together share the last one's stamp. Under load the figures rest on the
    first token and the last, so only the middle of an answer is left to wait, and only if the
    answer is expected to run to its limit. A low-water mark ends each wait, so a server that speeds
    up cannot reach the end unseen.
    """

    def __init__(self) -> None:
        self._streams = 0
        self._ends_are_predictable = True

    @contextmanager
    def reading(
        self, receiver: Receiver, connection: socket.socket, may_wait: bool
    ) -> Iterator[None]:
        stream = _Stream(receiver, connection, may_wait)
        loop = asyncio.get_running_loop()
        self._streams += 1
        loop.add_reader(connection.fileno(), self._on_readable, stream)
        try:
            yield
        finally:
            self._streams -= 1
            loop.remove_reader(connection.fileno())
            if stream.timer:
                stream.timer.cancel()
                if receiver.events < receiver.exchange.token_limit:
                    receiver.exchange.ended_unread = True
                    self._ends_are_predictable = False

    def _on_readable(self, stream: _Stream) -> None:
        receiver = stream.receiver
        receiver.read(stream.connection, has_waited=stream.timer is not None)
        if not stream.may_wait or receiver.ended.done():
            return
        has_begun = receiver.is_stamped and receiver.events > FIRST_EVENTS
        if stream.timer or (has_begun and self._streams >= MANY_STREAMS):
            self._wait(stream)

    def _wait(self, stream: _Stream) -> None:
        """Let the stream wait if its end is still far away, or else read each chunk from now on."""
        receiver = stream.receiver
        if stream.timer:
            stream.timer.cancel()
        stream.timer = None
        remaining = receiver.exchange.token_limit - receiver.events
        stream.may_wait = remaining > LAST_EVENTS and self._ends_are_predictable
        wake_bytes = 1
        if stream.may_wait:
            event_s, event_bytes = receiver.pace()
            wake_bytes = max(1, min(_MOST_WAKE_BYTES, int(event_bytes * remaining / 2)))
            wait_s = max(SHORTEST_WAIT_S, WAIT_EVENTS * event_s)
            stream.timer = asyncio.get_running_loop().call_later(wait_s, self._on_readable, stream)
        stream.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wake_bytes)
