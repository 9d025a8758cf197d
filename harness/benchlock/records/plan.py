"""The plan of a run, and the request that hands it to the harness."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, Field

from benchlock.base.validation import Record
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.manifest.prompt import Prompt
from benchlock.records.comparison import AbPlan, Original, stored_origins
from benchlock.records.machine import Environment
from benchlock.records.metric import DatedRun
from benchlock.records.redaction import Redactor
from benchlock.records.weights import Weights

BUDGET_S = 300


class PlannedCell(Record):
    id: str = Field(pattern=r"^[a-z0-9-]+$")
    params: Params
    skipped: str | None = None
    """The reason why the cell cannot run."""
    skipped_code: str | None = None
    """The code of the reason for skipping, from `reasons.Code`. Plans of release 0.1 have none."""
    given_weights: bool = True
    """Whether benchlock gives the engine its weights. An external server has them already."""
    baseline: str | None = None
    """The engine that the cell is compared with."""


class Step(Record):
    """One launch in a plan's schedule."""

    cell: str
    launch: int
    warmup: bool = False


class ExtraLaunches(Record):
    """The goal and the time budget of launches that are added after the schedule.

    They go on until a reproduction has a verdict, or until a run supports the tolerance.
    """

    tolerance_percent: float = Field(gt=0, lt=100)
    budget_s: float = BUDGET_S


class Prices(Record):
    """What the user pays for the machine, in any one currency."""

    per_hour: float | None = Field(default=None, ge=0)
    per_kwh: float | None = Field(default=None, ge=0)


class Plan(Record):
    """Everything that a run is to measure, in a form that needs no other file of the machine."""

    schema_: Literal[1] = Field(alias="schema")
    run_id: str
    created_at: AwareDatetime
    salt: str
    """A random text that makes this run's prompts differ from those of every other run."""
    manifest: dict[str, Any]
    environment: Environment
    models: dict[str, Weights]
    """The models whose files benchlock gave to an engine."""
    cells: list[PlannedCell]
    schedule: list[Step]
    """The launches in order. With `target_ci_percent`, later ones run only if needed."""
    ab_plan: AbPlan | None = Field(default=None, alias="duel")
    original: Original | None = None
    further: ExtraLaunches | None = None
    label: str | None = None
    """The user's own name for the run."""
    prices: Prices | None = None
    runs_over_time: dict[str, dict[str, list[DatedRun]]] = Field(default_factory=dict)
    """The machine's earlier runs, by cell id and rate, which show how far it drifts."""

    @property
    def recipe_files(self) -> dict[str, str]:
        """The hashes of the files that the engines were built from, by path in the run folder."""
        sides = self.ab_plan.sides.items() if self.ab_plan else ()
        folders = {"recipe": self.environment.stack.files}
        folders |= {f"sides/{name}": side.files for name, side in sides}
        origins = stored_origins(self.environment.engines, self.ab_plan).values()
        folders |= {folder: origin.files for origin, folder in origins}
        return {f"{at}/{name}": files[name] for at, files in folders.items() for name in files}


class EngineSite(Record):
    """An engine as the harness finds it: its table, its programs, its folder and its secrets."""

    engine: Engine
    """The manifest's table, with the full path of the program in its `command`."""
    programs: Path | None = None
    cwd: Path | None = None
    secrets: dict[str, str] = Field(default_factory=dict, repr=False)
    """The value of each variable that the engine's table names."""

    @property
    def api_key(self) -> str | None:
        return self.secrets.get(self.engine.api_key_env or "")


class HarnessRequest(Record):
    """A plan with the paths and secrets that it needs. It goes to the harness's stdin only."""

    plan: Plan
    folder: Path
    files: dict[str, Path]
    """The path of each file of weights, by its SHA-256."""
    engines: dict[str, EngineSite]
    models: dict[str, ModelSource]
    texts: dict[str, Prompt]
    """The manifest's prompts, with the text of the private ones."""
    gpu_addresses: dict[str, str]
    """NVIDIA's UUID or AMD's PCI address of each GPU, by its id."""
    gpu_env: dict[str, str]
    """The environment variables that make engines see only the run's GPUs."""
    redactor: Redactor
    machine_lock: Path | None = None
    """The lock that one benchmark of a machine holds at a time."""
    detached: bool = False
    """Whether the harness goes on when its stdin closes."""


class Event(Record):
    """One line that the harness writes to its stdout. Only the last line has an `exit_code`."""

    text: str
    done: int = 0
    total: int = 0
    exit_code: int | None = None
