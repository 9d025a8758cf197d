"""What the host hands to the harness."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, Field

from benchlock.base.pydantic_models import Record
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.manifest.prompts.prompt import Prompt
from benchlock.records.ab_plan import AbPlan
from benchlock.records.comparison import Original
from benchlock.records.environment import Environment
from benchlock.records.redaction import Redactor
from benchlock.records.weights import Weights

BUDGET_S = 300


class PlannedCell(Record):
    id: str = Field(pattern=r"^[a-z0-9-]+$")
    params: Params
    skipped: str | None = None
    """Why the cell cannot run."""
    given_weights: bool = True
    """False where the engine has the model already."""
    baseline: str | None = None
    """The engine that it is compared with."""


class Step(Record):
    cell: str
    launch: int
    warmup: bool = False


class Further(Record):
    """Launches after the schedule: until a reproduction is settled, or a run supports one."""

    tolerance_percent: float = Field(gt=0, lt=100)
    budget_s: float = BUDGET_S


class Plan(Record):
    """Self-contained, and free of the machine's paths."""

    schema_: Literal[1] = Field(alias="schema")
    run_id: str
    created_at: AwareDatetime
    salt: str
    """Makes this run's prompts differ from every other's."""
    manifest: dict[str, Any]
    environment: Environment
    models: dict[str, Weights]
    """Those whose files benchlock gave to an engine."""
    cells: list[PlannedCell]
    schedule: list[Step]
    """With `target_ci_percent`, the later launches run only if they are needed."""
    ab_plan: AbPlan | None = Field(default=None, alias="duel")
    original: Original | None = None
    further: Further | None = None

    @property
    def recipe_files(self) -> dict[str, str]:
        """The hashes of what the stack and the sides were built from, by name in the run folder."""
        sides = self.ab_plan.sides.items() if self.ab_plan else ()
        folders = {"recipe": self.environment.stack.files} | {
            f"sides/{n}": s.files for n, s in sides
        }
        return {
            f"{at}/{name}": each for at, files in folders.items() for name, each in files.items()
        }


class EngineSite(Record):
    engine: Engine
    """As the manifest has it, with the program of its `command` found."""
    programs: Path | None = None
    cwd: Path | None = None
    secrets: dict[str, str] = Field(default_factory=dict, repr=False)
    """The value of each variable that the engine's table names."""

    @property
    def api_key(self) -> str | None:
        return self.secrets.get(self.engine.api_key_env or "")


class HarnessRequest(Record):
    """A plan, with the paths of its parts. It goes to the harness's stdin and is never stored."""

    plan: Plan
    folder: Path
    files: dict[str, Path]
    """By SHA-256."""
    engines: dict[str, EngineSite]
    models: dict[str, ModelSource]
    texts: dict[str, Prompt]
    """The manifest's prompts, with the text of the private ones."""
    gpu_addresses: dict[str, str]
    """By a GPU's id: NVIDIA's UUID, or AMD's PCI address."""
    gpu_env: dict[str, str]
    """Makes engines see just those GPUs."""
    redactor: Redactor
    machine_lock: Path | None = None
    """The lock that one benchmark of a machine holds at a time."""
    detached: bool = False
    """The harness goes on when its stdin closes."""

    @property
    def turn(self) -> Path | None:
        return self.machine_lock

    @property
    def prompts(self) -> dict[str, str]:
        return {name: prompt.texts(None)[0] for name, prompt in self.texts.items()}

    @property
    def tasks(self) -> dict[str, dict[str, list[str]]]:
        return {name: prompt.tasks for name, prompt in self.texts.items()}

    @property
    def conversations(self) -> dict[str, list[str]]:
        return {name: prompt.conversations for name, prompt in self.texts.items()}

    @property
    def private(self) -> list[str]:
        return [name for name, prompt in self.texts.items() if prompt.is_private]


class Event(Record):
    """One line of the harness's stdout. The last one has an `exit_code`."""

    text: str
    done: int = 0
    total: int = 0
    exit_code: int | None = None
