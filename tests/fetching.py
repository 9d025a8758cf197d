"""Finding and fetching the one model of a manifest, as a run does."""

import hashlib
from pathlib import Path

from benchlock.manifest.model_source import Lock
from benchlock.models.model import Model, write_lock
from benchlock.run.read import open_manifest
from support import write_manifest


def locate(**source):
    document = open_manifest(write_manifest(model=source))
    source = document.manifest.models["m"]
    locked = Lock.read(document.lock_path).entry(source)
    return Model.locate(document, "m", source, locked, Path("models").absolute())


def fetch(**source):
    return locate(**source).fetch()


def pinned(**source):
    """Write the lock, and return its hash."""
    [entry] = write_lock(
        open_manifest(write_manifest(model=source)), Path("models")
    ).models.values()
    return entry.sha256


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
