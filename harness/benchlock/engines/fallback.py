"""Recognizing an engine that was to use a GPU and has fallen back to the CPU."""

import re
from collections.abc import Sequence

from benchlock.engines import ggml_log
from benchlock.engines.adapter import Task
from benchlock.records.reasons import Code, CodedError

CUDA_FAILED = "failed to initialize CUDA"
WEIGHTS_PLACED = "model buffer size"
_DRIVER = "run `benchlock doctor`, which tries the card and gives the fix"
_BUILD = "check that this build has a backend for the card, and run `benchlock doctor`"
_UPDATE = "update the driver, or use a build for an older CUDA"
_RELOAD = "after a suspend, run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or else reboot"
# This table pairs the lines by which engines say why with their fixes. The first match counts.
_CAUSES = {
    r"driver version is insufficient|unsupported toolchain": _UPDATE,
    r"failed to initialize CUDA: (unknown|initialization) error": _RELOAD,
    r"driver combination|forward compatibility": "reboot, since the driver seems to be updated",
    r"failed to initialize (CUDA|ROCm)|ggml_vulkan: No devices found": _DRIVER,
    r"failed to load .*libggml-(cuda|hip|vulkan)": "install the library that it lacks",
    r"llvmpipe|lavapipe|SwiftShader": "install the card's Vulkan driver",
    r"no usable GPU found|compiled without (GPU|support for GPU)": _BUILD,
    r'no compatible GPUs|"inference compute" .*library=cpu': _BUILD,
    rf"CPU\w* {WEIGHTS_PLACED}": _BUILD,
}


def error(log: Sequence[str]) -> CodedError:
    """Return the error of a launch that fell back, with the engine's own line and the fix."""
    said = f"; {_BUILD}"
    for pattern, fix in _CAUSES.items():
        if line := next(filter(re.compile(pattern).search, log), None):
            said = f' and said "{line.strip()[:200]}"; {fix}'
            break
    return CodedError(f"the engine fell back to the CPU{said}", Code.CPU_FALLBACK)


def _has_failed(task: Task, log: str) -> bool:
    if task.engine.kind == "ollama":
        # Ollama tries several libraries as it starts, and then lists the devices that work.
        return set(re.findall(r'"inference compute" .*library=(\w+)', log)) == {"cpu"}
    if CUDA_FAILED in log and any(gpu.vendor == "nvidia" for gpu in task.gpus):
        return True
    # llama.cpp names its devices before it places any weights.
    has_placed_weights = task.engine.can.uses_ggml and WEIGHTS_PLACED in log
    return has_placed_weights and not ggml_log.read(log).get("devices")


def raise_if_shown(task: Task, log: str) -> None:
    """End a launch as soon as its log shows that it has no GPU, before the slow work begins."""
    wants_gpu = task.params.device == "gpu" and task.params.gpu_layers != 0
    if wants_gpu and _has_failed(task, log):
        raise error(log.splitlines())
