"""Walks a plan's schedule, leaving out what the journal already holds."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable

from benchlock.analysis import energy
from benchlock.analysis.judge import counts, judge
from benchlock.engines.process import OUT_OF_MEMORY
from benchlock.measure.launch import launch
from benchlock.spec.errors import BadInputError, BenchlockError
from benchlock.spec.files import write_whole
from benchlock.spec.folder import RunFolder
from benchlock.spec.params import Params, describe
from benchlock.spec.plan import Event, Order, PlannedCell
from benchlock.spec.samples import Entry, Trace
from benchlock.spec.schemas import validate_result
from benchlock.telemetry import sampler

IDLE_S = 2
# One crash may be chance. After two, the cell's other launches wait for --resume.
MAX_FAILURES = 2
MAX_PILOTS = 2
# Later launches may run a little faster than the pilot.
PILOT_MARGIN = 1.25
MAX_REPEATS = 10_000


class Runner:
    def __init__(self, order: Order, tell: Callable[[Event], None]) -> None:
        self._order, self._tell = order, tell
        self._folder = RunFolder(order.folder)
        self._number = self._folder.next_number()
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._folder.journal():
            self._entries[entry.cell].append(entry)
        environment = order.plan.environment
        self._sources = [
            *(sampler.gpu_source(g, order.gpu_addresses[g.id]) for g in environment.hardware.gpus),
            sampler.cpu_source(in_container=environment.runtime.name != "native"),
        ]
        self._idle: list[Trace] = []

    def run(self) -> None:
        plan = self._order.plan
        cells = {cell.id: cell for cell in plan.cells}
        done = {(e.cell, e.launch) for each in self._entries.values() for e in each if counts(e)}
        steps = [step for step in plan.schedule if (step.cell, step.launch) not in done]
        if steps:
            self._folder.result_file.unlink(missing_ok=True)
            self._rest()
        failures: dict[str, int] = defaultdict(int)
        for position, step in enumerate(steps, 1 + len(plan.schedule) - len(steps)):
            cell = cells[step.cell]
            if failures[cell.id] < MAX_FAILURES:
                entry = self._launch(cell, step.launch)
                if entry.error:
                    failures[cell.id] += (
                        MAX_FAILURES if entry.error.startswith(OUT_OF_MEMORY) else 1
                    )
                # No figure is shown before it has been judged.
                outcome = f"failed: {entry.error}" if entry.error else _count(entry)
                text = f"{describe(cell.params)}: {outcome}"
                self._tell(Event(text=text, done=position, total=len(plan.schedule)))
        self._write_result()

    def _rest(self) -> None:
        if any(map(sampler.opens, self._sources)):
            origin = time.monotonic_ns()
            with sampler.sampling(
                self._sources, lambda: time.monotonic_ns() - origin
            ) as self._idle:
                time.sleep(IDLE_S)

    def _launch(self, cell: PlannedCell, index: int) -> Entry:
        """One launch of the schedule, after any pilots that it takes to find the repeats."""
        earlier = self._entries[cell.id]
        while True:
            time.sleep(cell.params.cooldown_s)
            repeats = _repeats(cell.params, earlier)
            entry, log = launch(self._order, cell, index, repeats, self._number, self._sources)
            pilot = (
                not entry.error
                and bool(_timed([entry]))
                and energy.measured_seconds(entry.measured) < cell.params.min_measured_s
                and not any(map(counts, earlier))
                and sum(each.pilot for each in earlier) < MAX_PILOTS
            )
            entry = entry.model_copy(update={"pilot": pilot, "idle": self._idle})
            write_whole(self._folder.path / entry.log, log)
            self._folder.append(self._number, entry, self._order.redactor)
            self._number, self._idle = self._number + 1, []
            earlier.append(entry)
            if not pilot:
                return entry

    def _write_result(self) -> None:
        # Judged from the files, so that anyone who has the folder gets the same result.
        data = judge(self._folder.plan(), self._folder.journal()).model_dump(mode="json")
        try:
            validate_result(data, "the harness's result")
        except BadInputError as error:
            raise BenchlockError(
                f"{error} This is a bug; the samples are in the journal."
            ) from error
        write_whole(self._folder.result_file, json.dumps(data, indent=1) + "\n")


def _count(entry: Entry) -> str:
    failed = sum(bool(sample.error) for sample in entry.measured)
    return f"{len(entry.measured)} samples" + f", {failed} failed" * bool(failed)


def _timed(entries: list[Entry]) -> list[Entry]:
    """A refused request is over at once, and says nothing of the pace."""
    return [e for e in entries if e.measured and not any(sample.error for sample in e.measured)]


def _repeats(params: Params, earlier: list[Entry]) -> int:
    """What was asked, or enough for `min_measured_s` at the pace of the cell's fastest launch."""
    paces = [energy.measured_seconds(e.measured) / len(e.repeats) for e in _timed(earlier)]
    if not paces or not min(paces):
        return params.repeats
    needed = math.ceil(params.min_measured_s * PILOT_MARGIN / min(paces))
    return max(params.repeats, min(needed, MAX_REPEATS))
