"""Running the hosts of a fleet at once, in separate processes so that none can stop another."""

import logging
import multiprocessing
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from benchlock.base import errors, meter
from benchlock.base.errors import BenchlockError, MissingRequirementError
from benchlock.engines.process import on_parents_death

log = logging.getLogger("benchlock")
T = TypeVar("T")


def _work(name: str, task: Callable[[], object], pipe: Connection) -> None:
    # If the parent is killed, this process dies too, and a remote run goes on by itself.
    on_parents_death(signal.SIGKILL)
    # An interruption comes once, from the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def add_host_name(record: logging.LogRecord) -> bool:
        record.msg = f"{name}: {record.getMessage()}"
        record.args = ()
        for key in meter.LINE:
            vars(record).pop(key, None)
        return True

    meter.ticks.handlers.clear()
    for handler in log.handlers:
        handler.addFilter(add_host_name)
    try:
        pipe.send(task())
    except KeyboardInterrupt:
        return
    except Exception as error:  # noqa: BLE001
        failure = errors.error_for(*errors.ending_of(error))
        log.error("%s", failure)
        pipe.send(failure)


def call_all(tasks: Mapping[str, Callable[[], T]]) -> dict[str, T | BenchlockError]:
    """Return what each task returns, or the error with which it ends, by the host's name."""
    context = multiprocessing.get_context("fork")
    processes = []
    waiting: dict[Any, str] = {}
    endings: dict[str, T | BenchlockError] = {}
    try:
        for name, task in tasks.items():
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=_work, args=(name, task, theirs)))
            processes[-1].start()
            theirs.close()
            waiting[ours] = name
            endings[name] = MissingRequirementError(f"The process for {name} was killed.")
        while waiting:
            ready: list[Any] = wait(waiting)
            for pipe in ready:
                name = waiting.pop(pipe)
                with suppress(EOFError):
                    endings[name] = pipe.recv()
    except KeyboardInterrupt:
        for process in processes:
            process.terminate()
        raise
    finally:
        for process in processes:
            process.join()
    return endings
