"""The loop over a plan's schedule, which leaves out the launches that the journal already holds."""

import itertools
import json
import math
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.checks.gpu_checks import SOFTWARE_DEVICE, claimed_bytes
from benchlock.analysis.checks.output_checks import counts_on
from benchlock.analysis.compare import reproduction
from benchlock.analysis.judge import judge, judge_cell
from benchlock.analysis.metrics import energy
from benchlock.analysis.metrics.metrics import LIVE_SHARE
from benchlock.analysis.progress import Progress, counts
from benchlock.analysis.stats.repeatability import MOST_LAUNCHES
from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.files import write_atomically
from benchlock.base.units import count_text
from benchlock.engines import ggml_log
from benchlock.manifest.matrix import labels_of
from benchlock.manifest.params import Params
from benchlock.measure.launch import launch
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Event, HarnessRequest, PlannedCell, Step
from benchlock.records.reasons import Code
from benchlock.records.result import validate_result
from benchlock.records.samples import Entry, Trace
from benchlock.telemetry import sampler

IDLE_S = 2
COOLING_POLL_S = 0.5
# One crash may be chance. After two, the cell's other launches wait for --resume.
MAX_FAILURES = 2
MAX_PILOTS = 2
# A server that goes away in the same launch again and again is brought down by it.
MAX_OUTAGES = 2
# Later launches may run a little faster than the pilot.
PILOT_MARGIN = 1.25
MAX_REPEATS = 10_000
# A pause between extra rounds lasts at most this many rounds, or a short run would mostly wait.
MAX_PAUSE_ROUNDS = 2
# A pause leaves enough of the budget for this many more rounds.
SPARED_ROUNDS = 12


class Runner:
    """The harness's main object: it runs every launch that is due, and writes the result."""

    def __init__(self, request: HarnessRequest, tell: Callable[[Event], None]) -> None:
        self._request = request
        self._tell = tell
        self._folder = RunFolder(request.folder)
        self._number = self._folder.next_number()
        self._progress = Progress(request.plan, self._folder.journal())
        self._failures: Counter[str] = Counter()
        self._last_of_external: dict[str, Entry] = {}
        self._last: Entry | None = None
        environment = request.plan.environment
        self._sources = [
            *(
                sampler.gpu_source(g, request.gpu_addresses[g.id])
                for g in environment.hardware.gpus
            ),
            sampler.cpu_source(in_container=environment.runtime.is_container),
        ]
        self._idle: list[Trace] = []
        # The stored plan has no secrets in its `args`, by which progress lines may name a test.
        cells = self._folder.plan().cells
        _, rows = labels_of([cell.params for cell in cells])
        self._names = {
            cell.id: f"{cell.params.engine} {cell.params.model} {row[-1]}"
            for cell, row in zip(cells, rows, strict=True)
        }

    def run(self) -> None:
        schedule = self._request.plan.schedule
        for position, step in enumerate(schedule, 1):
            if self._is_due(step) and not self._has_fallen_back:
                text = self._run_step(step)
                # With no total, the line says nothing of the time that is left.
                total = 0 if self._has_fallen_back else len(schedule)
                self._tell(Event(text=text, done=position, total=total))
        shutil.rmtree(self._folder.logits, ignore_errors=True)
        if further := self._request.plan.further:
            self._run_extra_launches(further.budget_s)
        if self._has_fallen_back:
            self._tell(Event(text="The engine fell back to the CPU, so the run ends here."))
        self._write_result()

    @property
    def _has_fallen_back(self) -> bool:
        return bool(self._last and self._last.error_code == Code.CPU_FALLBACK)

    def _run_step(self, step: Step) -> str:
        """Run one step, and return its line of progress."""
        if not self._last:
            self._folder.result_file.unlink(missing_ok=True)
            self._read_idle_sensors()
        cell = self._progress.cells[step.cell]
        entry = self._last = self._launch(cell, step)
        if entry.error:
            hopeless = entry.evidence.lacks or entry.error_code == Code.OUT_OF_MEMORY
            self._failures[self._progress.group(cell.id)] += MAX_FAILURES if hopeless else 1
        return f"{self._names[cell.id]}: {self._figure(cell, entry)}{_outcome(entry)}"

    def _figure(self, cell: PlannedCell, entry: Entry) -> str:
        """Return the start of a progress line: the launch's main figure, if it passes the checks.

        A pair's figures wait for its second launch, so that nothing delays that one.
        """
        if not counts(entry):
            return ""
        pairing = self._progress.pairings.get(cell.id)
        latest = Progress(
            self._request.plan, self._progress.shared(cell.id)[-2 if pairing else -1 :]
        )
        cells = {"base ": pairing.base, "head ": pairing.head} if pairing else {"": cell.id}
        figures = ""
        for side, cell_id in cells.items():
            judged, _ = judge_cell(latest, latest.cells[cell_id])
            name = main_metric(cell.params.workload, judged.metrics)
            if name and all(check.outcome != "fail" for check in judged.checks):
                metric = judged.metrics[name]
                figures += f"{side}{metric.mean:,.{1 if metric.mean >= 10 else 3}f} {metric.unit}, "
        return figures

    def _extra_steps(self) -> list[Step]:
        """Return a step for each cell that needs more launches, or whose last extra one failed."""
        progress = self._progress
        steps = []
        for cell in progress.cells.values():
            index = len(progress.done(cell.id))
            failures = progress.failures(cell.id)
            if self._failures[cell.id] >= MAX_FAILURES or index < progress.wanted(cell.id):
                continue
            if failures or reproduction.is_open(self._request.plan, judge_cell(progress, cell)[0]):
                steps.append(Step(cell=cell.id, launch=index))
        return steps

    def _run_extra_launches(self, budget_s: float) -> None:
        """Add launches beyond the schedule, until the figures are precise or the time is up."""
        progress = self._progress
        entries = [entry for cell in progress.cells for entry in progress.attempts(cell)]
        # A resumed run may have spent some of the budget already.
        earlier = [e for e in entries if e.launch >= progress.wanted(e.cell) and not e.error]
        deadline = time.monotonic() + budget_s - len(earlier) * _launch_s(earlier)
        launch_s = _launch_s(entries)
        while not self._has_fallen_back and (steps := self._extra_steps()):
            round_s = launch_s * len(steps)
            left_s = deadline - time.monotonic()
            if round_s > left_s:
                # A failed launch is repeated even now, or its cell would stay failed.
                steps = [step for step in steps if progress.failures(step.cell)]
                if not steps:
                    self._tell(Event(text="The time for extra launches is used up."))
                    return
            rounds_left = MOST_LAUNCHES - max(step.launch for step in steps)
            time.sleep(pause_s(round_s, left_s, rounds_left))
            began = time.monotonic()
            for step in steps:
                self._tell(Event(text=f"Extra launch {step.launch + 1}, {self._run_step(step)}"))
                if self._has_fallen_back:
                    return
            launch_s = (time.monotonic() - began) / len(steps)

    def _is_due(self, step: Step) -> bool:
        progress = self._progress
        cell = step.cell
        if self._failures[progress.group(cell)] >= MAX_FAILURES:
            return False
        missing = set(range(progress.wanted(cell))) - progress.done(cell)
        if step.warmup:
            return bool(missing)
        pairing = progress.pairings.get(cell)
        last = self._last
        if pairing and cell == pairing.order(step.launch)[1]:
            first = pairing.order(step.launch)[0], step.launch
            return last is not None and counts(last) and (last.cell, last.launch) == first
        return step.launch in missing

    def _cool(self, params: Params) -> None:
        time.sleep(params.cooldown_s)
        deadline = time.monotonic() + params.timeout_s
        while params.cooldown_c is not None and time.monotonic() < deadline:
            if (sampler.hottest(self._sources) or 0) <= params.cooldown_c:
                return
            time.sleep(COOLING_POLL_S)

    def _read_idle_sensors(self) -> None:
        cells = (cell for cell in self._request.plan.cells if not cell.skipped)
        # This machine's sensors are not read for an external server.
        is_any_here = any(cell.params.device != "server" for cell in cells)
        if is_any_here and any(map(sampler.opens, self._sources)):
            origin = time.monotonic_ns()
            with sampler.sampling(
                self._sources, lambda: time.monotonic_ns() - origin, settle=True
            ) as self._idle:
                time.sleep(IDLE_S)

    def _launch(self, cell: PlannedCell, step: Step) -> Entry:
        """Run one launch of the schedule, after the pilots that find its number of repeats."""
        is_paired = cell.id in self._progress.pairings
        engine = cell.params.engine
        is_external = self._request.engines[engine].engine.external
        outages = 0

        def show(text: str) -> None:
            self._tell(Event(text=f"{self._names[cell.id]}: {text}"))

        while True:
            earlier = self._progress.shared(cell.id)
            self._cool(cell.params)
            # Both sides of an A/B get the same repeats, or they would heat the GPU differently.
            repeats = _repeats(cell.params, [e for e in earlier if e.pilot or not is_paired])
            previous = self._last_of_external.get(engine)
            due = self._without_needless_probe(cell, previous)
            words = self._fitted_words(cell, previous)
            entry, log = launch(
                self._request,
                due,
                step,
                repeats,
                self._number,
                self._sources,
                previous,
                show,
                words,
            )
            if not is_external and not entry.error and self._ran_on_cpu(cell.params, entry):
                entry = entry.model_copy(update=ggml_log.error(log.splitlines()).fields)
            is_too_short = (
                not is_paired
                and not entry.error
                and bool(_without_failed_requests([entry]))
                and energy.measured_seconds(entry.measured) < cell.params.min_measured_s
                and not any(map(counts, earlier))
                and sum(other.pilot for other in earlier) < MAX_PILOTS
            )
            entry = entry.model_copy(
                update={"pilot": is_too_short or step.warmup, "idle": self._idle}
            )
            write_atomically(self._folder.path / entry.log, log)
            self._folder.append(self._number, entry, self._request.redactor)
            self._number += 1
            self._idle = []
            self._progress.add(entry)
            if is_external:
                self._last_of_external[engine] = entry
            went_away = is_external and entry.error_code == Code.SERVER_GONE
            if went_away and not is_paired and outages < MAX_OUTAGES:
                outages += 1
                show(f"{entry.error}; waiting for it")
            elif not is_too_short:
                return entry

    def _without_needless_probe(self, cell: PlannedCell, previous: Entry | None) -> PlannedCell:
        """Return the cell without its probe if an external server has passed that and stayed up."""
        if not previous or previous.error or cell.id in self._progress.pairings:
            return cell
        if not any(_has_passed_probe(entry) for entry in self._progress.counted(cell.id)):
            return cell
        return cell.model_copy(update={"params": cell.params.model_copy(update={"probe": False})})

    def _fitted_words(self, cell: PlannedCell, previous: Entry | None) -> int | None:
        """Return the prompt's length from an earlier pass, if the external server has stayed up.

        Fitting the prompt also warms the server, so a test without a warm-up fits it every time.
        """
        if not previous or previous.error or not cell.params.warmup:
            return None
        passes = self._progress.counted(cell.id)
        if not passes or passes[-1].evidence.setup_errors:
            return None
        return passes[-1].evidence.prompt_words

    def _ran_on_cpu(self, params: Params, entry: Entry) -> bool:
        """Return whether a launch that was to use a GPU has used the CPU instead."""
        if params.device != "gpu" or params.gpu_layers == 0:
            return False
        devices = entry.evidence.devices
        if self._request.plan.environment.hardware.gpus and any(
            map(SOFTWARE_DEVICE.search, devices)
        ):
            return True
        # An engine that chooses its layers itself may have found the card too full for any.
        has_chosen = params.gpu_layers is None and bool(devices)
        return claimed_bytes(entry) == 0 and not has_chosen

    def _write_result(self) -> None:
        # The result is judged from the files, so that anyone with the folder gets the same.
        data = judge(self._folder.plan(), self._folder.journal()).model_dump(mode="json")
        try:
            validate_result(data, "the harness's result")
        except BadInputError as error:
            raise BenchlockError(
                f"{error} This is a bug; the samples are in the journal."
            ) from error
        write_atomically(self._folder.result_file, json.dumps(data, indent=1) + "\n")


def pause_s(round_s: float, left_s: float, rounds_left: int) -> float:
    """Return the pause that spreads extra rounds over the budget, so that they meet more drift."""
    share_s = left_s / max(1, min(rounds_left, SPARED_ROUNDS))
    return max(0, min(MAX_PAUSE_ROUNDS * round_s, share_s - round_s))


def _launch_s(entries: Sequence[Entry]) -> float:
    """Return the median time from one launch to the next, which ignores a wait for --resume."""
    starts = sorted(entry.started_at for entry in entries)
    gaps = [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(starts)]
    return statistics.median_low(gaps) if gaps else 0


def _outcome(entry: Entry) -> str:
    if entry.error:
        return f"{'skipped' if entry.evidence.lacks else 'failed'}: {entry.error}"
    if entry.pilot:
        return "warmed up"
    failed = sum(bool(sample.error) for sample in entry.measured)
    return count_text(len(entry.measured), "sample") + (f", {failed} failed" if failed else "")


def _has_passed_probe(entry: Entry) -> bool:
    """Return whether the launch's probe counted on, and was streamed as it was made."""
    probe = entry.evidence.probe
    if not probe or not (probe.one_token_ns and probe.first_token_ns and probe.last_token_ns):
        return False
    streaming_ns = probe.last_token_ns - probe.first_token_ns
    making_ns = probe.last_token_ns - probe.one_token_ns
    return streaming_ns >= LIVE_SHARE * making_ns > 0 and any(map(counts_on, probe.texts))


def _without_failed_requests(entries: list[Entry]) -> list[Entry]:
    """Return the launches without failed requests, which end at once and hide the true pace."""
    return [e for e in entries if e.measured and not any(sample.error for sample in e.measured)]


def _repeats(params: Params, earlier: list[Entry]) -> int:
    """Return the repeats that were set, or enough for `min_measured_s` at the fastest pace seen."""
    paces = [
        energy.measured_seconds(e.measured) / len(e.repeats)
        for e in _without_failed_requests(earlier)
    ]
    if not paces or not min(paces):
        return params.repeats
    needed = math.ceil(params.min_measured_s * PILOT_MARGIN / min(paces))
    return max(params.repeats, min(needed, MAX_REPEATS))
