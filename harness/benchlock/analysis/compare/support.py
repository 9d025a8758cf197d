"""How closely a run can be reproduced, and which of its cells need further launches."""

import math
from dataclasses import dataclass

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare import reproduction
from benchlock.analysis.stats import repeatability
from benchlock.analysis.stats.allowance import Run
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import USUAL_PERCENT
from benchlock.records.plan import Plan
from benchlock.records.result import Cell, Result

# Beyond this, `reproduced` would say too little to be given unasked.
WIDEST_DEFAULT_PERCENT = 25


@dataclass(frozen=True)
class Support:
    """How closely one cell can be reproduced."""

    cell: Cell
    run: Run
    percent: float | None
    """The tightest tolerance that its launches support, or None with fewer than three."""
    needed: int | None
    """The launches that the usual tolerance needs, or None if no number would reach it."""


def _run_of(cell: Cell) -> Run | None:
    name = main_metric(cell.params.workload, cell.metrics)
    if cell.status != "ok" or not name or not WORKLOADS[cell.params.workload].is_timed:
        return None
    means = cell.metrics[name].launch_means
    return Run.of_metric(cell.metrics[name]) if means and min(means) > 0 else None


def of(result: Result) -> list[Support]:
    """Return the support of each cell that measured a speed, the weakest first."""
    cells = [
        Support(
            cell,
            run,
            repeatability.supported_percent(run),
            repeatability.launches_for(run, USUAL_PERCENT),
        )
        for cell in result.cells
        if (run := _run_of(cell))
    ]
    return sorted(cells, key=lambda cell: -(float("inf") if cell.percent is None else cell.percent))


def rounded_up(percent: float) -> float:
    """Round a percentage up, so that it still holds as a tolerance."""
    return math.ceil(percent) if percent > 2 else math.ceil(10 * percent) / 10


def default_tolerance(result: Result) -> float:
    """Return the tolerance that a run claims, within the limits of a default.

    A claim below the usual tolerance holds for the publisher's machine, but two cards of one model
    commonly differ by more.
    """
    claim = max((cell.percent or 0 for cell in of(result)), default=0)
    return max(USUAL_PERCENT, min(WIDEST_DEFAULT_PERCENT, rounded_up(claim)))


def is_open(plan: Plan, cell: Cell) -> bool:
    """Tell whether more launches of a cell could still settle a verdict or reach a tolerance."""
    if not plan.further or not (own := _run_of(cell)) or own.n >= repeatability.MOST_LAUNCHES:
        return False
    if not plan.original:
        return repeatability.lacks_support(own, plan.further.tolerance_percent)
    if not (both := reproduction.rates_of(plan.original, plan.environment, cell)):
        return False
    base, head = map(Run.of_metric, both[1:])
    return repeatability.is_open(base, head, plan.further.tolerance_percent)
