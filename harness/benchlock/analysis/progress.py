"""How far a run has come: which launches count, and how many each cell is to have."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from benchlock.analysis.cell_data import CellData, main_metric
from benchlock.analysis.metrics.metrics import with_metrics
from benchlock.analysis.stats import statistics
from benchlock.analysis.stats.drift_fit import Launches
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import FEWEST_LAUNCHES
from benchlock.records.comparison import Pairing
from benchlock.records.plan import Plan
from benchlock.records.samples import Entry


def counts(entry: Entry) -> bool:
    """Return whether a launch enters the metrics, which a pilot or a failed one does not."""
    return entry.error is None and not entry.pilot


class Progress:
    """A run's journal, sorted by cell. The runner and the judge both read it."""

    def __init__(self, plan: Plan, journal: Iterable[Entry]) -> None:
        self.plan = plan
        self.builds = plan.environment.engines
        self.cells = {cell.id: cell for cell in plan.cells}
        pairings = plan.ab_plan.pairings if plan.ab_plan else []
        self.pairings = {cell: pairing for pairing in pairings for cell in pairing.order(0)}
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for entry in journal:
            self.add(entry)

    def group(self, cell: str) -> str:
        """Return the id under which a cell's launches are kept. The sides of an A/B share one."""
        return self.pairings[cell].head if cell in self.pairings else cell

    def add(self, entry: Entry) -> None:
        self._entries[self.group(entry.cell)].append(entry)

    def shared(self, cell: str) -> list[Entry]:
        """Return every launch of the cell and, in an A/B, of the cell that it is paired with."""
        return self._entries[self.group(cell)]

    def attempts(self, cell: str) -> list[Entry]:
        return [entry for entry in self.shared(cell) if entry.cell == cell]

    def _paired(self, pairing: Pairing) -> list[Entry]:
        """Return the launches of the pairs whose sides both succeeded, one after the other."""
        entries = self.shared(pairing.head)
        whole = {
            first.launch: (first, second)
            for first, second in itertools.pairwise(entries)
            if counts(first)
            and counts(second)
            and first.launch == second.launch
            and (first.cell, second.cell) == pairing.order(first.launch)
        }
        return [entry for pair in whole.values() for entry in pair]

    def counted(self, cell: str) -> list[Entry]:
        if pairing := self.pairings.get(cell):
            return [entry for entry in self._paired(pairing) if entry.cell == cell]
        return list(filter(counts, self.shared(cell)))

    def done(self, cell: str) -> set[int]:
        return {entry.launch for entry in self.counted(cell)}

    def failures(self, cell: str) -> list[Entry]:
        """Return the failed launches that no later launch has made up for."""
        done = self.done(cell)
        return [entry for entry in self.shared(cell) if entry.error and entry.launch not in done]

    def data(self, cell: str) -> CellData | None:
        """Return the cell's data without its metrics, or None if no launch counts."""
        if not (entries := self.counted(cell)):
            return None
        plan = self.plan
        params = self.cells[cell].params
        source = plan.manifest.get("models", {}).get(params.model)
        benchmarks = plan.manifest.get("benchmarks", ())
        return CellData(
            params=params,
            weights=plan.models.get(params.model) if self.cells[cell].given_weights else None,
            environment=plan.environment,
            entries=entries,
            attempts=self.attempts(cell),
            source=ModelSource.model_construct(**source) if source else None,
            reference=plan.models.get(params.reference or ""),
            prices=plan.prices,
            keys_in_manifest=frozenset(key for benchmark in benchmarks for key in benchmark),
        )

    def _speeds(self, cells: Sequence[str], first: int) -> list[list[float]]:
        """Return each cell's main metric in its first launches, or nothing if one lacks it."""
        by_cell = [
            with_metrics(replace(data, entries=data.entries[:first])).metrics
            for data in filter(None, map(self.data, cells))
        ]
        name = main_metric(self.cells[cells[0]].params.workload, *by_cell)
        return [metrics[name].launch_means for metrics in by_cell] if name else []

    def in_order(self, pairing: Pairing, base: Iterable[float], head: Iterable[float]) -> Launches:
        """Merge the launch means of an A/B's two sides in the order in which they ran."""
        sides = list(base), list(head)
        heads = [entry.cell == pairing.head for entry in self._paired(pairing)][: 2 * len(sides[0])]
        means = [sides[is_head][index // 2] for index, is_head in enumerate(heads)]
        return Launches(means, tuple(heads))

    def wanted(self, cell: str) -> int:
        """Return the number of launches that the cell needs, by Stein's two-stage method."""
        params = self.cells[self.group(cell)].params
        pairing = self.pairings.get(cell)
        target = params.target_ci_percent
        first = params.launches
        fewest = FEWEST_LAUNCHES if pairing else max(first, 2)
        if not target or len(self.counted(cell)) < fewest:
            return first
        if not (speeds := self._speeds(pairing.order(0) if pairing else [cell], first)):
            return first
        limit = max(first, params.max_launches or 0)
        if pairing:
            return max(first, self.in_order(pairing, *speeds).needed(target, limit))
        return statistics.needed(speeds[0], target, limit)
