"""Reproducible benchmarks for LLM engines. The public API is `load` and the result models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchlock.bundle.results import load
    from benchlock.records.result import Cell, Check, Environment, Metric, Result
    from benchlock.records.samples import Sample

__version__ = "0.2.0"
__all__ = ["Cell", "Check", "Environment", "Metric", "Result", "Sample", "load"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `benchlock --help` does not wait for pydantic.
    if name not in __all__:
        raise AttributeError(f"module 'benchlock' has no attribute {name!r}")
    module = {"load": "bundle.results", "Sample": "records.samples"}.get(name, "records.result")
    return getattr(import_module(f"benchlock.{module}"), name)
