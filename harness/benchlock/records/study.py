"""What study.json holds: a question, the runs that were made for it, and the answer."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import read_json
from benchlock.base.pydantic_models import Record
from benchlock.base.validation import parse
from benchlock.manifest.params import Params
from benchlock.records.comparison import Interval

STUDY = "study.json"
Settings = dict[str, Any]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]


class TuneQuestion(Record):
    kind: Literal["tune"] = "tune"
    goal: str
    """A rate."""
    cell: Params
    """With the engine's own defaults for all that is searched."""
    candidates: list[Settings]
    """What each changes in that cell."""
    max_kld: float | None = None


class TuneAnswer(Record):
    settings: Settings
    """Keys of a manifest. There are none where the defaults won."""
    change_percent: float | None
    """Against the defaults, in pairs that ran after the choice. Null if the defaults do not run."""
    ci_percent: Interval | None
    verdict: Literal["faster", "slower", "unchanged", "inconclusive"]
    tok_s: float
    default_tok_s: float | None
    command: str | None


class BisectQuestion(Record):
    kind: Literal["bisect"] = "bisect"
    commits: Annotated[list[Commit], Field(min_length=2)]
    """The oldest first."""
    subjects: list[str]
    cells: list[Params]


class BisectAnswer(Record):
    commit: Commit | None = None
    commits: list[Commit] | None = None
    """Where the culprit cannot be told from its neighbours."""
    change_percent: float | None = None
    """From the last commit before them that works, to the last of them."""
    ci_percent: Interval | None = None
    cell: int
    """Of the question's."""
    whole_percent: float
    """From one end to the other."""


class CapacityQuestion(Record):
    kind: Literal["capacity"] = "capacity"
    by: Literal["concurrency", "rate"]
    cell: Params
    """With the limits, and the server's settings."""
    start: float | None = None
    """The first load. Without one, a lone stream's pace gives the first rate."""
    turns: int = Field(default=1, ge=1)
    """The fewest requests that a stream sends in one repeat."""


class CapacityAnswer(Record):
    concurrency: int | None = None
    rate: float | None = None
    """One of the two is set. It is 0 if even a lone stream misses the limits."""
    limited_by: str
    """The key of the limit that broke, `errors`, or `queue` for one that kept growing."""
    broke_at: float
    output_tok_s: float | None


Question = TuneQuestion | BisectQuestion | CapacityQuestion
StudyAnswer = TuneAnswer | BisectAnswer | CapacityAnswer
Kind = Literal["tune", "bisect", "capacity"]


class Round(Record):
    """What a strategy asks for: some candidates, a comparison of two commits, or a load."""

    purpose: Literal["quality", "search", "confirm"]
    candidates: list[int] = Field(default_factory=list)
    commits: tuple[int, int] | None = None
    cell: int | None = None
    pairs: int | None = None
    load: float | None = None
    requests: int | None = None
    launches: int
    seconds: float | None = None
    """What its measuring took, once it is over."""


class Study(Record):
    schema_: Literal[1] = Field(alias="schema")
    kind: Kind
    method: int
    name: str
    status: Literal["running", "answered", "inconclusive"] = "running"
    answer: StudyAnswer | None = None
    reason: str | None = None
    """Why it is inconclusive."""
    budget_s: float | None
    rounds: list[Annotated[str, Field(pattern=r"^round-\d+$")]] = Field(default_factory=list)
    """The run folders beside this file."""
    asked: list[Round] = Field(default_factory=list)
    """One for each of those."""
    unbuilt: dict[Commit, str] = Field(default_factory=dict)
    """The commits that do not build, with the end of what their build said."""
    question: Annotated[Question, Field(discriminator="kind")]

    @property
    def ended_rounds(self) -> list[str]:
        return [name for name, each in zip(self.rounds, self.asked, strict=False) if each.seconds]

    @property
    def spent_s(self) -> float:
        return sum(each.seconds or 0 for each in self.asked)

    @property
    def launches(self) -> int:
        """Of the rounds that have ended."""
        return sum(each.launches for each in self.asked if each.seconds)

    @property
    def launches_left(self) -> float:
        """In the budget, at the pace so far."""
        if self.budget_s is None or not self.launches:
            return float("inf")
        return (self.budget_s - self.spent_s) * self.launches / self.spent_s


def parse_study(data: Any, source: object) -> Study:
    kind, schema = (data.get(key) if isinstance(data, dict) else None for key in ("kind", "schema"))
    is_later = isinstance(schema, int) and schema > 1
    if is_later or (isinstance(kind, str) and kind not in get_args(Kind)):
        raise MissingRequirementError(f"{source} was made by a newer benchlock. Upgrade it.")
    return parse(Study, data, source)


def read_study(folder: Path) -> Study:
    return parse_study(read_json(folder / STUDY), folder / STUDY)
