"""Reads the sensors ten times a second while an engine runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from benchlock.spec.machine import Gpu
from benchlock.spec.samples import Reading, Trace
from benchlock.telemetry.amdgpu import AmdgpuSensor
from benchlock.telemetry.nvml import NvmlSensor
from benchlock.telemetry.rapl import RaplSensor
from benchlock.telemetry.sensor import Sensor, SensorError

PERIOD_S = 0.1


@dataclass
class Source:
    """A sensor, and the trace that it fills."""

    blank: Trace
    open: Callable[[], Sensor]
    has_answered: bool = False


def gpu_source(gpu: Gpu, address: str) -> Source:
    if gpu.vendor == "nvidia":
        return Source(
            Trace(sensor="nvml", device=gpu.id, scope="board"), partial(NvmlSensor, address)
        )
    blank = Trace(sensor="amdgpu", device=gpu.id, scope="SoC" if gpu.integrated else "board")
    return Source(blank, partial(AmdgpuSensor, address))


def cpu_source(in_container: bool) -> Source:
    return Source(
        Trace(sensor="rapl", device="cpu", scope="package"), partial(RaplSensor, in_container)
    )


def opens(source: Source) -> bool:
    try:
        source.open()
    except SensorError:
        return False
    return True


def hottest(sources: list[Source]) -> float | None:
    """In °C, of those that say."""
    found = []
    for source in sources:
        with suppress(SensorError):
            found.append(source.open().read(0).temperature_c)
    return max((each for each in found if each is not None), default=None)


@dataclass
class _Recorder:
    source: Source
    clock: Callable[[], int]
    sensor: Sensor | None = None
    error: str | None = None
    readings: list[Reading] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)

    def start(self) -> None:
        try:
            self.sensor = self.source.open()
        except SensorError as error:
            self.error = str(error)
            return
        self.source.has_answered = True
        # No engine of ours is running now, so whatever holds the card is another's.
        self.programs = self.sensor.programs()
        self.read()

    def read(self) -> None:
        if self.sensor:
            try:
                self.readings.append(self.sensor.read(self.clock()))
            except SensorError as error:
                self.sensor, self.error = None, str(error)

    def trace(self) -> Trace:
        fault = "lost" if self.source.has_answered else "absent"
        found = {"readings": self.readings, "other_programs": self.programs, fault: self.error}
        return self.source.blank.model_copy(update=found)


@contextmanager
def sampling(sources: list[Source], clock: Callable[[], int]) -> Iterator[list[Trace]]:
    """Yields a list that holds a trace for each source once the block has ended."""
    recorders = [_Recorder(source, clock) for source in sources]
    for recorder in recorders:
        recorder.start()
    stop = threading.Event()

    def loop() -> None:
        due = time.monotonic()
        while any(recorder.sensor for recorder in recorders):
            due = max(due + PERIOD_S, time.monotonic())
            if stop.wait(due - time.monotonic()):
                return
            for recorder in recorders:
                recorder.read()

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    traces: list[Trace] = []
    try:
        yield traces
    finally:
        stop.set()
        thread.join()
        for recorder in recorders:
            recorder.read()
            traces.append(recorder.trace())
