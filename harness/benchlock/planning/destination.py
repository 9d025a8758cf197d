"""The run folder: choosing it, claiming it, and checking that a resumed run is the same run."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli_w

from benchlock.base import machine_lock
from benchlock.base.errors import BadInputError
from benchlock.base.files import write_whole
from benchlock.manifest.lock import Lock
from benchlock.models.model import lock_entry
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Plan

RUNS = Path("results/runs")


def choose(
    out: Path | None, name: str, hardware: Sequence[str], resume: bool, mark: str = "plan.json"
) -> RunFolder:
    """`mark` is the file that a folder has once its run has begun.

    `hardware` has the card's name, and then those that it went by before it was listed.
    """
    stems = [re.sub(r"[^\w.-]+", "-", f"{name[:80]}-{each}").strip("-.") for each in hardware]
    if not resume:
        path = out or RUNS / f"{stems[0]}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
        folder = RunFolder(path.expanduser().absolute())
        refuse_used(folder)
        parent = next(filter(os.path.exists, (folder.path, *folder.path.parents)))
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise BadInputError(
                f"{parent} is no folder that you may write in. Name one with --out."
            )
        return folder
    begun = (sorted(RUNS.glob(f"{stem}-[0-9]*/{mark}")) for stem in stems)
    latest = next((plans[-1].parent for plans in begun if plans), RUNS)
    folder = RunFolder((out or latest).expanduser().absolute())
    if not (folder.path / mark).is_file():
        raise BadInputError(
            f"--resume: {folder.path} holds no run of {name}. Name it with --out, or drop --resume."
        )
    return folder


def refuse_used(folder: RunFolder) -> None:
    path = folder.path
    is_empty = path.is_dir() and all(each.name.endswith(".partial") for each in path.iterdir())
    if path.exists() and not is_empty:
        raise BadInputError(
            f"{path} already exists. Name a new folder with --out, or finish its run with --resume."
        )


def claimed(folder: RunFolder) -> AbstractContextManager[None]:
    def refuse() -> None:
        raise BadInputError(f"{folder.path}: another benchlock is running there. Let it end.")

    folder.path.mkdir(parents=True, exist_ok=True)
    return machine_lock.held(folder.path, refuse)


def lock_of(plan: Plan) -> Lock:
    # An APR file shares its source with its GGUF, whose entry says more.
    models = sorted(plan.models.values(), key=lambda weights: weights.format != "apr")
    return Lock(schema=1, models={weights.source: lock_entry(weights) for weights in models})


def fill(folder: RunFolder, plan: Plan, recipes: Mapping[str, Mapping[str, str]]) -> None:
    """`recipes` has texts by subfolder. The plan comes first: with it, a run can be resumed."""
    write_whole(folder.plan_file, json.dumps(plan.model_dump(mode="json"), indent=1) + "\n")
    write_whole(folder.lock_file, lock_of(plan).text())
    write_whole(folder.path / "manifest.toml", tomli_w.dumps(plan.manifest))
    for subfolder, texts in recipes.items():
        for name, text in texts.items():
            if ".." not in Path(name).parts:
                write_whole(folder.path / f"{subfolder}/{name}", text)


def work_in(manifest: dict[str, Any]) -> dict[str, Any]:
    """Without what only adds launches, which a ready manifest may have gained since."""
    return {key: value for key, value in manifest.items() if key != "tolerance_percent"}


def _identity(plan: Plan) -> dict[str, Any]:
    environment = plan.environment
    # A scheduler may give another card of the kind, of which a check then warns.
    gpus = [
        (gpu.pci_id if environment.runtime.scheduler else gpu.id, gpu.driver, gpu.power_limit_w)
        for gpu in environment.hardware.gpus
    ]
    return {
        "manifest": work_in(plan.manifest),
        "choice of sides": plan.ab_plan,
        "bundle or tolerance": plan.original and vars(plan.original) | {"texts": None},
        # Not the wording of a reason, which may differ between releases.
        "choice of cells": [vars(cell) | {"skipped": bool(cell.skipped)} for cell in plan.cells],
        "weights": {name: weights.sha256 for name, weights in plan.models.items()},
        "runtime": environment.runtime.name,
        "stack": (environment.stack, environment.engines),
        "machine": (environment.host.cpu, environment.host.kernel, gpus),
    }


def continuing(fresh: Plan, stored: Plan, folder: RunFolder) -> Plan:
    """A model that has chatted keeps the template that it did so with."""
    chats = {cell.id: cell.params.model for cell in stored.cells if cell.params.chat}
    journal = folder.journal() if chats else []
    begun = {chats.get(entry.cell) for entry in journal if not entry.error}
    models = {
        name: weights.model_copy(update={"chat": stored.models[name].chat})
        for name, weights in fresh.models.items()
        if name in begun
    }
    kept = {"run_id": stored.run_id, "salt": stored.salt, "models": fresh.models | models}
    return fresh.model_copy(update=kept | {"further": stored.further and fresh.further})


def refuse_changed(folder: RunFolder, what: str, before: object, now: object) -> None:
    if before != now:
        raise BadInputError(
            f"--resume: the {what} changed since {folder.path} began, so its samples would not "
            "belong together. Undo the change, or start a new run."
        )


def refuse_other_run(folder: RunFolder, stored: Plan, fresh: Plan) -> None:
    before, now = _identity(stored), _identity(fresh)
    for what in before:
        refuse_changed(folder, what, before[what], now[what])
