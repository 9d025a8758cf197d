"""Submitting, following and cancelling a Slurm job with Slurm's own commands."""

import logging
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import write_whole
from benchlock.manifest.fleet import Allocation

log = logging.getLogger(__name__)
POLL_S = 0.25
# A cluster's controller serves many users, so the pause between queries grows up to this.
LONGEST_POLL_S = 30
# A GPU job needs one CPU for the engine, and one for the harness and its sensors.
GPU_JOB_CPUS = 2
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"} | {
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "FORGOTTEN")
}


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
        words.append(f"--cpus-per-task={GPU_JOB_CPUS}")
    return [*words, *allocation.sbatch]


@dataclass(frozen=True)
class BatchJob:
    """A job that has been submitted to Slurm."""

    id: str
    folder: Path
    """The folder with the job's log and id, which the compute nodes must see."""

    @classmethod
    def submit(cls, command: Sequence[str], allocation: Allocation, folder: Path) -> Self:
        fixed = ["--job-name=benchlock", "--nodes=1", "--ntasks=1", "--export=ALL"]
        files = [f"--chdir={folder}", "--output=log", "--open-mode=append"]
        write_whole(folder / "log", "")
        script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
        done = _call("sbatch", "--parsable", *fixed, *_options(allocation), *files, script=script)
        if done.returncode:
            said = "; ".join(re.sub(r"sbatch: (error: )?", "", done.stderr).strip().splitlines())
            kind = MissingRequirementError if "contact slurm controller" in said else BadInputError
            raise kind(f"sbatch refused the job: {said}. Check the partition, GRES and time limit.")
        job = cls(done.stdout.strip().partition(";")[0], folder)
        write_whole(folder / "id", job.id)
        return job

    @classmethod
    def left_in(cls, folder: Path) -> Self | None:
        """Return the job that was submitted from this folder, if it is still queued or running."""
        if not (folder / "id").exists():
            return None
        job = cls((folder / "id").read_text(encoding="utf-8"), folder)
        return None if job.state()[0] in _ENDED else job

    def state(self) -> tuple[str, str]:
        """Return the job's state, and Slurm's reason if it is waiting."""
        done = _call("squeue", "--noheader", "--states=all", "--format=%T %r", f"--jobs={self.id}")
        if done.returncode and "Invalid job id" not in done.stderr:
            return "UNKNOWN", done.stderr.strip()
        state, _, reason = done.stdout.strip().partition(" ")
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
        pause = POLL_S
        seen = ("", "")
        while True:
            if time.monotonic() - polled_at >= (POLL_S if is_done() else pause):
                polled_at = time.monotonic()
                pause = min(1.3 * pause, LONGEST_POLL_S)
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
            time.sleep(POLL_S)
