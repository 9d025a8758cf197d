"""The verdict on a cell's speed. It is never stored, since the model and the history change."""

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
                    by_kind[run_cell.kind].append(
                        Observation(measured_case(run_cell, phase), tok_s)
                    )
    return dict(by_kind)


def _healthy(earlier: Iterable[Observation]) -> Iterator[Observation]:
    """Leave out the tests that were slow, so that a lasting fault never becomes the norm."""
    for observation in earlier:
        with suppress(NoBasisError):
            if expect(observation.case).verdict(observation.tok_s) == "slow":
                continue
        yield observation


def _range(case: Case, measured: float, earlier: Sequence[Observation]) -> tuple[Range, bool]:
    """Return the range to judge by, and whether the machine's earlier runs gave it."""
    if not case.device:
        # A CPU's speed differs too much between quants to judge one model by another.
        earlier = [one for one in earlier if is_same_model(one.case, case)]
    narrowed = expect(case, earlier)
    with suppress(NoBasisError):
        general = expect(case)
        # A machine that has merely become faster than it was is still normal.
        if (
            narrowed == general
            or narrowed.high < measured
            or narrowed.low <= measured < general.low
        ):
            return general, False
    return narrowed, True


def _assess(
    run_cell: RunCell, known: Mapping[str | None, Sequence[Observation]]
) -> Iterator[Assessment]:
    for phase, measured in _speeds(run_cell.cell):
        try:
            case = measured_case(run_cell, phase)
            expected, is_narrowed = _range(case, measured, known.get(run_cell.kind, ()))
        except NoBasisError as error:
            yield Assessment(METRICS[phase], measured, None, "unknown", str(error))
        else:
            verdict = expected.verdict(measured)
            yield Assessment(METRICS[phase], measured, expected, verdict, is_narrowed=is_narrowed)


def assess_all(
    result: Result, cells: Iterable[Cell], earlier: Sequence[Result] = ()
) -> list[list[Assessment]]:
    """Return the assessments of several cells of a result, as `assess` does for one."""
    known = {kind: list(_healthy(tests)) for kind, tests in observations(earlier).items()}
    return [list(_assess(RunCell(result, cell), known)) for cell in cells]


def assess(result: Result, cell: Cell, earlier: Sequence[Result] = ()) -> list[Assessment]:
    """Return the verdict on each of a cell's prefill and decode speeds.

    `earlier` are runs of the same machine. They narrow the range, and give a CPU one.
    """
    return assess_all(result, [cell], earlier)[0]


# Only the newest runs are read, up to either of these limits, so that an answer stays quick.
_MOST_RUNS = 20
_MOST_BYTES = 20 << 20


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
                results += [result] if is_same and result.origin == "measured" else []
        if len(results) == _MOST_RUNS:
            break
    return results


def earlier_runs(result: Result) -> list[Result]:
    """Return the runs that the same machine made before this one."""
    if result.origin != "measured" or not result.models:
        return []
    runs = runs_on(result.environment.hardware, result.environment.host, result.created_at)
    return [run for run in runs if run.run_id != result.run_id]
