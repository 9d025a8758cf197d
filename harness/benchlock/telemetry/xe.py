"""The sensor of Intel Arc GPUs, which reads the sysfs of xe, or of i915 for the A series."""

import time
from pathlib import Path

from benchlock.records.machine import Gpu
from benchlock.records.metric import Scope
from benchlock.records.samples import Reading
from benchlock.telemetry import sensor
from benchlock.telemetry.sensor import FoundGpu, SensorError, gpu_id, number_of, text_of

VENDOR = "8086"
# Each driver has a file for the clock, one for the time asleep, and a prefix for throttle reasons.
FILES = {
    "xe": (
        "tile0/gt0/freq0/act_freq",
        "tile0/gt0/gtidle/idle_residency_ms",
        "tile0/gt0/freq0/throttle/reason_",
    ),
    "i915": ("gt/gt0/rps_act_freq_mhz", "gt/gt0/rc6_residency_ms", "gt/gt0/throttle_reason_"),
}
THROTTLES = {"pl1": "power cap", "pl2": "power cap", "thermal": "thermal", "prochot": "thermal"}
# The counters move in steps, so a rate over a shorter time says nothing.
SHORTEST_STEP_S = 0.05


def _driver(device: Path) -> str | None:
    return text_of(sensor.hwmon(device) / "name")


def _cards() -> dict[str, Path]:
    """Return the discrete GPUs by address. Integrated ones have no hwmon, and are left out."""
    return {
        at: device for at, device in sensor.gpu_folders(VENDOR).items() if _driver(device) in FILES
    }


def discover() -> list[FoundGpu]:
    return [_describe(address, device) for address, device in _cards().items()]


def _describe(address: str, device: Path) -> FoundGpu:
    pci_id = sensor.pci_id_of(device)
    hwmon = sensor.hwmon(device)
    bridge = sensor.own_bridge(device)
    # Prefer the sustained power limit to the limit for bursts.
    limits = (number_of(hwmon / name, 1e6) for name in ("power1_max", "power2_max", "power1_cap"))
    facts = Gpu(
        id=gpu_id(address),
        vendor="intel",
        name=f"Intel {sensor.listed_name(pci_id) or f'Arc ({pci_id})'}",
        pci_id=pci_id,
        pci_revision=sensor.revision(device),
        driver=f"{_driver(device)} of the kernel",
        power_limit_w=next(filter(None, limits), None),
        bar_mib=sensor.largest_bar_mib(device),
        # The GPU itself always claims one lane of the first generation.
        **(sensor.link_limits(bridge) if bridge else {}),
    )
    return FoundGpu(facts, address, sensor.render_node(device))


def scope(gpu: Gpu, address: str) -> Scope:
    """Return what the energy covers: the whole board in the B series, the chip in the A series."""
    device = _cards().get(address)
    has_card = device and text_of(sensor.hwmon(device) / "energy1_label") == "card"
    return "board" if has_card else "package"


class GpuSensor(sensor.Sensor):
    def __init__(self, address: str) -> None:
        if (device := _cards().get(address)) is None:
            raise SensorError("xe: the card is not in /sys/class/drm")
        hwmon = sensor.hwmon(device)
        driver = str(_driver(device))
        folder = device if driver == "xe" else device.parent
        self._clock, self._asleep, self._reasons = (folder / name for name in FILES[driver])
        self._energy = min(hwmon.glob("energy?_input"), default=hwmon / "energy1_input")
        self._temperature = min(hwmon.glob("temp?_input"), default=hwmon / "temp1_input")
        self._last: tuple[float, float | None, float | None] | None = None
        self._lost_j = 0.0
        self._port = sensor.own_bridge(device)

    def read(self, at_ns: int) -> Reading:
        now = time.monotonic()
        joules = number_of(self._energy, 1e6)
        asleep_s = number_of(self._asleep, 1000)
        clock = number_of(self._clock)
        if joules is None and clock is None:
            raise SensorError("xe: the card's files cannot be read")
        then, old_joules, old_asleep_s = self._last or (now, None, None)
        self._last = now, joules, asleep_s
        seconds = now - then
        power = busy = None
        if joules is not None and old_joules is not None:
            # The driver handles the register's overflow, so only a reset makes the count fall.
            self._lost_j += max(0, old_joules - joules)
            if seconds >= SHORTEST_STEP_S and joules >= old_joules:
                power = (joules - old_joules) / seconds
        if asleep_s is not None and old_asleep_s is not None and seconds >= SHORTEST_STEP_S:
            awake = min(1, max(0, 1 - (asleep_s - old_asleep_s) / seconds))
            # A suspended card counts no sleep, and has no clock.
            busy = 0 if asleep_s == old_asleep_s and clock == 0 else 100 * awake
        return Reading(
            at_ns=at_ns,
            power_w=power,
            energy_j=None if joules is None else joules + self._lost_j,
            clock_mhz=clock,
            temperature_c=number_of(self._temperature, 1000),
            throttle=self._throttles(),
            busy_percent=busy,
            **(sensor.present_link(self._port) if self._port else {}),
        )

    def _throttles(self) -> list[str] | None:
        flags = {name: number_of(Path(f"{self._reasons}{name}")) for name in THROTTLES}
        if all(flag is None for flag in flags.values()):
            return None
        return sorted({THROTTLES[name] for name, flag in flags.items() if flag})
