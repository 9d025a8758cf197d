"""Chooses the test that `capacity` puts under load, and makes each round's experiment."""

import logging
from dataclasses import dataclass
from typing import Literal

from benchlock.base.errors import BadInputError
from benchlock.manifest.params import Params
from benchlock.manifest.prompt import chats_of
from benchlock.manifest.workloads import LIMITS, RATE_SLOTS, WORKLOADS
from benchlock.run.experiment import Experiment
from benchlock.run.pairing import with_launches
from benchlock.run.request import Request
from benchlock.run.study import Rounds, first_test
from benchlock.studies.capacity.strategy import (
    CapacityQuestion,
    CapacityRound,
    CapacityStudy,
    params_of,
)

log = logging.getLogger(__name__)
By = Literal["concurrency", "rate"]
_LOAD = ("concurrency", "rate", "arrival", "requests", "slots")


def _one_test(base: Experiment, by: By) -> list[Params]:
    """Return the cells of the manifest's first test with a limit, which differ only in load."""
    path = base.document.path
    loaded = [cell for cell in base.cells if WORKLOADS[cell.params.workload].under_load]
    if not loaded:
        raise BadInputError(f'{path} puts no server under load. Add workload = "serve".')
    limited = [cell for cell in loaded if any(getattr(cell.params, key) for key in LIMITS)]
    if not limited:
        raise BadInputError(
            f"{path} sets no limit, so no load would be too much. Set {', '.join(LIMITS[:-1])} or "
            f"{LIMITS[-1]}, as with --set max_ttft_ms=1000."
        )
    if by == "rate" and not (limited := [c for c in limited if c.params.workload == "serve"]):
        raise BadInputError(f"{path}: conversations have no rate. Use --by concurrency.")
    cells = first_test(base, limited, _LOAD)
    if cells[0].start == "cold":
        raise BadInputError(f'{path}: capacity is measured on a warm server. Remove "start".')
    return cells


def capacity_rounds(request: Request, base: Experiment, by: By) -> "_CapacityRounds":
    """Return the study of the manifest's first test under load."""
    cells = _one_test(base, by)
    first = cells[0]
    slots = max(params.slots or 1 for params in cells)
    if not base.manifest.keys_set_for(first.workload) & {"slots", "concurrency"}:
        slots = RATE_SLOTS
    if not base.manifest.engines[first.engine].external:
        log.info("The server keeps %d slots at every load. --set slots=N changes that.", slots)
    # Over a short run, the mean of plain Poisson arrivals is far from their rate.
    arrival = "constant" if first.arrival == "constant" else "scattered"
    fixed = {"slots": slots, "min_measured_s": 0, "arrival": arrival if by == "rate" else None}
    rates = [params.rate for params in cells if params.rate]
    question = CapacityQuestion(
        by=by,
        cell=with_launches(first, 1).model_copy(update=fixed),
        start=min(rates, default=None) if by == "rate" else 1,
        turns=_turns(base, first),
    )
    return _CapacityRounds(question)


def _turns(base: Experiment, params: Params) -> int:
    """Return the fewest requests that a stream sends in one repeat."""
    if params.workload != "conversation":
        return 1
    if not params.prompt:
        return params.turns or 1
    texts = base.manifest.prompts[params.prompt].conversations
    return min(len(chat.turns) for chat in chats_of(texts, params.turns, 1))


@dataclass(frozen=True)
class _CapacityRounds(Rounds[CapacityStudy, CapacityRound]):
    question: CapacityQuestion

    def experiment(self, step: CapacityRound, base: Experiment) -> Experiment:
        return base.with_cells([params_of(self.question, step)])
