"""An A/B: its two sides, and which of their cells run in pairs."""

from typing import Literal

from pydantic import Field

from benchlock.base.pydantic_models import Record, Sha256
from benchlock.recipes.build_inputs import CMAKE_OPTIONS

SideName = Literal["base", "head"]
SIDES: tuple[SideName, SideName] = ("base", "head")
PATCH = "changes.patch"
# The first release put it before a side's own options. Now every compile has it.
CACHEABLE = "-DCMAKE_UNITY_BUILD_RELOCATABLE=ON"


class Revision(Record):
    """A tree of llama.cpp, told so that someone without the checkout can make it."""

    commit: str = Field(pattern=r"^[0-9a-f]{40}$")
    uncommitted: bool = False
    tree: str = Field(pattern=r"^[0-9a-f]{40}$")
    """Git's hash of what was compiled."""
    start: str = Field(pattern=r"^[0-9a-f]{40}$")
    """The newest commit that others can fetch. The side's patch leads from it to the tree."""
    repository: str | None = Field(default=None, pattern=r"^https://[\w./-]+$")
    """Null unless it is on a public forge."""


class StoredSide(Record):
    name: str
    """As the user gave it."""
    settings: list[str] = Field(default_factory=list)
    revision: Revision | None = None
    image: str | None = None
    """Where the build was taken from an image, which of images/ that was."""
    engines: list[str] = Field(default_factory=list)
    """Those that get the build of the revision or image."""
    files: dict[str, Sha256] = Field(default_factory=dict)
    """That build's recipe and patch. A copy of each is in the run folder, under sides/."""
    arguments: dict[str, str] = Field(default_factory=dict)

    @property
    def lacks_source(self) -> bool:
        """True if the side has unpushed or uncommitted changes whose patch was not stored."""
        if not self.revision or PATCH in self.files:
            return False
        return self.revision.uncommitted or self.revision.start != self.revision.commit

    @property
    def options(self) -> str:
        """Those for CMake that the user added."""
        return self.arguments.get(CMAKE_OPTIONS, "").removeprefix(CACHEABLE).strip()


class Pairing(Record):
    base: str
    head: str
    control: bool = False

    def order(self, pair: int) -> tuple[str, str]:
        return (self.head, self.base) if pair % 2 else (self.base, self.head)


class AbPlan(Record):
    sides: dict[SideName, StoredSide]
    pairings: list[Pairing]
    margin_percent: float = Field(ge=0, le=100)
    metric: str | None = None
    """The rate that decides, if not each workload's main one."""
