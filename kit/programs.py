"""The kit's child processes. They write to a log, and none outlives a stop."""

import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from benchlock.base.errors import MissingRequirementError
from benchlock.engines.process import on_parents_death

Words = Sequence[str | Path]
# benchlock gives an engine 10 s to end.
GRACE_S = 15
REPORT_EVERY_S = 30
POLL_S = 0.2
# Signal handlers only set this event, because Python drops exceptions raised during a fork.
stop = threading.Event()


class StoppedError(Exception):
    """The time is up, or a signal came."""


def heed_stop() -> None:
    if stop.is_set():
        raise StoppedError


@contextmanager
def started(
    words: Words, log: Path, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    heed_stop()
    with log.open("a", encoding="utf-8") as file:
        print("$", shlex.join(map(str, words)), file=file, flush=True)
        process = subprocess.Popen(
            words,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
            preexec_fn=lambda: on_parents_death(signal.SIGTERM),  # noqa: PLW1509
        )
    try:
        yield process
    finally:
        for sent in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, sent)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_S)


def last_call(log: Path) -> list[str]:
    """Return the lines that the last program in the log printed."""
    text = "\n" + log.read_text(encoding="utf-8", errors="replace")
    return text.rpartition("\n$ ")[2].splitlines()[1:]


def tail(log: Path, lines: int = 20) -> str:
    return "".join(f"\n  | {line[:200]}" for line in last_call(log)[-lines:])


def call(words: Words, log: Path, env: Mapping[str, str] | None = None) -> int:
    reported = time.monotonic()
    with started(words, log, env) as process:
        while process.poll() is None and not stop.is_set():
            time.sleep(POLL_S)
            if time.monotonic() > reported + REPORT_EVERY_S:
                reported = time.monotonic()
                print(tail(log, 1).lstrip("\n"), flush=True)
    # A scheduler's signal reaches the program too, and must not count as its failure.
    if process.returncode:
        heed_stop()
    return process.returncode


def require(words: Words, log: Path, advice: str, env: Mapping[str, str] | None = None) -> None:
    if call(words, log, env):
        raise MissingRequirementError(f"The step {log.stem} failed. {advice}{tail(log)}")
