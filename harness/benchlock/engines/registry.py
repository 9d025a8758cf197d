"""The engines that this release can run, by kind."""

from benchlock.engines import command, llama_cpp, ollama, openai, paiml, pytorch
from benchlock.engines.adapter import Adapter

ADAPTERS: dict[str, Adapter] = {
    "llama.cpp": llama_cpp.ADAPTER,
    "ollama": ollama.ADAPTER,
    "pytorch": pytorch.ADAPTER,
    "openai": openai.ADAPTER,
    "command": command.ADAPTER,
    "apr": paiml.adapter("apr"),
    "realizar": paiml.adapter("realizar"),
}
