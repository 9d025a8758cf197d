"""The specifications of a GPU that the speed model needs."""

import re
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from statistics import median
from typing import NamedTuple

from benchlock.recipes.catalog import card_name, catalog
from benchlock.records.cards import Identity, described_gpu
from benchlock.records.machine import Gpu, Hardware


class NoBasisError(Exception):
    """The speed model cannot predict a speed. The message is a clause that says why."""


class Family(NamedTuple):
    """A generation of GPUs whose members run the same kernels."""

    name: str
    kind: str
    """A wider group, from which a family with few published figures takes its efficiency."""
    matrix_ratio: float
    """The table's peak rate over the FP32 rate of the lanes that also do integer arithmetic."""
    has_hbm: bool = False


# The keys are patterns for an architecture, or else for a PCI id.
_FAMILIES = {
    r"5\d": Family("maxwell", "nvidia without dp4a", 1),
    r"60": Family("pascal-p100", "nvidia without dp4a", 2, has_hbm=True),
    r"6\d": Family("pascal", "nvidia without tensor cores", 1),
    r"7[02]": Family("volta", "nvidia with tensor cores", 8, has_hbm=True),
    r"75": Family("turing", "nvidia with tensor cores", 8),
    r"80": Family("ampere-a100", "nvidia with tensor cores", 16, has_hbm=True),
    r"8[67]": Family("ampere", "nvidia with tensor cores", 8),
    r"89": Family("ada", "nvidia with tensor cores", 8),
    r"90": Family("hopper", "nvidia with tensor cores", 32, has_hbm=True),
    r"10\d": Family("blackwell-b200", "nvidia with tensor cores", 64, has_hbm=True),
    r"12\d": Family("blackwell", "nvidia with tensor cores", 8),
    r"gfx8..": Family("polaris", "amd without matrix units", 1),
    r"gfx90[06]": Family("vega", "amd without matrix units", 2, has_hbm=True),
    r"gfx90[8a]": Family("cdna", "amd with matrix units", 8, has_hbm=True),
    r"gfx9[45].": Family("cdna3", "amd with matrix units", 16, has_hbm=True),
    r"gfx101.": Family("rdna1", "amd without matrix units", 2),
    r"gfx103.": Family("rdna2", "amd without matrix units", 2),
    r"gfx11..": Family("rdna3", "amd with matrix units", 4),
    r"gfx12..": Family("rdna4", "amd with matrix units", 8),
    r"8086:56..": Family("alchemist", "intel", 8),
    r"8086:e2..": Family("battlemage", "intel", 8),
}
_GTX_16 = Family("turing-gtx", "nvidia without tensor cores", 2)
_APPLE = Family("apple", "apple", 1)
# Macs appear only in imported results. These are the GB/s and FP32 TFLOPS of each chip's largest
# variant, as recalled. They were not checked against Apple's listings.
_APPLE_CHIPS = {
    "m1": (68, 2.6),
    "m1-pro": (200, 5.3),
    "m1-max": (400, 10.6),
    "m1-ultra": (800, 21.2),
    "m2": (100, 3.6),
    "m2-pro": (200, 6.8),
    "m2-max": (400, 13.6),
    "m2-ultra": (800, 27.2),
    "m3": (100, 3.5),
    "m3-pro": (150, 6.4),
    "m3-max": (400, 14.2),
    "m3-ultra": (819, 28.4),
    "m4": (120, 4.3),
    "m4-pro": (273, 8.6),
    "m4-max": (546, 17.2),
}
# The card table has no bandwidth for these cards, whose boards differ. These are the usual GB/s.
_USUAL_BANDWIDTHS = {"a770": 560, "580": 256, "1650": 128}
# Servers' cards with GDDR memory come with ECC on, which takes a part of their bandwidth.
_ECC_CARDS = "m60 p4 p40 t4 a10 a10g a40 l4 l40 l40s pro-6000-server".split()
# These GPUs share the machine's RAM, so a model that does not fit them has nowhere else to go.
UNIFIED = {"strix-halo", "gb10"}
# These patterns match the drivers' names that differ from a card's title.
_DRIVER_NAMES = {
    r"A100.*PCIE.*40GB": "a100-pcie-40gb",
    r"A100.*40GB": "a100-40gb",
    r"A100.*PCIE": "a100-pcie",
    r"A100.*80GB": "a100",
    r"H100 80GB HBM3": "h100",
    r"V100S": "v100s",
    r"V100.SXM2": "v100-sxm2",
    r"V100.PCIE": "v100",
    r"P100.PCIE.16GB": "p100",
    r"4070 Laptop": "4070-laptop",
}
_FILLER_WORDS = re.compile(r"(?i)\b(graphics|generation|workstation edition|series)\b")


@dataclass(frozen=True)
class Device:
    """One GPU, or several of one kind that share a model by layers."""

    name: str
    family: Family
    bandwidth_gb_s: float
    peak_tflops: float
    count: int = 1
    power_scarcity: float = 1
    """The GPU's peak rate per watt over its family's. A GPU short of power lowers its clock."""
    is_rate_assumed: bool = False
    """Whether `peak_tflops` is only what is usual for this family and bandwidth."""

    @property
    def features(self) -> list[str]:
        """The features of the board that make it slower than its specifications suggest."""
        features = {"hbm": self.family.has_hbm, "ecc": self.name in _ECC_CARDS}
        return [feature for feature, is_present in features.items() if is_present]

    @property
    def usual_backend(self) -> str:
        """The backend that benchlock's own image for this GPU has."""
        if self.family.kind == "amd with matrix units" or self.family.name == "rdna2":
            return "hip"
        return {"nvidia": "cuda", "apple": "metal"}.get(self.family.kind.split()[0], "vulkan")


def _family(identity: Identity) -> Family | None:
    if "GTX 16" in identity.title:
        return _GTX_16
    keys = (identity.architecture or "", identity.gpu.pci_id)
    matches = (f for key in keys for pattern, f in _FAMILIES.items() if re.fullmatch(pattern, key))
    return next(matches, None)


@cache
def _usual_tflops_per(family: Family, specification: str) -> float | None:
    """Return the median of a family's peak rates, each divided by another figure of its card."""
    ratios = [
        card.peak_tflops / divisor
        for name, card in catalog().cards.items()
        if card.peak_tflops and (divisor := getattr(card, specification))
        if _family(Identity(described_gpu(name), {name: card})) == family
    ]
    return median(ratios) if ratios else None


def _device_of_gpu(gpu: Gpu, card_hint: str) -> Device:
    identity = Identity.of(gpu, card_hint)
    family = _family(identity)
    bandwidth = identity.bandwidth_gb_s or _USUAL_BANDWIDTHS.get(identity.name)
    if gpu.mig:
        raise NoBasisError("the speed model has no figures for a MIG slice")
    if not bandwidth:
        raise NoBasisError(f"the memory bandwidth of the {identity.title} is unknown")
    usual_rate = family and (_usual_tflops_per(family, "bandwidth_gb_s") or identity.peak_tflops)
    if not family or not usual_rate:
        raise NoBasisError(f"the speed model has no figures for a GPU like the {identity.title}")
    if not (tflops := identity.peak_tflops):
        tflops = usual_rate * bandwidth
        return Device(identity.name, family, bandwidth, tflops, is_rate_assumed=True)
    watts = card.power_w if (card := identity.cards.get(identity.name)) else None
    usual = _usual_tflops_per(family, "power_w")
    scarcity = tflops / watts / usual if watts and usual else 1
    return Device(identity.name, family, bandwidth, tflops, power_scarcity=scarcity)


@lru_cache(maxsize=256)
def named(title: str) -> Device:
    """Return the GPU that a user or a driver calls by this name."""
    if chip := re.search(r"(?i)\bapple (m\d+(?: pro| max| ultra)?)\b", title):
        name = chip[1].lower().replace(" ", "-")
        if name in _APPLE_CHIPS:
            return Device(name, _APPLE, *_APPLE_CHIPS[name])
    names = (name for pattern, name in _DRIVER_NAMES.items() if re.search(pattern, title, re.I))
    # An integrated Radeon often has no other name than its driver's, such as RADV GFX1151.
    is_strix_halo = re.search(r"(?i)^(amd )?radeon graphics.*(gfx1151|strix.halo)", title)
    card = "strix-halo" if is_strix_halo else card_name(_FILLER_WORDS.sub("", title))
    if card not in catalog().cards and (card := next(names, None)) is None:
        raise NoBasisError(f'benchlock\'s table of cards does not have "{title}"')
    return _device_of_gpu(described_gpu(card), card)


def of_hardware(hardware: Hardware) -> Device:
    """Return the GPUs that a run measures, or that an imported result names."""
    if hardware.gpus:
        devices = [_device_of_gpu(gpu, hardware.name) for gpu in hardware.gpus]
    elif hardware.name in catalog().cards:
        devices = [named(hardware.name)]
    elif hardware.title == "an unnamed GPU":
        raise NoBasisError("the result does not name its GPU, so import it again with --hardware")
    else:
        devices = [named(title) for title in re.split(r", (?![^(]*\))", hardware.title)]
    if len(set(devices)) > 1:
        raise NoBasisError("the speed model has no figures for different cards together")
    return replace(devices[0], count=len(devices))
