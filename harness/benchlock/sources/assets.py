"""Choosing the archives of an upstream release that suit a card, its driver and the system.

The names and facts are from the release workflows of llama.cpp and Ollama, and from llama.cpp's
ggml/src/ggml-cuda/CMakeLists.txt at the pinned commit.
"""

import ctypes.util
import platform
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchlock.base.errors import MissingRequirementError
from benchlock.hardware.doctor import driver_branch
from benchlock.hardware.target import Target
from benchlock.recipes.catalog import Backend

# These are the versions of glibc in the Ubuntu 22.04 and 24.04 on which upstream builds.
_GLIBC_22_04 = (2, 35)
_GLIBC_24_04 = (2, 39)
_ROCM_VERSION_FILE = Path("/opt/rocm/.info/version")
_ROCM_ARCHITECTURES = re.compile(r"gfx(90[8a]|942|950|101[0-2]|103[0-6]|110[0-3]|115[0-2]|120[01])")
# A driver compiles PTX only if it is as new as the toolkit. These pairs, and the two drivers below,
# were checked against a third party's copy of the table in NVIDIA's CUDA release notes.
_DRIVER_OF_TOOLKIT = {(12, 4): 550, (12, 6): 560, (12, 8): 570, (12, 9): 575, (13, 0): 580}


@dataclass(frozen=True)
class _CudaBuild:
    """The cards that upstream's build for one major version of CUDA runs on."""

    machine_code: tuple[str, ...]
    driver: int
    """The oldest driver that runs the machine code."""
    oldest_ptx: int


_CUDA_BUILDS = {
    12: _CudaBuild(("86", "89", "120"), 550, 50),
    13: _CudaBuild(("86", "89", "103", "120", "121"), 580, 75),
}


class NoSuitableAssetError(MissingRequirementError):
    """A release has no archive for this machine. The message is a clause that says why."""


@dataclass(frozen=True)
class Choice:
    """The archives that make one build, and what that build needs."""

    names: tuple[str, ...]
    backend: Backend
    glibc: tuple[int, int] = (0, 0)
    libraries: tuple[str, ...] = ()
    """The system's libraries that it needs, by the names that the linker knows."""
    needs_ptx: bool = False
    needs_rocm: bool = False

    def host_lacks(self) -> str | None:
        """Return what this machine's own system lacks to run the build, if anything."""
        name, version = platform.libc_ver()
        numbers = tuple(map(int, re.findall(r"\d+", version)))
        if name != "glibc" or numbers < self.glibc:
            has = f"{name} {version}" if name else "another C library"
            needs = "glibc {}.{}".format(*self.glibc) if any(self.glibc) else "glibc"
            return f"it needs {needs}, and this machine has {has}"
        missing = [name for name in self.libraries if not ctypes.util.find_library(name)]
        return f"it needs lib{missing[0]}, which is not installed" if missing else None


def _is_arm() -> bool:
    return platform.machine() == "aarch64"


def choose(kind: str, names: Collection[str], target: Target) -> Choice:
    """Return the best of a release's files for the target."""
    return _ollama(names, target) if kind == "ollama" else _llama_cpp(names, target)


def _ollama(names: Collection[str], target: Target) -> Choice:
    stem = f"ollama-linux-{'arm64' if _is_arm() else 'amd64'}"
    chosen = []
    for part in (stem, *([f"{stem}-rocm"] if target.backend == "hip" else [])):
        if not (matches := [part + end for end in (".tar.zst", ".tgz") if part + end in names]):
            raise NoSuitableAssetError(f"it has no archive {part}")
        chosen.append(matches[0])
    return Choice(tuple(chosen), target.backend)


def _llama_cpp(names: Collection[str], target: Target) -> Choice:
    processor = "arm64" if _is_arm() else "x64"
    pattern = re.compile(rf"llama-b\d+-bin-ubuntu-(?:(.+)-)?{processor}\.(?:tar\.gz|zip)")
    # Where a release has both forms, the sort lets the tar archive replace the zip.
    matches = filter(None, map(pattern.fullmatch, sorted(names, reverse=True)))
    variants = {match[1] or "cpu": match[0] for match in matches}
    if target.backend == "cuda":
        return _cuda(variants, names, target)
    if target.backend == "hip" and (variant := _rocm_variant(variants, target)):
        return Choice((variants[variant],), "hip", _GLIBC_24_04, needs_rocm=True)
    backend: Backend = "cpu" if target.backend == "cpu" else "vulkan"
    if backend not in variants:
        raise NoSuitableAssetError(f"it has no Linux {processor} archive for {backend}")
    glibc = _GLIBC_24_04 if _is_arm() else _GLIBC_22_04
    return Choice((variants[backend],), backend, glibc, ("vulkan",) if backend == "vulkan" else ())


def _rocm_variant(variants: Collection[str], target: Target) -> str | None:
    """Return the ROCm build if this machine has its major version of ROCm, which it leaves out."""
    architectures = (gpu.architecture or "" for gpu in target.hardware.gpus)
    if not _ROCM_VERSION_FILE.exists() or not all(map(_ROCM_ARCHITECTURES.match, architectures)):
        return None
    major = _ROCM_VERSION_FILE.read_text(encoding="utf-8").partition(".")[0]
    return next((variant for variant in variants if variant.startswith(f"rocm-{major}.")), None)


def _cuda(variants: dict[str, str], names: Collection[str], target: Target) -> Choice:
    """Prefer machine code to PTX, and then the oldest toolkit, which asks least of the driver."""
    gpus = target.hardware.gpus
    # A card that a dry run only plans for has no driver.
    driver = min((driver_branch(gpu) for gpu in gpus if gpu.driver), default=None)
    choices = []
    needed_drivers = []
    for variant, name in sorted(variants.items()):
        if not (match := re.fullmatch(r"cuda-(\d+)\.(\d+)", variant)):
            continue
        toolkit = int(match[1]), int(match[2])
        build = _CUDA_BUILDS.get(toolkit[0])
        if not build or any(int(gpu.architecture or 0) < build.oldest_ptx for gpu in gpus):
            continue
        needs_ptx = any(gpu.architecture not in build.machine_code for gpu in gpus)
        needed = _DRIVER_OF_TOOLKIT.get(toolkit) if needs_ptx else build.driver
        if not needed or f"cudart-{name}" not in names:
            continue
        needed_drivers.append(needed)
        if driver is None or driver >= needed:
            choices.append(Choice((name, f"cudart-{name}"), "cuda", _GLIBC_24_04, (), needs_ptx))
    if choices:
        return min(choices, key=lambda choice: choice.needs_ptx)
    if needed_drivers:
        raise NoSuitableAssetError(
            f"its CUDA build needs driver {min(needed_drivers)}, and this card has {driver}"
        )
    raise NoSuitableAssetError(f"it has no Linux CUDA archive for the {target.hardware.title}")
