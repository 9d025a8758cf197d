"""Starting the harness's process, which a native run does while the host is still planning.

The harness takes about as long to load as the host does, so loading both at once halves the wait
for a first figure. This module imports nothing else of benchlock, so that it can be used first.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

NATIVE_PYTHON = (sys.executable, "-P")
# This holds the harness that was started early, with its environment, until a run takes it.
_waiting: list[tuple["subprocess.Popen[bytes]", dict[str, str]]] = []


def harness(
    python: Sequence[str | Path], options: Sequence[str], env: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """Return a harness process that waits for its plan, reusing the early one if it fits."""
    environment = {**os.environ, **env}
    if _waiting and tuple(python) == NATIVE_PYTHON and not options:
        process, early_environment = _waiting[0]
        if early_environment == environment and process.poll() is None:
            return _waiting.pop()[0]
    cancel()
    return subprocess.Popen(
        [*python, "-m", "benchlock.measure", *options],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # The harness gets no SIGINT from the terminal. It stops when its stdin closes.
        start_new_session=True,
    )


@contextmanager
def given(load_scipy: bool) -> Iterator[None]:
    """Start a native harness now, for a run in the block to take.

    With `load_scipy` the first figure comes sooner, and the harness takes more memory meanwhile.
    """
    options = ["--load-scipy"] if load_scipy else []
    _waiting.append((harness(NATIVE_PYTHON, options, {}), dict(os.environ)))
    try:
        yield
    finally:
        cancel()


def cancel() -> None:
    """End the harness that was started early, if no run has taken it."""
    while _waiting:
        with _waiting.pop()[0] as process:
            process.kill()
