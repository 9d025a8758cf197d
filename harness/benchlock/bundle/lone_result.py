"""Computing the figures of a result.json again, where its plan and journal are not at hand.

A result holds every timing sample, so its speeds, latencies and ratios can be derived from it
alone. It holds neither sensor readings nor the run that a reproduction repeated, so what rests on
those is left out.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchlock.analysis.judge import judge
from benchlock.base.errors import BadInputError
from benchlock.records.ab_plan import AbPlan, Pairing
from benchlock.records.comparison import Ab, RepeatedChange, Reproduction
from benchlock.records.plan import Plan, PlannedCell
from benchlock.records.result import Cell, Result
from benchlock.records.samples import Entry, Sample

log = logging.getLogger(__name__)
_NO_READINGS = "the sensor readings are in the run's folder or bundle, and not in this file"
_NO_ORIGINAL = "the publisher's launches are in the run's folder or bundle, and not in this file"


def checkable_part(stated: Result, source: Path) -> Result:
    """Return the result without the figures and verdicts that its own samples cannot give."""
    if stated.origin == "imported":
        return stated
    comparison = stated.comparison
    if isinstance(comparison, Reproduction):
        changes = [RepeatedChange(cell=c.cell, reason=_NO_ORIGINAL) for c in comparison.cells]
        comparison = comparison.model_copy(update={"cells": changes})
    cells = list(map(_without_sensor_figures, stated.cells))
    if (cells, comparison) != (stated.cells, stated.comparison):
        log.warning(
            "%s is apart from its journal, so its sensor figures and reproduction verdicts are "
            "left out. Name the run's folder or bundle to see them.",
            source,
        )
    return stated.model_copy(update={"cells": cells, "comparison": comparison, "idle_power_w": {}})


def _without_sensor_figures(cell: Cell) -> Cell:
    left_out = [name for name, metric in cell.metrics.items() if metric.clock == "sensor"]
    metrics = {name: metric for name, metric in cell.metrics.items() if name not in left_out}
    unknown = cell.unknown | dict.fromkeys(left_out, _NO_READINGS)
    return cell.model_copy(update={"metrics": metrics, "unknown": unknown})


def recomputed(stated: Result, source: Path) -> Result:
    """Return the result with each figure replaced by the one that its own samples give."""
    if stated.origin == "imported":
        return stated.model_copy(update={"cells": list(map(_imported_again, stated.cells))})
    entries = (entry for cell in stated.cells for entry in _entries(cell))
    try:
        # A log is named by its launch's number in the journal.
        derived = judge(_plan(stated), sorted(entries, key=lambda entry: entry.log))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise BadInputError(
            f"{source}: its samples give no figures ({error}). Name the run's folder or bundle."
        ) from error
    cells = list(map(_with_figures, stated.cells, derived.cells))
    comparison = derived.comparison
    if isinstance(stated.comparison, Reproduction):
        comparison = stated.comparison.model_copy(update={"ab": derived.ab})
    update = {"cells": cells, "comparison": comparison, "method": derived.method}
    return stated.model_copy(update=update)


def _imported_again(cell: Cell) -> Cell:
    """Return an imported cell with the figures of the row that it was read from."""
    from benchlock.bundle.importers.cells import tests_of
    from benchlock.bundle.importers.rows import Row

    metrics = {}
    with suppress(ValueError):
        for test in tests_of(Row("", cell.imported.row), "model", None) if cell.imported else ():
            if test.params.workload == cell.params.workload:
                metrics = test.metrics
    return cell.model_copy(update={"metrics": metrics})


def _entries(cell: Cell) -> Iterator[Entry]:
    """Rebuild a cell's journal entries, with the samples that were measured in each."""
    measured: dict[int, list[Sample]] = defaultdict(list)
    previous = None
    for sample in cell.samples:
        # A failed attempt has the same launch number as the one that made up for it, which is last.
        if sample.warmup or (previous and sample.repeat < previous.repeat):
            measured[sample.launch] = []
        if not sample.warmup:
            measured[sample.launch].append(sample)
        previous = sample
    failed = {launch.launch for launch in cell.launches if launch.error}
    usual_count = max((len(measured[number]) for number in measured.keys() - failed), default=0)
    for launch in cell.launches:
        samples = [] if launch.error or launch.pilot else measured[launch.launch][-usual_count:]
        yield Entry(**vars(launch), cell=cell.id, samples=samples)


def _plan(result: Result) -> Plan:
    outside = {name for name, build in result.environment.engines.items() if build.outside}
    cells = [
        PlannedCell(
            id=cell.id,
            params=cell.params,
            # A check that needs sensor readings may be what failed, and it cannot fail here.
            skipped=cell.reason if cell.status != "ok" else None,
            given_weights=cell.params.engine not in outside,
            baseline=cell.baseline.engine if cell.baseline else None,
        )
        for cell in result.cells
    ]
    shared = ("run_id", "created_at", "salt", "manifest", "environment", "models")
    ab_plan = _ab_plan(result.ab, result) if result.ab else None
    fields = {name: getattr(result, name) for name in (*shared, "label", "prices")}
    fields["runs_over_time"] = {
        cell.id: {name: metric.runs_over_time for name, metric in cell.metrics.items()}
        for cell in result.cells
    }
    return Plan(schema=1, **fields, cells=cells, schedule=[], duel=ab_plan)


def _ab_plan(ab: Ab, result: Result) -> AbPlan:
    pairings = [Pairing(base=c.base, head=c.cell, control=c.control) for c in ab.cells]
    # The plan chose the metric only if both sides of every test were compared by the same one.
    metrics = {cell.id: cell.metrics for cell in result.cells}
    names = set()
    for change in (change for change in ab.cells if change.metric):
        base = metrics[change.base].get(change.metric or "")
        names.add(change.metric if base and base.mean == change.base_mean else None)
    metric = names.pop() if len(names) == 1 else None
    return AbPlan(
        sides=ab.sides, pairings=pairings, margin_percent=ab.margin_percent, metric=metric
    )


def _with_figures(stated: Cell, derived: Cell) -> Cell:
    """Return the stated cell with the derived figures."""
    unknown = {name: stated.unknown.get(name, why) for name, why in derived.unknown.items()}
    update = {name: getattr(derived, name) for name in ("bounds", "by_turn", "by_depth")}
    for name in ("baseline", "plain"):
        if (against := getattr(stated, name)) and against.ratios:
            update[name] = getattr(derived, name)
    if stated.status == "ok" and derived.status != "ok":
        update |= {"status": derived.status, "reason": derived.reason, "checks": derived.checks}
    return stated.model_copy(update=update | {"metrics": derived.metrics, "unknown": unknown})
