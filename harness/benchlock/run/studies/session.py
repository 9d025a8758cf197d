"""What a kind of study supplies to the pipeline, and what all rounds of one study share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchlock.base.errors import BadInputError
from benchlock.manifest.document import Document
from benchlock.records.folder import RunFolder
from benchlock.records.study import Question, Round
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment
from benchlock.run.provide import Provisions, provide
from benchlock.run.request import Request
from benchlock.run.resolve import RunPlan, resolve
from benchlock.run.survey import Machine
from benchlock.telemetry.survey import MachineInfo


class UnbuiltError(BadInputError):
    """A commit between the two ends of a bisection does not build."""

    def __init__(self, commit: str, why: str) -> None:
        super().__init__(f"Skipping commit {commit[:12]}: the build failed ({why})")
        self.commit = commit
        self.why = why


class Rounds(ABC):
    """The question of a study, and the way in which each of its rounds becomes an experiment."""

    question: Question

    @abstractmethod
    def experiment(self, step: Round, base: Experiment) -> Experiment:
        """Return the experiment of a round. `base` is the one that `run` would measure."""

    def build(self, step: Round, session: "Session") -> None:  # noqa: B027
        """Build what the round needs before it is recorded, or raise UnbuiltError."""


@dataclass(frozen=True)
class _RoundDesign(Design):
    rounds: Rounds
    step: Round
    base: Experiment
    runtime: str | None

    def experiment(self, request: Request, document: Document, machine: MachineInfo) -> Experiment:
        # Only a Slurm node is another machine than the one that the study surveyed.
        is_same = machine == self.base.target.machine
        base = self.base if is_same else super().experiment(request, document, machine)
        return self.rounds.experiment(self.step, base)

    def preferred_runtime(self) -> str | None:
        return self.runtime


@dataclass
class Session:
    """The machine, the runtime, the engines and the weights that a study's rounds share."""

    request: Request
    machine: Machine
    base: Experiment
    rounds: Rounds
    folder: RunFolder
    preferred_runtime: str | None = None
    _provided: Provisions | None = None

    def plan(self, step: Round, out: Path | None = None) -> RunPlan:
        """Return the plan of a round in the folder `out`, which it resumes if it has begun."""
        out = out or self.folder.path / "never-written"
        request = replace(self.request, out=out, resume=RunFolder(out).plan_file.exists(), key=None)
        design = _RoundDesign(self.rounds, step, self.base, self.preferred_runtime)
        earlier = self._provided.plan if self._provided else None
        return resolve(request, design, self.base.document, self.machine, earlier)

    @contextmanager
    def provide(self, step: Round, out: Path | None = None) -> Iterator[Provisions]:
        """Provide what a round needs beyond what the earlier rounds have."""
        with provide(self.plan(step, out), self._provided) as self._provided:
            yield self._provided
