"""What a run would do, as `--dry-run` prints it."""

from pydantic import Field

from benchlock.base.pydantic_models import Record
from benchlock.base.units import count_text, duration_text
from benchlock.builds.work import Work
from benchlock.records.plan import PlannedCell


class Duration(Record):
    """The predicted seconds of measuring, without downloads and builds. Null means unknown."""

    low: float | None
    typical: float | None
    high: float | None
    tests_left_out: int
    """The number of tests whose time cannot be predicted."""
    reason: str | None
    """Why the first of those cannot."""

    def notes(self) -> list[str]:
        """Return a sentence on the time, unless no test is to run."""
        if not (self.low and self.typical and self.high):
            return [f"The time for measuring is unknown: {self.reason}."] if self.reason else []
        low, typical, high = map(duration_text, (self.low, self.typical, self.high))
        text = f"Measuring will take about {typical} ({low} to {high})"
        if self.tests_left_out:
            text += f", not counting {count_text(self.tests_left_out, 'test')}: {self.reason}"
        return [f"{text}."]


class Preview(Record):
    """The cells of a planned run, and the downloads and builds that it needs."""

    title: str = Field(exclude=True)
    hardware: str
    image: str
    runtime: str
    cells: list[PlannedCell]
    work: list[Work]
    notes: list[str] = Field(default_factory=list)
    measuring_s: Duration | None = None
