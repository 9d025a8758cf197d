"""When sockets are read: each as its bytes come, or under load many at a time.

Waking for every chunk is most of a client's work. The kernel stamps a packet when it arrives, so
reading it a little later changes no time. But chunks that wait together share the last one's
stamp. So the start of an answer, which gives its TTFT, is always read at once.
"""

import asyncio
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchlock.engines.client.receiver import Receiver, both_clocks

# With fewer streams, the client has time to spare.
MANY_STREAMS = 32
# The headers, a chat's role, and the first tokens.
FIRST_READS = 5
TICK_S = 0.002


class Readers:
    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock, self._loop = clock, asyncio.get_running_loop()
        self._poller = select.epoll()
        self._polled: dict[int, tuple[Receiver, socket.socket]] = {}
        self._streams, self._is_ticking = 0, False

    @contextmanager
    def reading(self, receiver: Receiver, connection: socket.socket) -> Iterator[None]:
        number = connection.fileno()
        self._streams += 1
        self._loop.add_reader(number, self._at_once, receiver, connection)
        try:
            yield
        finally:
            self._streams -= 1
            if self._polled.pop(number, None):
                self._poller.unregister(number)
            else:
                self._loop.remove_reader(number)

    def _at_once(self, receiver: Receiver, connection: socket.socket) -> None:
        receiver.read_now(connection)
        if self._streams >= MANY_STREAMS and receiver.reads >= FIRST_READS and receiver.is_stamped:
            self._loop.remove_reader(number := connection.fileno())
            self._poller.register(number, select.EPOLLIN)
            self._polled[number] = receiver, connection
            if not self._is_ticking:
                self._tick()

    def _tick(self) -> None:
        self._is_ticking = bool(self._polled)
        if not self._is_ticking:
            return
        self._loop.call_later(TICK_S, self._tick)
        ready = self._poller.poll(0)
        now_ns, wall_ns = both_clocks(self._clock)
        for number, _ in ready:
            receiver, connection = self._polled[number]
            receiver.read(connection, now_ns, wall_ns)

    def close(self) -> None:
        self._poller.close()
