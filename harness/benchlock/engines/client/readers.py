"""When sockets are read: as their bytes come, or under load several chunks at a time.

Waking for every chunk is most of a client's work. The kernel stamps a packet when it arrives, but
chunks that wait together share the last one's stamp. Under load the figures rest on the first
token and the last, so only the middle of an answer is left to wait.
"""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchlock.engines.client.receiver import Receiver

# With fewer streams, the client has time to spare.
MANY_STREAMS = 32
# A chat's role, and its first tokens.
FIRST_EVENTS = 4
WAIT_S = 0.05
# The end is read as it comes from so many waits before it, at the answer's pace.
LAST_WAITS = 2


@dataclass(slots=True)
class _Stream:
    receiver: Receiver
    connection: socket.socket
    tokens: int
    may_wait: bool
    timer: asyncio.TimerHandle | None = None


class Readers:
    def __init__(self, is_load: bool) -> None:
        self._loop, self._is_load, self._streams = asyncio.get_running_loop(), is_load, 0

    @contextmanager
    def reading(self, receiver: Receiver, connection: socket.socket, tokens: int) -> Iterator[None]:
        stream = _Stream(receiver, connection, tokens, self._is_load)
        self._streams += 1
        self._loop.add_reader(connection.fileno(), self._at_once, stream)
        try:
            yield
        finally:
            self._streams -= 1
            self._loop.remove_reader(connection.fileno())
            if stream.timer:
                stream.timer.cancel()

    def _at_once(self, stream: _Stream) -> None:
        receiver = stream.receiver
        receiver.read(stream.connection)
        is_begun = receiver.is_stamped and receiver.events > FIRST_EVENTS
        if stream.may_wait and is_begun and self._streams >= MANY_STREAMS:
            self._loop.remove_reader(stream.connection.fileno())
            self._wait(stream)

    def _later(self, stream: _Stream) -> None:
        stream.receiver.read(stream.connection, has_waited=True)
        self._wait(stream)

    def _wait(self, stream: _Stream) -> None:
        receiver = stream.receiver
        soon = LAST_WAITS * (receiver.events_in(WAIT_S) + 1)
        # Slow chunks come one to a wait anyway.
        if soon > 2 * LAST_WAITS and receiver.events + soon < stream.tokens:
            stream.timer = self._loop.call_later(WAIT_S, self._later, stream)
        else:
            stream.may_wait = False
            self._loop.add_reader(stream.connection.fileno(), self._at_once, stream)
