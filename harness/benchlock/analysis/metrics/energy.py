"""Power over the measured windows of a launch."""

import itertools
import operator
import statistics
from collections.abc import Sequence
from typing import Literal

from benchlock.analysis.cell_data import UnknownError
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.records.samples import Reading, Sample, Trace, by_repeat

# NVIDIA's counter moves about every 100 ms, which is 2% of this.
MIN_MEASURED_S = 5
# From Ampere on, a power reading is the mean of the last second.
MIN_STRETCH_NS = SECOND
# Two repeats run back to back if the gap is within the time stamps' jitter, or too small a share
# of a repeat for other work in it to matter.
JITTER_NS = 2 * MILLISECOND
MAX_GAP_SHARE = 0.02
# Between two requests the client parses and connects, and the card only waits. That lowers the
# mean power by less than the gaps' share.
MAX_WAIT_SHARE = 0.10

Method = Literal["counter", "integrated"]


def _windows(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Return the start and end of each repeat, without the loading of a cold start."""
    windows = []
    for repeat in by_repeat(samples):
        start = min(s.start_ns for s in repeat) + max(s.load_ns or 0 for s in repeat)
        windows.append((start, max(start, *(sample.end_ns for sample in repeat))))
    return windows


def measured_seconds(samples: Sequence[Sample]) -> float:
    return sum(end - start for start, end in _windows(samples)) / SECOND


def _back_to_back(samples: Sequence[Sample], windows: list[tuple[int, int]]) -> bool:
    """Return whether the gaps between repeats are small on average, as some stamps come late."""
    worked = sum(end - start for start, end in windows)
    gaps = max(end for _, end in windows) - windows[0][0] - worked
    are_requests = all(sample.wait_ns is not None and not sample.load_ns for sample in samples)
    share = MAX_WAIT_SHARE if are_requests else MAX_GAP_SHARE
    return gaps <= max(JITTER_NS * (len(windows) - 1), share * worked)


def stretches(samples: Sequence[Sample]) -> list[tuple[int, int]]:
    """Return the start and end of the measured repeats, joining those that follow closely."""
    windows = sorted(_windows(samples))
    if windows and _back_to_back(samples, windows):
        return [(windows[0][0], max(end for _, end in windows))]
    joined: list[tuple[int, int]] = []
    for start, end in windows:
        if joined and start - joined[-1][1] <= max(JITTER_NS, MAX_GAP_SHARE * (end - start)):
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def inside(trace: Trace, samples: Sequence[Sample]) -> list[list[Reading]]:
    """Return the readings in each measured stretch. One just outside may include the loading."""
    return [
        [reading for reading in trace.readings if start <= reading.at_ns <= end]
        for start, end in stretches(samples)
    ]


def method_of(traces: Sequence[Trace]) -> Method:
    counted = all(reading.energy_j is not None for trace in traces for reading in trace.readings)
    return "counter" if counted else "integrated"


def mean_power(stretches: Sequence[Sequence[Reading]], method: Method) -> float:
    """Return the mean power from the energy counter, or by the trapezoidal rule."""
    joules = 0.0
    seconds = 0.0
    for readings in stretches:
        for before, after in itertools.pairwise(readings):
            step = (after.at_ns - before.at_ns) / SECOND
            if method == "counter" and before.energy_j is not None and after.energy_j is not None:
                joules += after.energy_j - before.energy_j
            elif method == "integrated" and before.power_w and after.power_w:
                joules += (before.power_w + after.power_w) / 2 * step
            else:
                continue
            seconds += step
    if joules <= 0:
        raise UnknownError("the sensor reported no power")
    return joules / seconds


def window_power(traces: Sequence[Trace], samples: Sequence[Sample], method: Method) -> float:
    """Return the devices' summed mean power while `samples` were measured."""
    if not traces:
        raise UnknownError("no sensor of the device could be read")
    for trace in traces:
        if trace.absent or trace.lost:
            raise UnknownError(trace.absent or trace.lost)
        if trace.shared:
            raise UnknownError("a MIG slice shares the card's power sensor with the other slices")
    seconds = measured_seconds(samples)
    if seconds < MIN_MEASURED_S:
        raise UnknownError(
            f"a launch measured for {seconds:.1f} s, and energy needs {MIN_MEASURED_S} s; "
            f"raise repeats or set min_measured_s = {MIN_MEASURED_S}"
        )
    if statistics.fmean(end - start for start, end in stretches(samples)) < MIN_STRETCH_NS:
        raise UnknownError("the repeats are too short for the sensor, with other work between them")
    return sum(mean_power(inside(trace, samples), method) for trace in traces)


def idle_power(trace: Trace) -> float | None:
    try:
        return None if trace.shared else mean_power([trace.readings], method_of([trace]))
    except UnknownError:
        return None


def memory_growth_mib(trace: Trace) -> float | None:
    """Return the greatest rise in memory use above any earlier reading."""
    used = [
        reading.memory_mib + (reading.gtt_mib or 0)
        for reading in trace.readings
        if reading.memory_mib is not None
    ]
    lowest = itertools.accumulate(used, min)
    return max(map(operator.sub, used, lowest)) if len(used) > 1 else None
