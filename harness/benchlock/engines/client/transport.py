"""Streamed HTTP requests under load. Bytes are stamped as they arrive and parsed afterwards."""

import asyncio
import errno
import gc
import itertools
import json
import socket
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import IO, Any
from urllib.parse import urlsplit

import uvloop

from benchlock.base import allowances
from benchlock.base.errors import LaunchError
from benchlock.base.limits import ANSWER_BYTES, SHORT_ANSWER_BYTES, TOKEN_BYTES
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.engines.adapter import Pace
from benchlock.engines.client.receiver import (
    HAS_KERNEL_STAMPS,
    Exchange,
    Readers,
    Receiver,
    stamping,
)
from benchlock.records.reasons import Code, CodedError

# A request with a due time connects this much earlier, so that a handshake is not in its latency.
CONNECT_AHEAD_NS = 100 * MILLISECOND
# The event loop wakes up to a millisecond late. The client polls for this last stretch.
AWAKE_NS = 1_200_000
# These are the client's faults, and must not count as a server's failed requests.
_OUT_OF_FILES = {
    errno.EMFILE: "its limit (`ulimit -n`) of {}",
    errno.ENFILE: "the system's limit (fs.file-max)",
}
MakeBody = Callable[[int], tuple[Mapping[str, Any], int]]
"""A function from a request's index to its body and token limit, called just before it is sent."""
Watch = Callable[[int, Exchange], None]
"""A function that gets the first failed exchange, and each turn that another follows, at once."""


def _most_bytes(request_bytes: int, tokens: int) -> int:
    """Return the size limit of an answer, which may repeat the prompt as text and as token ids."""
    return min(ANSWER_BYTES, SHORT_ANSWER_BYTES + 4 * request_bytes + tokens * TOKEN_BYTES)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Wire:
    """The measuring client for one server. It uses no proxy, which would enter every figure."""

    def __init__(
        self, url: str, headers: Mapping[str, str], timeout_s: float, clock: Callable[[], int]
    ) -> None:
        self._url = urlsplit(url)
        self.timeout_s = timeout_s
        self.clock = clock
        self.readers = Readers()
        fixed = {"Host": self._url.netloc, "Content-Type": "application/json"}
        headers = {**fixed, "Connection": "close", **headers}
        lines = {name.lower(): f"{name}: {value}\r\n" for name, value in headers.items()}
        self._head = "".join(lines.values())
        self.tls_name = self._url.hostname if self._url.scheme == "https" else None
        self.address = (self._url.hostname or "", self._url.port or (443 if self.tls_name else 80))
        # A name is looked up once, and stands for whichever of its addresses answers.
        with suppress(OSError), socket.create_connection(self.address, timeout_s) as connection:
            self.address = connection.getpeername()[:2]
        self.cpu_ns = 0
        """The CPU time that the latest requests cost while they were under way."""

    def post(
        self, route: str, count: int, make: MakeBody, pace: Pace, watch: Watch | None = None
    ) -> Iterator[Exchange]:
        """Send all the requests, and then yield one answer at a time, in the requests' order."""
        path = self._url.path + route
        head = f"POST {path} HTTP/1.1\r\n{self._head}Content-Length: ".encode()
        if lack := allowances.lack_of_files(pace.streams):
            raise CodedError(lack, Code.OPEN_FILES)
        exchanges = [Exchange(path) for _ in range(count)]
        # The kernel stamps no packet until a moment after some socket has asked it to.
        with tempfile.TemporaryFile() as spool, stamping(socket.socket()):
            self._run(_Repeat(self, head, make, pace, watch, exchanges, spool))
            exchanges.reverse()
            while exchanges:
                yield exchanges.pop().unspooled(spool)

    def _run(self, repeat: "_Repeat") -> None:
        gc.disable()  # A full collection would hold up every stream for tens of milliseconds.
        before_ns = time.thread_time_ns()
        try:
            uvloop.run(repeat.send())
        except* (LaunchError, OSError) as failures:
            raise failures.exceptions[0] from None
        finally:
            self.cpu_ns = time.thread_time_ns() - before_ns
            gc.enable()


@dataclass
class _Repeat:
    """The requests of one repeat while they are under way."""

    wire: Wire
    head: bytes
    make: MakeBody
    pace: Pace
    watch: Watch | None
    exchanges: list[Exchange]
    spool: IO[bytes]
    has_failed: bool = False

    async def send(self) -> None:
        pace = self.pace
        async with asyncio.TaskGroup() as group:
            if pace.offsets_ns is None:
                ends = itertools.accumulate(pace.turns or [1] * len(self.exchanges), initial=0)
                waiting = itertools.starmap(range, itertools.pairwise(ends))
                for _ in range(pace.streams):
                    group.create_task(self._stream(waiting))
                return
            start = self.wire.clock() + CONNECT_AHEAD_NS
            for number, offset in enumerate(pace.offsets_ns):
                await self._sleep_until(start + offset - CONNECT_AHEAD_NS)
                group.create_task(self._request(number, start + offset))

    async def _stream(self, waiting: Iterator[range]) -> None:
        """Send one whole conversation after another. A lone request counts as one turn."""
        ready_ns = self.wire.clock()
        for turns in waiting:
            for number in turns:
                if self.pace.pause_ns and number != turns[0]:
                    ready_ns += self.pace.pause_ns
                    await self._sleep_until(ready_ns - CONNECT_AHEAD_NS)
                is_awaited = bool(self.pace.on_answer) and number != turns[-1]
                ready_ns = await self._request(number, ready_ns, is_awaited)

    async def _sleep_until(self, instant: int, early_ns: int = 0) -> None:
        await asyncio.sleep(max(0, instant - early_ns - self.wire.clock()) / SECOND)

    async def _request(self, number: int, ready_ns: int, is_awaited: bool = False) -> int:
        """Send one request, and return the time at which its answer ended."""
        exchange = self.exchanges[number]
        body, exchange.token_limit = self.make(number)
        may_wait = self.pace.is_load and body.get("ignore_eos") is True
        payload = json.dumps(body).encode()
        exchange.ready_ns = exchange.sent_ns = ready_ns
        exchange.most_bytes = _most_bytes(len(payload), exchange.token_limit)
        request = b"%b%d\r\n\r\n%b" % (self.head, len(payload), payload)
        del body, payload
        receiver = Receiver(exchange, self.wire.clock, self.spool)
        timeout_s = self.wire.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                if HAS_KERNEL_STAMPS and not self.wire.tls_name:
                    await self._send_stamped(receiver, request, may_wait)
                else:
                    await self._send_plain(receiver, request)
        except TimeoutError:
            exchange.fatal = True
            message = f"the request stalled, or needs more than timeout_s = {timeout_s:g}"
            receiver.end(message, Code.TIMEOUT)
        except ConnectionRefusedError:
            receiver.end("the server refused the connection", Code.CONNECTION_REFUSED)
        except OSError as error:
            if error.errno in _OUT_OF_FILES:
                limit = _OUT_OF_FILES[error.errno].format(allowances.open_files())
                raise CodedError(
                    f"benchlock ran out of open files at {limit}, with one for each request "
                    "under way. Raise the limit, or lower the load",
                    Code.OPEN_FILES,
                ) from error
            cause = error.strerror or type(error).__name__
            receiver.end(f"the connection failed ({cause})", Code.CONNECTION_LOST)
        receiver.close()
        whole = not exchange.error and receiver.last_ns
        exchange.end_ns = max(exchange.sent_ns, receiver.last_ns if whole else self.wire.clock())
        failed = not whole or exchange.status != HTTPStatus.OK or b'"error":' in exchange.body
        exchange.spool(self.spool)
        if self.watch and (is_awaited or (failed and not self.has_failed)):
            self.has_failed |= failed
            self.watch(number, exchange.unspooled(self.spool))
        return exchange.end_ns

    async def _until_due(self, exchange: Exchange) -> None:
        while exchange.ready_ns > self.wire.clock():
            await self._sleep_until(exchange.ready_ns, AWAKE_NS)

    async def _send_stamped(self, receiver: Receiver, request: bytes, may_wait: bool) -> None:
        """Send the request over a plain socket, whose packets the kernel stamps."""
        exchange = receiver.exchange
        address = self.wire.address
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        with stamping(socket.socket(family)) as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await _connect(connection, address)
            await self._until_due(exchange)
            with self.wire.readers.reading(receiver, connection, may_wait):
                exchange.sent_ns = self.wire.clock()
                # A server may refuse a long request before all of it has come, and say why.
                with suppress(ConnectionError):
                    await asyncio.get_running_loop().sock_sendall(connection, request)
                await asyncio.shield(receiver.ended)

    async def _send_plain(self, receiver: Receiver, request: bytes) -> None:
        """Send the request through the event loop, as TLS and systems other than Linux need."""
        exchange = receiver.exchange
        name = self.wire.tls_name
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: receiver, *self.wire.address, ssl=_tls() if name else None, server_hostname=name
        )
        try:
            await self._until_due(exchange)
            exchange.sent_ns = self.wire.clock()
            transport.write(request)
            await asyncio.shield(receiver.ended)
        finally:
            transport.abort()


async def _connect(connection: socket.socket, address: tuple[str, int]) -> None:
    """Connect without yielding if possible, so that a request goes before the next connects."""
    connection.connect_ex(address)
    with suppress(OSError):
        connection.getpeername()
        return
    await asyncio.get_running_loop().sock_connect(connection, address)
