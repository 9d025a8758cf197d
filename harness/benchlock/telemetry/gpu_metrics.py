"""Read amdgpu's binary table of metrics, as laid out in the kernel's kgd_pp_interface.h."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ABSENT = 0xFFFFFFFF
APU_SOCKET_POWER = 112


def _bits(first: int, last: int) -> int:
    return (2 << last) - (1 << first)


@dataclass(frozen=True)
class Flags:
    """The layout of a throttle status word, which has a bit for each limit that is in effect."""

    layout: str
    """The struct format of six temperatures, the second being the hot spot's, and the word."""
    power: int
    heat: int
    hot_spot: int
    alarm: int = 0


FLAGS = {
    # Vega 20 (MI50, Radeon VII), with the bits of smu11_driver_if.h.
    (1, 0): Flags("<16x6H40xI", power=_bits(11, 13), heat=_bits(1, 10), hot_spot=1 << 2),
    # RDNA, MI100 and MI200: indep_throttle_status, with the bits of amdgpu_smu.h.
    (1, 3): Flags("<4x6H96xQ", _bits(0, 23), _bits(32, 43), 1 << 36, alarm=_bits(44, 47)),
}
# RDNA 3 and 4 set the hot spot's bit even when idle, 70 °C below its limit of 110 °C:
# https://github.com/ROCm/rocm-systems/issues/11781
HOT_SPOT_C = 100
# The other bits flicker on cool cards: https://github.com/flightlessmango/MangoHud/issues/790
HOT_C = 85

_INSTINCT = ("thermal", "power cap", "thermal", "thermal", "thermal")
# These versions count the time spent at each limit. A row has the counters' offset and kinds.
COUNTERS = {
    (1, 6): (36, _INSTINCT),
    (1, 7): (44, _INSTINCT),
    (1, 8): (44, _INSTINCT),
    (3, 0): (228, ("thermal", *["power cap"] * 3, *["thermal"] * 3)),
}
# An early 3.0 had fewer fields.
APU_HEADER = struct.pack("<HBB", 264, 3, 0)


def _throttle_reasons(table: bytes, flags: Flags) -> list[str] | None:
    *degrees, word = struct.unpack_from(flags.layout, table)
    if word in (ABSENT, ABSENT << 32 | ABSENT):
        return None
    degrees = [0 if value == 0xFFFF else value for value in degrees]
    limits = {
        "power cap": word & flags.power,
        "thermal": word & flags.alarm
        or (word & flags.hot_spot and degrees[1] >= HOT_SPOT_C)
        or (word & flags.heat & ~flags.hot_spot and max(degrees) >= HOT_C),
    }
    return [name for name, binds in limits.items() if binds]


class GpuMetrics:
    def __init__(self, device: Path) -> None:
        self._path = device / "gpu_metrics"
        self._counts: tuple[int, ...] | None = None

    def _table(self) -> bytes:
        try:
            with self._path.open("rb", buffering=0) as file:
                return file.read(4096)
        except OSError:
            return b""

    def is_of_apu(self) -> bool:
        """Return whether the table has an APU's format. Discrete GPUs have format 1."""
        return self._table()[2:3] in (b"\2", b"\3")

    def read(self) -> tuple[float | None, list[str] | None]:
        """Return an APU's socket power and the throttle reasons, each None if not in the table."""
        table = self._table()
        with suppress(struct.error):
            revision = struct.unpack_from("<2xBB", table)
            if revision in FLAGS:
                return None, _throttle_reasons(table, FLAGS[revision])
            if table.startswith(APU_HEADER):
                [milliwatts] = struct.unpack_from("<I", table, APU_SOCKET_POWER)
                power = None if milliwatts in (0, 0xFFFF, ABSENT) else milliwatts / 1000
                return power, self._limits_hit(table, *COUNTERS[3, 0])
            if revision in COUNTERS and revision[0] == 1:
                return None, self._limits_hit(table, *COUNTERS[revision])
        return None, None

    def _limits_hit(self, table: bytes, offset: int, kinds: tuple[str, ...]) -> list[str] | None:
        now = struct.unpack_from(f"<{len(kinds)}I", table, offset)
        before, self._counts = self._counts, now
        if before is None or set(now) == {ABSENT}:
            return None
        counts = zip(kinds, before, now, strict=True)
        return sorted({kind for kind, old, new in counts if old < new != ABSENT})
