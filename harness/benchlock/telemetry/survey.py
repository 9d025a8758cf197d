"""All that planning needs to know of the machine that will do the work.

Another machine prints its own: python -m benchlock.telemetry.survey [DEV_FOLDER STORE]
"""

import os
import re
import shutil
import stat
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from benchlock.base.pydantic_models import Record
from benchlock.records.machine import Host
from benchlock.records.registry import PLATFORMS
from benchlock.telemetry import facts, sampler
from benchlock.telemetry.sensor import FoundGpu, SensorError, system_path, text_of


class Node(Record):
    gid: int
    usable: bool
    usable_by_group: bool


class MachineInfo(Record):
    gpus: list[FoundGpu]
    nvml_error: str | None
    nvidia_on_bus: int
    nodes: dict[str, Node]
    """AMD's and Intel's device files, by path."""
    host: Host
    threads: int
    free_memory: int
    scheduler: Literal["slurm"] | None = None
    """Under one, `gpus` and `threads` are only those that it gave."""
    free_disk: int | None = None
    """In a remote Docker engine's store."""
    nvidia_route: str | None = None
    """How a remote Docker engine was seen to pass the cards."""

    @property
    def nvidia_seen(self) -> int:
        """The cards that the driver shows, each once however many slices it has."""
        return len({gpu.parent or gpu.address for gpu in self.gpus if gpu.facts.vendor == "nvidia"})

    @classmethod
    def take(cls, dev: Path | None = None) -> Self:
        gpus, error = [], None
        for vendor in PLATFORMS:
            try:
                gpus += sampler.platform_module(vendor).discover()
            except SensorError as failure:
                error = str(failure)
        threads, in_job = facts.default_threads(), "SLURM_JOB_ID" in os.environ
        gpus = _allocated(gpus) if in_job else gpus
        # Asked before the run, since its container sees no other's processes.
        others = sampler.other_programs([sampler.gpu_source(g.facts, g.address) for g in gpus])
        return cls(
            gpus=[replace(g, programs=tuple(names)) for g, names in zip(gpus, others, strict=True)],
            nvml_error=error,
            nvidia_on_bus=0 if in_job else _nvidia_on_bus(),
            nodes=_nodes(dev or system_path("/dev")),
            host=facts.host_facts(),
            threads=min(threads, int(os.environ.get("SLURM_CPUS_ON_NODE", threads))),
            free_memory=facts.free_memory(),
            scheduler="slurm" if in_job else None,
        )


def _allocated(gpus: list[FoundGpu]) -> list[FoundGpu]:
    """Slurm numbers a node's cards as NVML does. It may or may not hide those of other jobs."""
    # It names MIG slices by UUID, and cards too if it is set up so.
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if by_uuid := [gpu for gpu in gpus if gpu.address in named]:
        return by_uuid
    listed = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS", "")
    given = re.findall(r"\d+", listed)
    return gpus if len(given) == len(gpus) else [g for n, g in enumerate(gpus) if str(n) in given]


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
    found = MachineInfo.take(Path(dev_folder) if dev_folder else None)
    free_disk = shutil.disk_usage(store).free if store else None
    print(found.model_copy(update={"free_disk": free_disk}).model_dump_json(), flush=True)
