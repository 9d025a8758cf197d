"""Chooses the commits and tests of `bisect`, and makes each round an A/B of two commits."""

import logging
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.units import count_text
from benchlock.builds import revisions, steps
from benchlock.builds.compiling import Toolchain
from benchlock.builds.own_build import Checkout, OwnBuild, leaves_repository
from benchlock.builds.revisions import GitError, Repository
from benchlock.manifest import matrix
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import Params
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import SIDES, SideName, StoredSide
from benchlock.records.redaction import Redactor
from benchlock.run.experiment import Experiment, defaults_for
from benchlock.run.pairing import Side, paired, with_launches
from benchlock.run.request import Request
from benchlock.run.study import Rounds, Session
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources.git import GitRevision
from benchlock.sources.local import LocalBuild
from benchlock.sources.source import Context, Source
from benchlock.studies.bisect.strategy import BisectQuestion, BisectRound, BisectStudy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BisectOptions:
    """The options of `benchlock bisect`."""

    repo: Path
    good: str
    bad: str
    toolchain: Toolchain
    share_source: bool = False

    def rounds(self, request: Request, base: Experiment) -> "_BisectRounds":
        """Return the maker of this bisection's rounds, which knows its commits and tests."""
        if request.prebuilt or request.engines or request.allocations:
            raise BadInputError(
                "bisect builds each commit here. Drop --engine, --prebuilt and --runtime slurm."
            )
        repository = _repository(self.repo)
        cells = _cells_of_one_engine(base)
        name = cells[0].engine
        engine = base.manifest.engines[name]
        if engine.is_supplied:
            revisions.checkout(repository.folder)
        elif self.toolchain != Toolchain():
            raise BadInputError(f"{name} has its own build command. Drop the compiler's options.")
        elif key := leaves_repository(base.document, engine, repository):
            raise BadInputError(
                f'{base.document.path}, engines.{name}: "{key}" is outside {repository.folder}, so '
                "every commit would run the same program. Point it inside --repo."
            )
        commits = repository.history(self.good, self.bad)
        subjects = list(map(repository.subject, commits)) if self.share_source else []
        tests = count_text(len(cells), "test")
        log.info("Bisecting %d commits after %.12s, with %s.", len(commits) - 1, commits[0], tests)
        folder = str(repository.folder)
        context = Context(
            base.document, base.target, request.build, folder, self.toolchain, self.share_source
        )
        question = BisectQuestion(commits=commits, subjects=subjects, cells=cells)
        return _BisectRounds(question, repository, context, OwnBuild(base.document, name, engine))


def _repository(folder: Path) -> Repository:
    try:
        return Repository(Path(Repository(folder.expanduser()).ask("rev-parse", "--show-toplevel")))
    except GitError as error:
        raise BadInputError(f"--repo {folder}: {error}. Name a git checkout.") from error


def _cells_of_one_engine(base: Experiment) -> list[Params]:
    """Return the timed cells of the first engine that can be built from a commit."""
    controls = matrix.controls(base.manifest, defaults_for(base.target))
    buildable = [
        name
        for name, engine in base.manifest.engines.items()
        if engine.build or engine.command or (engine.is_supplied and engine.kind == "llama.cpp")
    ]
    cells = [
        cell.params
        for cell in base.cells
        if not cell.skipped and cell.id not in controls and cell.params.engine in buildable
        if WORKLOADS[cell.params.workload].is_timed
    ]
    if not cells:
        raise BadInputError(
            f"{base.document.path} has no test that can run on an engine that can be built. "
            'Add llama.cpp, or an engine with "build" and "command".'
        )
    name = cells[0].engine
    if any(params.engine != name for params in cells):
        log.info("Bisecting %s. --only engine=NAME chooses another.", name)
    return [params for params in cells if params.engine == name]


@dataclass(frozen=True)
class _BuildInClone(LocalBuild):
    """The user's own engine as one commit has it, built in a clone of the repository."""

    checkout: Checkout = field(kw_only=True)

    def adapt(self, engine: Engine) -> Engine | None:
        return self.checkout.engine if engine == self.checkout.own.engine else engine

    def check(self, name: str, engine: Engine) -> None:
        pass  # The clone's programs do not exist until they are built.

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        self.checkout.build()
        return super().provide(name, engine, stack)


@dataclass(frozen=True)
class _BisectRounds(Rounds[BisectStudy, BisectRound]):
    question: BisectQuestion
    repository: Repository
    context: Context
    own_build: OwnBuild

    def _checkout(self, number: int) -> Checkout | None:
        if self.own_build.engine.is_supplied:
            return None
        return Checkout(self.repository, self.question.commits[number], self.own_build)

    def experiment(self, step: BisectRound, base: Experiment) -> Experiment:
        cells = self.question.cells if step.cell is None else [self.question.cells[step.cell]]
        alone = base.with_cells([with_launches(params, step.pairs) for params in cells])
        sides: dict[SideName, Side] = {}
        for name, number in zip(SIDES, step.commits, strict=True):
            commit = self.question.commits[number]
            source: Source
            if checkout := self._checkout(number):
                source = _BuildInClone(base.document, checkout=checkout)
                sides[name] = Side(alone, StoredSide(name=commit), source)
            else:
                source = GitRevision.resolve(commit, self.context)
                sides[name] = Side(alone, source.stored(), source)
        return paired(sides)

    def prepare(
        self, study: BisectStudy, step: BisectRound, session: Session
    ) -> BisectStudy | None:
        """Build each commit by itself, so that it is known which one fails."""
        for number in step.commits:
            commit = self.question.commits[number]
            cache.remembered("subjects", commit, partial(self.repository.subject, commit))
            build = partial(self._build_commit, step, session, number)
            try:
                if number in (0, len(self.question.commits) - 1):
                    steps.build_end(build)
                    continue
                message = steps.lasting_error(build, self._rebuild_first_commit)
            except (MissingRequirementError, BadInputError) as error:
                raise type(error)(f"At {commit[:12]}: {error}") from error
            if message:
                redactor = Redactor.for_manifest(session.base.manifest)
                why = steps.first_error(redactor.prose(message))
                log.info("Skipping commit %s: the build failed (%s)", commit[:12], why)
                return study.model_copy(update={"unbuilt": study.unbuilt | {commit: why}})
        return None

    def _build_commit(self, step: BisectRound, session: Session, number: int) -> None:
        with session.provide(step.model_copy(update={"commits": (number, number)})):
            checkout = self._checkout(number)
            if checkout and number == len(self.question.commits) - 1:
                checkout.refuse_outside_program()

    def _rebuild_first_commit(self) -> None:
        # llama.cpp's compile needs no network, and its faults are known by their messages.
        if checkout := self._checkout(0):
            checkout.build_again()
