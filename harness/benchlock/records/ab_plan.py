"""The plan of an A/B: its two sides, and the cells that run in pairs."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field

from benchlock.base.pydantic_models import Record
from benchlock.recipes.origin import EngineOrigin
from benchlock.recipes.stack import EngineBuild

SideName = Literal["base", "head"]
SIDES: tuple[SideName, SideName] = ("base", "head")


class StoredSide(EngineOrigin):
    """One side of an A/B, as a run stores it. Its name is the user's spelling of it."""

    settings: list[str] = Field(default_factory=list)
    engines: list[str] = Field(default_factory=list)
    """The names of the engines that use the side's build."""

    @classmethod
    def of(cls, origin: EngineOrigin, **fields: object) -> Self:
        """Return a side with this origin and these further fields."""
        return cls.model_validate(dict(origin) | fields)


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


def stored_origins(
    builds: Mapping[str, EngineBuild], ab_plan: AbPlan | None
) -> dict[str, tuple[EngineOrigin, str]]:
    """Return each engine's origin, and the folder of the run that holds its recipe's texts."""
    origins = {name: (b.origin, b.origin.folder) for name, b in builds.items() if b.origin}
    for side_name, side in ab_plan.sides.items() if ab_plan else ():
        origins |= dict.fromkeys(side.engines, (side, f"sides/{side_name}"))
    return origins
