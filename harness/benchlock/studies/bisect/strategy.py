"""The strategy of `bisect`: it reads the rounds' A/Bs, deals with their failures, and concludes."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from benchlock.analysis import commands
from benchlock.analysis.compare.paired import gain_of
from benchlock.analysis.stats.estimates import Estimate, Spread, percent
from benchlock.analysis.study import FEWEST_ATTEMPTS, Strategy, failure_streak, is_hopeless, pause_s
from benchlock.base.validation import Record
from benchlock.manifest.params import Params
from benchlock.records.cell_key import CellKey
from benchlock.records.comparison import Interval
from benchlock.records.reasons import Code
from benchlock.records.result import Result
from benchlock.records.study import Question, Round, Study
from benchlock.studies.bisect.bisection import (
    LEAST_NOISE,
    SEARCH_PAIRS,
    Bisection,
    Comparison,
    Step,
)

Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
# A commit is skipped when it has failed in this many rounds, each right after one that worked.
FAILURES_TO_SKIP = 2


class BisectQuestion(Question):
    compares_builds: ClassVar[bool] = True

    kind: Literal["bisect"] = "bisect"
    commits: Annotated[list[Commit], Field(min_length=2)]
    """The commits of the range, the oldest first."""
    subjects: list[str] = Field(default_factory=list)
    """The commits' subjects. They are stored only with --share-source."""
    cells: list[Params]


class BisectAnswer(Record):
    commit: Commit | None = None
    commits: list[Commit] | None = None
    """The range that holds the change, if no single commit can be named."""
    change_percent: float | None = None
    """The change from the last working commit before the range to the range's last commit."""
    ci_percent: Interval | None = None
    cell: int
    """The index of the test in `question.cells`."""
    whole_percent: float
    """The change from the oldest commit to the newest."""


class BisectRound(Round):
    commits: tuple[int, int]
    cell: int | None = None
    pairs: int


class BisectStudy(Study):
    answer: BisectAnswer | None = None
    asked: Sequence[BisectRound] = ()
    question: BisectQuestion
    unbuilt: dict[Commit, str] = Field(default_factory=dict)
    """The commits that do not build, each with its build's error."""

    @property
    def is_settled(self) -> bool:
        # An answer that is a range of commits may narrow, if the skipped ones build next time.
        return super().is_settled and not (self.answer and self.answer.commits)


class Failure(NamedTuple):
    """Why one side of a round gave no figure."""

    commit: int
    reason: str
    is_certain: bool = False
    """True if the commit computes wrongly, which no fault of the machine explains."""


class Outcome(NamedTuple):
    """The comparisons that one round gave, and the failures of those that it did not."""

    comparisons: Sequence[Comparison]
    failures: Sequence[Failure] = ()


def _read_round(question: BisectQuestion, result: Result) -> Outcome:
    """Return a round's outcome. The commits are taken from its result, not from the study."""
    assert result.ab
    sides = result.ab.sides["base"], result.ab.sides["head"]
    hashes = (side.revision.commit if side.revision else side.name for side in sides)
    base, head = map(question.commits.index, hashes)
    cells = {cell.id: cell for cell in result.cells}
    keys = [CellKey.of(params).without("engine") for params in question.cells]
    comparisons = []
    failures = []
    for change in result.ab.cells:
        params = cells[change.cell].params
        if gain := gain_of(change):
            test = keys.index(CellKey.of(params).without("engine"))
            comparisons.append(Comparison((base, head), gain, params.launches, test))
            continue
        blamed = []
        for commit, cell in ((base, cells[change.base]), (head, cells[change.cell])):
            if cell.status != "ok" and cell.reason_code != Code.OTHER_SIDE_FAILED:
                is_wrong = any((c.name, c.outcome) == ("perplexity", "fail") for c in cell.checks)
                blamed.append(Failure(commit, f"{cell.status}: {cell.reason}", is_wrong))
        failures += blamed or [Failure(head, str(change.reason))]
    return Outcome(comparisons, failures)


def _change_text(gain: Estimate) -> str:
    low, high = gain.percents()
    return f"{percent(gain.value):+.1f}% ({low:+.1f} to {high:+.1f})"


class Search(Strategy):
    """A bisection over rounds that may fail, which tells a broken commit from a passing fault.

    After a round without a figure, the two ends, which are known to work, are compared again. Only
    a failure that comes right after a round that worked counts against a commit.
    """

    def __init__(self, study: BisectStudy, outcomes: Sequence[Outcome]) -> None:
        self._study = study
        self._question = study.question
        self._commits = study.question.commits
        self._outcomes = outcomes
        self._needs_check = False
        self.skipped = {self._commits.index(name): why for name, why in study.unbuilt.items()}
        """The reason for each commit that is left out, by its number."""
        last = len(self._commits) - 1
        failure_counts = Counter[int]()
        working = {0, last}
        for comparisons, failures in outcomes:
            for commit, reason, is_certain in failures:
                failure_counts[commit] += not self._needs_check
                # A commit that has given a figure before is given more chances.
                allowed = FAILURES_TO_SKIP * (2 if commit in working else 1)
                if 0 < commit < last and (is_certain or failure_counts[commit] >= allowed):
                    self.skipped[commit] = reason
            for commit in {commit for comparison in comparisons for commit in comparison.span}:
                working.add(commit)
                failure_counts[commit] = 0
            self._needs_check = not comparisons and not any(f.is_certain for f in failures)
        rounds = [outcome.comparisons for outcome in outcomes if outcome.comparisons]
        self.state = Bisection(last, rounds, set(self.skipped))

    @property
    def launches_to_come(self) -> float:
        return self.state.rounds_left * 2 * (SEARCH_PAIRS + 1)

    @property
    def _streak(self) -> Sequence[Round]:
        failed = [not outcome.comparisons for outcome in self._outcomes]
        return failure_streak(self._study, failed)

    @property
    def _keeps_failing(self) -> bool:
        # If no round has ever worked, the manifest is probably at fault, and waiting is no use.
        if not self.state.rounds:
            return len(self._streak) >= FEWEST_ATTEMPTS
        return is_hopeless(self._streak)

    def next(self) -> BisectRound | None:
        if not (step := self.state.next()) or self._keeps_failing:
            return None
        purpose: Literal["search", "confirm", "check"] = "search"
        if self.state.total_change and self._needs_check:
            purpose = "check"
            step = Step((0, self.state.last), SEARCH_PAIRS, step.cell)
        elif self.state.total_change and step.pairs > SEARCH_PAIRS:
            purpose = "confirm"
        cells = len(self._question.cells) if step.cell is None else 1
        # Each side is launched once more than there are pairs, to warm up.
        launches = cells * 2 * (step.pairs + 1)
        wait_s = pause_s(len(self._streak))
        if wait_s + launches * self._study.launch_s > self._study.left_s:
            return None
        return BisectRound(
            purpose=purpose,
            commits=step.span,
            cell=step.cell,
            pairs=step.pairs,
            launches=launches,
            wait_s=wait_s,
        )

    def conclusion(self, _locate: commands.Locate) -> tuple[BisectAnswer | None, str | None]:
        """Return what is known, and why the study is inconclusive if it is."""
        if not (answer := self._answer(self.state)):
            return None, self._why_no_difference()
        if not self.state.confirmed:
            return answer, self._why_stopped()
        if contradiction := self.state.contradiction:
            one, other = contradiction
            return BisectAnswer(cell=answer.cell, whole_percent=answer.whole_percent), (
                f"two comparisons {self._between(one.span)} contradict each other: "
                f"{_change_text(one.gain)} and {_change_text(other.gain)}"
            )
        return answer, self._why_not_the_only_step()

    def _answer(self, state: Bisection) -> BisectAnswer | None:
        if state.cell is None or not state.total_change:
            return None
        answer = BisectAnswer(cell=state.cell, whole_percent=percent(state.total_change.value))
        if not (step := state.confirmed):
            suspects = [self._commits[number] for number in state.suspects]
            return answer.model_copy(update={"commits": suspects})
        low, high = state.likeliest
        commits = self._commits[low + 1 : high + 1]
        fields: dict[str, object] = {"commits": commits} if commits[1:] else {"commit": commits[0]}
        fields |= {"change_percent": percent(step.value), "ci_percent": step.percents()}
        return answer.model_copy(update=fields)

    def _between(self, span: tuple[int, int]) -> str:
        return f"from {self._commits[span[0]][:12]} to {self._commits[span[1]][:12]}"

    def _why_not_the_only_step(self) -> str | None:
        if others := self.state.other_steps:
            where = (
                f"by {_change_text(gain)} {self._between(span)}" for span, gain in others.items()
            )
            return (
                "more than one commit changes the speed. Besides the step that was found, it "
                f"changes {', and '.join(where)}. Bisect between those commits next"
            )
        if rest := self.state.unexplained:
            return (
                f"the step that was found leaves {_change_text(rest)} of the whole change "
                "unexplained. Either another commit changes the speed too, or the machine is noisy"
            )
        return None

    def _why_stopped(self) -> str:
        if self._keeps_failing:
            return f"the launches keep failing ({self._outcomes[-1].failures[0].reason})"
        return "the budget is spent" if self.state.next() else "no single step explains the change"

    def _why_no_difference(self) -> str:
        if not (ends := self.state.ends()):
            reasons = [failure.reason for _, failures in self._outcomes for failure in failures]
            return f"the ends cannot be compared: {reasons[-1] if reasons else 'no round ran'}"
        clearest = min(ends.values(), key=lambda gain: gain.p_value)
        why = f"the two ends are not shown to differ: {_change_text(clearest)}"
        return f"{why}, and {self._why_stopped()}" if self.state.next() else why


class Bisecting(Search):
    """The bisection of a real study, whose outcomes are read from its rounds' results."""

    def __init__(self, study: BisectStudy, results: Sequence[Result]) -> None:
        super().__init__(study, [_read_round(study.question, result) for result in results])
        self._results = results

    def conclusion_of_method_3(self) -> tuple[BisectAnswer | None, str | None]:
        """Return what method 3 concluded, which skipped a commit at its first failure."""
        rounds = [
            _paired_t_estimates(outcome.comparisons, result)
            for outcome, result in zip(self._outcomes, self._results, strict=True)
        ]
        failures = (failure for outcome in self._outcomes for failure in outcome.failures)
        failed = {f.commit for f in failures if f.reason.startswith(("failed", "invalid"))}
        state = _Method3Bisection(self.state.last, rounds, {*self.skipped, *failed})
        return self._answer(state), None if state.confirmed else "no step was confirmed"


class _Method3Bisection(Bisection):
    """The bisection as method 3 did it, with a plain mean of log ratios, to verify its studies."""

    @staticmethod
    def pool(comparisons: Sequence[Comparison]) -> Estimate:
        pairs = [comparison.pairs for comparison in comparisons]
        mean = statistics.fmean([comparison.gain.value for comparison in comparisons], pairs)
        squares = sum(
            c.pairs * ((c.pairs - 1) * c.gain.error**2 + (c.gain.value - mean) ** 2)
            for c in comparisons
        )
        noise = max(LEAST_NOISE, math.sqrt(squares / (sum(pairs) - 1)))
        return Estimate(mean, noise / math.sqrt(sum(pairs)), sum(pairs) - 1)

    @property
    def total_change(self) -> Estimate | None:
        if not self.first_difference:
            return None
        cell, rounds = self.first_difference
        return self.ends(rounds)[cell]


def _paired_t_estimates(comparisons: Sequence[Comparison], result: Result) -> list[Comparison]:
    """Estimate a round's comparisons again, by the plain paired t-test."""
    assert result.ab
    metrics = {cell.id: cell.metrics for cell in result.cells}
    changes = [change for change in result.ab.cells if change.ci_percent]
    estimated = []
    for comparison, change in zip(comparisons, changes, strict=True):
        sides = (metrics[cell][str(change.metric)] for cell in (change.base, change.cell))
        means = zip(*(side.launch_means for side in sides), strict=True)
        spread = Spread.of([head / base for base, head in means])
        estimated.append(replace(comparison, gain=spread.estimate(), pairs=spread.n))
    return estimated


RECORD = BisectStudy
STRATEGY = Bisecting
