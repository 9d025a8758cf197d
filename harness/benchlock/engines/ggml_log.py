"""What the logs of llama.cpp and Ollama show of a launch: its devices, kernels and cache use."""

import re
from collections.abc import Sequence
from typing import Any

from benchlock.base.units import GIB, MIB
from benchlock.engines.adapter import Task
from benchlock.records.reasons import Code, CodedError

_NUMBER = r"(\d{1,15}(?:\.\d+)?)"
_UNITS = {"B": 1, "KiB": 1024, "MiB": MIB, "GiB": GIB}
# From 0.30, Ollama runs llama-server: see startLlamaServer in its llm/llama_server.go.
_RUNNER_COMMAND = r'msg="starting llama-server" cmd=(.*)'
# Before that, LoadCacheSlot in its runner/*/cache.go logs this line.
_CACHE_SLOT = re.compile(r'msg="loading cache slot" .* prompt=(\d{1,9}) used=(\d{1,9})')
_SLOT_LINE = re.compile(
    r"\| task (\d{1,9}) \| "
    r"(?:new prompt, .* task\.n_tokens = (\d{1,9})|cached n_tokens = (\d{1,9}))"
)
CUDA_FAILED = "failed to initialize CUDA"
WEIGHTS_PLACED = "model buffer size"
_DRIVER = "run `benchlock doctor`, which tries the card and gives the fix"
_BUILD = "check that this build has a backend for the card, and run `benchlock doctor`"
_UPDATE = "update the driver, or use a build for an older CUDA"
_RELOAD = "after a suspend, run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or else reboot"
# Each log line that explains a fallback to the CPU has its fix here. The first match counts.
_FALLBACK_FIXES = {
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


def last_match(pattern: str, log: str) -> re.Match[str] | None:
    return next(reversed(list(re.finditer(pattern, log))), None)


def _weight_buffers(log: str) -> list[tuple[str, float]]:
    """Return the name and bytes of each buffer of the last model loaded. Names may repeat."""
    loading = log.rpartition("loading model tensors")[2]
    buffers = re.findall(rf"(?<!\S)(\S+) {WEIGHTS_PLACED} = +{_NUMBER} MiB", loading)
    return [(name, float(size) * MIB) for name, size in buffers]


def _on_gpus(buffers: list[tuple[str, float]]) -> list[tuple[str, float]]:
    # CUDA_Host and the like are system memory that is pinned for a GPU.
    return [(name, size) for name, size in buffers if not re.match(r"CPU|AMX|.*_Host", name)]


def read(log: str) -> dict[str, Any]:
    """Return the fields of an Evidence that llama.cpp's log shows."""
    facts: dict[str, Any] = {}
    log = log.partition("loading draft model")[0]
    if layers := last_match(r"offloaded (\d{1,9})/(\d{1,9}) layers to GPU", log):
        facts |= {"gpu_layers": int(layers[1]), "layers": int(layers[2])}
    if weights := _weight_buffers(log):
        facts["gpu_weight_bytes"] = int(sum(size for _, size in _on_gpus(weights)))
    if devices := dict(re.findall(r"using device (\S+) \((.*)\) \(.*\) - \d+ MiB free", log)):
        facts["devices"] = list(devices.values())
    flash = r"(?:flash_attn +=|Flash Attention(?: [\w ]+, set to)?) (en|dis)abled"
    if attention := last_match(flash, log):
        facts["flash_attention"] = attention[1] == "en"
    if kernels := last_match(r"loaded CPU backend from .*libggml-cpu-(\w+)\.so", log):
        facts["cpu_kernels"] = kernels[1]
    if system := last_match(r"system_info: .* CPU : (.*)", log):
        # Another backend's list may follow.
        facts["cpu_features"] = re.findall(r"(\w+) = 1\b", system[1].partition(" : ")[0])
    if signs := re.findall(r"warning: (asserts enabled|debug build|sanitizer enabled)", log):
        facts["instrumented"] = list(dict.fromkeys(signs))
    return facts


def _library(log: str, backend: str) -> str | None:
    """Return the name of the folder, such as cuda_v13, that has Ollama's library for a backend."""
    loaded = last_match(rf"loaded {backend} backend from .*?([^/\n]+)/libggml-\w+\.so", log)
    listed = last_match(rf'"inference compute" .*library={backend} .*libdirs=\S*,([\w.]+)', log)
    folder = match[1] if (match := loaded or listed) else None
    return backend.lower() if folder in ("ollama", "lib") else folder


def runners_started(log: str) -> int:
    """Return how often Ollama has started llama-server."""
    return len(re.findall(_RUNNER_COMMAND, log))


def uses_direct_io(log: str) -> bool:
    """Return whether Ollama used direct I/O, as it does on an integrated GPU despite `mmap`."""
    return bool(last_match(rf"{_RUNNER_COMMAND}(--load-mode dio|--direct-io)", log))


def cached_tokens(log: str) -> list[tuple[int, int]]:
    """Return the length of each prompt in Ollama's log, with the tokens that were cached of it."""
    counts = [(int(length), int(cached)) for length, cached in _CACHE_SLOT.findall(log)]
    lengths = {}
    for request, length, cached in _SLOT_LINE.findall(log):
        if length:
            lengths[request] = int(length)
        elif request in lengths:
            # llama-server repeats the line for each further batch of the prompt.
            counts.append((lengths.pop(request), int(cached)))
    return counts


def read_ollama(log: str) -> dict[str, Any]:
    """Return the fields of an Evidence that Ollama's log shows, with any of its runners."""
    facts: dict[str, Any] = {}
    devices = re.findall(r'"inference compute" .*library=(\w+) .*description=("[^"]*"|\S+)', log)
    facts["devices"] = [name.strip('"') for library, name in devices if library != "cpu"]
    listed = re.findall(rf'"model weights" device=(\S+) size="{_NUMBER} (\w+)"', log)
    sizes = {device: float(size) * _UNITS.get(unit, 0) for device, size, unit in listed}
    weights = _weight_buffers(log) or list(sizes.items())
    if weights:
        facts["gpu_weight_bytes"] = int(sum(size for _, size in _on_gpus(weights)))
    # A runner loads the libraries of all GPUs, also of those that get no weights.
    used = (re.match(r"[A-Za-z]*", name) for name, size in _on_gpus(weights) if size)
    libraries = sorted({_library(log, match[0]) or "" for match in used if match} - {""})
    facts["gpu_library"] = "+".join(libraries) or None
    if attention := last_match(r"FlashAttention:(Enabled|Disabled)", log):
        facts["flash_attention"] = attention[1] == "Enabled"
    if slots := last_match(r"(?:Parallel:|n_slots = |starting llama-server.* -np )(\d{1,9})", log):
        facts["slots"] = int(slots[1])
    if command := last_match(_RUNNER_COMMAND, log):
        drafts = re.search(r"--spec-draft-n-max (\d{1,9})", command[1])
        facts["draft_tokens"] = drafts and int(drafts[1])
    if features := re.findall(r" CPU\.\d\.(\w+)=1", log):
        facts["cpu_features"] = list(dict.fromkeys(features))
    return facts | read(log)


def error(log: Sequence[str]) -> CodedError:
    """Return the error for a fallback to the CPU, with the engine's explanation and the fix."""
    advice = f"; {_BUILD}"
    for pattern, fix in _FALLBACK_FIXES.items():
        if line := next(filter(re.compile(pattern).search, log), None):
            advice = f' and said "{line.strip()[:200]}"; {fix}'
            break
    return CodedError(f"the engine fell back to the CPU{advice}", Code.CPU_FALLBACK)


def _shows_no_gpu(task: Task, log: str) -> bool:
    if task.engine.kind == "ollama":
        # Ollama tries several libraries as it starts, and then lists the devices that work.
        return set(re.findall(r'"inference compute" .*library=(\w+)', log)) == {"cpu"}
    if CUDA_FAILED in log and any(gpu.vendor == "nvidia" for gpu in task.gpus):
        return True
    # llama.cpp names its devices before it places any weights.
    has_placed_weights = task.engine.capabilities.uses_ggml and WEIGHTS_PLACED in log
    return has_placed_weights and not read(log).get("devices")


def raise_if_on_cpu(task: Task, log: str) -> None:
    """End a launch as soon as its log shows that it has no GPU, before the slow work begins."""
    wants_gpu = task.params.device == "gpu" and task.params.gpu_layers != 0
    if wants_gpu and _shows_no_gpu(task, log):
        raise error(log.splitlines())
