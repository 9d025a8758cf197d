"""Telling a name that a newer benchlock stored from a damaged file."""

from collections.abc import Collection, Mapping
from typing import Any

from benchlock.base.errors import MissingRequirementError
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.registry import PLATFORMS, RUNTIMES

# This maps a kind of name to the known names and their places in a file, with * for every item.
Names = Mapping[str, tuple[Collection[str], str]]
_SENSORS = ["rapl", *(platform.sensor for platform in PLATFORMS.values())]
OF_JOURNAL: Names = {"sensor": (_SENSORS, "traces.*.sensor idle.*.sensor")}
OF_MANIFEST: Names = {
    "engine kind": (KINDS, "engines.*.kind"),
    "workload": (WORKLOADS, "benchmarks.*.workload"),
}
# These names are found in both a plan and a result.
OF_RUN: Names = {
    "runtime": ([*RUNTIMES, "unknown"], "environment.runtime.name"),
    "GPU vendor": (PLATFORMS, "environment.hardware.gpus.*.vendor"),
    "engine kind": (KINDS, "environment.engines.*.kind environment.stack.engines.*.kind"),
    "workload": (WORKLOADS, "cells.*.params.workload"),
}


def _values_at(data: Any, keys: list[str]) -> list[Any]:
    if not keys:
        return [data]
    if keys[0] != "*":
        return _values_at(data.get(keys[0]), keys[1:]) if isinstance(data, dict) else []
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return [value for item in items for value in _values_at(item, keys[1:])]


def require_known(data: Any, names: Names, source: object) -> Any:
    """Return a JSON value unchanged, or ask for an upgrade if it holds an unknown name.

    Call this before validation, which the fields that come with a newer name may fail.
    """
    for what, (known, places) in names.items():
        for name in (name for at in places.split() for name in _values_at(data, at.split("."))):
            if isinstance(name, str) and name not in known:
                raise MissingRequirementError(
                    f"{source} was made by a newer benchlock: this one has no {what} "
                    f"{name[:60]!a}. Upgrade it."
                )
    return data
