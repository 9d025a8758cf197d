"""The loop of a study, which makes one ordinary run for each round that its strategy asks for."""

import json
import logging
import math
import shutil
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

from benchlock.analysis.judge import METHOD
from benchlock.analysis.study import (
    Fact,
    changed_fact,
    concluded,
    first_change,
    manifest_facts,
    run_facts,
    strategy_of,
)
from benchlock.base.errors import NOT_GOOD, BadInputError
from benchlock.base.files import write_atomically
from benchlock.bundle import signing
from benchlock.bundle.results import load, opened
from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.document import Document
from benchlock.manifest.params import PROTOCOL, Params, describe, work_of
from benchlock.records.folder import RunFolder
from benchlock.records.plan import PlannedCell
from benchlock.records.redaction import Redactor
from benchlock.records.result import Result
from benchlock.records.study import STUDY, Question, Round, Study, read_study
from benchlock.records.study_kinds import module_of
from benchlock.report import formats
from benchlock.run import destination, engines, measure, refusals
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment
from benchlock.run.finish import Outcome, finish, show_preview
from benchlock.run.pipeline import measure_anywhere
from benchlock.run.provide import Provisions, provide
from benchlock.run.request import Request
from benchlock.run.requirements import parse_requirements
from benchlock.run.resolve import RunPlan, resolve
from benchlock.run.survey import Machine, survey
from benchlock.telemetry.survey import MachineInfo

log = logging.getLogger(__name__)
StudyT = TypeVar("StudyT", bound=Study)
RoundT = TypeVar("RoundT", bound=Round)
# A round may overrun the budget by this share of it, so that one that is nearly done is not lost.
OVERRUN = 0.1
_WATCH_S = 0.25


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


class _OutOfTime(KeyboardInterrupt):
    """The budget has run out during a round, which is then stopped as by Ctrl-C."""


def run_study(request: Request, make_rounds: MakeRounds, budget_s: float | None) -> int:
    """Run a study or go on with one, print its answer, and return the exit code."""
    document = Design().read(request)
    if request.key:
        signing.check_key(request.key.expanduser())
    with survey(request) as machine:
        base = refusals.on_this_machine(Design().experiment(request, document, machine.info))
        rounds = make_rounds(request, base)
        title = f"{base.manifest.name}-{rounds.question.kind}"
        names = base.target.names[::-1]
        folder = destination.choose(request.out, title, names, request.resume, STUDY)
        if request.resume:
            base = _on_first_engines(request, base, folder)
        session = Session(request, machine, base, rounds, folder)
        unbegun = _new_study(session, budget_s)
        parse_requirements(request, unbegun)
        if request.dry_run:
            log.info("A dry run shows the study's first round. Later rounds depend on its results.")
            first = strategy_of(unbegun, []).next()
            assert first
            return show_preview(request, session.plan(first).preview())
        with destination.claimed(folder), session.harness:
            _measure_study(session, budget_s)
    stored = opened(folder.path)
    assert isinstance(stored, StudyResults)
    answer = formats.study(stored, "json" if request.as_json else "table")
    exit_code = 0 if stored.study.status == "answered" else NOT_GOOD
    return finish(request, Outcome(answer, [folder.path], exit_code))


def _on_first_engines(request: Request, base: Experiment, folder: RunFolder) -> Experiment:
    """Return the experiment with the sources of the study's first round, as `latest` may move."""
    rounds = (RunFolder(folder.path / name) for name in read_study(folder.path).rounds)
    first = next((run for run in rounds if run.plan_file.exists()), None)
    return engines.with_resumed_sources(request, base, first.plan()) if first else base


def _measure_study(session: Session, budget_s: float | None) -> None:
    """Begin or resume the study in the session's folder, and run it to its end."""
    folder = session.folder
    if not session.request.resume:
        destination.refuse_used(folder)
    study = (_resumed_study if session.request.resume else _new_study)(session, budget_s)
    results = [load(folder.path / name) for name in study.ended_rounds]
    if results:
        session.preferred_runtime = results[0].environment.runtime.name
        _refuse_other_setup(session, study.asked[0], results[0])
    log.info("The study is in %s. If it is stopped, --resume goes on.", folder.path)
    # A study that an older method answered stays as it is.
    if study.method == METHOD:
        _save(session, _run_rounds(session, study, results))


def _new_study(session: Session, budget_s: float | None) -> Study:
    question = session.rounds.question
    name = session.base.manifest.name
    record: type[Study] = module_of(question.kind, "strategy").RECORD
    return record(
        schema=1, kind=question.kind, method=METHOD, name=name, budget_s=budget_s, question=question
    )


def _redacted(session: Session, study: Study) -> Study:
    """Return the study as it is stored, with the same redaction as its rounds."""
    redactor = Redactor.for_manifest(session.base.manifest)
    return study.model_validate(redactor.data(study.model_dump(mode="json")))


def _save(session: Session, study: Study, **changes: object) -> Study:
    """Write the study with these changes to its folder, and return it."""
    study = study.model_copy(update=changes)
    data = _redacted(session, study).model_dump(mode="json")
    # The answer comes from redacted rounds, and must stay exactly what they give.
    data |= study.model_dump(mode="json", include={"answer"})
    write_atomically(session.folder.path / STUDY, json.dumps(data, indent=1) + "\n")
    return study


def _resumed_study(session: Session, budget_s: float | None) -> Study:
    """Return the stored study with a new budget. What failed before may be tried again."""
    stored = read_study(session.folder.path)
    fresh = _new_study(session, budget_s)
    question = _redacted(session, fresh).question
    destination.refuse_changed(session.folder, "question", stored.question, question)
    if stored.is_settled:
        return stored.model_copy(update={"budget_s": budget_s, "question": fresh.question})
    kept = {key: getattr(stored, key) for key in ("rounds", "asked", "abandoned_s")}
    return fresh.model_copy(update=kept | {"resumed_after": len(stored.ended_rounds)})


def _refuse_other_setup(session: Session, first: Round, result: Result) -> None:
    """Plan the first round again, and refuse if it would not run on what it ran on then."""
    question = session.rounds.question

    def refuse_changed(now: Iterator[Fact]) -> None:
        before = run_facts(result, question, with_rebuilt=True)
        if what := first_change([*before, *now]):
            destination.refuse_changed(session.folder, what, "before", "now")

    redactor = Redactor.for_manifest(session.base.manifest)
    refuse_changed(manifest_facts(redactor.data(session.base.manifest.as_stored())))
    # Under Slurm only the node has the engines, so they are compared after the next round.
    if not session.request.allocations:
        with session.provide(first) as provisions:
            plan = measure.redacted(measure.harness_plan(provisions), redactor)
        refuse_changed(run_facts(plan, question, with_rebuilt=True))


def _measured_s(folder: RunFolder) -> float:
    """Return the time of the launches in a round's journal, without the pauses between them."""
    entries = zip(folder.journal(), folder.journal_files(), strict=False)
    ends = ((entry, datetime.fromtimestamp(path.stat().st_mtime, UTC)) for entry, path in entries)
    return sum(max(0, (end - entry.started_at).total_seconds()) for entry, end in ends)


@contextmanager
def _time_limit(elapsed_s: Callable[[], float], limit_s: float) -> Iterator[None]:
    """Raise _OutOfTime inside the block once `elapsed_s` has passed the limit."""

    def watch(*_: object) -> None:
        if elapsed_s() > limit_s:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise _OutOfTime

    previous = signal.signal(signal.SIGALRM, watch)
    signal.setitimer(signal.ITIMER_REAL, _WATCH_S if limit_s < math.inf else 0, _WATCH_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _run_round(session: Session, study: Study, folder: RunFolder) -> tuple[float, bool]:
    """Run or finish the study's last round. Return its seconds, and whether it came to its end."""
    step = study.asked[-1]
    time.sleep(step.wait_s)
    earlier_s = step.wait_s + _measured_s(folder)
    began = time.time()

    def elapsed_s() -> float:
        # The plan is written when the downloads and builds are over, which do not count.
        planned = folder.plan_file.stat().st_mtime if folder.plan_file.exists() else math.inf
        return earlier_s + max(0.001, time.time() - max(began, planned))

    # The first round shows the pace, and Slurm has a time limit of its own.
    is_limited = study.budget_s and study.launches and not session.request.allocations
    limit_s = study.left_s + OVERRUN * (study.budget_s or 0) if is_limited else math.inf
    if not folder.result_file.exists():
        try:
            with session.provide(step, folder.path) as provisions, _time_limit(elapsed_s, limit_s):
                measure_anywhere(provisions)
        except _OutOfTime:
            session.harness.close()
            return elapsed_s(), False
    return elapsed_s(), True


def _without_last_round(session: Session, study: Study, seconds: float) -> Study:
    shutil.rmtree(session.folder.path / study.rounds[-1], ignore_errors=True)
    kept = {"rounds": study.rounds[:-1], "asked": study.asked[:-1]}
    return _save(session, study, abandoned_s=study.abandoned_s + seconds, **kept)


def _run_rounds(session: Session, study: Study, results: Sequence[Result]) -> Study:
    """Run rounds until the strategy asks for no more, and return the study with its answer."""
    folder = session.folder
    while True:
        # The results are redacted, and the strategy must find its question's tests in them.
        strategy = strategy_of(_redacted(session, study), results)
        if len(study.asked) == len(results):
            if not (step := strategy.next()):
                break
            if with_failure := session.rounds.prepare(study, step, session):
                study = _save(session, with_failure)
                continue
            rounds = [*study.rounds, f"round-{len(results) + 1:03}"]
            study = _save(
                session,
                study,
                rounds=rounds,
                asked=[*study.asked, step],
                status="running",
                answer=None,
            )
        log.info("%s", study.progress_text(strategy.launches_to_come))
        round_folder = RunFolder(folder.path / study.rounds[-1])
        seconds, has_ended = _run_round(session, study, round_folder)
        if not has_ended:
            log.info("The budget ran out during this round, so it was stopped.")
            study = _without_last_round(session, study, seconds)
            break
        results = [*results, load(round_folder.path)]
        if what := changed_fact(session.rounds.question, results):
            _without_last_round(session, study, 0)
            raise BadInputError(
                f"The {what} changed since {folder.path} began, so the last round was discarded. "
                "Undo the change and add --resume, or start a new study."
            )
        timed = study.asked[-1].model_copy(update={"seconds": seconds})
        study = _save(session, study, asked=[*study.asked[:-1], timed])
    return concluded(_redacted(session, study), results)
