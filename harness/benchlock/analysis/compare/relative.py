"""The ratios between a reproduction's cells, which tell another machine from a wrong figure.

Another machine moves similar cells together and leaves their ratio. A wrong figure moves alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from benchlock.analysis.stats.estimates import Estimate, Spread, percent, total, welch
from benchlock.analysis.stats.repeatability import LEVEL, verdict_of
from benchlock.records.comparison import RelativeChange, RepeatedChange
from benchlock.records.metric import Metric


def _reference(change: RepeatedChange, others: Sequence[RepeatedChange]) -> RepeatedChange:
    """Return the cell that likeliest shares a bottleneck: the same rate, at the nearest speed."""

    def distance(other: RepeatedChange) -> tuple[bool, float]:
        speeds = (other.base_mean or 1) / (change.base_mean or 1)
        return other.metric != change.metric, abs(math.log(speeds))

    return min(others, key=distance)


def _points_to(
    change: RepeatedChange, reference: RepeatedChange, ratio: Estimate, tolerance_percent: float
) -> Literal["machine", "figure"] | None:
    if change.verdict != "differs":
        return None
    verdict = verdict_of(ratio, tolerance_percent)
    if verdict == "reproduced":
        return "machine"
    # Prefill and decode have other bottlenecks, so another machine may well move only one of them.
    is_alone = reference.verdict == "reproduced" and reference.metric == change.metric
    return "figure" if verdict == "differs" and is_alone else None


def with_relative_changes(
    changes: Sequence[RepeatedChange],
    rates: Mapping[str, tuple[Metric, Metric]],
    tolerance_percent: float,
) -> list[RepeatedChange]:
    """Add to each change that of its ratio to a similar cell. `rates` are theirs and ours."""
    timed = [change for change in changes if change.cell in rates and change.ci_percent]
    if len(timed) < 2:
        return list(changes)
    gaps = {c.cell: welch(*(Spread.of(m.launch_means) for m in rates[c.cell])) for c in timed}
    relatives = {}
    for change in timed:
        reference = _reference(change, [other for other in timed if other is not change])
        ratio = total([gaps[change.cell], -gaps[reference.cell]])
        relatives[change.cell] = RelativeChange(
            reference=reference.cell,
            change_percent=percent(ratio.value),
            ci_percent=ratio.percents(LEVEL),
            points_to=_points_to(change, reference, ratio, tolerance_percent),
        )
    return [c.model_copy(update={"relative": relatives.get(c.cell)}) for c in changes]
