"""Takes an answer's bytes off a connection, and notes when each arrived."""

import asyncio
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import IO

import httptools

from benchlock.base.units import SECOND, size_text
from benchlock.engines.client.exchange import HELD_BYTES, Exchange

# Linux notes when a packet arrives, so a stamp holds none of the client's own delays.
HAS_KERNEL_STAMPS = sys.platform == "linux"
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = 32
_READ_BYTES = 1 << 16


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
        self.reads = self.last_ns = 0
        self.is_stamped = False
        """By the kernel. Some sandboxes take the option and give no stamps."""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self._take(data, self._clock())

    def read(self, connection: socket.socket, now_ns: int, wall_ns: int) -> None:
        """The two times are those of one recent instant, by our clock and by the kernel's."""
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
        if stamp:
            seconds, nanoseconds = _TIMESPEC.unpack(stamp[0][2])
            at_ns = seconds * SECOND + nanoseconds - wall_ns + now_ns
            # The wall clock may have been set since the packet came.
            if self.last_ns <= at_ns and (at_ns <= now_ns or at_ns <= self._clock()):
                self.is_stamped = True
                self._take(data, at_ns)
                return
        self._take(data, self._clock())

    def read_now(self, connection: socket.socket) -> None:
        self.read(connection, *both_clocks(self._clock))

    def _take(self, data: bytes, at_ns: int) -> None:
        exchange = self._exchange
        self.last_ns = at_ns
        self.reads += 1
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


def both_clocks(clock: Callable[[], int]) -> tuple[int, int]:
    """One instant by `clock` and by the wall clock, with no thread switch between the two."""
    for _ in range(10):
        before, wall_ns, now_ns = clock(), time.time_ns(), clock()
        if now_ns - before < 50_000:
            break
    return now_ns, wall_ns
