"""Ranks the rows of a result that do the same work, between which a user must choose."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from benchlock.analysis.cell_data import MAIN_METRICS
from benchlock.analysis.compare.paired import SIGNIFICANT
from benchlock.analysis.compare.run_cell import RunCell, fair_metrics
from benchlock.analysis.stats.estimates import Spread, holm, welch
from benchlock.manifest.params import Params, is_streamed_batch, speculates
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.metric import Metric
from benchlock.records.result import Cell, Result

# The workloads that most people wait for come first.
_ORDER = ("decode", "generate", "serve", "batch", "prefill")


def _output_key(params: Params) -> Hashable:
    """Return the parameters that decide what a model outputs, apart from rounding."""
    return params.engine, params.model, params.cache_type_k, params.cache_type_v


class Costs:
    """Looks up what a timed cell gives up for its speed: quality, and space on disk."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._scored = defaultdict(list)
        for cell in result.cells:
            if cell.status == "ok" and "kld" in cell.metrics:
                self._scored[_output_key(cell.params)].append(cell)

    def quality(self, cell: Cell) -> Cell | None:
        """Return the quality cell that scored this cell's engine, weights and KV cache types."""
        settings = cell.params.used().items()
        # The user's own arguments may change the output in any way.
        scored = self._scored[_output_key(cell.params)]
        return max(
            (other for other in scored if other.params.args == cell.params.args),
            key=lambda other: sum(item in settings for item in other.params.used().items()),
            default=None,
        )

    def file_bytes(self, cell: Cell) -> int | None:
        """Return the size of a cell's weights, with those of its draft model."""
        models = self._result.models
        if RunCell(self._result, cell).is_external or cell.params.model not in models:
            return None
        names = cell.params.model, cell.params.draft_model
        return sum(models[name].size for name in names if name in models)


@dataclass(frozen=True)
class Row:
    """One of the cells between which a user chooses."""

    number: int
    """The row's number in the result's tables."""
    run_cell: RunCell
    speed: Metric
    quality: Cell | None

    @property
    def cell(self) -> Cell:
        return self.run_cell.cell

    @property
    def kld(self) -> float | None:
        return self.quality.metrics["kld"].mean if self.quality else None


@dataclass(frozen=True)
class Choice:
    """Cells that do the same work with one model, the fastest first."""

    rows: list[Row]
    rate: str

    @cached_property
    def ties(self) -> list[Row]:
        """The rows whose difference from the fastest is within the noise, by Welch's t-test.

        The fastest of many is partly the luckiest, so Holm's correction is widened to all pairs.
        """
        best, *others = (Spread.of(row.speed.launch_means) for row in self.rows)
        p_values = [welch(row, best).p_value if min(row.n, best.n) > 1 else 1 for row in others]
        corrected = (p * len(self.rows) / 2 for p in holm(p_values))
        return [row for row, p in zip(self.rows[1:], corrected, strict=True) if p >= SIGNIFICANT]

    @cached_property
    def scored(self) -> list[Row]:
        """The rows with a KLD on the same text and reference as the first row that has one."""

        def scale(row: Row) -> Hashable:
            params = row.quality.params if row.quality else None
            keys = ("reference", "prompt_sha256", "context", "chunks")
            return params and tuple(getattr(params, key) for key in keys)

        first = next(filter(None, map(scale, self.rows)), None)
        return [row for row in self.rows if first and scale(row) == first]

    @cached_property
    def frontier(self) -> list[Row]:
        """The Pareto frontier: the rows that no other beats in both speed and KLD."""
        frontier: list[Row] = []
        for row in self.scored:
            if not frontier or (row.kld or 0) < (frontier[-1].kld or 0):
                frontier.append(row)
        return frontier


def _model_key(run_cell: RunCell) -> Hashable:
    """Return a key that is the same for all quants of a model, and differs between models."""
    weights = run_cell.run.models.get(run_cell.cell.params.model)
    if weights and (shape := weights.shape) and not run_cell.is_external:
        return shape.architecture, shape.layers, f"{shape.pass_parameters:.3g}"
    return run_cell.family or run_cell.cell.params.model


def choices(result: Result) -> list[Choice]:
    """Group and rank a run's rows. An A/B, a reproduction and an import have no choices."""
    if result.comparison or result.origin != "measured":
        return []
    groups: dict[Hashable, dict[int, RunCell]] = defaultdict(dict)
    for number, cell in enumerate(result.cells, 1):
        params = cell.params
        is_timed = WORKLOADS[params.workload].is_timed and not speculates(params)
        if cell.status == "ok" and is_timed and MAIN_METRICS[params.workload] in cell.metrics:
            run_cell = RunCell(result, cell)
            key = run_cell.key.work, is_streamed_batch(params), _model_key(run_cell)
            groups[key][number] = run_cell
    costs = Costs(result)
    ranked = []
    for group in groups.values():
        cells = list(group.values())
        rate = MAIN_METRICS[cells[0].cell.params.workload]
        rows = [
            Row(number, run_cell, run_cell.cell.metrics[name], costs.quality(run_cell.cell))
            for number, run_cell, name in zip(group, cells, fair_metrics(cells, rate), strict=True)
            if name
        ]
        if len(rows) > 1 and all(row.speed.min for row in rows):
            ranked.append(Choice(sorted(rows, key=lambda row: -row.speed.mean), rate))
    places = {workload: place for place, workload in enumerate(_ORDER)}
    return sorted(ranked, key=lambda c: places.get(c.rows[0].cell.params.workload, len(places)))
