"""Checks of the machine, each with its fix. A run makes them before any long build or download."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from benchlock.host import cache, passthrough
from benchlock.host.docker_engine import DockerEngine
from benchlock.host.target import Target
from benchlock.spec.machine import Gpu, Host
from benchlock.spec.models import Record
from benchlock.spec.units import GIB, MIB, size_text
from benchlock.telemetry.survey import Node, Survey

CUDA_12_DRIVER = 525
# Ollama's own minimum is 531, but its compressed kernels need 550, and those for Pascal 570.
OLLAMA_DRIVER, OLLAMA_DRIVER_TO_PASCAL, LAST_PASCAL = 550, 570, 62
STRIX_KERNEL = (6, 18, 4)
BROKEN_MES = 0x83
# Rough sizes of the layers and the toolchain that a build leaves behind.
BUILD_GIB = {"cpu": 3, "vulkan": 5, "cuda": 12, "hip": 40}
LOW_DISK_GIB = 10
LOW_MEMORY_GIB = 4


class Finding(Record):
    name: str
    outcome: Literal["pass", "warn", "fail"]
    detail: str
    fix: str | None = None


def _judged(
    name: str, good: bool, detail: str, fix: str, bad: Literal["warn", "fail"] = "fail"
) -> Finding:
    return Finding(
        name=name, outcome="pass" if good else bad, detail=detail, fix=None if good else fix
    )


def _numbers(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or "")[:3]))


def unseen_cards(survey: Survey) -> Iterator[Finding]:
    on_bus = survey.nvidia_on_bus
    seen = sum(gpu.facts.vendor == "nvidia" for gpu in survey.gpus)
    if on_bus > seen:
        yield Finding(
            name="driver",
            outcome="warn" if seen else "fail",
            detail=f"NVIDIA cards on the bus: {on_bus}; the driver shows {seen}"
            + (f" ({survey.nvml_error})" if survey.nvml_error else ""),
            fix="Install NVIDIA's driver and reboot. Pascal and Volta need the 580 branch or an "
            "older one, with the proprietary kernel module.",
        )


def for_target(
    target: Target, docker: DockerEngine | None, engines: Collection[str]
) -> Iterator[Finding]:
    host = target.survey.host
    for gpu in target.hardware.gpus:
        yield from _nvidia(gpu, engines) if gpu.vendor == "nvidia" else _amd(gpu, host, target)
    if docker and target.gpus and docker.is_podman:
        yield _judged(
            "toolkit",
            False,
            "Podman's Docker API ignores GPU requests",
            "Use Docker, or --runtime native.",
        )
    elif docker and target.gpus and target.backend == "cuda":
        route = passthrough.nvidia_route(docker, target) or (host.wsl and "WSL")
        yield _judged(
            "toolkit",
            bool(route),
            f"Docker passes the card through {route}"
            if route
            else "Docker cannot pass NVIDIA cards",
            "Install the NVIDIA Container Toolkit, then run: "
            "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker",
        )
    for node in passthrough.device_nodes(target):
        yield _permission(
            node, target.survey.nodes.get(node), by_group=bool(docker and not docker.is_rootless)
        )
    if target.gpus:
        others = target.hardware.other_programs
        detail = (
            f"the card is in use by {', '.join(others)}"
            if others
            else "no other program holds the card"
        )
        yield _judged(
            "programs",
            not others,
            detail,
            "Close them first (`ollama stop MODEL` for Ollama).",
            "warn",
        )


def _nvidia(gpu: Gpu, engines: Collection[str]) -> Iterator[Finding]:
    branch = (*_numbers(gpu.driver), 0)[0]
    upgrade = "Install driver {} or later (at most the 580 branch for Pascal and Volta)."
    detail = f"{gpu.name} has driver {gpu.driver}"
    yield _judged("driver", branch >= CUDA_12_DRIVER, detail, upgrade.format(CUDA_12_DRIVER))
    needed = OLLAMA_DRIVER_TO_PASCAL if int(gpu.architecture or 0) <= LAST_PASCAL else OLLAMA_DRIVER
    if "ollama" in engines:
        detail = f"Ollama needs driver {needed} on the {gpu.name}, which has {gpu.driver}"
        yield _judged("driver for Ollama", branch >= needed, detail, upgrade.format(needed))


def _amd(gpu: Gpu, host: Host, target: Target) -> Iterator[Finding]:
    if gpu.architecture == "gfx1151" and target.backend == "hip":
        # Distributions backport the fixes, so the version alone refuses nothing.
        yield _judged(
            "kernel",
            _numbers(host.kernel) >= STRIX_KERNEL,
            f"kernel {host.kernel}",
            "If ROCm hangs, install 6.18.4 or later (Ubuntu: OEM 6.14.0-1018 or HWE 6.17.0-19).",
            "warn",
        )
        if mes := gpu.firmware.get("mes"):
            yield _judged(
                "firmware",
                int(mes, 16) != BROKEN_MES,
                f"MES firmware {mes}",
                "linux-firmware 20251125 breaks ROCm. Install a later one, or use --image vulkan.",
            )
    if gpu.integrated and gpu.usable_mib and host.memory_mib:
        yield _judged(
            "GPU memory",
            gpu.usable_mib > 0.6 * host.memory_mib,
            f"the GPU can use {size_text(gpu.usable_mib * MIB)} (VRAM and GTT)",
            "For larger models, raise GTT with the kernel option ttm.pages_limit (4 KiB pages).",
            "warn",
        )


def _permission(node: str, status: Node | None, by_group: bool) -> Finding:
    if not status:
        return _judged(
            "permissions", False, f"{node} is missing", "Load the driver: sudo modprobe amdgpu"
        )
    usable = status.usable or (by_group and status.usable_by_group)
    return _judged(
        "permissions",
        usable,
        f"{node} belongs to group {status.gid}",
        f"Join that group (sudo usermod -aG {status.gid} $USER) and log in again.",
    )


def resources(
    survey: Survey, models: Path, docker: DockerEngine | None, building: str | None
) -> Iterator[Finding]:
    """`building` is the backend that is about to be compiled."""
    available = survey.free_memory
    detail = f"{size_text(available)} of memory is free"
    yield _judged(
        "memory", available > LOW_MEMORY_GIB * GIB, detail, "Close other programs.", "warn"
    )
    free = cache.free_bytes(models)
    fix = "Free some space, or name another disk with --models-dir."
    yield _judged(
        "disk", free > LOW_DISK_GIB * GIB, f"{size_text(free)} is free for models", fix, "warn"
    )
    if building:
        store = Path(docker.info.get("DockerRootDir", "/")) if docker else cache.root()
        free = cache.free_bytes(store) if survey.free_disk is None else survey.free_disk
        detail = (
            f"{size_text(free)} is free in {store}; a build takes about {BUILD_GIB[building]} GiB"
        )
        yield _judged(
            "build disk", free > BUILD_GIB[building] * GIB, detail, "Free some space there."
        )
