"""The table of the kinds of study.

A kind is a package in studies/ with four modules. Each is imported only when it is needed, so
`--help` loads no strategy, and `verify` loads no pipeline.

- `command` has the function `command`, whose parameters are the options of `benchlock KIND`.
- `strategy` has RECORD, the kind's subclass of `Study`, and STRATEGY, its `Strategy`.
- `rounds` makes the question from a manifest, and each round into an experiment.
- `report` has the functions `sheet_of` and `charts_of`.
"""

from importlib import import_module
from types import ModuleType
from typing import Literal

# The values are the headings under which `--help` lists each kind's command.
KINDS = {
    "tune": "Which flags?",
    "capacity": "How many users?",
    "bisect": "Which commit?",
}


def module_of(kind: str, name: Literal["command", "strategy", "report"]) -> ModuleType:
    return import_module(f"benchlock.studies.{kind}.{name}")
