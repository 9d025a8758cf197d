"""Which cells do the same work on different engines, and the order that is fair to them."""

import json
from collections import defaultdict
from collections.abc import Sequence

from benchlock.spec.params import PROTOCOL, Params
from benchlock.spec.plan import PlannedCell, Step

# Those that an engine or an outside server may have its own way.
_NOT_THE_WORK = {"engine", "model", "format", "args", "device", "gpu_layers", "threads", *PROTOCOL}


def work_of(params: Params) -> str:
    # A batch has these only where it runs as streams.
    streams = {"slots", "context"} if params.workload == "batch" else set()
    work = {k: v for k, v in params.model_dump().items() if k not in _NOT_THE_WORK | streams}
    return json.dumps(work, sort_keys=True)


def schedule(cells: Sequence[PlannedCell], families: dict[str, str]) -> list[Step]:
    """Round by round, so that a drift of the machine touches every cell alike.

    Cells that share a baseline run next to each other, and take turns at going first.
    """
    groups = defaultdict(list)
    for cell in cells:
        params = cell.params
        rivalry = (work_of(params), params.device, families[params.model])
        if not cell.skipped:
            groups[rivalry if cell.baseline else (cell.id,)].append(cell)
    return [
        Step(cell=cell.id, launch=index)
        for index in range(max(cell.params.launches for cell in cells))
        for group in groups.values()
        for cell in group[index % len(group) :] + group[: index % len(group)]
        if index < cell.params.launches
    ]
