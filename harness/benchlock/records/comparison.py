"""The records of comparisons: an A/B's plan, and what A/Bs, reproductions and `compare` find."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field

from benchlock.base.validation import Record, Sha256
from benchlock.recipes.stack import EngineBuild, EngineOrigin
from benchlock.records.machine import Environment
from benchlock.records.metric import Metric, Ratio

SideName = Literal["base", "head"]
SIDES: tuple[SideName, SideName] = ("base", "head")
Interval = tuple[float, float]
# A reproduction has this tolerance, unless the user sets one or the bundle claims a wider one.
USUAL_PERCENT = 5


class StoredSide(EngineOrigin):
    """One side of an A/B, as a run stores it. Its name is the user's spelling of it."""

    settings: list[str] = Field(default_factory=list)
    engines: list[str] = Field(default_factory=list)
    """The names of the engines that use the side's build."""

    @classmethod
    def of(cls, origin: EngineOrigin, **fields: object) -> Self:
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


class Difference(Record):
    """A fact about the machine or its software that differs between two runs."""

    what: str
    base: str
    head: str


class Change(Record):
    """How one cell's main figure changed from the base to the head."""

    cell: str
    """The id of the head cell."""
    metric: str | None = None
    base_mean: float | None = None
    head_mean: float | None = None
    change_percent: float | None = None
    """The change from base to head. Above 0, the head is faster, or its KLD is higher."""
    ci_percent: Interval | None = None
    reason: str | None = None
    """Why there is no figure or no verdict."""


class PairedChange(Change):
    """An A/B's change, with a 95% interval, from a regression that allows for drift."""

    base: str
    verdict: Literal["faster", "slower", "unchanged", "inconclusive"] = "inconclusive"
    control: bool
    pairs: int
    void: list[int]
    """The indices of the pairs that were discarded because a launch failed."""
    won: int | None = None
    """The number of pairs in which the head was faster."""
    t: float | None = None
    p: float | None = None
    p_holm: float | None = None
    """The p-value with Holm's correction for the number of targets, or of controls."""
    paired_stdev_percent: float | None = None
    """The standard deviation of the pairs' log ratios."""
    paired_t: float | None = None
    """The statistic of Student's paired t-test, which takes the machine's drift for noise."""
    paired_p: float | None = None
    step_percent: float | None = None
    """The size of a sudden change in the machine's speed that affected both sides."""
    step_at_pair: int | None = None


class Ab(Record):
    """The outcome of an A/B."""

    kind: Literal["ab"] = "ab"
    sides: dict[SideName, StoredSide]
    margin_percent: float
    cells: list[PairedChange]
    geomean_percent: float | None = None
    """The geometric mean of the changes of the target cells that have an interval."""
    geomean_ci_percent: Interval | None = None


class Provenance(Record):
    run_id: str
    bundle_sha256: Sha256
    fingerprint: str | None
    """The fingerprint of the key that signed the bundle."""


class Original(Record):
    """What a reproduction keeps of the run that it repeats, judged by the same method."""

    provenance: Provenance
    tolerance_percent: float = Field(gt=0, lt=100)
    is_tolerance_claimed: bool = False
    """Whether the tolerance is the bundle's claim for its speeds, which a KLD does not need."""
    environment: Environment
    throttled: bool
    metrics: dict[str, dict[str, Metric]]
    """The rates of the original run's ok cells, by the cell's id."""
    texts: dict[str, list[str]] = Field(default_factory=dict)
    """The hashes of the greedy texts of the original run's ok cells, by the cell's id."""
    written_answers: list[str] = Field(default_factory=list)
    """The ids of the conversation cells whose histories held only pre-written answers."""
    ab: Ab | None = None


class RelativeChange(Record):
    """The change in a cell's ratio to a similar cell, which depends little on the machine."""

    reference: str
    """The id of the similar cell, in the same run, that the ratio is taken to."""
    change_percent: float
    ci_percent: Interval
    """Welch's 90% interval, without an allowance for drift, which the cells of one run share."""
    points_to: Literal["machine", "figure"] | None
    """Why a cell differs: `machine` if the ratio held, or `figure` if only this cell changed."""


class RepeatedChange(Change):
    """A reproduction's change, with Welch's 90% interval on the logs and an allowance for drift."""

    verdict: Literal["reproduced", "differs", "inconclusive"] = "inconclusive"
    more_launches: dict[SideName, int] | None = None
    """The further launches that a verdict needs, by the publisher (`base`) and here (`head`)."""
    within_percent: float | None = None
    """The tightest tolerance at which the cell would be `reproduced`. It needs three launches."""
    supported_percent: float | None = None
    """The tightest tolerance that the variation between the publisher's launches allows."""
    drift_percent: float | None = None
    """The standard deviation of the drift that was seen, on the side that shows more."""
    allowance_percent: float | None = None
    """The standard deviation that is allowed for drift, on the side that is allowed more."""
    runs_over_time: tuple[int, int] | None = None
    """The number of runs from which each side's drift is estimated. With none, it is assumed."""
    relative: RelativeChange | None = None
    launches: tuple[int, int] | None = None
    """The number of the publisher's launches, and of this run's."""
    same_text: bool | None = None
    """Whether the probes' greedy texts are equal. It does not change the verdict."""


class Reproduction(Record):
    """The outcome of repeating a published run."""

    kind: Literal["reproduction"] = "reproduction"
    original: Provenance
    tolerance_percent: float
    same_hardware: bool
    """False if the run is only a comparison of two cards or processors."""
    same_binaries: dict[str, bool]
    """Whether the binaries are the publisher's, for each engine whose programs were hashed."""
    cells: list[RepeatedChange]
    differences: list[Difference]
    """What differs between the machines, with the likeliest cause of a gap first."""
    ab: Ab | None = None
    original_ab: Ab | None = None

    @property
    def lost_findings(self) -> list[str]:
        """The cells where the original A/B was faster or slower, and this one was not."""
        ours = {change.cell: change.verdict for change in self.ab.cells} if self.ab else {}
        theirs = self.original_ab.cells if self.original_ab else []
        findings = (change for change in theirs if change.verdict in ("faster", "slower"))
        return [c.cell for c in findings if ours.get(c.cell, c.verdict) != c.verdict]

    @property
    def confirms(self) -> bool:
        return {cell.verdict for cell in self.cells} == {"reproduced"} and not self.lost_findings


class Match(Record):
    """A cell of the head run beside its counterpart in the base run, if it has one."""

    cell: str
    base: str | None = None
    ratios: dict[str, Ratio] = Field(default_factory=dict)
    """The ratios by metric, with the main one first."""
    base_mean: float | None = None
    head_mean: float | None = None
    """The numerator of the main ratio. Over launches, this and `base_mean` are geometric means."""
    differs: list[str] = Field(default_factory=list)
    refused: str | None = None


class Unpaired(Record):
    """The comparison of two runs that were measured separately."""

    base: str
    head: str
    """The id of the head run, as `base` is that of the base run."""
    cells: list[Match]
    differences: list[Difference]
