"""What every study's strategy offers, and the answer that follows from a study's rounds."""

from collections.abc import Callable, Sequence
from typing import Protocol

from benchlock.analysis.commands import Locate, nowhere
from benchlock.records.result import Result
from benchlock.records.study import Round, Study, StudyAnswer
from benchlock.studies.bisect import Bisecting
from benchlock.studies.capacity import Capacity
from benchlock.studies.tune import Tuning


class Strategy(Protocol):
    @property
    def launches_to_come(self) -> float:
        """Roughly, if the budget lets it."""

    def next(self) -> Round | None: ...

    def conclusion(self, locate: Locate, /) -> tuple[StudyAnswer | None, str | None]:
        """With why it is inconclusive, if it is."""


STRATEGIES: dict[str, Callable[[Study, Sequence[Result]], Strategy]] = {
    "tune": Tuning,
    "bisect": Bisecting,
    "capacity": Capacity,
}


def concluded(study: Study, results: Sequence[Result], locate: Locate = nowhere) -> Study:
    answer, reason = STRATEGIES[study.question.kind](study, results).conclusion(locate)
    status = "inconclusive" if reason else "answered"
    return study.model_copy(update={"answer": answer, "reason": reason, "status": status})
