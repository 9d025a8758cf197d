"""Streamed HTTP requests under load. Bytes are stamped as they arrive, and read afterwards."""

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
from typing import IO, Any
from urllib.parse import urlsplit

import uvloop

from benchlock.base import allowances
from benchlock.base.errors import LaunchError
from benchlock.base.limits import ANSWER_BYTES, SHORT_ANSWER_BYTES, TOKEN_BYTES
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.engines.adapter import Pace
from benchlock.engines.client.exchange import Exchange
from benchlock.engines.client.readers import Readers
from benchlock.engines.client.receiver import HAS_KERNEL_STAMPS, Receiver, stamping
from benchlock.records.reasons import OPEN_FILES

# A request with a due time connects this much earlier, so that a handshake is not in its latency.
CONNECT_AHEAD_NS = 100 * MILLISECOND
# The event loop wakes up to a millisecond late. This last stretch is waited out awake.
AWAKE_NS = 1_200_000
REFUSED = "no connection (Connection refused)"
# These are the client's faults, and must not count as a server's failed requests.
_OUT_OF_FILES = {
    errno.EMFILE: "its limit (`ulimit -n`) of {}",
    errno.ENFILE: "the system's limit (fs.file-max)",
}
MakeBody = Callable[[int], tuple[Mapping[str, Any], int]]
"""A request's body and its limit of tokens, by its number. Each is made just before it is sent."""


def _most_bytes(request_bytes: int, tokens: int) -> int:
    """A server may repeat the prompt, as text and as token ids."""
    return min(ANSWER_BYTES, SHORT_ANSWER_BYTES + 4 * request_bytes + tokens * TOKEN_BYTES)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Wire:
    """The way to one server. No proxy is used: it would be part of every figure."""

    def __init__(
        self, url: str, headers: Mapping[str, str], timeout_s: float, clock: Callable[[], int]
    ) -> None:
        self._url, self.timeout_s, self.clock = urlsplit(url), timeout_s, clock
        own = {"Host": self._url.netloc, "Content-Type": "application/json", "Connection": "close"}
        lines = {name.lower(): f"{name}: {value}\r\n" for name, value in {**own, **headers}.items()}
        self._head = "".join(lines.values())
        self.tls_name = self._url.hostname if self._url.scheme == "https" else None
        self.address = (self._url.hostname or "", self._url.port or (443 if self.tls_name else 80))
        # A name is looked up once, and stands for whichever of its addresses answers.
        with suppress(OSError), socket.create_connection(self.address, timeout_s) as connection:
            self.address = connection.getpeername()[:2]
        self.cpu_ns = 0
        """What the latest requests cost while they were under way."""

    def post(self, route: str, count: int, make: MakeBody, pace: Pace) -> Iterator[Exchange]:
        """Sends them all, and then gives one answer at a time, in the order of the requests."""
        head = f"POST {self._url.path}{route} HTTP/1.1\r\n{self._head}Content-Length: ".encode()
        if lack := allowances.lack_of_files(pace.streams):
            raise LaunchError(lack)
        exchanges = [Exchange() for _ in range(count)]
        # The kernel stamps no packet until a moment after some socket has asked it to.
        with tempfile.TemporaryFile() as spool, stamping(socket.socket()):
            self._run(_Repeat(self, head, make, exchanges, spool), pace)
            exchanges.reverse()
            while exchanges:
                (exchange := exchanges.pop()).unspool(spool)
                yield exchange

    def _run(self, repeat: "_Repeat", pace: Pace) -> None:
        gc.disable()  # a full collection would hold up every stream for tens of milliseconds
        before_ns = time.thread_time_ns()
        try:
            uvloop.run(repeat.send(pace))
        except* (LaunchError, OSError) as failures:
            raise failures.exceptions[0] from None
        finally:
            self.cpu_ns = time.thread_time_ns() - before_ns
            gc.enable()


@dataclass
class _Repeat:
    wire: Wire
    head: bytes
    make: MakeBody
    exchanges: list[Exchange]
    spool: IO[bytes]
    readers: Readers | None = None

    async def send(self, pace: Pace) -> None:
        if HAS_KERNEL_STAMPS and not self.wire.tls_name:
            self.readers = Readers(pace.is_load)
        async with asyncio.TaskGroup() as group:
            if pace.offsets_ns is None:
                ends = itertools.accumulate(pace.turns or [1] * len(self.exchanges), initial=0)
                waiting = itertools.starmap(range, itertools.pairwise(ends))
                for _ in range(pace.streams):
                    group.create_task(self._stream(waiting, pace.pause_ns))
                return
            start = self.wire.clock() + CONNECT_AHEAD_NS
            for number, offset in enumerate(pace.offsets_ns):
                await self._sleep_until(start + offset - CONNECT_AHEAD_NS)
                group.create_task(self._one(number, start + offset))

    async def _stream(self, waiting: Iterator[range], pause_ns: int) -> None:
        """It takes a whole conversation at a time. A lone request is one of one turn."""
        ready_ns = self.wire.clock()
        for turns in waiting:
            for number in turns:
                if pause_ns and number != turns[0]:
                    ready_ns += pause_ns
                    await self._sleep_until(ready_ns - CONNECT_AHEAD_NS)
                ready_ns = await self._one(number, ready_ns)

    async def _sleep_until(self, instant: int, early_ns: int = 0) -> None:
        await asyncio.sleep(max(0, instant - early_ns - self.wire.clock()) / SECOND)

    async def _one(self, number: int, ready_ns: int) -> int:
        """When it ended."""
        exchange, (body, tokens) = self.exchanges[number], self.make(number)
        payload = json.dumps(body).encode()
        exchange.ready_ns = exchange.sent_ns = ready_ns
        exchange.most_bytes = _most_bytes(len(payload), tokens)
        request = b"%b%d\r\n\r\n%b" % (self.head, len(payload), payload)
        del body, payload
        receiver, timeout_s = Receiver(exchange, self.wire.clock, self.spool), self.wire.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                if self.readers:
                    await self._stamped(exchange, receiver, request, tokens)
                else:
                    await self._plain(exchange, receiver, request)
        except TimeoutError:
            exchange.fatal = True
            receiver.end(f"the request stalled, or needs more than timeout_s = {timeout_s:g}")
        except ConnectionRefusedError:
            receiver.end(REFUSED)
        except OSError as error:
            if error.errno in _OUT_OF_FILES:
                limit = _OUT_OF_FILES[error.errno].format(allowances.open_files())
                raise LaunchError(
                    f"benchlock ran out of {OPEN_FILES} at {limit}, with one for each request "
                    "under way. Raise the limit, or lower the load"
                ) from error
            receiver.end(f"no connection ({error.strerror or type(error).__name__})")
        receiver.close()
        whole = not exchange.error and receiver.last_ns
        exchange.end_ns = max(exchange.sent_ns, receiver.last_ns if whole else self.wire.clock())
        exchange.spool(self.spool)
        return exchange.end_ns

    async def _until_due(self, exchange: Exchange) -> None:
        while exchange.ready_ns > self.wire.clock():
            await self._sleep_until(exchange.ready_ns, AWAKE_NS)

    async def _stamped(
        self, exchange: Exchange, receiver: Receiver, request: bytes, tokens: int
    ) -> None:
        assert self.readers
        loop, address = asyncio.get_running_loop(), self.wire.address
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        with stamping(socket.socket(family)) as own:
            own.setblocking(False)
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await _connect(own, address)
            await self._until_due(exchange)
            with self.readers.reading(receiver, own, tokens):
                exchange.sent_ns = self.wire.clock()
                # A server may refuse a long request before it has all come, and say why.
                with suppress(ConnectionError):
                    await loop.sock_sendall(own, request)
                await asyncio.shield(receiver.ended)

    async def _plain(self, exchange: Exchange, receiver: Receiver, request: bytes) -> None:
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
    """On loopback it is done at once, and the request then goes before the next one connects."""
    connection.connect_ex(address)
    with suppress(OSError):
        connection.getpeername()
        return
    await asyncio.get_running_loop().sock_connect(connection, address)
