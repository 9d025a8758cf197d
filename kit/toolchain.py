"""Compile llama.cpp with the machine's own CMake and compilers, so that a build can resume."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import programs
from benchlock.base.errors import MissingRequirementError
from benchlock.records.machine import Gpu

TARGETS = ("llama-bench", "llama-batched-bench", "llama-server")
JOB_BYTES = 2 * 10**9
OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release -DGGML_CCACHE=OFF -DLLAMA_BUILD_NUMBER=0 -DLLAMA_BUILD_TESTS=OFF "
    "-DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF "
    "-DLLAMA_OPENSSL=OFF -DGIT_EXE=OFF"
).split()


@dataclass(frozen=True)
class Toolchain:
    backend: str
    about: str
    options: list[str] = field(default_factory=list)


def find(name: str, *homes: str | None) -> str | None:
    """Find a program on the PATH, under `homes`, or beside this Python, where pip puts cmake."""
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in (sys.prefix, *homes) if home)]
    return shutil.which(name, path=os.pathsep.join(folders))


def _cublas_of_pytorch(nvcc: str) -> list[str]:
    """Return the CMake options that use PyTorch's cuBLAS, if the CUDA toolkit has none."""
    check = [nvcc, "-x", "cu", "-E", "-include", "cublas_v2.h", os.devnull]
    if subprocess.run(check, capture_output=True, check=False).returncode == 0:
        return []
    for header in (file for at in sys.path for file in Path(at).glob("nvidia/*/*/cublas_v2.h")):
        return [f"-DCMAKE_CUDA_FLAGS=-Xcompiler=-idirafter,{header.parent}"] + [
            f"-DCUDA_{name}_LIBRARY={library}"
            for name in ("cublas", "cublasLt")
            for library in header.parents[1].glob(f"lib/lib{name}.so.*")
        ]
    return []


def _cuda(nvcc: str, gpu: Gpu) -> list[str]:
    return [
        "-DGGML_CUDA=ON",
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        f"-DCMAKE_CUDA_ARCHITECTURES={gpu.architecture}-real",
        # As in the images: compressed kernels need a newer driver.
        "-DGGML_CUDA_COMPRESSION_MODE=none",
        "-DGGML_CUDA_NCCL=OFF",
        # In a container the linker may not find the driver. See llama.cpp's .devops/cuda.Dockerfile
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined",
        *_cublas_of_pytorch(nvcc),
    ]


def _hip(hipconfig: str, gpu: Gpu) -> list[str]:
    clang, rocm = (
        subprocess.run([hipconfig, flag], capture_output=True, text=True, check=False).stdout
        for flag in ("--hipclangpath", "--rocmpath")
    )
    return [
        "-DGGML_HIP=ON",
        f"-DCMAKE_HIP_COMPILER={clang.strip()}/clang++",
        f"-DCMAKE_PREFIX_PATH={rocm.strip()}",
        f"-DGPU_TARGETS={gpu.architecture}",
    ]


def choose(gpus: list[Gpu]) -> Toolchain:
    """Return the toolchain for the GPU that `--hardware gpu` selects."""
    if not (gpu := min(gpus, key=lambda gpu: gpu.integrated, default=None)):
        return Toolchain("cpu", "no GPU was found")
    home = os.environ.get
    if gpu.vendor == "nvidia":
        if nvcc := find("nvcc", home("CUDA_HOME"), home("CUDA_PATH"), "/usr/local/cuda"):
            return Toolchain("cuda", f"{gpu.name}, with {nvcc}", _cuda(nvcc, gpu))
        return Toolchain("cpu", f"the {gpu.name} needs CUDA's nvcc on the PATH")
    if gpu.vendor == "amd" and gpu.architecture:
        if hipconfig := find("hipconfig", home("ROCM_PATH"), "/opt/rocm"):
            return Toolchain("hip", f"{gpu.name}, with {hipconfig}", _hip(hipconfig, gpu))
        return Toolchain("cpu", f"the {gpu.name} needs ROCm's hipcc and hipconfig on the PATH")
    return Toolchain("cpu", f"the kit has no kernels for the {gpu.name}")


def _cmake() -> str:
    if not (cmake := find("cmake")):
        raise MissingRequirementError(
            "There is no cmake. Put it on the PATH, as with `module load cmake`."
        )
    return cmake


def configure(toolchain: Toolchain, source: Path, build: Path, log: Path) -> None:
    options = [*OPTIONS, f"-DLLAMA_BUILD_COMMIT={(source / 'COMMIT').read_text()[:9]}"]
    if ninja := find("ninja"):
        options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    options += [*toolchain.options, *shlex.split(os.environ.get("BENCHLOCK_CMAKE_OPTIONS", ""))]
    stamp = build / "options.json"
    if stamp.exists() and json.loads(stamp.read_bytes()) == options:
        return
    # CMake's cache would keep the options that were dropped.
    shutil.rmtree(build, ignore_errors=True)
    advice = "Load a compiler that fits, or give CMake options in $BENCHLOCK_CMAKE_OPTIONS."
    programs.require([_cmake(), "-S", source, "-B", build, *options], log, advice)
    stamp.write_text(json.dumps(options))


def build(toolchain: Toolchain, source: Path, folder: Path, log: Path) -> None:
    configure(toolchain, source, folder, log)
    fit = psutil.virtual_memory().available // JOB_BYTES
    jobs = str(max(1, min(fit, len(os.sched_getaffinity(0)))))
    command = [_cmake(), "--build", str(folder), "--parallel", jobs, "--target", *TARGETS]
    programs.require(command, log, f"To start with other compilers, remove {folder}.")
