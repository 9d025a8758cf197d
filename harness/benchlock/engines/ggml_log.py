"""Evidence from the log lines that llama.cpp and Ollama share."""

import re
from typing import Any

from benchlock.spec.units import MIB


def last(pattern: str, log: str) -> re.Match[str] | None:
    return next(reversed(list(re.finditer(pattern, log))), None)


def read(log: str) -> dict[str, Any]:
    """Fields of an Evidence, for what the log shows."""
    facts: dict[str, Any] = {}
    if layers := last(r"offloaded (\d+)/(\d+) layers to GPU", log):
        facts |= {"gpu_layers": int(layers[1]), "layers": int(layers[2])}
    if buffers := dict(re.findall(r"(\S+) model buffer size = +([\d.]+) MiB", log)):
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
    return facts
