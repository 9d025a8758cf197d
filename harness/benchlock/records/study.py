"""The records in study.json: a question, the runs that were made for it, and the answer."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import read_json
from benchlock.base.units import count_text, duration_text
from benchlock.base.validation import Record, parse
from benchlock.records.study_kinds import KINDS, module_of

STUDY = "study.json"


class Round(Record):
    """One run that a strategy asks for. Each kind of study adds what the run is to measure."""

    purpose: Literal["quality", "search", "confirm", "check"]
    """A `check` follows a failure, and repeats something that is known to work."""
    launches: int
    wait_s: float = 0
    """The pause before the round, in which a passing fault may end."""
    seconds: float | None = None
    """The time that the pause and the measuring took. It is null until the round has ended."""


class Question(Record):
    """The question that a study is to answer. It must stay the same when the study is resumed."""

    compares_builds: ClassVar[bool] = False
    """Whether the rounds are meant to run different builds of the engine."""

    kind: str


class Study(Record):
    """A question, the rounds that have been run for it so far, and the answer once there is one.

    Each kind of study has a subclass, which narrows the types of `question`, `asked` and `answer`.
    """

    schema_: Literal[1] = Field(alias="schema")
    kind: str
    method: int
    name: str
    status: Literal["running", "answered", "inconclusive"] = "running"
    answer: Record | None = None
    reason: str | None = None
    """Why the study is inconclusive."""
    budget_s: float | None
    rounds: list[Annotated[str, Field(pattern=r"^round-\d+$")]] = Field(default_factory=list)
    """The names of the run folders beside this file."""
    asked: Sequence[Round] = ()
    """What the strategy asked for in each of `rounds`."""
    resumed_after: int = Field(default=0, ge=0)
    """The number of rounds that had ended at the last --resume. Retries count from there."""
    abandoned_s: float = Field(default=0, ge=0)
    """The time spent on rounds that were stopped and discarded because the budget ran out."""
    question: Question

    @property
    def is_settled(self) -> bool:
        """Whether the study has an answer that --resume could not improve."""
        return self.status == "answered"

    @property
    def ended_rounds(self) -> list[str]:
        return [name for name, step in zip(self.rounds, self.asked, strict=False) if step.seconds]

    @property
    def spent_s(self) -> float:
        return self.abandoned_s + sum(step.seconds or 0 for step in self.asked)

    @property
    def left_s(self) -> float:
        return math.inf if self.budget_s is None else self.budget_s - self.spent_s

    @property
    def launches(self) -> int:
        """The number of launches in the rounds that have ended."""
        return sum(step.launches for step in self.asked if step.seconds)

    @property
    def launch_s(self) -> float:
        """The mean time of a launch so far, without the pauses. It is 0 before the first."""
        measuring_s = sum(step.seconds - step.wait_s for step in self.asked if step.seconds)
        return max(0, measuring_s) / max(1, self.launches)

    def budget_advice(self, needed_s: float) -> str:
        """Return a sentence that names a budget with room for `needed_s` more seconds."""
        total_s = self.spent_s + max(needed_s, 2 * self.abandoned_s)
        # A fifth is added for the error of the estimate.
        return f"To go on, add --resume --budget {math.ceil(1.2 * total_s / 60)}m"

    def figures(self) -> dict[str, float | None]:
        """Return the figures that --require can name. They are null while there is no answer."""
        return {}

    def last_round_text(self) -> str:
        return count_text(self.asked[-1].launches, "launch")

    def progress_text(self, launches_to_come: float) -> str:
        """Return a line on the last round, which is about to run, and on the time that is left."""
        step = self.asked[-1]
        text = f"Round {len(self.asked)}: {step.purpose}, {self.last_round_text()}"
        if step.wait_s:
            text += f", after a pause of {step.wait_s:g} s for the last failure to pass"
        if not self.launches:
            return text
        left_s = min(max(step.launches, launches_to_come) * self.launch_s, max(0, self.left_s))
        return f"{text}; {duration_text(self.spent_s)} spent, about {duration_text(left_s)} left"


def parse_study(data: Any, source: object) -> Study:
    """Return the study that `data` holds, as the record of its kind."""
    fields = data if isinstance(data, dict) else {}
    kind = fields.get("kind")
    is_later = isinstance(fields.get("schema"), int) and fields["schema"] > 1
    if is_later or (isinstance(kind, str) and kind not in KINDS):
        raise MissingRequirementError(f"{source} was made by a newer benchlock. Upgrade it.")
    if not isinstance(kind, str):
        raise BadInputError(f'{source} is not a study: it has no "kind". Check the path.')
    record: type[Study] = module_of(kind, "strategy").RECORD
    return parse(record, data, source)


def read_study(folder: Path) -> Study:
    return parse_study(read_json(folder / STUDY), folder / STUDY)
