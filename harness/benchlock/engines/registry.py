"""The adapter of each kind of engine, from the module that its row in `KINDS` names."""

from importlib import import_module

from benchlock.engines.adapter import Adapter
from benchlock.manifest.engine_kinds import KINDS

ADAPTERS: dict[str, Adapter] = {
    kind: import_module(f"benchlock.engines.{row.module}").ADAPTER for kind, row in KINDS.items()
}
