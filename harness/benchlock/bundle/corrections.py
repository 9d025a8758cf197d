"""Computing a stored result again from its own samples, and finding where the two differ.

A result.json holds every timing sample, so its speeds, latencies and ratios can be derived from it
alone. It holds neither sensor readings nor the run that a reproduction repeated, so without its
journal the figures that rest on those are left out.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchlock.analysis.judge import judge
from benchlock.base.errors import BadInputError
from benchlock.base.validation import place
from benchlock.manifest.params import describe
from benchlock.records.comparison import Ab, AbPlan, Pairing, RepeatedChange, Reproduction
from benchlock.records.plan import Plan, PlannedCell
from benchlock.records.result import Cell, Result
from benchlock.records.samples import Entry, Sample

log = logging.getLogger(__name__)
_NO_READINGS = "the sensor readings are in the run's folder or bundle, and not in this file"
_NO_ORIGINAL = "the publisher's launches are in the run's folder or bundle, and not in this file"
_is_close = partial(math.isclose, rel_tol=1e-9, abs_tol=1e-9)
# The values of these keys are not compared, since wording may change without a new method.
_PROSE = {"benchlock_version", "method", "detail", "reason", "refused", "differs"}
# In a summary, each of these keys stands for its whole table, whose other values change with it.
_MAIN_KEYS = ("mean", "ratio", "change_percent", "outcome")
# A method has revised how these are derived, so an older result may rightly state other values.
_REVISED_IN_CELLS = {"mbu", "mfu", "checks", "unknown"}
_REVISED_IN_REPRODUCTIONS = {"ci_percent", "more_launches", "supported_percent", "within_percent"}


class Difference(NamedTuple):
    """A value of a result as it is stated and as it should be, with its path in the JSON."""

    at: tuple[int | str, ...]
    stated: Any
    due: Any

    def __str__(self) -> str:
        return f"{place(self.at)} is {str(self.stated)[:60]}, and should be {str(self.due)[:60]}"


def result_differences(stated: Result, due: Result) -> list[Difference]:
    """Return each value of a stored result that is not what its samples give, wording aside."""
    if stated == due:
        return []
    return list(differences(stated.model_dump(mode="json"), due.model_dump(mode="json")))


def is_revision(difference: Difference, due: Result) -> bool:
    """Return whether a change of method explains a difference in an older result."""
    at = difference.at
    if difference.stated is None or (at[-1], difference.due) == ("verdict", "inconclusive"):
        return True
    if at[0] == "cells" and at[2:] and isinstance(index := at[1], int):
        # Older methods compared different engines by the times that each engine reported.
        baseline = due.cells[index].baseline
        is_across_engines = at[2] == "baseline" and bool(baseline and baseline.differs)
        return is_across_engines or not _REVISED_IN_CELLS.isdisjoint(at[2:4])
    is_reproduction = due.kind == "reproduction" and at[:2] == ("comparison", "cells")
    return is_reproduction and not _REVISED_IN_REPRODUCTIONS.isdisjoint(at)


def differences(stated: Any, due: Any, at: tuple[int | str, ...] = ()) -> Iterator[Difference]:
    """Yield each place where two JSON values differ by more than wording or rounding."""
    if isinstance(stated, dict) and isinstance(due, dict):
        for key in dict.fromkeys([*stated, *due]):
            if at[-1:] == ("unknown",) and key in stated and key in due:
                continue
            if key not in _PROSE or "metrics" in at:
                yield from differences(stated.get(key), due.get(key), (*at, key))
    elif isinstance(stated, list) and isinstance(due, list) and len(stated) == len(due):
        for index, pair in enumerate(zip(stated, due, strict=True)):
            if pair[0] != pair[1]:
                yield from differences(*pair, (*at, index))
    elif isinstance(stated, float) and isinstance(due, float) and _is_close(stated, due):
        return
    elif stated != due:
        yield Difference(at, stated, due)


def summary(stated: Result, due: Result) -> list[str]:
    """Return a readable line for each corrected figure or check, under the name of its test."""
    changes = list(differences(_with_named_checks(stated), _with_named_checks(due)))
    tables = {change.at[:-1] for change in changes if change.at[-1] in _MAIN_KEYS}
    lines = []
    for at, old, new in changes:
        is_part = at[-1] not in _MAIN_KEYS and any(at[:n] in tables for n in range(len(at)))
        is_added = at[:2] == ("comparison", "cells") and old is None
        if is_part or is_added or at[2:3] == ("unknown",):
            continue
        name = at[:-1] if at[-1] in _MAIN_KEYS else at
        why = None
        text = place(name)
        if at[0] == "cells" and at[2:] and isinstance(index := at[1], int):
            cell = due.cells[index]
            text = place(name[2:]).removeprefix("metrics.")
            reasons = cell.unknown | {"status": cell.reason}
            reasons |= {f"checks.{c.name}": c.detail for c in cell.checks if c.outcome != "pass"}
            why = reasons.get(text)
            text = f"test {index + 1} ({describe(cell.params)}): {text}"
        lines.append(
            f"{text} was {_value_text(old)}, and is {_value_text(new)}{f': {why}' if why else ''}"
        )
    return lines


def _with_named_checks(result: Result) -> dict[str, Any]:
    data = result.model_dump(mode="json")
    for cell in data["cells"]:
        cell["checks"] = {check["name"]: check for check in cell["checks"]}
    return data


def _value_text(value: Any) -> str:
    if isinstance(value, dict):
        return next((_value_text(value[key]) for key in _MAIN_KEYS if key in value), "present")
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "absent" if value is None else str(value)[:60]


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
            "%s has no journal beside it, so its sensor figures and reproduction verdicts are "
            "left out. Name the run's folder or bundle to see them.",
            source,
        )
    return stated.model_copy(update={"cells": cells, "comparison": comparison, "idle_power_w": {}})


def _without_sensor_figures(cell: Cell) -> Cell:
    left_out = [name for name, metric in cell.metrics.items() if metric.clock == "sensor"]
    metrics = {name: metric for name, metric in cell.metrics.items() if name not in left_out}
    unknown = cell.unknown | dict.fromkeys(left_out, _NO_READINGS)
    return cell.model_copy(update={"metrics": metrics, "unknown": unknown})


def recompute(stated: Result, source: Path) -> Result:
    """Return the result with each figure replaced by the one that its own samples give."""
    if stated.origin == "imported":
        from benchlock.bundle.importers.cells import with_metrics_of_row

        return stated.model_copy(update={"cells": list(map(with_metrics_of_row, stated.cells))})
    entries = (entry for cell in stated.cells for entry in _rebuild_journal(cell))
    try:
        # A log is named by its launch's number in the journal.
        derived = judge(_rebuild_plan(stated), sorted(entries, key=lambda entry: entry.log))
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


def _rebuild_journal(cell: Cell) -> Iterator[Entry]:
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


def _rebuild_plan(result: Result) -> Plan:
    external = {name for name, build in result.environment.engines.items() if build.outside}
    cells = [
        PlannedCell(
            id=cell.id,
            params=cell.params,
            # A check that needs sensor readings may be what failed, and it cannot fail here.
            skipped=cell.reason if cell.status != "ok" else None,
            given_weights=cell.params.engine not in external,
            baseline=cell.baseline.engine if cell.baseline else None,
        )
        for cell in result.cells
    ]
    shared = ("run_id", "created_at", "salt", "manifest", "environment", "models")
    ab_plan = _rebuild_ab_plan(result.ab, result) if result.ab else None
    fields = {name: getattr(result, name) for name in (*shared, "label", "prices")}
    fields["runs_over_time"] = {
        cell.id: {name: metric.runs_over_time for name, metric in cell.metrics.items()}
        for cell in result.cells
    }
    return Plan(schema=1, **fields, cells=cells, schedule=[], duel=ab_plan)


def _rebuild_ab_plan(ab: Ab, result: Result) -> AbPlan:
    pairings = [Pairing(base=c.base, head=c.cell, control=c.control) for c in ab.cells]
    # The plan chose the metric only if both sides of every test were compared by the same one.
    metrics = {cell.id: cell.metrics for cell in result.cells}
    names = set()
    for change in ab.cells:
        if change.metric:
            base = metrics[change.base].get(change.metric)
            names.add(change.metric if base and base.mean == change.base_mean else None)
    metric = names.pop() if len(names) == 1 else None
    return AbPlan(
        sides=ab.sides, pairings=pairings, margin_percent=ab.margin_percent, metric=metric
    )


def _with_figures(stated: Cell, derived: Cell) -> Cell:
    unknown = {name: stated.unknown.get(name, why) for name, why in derived.unknown.items()}
    update = {name: getattr(derived, name) for name in ("bounds", "by_turn", "by_depth")}
    for name in ("baseline", "plain"):
        if (against := getattr(stated, name)) and against.ratios:
            update[name] = getattr(derived, name)
    if stated.status == "ok" and derived.status != "ok":
        update |= {"status": derived.status, "reason": derived.reason, "checks": derived.checks}
    return stated.model_copy(update=update | {"metrics": derived.metrics, "unknown": unknown})
