"""The index of past runs: a file in the user's state folder, with one line of JSON for each run.

It holds the figures themselves, so history outlives both the cache and the run folders.
"""

import fcntl
import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import platformdirs
from pydantic import TypeAdapter

from benchlock.base.units import count_text

log = logging.getLogger(__name__)


@dataclass(slots=True)
class PastTest:
    """The figures of one valid test in a past run."""

    key: str
    """A hash of the machine, the weights, the kind of engine, the work and the settings."""
    machine: str
    model: str
    engine: str
    name: str
    """The test's name, such as tg128."""
    settings: str
    """The test's settings, as KEY=VALUE words."""
    metric: str
    """The name of the main metric."""
    launch_means: dict[str, list[float]]
    """The mean of each launch, by metric."""
    facts: dict[str, str]
    """What may differ between two runs of this test, such as the engine's version."""
    setup: str | None = None
    """A hash that also covers the engine's build and the machine's state, if those are known."""


@dataclass(slots=True)
class PastRun:
    """One finished run, as the index holds it."""

    id: str
    date: str
    """The time at which the run began, in ISO 8601 and UTC."""
    label: str | None
    folder: str
    """The absolute path that the run had when it was indexed. It may have been deleted since."""
    hardware: str
    """The run's `environment.hardware.name`, such as rtx3090 or cpu."""
    cpu: str | None
    facts: dict[str, str]
    """The state of the machine, such as its driver and its kernel."""
    tests: list[PastTest]


def index_file() -> Path:
    # The number in the name rises if the fields change, and the run folders then fill the new file.
    return platformdirs.user_state_path("benchlock") / "history-1.jsonl"


def past_runs() -> list[PastRun]:
    """Return the indexed runs, the oldest first. For a resumed run, its last line counts."""
    path = index_file()
    if not path.is_file():
        return []
    parse = TypeAdapter(PastRun).validate_json
    runs = {}
    damaged = 0
    with path.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                run = parse(line)
                runs[run.id] = run
            except ValueError:
                damaged += 1
    if damaged:
        log.warning("The history leaves out %s of %s.", count_text(damaged, "damaged line"), path)
    return sorted(runs.values(), key=lambda run: run.date)


def append(runs: Iterable[PastRun]) -> None:
    """Add runs to the index. Several processes may do so at once."""
    # A line begins with its line break, so that one which a crash cut short cannot spoil the next.
    text = "".join("\n" + json.dumps(asdict(run), separators=(",", ":")) for run in runs)
    path = index_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(text)
