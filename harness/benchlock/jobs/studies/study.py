"""Running a study: one ordinary run for each round that its strategy asks for."""

import json
import logging
import math
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchlock.analysis.judge import METHOD
from benchlock.base.errors import BadInputError
from benchlock.base.files import write_whole
from benchlock.bundle import openssh
from benchlock.bundle.study_contents import StudyResults
from benchlock.jobs import batch, run
from benchlock.jobs.results import load, opened
from benchlock.planning import destination, planning
from benchlock.planning.manifests import open_manifest
from benchlock.planning.pending_plan import PendingPlan, Request
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Plan
from benchlock.records.redaction import Redactor
from benchlock.records.result import Result
from benchlock.records.study import STUDY, Question, Round, Study, read_study
from benchlock.studies import setup_facts
from benchlock.studies.strategy import STRATEGIES, concluded

log = logging.getLogger(__name__)
# A round may overrun the budget by this share of it, so that one that is nearly done is not lost.
OVERRUN = 0.1
_WATCH_S = 0.25


class UnbuiltError(BadInputError):
    """A commit between the two ends of a bisection does not build."""

    def __init__(self, commit: str, why: str) -> None:
        super().__init__(f"Skipping commit {commit[:12]}: the build failed ({why})")
        self.commit = commit
        self.why = why


class _OutOfTime(KeyboardInterrupt):
    """The budget has run out during a round, which is then stopped as by Ctrl-C."""


@dataclass(frozen=True)
class StudyJob:
    """A study that is ready to start: its question, and how to make the run of each round."""

    question: Question
    pending: PendingPlan
    """The plan that `run` would make of the study's manifest."""
    prepare: Callable[[Round, Request], run.Job]
    build: Callable[[Round, Request], None] = lambda *_: None
    """A function that builds what a round needs, or raises UnbuiltError."""

    def new(self, budget_s: float | None) -> Study:
        return Study(
            schema=1,
            kind=self.question.kind,
            method=METHOD,
            name=self.pending.manifest.name,
            budget_s=budget_s,
            question=self.question,
        )

    def first_job(self, request: Request) -> run.Job:
        """Return the run of the first round, which a dry run shows."""
        first = STRATEGIES[self.question.kind](self.new(None), []).next()
        assert first
        return batch.prepared(partial(self.prepare, first), replace(request, resume=False))

    def redacted(self, study: Study) -> Study:
        """Return the study as it is stored, with the same redaction as its rounds."""
        redactor = Redactor.for_manifest(self.pending.manifest)
        unbuilt = {commit: redactor.prose(why) for commit, why in study.unbuilt.items()}
        data = study.model_copy(update={"unbuilt": unbuilt}).model_dump(mode="json")
        return Study.model_validate(redactor.data(data))

    def save(self, study: Study, folder: RunFolder, **changes: object) -> Study:
        """Write the study with these changes to its folder, and return it."""
        study = study.model_copy(update=changes)
        data = self.redacted(study).model_dump(mode="json")
        # The answer comes from redacted rounds, and must stay exactly what they give.
        data |= study.model_dump(mode="json", include={"answer"})
        write_whole(folder.path / STUDY, json.dumps(data, indent=1) + "\n")
        return study


def pending_plan(request: Request) -> PendingPlan:
    return PendingPlan.make(request, open_manifest(request.manifest))


def without_output(request: Request) -> Request:
    """Return a request for fetching and building, which must leave the study's folder alone."""
    return replace(request, out=None, resume=False, key=None)


def _resumed(job: StudyJob, folder: RunFolder, budget_s: float | None) -> Study:
    """Return the stored study with a new budget. What failed before may be tried again."""
    stored = read_study(folder.path)
    fresh = job.new(budget_s)
    destination.refuse_changed(folder, "question", stored.question, job.redacted(fresh).question)
    kept = {"rounds", "asked", "abandoned_s"}
    # An answer that is a range of commits may narrow, if the skipped ones build this time.
    if stored.status == "answered" and not getattr(stored.answer, "commits", None):
        kept |= {"method", "resumed_after", "unbuilt"}
    fresh = fresh.model_copy(update={"resumed_after": len(stored.ended_rounds)})
    return fresh.model_copy(update={key: getattr(stored, key) for key in kept})


def _refuse_other_setup(
    job: StudyJob, request: Request, folder: RunFolder, first: Round, result: Result
) -> None:
    """Plan the first round again, and refuse if it would not run on what it ran on then."""

    def refuse_changed(now: Iterator[setup_facts.Fact]) -> None:
        before = setup_facts.of_run(result, job.question, with_rebuilt=True)
        if what := setup_facts.first_change([*before, *now]):
            destination.refuse_changed(folder, what, "before", "now")

    redactor = Redactor.for_manifest(job.pending.manifest)
    refuse_changed(setup_facts.of_manifest(redactor.data(job.pending.manifest.as_stored())))
    if request.allocation:
        # Only the node has the engines, so they are compared after the next round.
        return
    if request.runtime == "auto" and result.environment.runtime.name == "native":
        request = replace(request, runtime="native")
    again = job.prepare(first, without_output(request))
    own = planning.own_engines(again.pending)
    made = planning.fetch_and_build(again.pending, again.runtime, own)
    plan = planning.harness_request(made, folder.path, redactor).plan
    stored = Plan.model_validate(redactor.data(plan.model_dump(mode="json")))
    refuse_changed(setup_facts.of_run(stored, job.question, with_rebuilt=True))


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


def _run_round(
    job: StudyJob, study: Study, request: Request, folder: RunFolder
) -> tuple[float, bool]:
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
    is_limited = study.budget_s and study.launches and not request.allocation
    limit_s = study.left_s + OVERRUN * (study.budget_s or 0) if is_limited else math.inf
    if not folder.result_file.exists():
        prepare = partial(job.prepare, step)
        own = replace(request, out=folder.path, resume=folder.plan_file.exists(), key=None)
        try:
            with _time_limit(elapsed_s, limit_s):
                batch.finished(prepare, batch.prepared(prepare, own))
        except _OutOfTime:
            return elapsed_s(), False
    return elapsed_s(), True


def _without_last_round(job: StudyJob, study: Study, folder: RunFolder, seconds: float) -> Study:
    shutil.rmtree(folder.path / study.rounds[-1], ignore_errors=True)
    kept = {"rounds": study.rounds[:-1], "asked": study.asked[:-1]}
    return job.save(study, folder, abandoned_s=study.abandoned_s + seconds, **kept)


def _run_rounds(
    job: StudyJob, study: Study, results: Sequence[Result], request: Request, folder: RunFolder
) -> Study:
    """Run rounds until the strategy asks for no more, and return the study with its answer."""
    while True:
        # The results are redacted, and the strategy must find its question's tests in them.
        strategy = STRATEGIES[study.kind](job.redacted(study), results)
        if len(study.asked) == len(results):
            if not (step := strategy.next()):
                break
            try:
                job.build(step, request)
            except UnbuiltError as error:
                log.info("%s", error)
                study = job.save(study, folder, unbuilt=study.unbuilt | {error.commit: error.why})
                continue
            rounds = [*study.rounds, f"round-{len(results) + 1:03}"]
            study = job.save(study, folder, rounds=rounds, asked=[*study.asked, step])
        log.info("%s", study.progress_text(strategy.launches_to_come))
        place = RunFolder(folder.path / study.rounds[-1])
        seconds, has_ended = _run_round(job, study, request, place)
        if not has_ended:
            log.info("The budget ran out during this round, so it was stopped.")
            study = _without_last_round(job, study, folder, seconds)
            break
        results = [*results, load(place.path)]
        if what := setup_facts.changed(job.question, results):
            _without_last_round(job, study, folder, 0)
            raise BadInputError(
                f"The {what} changed since {folder.path} began, so the last round was discarded. "
                "Undo the change and add --resume, or start a new study."
            )
        timed = study.asked[-1].model_copy(update={"seconds": seconds})
        study = job.save(study, folder, asked=[*study.asked[:-1], timed])
    return concluded(job.redacted(study), results)


def run_study(job: StudyJob, request: Request, budget_s: float | None) -> tuple[StudyResults, Path]:
    """Run a study, or go on with one, and return it with its folder."""
    if request.key:
        openssh.check_key(request.key.expanduser())
    title = f"{job.pending.manifest.name}-{job.question.kind}"
    names = job.pending.target.names[::-1]
    folder = destination.choose(request.out, title, names, request.resume, STUDY)
    with destination.claimed(folder):
        if not request.resume:
            destination.refuse_used(folder)
        study = _resumed(job, folder, budget_s) if request.resume else job.new(budget_s)
        results = [load(folder.path / name) for name in study.ended_rounds]
        if results:
            _refuse_other_setup(job, request, folder, study.asked[0], results[0])
        log.info("The study is in %s. If it is stopped, --resume goes on.", folder.path)
        # A study that an older method answered stays as it is.
        if study.method == METHOD:
            job.save(_run_rounds(job, study, results, request, folder), folder)
    whole = opened(folder.path)
    assert isinstance(whole, StudyResults)
    return whole, folder.path
