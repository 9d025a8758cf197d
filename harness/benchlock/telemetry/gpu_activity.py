"""The signs of other programs on a GPU: in its idle baseline, and during a launch."""

import re
from collections.abc import Sequence

from benchlock.records.machine import Gpu
from benchlock.records.registry import PLATFORMS
from benchlock.records.samples import Reading
from benchlock.telemetry.host import OwnProcesses
from benchlock.telemetry.sensor import HIDDEN, Program, unlisted_mib

# Recorded desktops keep a Radeon up to 25% busy. Video encoding takes 59% of the encoder or more.
LOADED_PERCENT = 50
# Recorded cards idle at up to 26% of their limit. One loaded MIG slice takes an H100 to 62%.
LOADED_SHARE = 0.4
# An APU has no limit to read. Strix Halo idles at 21 W, and works at 87 W or more.
LOADED_APU_W = 55
# A GPU with less memory in use than this is empty, since any program's context takes more.
EMPTY_MIB = 16
# Recorded desktops hold up to 640 MiB in all, so opening a window adds less than this.
HIDDEN_GROWTH_MIB = 1024
# A process that has one of these open can appear in NVML's or KFD's list of programs.
_LISTED_DEVICE = re.compile(r"/dev/(nvidia\d|kfd)")


def sign_of_load(reading: Reading, gpu: Gpu) -> str | None:
    """Describe the reading that shows the GPU to be working, or return None if it is idle."""
    # A desktop can keep a card awake all the time.
    busy = None if PLATFORMS[gpu.vendor].reads_counters else reading.busy_percent
    if busy is not None and busy >= LOADED_PERCENT:
        return f"{busy:.0f}% busy"
    if (reading.encoder_percent or 0) >= LOADED_PERCENT:
        return f"video encoder {reading.encoder_percent:.0f}% busy"
    limit = gpu.default_power_limit_w or gpu.power_limit_w
    if gpu.integrated:
        # Its processor's work counts too, since that takes the same memory and power.
        loaded_w = LOADED_APU_W
    elif busy is None and limit:
        loaded_w = round(LOADED_SHARE * limit)
    else:
        return None
    return f"drawing {reading.power_w:.0f} W" if (reading.power_w or 0) >= loaded_w else None


def other_load(rest: Reading | None, gpu: Gpu) -> str | None:
    """Describe the load in an idle baseline, which must be another program's."""
    if not rest or not (sign := sign_of_load(rest, gpu)):
        return None
    # With ECC, a GPU is busy scrubbing its memory while its driver starts (see nvml.h on
    # nvmlDeviceGetUtilizationRates). An empty MIG slice says nothing about the other slices.
    is_empty = rest.memory_mib is not None and rest.memory_mib < EMPTY_MIB
    if PLATFORMS[gpu.vendor].scrubs_memory and is_empty and not gpu.mig:
        return None
    return f"another program ({sign})"


class GpuWatch:
    """A watch for other programs on a GPU, which knows what it held before the engine started."""

    def __init__(self, programs: Sequence[Program], used_mib: float | None) -> None:
        self._earlier = {program.pid for program in programs}
        self._unlisted_mib = unlisted_mib(programs, used_mib)

    def others(
        self, programs: Sequence[Program], used_mib: float | None, own: OwnProcesses
    ) -> list[str]:
        own_pids = own.pids - self._earlier
        ours = [program for program in programs if program.pid in own_pids]
        others = [p for p in programs if p.pid not in own_pids and p.competes]
        if ours:
            # In a container, a recent driver hides other processes but not the memory they hold.
            growth = unlisted_mib(programs, used_mib) - self._unlisted_mib
            is_accounted = all(program.mib and program.competes for program in ours)
            if not others and is_accounted and growth >= HIDDEN_GROWTH_MIB:
                return [f"{HIDDEN} ({growth:.0f} MiB)"]
            return list(map(str, others))
        # In a container, KFD and older drivers give the host's process ids, so ours can only be
        # counted. If none of ours has a GPU open, a daemon such as Docker runs the engine.
        earlier = [str(program) for program in others if program.pid in self._earlier]
        newcomers = len(others) - len(earlier)
        holders = own.open_devices() if newcomers else []
        if holders and newcomers > sum(bool(_LISTED_DEVICE.search(paths)) for paths in holders):
            return [*earlier, "another program"]
        return earlier
