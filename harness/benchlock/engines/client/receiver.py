"""Takes an answer's bytes off a connection, and notes when each arrived."""

import asyncio
import socket
import struct
import time
from collections.abc import Callable
from typing import IO

import httptools

from benchlock.base import system
from benchlock.base.units import SECOND, size_text
from benchlock.engines.client.exchange import HELD_BYTES, Exchange

# Linux notes when a packet arrives, so a stamp holds none of the client's own delays.
HAS_KERNEL_STAMPS = system.is_linux()
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = 32
_READ_BYTES = 1 << 16
_EVENT_END = b"}\n"


def stamping(connection: socket.socket) -> socket.socket:
    if HAS_KERNEL_STAMPS:
        connection.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    return connection


class Receiver(asyncio.Protocol):
    """The event loop feeds it as a protocol, or it reads a plain socket by itself."""

    def __init__(self, exchange: Exchange, clock: Callable[[], int], spool: IO[bytes]) -> None:
        self._exchange, self._clock, self._spool = exchange, clock, spool
        self.on_body = exchange.body.extend
        self._parser = httptools.HttpResponseParser(self)
        self._framed, self._spooled_bytes = False, 0
        self.last_ns, self._first = 0, (0, 0)
        self.events = 0
        """Roughly, as none is parsed yet."""
        self.is_stamped = False
        """By the kernel. Some sandboxes take the option and give no stamps."""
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
        wall_ns, at_ns = time.time_ns(), self._clock()
        if stamp:
            seconds, nanoseconds = _TIMESPEC.unpack(stamp[0][2])
            age_ns = wall_ns - seconds * SECOND - nanoseconds
            # The wall clock may have been set since the packet came.
            if age_ns >= 0 and at_ns - age_ns >= self._exchange.sent_ns:
                at_ns, self.is_stamped = max(at_ns - age_ns, self.last_ns), True
        self._exchange.has_waited |= has_waited
        self._take(data, at_ns)

    def events_in(self, seconds: float) -> float:
        """At the pace since its first token."""
        first_ns, first = self._first
        return (self.events - first) * seconds * SECOND / max(1, self.last_ns - first_ns)

    def _take(self, data: bytes, at_ns: int) -> None:
        exchange = self._exchange
        self.last_ns = at_ns
        if self.events < 2:
            self._first = at_ns, self.events + data.count(_EVENT_END)
        self.events += data.count(_EVENT_END)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.end(f"the answer is not HTTP ({error})")
        held = len(exchange.body)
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
        self._exchange.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self._exchange.status >= 200:
            self.end(None)

    def connection_lost(self, exc: Exception | None) -> None:
        # Without a length or chunks, closing is how an answer ends.
        whole = self._exchange.status and not self._framed
        self.end(None if whole else "the connection was cut")

    def end(self, error: str | None) -> None:
        if not self.ended.done():
            self._exchange.error = error
            self.ended.set_result(None)

    def close(self) -> None:
        """The parser refers to its receiver, and no collection runs while requests do."""
        self.end(None)
        del self._parser
