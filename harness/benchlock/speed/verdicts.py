"""The verdict on a cell's speed, given the speed model and the machine's earlier runs.

A verdict is never stored, since both of those change.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.history import index
from benchlock.records.folder import RunFolder
from benchlock.records.machine import Hardware, Host
from benchlock.records.result import Cell, Result
from benchlock.speed.cases import measured_case
from benchlock.speed.devices import NoBasisError
from benchlock.speed.expectation import Observation, Range, Verdict, expect, is_same_model
from benchlock.speed.model import Case, Phase

METRICS: dict[Phase, str] = {"prefill": "prefill_tok_s", "decode": "decode_tok_s"}
# Only the newest runs are read, up to either of these limits, so that an answer stays quick.
_MOST_RUNS = 20
_MOST_BYTES = 20 << 20


@dataclass(frozen=True)
class Assessment:
    """One measured speed, beside the range that a healthy machine would give."""

    metric: str
    measured: float
    expected: Range | None
    verdict: Verdict
    reason: str | None = None
    """Why the verdict is unknown, as a clause."""
    is_narrowed: bool = False
    """Whether the range rests on this machine's earlier runs."""


def _speeds(cell: Cell) -> Iterator[tuple[Phase, float]]:
    for phase, name in METRICS.items():
        if (metric := cell.metrics.get(name)) and metric.mean > 0:
            yield phase, metric.mean


def observations(results: Iterable[Result]) -> dict[str | None, list[Observation]]:
    """Return the valid speeds in these results that the model covers, by the kind of engine."""
    by_kind = defaultdict(list)
    for result in results:
        for run_cell in (RunCell(result, cell) for cell in result.cells if cell.status == "ok"):
            for phase, tok_s in _speeds(run_cell.cell):
                with suppress(NoBasisError):
                    case = measured_case(run_cell, phase)
                    by_kind[run_cell.kind].append(Observation(case, tok_s))
    return dict(by_kind)


def _healthy(earlier: Iterable[Observation]) -> Iterator[Observation]:
    """Leave out the tests that were slow, so that a lasting fault never becomes the norm."""
    for observation in earlier:
        with suppress(NoBasisError):
            if expect(observation.case).verdict(observation.tok_s) == "slow":
                continue
        yield observation


def _expected_range(
    case: Case, measured: float, earlier: Sequence[Observation]
) -> tuple[Range, bool]:
    """Return the range to judge by, and whether the machine's earlier runs gave it."""
    if not case.device:
        # A CPU's speed differs too much between quants to judge one model by another.
        earlier = [test for test in earlier if is_same_model(test.case, case)]
    narrowed = expect(case, earlier)
    with suppress(NoBasisError):
        general = expect(case)
        # A machine that has merely become faster than it was is still normal.
        is_faster = narrowed.high < measured
        if narrowed == general or is_faster or narrowed.low <= measured < general.low:
            return general, False
    return narrowed, True


def _assess_cell(
    run_cell: RunCell, known: Mapping[str | None, Sequence[Observation]]
) -> Iterator[Assessment]:
    for phase, measured in _speeds(run_cell.cell):
        try:
            case = measured_case(run_cell, phase)
            expected, is_narrowed = _expected_range(case, measured, known.get(run_cell.kind, ()))
        except NoBasisError as error:
            yield Assessment(METRICS[phase], measured, None, "unknown", str(error))
        else:
            verdict = expected.verdict(measured)
            yield Assessment(METRICS[phase], measured, expected, verdict, is_narrowed=is_narrowed)


def assess(result: Result, earlier: Sequence[Result] = ()) -> list[list[Assessment]]:
    """Return the verdicts on the prefill and decode speeds of each of a result's cells.

    `earlier` are runs of the same machine. They narrow a GPU's range, and give a CPU one.
    """
    known = {kind: list(_healthy(tests)) for kind, tests in observations(earlier).items()}
    return [list(_assess_cell(RunCell(result, cell), known)) for cell in result.cells]


def runs_on(hardware: Hardware, host: Host, before: datetime | None = None) -> list[Result]:
    """Return the newest runs on this card and processor whose folders still exist."""
    results: list[Result] = []
    bytes_left = _MOST_BYTES
    for run in reversed(index.past_runs()):
        if (run.hardware, run.cpu) != (hardware.name, host.cpu) or not run.tests:
            continue
        if before and datetime.fromisoformat(run.date) >= before:
            continue
        path = RunFolder(Path(run.folder)).result_file
        # A folder may have been deleted, damaged or used for another run since it was indexed.
        with suppress(OSError, ValueError):
            if (size := path.stat().st_size) <= bytes_left:
                bytes_left -= size
                result = Result.model_validate_json(path.read_bytes())
                is_same = (result.run_id, result.environment.host.cores) == (run.id, host.cores)
                if is_same and result.origin == "measured":
                    results.append(result)
        if len(results) == _MOST_RUNS:
            break
    return results


def earlier_runs(result: Result) -> list[Result]:
    """Return the runs that the same machine made before this one."""
    if result.origin != "measured" or not result.models:
        return []
    runs = runs_on(result.environment.hardware, result.environment.host, result.created_at)
    return [run for run in runs if run.run_id != result.run_id]
