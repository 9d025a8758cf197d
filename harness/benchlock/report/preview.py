"""What a run would do, as `--dry-run` prints it."""

from pydantic import Field

from benchlock.base.pydantic_models import Record
from benchlock.builds.work import Work
from benchlock.records.plan import PlannedCell


class Preview(Record):
    """The cells of a planned run, and the downloads and builds that it needs."""

    title: str = Field(exclude=True)
    hardware: str
    image: str
    runtime: str
    cells: list[PlannedCell]
    work: list[Work]
    notes: list[str] = Field(default_factory=list)
