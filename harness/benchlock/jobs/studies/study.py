"""Running a study: one ordinary run for each round that its strategy asks for."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchlock.analysis.judge import METHOD
from benchlock.base.errors import BadInputError
from benchlock.base.files import write_whole
from benchlock.base.units import duration_text
from benchlock.bundle import openssh
from benchlock.bundle.study_contents import StudyResults
from benchlock.cache import cache
from benchlock.jobs import batch, run
from benchlock.jobs.results import load, opened
from benchlock.planning import destination
from benchlock.planning.manifests import open_manifest
from benchlock.planning.pending_plan import PendingPlan, Request
from benchlock.records.folder import RunFolder
from benchlock.records.redaction import Redactor
from benchlock.records.result import Result
from benchlock.records.study import STUDY, CapacityQuestion, Question, Round, Study, read_study
from benchlock.studies.capacity import load_text
from benchlock.studies.strategy import STRATEGIES, Strategy, concluded

log = logging.getLogger(__name__)


class UnbuiltError(BadInputError):
    """A commit between the ends does not build."""

    def __init__(self, commit: str, why: str) -> None:
        super().__init__(f"{commit[:12]} does not build: {why}")
        self.commit, self.why = commit, why


@dataclass(frozen=True)
class Inquiry:
    question: Question
    pending: PendingPlan
    """Of its manifest, as `run` would have it."""
    prepare: Callable[[Round, Request], run.Job]
    build: Callable[[Round, Request], None] = lambda *_: None
    """Makes what a round needs, or raises UnbuiltError."""

    def new(self, budget_s: float | None) -> Study:
        question, name = self.question, self.pending.manifest.name
        return Study(
            schema=1,
            kind=question.kind,
            method=METHOD,
            name=name,
            budget_s=budget_s,
            question=question,
        )

    def first_job(self, request: Request) -> run.Job:
        """For a dry run."""
        first = STRATEGIES[self.question.kind](self.new(None), []).next()
        assert first
        return batch.prepared(partial(self.prepare, first), replace(request, resume=False))


def pending_plan(request: Request) -> PendingPlan:
    return PendingPlan.make(request, open_manifest(request.manifest))


def without_output(request: Request) -> Request:
    """For fetching and building, which must leave the study's folder alone."""
    return replace(request, out=None, resume=False, key=None)


def _stored(study: Study) -> Study:
    return Study.model_validate(Redactor.for_this_machine().data(study.model_dump(mode="json")))


def _save(study: Study, folder: Path) -> Study:
    data = _stored(study).model_dump(mode="json")
    write_whole(folder / STUDY, json.dumps(data, indent=1) + "\n")
    return study


def _begun(inquiry: Inquiry, folder: RunFolder, budget_s: float | None, resume: bool) -> Study:
    fresh = inquiry.new(budget_s)
    if not resume:
        destination.refuse_used(folder)
        return fresh
    stored = read_study(folder.path)
    destination.refuse_changed(folder, "question", stored.question, _stored(fresh).question)
    kept = stored.model_dump(include={"rounds", "unbuilt"}) | {"asked": stored.asked}
    return fresh.model_copy(update=kept)


def _measuring_s(folder: RunFolder) -> float:
    """Each launch's, until its journal was written. Builds and pauses before --resume are not."""
    entries = zip(folder.journal(), folder.journal_files(), strict=False)
    ends = ((entry, datetime.fromtimestamp(path.stat().st_mtime, UTC)) for entry, path in entries)
    return sum(max(0, (end - entry.started_at).total_seconds()) for entry, end in ends)


def _run_round(inquiry: Inquiry, asked: Round, request: Request, folder: RunFolder) -> float:
    """The seconds that it measured for, with what a run does before and after its launches."""
    before, prepare = _measuring_s(folder), partial(inquiry.prepare, asked)
    is_begun, began = folder.plan_file.exists(), datetime.now(UTC)
    if not folder.result_file.exists():
        own = replace(request, out=folder.path, resume=is_begun, key=None)
        batch.finished(prepare, batch.prepared(prepare, own))
    began = max(began, folder.plan().created_at)
    return before + max(0.001, (datetime.now(UTC) - began).total_seconds())


def _say_progress(study: Study, strategy: Strategy) -> None:
    asked = study.asked[-1]
    text = f"Round {len(study.asked)}: {asked.purpose}"
    if isinstance(study.question, CapacityQuestion):
        log.info("%s at %s", text, load_text(study.question, asked.load))
        return
    text += f"; launches: {asked.launches}"
    if study.launches:
        launches = asked.launches if asked.purpose == "confirm" else strategy.launches_to_come
        left = min(launches, study.launches_left) * study.spent_s / study.launches
        text += f"; {duration_text(study.spent_s)} spent, about {duration_text(left)} left"
    log.info("%s", text)


def _require_same_machine(results: Sequence[Result], folder: RunFolder) -> None:
    def facts(result: Result) -> object:
        environment = result.environment
        return environment.hardware.name, environment.host.cpu, environment.runtime.name

    destination.refuse_changed(folder, "machine or runtime", facts(results[0]), facts(results[-1]))


def conduct(
    inquiry: Inquiry, request: Request, budget_s: float | None
) -> tuple[StudyResults, Path]:
    if request.key:
        openssh.check_key(request.key.expanduser())
    title = f"{inquiry.pending.manifest.name}-{inquiry.question.kind}"
    names = inquiry.pending.target.names[::-1]
    folder = destination.choose(request.out, title, names, request.resume, STUDY)
    with destination.claimed(folder):
        study = _begun(inquiry, folder, budget_s, request.resume)
        results = [load(folder.path / name) for name in study.ended_rounds]
        log.info("The study is in %s. If it is stopped, --resume goes on.", folder.path)
        while True:
            # The results are redacted, and the strategy finds its question's cells in them.
            strategy = STRATEGIES[study.kind](_stored(study), results)
            if len(study.asked) == len(results):
                if not (asked := strategy.next()):
                    break
                try:
                    inquiry.build(asked, request)
                except UnbuiltError as error:
                    log.info("Stepping round: %s", error)
                    unbuilt = study.unbuilt | {error.commit: error.why}
                    study = _save(study.model_copy(update={"unbuilt": unbuilt}), folder.path)
                    continue
                rounds = [*study.rounds, f"round-{len(results) + 1:03}"]
                longer = study.model_copy(update={"rounds": rounds, "asked": [*study.asked, asked]})
                study = _save(longer, folder.path)
            _say_progress(study, strategy)
            *before, asked = study.asked
            place = RunFolder(folder.path / study.rounds[-1])
            timed = asked.model_copy(update={"seconds": _run_round(inquiry, asked, request, place)})
            results.append(load(place.path))
            _require_same_machine(results, folder)
            study = _save(study.model_copy(update={"asked": [*before, timed]}), folder.path)
        _save(concluded(_stored(study), results, cache.place_of), folder.path)
    whole = opened(folder.path)
    assert isinstance(whole, StudyResults)
    return whole, folder.path
