"""A runtime only carries a plan to a harness."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from benchlock.host import meter
from benchlock.host.work import Work
from benchlock.spec.engine import Engine
from benchlock.spec.errors import BadInputError, BenchlockError, LackingError
from benchlock.spec.plan import EngineSite, Event, Order
from benchlock.spec.stack import EngineBuild, Runtime, Stack

log = logging.getLogger(__name__)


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
    def pending(self, engines: set[str]) -> list[Work]: ...

    def prepare(self, engines: set[str]) -> Prepared: ...

    def execute(self, order: Order) -> None: ...

    def call(self, prepared: Prepared, command: Command) -> None:
        """Runs a program where the harness would run."""


@meter.ending()
def follow(lines: Iterable[bytes], order: Order) -> None:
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
        if event.exit_code is None:
            meter.tick("Measuring", event.done, event.total)
            kept = None if "failed" in event.text else meter.LINE
            log.info("[%d/%d] %s", event.done, event.total, event.text, extra=kept)
        elif event.exit_code == 0:
            return
        else:
            kinds = {kind.exit_code: kind for kind in (BadInputError, BenchlockError)}
            raise kinds.get(event.exit_code, LackingError)(event.text)
    raise LackingError(
        f"The harness ended without a result{f' ({stray})' if stray else ''}. "
        f"Its finished launches are in {order.folder}; repeat the command with --resume."
    )
