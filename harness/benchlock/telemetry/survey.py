"""Survey the machine that will do the work, for all that planning needs to know.

A remote machine prints its survey with: python -m benchlock.telemetry.survey [DEV_FOLDER STORE]
"""

import os
import re
import shutil
import stat
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from benchlock.base.validation import Record
from benchlock.records.machine import Host
from benchlock.records.registry import PLATFORMS
from benchlock.telemetry import host, sampler
from benchlock.telemetry.sensor import FoundGpu, SensorError, system_path, text_of


class Node(Record):
    """The group and the permissions of one of a GPU's device files."""

    gid: int
    usable: bool
    usable_by_group: bool


class MachineInfo(Record):
    """The GPUs, device files, host facts and free resources of one machine."""

    gpus: list[FoundGpu]
    nvml_error: str | None
    nvidia_on_bus: int
    nodes: dict[str, Node]
    """AMD's and Intel's device files, by path."""
    host: Host
    threads: int
    free_memory: int
    scheduler: Literal["slurm"] | None = None
    """The scheduler of this job, if any. `gpus` and `threads` are then those that it gave."""
    free_disk: int | None = None
    """The free bytes in a remote Docker engine's store."""
    nvidia_route: str | None = None
    """The way in which a remote Docker engine passes NVIDIA GPUs to a container."""

    @property
    def nvidia_seen(self) -> int:
        """The number of NVIDIA GPUs that the driver shows, counting one with MIG slices once."""
        return len({gpu.parent or gpu.address for gpu in self.gpus if gpu.facts.vendor == "nvidia"})

    @classmethod
    def take(cls, dev: Path | None = None) -> Self:
        gpus = []
        error = None
        for vendor in PLATFORMS:
            try:
                gpus += sampler.platform_module(vendor).discover()
            except SensorError as failure:
                error = str(failure)
        threads = host.default_threads()
        in_job = "SLURM_JOB_ID" in os.environ
        gpus = _allocated(gpus) if in_job else gpus
        # Look for other programs now, since the run's container cannot see their names.
        others = sampler.other_programs([sampler.gpu_source(g.facts, g.address) for g in gpus])
        return cls(
            gpus=[replace(g, programs=tuple(names)) for g, names in zip(gpus, others, strict=True)],
            nvml_error=error,
            nvidia_on_bus=0 if in_job else _nvidia_on_bus(),
            nodes=_nodes(dev or system_path("/dev")),
            host=host.host_facts(),
            threads=min(threads, int(os.environ.get("SLURM_CPUS_ON_NODE", threads))),
            free_memory=host.free_memory(),
            scheduler="slurm" if in_job else None,
        )


def _allocated(gpus: list[FoundGpu]) -> list[FoundGpu]:
    """Return the GPUs that Slurm gave to this job. Those of other jobs may be visible too."""
    # Slurm names MIG slices by UUID, and whole GPUs by UUID or by NVML's index.
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if by_uuid := [gpu for gpu in gpus if gpu.address in named]:
        return by_uuid
    listed = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS", "")
    indices = re.findall(r"\d+", listed)
    if len(indices) == len(gpus):
        return gpus
    return [gpu for index, gpu in enumerate(gpus) if str(index) in indices]


def _nvidia_on_bus() -> int:
    return sum(
        text_of(device / "vendor") == "0x10de"
        and (text_of(device / "class") or "").startswith("0x03")
        for device in system_path("/sys/bus/pci/devices").glob("*")
    )


def _nodes(dev: Path) -> dict[str, Node]:
    return {
        f"/dev/{path.relative_to(dev)}": Node(
            gid=path.stat().st_gid,
            usable=os.access(path, os.R_OK | os.W_OK),
            usable_by_group=bool(path.stat().st_mode & stat.S_IWGRP),
        )
        for path in sorted((*dev.glob("kfd"), *dev.glob("dri/renderD*")))
    }


if __name__ == "__main__":
    dev_folder, store = sys.argv[1:] or (None, None)
    machine = MachineInfo.take(Path(dev_folder) if dev_folder else None)
    free_disk = shutil.disk_usage(store).free if store else None
    print(machine.model_copy(update={"free_disk": free_disk}).model_dump_json(), flush=True)
