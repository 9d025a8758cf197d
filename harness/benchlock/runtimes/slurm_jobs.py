"""Work that is carried to a Slurm node: describing the node, and calling a function there."""

import json
import logging
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchlock.base import errors
from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import read_json, sha256_of, write_whole
from benchlock.cache import cache
from benchlock.manifest.fleet import Allocation
from benchlock.records.folder import RunFolder
from benchlock.runtimes.slurm import BatchJob
from benchlock.telemetry.survey import MachineInfo

log = logging.getLogger("benchlock.runtimes.slurm_jobs")
# A job that ends in one of these states is submitted again, and resumes the run.
RESUMED_STATES = ("TIMEOUT", "PREEMPTED", "NODE_FAIL")
# This many jobs in a row may end without a finished launch.
MAX_FRUITLESS_JOBS = 3
_PYTHON = [sys.executable, "-P", "-m"]
_SHARED = "The nodes must see benchlock, its cache and the run folder where this machine does."


def _node_note(allocation: Allocation) -> Path:
    fields = set(Allocation.model_fields) - {"time_limit"}
    return cache.note("nodes", sha256_of([allocation.model_dump(include=fields)]))


def remembered_node(allocation: Allocation) -> MachineInfo | None:
    """Return the description that `survey_node` last got for this allocation."""
    note = _node_note(allocation)
    return MachineInfo.model_validate_json(note.read_bytes()) if note.exists() else None


def survey_node(allocation: Allocation) -> MachineInfo:
    """Submit a short job that describes the node which this allocation gets."""
    log.info("Asking a node what it has, once")
    (cache.root() / "jobs").mkdir(parents=True, exist_ok=True)
    lines: list[str] = []
    with tempfile.TemporaryDirectory(dir=cache.root() / "jobs") as folder:
        brief = allocation.model_copy(update={"time_limit": "2"})
        job = BatchJob.submit([*_PYTHON, "benchlock.telemetry.survey"], brief, Path(folder))
        state = job.follow(lines.append, lambda: bool(lines))
    if not (description := next((line for line in lines if line.startswith("{")), None)):
        raise MissingRequirementError(
            f"Job {job.id} ended as {state}: {' '.join(lines[-2:])}. {_SHARED}"
        )
    write_whole(_node_note(allocation), description)
    return MachineInfo.model_validate_json(description)


def call_in_jobs(task: Callable[[], None], allocation: Allocation, folder: RunFolder) -> None:
    """Call the task in a job, and in further jobs for as long as each adds launches to `folder`.

    A job that an earlier command left running is followed, and not submitted again.
    """
    control = cache.root() / "jobs" / sha256_of(str(folder.path))[:16]
    ending = control / "ending.json"
    fruitless = 0
    while True:
        launches_before = folder.next_number()
        if not (job := BatchJob.left_in(control)):
            ending.unlink(missing_ok=True)
            control.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_whole(control / "task", pickle.dumps((task, Path.cwd())))
            job = BatchJob.submit([*_PYTHON, log.name, str(control)], allocation, control)
        log.info("Following job %s", job.id)
        state = job.follow(lambda line: log.info("%s", line), ending.exists)
        code, text = read_json(ending) if ending.exists() else (None, "")
        # The task holds the command line's settings, which may be secret.
        (control / "task").unlink(missing_ok=True)
        if code == 0:
            return
        if code and state not in RESUMED_STATES:
            raise errors.error_for(code, text)
        fruitless = 0 if folder.next_number() > launches_before else fruitless + 1
        most_fruitless = 1 if state == "TIMEOUT" else MAX_FRUITLESS_JOBS
        if state not in RESUMED_STATES or fruitless >= most_fruitless:
            advice = {"TIMEOUT": "Not one launch fitted; raise --time-limit.", "FAILED": _SHARED}
            raise MissingRequirementError(
                f"Job {job.id} ended as {state}. {advice.get(state, 'Add --resume to go on.')}"
            )
        log.info("Job %s ended as %s. Another goes on from its journal.", job.id, state)


def _call_on_node(control: Path) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchlock").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The same user wrote this file a moment ago, into a folder that only that user can write.
    task, working_folder = pickle.loads((control / "task").read_bytes())
    try:
        os.chdir(working_folder)
        task()
        ending = 0, ""
    except KeyboardInterrupt:
        sys.exit(errors.INTERRUPTED)
    except Exception as error:  # noqa: BLE001
        ending = errors.ending_of(error)
    write_whole(control / "ending.json", json.dumps(ending))


if __name__ == "__main__":
    _call_on_node(Path(sys.argv[1]))
