"""The user's earlier runs of one machine, which are found through the history's index."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from benchlock.history import index
from benchlock.records.folder import RunFolder
from benchlock.records.machine import Hardware, Host
from benchlock.records.result import Result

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
