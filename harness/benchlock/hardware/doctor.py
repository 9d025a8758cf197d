"""Checks of the machine, each with its fix. A run makes them before any long build or download."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from benchlock import cache
from benchlock.base.units import GIB, MIB, size_text
from benchlock.base.validation import Record
from benchlock.hardware.target import Target
from benchlock.recipes.build_inputs import pins
from benchlock.records.machine import Gpu, Host
from benchlock.telemetry.survey import MachineInfo

_CUDA_12_DRIVER = 525
_BLACKWELL = 100
_BLACKWELL_DRIVER = 570
_STRIX_KERNEL = (6, 18, 4)
_BROKEN_MES = 0x83  # https://github.com/ROCm/legacy-rocm-build/issues/5724
# These are rough sizes of the layers and the toolchain that a build leaves behind.
BUILD_GIB = {"cpu": 3, "vulkan": 5, "cuda": 12, "hip": 40}
_LOW_DISK_GIB = 10
_LOW_MEMORY_GIB = 4


class Finding(Record):
    """The outcome of one check of the machine, and its fix if the check did not pass."""

    name: str
    outcome: Literal["pass", "warn", "fail"]
    detail: str
    fix: str | None = None


class ListedGpu(Record):
    index: int
    hardware: str
    image: str
    facts: Gpu


class Diagnosis(Record):
    """The report of `benchlock doctor`."""

    gpus: list[ListedGpu]
    host: Host
    checks: list[Finding]


def finding(
    name: str, good: bool, detail: str, fix: str, bad: Literal["warn", "fail"] = "fail"
) -> Finding:
    if good:
        return Finding(name=name, outcome="pass", detail=detail)
    return Finding(name=name, outcome=bad, detail=detail, fix=fix)


def _version_numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))


def unseen_cards(machine: MachineInfo) -> Iterator[Finding]:
    """Check that NVIDIA's driver shows every NVIDIA card on the PCI bus."""
    if machine.nvidia_on_bus > (seen := machine.nvidia_seen):
        detail = f"NVIDIA cards on the bus: {machine.nvidia_on_bus}; the driver shows {seen}"
        detail += f" ({machine.nvml_error})" if machine.nvml_error else ""
        fix = (
            "Install NVIDIA's driver and reboot. Pascal and Volta need the 580 branch or an "
            "older one, with the proprietary kernel module."
        )
        yield finding("driver", False, detail, fix, "warn" if seen else "fail")


def for_target(target: Target, versions: Mapping[str, str]) -> Iterator[Finding]:
    """Check the target's GPUs. `versions` holds the version of each pinned engine that will run."""
    for gpu in target.hardware.gpus:
        if gpu.vendor == "nvidia":
            yield from _check_nvidia(gpu, versions)
        elif gpu.vendor == "amd":
            yield from _check_amd(gpu, target)
    if target.gpus:
        others = [name for gpu in target.gpus for name in gpu.programs]
        detail = "no other program holds or loads the card"
        if others:
            detail = f"the card is in use by {', '.join(others)}"
        fix = "Close those programs first (`ollama stop MODEL` for Ollama)."
        yield finding("programs", not others, detail, fix, "warn")


def _check_nvidia(gpu: Gpu, versions: Mapping[str, str]) -> Iterator[Finding]:
    branch = driver_branch(gpu)
    upgrade = "Install driver {} or later (at most the 580 branch for Pascal and Volta)."
    detail = f"{gpu.name} has driver {gpu.driver}"
    oldest = _BLACKWELL_DRIVER if int(gpu.architecture or 0) >= _BLACKWELL else _CUDA_12_DRIVER
    yield finding("driver", branch >= oldest, detail, upgrade.format(oldest))
    for kind, version in versions.items():
        # An image's version is in its tag. An unlisted version needs no particular driver.
        release = version.partition("@")[0].rpartition(":")[2]
        if needed := pins().nvidia_drivers.get(kind, {}).get(release):
            name = kind.title()
            detail = f"{name} {release} needs driver {needed}, and {gpu.name} has {gpu.driver}"
            yield finding(f"driver for {name}", branch >= needed, detail, upgrade.format(needed))


def driver_branch(gpu: Gpu) -> int:
    return (*_version_numbers(gpu.driver), 0)[0]


def _check_amd(gpu: Gpu, target: Target) -> Iterator[Finding]:
    host = target.machine.host
    if gpu.architecture == "gfx1151" and target.backend == "hip":
        # Distributions backport the fixes, so the version alone refuses nothing:
        # https://github.com/ROCm/legacy-rocm-build/issues/6146
        is_new = _version_numbers(host.kernel) >= _STRIX_KERNEL
        fix = "If ROCm hangs, install 6.18.4 or later (Ubuntu: OEM 6.14.0-1018 or HWE 6.17.0-19)."
        yield finding("kernel", is_new, f"kernel {host.kernel}", fix, "warn")
        if mes := gpu.firmware.get("mes"):
            fix = "linux-firmware 20251125 breaks ROCm. Install a later one, or use --image vulkan."
            yield finding("firmware", int(mes, 16) != _BROKEN_MES, f"MES firmware {mes}", fix)
    if gpu.integrated and gpu.usable_mib and host.memory_mib:
        detail = f"the GPU can use {size_text(gpu.usable_mib * MIB)} (VRAM and GTT)"
        fix = "For larger models, raise GTT with the kernel option ttm.pages_limit (4 KiB pages)."
        yield finding("GPU memory", gpu.usable_mib > 0.6 * host.memory_mib, detail, fix, "warn")


def resources(
    machine: MachineInfo, models: Path, store: Path, model_bytes: int, stack_bytes: int
) -> Iterator[Finding]:
    """Check the free memory, and the disks that must still take the models and the engines."""
    free = machine.free_memory
    fix = "Close other programs."
    detail = f"{size_text(free)} of memory is free"
    yield finding("memory", free > _LOW_MEMORY_GIB * GIB, detail, fix, "warn")
    free = cache.free_bytes(models)
    detail = f"{size_text(free)} is free for models"
    fix = "Free some space, or name another disk with --models-dir."
    if free < model_bytes:
        yield finding("disk", False, f"{detail}, which need {size_text(model_bytes)}", fix)
    else:
        yield finding("disk", free > _LOW_DISK_GIB * GIB, detail, fix, "warn")
    if stack_bytes:
        free = cache.free_bytes(store) if machine.free_disk is None else machine.free_disk
        takes = f"the engines take about {size_text(stack_bytes)}"
        detail = f"{size_text(free)} is free in {store}; {takes}"
        yield finding("build disk", free > stack_bytes, detail, "Free some space there.")
