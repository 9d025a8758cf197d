"""The harness, and the images' entry point.

It reads one line from stdin, an Order, and writes Events to stdout. When stdin closes, the host
has gone or has been interrupted, and the harness stops its engine and ends.
"""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress

from benchlock.measure.runner import Runner
from benchlock.spec import errors
from benchlock.spec.plan import Event, Order


def _tell(event: Event) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{event.model_dump_json()}\n".encode())


def _stop_with_host(main_thread: int) -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    signal.pthread_kill(main_thread, signal.SIGTERM)


def _run() -> Event:
    try:
        if not (line := sys.stdin.readline()).strip():
            raise errors.BadInputError(
                "This is benchlock's harness, and it got no plan. "
                "Start it with: benchlock run MANIFEST --image IMAGE"
            )
        order = Order.model_validate_json(line)
        threading.Thread(target=_stop_with_host, args=[threading.get_ident()], daemon=True).start()
        Runner(order, _tell).run()
    except KeyboardInterrupt:
        return Event(text="The harness was stopped.", exit_code=errors.INTERRUPTED)
    except (errors.BenchlockError, OSError) as error:
        known = errors.explain(error) if isinstance(error, OSError) else error
        return Event(text=str(known), exit_code=known.exit_code)
    except Exception:  # noqa: BLE001
        return Event(text=traceback.format_exc(), exit_code=errors.BUG)
    return Event(text="", exit_code=0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    last = _run()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _tell(last)
    sys.exit(last.exit_code)
