"""Evidence from the log lines that llama.cpp and Ollama share."""

import re
from typing import Any

from benchlock.spec.units import GIB, MIB

_NUMBER = r"(\d{1,15}(?:\.\d+)?)"
UNITS = {"B": 1, "KiB": 1024, "MiB": MIB, "GiB": GIB}


def last(pattern: str, log: str) -> re.Match[str] | None:
    return next(reversed(list(re.finditer(pattern, log))), None)


def read(log: str) -> dict[str, Any]:
    """Fields of an Evidence, for what the log shows."""
    facts: dict[str, Any] = {}
    if layers := last(r"offloaded (\d{1,9})/(\d{1,9}) layers to GPU", log):
        facts |= {"gpu_layers": int(layers[1]), "layers": int(layers[2])}
    if buffers := dict(re.findall(rf"(?<!\S)(\S+) model buffer size = +{_NUMBER} MiB", log)):
        # CUDA_Host and the like are system memory that is pinned for a GPU.
        on_gpu = (size for name, size in buffers.items() if not re.match(r"CPU|AMX|.*_Host", name))
        facts["gpu_weight_bytes"] = int(sum(map(float, on_gpu)) * MIB)
    if devices := dict(re.findall(r"using device (\S+) \((.*)\) \(.*\) - \d+ MiB free", log)):
        facts["devices"] = list(devices.values())
    flash = r"(?:flash_attn +=|Flash Attention(?: [\w ]+, set to)?) (en|dis)abled"
    if attention := last(flash, log):
        facts["flash_attention"] = attention[1] == "en"
    if kernels := last(r"loaded CPU backend from .*libggml-cpu-(\w+)\.so", log):
        facts["cpu_kernels"] = kernels[1]
    if system := last(r"system_info: .* CPU : (.*)", log):
        facts["cpu_features"] = re.findall(r"(\w+) = 1", system[1])
    if signs := re.findall(r"warning: (asserts enabled|debug build|sanitizer enabled)", log):
        facts["instrumented"] = list(dict.fromkeys(signs))
    return facts


def read_ollama(log: str) -> dict[str, Any]:
    """Ollama's own runner does not print llama.cpp's lines about devices and buffers."""
    facts: dict[str, Any] = {}
    found = re.findall(r'"inference compute" .*library=(\w+) .*description=("[^"]*"|\S+)', log)
    facts["devices"] = [name.strip('"') for library, name in found if library != "cpu"]
    weights = re.findall(rf'"model weights" device=(\S+) size="{_NUMBER} (\w+)"', log)
    if sizes := {device: float(size) * UNITS.get(unit, 0) for device, size, unit in weights}:
        facts["gpu_weight_bytes"] = int(sum(size for on, size in sizes.items() if on != "CPU"))
    if asked := last(r"FlashAttention:(Enabled|Disabled)", log):
        facts["flash_attention"] = asked[1] == "Enabled"
    if slots := last(r"Parallel:(\d{1,9})", log):
        facts["slots"] = int(slots[1])
    if features := re.findall(r" CPU\.\d\.(\w+)=1", log):
        facts["cpu_features"] = list(dict.fromkeys(features))
    return facts | read(log)
