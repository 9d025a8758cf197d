"""`benchlock validate` and `benchlock lock`: checking a manifest, and pinning its models."""

from pathlib import Path

from benchlock.bundle.archive import is_bundle
from benchlock.bundle.study_contents import StudyResults
from benchlock.jobs.results import opened
from benchlock.manifest import matrix
from benchlock.manifest.lock import Lock
from benchlock.models import model
from benchlock.planning.manifests import open_manifest
from benchlock.planning.pending_plan import models_folder


def validate(file: str) -> str:
    """Says what the file is, or raises."""
    path = Path(file).expanduser()
    if path.suffix.lower() == ".json" or path.is_dir() or is_bundle(path):
        is_finished = path.is_file() or (path / "result.json").is_file()
        state = "a valid result" if is_finished else "an unfinished run"
        if isinstance(found := opened(path, strict=True), StudyResults):
            return f"{file}: a valid study, {found.study.status}; rounds: {len(found.results)}"
        return f"{file}: {state}; cells: {len(found.cells)}"
    if path.suffix == ".lock" and path.is_file():
        return f"{file}: a valid lock; models: {len(Lock.read(path).models)}"
    document = open_manifest(file)
    Lock.read(document.lock_path)
    cells = matrix.expand(document.variant([]), matrix.MachineDefaults(device="gpu"))
    return f"{file}: a valid manifest; cells: {len(cells)}"


def write_lock(manifest: str, models_dir: Path | None) -> tuple[Path, Lock]:
    """Pins every model as it is today, those for single cards and hosts too."""
    document = open_manifest(manifest)
    return document.lock_path, model.write_lock(document, models_folder(models_dir))
