"""Adding run folders to the index, which is how a lost index is rebuilt."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.files import CHECK_PATH
from benchlock.history import index
from benchlock.history.index import PastRun

log = logging.getLogger(__name__)
# Runs go here by default, so `benchlock history` looks here by itself.
USUAL_PLACE = Path("results/runs")
# Reading more folders than this takes long enough to be announced.
MANY = 50


def _run_folders(top: str, known: set[str]) -> Iterator[str]:
    """Yield the finished runs in a folder and below it, without the rounds of studies."""
    for folder, subfolders, files in os.walk(top):
        if "result.json" in files and folder not in known:
            yield folder
        is_leaf = "result.json" in files or "study.json" in files
        subfolders[:] = [] if is_leaf else [n for n in subfolders if f"{folder}/{n}" not in known]


def _read(folder: str) -> Iterator[PastRun]:
    # Judging needs most of benchlock, and most calls find no new folder.
    from benchlock.bundle.results import load
    from benchlock.history.recording import past_run

    try:
        yield past_run(load(folder), Path(folder))
    except BenchlockError as error:
        log.warning("A run is left out of the history: %s", error)


def _is_news(run: PastRun, indexed: Mapping[str, PastRun]) -> bool:
    """Tell whether a run is new, has changed or has moved. A copy of an indexed run is not."""
    old = indexed.get(run.id)
    return not old or replace(run, folder=old.folder) != old or not Path(old.folder).exists()


def with_folders(named: Sequence[Path]) -> list[PastRun]:
    """Return the past runs, after adding those in the named folders and in the usual place."""
    for path in named:
        if not path.expanduser().is_dir():
            raise BadInputError(f"--add {path}: there is no such folder. {CHECK_PATH}")
    runs = {run.id: run for run in index.past_runs()}
    known = {run.folder for run in runs.values()}
    # What the user names is read again, since it may have been replaced since it was indexed.
    folders = [f for path in named for f in _run_folders(str(path.expanduser().absolute()), set())]
    folders += _run_folders(str(USUAL_PLACE.absolute()), known.union(folders))
    if len(folders) > MANY:
        log.info("Reading %d run folders into the history.", len(folders))
    if new := [run for folder in folders for run in _read(folder) if _is_news(run, runs)]:
        index.append(new)
    return sorted((runs | {run.id: run for run in new}).values(), key=lambda run: run.date)
