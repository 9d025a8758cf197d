"""The key by which cells are matched, and the order in which matching cells are launched."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

from benchlock.manifest.params import PROTOCOL, SETTINGS, SPECULATION, Params, work_of
from benchlock.records.comparison import AbPlan
from benchlock.records.plan import PlannedCell, Step

# These keys say how an engine does the work, and not what the work is.
SETTING_KEYS = ("device", *SETTINGS, "draft_model", "args")
# These settings usually follow from the machine, so they differ between two machines.
MACHINE_SETTINGS = ("device", "threads", "gpu_layers")
_MANIFEST_NAMES = ("engine", "model", "format", "prompt", "reference")
_NOT_THE_WORK = frozenset((*_MANIFEST_NAMES, *SETTING_KEYS, *PROTOCOL))


class CellKey(NamedTuple):
    """What a cell measured, in four parts. Two cells match where their keys are equal.

    Each comparison leaves out, with `without`, the parts in which its cells are meant to differ.
    """

    work: str
    """The workload, its sizes and the hash of its prompt."""
    weights: Hashable
    engine: Hashable
    settings: tuple[tuple[str, Hashable], ...]

    @classmethod
    def of(cls, params: Params) -> Self:
        """Return a cell's key within its run, where the manifest's names identify things."""
        values = params.used() | {"args": tuple(params.args)}
        return cls(
            work=work_of(params, _NOT_THE_WORK),
            weights=(params.model, params.format, params.reference),
            engine=params.engine,
            settings=tuple((key, values[key]) for key in SETTING_KEYS if key in values),
        )

    def without(self, *names: str) -> "CellKey":
        """Return the key without the named parts: "weights", "engine" or single settings."""
        return CellKey(
            self.work,
            None if "weights" in names else self.weights,
            None if "engine" in names else self.engine,
            tuple(setting for setting in self.settings if setting[0] not in names),
        )


def shared_work(params: Params, loosely: bool = False) -> CellKey:
    """Return the key that a cell shares with its counterpart on another engine.

    With `loosely`, it has no settings, since PyTorch has none in common with the other engines.
    """
    # These workloads have slots and a context only where they run as requests to a server.
    of_streams = ("slots", "context") if params.workload in ("prefill", "decode", "batch") else ()
    ignored = SETTING_KEYS if loosely else ("args", *MACHINE_SETTINGS, *SPECULATION, *of_streams)
    return CellKey.of(params).without("engine", "weights", *ignored)


def plain_work(params: Params) -> CellKey:
    """Return the key shared by cells that differ only in how they speculate."""
    return CellKey.of(params).without(*SPECULATION)


def schedule(
    cells: Sequence[PlannedCell], families: dict[str, str], libraries: set[str]
) -> list[Step]:
    """Order the launches round by round, so that the machine's drift affects every cell alike.

    Cells that share a baseline, or differ in their speculation, run next to each other and take
    turns at going first.
    """
    groups: dict[Hashable, list[PlannedCell]] = defaultdict(list)
    loosely = any(cell.baseline and cell.params.engine in libraries for cell in cells)
    for cell in (cell for cell in cells if not cell.skipped):
        params = cell.params
        if cell.baseline:
            groups[shared_work(params, loosely), params.device, families[params.model]].append(cell)
        else:
            groups[plain_work(params) if params.speculation else cell.id].append(cell)
    steps: list[Step] = []
    for launch in range(max(map(_most_launches, cells))):
        for group in groups.values():
            first = launch % len(group)
            due = (cell for cell in group[first:] + group[:first] if launch < _most_launches(cell))
            steps += (Step(cell=cell.id, launch=launch) for cell in due)
    return steps


def paired_schedule(cells: Sequence[PlannedCell], ab_plan: AbPlan) -> list[Step]:
    """Order an A/B one pairing after another, so that each sees little of the machine's drift."""
    by_id = {cell.id: cell for cell in cells}
    steps = []
    for pairing in ab_plan.pairings:
        if not by_id[pairing.head].skipped:
            steps += [Step(cell=cell, launch=0, warmup=True) for cell in pairing.order(0)]
            indices = range(_most_launches(by_id[pairing.head]))
            steps += [Step(cell=cell, launch=n) for n in indices for cell in pairing.order(n)]
    return steps


def _most_launches(cell: PlannedCell) -> int:
    return max(cell.params.launches, cell.params.max_launches or 0)
