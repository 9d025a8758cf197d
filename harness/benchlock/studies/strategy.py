"""The interface of a study's strategy, and the answer that follows from a study's rounds."""

from collections.abc import Callable, Sequence
from typing import Protocol

from benchlock.analysis.commands import Locate, nowhere
from benchlock.records.result import Result
from benchlock.records.study import Conclusion, Round, Study
from benchlock.studies import setup_facts
from benchlock.studies.bisect import Bisecting
from benchlock.studies.capacity import Capacity
from benchlock.studies.tune import Tuning


class Strategy(Protocol):
    """The decisions of one kind of study, as pure functions of the rounds that have ended.

    A strategy also decides what to do after a failure: a retry is just another round.
    """

    def next(self) -> Round | None:
        """Return the round to run next, or null if the study is over or its budget is spent."""

    @property
    def launches_to_come(self) -> float:
        """Roughly how many more launches the study needs, if the budget allows them."""

    def conclusion(self, locate: Locate, /) -> Conclusion:
        """Return the answer. `locate` finds the weights for a command that the answer holds."""

    def conclusion_of_method_3(self) -> Conclusion:
        """Return what method 3 concluded, which tells its honest studies from edited ones."""


STRATEGIES: dict[str, Callable[[Study, Sequence[Result]], Strategy]] = {
    "tune": Tuning,
    "bisect": Bisecting,
    "capacity": Capacity,
}


def with_conclusion(study: Study, conclusion: Conclusion) -> Study:
    answer, reason = conclusion
    status = "inconclusive" if reason else "answered"
    return study.model_copy(update={"answer": answer, "reason": reason, "status": status})


def concluded(study: Study, results: Sequence[Result], locate: Locate = nowhere) -> Study:
    """Return the study with the status and the answer that its rounds give."""
    conclusion = STRATEGIES[study.question.kind](study, results).conclusion(locate)
    if changed := setup_facts.changed(study.question, results):
        conclusion = None, f"the {changed} changed between the rounds"
    return with_conclusion(study, conclusion)
