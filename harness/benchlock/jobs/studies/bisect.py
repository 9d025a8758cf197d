"""`benchlock bisect`: its commits and cells, and the A/Bs of its rounds."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import checkouts, failures, revisions
from benchlock.builds.own_build import OwnBuild
from benchlock.builds.revisions import GitError, Repository
from benchlock.cache import cache
from benchlock.jobs import batch, run
from benchlock.jobs.studies import pairs
from benchlock.jobs.studies.study import StudyJob, UnbuiltError, pending_plan, without_output
from benchlock.manifest import matrix
from benchlock.manifest.workloads import WORKLOADS
from benchlock.planning import sides
from benchlock.planning.pending_plan import PendingPlan, Request, defaults_for
from benchlock.planning.sides import Side, Toolchain
from benchlock.records.ab_plan import SIDES, StoredSide
from benchlock.records.redaction import Redactor
from benchlock.records.study import BisectQuestion, Round

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Asked:
    repo: Path
    good: str
    bad: str
    toolchain: Toolchain
    share_source: bool = False


def _repository(folder: Path) -> Repository:
    try:
        return Repository(Path(Repository(folder.expanduser()).ask("rev-parse", "--show-toplevel")))
    except GitError as error:
        raise BadInputError(f"--repo {folder}: {error}. Name a git checkout.") from error


def inquiry(request: Request, asked: Asked) -> StudyJob:
    if request.prebuilt or request.allocation:
        raise BadInputError("bisect builds each commit here. Drop --prebuilt and --runtime slurm.")
    repository, pending = _repository(asked.repo), pending_plan(request)
    manifest, document = pending.manifest, pending.document
    controls = matrix.controls(manifest, defaults_for(pending.target))
    can_build = [
        name
        for name, each in manifest.engines.items()
        if each.build or each.command or (each.is_pinned and each.kind == "llama.cpp")
    ]
    cells = [
        cell.params
        for cell in pending.cells
        if not cell.skipped and cell.id not in controls and cell.params.engine in can_build
        if WORKLOADS[cell.params.workload].is_timed
    ]
    if not cells:
        raise BadInputError(
            f"{document.path} has no cell that can run on an engine that can be built. "
            'Add llama.cpp, or an engine with "build" and "command".'
        )
    name = cells[0].engine
    if any(params.engine != name for params in cells):
        log.info("Bisecting %s. --only engine=NAME chooses another.", name)
    if (engine := manifest.engines[name]).is_pinned:
        revisions.checkout(repository.folder)
    elif asked.toolchain != Toolchain():
        raise BadInputError(f"{name} has a build of its own. Drop the compiler's options.")
    elif key := checkouts.leaves_repository(document, engine, repository):
        raise BadInputError(
            f'{document.path}, engines.{name}: "{key}" is outside {repository.folder}, so every '
            "commit would run the same program. Point it inside --repo."
        )
    commits = repository.history(asked.good, asked.bad)
    subjects = list(map(repository.subject, commits)) if asked.share_source else []
    own = [params for params in cells if params.engine == name]
    question = BisectQuestion(commits=commits, subjects=subjects, cells=own)
    log.info("%d commits after %s; tests: %d", len(commits) - 1, commits[0][:12], len(own))
    rounds = _Rounds(question, repository, asked.toolchain, asked.share_source)
    return StudyJob(question, pending, rounds.prepare, rounds.build)


@dataclass(frozen=True)
class _Rounds:
    question: BisectQuestion
    repository: Repository
    toolchain: Toolchain
    share_source: bool

    def _checkout(self, pending: PendingPlan, commit: str) -> checkouts.Checkout | None:
        name = self.question.cells[0].engine
        engine = pending.manifest.engines[name]
        own = OwnBuild(pending.document, name, engine)
        return None if engine.is_pinned else checkouts.Checkout(self.repository, commit, own)

    def _side(self, pending: PendingPlan, commit: str, cell: int | None) -> pairs.SideCells:
        cells = self.question.cells if cell is None else [self.question.cells[cell]]
        if checkout := self._checkout(pending, commit):
            return pairs.SideCells(Side(StoredSide(name=commit)), checkout.engine, cells)
        folder = str(self.repository.folder)
        side = sides.from_text(
            commit, "base", folder, pending.target, self.toolchain, self.share_source
        )
        return pairs.SideCells(side, pending.manifest.engines[cells[0].engine], cells)

    def prepare(self, asked: Round, request: Request) -> run.Job:
        assert asked.commits
        assert asked.pairs
        if self.toolchain.host_compiler:
            request = replace(request, runtime="native")
        pending, commits = pending_plan(request), [self.question.commits[n] for n in asked.commits]
        for checkout in filter(None, (self._checkout(pending, each) for each in commits)):
            if request.dry_run:
                return run.ready(request, pending)
            checkout.build()
        both = {s: self._side(pending, c, asked.cell) for s, c in zip(SIDES, commits, strict=True)}
        return run.ready(request, pairs.paired(pending, both, asked.pairs))

    def build(self, asked: Round, request: Request) -> None:
        """Build each commit by itself, so that it is known which one fails."""
        assert asked.commits
        for number in asked.commits:
            commit = self.question.commits[number]
            cache.remembered("subjects", commit, partial(self.repository.subject, commit))
            build = partial(self._build, asked, request, number)
            try:
                if number in (0, len(self.question.commits) - 1):
                    failures.build_end(build)
                    continue
                message = failures.lasting_error(build, partial(self._rebuild_first, request))
            except (MissingRequirementError, BadInputError) as error:
                raise type(error)(f"At {commit[:12]}: {error}") from error
            if message:
                redactor = Redactor.for_manifest(pending_plan(request).manifest)
                raise UnbuiltError(commit, failures.first_error(redactor.prose(message)))

    def _build(self, asked: Round, request: Request, number: int) -> None:
        alone = partial(self.prepare, asked.model_copy(update={"commits": (number, number)}))
        # The first compile's estimate is far too high for those that follow it.
        batch.built(alone, without_output(request), number == 0)
        checkout = self._checkout(pending_plan(request), self.question.commits[number])
        if checkout and number == len(self.question.commits) - 1:
            checkout.refuse_outside_program()

    def _rebuild_first(self, request: Request) -> None:
        # llama.cpp's compile needs no network, and its faults are known by their messages.
        if checkout := self._checkout(pending_plan(request), self.question.commits[0]):
            checkout.build_again()
