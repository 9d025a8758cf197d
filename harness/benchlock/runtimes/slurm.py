"""Runs work as Slurm jobs, and submits it again if Slurm ends a job early."""

import json
import logging
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchlock import cache
from benchlock.base import errors
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import read_json, sha256_of, write_atomically
from benchlock.manifest.fleet import Allocation
from benchlock.records.folder import RunFolder
from benchlock.telemetry.survey import MachineInfo

# A job runs this module as __main__, so the name is spelled out.
_MODULE = "benchlock.runtimes.slurm"
log = logging.getLogger(_MODULE)
_POLL_S = 0.25
# A cluster's controller serves many users, so the pause between queries grows up to this.
_LONGEST_POLL_S = 30
# A GPU job needs one CPU for the engine, and one for the harness and its sensors.
_GPU_JOB_CPUS = 2
# A job that ends in one of these states is submitted again, and resumes the run.
_RESUMED_STATES = ("TIMEOUT", "PREEMPTED", "NODE_FAIL")
# FORGOTTEN is benchlock's name for the state of a job that Slurm no longer lists.
_FINAL_STATES = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED OUT_OF_MEMORY FORGOTTEN".split()
_ENDED = {*_RESUMED_STATES, *_FINAL_STATES}
# This many jobs in a row may end without a finished launch.
_MAX_FRUITLESS_JOBS = 3
_PYTHON = [sys.executable, "-P", "-m"]
_SHARE_FILES = "The nodes must see benchlock, its cache and the run folder at the same paths."
_ADVICE = {"TIMEOUT": "No launch finished in time; raise --time-limit.", "FAILED": _SHARE_FILES}


def _call(*words: str, script: str = "") -> subprocess.CompletedProcess[str]:
    if not shutil.which(words[0]):
        raise MissingRequirementError(
            f"There is no {words[0]}. Run benchlock on the cluster's login node."
        )
    return subprocess.run(words, input=script, capture_output=True, text=True, check=False)


def _options(allocation: Allocation) -> list[str]:
    named = allocation.model_dump(include={"partition", "gres"}) | {"time": allocation.time_limit}
    words = [f"--{name}={value}" for name, value in named.items() if value]
    if not allocation.gres and not re.search(r"--gpus|--gres|--cpus", " ".join(allocation.sbatch)):
        words.append("--exclusive")  # Other jobs on the node would slow a CPU benchmark.
    elif allocation.gres:
        words.append(f"--cpus-per-task={_GPU_JOB_CPUS}")
    return [*words, *allocation.sbatch]


@dataclass(frozen=True)
class _BatchJob:
    """A job that has been submitted to Slurm."""

    id: str
    folder: Path
    """The folder with the job's log and id, which the compute nodes must see."""

    @classmethod
    def submit(cls, command: Sequence[str], allocation: Allocation, folder: Path) -> Self:
        fixed = ["--parsable", "--job-name=benchlock", "--nodes=1", "--ntasks=1", "--export=ALL"]
        files = [f"--chdir={folder}", "--output=log", "--open-mode=append"]
        write_atomically(folder / "log", "")
        script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
        process = _call("sbatch", *fixed, *_options(allocation), *files, script=script)
        if process.returncode:
            why = "; ".join(re.sub(r"sbatch: (error: )?", "", process.stderr).strip().splitlines())
            kind = MissingRequirementError if "contact slurm controller" in why else BadInputError
            raise kind(f"sbatch refused the job: {why}. Check the partition, GRES and time limit.")
        job = cls(process.stdout.strip().partition(";")[0], folder)
        write_atomically(folder / "id", job.id)
        return job

    @classmethod
    def unfinished_in(cls, folder: Path) -> Self | None:
        """Return the job that was submitted from this folder, if it is still queued or running."""
        if not (folder / "id").exists():
            return None
        job = cls((folder / "id").read_text(encoding="utf-8"), folder)
        return None if job.state()[0] in _ENDED else job

    def state(self) -> tuple[str, str]:
        """Return the job's state, and Slurm's reason if it is waiting."""
        process = _call("squeue", "--noheader", "--states=all", "--format=%T %r", "-j", self.id)
        if process.returncode and "Invalid job id" not in process.stderr:
            return "UNKNOWN", process.stderr.strip()
        state, _, reason = process.stdout.strip().partition(" ")
        return state or "FORGOTTEN", reason

    def follow(self, show: Callable[[str], None], is_done: Callable[[], bool]) -> str:
        """Show the job's log until it ends, and return its last state. Ctrl-C cancels the job."""
        try:
            return self._follow(show, is_done)
        except KeyboardInterrupt:
            _call("scancel", self.id)
            log.info("Job %s is cancelled.", self.id)
            raise

    def _follow(self, show: Callable[[str], None], is_done: Callable[[], bool]) -> str:
        shown_bytes = 0
        polled_at = 0.0
        pause = _POLL_S
        seen = ("", "")
        while True:
            if time.monotonic() - polled_at >= (_POLL_S if is_done() else pause):
                polled_at = time.monotonic()
                pause = min(1.3 * pause, _LONGEST_POLL_S)
                if (now := self.state()) != seen and now[0] == "PENDING" and now[1] != "None":
                    log.info("Job %s waits: %s", self.id, now[1])
                seen = now
            # The log is opened again, since a network file system may not update an open file.
            with (self.folder / "log").open("rb") as file:
                file.seek(shown_bytes)
                for line in (line for line in file if line.endswith(b"\n")):
                    shown_bytes += len(line)
                    show(line.decode(errors="replace").rstrip())
            if seen[0] in _ENDED:
                return seen[0]
            time.sleep(_POLL_S)


def _node_note(allocation: Allocation) -> Path:
    fields = set(Allocation.model_fields) - {"time_limit"}
    return cache.note("nodes", sha256_of([allocation.model_dump(include=fields)]))


def remembered_node(allocation: Allocation) -> MachineInfo | None:
    """Return the description that `survey_node` last got for this allocation."""
    note = _node_note(allocation)
    return MachineInfo.model_validate_json(note.read_bytes()) if note.exists() else None


def survey_node(allocation: Allocation) -> MachineInfo:
    """Submit a short job that describes the node which this allocation gets."""
    log.info("Submitting a short job to find out the node's hardware, once")
    (cache.root() / "jobs").mkdir(parents=True, exist_ok=True)
    lines: list[str] = []
    with tempfile.TemporaryDirectory(dir=cache.root() / "jobs") as folder:
        brief = allocation.model_copy(update={"time_limit": "2"})
        job = _BatchJob.submit([*_PYTHON, "benchlock.telemetry.survey"], brief, Path(folder))
        state = job.follow(lines.append, lambda: bool(lines))
    if not (description := next((line for line in lines if line.startswith("{")), None)):
        raise MissingRequirementError(
            f"Job {job.id} ended as {state}: {' '.join(lines[-2:])}. {_SHARE_FILES}"
        )
    write_atomically(_node_note(allocation), description)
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
        if not (job := _BatchJob.unfinished_in(control)):
            ending.unlink(missing_ok=True)
            control.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_atomically(control / "task", pickle.dumps((task, Path.cwd())))
            job = _BatchJob.submit([*_PYTHON, _MODULE, str(control)], allocation, control)
        log.info("Following job %s", job.id)
        state = job.follow(lambda line: log.info("%s", line), ending.exists)
        code, text = read_json(ending) if ending.exists() else (None, "")
        # The task holds the command line's settings, which may be secret.
        (control / "task").unlink(missing_ok=True)
        if code == 0:
            return
        if code and state not in _RESUMED_STATES:
            raise errors.error_for(code, text)
        fruitless = 0 if folder.next_number() > launches_before else fruitless + 1
        most_fruitless = 1 if state == "TIMEOUT" else _MAX_FRUITLESS_JOBS
        if state not in _RESUMED_STATES or fruitless >= most_fruitless:
            advice = _ADVICE.get(state, "Add --resume to go on.")
            raise MissingRequirementError(f"Job {job.id} ended as {state}. {advice}")
        log.info("Job %s ended as %s. A new job resumes the run.", job.id, state)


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
    write_atomically(control / "ending.json", json.dumps(ending))


if __name__ == "__main__":
    _call_on_node(Path(sys.argv[1]))
