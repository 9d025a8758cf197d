"""`benchlock capacity`: its question from a manifest, and the run of each probe."""

import logging
from dataclasses import dataclass
from typing import Literal

from benchlock.base.errors import BadInputError
from benchlock.manifest.params import PROTOCOL, Params, describe, work_of
from benchlock.manifest.prompts.sizes import chats_of
from benchlock.manifest.workloads import LIMITS, RATE_SLOTS, WORKLOADS
from benchlock.records.study import CapacityQuestion, Round
from benchlock.run.experiment import Experiment
from benchlock.run.pairing import with_launches
from benchlock.run.request import Request
from benchlock.run.studies.session import Rounds
from benchlock.studies.capacity import params_of

log = logging.getLogger(__name__)
By = Literal["concurrency", "rate"]
_LOAD = ("concurrency", "rate", "arrival", "requests", "slots", *PROTOCOL)


def _one_test(base: Experiment, by: By) -> list[Params]:
    """The manifest's cells for one test, which differ in their load only."""
    path = base.document.path
    loaded = [cell for cell in base.cells if WORKLOADS[cell.params.workload].under_load]
    if not loaded:
        raise BadInputError(f'{path} puts no server under load. Add workload = "serve".')
    if not (limited := [c for c in loaded if any(getattr(c.params, key) for key in LIMITS)]):
        raise BadInputError(
            f"{path} sets no limit, so no load would be too much. Set {', '.join(LIMITS[:-1])} or "
            f"{LIMITS[-1]}, as with --set max_ttft_ms=1000."
        )
    if by == "rate" and not (limited := [c for c in limited if c.params.workload == "serve"]):
        raise BadInputError(f"{path}: conversations have no rate. Use --by concurrency.")
    if not (cells := [cell.params for cell in limited if not cell.skipped]):
        raise BadInputError(f"{path}: no test can run: {limited[0].skipped}.")
    if cells[0].start == "cold":
        raise BadInputError(f'{path}: capacity is that of a warm server. Remove "start".')
    own = [each for each in cells if work_of(each, _LOAD) == work_of(cells[0], _LOAD)]
    if len(own) < len(cells):
        log.info("Searching %s. --only chooses another of its tests.", describe(cells[0]))
    return own


def capacity_rounds(request: Request, base: Experiment, by: By) -> Rounds:
    """Return the study of the manifest's first test under load."""
    cells = _one_test(base, by)
    first, slots = cells[0], max(each.slots or 1 for each in cells)
    if not base.manifest.keys_set_for(first.workload) & {"slots", "concurrency"}:
        slots = RATE_SLOTS
    if not base.manifest.engines[first.engine].outside:
        log.info("The server keeps %d slots at every load. --set slots=N changes that.", slots)
    # Over a short run, the mean of plain Poisson arrivals is far from their rate.
    arrival = "constant" if first.arrival == "constant" else "scattered"
    fixed = {"slots": slots, "min_measured_s": 0, "arrival": arrival if by == "rate" else None}
    question = CapacityQuestion(
        by=by,
        cell=with_launches(first, 1).model_copy(update=fixed),
        start=min(filter(None, (each.rate for each in cells)), default=None) if by == "rate" else 1,
        turns=_turns(base, first),
    )
    return _CapacityRounds(question)


def _turns(base: Experiment, params: Params) -> int:
    """The fewest requests that a stream sends in one repeat."""
    if params.workload != "conversation":
        return 1
    if not params.prompt:
        return params.turns or 1
    texts = base.manifest.prompts[params.prompt].conversations
    return min(len(each.turns) for each in chats_of(texts, params.turns, 1))


@dataclass(frozen=True)
class _CapacityRounds(Rounds):
    question: CapacityQuestion

    def experiment(self, step: Round, base: Experiment) -> Experiment:
        return base.with_cells([params_of(self.question, step)])
