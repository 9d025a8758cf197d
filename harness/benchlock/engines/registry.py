"""The engines that this release can run, by kind."""

from benchlock.engines import llama_cpp, ollama
from benchlock.engines.adapter import Adapter

ADAPTERS: dict[str, Adapter] = {"llama.cpp": llama_cpp.ADAPTER, "ollama": ollama.ADAPTER}
