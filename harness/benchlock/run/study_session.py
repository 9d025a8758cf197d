"""What a kind of study supplies to the pipeline, and what all rounds of one study share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from benchlock.base.errors import BadInputError
from benchlock.manifest.document import Document
from benchlock.manifest.params import PROTOCOL, Params, describe, work_of
from benchlock.records.folder import RunFolder
from benchlock.records.plan import PlannedCell
from benchlock.records.study import Question, Round, Study
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment
from benchlock.run.provide import Provisions, provide
from benchlock.run.request import Request
from benchlock.run.resolve import RunPlan, resolve
from benchlock.run.survey import Machine
from benchlock.telemetry.survey import MachineInfo

log = logging.getLogger(__name__)
StudyT = TypeVar("StudyT", bound=Study)
RoundT = TypeVar("RoundT", bound=Round)


def first_test(
    base: Experiment, cells: Sequence[PlannedCell], varying: Collection[str]
) -> list[Params]:
    """Return the first cell that can run, and the others that differ from it only in `varying`."""
    runnable = [cell.params for cell in cells if not cell.skipped]
    if not runnable:
        raise BadInputError(f"{base.document.path}: no test can run: {cells[0].skipped}.")
    ignored = {*varying, *PROTOCOL}
    work = work_of(runnable[0], ignored)
    matches = [params for params in runnable if work_of(params, ignored) == work]
    if len(matches) < len(runnable):
        log.info("The study is of %s. --only chooses another test.", describe(runnable[0]))
    return matches


class Rounds(ABC, Generic[StudyT, RoundT]):
    """The question of a study, and the way in which each of its rounds becomes an experiment."""

    question: Question

    @abstractmethod
    def experiment(self, step: RoundT, base: Experiment) -> Experiment:
        """Return the experiment of a round. `base` is the one that `run` would measure."""

    def prepare(self, study: StudyT, step: RoundT, session: "Session") -> StudyT | None:
        """Build what a round needs. If that fails, return the study with the failure recorded."""
        return None


MakeRounds = Callable[[Request, Experiment], Rounds[Any, Any]]


@dataclass(frozen=True)
class _RoundDesign(Design):
    """The design of one round of a study."""

    rounds: Rounds[Any, Any]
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
    rounds: Rounds[Any, Any]
    folder: RunFolder
    preferred_runtime: str | None = None
    harness: ExitStack = field(default_factory=ExitStack)
    """The harness that serves all rounds. Closing this stops it, and any round that it runs."""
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
        is_first = not self._provided
        with provide(self.plan(step, out), self._provided) as self._provided:
            if is_first and not self.request.allocations:
                self.harness.enter_context(self._provided.plan.runtime.keeping_harness())
            yield self._provided
