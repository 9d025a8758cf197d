"""An equivalence test of whether a run got the figures of the run that it repeats."""

import math
from collections.abc import Sequence

from benchlock.analysis.compare import differences, relative
from benchlock.analysis.compare.clocks import Timed, main_metrics
from benchlock.analysis.stats import repeatability
from benchlock.analysis.stats.allowance import Run, change
from benchlock.analysis.stats.estimates import percent
from benchlock.analysis.stats.repeatability import LEVEL, MOST_ADVISED, verdict
from benchlock.base.files import sha256_of
from benchlock.manifest.params import FEWEST_LAUNCHES
from benchlock.records.ab_plan import SideName
from benchlock.records.comparison import USUAL_PERCENT, Ab, Original, RepeatedChange, Reproduction
from benchlock.records.environment import Environment
from benchlock.records.metric import Metric
from benchlock.records.result import Cell

# This is a fourteenth of what Q8_0 loses on Llama 3 8B. No choice of a quant turns on so little.
NEGLIGIBLE_KLD = 0.0001


def more_launches(base: Run, head: Run, tolerance: float) -> dict[SideName, int] | None:
    """Estimate how many more launches would settle the verdict if means and spreads stay the same.

    The reproducer's launches are tried first, since those are the easier to get.
    """
    counts = range(FEWEST_LAUNCHES, MOST_ADVISED + 1)
    for theirs, ours in (
        *((0, n) for n in counts),
        *((n, 0) for n in counts),
        *((n, n) for n in counts),
    ):
        sides = base.grown(theirs), head.grown(ours)
        if verdict(*sides, tolerance) != "inconclusive":
            return {"base": sides[0].n - base.n, "head": sides[1].n - head.n}
    return None


def texts_of(cell: Cell) -> list[str]:
    """Return a hash of each greedy text that the probes of a cell's launches made."""
    probes = (launch.evidence.probe for launch in cell.launches if not launch.error)
    return sorted({sha256_of(probe.texts[0])[:16] for probe in probes if probe and probe.texts})


def _of_quality(cell: Cell, theirs: float, tolerance_percent: float) -> RepeatedChange:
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


def rates_of(
    original: Original, environment: Environment, cell: Cell
) -> tuple[str, Metric, Metric] | None:
    """Return the name of the rate that the verdict rests on, and both runs' metrics for it."""
    theirs = original.metrics.get(cell.id, {})
    builds = (side.engines.get(cell.params.engine) for side in (original.environment, environment))
    names = main_metrics(cell.params.workload, *map(Timed.of, (theirs, cell.metrics), builds))
    if not names or theirs[names[0]].clock != cell.metrics[names[1]].clock:
        return None
    return names[1], theirs[names[0]], cell.metrics[names[1]]


def _change(original: Original, environment: Environment, cell: Cell) -> RepeatedChange:
    theirs = original.metrics[cell.id]
    tolerance = original.tolerance_percent
    if cell.status != "ok":
        return RepeatedChange(cell=cell.id, reason=f"{cell.status}: {cell.reason}")
    if "kld" in theirs and "kld" in cell.metrics:
        tolerance = USUAL_PERCENT if original.is_tolerance_claimed else tolerance
        return _of_quality(cell, theirs["kld"].mean, tolerance)
    if not (rates := rates_of(original, environment, cell)):
        return RepeatedChange(cell=cell.id, reason="the two runs timed no rate in the same way")
    name, before, after = rates
    base, head = map(Run.of_metric, (before, after))
    fewest = min(base.n, head.n)
    outcome = verdict(base, head, tolerance)
    interval = change(base, head).percents(LEVEL) if fewest > 1 else None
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


def compare(
    original: Original, environment: Environment, cells: Sequence[Cell], ab: Ab | None
) -> Reproduction:
    """Judge each cell against the original's, and list what differs between the two machines."""
    theirs = original.environment
    builds = {name: (theirs.engines.get(name), own) for name, own in environment.engines.items()}
    repeated = [cell for cell in cells if cell.id in original.metrics]
    changes = [_change(original, environment, cell) for cell in repeated]
    rates = {
        cell.id: both[1:]
        for cell in repeated
        if cell.status == "ok" and (both := rates_of(original, environment, cell))
    }
    return Reproduction(
        original=original.provenance,
        tolerance_percent=original.tolerance_percent,
        same_hardware=differences.is_same_device(theirs, environment),
        same_binaries={
            n: a.binaries == b.binaries for n, (a, b) in builds.items() if a and a.binaries
        },
        cells=relative.with_relative_changes(changes, rates, original.tolerance_percent),
        differences=differences.between(
            theirs, environment, (original.throttled, differences.throttled(cells)), builds.values()
        ),
        ab=ab,
        original_ab=original.ab,
    )
