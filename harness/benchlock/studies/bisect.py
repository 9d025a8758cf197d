"""`bisect`'s strategy, on the A/Bs of a study."""

import math
from collections.abc import Iterator, Sequence

from benchlock.analysis import commands
from benchlock.analysis.stats.estimates import percent
from benchlock.manifest.params import PROTOCOL, work_of
from benchlock.records.reasons import OTHER_SIDE_FAILED
from benchlock.records.result import Result
from benchlock.records.study import BisectAnswer, BisectQuestion, Round, Study
from benchlock.studies.bisection import PAIRS, Bisection, Comparison

_NOT_THE_WORK = {"engine", *PROTOCOL}


class Bisecting:
    def __init__(self, study: Study, results: Sequence[Result]) -> None:
        assert isinstance(study.question, BisectQuestion)
        self._study, self._question, self._results = study, study.question, results
        self._commits = study.question.commits
        self.broken = {self._commits.index(name): why for name, why in study.unbuilt.items()}
        """Why a commit is stepped round."""
        rounds = [list(self._comparisons(result)) for result in results]
        self.state = Bisection(len(self._commits) - 1, rounds, set(self.broken))

    def _comparisons(self, result: Result) -> Iterator[Comparison]:
        """The commits are those that the run itself names."""
        assert result.ab
        sides = result.ab.sides
        named = (
            each.revision.commit if each.revision else each.name
            for each in (sides["base"], sides["head"])
        )
        base, head = map(self._commits.index, named)
        cells = {cell.id: cell for cell in result.cells}
        works = [work_of(params, _NOT_THE_WORK) for params in self._question.cells]
        for change in result.ab.cells:
            before, after = cells[change.base], cells[change.cell]
            if change.ci_percent and (name := change.metric):
                means = before.metrics[name].launch_means, after.metrics[name].launch_means
                logs = [math.log(b / a) for a, b in zip(*means, strict=True)]
                yield Comparison(
                    base, head, logs, works.index(work_of(after.params, _NOT_THE_WORK))
                )
            for commit, cell in ((base, before), (head, after)):
                is_own = not str(cell.reason).startswith(OTHER_SIDE_FAILED)
                is_broken = is_own and cell.status in ("invalid", "failed")
                if is_broken and 0 < commit < len(self._commits) - 1:
                    self.broken[commit] = f"{cell.status}: {cell.reason}"

    @property
    def launches_to_come(self) -> float:
        return self.state.rounds_left * 2 * (PAIRS + 1)

    def next(self) -> Round | None:
        step = self.state.next()
        if not step or (self._results and not self.state.ends()):
            return None
        cells = len(self._question.cells) if step.cell is None else 1
        if (launches := cells * 2 * (step.pairs + 1)) > self._study.launches_left:
            return None
        return Round(
            purpose="search" if step.pairs == PAIRS or step.cell is None else "confirm",
            commits=(step.base, step.head),
            cell=step.cell,
            pairs=step.pairs,
            launches=launches,
        )

    def conclusion(self, _locate: commands.Locate) -> tuple[BisectAnswer | None, str | None]:
        state = self.state
        if state.cell is None or not state.whole:
            return None, self._why_not_begun()
        found = BisectAnswer(cell=state.cell, whole_percent=percent(state.whole.value))
        if not (step := state.confirmed):
            suspects = [self._commits[n] for n in state.suspects]
            why = "the budget is spent" if state.next() else "no single step explains the change"
            return found.model_copy(update={"commits": suspects}), why
        low, high = state.likeliest
        commits = self._commits[low + 1 : high + 1]
        which: dict[str, object] = {"commits": commits} if commits[1:] else {"commit": commits[0]}
        figures = {"change_percent": percent(step.value), "ci_percent": step.percents()}
        return found.model_copy(update=which | figures), None

    def _why_not_begun(self) -> str:
        if not (ends := self.state.ends()):
            changes = (change for each in self._results if each.ab for change in each.ab.cells)
            return (
                f"the ends cannot be compared: {next((e.reason for e in changes), 'no round ran')}"
            )
        clearest = min(ends.values(), key=lambda each: each.p)
        low, high = clearest.percents()
        return (
            f"the two ends are not shown to differ: {percent(clearest.value):+.1f}% "
            f"({low:+.1f} to {high:+.1f})"
        )
