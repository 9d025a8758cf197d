"""The cards that the stand-in for NVML shows, and the files that tell it of them.

`RECORDED` holds what nvidia-smi showed on real machines, idle and under another program's load
(utkuozdemir/nvidia_gpu_exporter at e656cd81). It shows no bus width, so those are the makers'.
"""

from dataclasses import dataclass, field, replace

from standins import sysfs


@dataclass(frozen=True)
class Card:
    name: str
    device: str
    capability: str
    mib: int
    facts: dict = field(default_factory=dict)
    """The keys of nvml.c. None is a query that is not supported."""
    programs: tuple = ()
    """Each is its name, its type as nvidia-smi gives it, and its MiB."""
    slices: tuple = ()

    def but(self, *programs, **facts):
        return replace(self, facts=self.facts | facts, programs=(*self.programs, *programs))


USUAL = {"watts": 20, "used_mib": 100, "reserved_mib": 0, "throttle": 1, "busy": 0, "encoder": 0}
USUAL |= {"limit_w": 300, "generation": 3, "width": 8}
INVENTED = {
    "3090ti": Card("NVIDIA GeForce RTX 3090 Ti", "2203", "8.6", 24564),
    "1080ti": Card("NVIDIA GeForce GTX 1080 Ti", "1b06", "6.1", 11264),
    "p40": Card("Tesla P40", "1b38", "6.1", 24576),
    "2080": Card("NVIDIA GeForce RTX 2080", "1e87", "7.5", 8192),
}


def _board(generation, bus_bits, memory_mhz, limit_w, reserved_mib):
    link = {"generation": generation, "card_generation": generation, "width": 16}
    memory = {"bus_bits": bus_bits, "memory_mhz": memory_mhz, "reserved_mib": reserved_mib}
    return link | memory | {"limit_w": limit_w}


def _slice(profile, mib, used_mib):
    facts = {"slices": int(profile[0]), "used_mib": used_mib}
    return Card(f"NVIDIA H100 80GB HBM3 MIG {profile}", "2330", "9.0", mib, facts)


def _burning(*sizes):
    return zip(("memhog", "memhog", "gpu_burn"), "CCC", sizes, strict=True)


def _encoding(*sizes):
    return [("ffmpeg", "C", mib) for mib in sizes]


_GNOME = Card(
    "NVIDIA GeForce RTX 2080 SUPER", "1e81", "7.5", 8192, _board(3, 256, 7751, 250, 408)
).but(("gnome-shell", "G", 176), ("Xwayland", "G", 3), watts=39, used_mib=214, throttle=4)
_GNOME = _GNOME.but(bar_mib=256, sm_mhz=2145)
_KDE = Card(
    "NVIDIA GeForce RTX 4080 SUPER", "2702", "8.9", 16376, _board(4, 256, 11501, 320, 434)
).but(
    ("kwin_wayland", "C+G", 25),
    ("plasma-keyboard", "G", 200),
    ("plasmashell", "G", 120),
    watts=26,
    used_mib=596,
    bar_mib=16384,
    sm_mhz=3165,
)
# Its driver has just started, and scrubs the memory.
_L40S = Card("NVIDIA L40S", "26b9", "8.9", 46068, _board(4, 384, 9001, 350, 609)).but(
    watts=145, used_mib=0, busy=100, throttle=0, ecc=1, bar_mib=65536, sm_mhz=2520
)
_H100 = Card("NVIDIA H100 80GB HBM3", "2330", "9.0", 81559, _board(5, 5120, 2619, 700, 479)).but(
    watts=70, used_mib=0, mig=0, ecc=1, bar_mib=131072, sm_mhz=1980
)
_H200 = Card("NVIDIA H200", "2335", "9.0", 143771, _board(5, 6016, 3201, 700, 614)).but(
    watts=78, used_mib=0, mig=0, ecc=1, bar_mib=262144, sm_mhz=1980
)
_SLICES = (_slice("3g.40gb", 40448, 26), _slice("2g.20gb", 20096, 17))
_SLICES += (_slice("1g.10gb", 9984, 9),) * 2
_MIG = replace(_H100.but(watts=71, used_mib=59, mig=1, busy=None, encoder=None), slices=_SLICES)
_BUSY_SLICE = _SLICES[0].but(*_burning(2296, 1272, 7484), used_mib=11091)

RECORDED = {
    "2080-super": (
        _GNOME,
        _GNOME.but(*_encoding(230, 370), watts=112, used_mib=819, busy=8, encoder=100),
    ),
    "4080-super": (
        _KDE,
        _KDE.but(*_encoding(360, 503), watts=84, used_mib=1474, busy=7, encoder=72),
    ),
    "l40s": (_L40S, _L40S.but(*_encoding(538, 681), watts=110, used_mib=1235, busy=9, encoder=60)),
    "h100": (_H100, _H100.but(*_burning(2566, 1542, 15690), watts=632, used_mib=19818, busy=100)),
    "h200": (_H200, _H200.but(*_burning(2566, 1542, 28234), watts=627, used_mib=32362, busy=100)),
    "h100-mig": (
        _MIG,
        replace(_MIG.but(watts=434, used_mib=11125), slices=(_BUSY_SLICE, *_SLICES[1:])),
    ),
}
KNOWN = INVENTED | {name: idle for name, (idle, _) in RECORDED.items()}


def install(folder, root, cards, driver):
    """Returns the UUIDs of the cards, and then of their slices."""
    slices = [each.but(parent=n) for n, card in enumerate(cards) for each in card.slices]
    uuids, lines, files = [], [], {"driver": driver}
    for index, card in enumerate([*cards, *slices]):
        kind = "GPU" if index < len(cards) else "MIG"
        uuids.append(uuid := f"{kind}-{index:x}{index:x}aabbcc-1111-2222-3333-444455556666")
        major, minor = card.capability.split(".")
        counter = int(int(major) >= 7)
        lines.append(f"{uuid} {card.device} {major} {minor} {card.mib} {counter} {card.name}")
        facts = (USUAL | card.facts).items()
        files[f"facts-{uuid}"] = "\n".join(f"{k} {v}" for k, v in facts if v is not None)
        running = dict(enumerate(card.programs, 1000 * (index + 1)))
        for name, letter in (("computing", "C"), ("drawing", "G")):
            listed = (f"{pid} {mib}" for pid, (_, kind, mib) in running.items() if letter in kind)
            files[f"{name}-{uuid}"] = "\n".join(listed)
        sysfs.write(root, {f"proc/{pid}/comm": name for pid, (name, *_) in running.items()})
    sysfs.write(folder, files | {"cards": "\n".join(lines)})
    return uuids
