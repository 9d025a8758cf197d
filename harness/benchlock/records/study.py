"""The records in study.json: a question, the runs that were made for it, and the answer."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field

from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import read_json
from benchlock.base.pydantic_models import Record
from benchlock.base.units import count_text, duration_text
from benchlock.base.validation import parse
from benchlock.manifest.params import Params
from benchlock.records.comparison import Interval

STUDY = "study.json"
Settings = dict[str, Any]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]


class Round(Record):
    """One run that a strategy asks for: some candidates, a comparison of two commits, or a load."""

    purpose: Literal["quality", "search", "confirm", "check"]
    """A `check` follows a failure, and repeats something that is known to work."""
    candidates: list[int] = Field(default_factory=list)
    commits: tuple[int, int] | None = None
    cell: int | None = None
    pairs: int | None = None
    load: float | None = None
    requests: int | None = None
    launches: int
    wait_s: float = 0
    """The pause before the round, in which a passing fault may end."""
    seconds: float | None = None
    """The time that the pause and the measuring took. It is null until the round has ended."""


class _Question(Record):
    compares_builds: ClassVar[bool] = False
    """Whether the rounds are meant to run different builds of the engine."""

    def round_text(self, step: Round) -> str:
        return count_text(step.launches, "launch")


class TuneQuestion(_Question):
    kind: Literal["tune"] = "tune"
    goal: str
    """The name of the rate to maximize, such as `decode_tok_s`."""
    cell: Params
    """The test, with the engine's own defaults for every setting that is tuned."""
    candidates: list[Settings]
    """The settings that each candidate changes in that test."""
    max_kld: float | None = None


class TuneAnswer(Record):
    settings: Settings
    """The advised settings, as keys of a manifest. They are empty if the defaults won."""
    change_percent: float | None
    """The best candidate's speed against the defaults, or null if the defaults do not run."""
    ci_percent: Interval | None
    verdict: Literal["faster", "slower", "unchanged", "inconclusive"]
    tok_s: float
    """The speed with the advised settings."""
    default_tok_s: float | None
    rejected_tok_s: float | None = None
    """The speed of the best candidate, if it was slower than the defaults."""
    command: str | None


class BisectQuestion(_Question):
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


class CapacityQuestion(_Question):
    kind: Literal["capacity"] = "capacity"
    by: Literal["concurrency", "rate"]
    cell: Params
    """The test, with its latency limits and the server's settings."""
    start: float | None = None
    """The first load. If it is null, the pace of a single stream gives the first rate."""
    turns: int = Field(default=1, ge=1)
    """The fewest requests that a stream sends in one repeat."""

    def load_text(self, load: float | None) -> str:
        if self.by == "rate" and load:
            return f"{load:g} requests/s"
        noun = "conversation" if self.cell.workload == "conversation" else "stream"
        return count_text(round(load or 1), noun)

    def round_text(self, step: Round) -> str:
        return self.load_text(step.load)


class CapacityAnswer(Record):
    concurrency: int | None = None
    rate: float | None = None
    """Either this or `concurrency` is set. It is 0 if even a single stream misses the limits."""
    limited_by: str
    """The key of the limit that broke, `errors`, or `queue` for one that kept growing."""
    broke_at: float
    output_tok_s: float | None


Question = TuneQuestion | BisectQuestion | CapacityQuestion
StudyAnswer = TuneAnswer | BisectAnswer | CapacityAnswer
Kind = Literal["tune", "bisect", "capacity"]
Conclusion = tuple[StudyAnswer | None, str | None]
"""A study's answer, and the reason if the study is inconclusive."""


class Study(Record):
    """A question, the rounds that have been run for it so far, and the answer once there is one."""

    schema_: Literal[1] = Field(alias="schema")
    kind: Kind
    method: int
    name: str
    status: Literal["running", "answered", "inconclusive"] = "running"
    answer: StudyAnswer | None = None
    reason: str | None = None
    """Why the study is inconclusive."""
    budget_s: float | None
    rounds: list[Annotated[str, Field(pattern=r"^round-\d+$")]] = Field(default_factory=list)
    """The names of the run folders beside this file."""
    asked: list[Round] = Field(default_factory=list)
    """What the strategy asked for in each of `rounds`."""
    resumed_after: int = Field(default=0, ge=0)
    """The number of rounds that had ended at the last --resume. Retries count from there."""
    abandoned_s: float = Field(default=0, ge=0)
    """The time spent on rounds that were stopped and discarded because the budget ran out."""
    unbuilt: dict[Commit, str] = Field(default_factory=dict)
    """The commits that do not build, each with its build's error."""
    question: Annotated[Question, Field(discriminator="kind")]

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

    @property
    def launches_left(self) -> float:
        """The number of launches that still fit in the budget, at the pace so far."""
        return self.left_s / self.launch_s if self.launch_s else math.inf

    def budget_advice(self, needed_s: float) -> str:
        """Return a sentence that names a budget with room for so many more seconds."""
        total_s = self.spent_s + max(needed_s, 2 * self.abandoned_s)
        # A fifth is added for the error of the estimate.
        return f"To go on, add --resume --budget {math.ceil(1.2 * total_s / 60)}m"

    def progress_text(self, launches_to_come: float) -> str:
        """Return a line on the last round, which is about to run, and on the time that is left."""
        step = self.asked[-1]
        text = f"Round {len(self.asked)}: {step.purpose}, {self.question.round_text(step)}"
        if step.wait_s:
            text += f", after a pause of {step.wait_s:g} s for the last failure to pass"
        if not self.launches:
            return text
        left_s = min(max(step.launches, launches_to_come) * self.launch_s, max(0, self.left_s))
        return f"{text}; {duration_text(self.spent_s)} spent, about {duration_text(left_s)} left"


def parse_study(data: Any, source: object) -> Study:
    kind, schema = (data.get(key) if isinstance(data, dict) else None for key in ("kind", "schema"))
    is_later = isinstance(schema, int) and schema > 1
    if is_later or (isinstance(kind, str) and kind not in get_args(Kind)):
        raise MissingRequirementError(f"{source} was made by a newer benchlock. Upgrade it.")
    return parse(Study, data, source)


def read_study(folder: Path) -> Study:
    return parse_study(read_json(folder / STUDY), folder / STUDY)
