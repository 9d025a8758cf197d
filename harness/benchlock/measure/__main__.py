"""The entry point of the harness, natively and in the images.

It reads a HarnessRequest from stdin and writes Events to stdout. When stdin closes, the host has
gone or was interrupted, so the harness stops its engine and ends, unless it is detached.
With `--again`, it waits for another request after each, which saves a study a start in every round.
"""

import gc
import os
import queue
import signal
import sys
import threading
from contextlib import ExitStack, suppress

from benchlock.analysis.stats.estimates import student
from benchlock.base import allowances, errors, system
from benchlock.measure.runner import Runner
from benchlock.records.plan import Event, HarnessRequest

_DONE = Event(text="", exit_code=0)


def _tell(event: Event) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{event.model_dump_json()}\n".encode())


def _listen(requests: queue.SimpleQueue[bytes], main_thread: int) -> None:
    """Pass on the host's further requests, and stop the harness when the host has gone."""
    with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
        for line in lines:
            requests.put(line)
    signal.pthread_kill(main_thread, signal.SIGTERM)


def _measure(request: HarnessRequest) -> None:
    waiting = Event(text="Waiting for another benchmark or build on the machine to end")
    with ExitStack() as locks:
        # The second lock keeps out the harness of a killed run, which may still be stopping.
        for folder in filter(None, (request.machine_lock, request.folder / "logs")):
            locks.enter_context(system.held(folder, lambda: _tell(waiting)))
        Runner(request, _tell).run()


def _run() -> Event:
    try:
        # The host may still be planning, so the slow parts of a first figure are loaded now.
        HarnessRequest.model_rebuild()
        if "--load-scipy" in sys.argv:
            student(1)
        if not (line := sys.stdin.readline()).strip():
            raise errors.BadInputError(
                "This is benchlock's harness, and it got no plan. "
                "Start it with: benchlock run MANIFEST --image IMAGE"
            )
        request = HarnessRequest.model_validate_json(line)
        requests = queue.SimpleQueue[bytes]()
        if not request.detached:
            arguments = requests, threading.get_ident()
            threading.Thread(target=_listen, args=arguments, daemon=True).start()
        # Engines inherit the limit, and they too need a file for each stream.
        allowances.raise_open_files()
        _measure(request)
        while "--again" in sys.argv:
            _tell(_DONE)
            _measure(HarnessRequest.model_validate_json(requests.get()))
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001
        code, text = errors.ending_of(error)
        return Event(text=text, exit_code=code)
    return _DONE


def interrupt_on_sigterm() -> None:
    """Turn SIGTERM into SIGINT, which asyncio makes a cancellation while requests are under way.

    uvloop takes an exception in a read for a cut connection, and would lose a KeyboardInterrupt.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


if __name__ == "__main__":
    # NumPy and SciPy would each start threads that spin beside the engine. No engine inherits this.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    interrupt_on_sigterm()
    last = _run()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _tell(last)
    # The host waits for this process to end, which a last collection would only delay.
    gc.freeze()
    sys.exit(last.exit_code)
