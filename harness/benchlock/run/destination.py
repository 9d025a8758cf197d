"""Chooses and claims the run folder, and checks that a resumed run is the same run."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli_w

from benchlock.base import system
from benchlock.base.errors import BadInputError
from benchlock.base.files import write_atomically
from benchlock.manifest.model_source import Lock
from benchlock.models.model import lock_entry
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Plan

RUNS = Path("results/runs")
_SIDE_LABELS = {"sides": {"__all__": {"source"}}}
_TEMPORARY = re.compile(r"\..+\.\d+\.partial")


def choose(
    out: Path | None, name: str, hardware: Sequence[str], resume: bool, mark: str = "plan.json"
) -> RunFolder:
    """Return the folder for a new run, or the one that is to be resumed.

    `hardware` has the card's name, and then the names that it went by before it was listed.
    `mark` is the file that a folder has once its run has begun.
    """
    stems = [re.sub(r"[^\w.-]+", "-", f"{name[:80]}-{card}").strip("-.") for card in hardware]
    if not resume:
        path = out or RUNS / f"{stems[0]}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
        folder = RunFolder(path.expanduser().absolute())
        refuse_used(folder)
        parent = next(filter(os.path.exists, (folder.path, *folder.path.parents)))
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise BadInputError(
                f"{parent} is not a folder that you may write in. Name one with --out."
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
    # A run that was killed at its very start leaves only a temporary file of its own.
    is_empty = path.is_dir() and all(_TEMPORARY.fullmatch(file.name) for file in path.iterdir())
    if path.exists() and not is_empty:
        raise BadInputError(
            f"{path} already exists. Name a new folder with --out, or finish its run with --resume."
        )


def claimed(folder: RunFolder) -> AbstractContextManager[None]:
    """Create the folder, and keep any other benchlock out of it for the block."""

    def refuse() -> None:
        raise BadInputError(f"{folder.path}: another benchlock is running there. Let it end.")

    folder.path.mkdir(parents=True, exist_ok=True)
    return system.held(folder.path, refuse)


def lock_of(plan: Plan) -> Lock:
    # An APR file shares its source with its GGUF, whose entry says more.
    models = sorted(plan.models.values(), key=lambda weights: weights.format != "apr")
    return Lock(schema=1, models={weights.source: lock_entry(weights) for weights in models})


def write_plan(folder: RunFolder, plan: Plan, recipes: Mapping[str, Mapping[str, str]]) -> None:
    """Write the plan, the lock, the manifest, and the texts that `recipes` has by subfolder."""
    # The plan comes first, since a run can be resumed as soon as it is there.
    write_atomically(folder.plan_file, json.dumps(plan.model_dump(mode="json"), indent=1) + "\n")
    write_atomically(folder.lock_file, lock_of(plan).text())
    write_atomically(folder.path / "manifest.toml", tomli_w.dumps(plan.manifest))
    for subfolder, texts in recipes.items():
        for name, text in texts.items():
            if ".." not in Path(name).parts:
                write_atomically(folder.path / f"{subfolder}/{name}", text)


def _work_in(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest without the key that only adds launches, which may change on resume."""
    return {key: value for key, value in manifest.items() if key != "tolerance_percent"}


def _builds(plan: Plan) -> dict[str, object]:
    """Return what identifies each engine in the plans of every release."""
    return {
        name: (build.kind, build.outside, build.binaries or build.version)
        for name, build in plan.environment.engines.items()
    }


def _identity(plan: Plan) -> dict[str, Any]:
    """Return all that must stay the same in a resumed run, by the name that a message uses."""
    environment = plan.environment
    # A scheduler may assign another card of the same model. A check warns of that later.
    gpus = [
        (gpu.pci_id if environment.runtime.scheduler else gpu.id, gpu.driver, gpu.power_limit_w)
        for gpu in environment.hardware.gpus
    ]
    return {
        "manifest": _work_in(plan.manifest),
        "choice of sides": plan.ab_plan and plan.ab_plan.model_dump(exclude=_SIDE_LABELS),
        "bundle or tolerance": plan.original and vars(plan.original) | {"texts": None},
        # The wording of a reason is left out, since it may differ between releases.
        "choice of tests": [(c.id, c.params, c.baseline, bool(c.skipped)) for c in plan.cells],
        "weights": {name: weights.sha256 for name, weights in plan.models.items()},
        "runtime": environment.runtime.name,
        "build of the engines": (environment.stack, _builds(plan)),
        "machine": (environment.host.cpu, environment.host.kernel, gpus),
    }


def with_stored_durations(fresh: Plan, stored: Plan) -> Plan:
    """Return the plan with the stored `min_measured_s`, whose default differs between releases."""
    if len(stored.cells) != len(fresh.cells):
        return fresh
    cells = []
    ids = {}
    for cell, old in zip(fresh.cells, stored.cells, strict=True):
        params = cell.params.model_copy(update={"min_measured_s": old.params.min_measured_s})
        ids[cell.id] = cell.id if params == cell.params else old.id
        cells.append(cell.model_copy(update={"id": ids[cell.id], "params": params}))
    schedule = [step.model_copy(update={"cell": ids[step.cell]}) for step in fresh.schedule]
    if ab_plan := fresh.ab_plan:
        pairings = [
            pairing.model_copy(update={"base": ids[pairing.base], "head": ids[pairing.head]})
            for pairing in ab_plan.pairings
        ]
        ab_plan = ab_plan.model_copy(update={"pairings": pairings})
    return fresh.model_copy(update={"cells": cells, "schedule": schedule, "ab_plan": ab_plan})


def continued_plan(fresh: Plan, stored: Plan, folder: RunFolder) -> Plan:
    """Return the plan that goes on from `stored`, with its id, its salt and its chat templates."""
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


def refuse_other_manifest(folder: RunFolder, stored: Plan, manifest: dict[str, Any]) -> None:
    """Refuse a changed manifest early, before anything is downloaded or built for it."""
    refuse_changed(folder, "manifest", _work_in(stored.manifest), _work_in(manifest))


def refuse_other_run(folder: RunFolder, stored: Plan, fresh: Plan) -> None:
    before = _identity(stored)
    now = _identity(fresh)
    for what in before:
        refuse_changed(folder, what, before[what], now[what])
