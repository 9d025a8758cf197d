"""Whether a run got the figures of the run that it repeats, and how closely it can be repeated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare import differences
from benchlock.analysis.compare.run_cell import Timed, main_metrics
from benchlock.analysis.stats import repeatability
from benchlock.analysis.stats.estimates import Estimate, Spread, percent, total, welch
from benchlock.analysis.stats.repeatability import LEVEL, MOST_ADVISED, Run, verdict, verdict_of
from benchlock.base.files import sha256_of
from benchlock.manifest.params import FEWEST_LAUNCHES
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import (
    USUAL_PERCENT,
    Ab,
    Original,
    RelativeChange,
    RepeatedChange,
    Reproduction,
    SideName,
)
from benchlock.records.machine import Environment
from benchlock.records.metric import Metric
from benchlock.records.plan import Plan
from benchlock.records.result import Cell, Result

# KLDs this close count as equal. It is a fourteenth of the KLD of Q8_0 on Llama 3 8B.
NEGLIGIBLE_KLD = 0.0001
# The default tolerance is never wider than this, since `reproduced` would then say too little.
WIDEST_DEFAULT_PERCENT = 25


def _most_similar(change: RepeatedChange, others: Sequence[RepeatedChange]) -> RepeatedChange:
    """Return the cell that likeliest shares a bottleneck: the same rate, at the nearest speed."""

    def distance(other: RepeatedChange) -> tuple[bool, float]:
        speeds = (other.base_mean or 1) / (change.base_mean or 1)
        return other.metric != change.metric, abs(math.log(speeds))

    return min(others, key=distance)


def _points_to(
    change: RepeatedChange, reference: RepeatedChange, ratio: Estimate, tolerance_percent: float
) -> Literal["machine", "figure"] | None:
    """Say whether a cell's difference points to another machine or to a wrong figure.

    Another machine moves similar cells together and leaves their ratio. A wrong figure moves alone.
    """
    if change.verdict != "differs":
        return None
    ratio_verdict = verdict_of(ratio, tolerance_percent)
    if ratio_verdict == "reproduced":
        return "machine"
    # Prefill and decode have other bottlenecks, so another machine may well move only one of them.
    is_alone = reference.verdict == "reproduced" and reference.metric == change.metric
    return "figure" if ratio_verdict == "differs" and is_alone else None


def with_relative_changes(
    changes: Sequence[RepeatedChange],
    rates: Mapping[str, tuple[Metric, Metric]],
    tolerance_percent: float,
) -> list[RepeatedChange]:
    """Add to each cell's change how its ratio to a similar cell changed between the two runs."""
    timed = [change for change in changes if change.cell in rates and change.ci_percent]
    if len(timed) < 2:
        return list(changes)
    gaps = {c.cell: welch(*(Spread.of(m.launch_means) for m in rates[c.cell])) for c in timed}
    relatives = {}
    for own in timed:
        reference = _most_similar(own, [other for other in timed if other is not own])
        ratio = total([gaps[own.cell], -gaps[reference.cell]])
        relatives[own.cell] = RelativeChange(
            reference=reference.cell,
            change_percent=percent(ratio.value),
            ci_percent=ratio.percents(LEVEL),
            points_to=_points_to(own, reference, ratio, tolerance_percent),
        )
    return [c.model_copy(update={"relative": relatives.get(c.cell)}) for c in changes]


def more_launches(base: Run, head: Run, tolerance: float) -> dict[SideName, int] | None:
    """Estimate how many more launches would settle the verdict if means and spreads stay the same.

    The reproducer's launches are tried first, since those are the easier to get.
    """
    counts = range(FEWEST_LAUNCHES, MOST_ADVISED + 1)
    trials = [(0, n) for n in counts] + [(n, 0) for n in counts] + [(n, n) for n in counts]
    for theirs, ours in trials:
        sides = base.with_launches(theirs), head.with_launches(ours)
        if verdict(*sides, tolerance) != "inconclusive":
            return {"base": sides[0].n - base.n, "head": sides[1].n - head.n}
    return None


def texts_of(cell: Cell) -> list[str]:
    """Return a hash of each greedy text that the probes of a cell's launches made."""
    probes = (launch.evidence.probe for launch in cell.launches if not launch.error)
    return sorted({sha256_of(probe.texts[0])[:16] for probe in probes if probe and probe.texts})


def _kld_change(cell: Cell, theirs: float, tolerance_percent: float) -> RepeatedChange:
    """Compare two KLDs directly, since both runs scored the same tokens and neither has noise."""
    ours = cell.metrics["kld"].mean
    gap = abs(ours - theirs)
    within = 0 if gap <= NEGLIGIBLE_KLD else 100 * gap / theirs if theirs > 0 else None
    return RepeatedChange(
        cell=cell.id,
        metric="kld",
        base_mean=theirs,
        head_mean=ours,
        change_percent=100 * (ours / theirs - 1) if theirs > NEGLIGIBLE_KLD else None,
        verdict="reproduced" if within is not None and within <= tolerance_percent else "differs",
        within_percent=within,
    )


def _rates(
    original: Original, environment: Environment, cell: Cell
) -> tuple[str, Metric, Metric] | None:
    """Return the name of the rate that the verdict rests on, and both runs' metrics for it."""
    theirs = original.metrics.get(cell.id, {})
    builds = (side.engines.get(cell.params.engine) for side in (original.environment, environment))
    names = main_metrics(cell.params.workload, *map(Timed.of, (theirs, cell.metrics), builds))
    if not names or theirs[names[0]].clock != cell.metrics[names[1]].clock:
        return None
    return names[1], theirs[names[0]], cell.metrics[names[1]]


def _repeated_change(original: Original, environment: Environment, cell: Cell) -> RepeatedChange:
    theirs = original.metrics[cell.id]
    tolerance = original.tolerance_percent
    if cell.status != "ok":
        return RepeatedChange(cell=cell.id, reason=f"{cell.status}: {cell.reason}")
    if "kld" in theirs and "kld" in cell.metrics:
        tolerance = USUAL_PERCENT if original.is_tolerance_claimed else tolerance
        return _kld_change(cell, theirs["kld"].mean, tolerance)
    if not (rates := _rates(original, environment, cell)):
        return RepeatedChange(cell=cell.id, reason="the two runs timed no rate in the same way")
    name, before, after = rates
    base, head = map(Run.of_metric, (before, after))
    fewest = min(base.n, head.n)
    outcome = verdict(base, head, tolerance)
    interval = repeatability.change(base, head).percents(LEVEL) if fewest > 1 else None
    texts = set(original.texts.get(cell.id, ())), set(texts_of(cell))
    return RepeatedChange(
        cell=cell.id,
        metric=name,
        base_mean=before.mean,
        head_mean=after.mean,
        change_percent=percent(head.mean - base.mean),
        ci_percent=interval,
        verdict=outcome,
        more_launches=more_launches(base, head, tolerance) if outcome == "inconclusive" else None,
        within_percent=max(map(abs, interval)) if interval and fewest >= FEWEST_LAUNCHES else None,
        supported_percent=repeatability.supported_percent(base),
        drift_percent=percent(math.sqrt(max(base.drift, head.drift))),
        allowance_percent=percent(math.sqrt(max(base.allowance, head.allowance))),
        runs_over_time=(base.runs, head.runs),
        launches=(base.n, head.n),
        same_text=bool(texts[0] & texts[1]) if all(texts) else None,
    )


def judge(
    original: Original, environment: Environment, cells: Sequence[Cell], ab: Ab | None
) -> Reproduction:
    """Judge each cell against the original's, and list what differs between the two machines."""
    theirs = original.environment
    builds = {name: (theirs.engines.get(name), own) for name, own in environment.engines.items()}
    repeated = [cell for cell in cells if cell.id in original.metrics]
    changes = [_repeated_change(original, environment, cell) for cell in repeated]
    rates = {
        cell.id: both[1:]
        for cell in repeated
        if cell.status == "ok" and (both := _rates(original, environment, cell))
    }
    binaries = {n: a.binaries == b.binaries for n, (a, b) in builds.items() if a and a.binaries}
    throttling = original.throttled, differences.throttled(cells)
    return Reproduction(
        original=original.provenance,
        tolerance_percent=original.tolerance_percent,
        same_hardware=differences.is_same_device(theirs, environment),
        same_binaries=binaries,
        cells=with_relative_changes(changes, rates, original.tolerance_percent),
        differences=differences.between(theirs, environment, throttling, builds.values()),
        ab=ab,
        original_ab=original.ab,
    )


@dataclass(frozen=True)
class Support:
    """How closely one cell can be reproduced."""

    cell: Cell
    run: Run
    percent: float | None
    """The tightest tolerance that the cell's launches support, or None with fewer than three."""
    needed: int | None
    """The launches that the usual tolerance needs, or None if no number would reach it."""


def _main_rate(cell: Cell) -> Run | None:
    name = main_metric(cell.params.workload, cell.metrics)
    if cell.status != "ok" or not name or not WORKLOADS[cell.params.workload].is_timed:
        return None
    means = cell.metrics[name].launch_means
    return Run.of_metric(cell.metrics[name]) if means and min(means) > 0 else None


def of(result: Result) -> list[Support]:
    """Return how closely each cell that measured a speed can be reproduced, the weakest first."""
    supports = []
    for cell in result.cells:
        if run := _main_rate(cell):
            needed = repeatability.launches_for(run, USUAL_PERCENT)
            supports.append(Support(cell, run, repeatability.supported_percent(run), needed))
    return sorted(supports, key=lambda s: -math.inf if s.percent is None else -s.percent)


def rounded_up(percent: float) -> float:
    """Round a percentage up, so that it still holds as a tolerance."""
    return math.ceil(percent) if percent > 2 else math.ceil(10 * percent) / 10


def default_tolerance(result: Result) -> float:
    """Return the tolerance that a run claims, within the limits of a default.

    A claim below the usual tolerance holds for the publisher's machine, but two cards of one model
    commonly differ by more.
    """
    claim = max((support.percent or 0 for support in of(result)), default=0)
    return max(USUAL_PERCENT, min(WIDEST_DEFAULT_PERCENT, rounded_up(claim)))


def is_open(plan: Plan, cell: Cell) -> bool:
    """Tell whether more launches of a cell could still settle a verdict or reach a tolerance."""
    if not plan.further or not (own := _main_rate(cell)) or own.n >= repeatability.MOST_LAUNCHES:
        return False
    if not plan.original:
        return repeatability.lacks_support(own, plan.further.tolerance_percent)
    if not (both := _rates(plan.original, plan.environment, cell)):
        return False
    base, head = map(Run.of_metric, both[1:])
    return repeatability.is_open(base, head, plan.further.tolerance_percent)
