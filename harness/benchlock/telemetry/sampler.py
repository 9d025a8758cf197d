"""Read the sensors ten times a second while an engine runs, and watch for other programs."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

from benchlock.records.machine import Gpu
from benchlock.records.registry import PLATFORMS
from benchlock.records.samples import Activity, Reading, Trace
from benchlock.telemetry import gpu_activity, host
from benchlock.telemetry.gpu_activity import GpuWatch
from benchlock.telemetry.host import CpuWatch, OwnProcesses, RaplSensor
from benchlock.telemetry.sensor import Sensor, SensorError, competing_programs, for_storing

PERIOD_S = 0.1
# Other programs are looked for once in this many periods, of which the kernel's 10 ms tick is 2%.
PERIODS_PER_WATCH = 5
# A GPU gets this long to calm down, since its load and power are means over a second or more.
SETTLE_S = 3
# A GPU counts as calm while it is within these margins of its last baseline.
CALM_PERCENT = 10
CALM_MIB = 256


@dataclass
class Source:
    """A sensor, and the trace that it fills."""

    blank: Trace
    open: Callable[[], Sensor]
    gpu: Gpu | None = None
    has_answered: bool = False
    baseline: Reading | None = None
    """The most recent idle baseline."""


def platform_module(vendor: str) -> ModuleType:
    return import_module(f"benchlock.telemetry.{PLATFORMS[vendor].sensor}")


def gpu_source(gpu: Gpu, address: str) -> Source:
    module = platform_module(gpu.vendor)
    names = {"sensor": PLATFORMS[gpu.vendor].sensor, "scope": module.scope(gpu, address)}
    blank = Trace(**names, device=gpu.id, shared=bool(gpu.mig))
    return Source(blank, partial(module.GpuSensor, address), gpu)


def cpu_source(in_container: bool) -> Source:
    blank = Trace(sensor="rapl", device="cpu", scope="package")
    return Source(blank, partial(RaplSensor, in_container))


def opens(source: Source) -> bool:
    try:
        source.open()
    except SensorError:
        return False
    return True


def hottest(sources: list[Source]) -> float | None:
    """Return the highest temperature that any of the sensors reports, in °C."""
    temperatures = []
    for source in sources:
        with suppress(SensorError):
            temperatures.append(source.open().read(0).temperature_c)
    return max((degrees for degrees in temperatures if degrees is not None), default=None)


class _Recorder:
    """The readings of one source during one launch."""

    def __init__(self, source: Source, clock: Callable[[], int]) -> None:
        self.source = source
        self.clock = clock
        self.sensor: Sensor | None = None
        self.error: str | None = None
        self.readings: list[Reading] = []
        self.programs: list[str] = []
        self.rest: Reading | None = None
        self.activity: list[Activity] = []
        self.gpu_watch: GpuWatch | None = None
        try:
            self.sensor = source.open()
            source.has_answered = True
        except SensorError as error:
            self.error = str(error)
        self.read()

    def is_calm(self) -> bool:
        """Return whether the GPU is idle, and about as quiet as in its last baseline."""
        gpu = self.source.gpu
        before = self.source.baseline
        if not self.sensor or not gpu:
            return True
        now = self.readings[-1]
        lacks_rates = PLATFORMS[gpu.vendor].reads_counters and len(self.readings) == 1
        if lacks_rates or gpu_activity.sign_of_load(now, gpu):
            return False
        return not before or (
            (now.busy_percent or 0) <= (before.busy_percent or 0) + CALM_PERCENT
            and _held_mib(now) <= _held_mib(before) + CALM_MIB
        )

    def begin(self, settled: bool) -> None:
        self.readings = self.readings[-1:]
        if self.sensor and self.source.gpu:
            # No engine of ours is running yet, so whatever holds the GPU is another program.
            listed = self.sensor.programs()
            self.programs = competing_programs(listed, self._used_mib())
            self.gpu_watch = GpuWatch(listed, self._used_mib())
            if settled:
                self.rest = self.source.baseline = self.readings[0]

    def _used_mib(self) -> float | None:
        """Return the GPU's memory in use, or None where a desktop may hold any amount unlisted.

        An APU's memory is the system's, and WSL does not list Windows' own programs.
        """
        is_apu = self.source.gpu and self.source.gpu.integrated
        return None if is_apu or host.is_wsl() else self.readings[-1].memory_mib

    def watch(self, own: OwnProcesses, cpu: Activity | None, start_ns: int, end_ns: int) -> None:
        if not self.source.gpu:
            self.activity += [cpu] if cpu else []
        elif self.sensor and self.gpu_watch:
            listed = self.sensor.programs()
            if others := self.gpu_watch.others(listed, self._used_mib(), own):
                names = list(map(for_storing, others))
                self.activity.append(Activity(start_ns=start_ns, end_ns=end_ns, programs=names))

    def read(self) -> None:
        if self.sensor:
            try:
                self.readings.append(self.sensor.read(self.clock()))
            except SensorError as error:
                self.sensor = None
                self.error = str(error)

    def trace(self) -> Trace:
        fault = "lost" if self.source.has_answered else "absent"
        recorded = {
            "readings": self.readings,
            "other_programs": list(map(for_storing, self.programs)),
            "activity": self.activity,
            "rest": self.rest,
            fault: self.error,
        }
        return self.source.blank.model_copy(update=recorded)


def _held_mib(reading: Reading) -> float:
    return (reading.memory_mib or 0) + (reading.gtt_mib or 0)


def _start_recorders(
    sources: list[Source], clock: Callable[[], int], settle: bool
) -> list[_Recorder]:
    """Open the sensors. With `settle`, wait for the GPUs to calm down, and take a baseline."""
    recorders = [_Recorder(source, clock) for source in sources]
    deadline = time.monotonic() + SETTLE_S
    restless = recorders if settle else []
    while (restless := [r for r in restless if not r.is_calm()]) and time.monotonic() < deadline:
        time.sleep(PERIOD_S)
        for recorder in restless:
            recorder.read()
    for recorder in recorders:
        recorder.begin(settle)
    return recorders


def other_programs(sources: list[Source]) -> list[list[str]]:
    """Return, for each GPU, the other programs that hold it, or else the load that it is under."""
    descriptions = []
    for recorder in _start_recorders(sources, time.monotonic_ns, settle=True):
        gpu = recorder.source.gpu
        load = gpu_activity.other_load(recorder.rest, gpu) if gpu else None
        descriptions.append(recorder.programs or ([load] if load else []))
    return descriptions


@contextmanager
def sampling(
    sources: list[Source], clock: Callable[[], int], settle: bool = False
) -> Iterator[list[Trace]]:
    """Read the sensors while the block runs. The yielded list gets the traces afterwards."""
    recorders = _start_recorders(sources, clock, settle)
    stop = threading.Event()
    own = OwnProcesses()
    cpu_watch = CpuWatch(own)

    def loop(start_ns: int) -> None:
        due = time.monotonic()
        for period in itertools.count(1) if recorders else ():
            due = max(due + PERIOD_S, time.monotonic())
            if stop.wait(due - time.monotonic()):
                return
            for recorder in recorders:
                recorder.read()
            if period % PERIODS_PER_WATCH == 0:
                end_ns = clock()
                own.update()
                cpu = cpu_watch.load(start_ns, end_ns)
                for recorder in recorders:
                    recorder.watch(own, cpu, start_ns, end_ns)
                start_ns = end_ns

    thread = threading.Thread(target=loop, args=[clock()], daemon=True)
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
