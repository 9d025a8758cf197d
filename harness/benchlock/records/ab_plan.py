"""The plan of an A/B: its two sides, and the cells that run in pairs."""

from typing import Literal

from pydantic import Field

from benchlock.base.pydantic_models import Record, Sha256
from benchlock.recipes.build_inputs import CMAKE_OPTIONS

SideName = Literal["base", "head"]
SIDES: tuple[SideName, SideName] = ("base", "head")
PATCH = "changes.patch"
# Stored sides of the first release have this option before the user's. Every compile now has it.
CACHEABLE = "-DCMAKE_UNITY_BUILD_RELOCATABLE=ON"


class Revision(Record):
    """A source tree of llama.cpp, described so that someone without the checkout can rebuild it."""

    commit: str = Field(pattern=r"^[0-9a-f]{40}$")
    uncommitted: bool = False
    tree: str = Field(pattern=r"^[0-9a-f]{40}$")
    """Git's hash of the tree that was compiled."""
    start: str = Field(pattern=r"^[0-9a-f]{40}$")
    """The newest commit that others can fetch. The side's patch leads from it to the tree."""
    repository: str | None = Field(default=None, pattern=r"^https://[\w./-]+$")
    """The repository's URL, or null if it is not on a public forge."""


class StoredSide(Record):
    """One side of an A/B, as a run stores it."""

    name: str
    """The side as the user spelled it."""
    settings: list[str] = Field(default_factory=list)
    revision: Revision | None = None
    image: str | None = None
    """The name in images/ of the image that the build was copied from, if any."""
    engines: list[str] = Field(default_factory=list)
    """The names of the engines that use the build of the revision or image."""
    files: dict[str, Sha256] = Field(default_factory=dict)
    """The hashes of the build's recipe and shared patch, which the run keeps under sides/."""
    arguments: dict[str, str] = Field(default_factory=dict)

    @property
    def lacks_source(self) -> bool:
        """True if the side has unpushed or uncommitted changes whose patch was not stored."""
        if not self.revision or PATCH in self.files:
            return False
        return self.revision.uncommitted or self.revision.start != self.revision.commit

    @property
    def options(self) -> str:
        """The CMake options that the user added."""
        return self.arguments.get(CMAKE_OPTIONS, "").removeprefix(CACHEABLE).strip()


class Pairing(Record):
    """The ids of two cells whose launches alternate."""

    base: str
    head: str
    control: bool = False

    def order(self, pair: int) -> tuple[str, str]:
        return (self.head, self.base) if pair % 2 else (self.base, self.head)


class AbPlan(Record):
    """What an A/B adds to the plan of an ordinary run."""

    sides: dict[SideName, StoredSide]
    pairings: list[Pairing]
    margin_percent: float = Field(ge=0, le=100)
    metric: str | None = None
    """The rate that is compared, or null for each workload's main one."""
