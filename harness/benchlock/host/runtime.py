"""A runtime only carries a plan to a harness."""

import logging
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from benchlock.host import meter
from benchlock.host.work import Work
from benchlock.measure import turn
from benchlock.spec.engine import Engine
from benchlock.spec.errors import LackingError, error_for
from benchlock.spec.plan import EngineSite, Event, Order
from benchlock.spec.stack import PREFIX, EngineBuild, ImageRecord, Runtime, Stack

log = logging.getLogger(__name__)
STOP_WITHIN_S = 20
# Where a container has the run folder, the weights and the machine's lock.
OUT, MODELS, TURN = Path("/out"), Path("/models"), Path("/turn")


@dataclass(frozen=True)
class Installed:
    site: EngineSite
    build: EngineBuild


@dataclass(frozen=True)
class Prepared:
    runtime: Runtime
    stack: Stack
    recipe: dict[str, str]
    """The text of each of the stack's files."""
    programs: dict[str, Path]
    """Each engine kind's folder of programs, as the harness sees it."""

    def installed(self, engine: Engine) -> Installed:
        site = EngineSite(engine=engine, programs=self.programs[engine.kind])
        return Installed(site, self.stack.engines[engine.kind])


@dataclass(frozen=True)
class Command:
    words: Sequence[str | Path]
    purpose: str
    cwd: Path
    reads: Sequence[Path] = ()
    writes: Sequence[Path] = ()
    """Besides `cwd`. A container sees no more of the host than these."""
    env: Mapping[str, str] = field(default_factory=dict)


class Carrier(Protocol):
    name: str

    def pending(self, engines: set[str]) -> list[Work]: ...

    def prepare(self, engines: set[str]) -> Prepared: ...

    def execute(self, order: Order) -> None: ...

    def call(self, prepared: Prepared, command: Command) -> None:
        """Runs a program where the harness would run."""


@meter.ending()
def follow(lines: Iterable[bytes], folder: Path) -> None:
    """Show the harness's progress, and raise what it reports."""
    stray = ""
    meter.tick("Measuring")
    for line in lines:
        try:
            event = Event.model_validate_json(line)
        except ValidationError:
            stray = line.decode(errors="replace").strip() or stray
            log.debug("%s", stray)
            continue
        if event.exit_code is None and not event.total:
            log.info("%s", event.text)
        elif event.exit_code is None:
            meter.tick("Measuring", event.done, event.total)
            kept = None if "failed" in event.text else meter.LINE
            log.info("[%d/%d] %s", event.done, event.total, event.text, extra=kept)
        elif event.exit_code == 0:
            return
        else:
            raise error_for(event.exit_code, event.text)
    raise LackingError(
        f"The harness ended without a result{f' ({stray})' if stray else ''}. "
        f"Its finished launches are in {folder}; repeat the command with --resume."
    )


def contained(order: Order) -> Order:
    """As a container is to read it."""
    files = {sha256: MODELS / sha256 for sha256 in order.files}
    return order.model_copy(update={"folder": OUT, "files": files, "turn": order.turn and TURN})


def binds(order: Order) -> dict[Path, Path]:
    """What a container on this machine reads, by where it finds it."""
    folders = (site.programs for site in order.engines.values() if site.programs)
    own = {each.parent: each.parent for each in folders if not each.is_relative_to(PREFIX)}
    files = {MODELS / sha256: path for sha256, path in order.files.items()}
    return files | own | ({TURN: turn.made(order.turn)} if order.turn else {})


def from_image(name: str, record: ImageRecord, runtime: Runtime, engines: set[str]) -> Prepared:
    if missing := engines - record.stack.engines.keys():
        raise LackingError(
            f"The image {name} lacks {', '.join(sorted(missing))}. Build it with them."
        )
    programs = {kind: PREFIX / kind / "bin" for kind in engines}
    return Prepared(runtime, record.stack, record.recipe, programs)


def run_harness(command: Sequence[str | Path], order: Order, folder: Path) -> None:
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # Ctrl-C reaches the harness one way only: its stdin closes.
        start_new_session=True,
    ) as harness:
        assert harness.stdin and harness.stdout  # noqa: PT018
        try:
            with suppress(BrokenPipeError):
                harness.stdin.write(f"{order.model_dump_json()}\n".encode())
                harness.stdin.flush()
            follow(harness.stdout, folder)
        finally:
            with suppress(subprocess.TimeoutExpired):
                harness.communicate(timeout=STOP_WITHIN_S)
            harness.kill()
