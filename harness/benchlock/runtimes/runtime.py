"""What every runtime offers. A runtime only carries a plan to a harness."""

import logging
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from benchlock.base import machine_lock, meter
from benchlock.base.errors import MissingRequirementError, error_for
from benchlock.builds.stages import BuildOptions
from benchlock.builds.steps import Command
from benchlock.builds.work import Work
from benchlock.cache import cache
from benchlock.hardware.doctor import Finding
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.recipes.build_inputs import TODAY, BuildInputs
from benchlock.recipes.stack import PREFIX, EngineBuild, ImageRecord, Stack
from benchlock.records.environment import RuntimeInfo
from benchlock.records.plan import EngineSite, Event, HarnessRequest
from benchlock.runtimes import passthrough

log = logging.getLogger(__name__)
STOP_WITHIN_S = 20
# Where a container has the run folder, the weights and the machine's lock.
OUT, MODELS, MACHINE_LOCK = Path("/out"), Path("/models"), Path("/machine-lock")


@dataclass(frozen=True)
class Installed:
    site: EngineSite
    build: EngineBuild


@dataclass(frozen=True)
class Prepared:
    runtime: RuntimeInfo
    stack: Stack
    recipe: dict[str, str]
    """The text of each of the stack's files."""
    programs: dict[str, Path]
    """Each engine kind's folder of programs, as the harness sees it."""

    def installed(self, engine: Engine) -> Installed:
        site = EngineSite(engine=engine, programs=self.programs[engine.kind])
        return Installed(site, self.stack.engines[engine.kind])


@dataclass(frozen=True)
class Setup:
    target: Target
    image: str | None = None
    options: BuildOptions = field(default_factory=BuildOptions)
    given: BuildInputs = TODAY
    uses_loopback: bool = False
    """An engine is a server that already runs on this machine."""


@dataclass(frozen=True)
class CellNeeds:
    engine: Engine
    gpu_kernels: bool
    """From the runtime's own pinned engine."""
    conversion_to_apr: bool


class Runtime(ABC):
    """It has a row in records/registry.py."""

    name: str

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @classmethod
    def find(cls, name: str) -> "Callable[[Setup], Runtime]":
        """Raises MissingRequirementError where this machine does not have it."""
        return cls

    @property
    def store(self) -> Path:
        """Where it keeps the engines."""
        return cache.root()

    def findings(self) -> Iterable[Finding]:
        return passthrough.findings(self.setup.target, None)

    def refusal(self, needs: CellNeeds) -> str | None:
        """Why this runtime cannot run a cell that others can."""
        return None

    def compile_stage(self, backend: str) -> str | None:
        """The image in which this part of the pinned llama.cpp was compiled, if there is one."""
        return None

    def pull(self, engines: set[str]) -> None:  # noqa: B027
        """Fetches what may be out of reach, before any weights are downloaded."""

    @abstractmethod
    def todo(self, engines: set[str]) -> list[Work]: ...

    @abstractmethod
    def prepare(self, engines: set[str]) -> Prepared: ...

    @abstractmethod
    def execute(self, request: HarnessRequest) -> None: ...

    @abstractmethod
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
    raise MissingRequirementError(
        f"The harness ended without a result{f' ({stray})' if stray else ''}. "
        f"Its finished launches are in {folder}; repeat the command with --resume."
    )


def contained(request: HarnessRequest) -> HarnessRequest:
    """As a container is to read it."""
    files = {sha256: MODELS / sha256 for sha256 in request.files}
    inside = {"folder": OUT, "files": files, "machine_lock": request.machine_lock and MACHINE_LOCK}
    return request.model_copy(update=inside)


def binds(request: HarnessRequest) -> dict[Path, Path]:
    """What a container on this machine reads, by where it finds it."""
    folders = (site.programs for site in request.engines.values() if site.programs)
    own = {each.parent: each.parent for each in folders if not each.is_relative_to(PREFIX)}
    files = {MODELS / sha256: path for sha256, path in request.files.items()}
    return (
        files
        | own
        | ({MACHINE_LOCK: machine_lock.made(request.machine_lock)} if request.machine_lock else {})
    )


def from_image(name: str, record: ImageRecord, runtime: RuntimeInfo, engines: set[str]) -> Prepared:
    if missing := engines - record.stack.engines.keys():
        raise MissingRequirementError(
            f"The image {name} lacks {', '.join(sorted(missing))}. Build it with them."
        )
    programs = {kind: PREFIX / kind / "bin" for kind in engines}
    return Prepared(runtime, record.stack, record.recipe, programs)


def run_harness(python: Sequence[str | Path], request: HarnessRequest, folder: Path) -> None:
    with subprocess.Popen(
        [*python, "-m", "benchlock.measure"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # Ctrl-C reaches the harness one way only: its stdin closes.
        start_new_session=True,
    ) as harness:
        assert harness.stdin and harness.stdout  # noqa: PT018
        try:
            with suppress(BrokenPipeError):
                harness.stdin.write(f"{request.model_dump_json()}\n".encode())
                harness.stdin.flush()
            follow(harness.stdout, folder)
        finally:
            with suppress(subprocess.TimeoutExpired):
                harness.communicate(timeout=STOP_WITHIN_S)
            harness.kill()
