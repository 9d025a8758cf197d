"""The interface of a runtime, which installs the pinned engines and starts the harness."""

import logging
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from benchlock import cache
from benchlock.base import head_start, meter, system
from benchlock.base.errors import MissingRequirementError, error_for
from benchlock.base.units import duration_text
from benchlock.builds.stages import BuildOptions
from benchlock.builds.steps import Command
from benchlock.builds.work import Work
from benchlock.hardware.doctor import Finding
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.recipes.build_inputs import TODAY, BuildInputs
from benchlock.recipes.stack import PREFIX, EngineBuild, ImageRecord, Stack
from benchlock.records.machine import RuntimeInfo
from benchlock.records.plan import EngineSite, Event, HarnessRequest
from benchlock.runtimes import passthrough

log = logging.getLogger(__name__)
STOP_WITHIN_S = 20
_SHORTEST_FORECAST_S = 10
# A container has the run folder, the weights and the machine's lock at these paths.
OUT = Path("/out")
MODELS = Path("/models")
MACHINE_LOCK = Path("/machine-lock")
RunHarness = Callable[[HarnessRequest, Path], None]


@dataclass(frozen=True)
class Installed:
    """An engine that is ready to start: where it is, and the record of what it is."""

    site: EngineSite
    build: EngineBuild


@dataclass(frozen=True)
class ReadyStack:
    """A runtime in which the pinned engines are installed."""

    runtime: "Runtime"
    info: RuntimeInfo
    record: Stack
    recipe: dict[str, str]
    """The text of each file that the stack was built from."""
    programs: dict[str, Path]
    """Each engine kind's folder of programs, as the harness sees it."""

    def call(self, command: Command, image: str | None = None) -> None:
        """Run a program where the harness would run, or else in another image."""
        self.runtime.call(command, image or self.info.image_id)


@dataclass(frozen=True)
class RuntimeSetup:
    """The target, the image and the recipe for which a runtime is made."""

    target: Target
    image: str | None = None
    options: BuildOptions = field(default_factory=BuildOptions)
    recipe: BuildInputs = TODAY
    uses_loopback: bool = False
    """True if one of the engines is an external server on this machine."""


@dataclass(frozen=True)
class CellNeeds:
    """What a cell needs of a runtime."""

    engine: Engine
    gpu_kernels: bool
    """True if the runtime's own pinned engine has to run on a GPU."""
    conversion_to_apr: bool


class Runtime(ABC):
    """A place where engines run, such as a container. Each has a row in records/registry.py."""

    name: str
    disk_factor = 1.0
    """The disk space that the store takes for each byte of an unpacked engine."""

    def __init__(self, setup: RuntimeSetup) -> None:
        self.setup = setup

    @property
    def store(self) -> Path:
        """The folder in which the runtime keeps the engines."""
        return cache.root()

    def findings(self) -> Iterable[Finding]:
        """Return the checks of whether an engine in this runtime can reach the target's GPUs."""
        return passthrough.findings(self.setup.target, None)

    def refusal(self, needs: CellNeeds) -> str | None:
        """Return why this runtime cannot run a cell that another could."""
        return None

    def compile_stage(self, backend: str) -> str | None:
        """Return the image in which this backend of the pinned llama.cpp was compiled, if any."""
        return None

    def pull(self, engines: set[str]) -> None:  # noqa: B027
        """Fetch the images that these engines are built on."""

    @abstractmethod
    def todo(self, engines: set[str]) -> list[Work]:
        """Return the downloads and compiles that `install` has yet to do."""

    @abstractmethod
    def install(self, engines: set[str]) -> ReadyStack:
        """Download or build the pinned engines of these kinds."""

    @abstractmethod
    def execute(self, request: HarnessRequest) -> None:
        """Run the harness to its end."""

    def keeping_harness(self) -> AbstractContextManager[object]:
        """Let one harness serve every `execute` in the block, if this runtime can."""
        return nullcontext()

    @abstractmethod
    def call(self, command: Command, image: str | None) -> None:
        """Run a program in this runtime, and in this image if the runtime has several."""

    def _from_image(
        self, name: str, record: ImageRecord, info: RuntimeInfo, engines: set[str]
    ) -> ReadyStack:
        if missing := engines - record.stack.engines.keys():
            raise MissingRequirementError(
                f"The image {name} lacks {', '.join(sorted(missing))}. Rebuild it with --engine."
            )
        programs = {kind: PREFIX / kind / "bin" for kind in engines}
        return ReadyStack(self, info, record.stack, record.recipe, programs)


@meter.ending()
def follow(lines: Iterable[bytes], folder: Path) -> None:
    """Show the progress in the harness's output, and raise any error that it reports."""
    last_output = ""
    began = time.monotonic()
    finished = 0
    meter.tick("Measuring")
    for line in lines:
        try:
            event = Event.model_validate_json(line)
        except ValidationError:
            last_output = line.decode(errors="replace").strip() or last_output
            log.debug("%s", last_output)
            continue
        if event.exit_code is None and not event.total:
            log.info("%s", event.text)
        elif event.exit_code is None:
            meter.tick("Measuring", event.done, event.total)
            finished += 1
            left_s = (time.monotonic() - began) / finished * (event.total - event.done)
            left = (
                f" (about {duration_text(left_s)} left)" if left_s >= _SHORTEST_FORECAST_S else ""
            )
            log.info("[%d/%d] %s%s", event.done, event.total, event.text, left)
        elif event.exit_code == 0:
            return
        else:
            raise error_for(event.exit_code, event.text)
    raise MissingRequirementError(
        f"The harness ended without a result{f' ({last_output})' if last_output else ''}. "
        f"Its finished launches are in {folder}; repeat the command with --resume."
    )


def with_container_paths(request: HarnessRequest) -> HarnessRequest:
    """Return the request with the paths that its files have inside a container."""
    files = {sha256: MODELS / sha256 for sha256 in request.files}
    inside = {"folder": OUT, "files": files, "machine_lock": request.machine_lock and MACHINE_LOCK}
    return request.model_copy(update=inside)


def container_inputs(request: HarnessRequest) -> dict[Path, Path]:
    """Return the files that a local container reads, by the path at which it finds them."""
    readable = {MODELS / sha256: path for sha256, path in request.files.items()}
    for site in request.engines.values():
        if site.programs and not site.programs.is_relative_to(PREFIX):
            readable[site.programs.parent] = site.programs.parent
    if request.machine_lock:
        readable[MACHINE_LOCK] = system.made(request.machine_lock)
    return readable


def command_mounts(command: Command) -> tuple[dict[Path, Path], dict[Path, Path]]:
    """Return the folders that a build step reads and those that it writes, each at its own path."""
    writes = (command.cwd, *command.writes)
    return {path: path for path in command.reads}, {path: path for path in writes}


@contextmanager
def harness_process(
    python: Sequence[str | Path], *options: str, env: Mapping[str, str] = {}
) -> Iterator[RunHarness]:
    """Start the harness with this Python command, and yield a function that has it run a plan."""

    def run(request: HarnessRequest, folder: Path) -> None:
        assert harness.stdin and harness.stdout  # noqa: PT018
        with suppress(BrokenPipeError):
            harness.stdin.write(f"{request.model_dump_json()}\n".encode())
            harness.stdin.flush()
        follow(harness.stdout, folder)

    with head_start.harness(python, options, env) as harness:
        try:
            yield run
        finally:
            with suppress(subprocess.TimeoutExpired):
                harness.communicate(timeout=STOP_WITHIN_S)
            harness.kill()
