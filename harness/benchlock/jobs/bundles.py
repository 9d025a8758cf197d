"""`benchlock sign`, `verify` and `publish`."""

import logging
import re
from pathlib import Path

from benchlock.base import shipped
from benchlock.base.errors import BadInputError
from benchlock.base.files import write_whole
from benchlock.bundle import archive, contents, openssh, signers, study_contents, sums, verification
from benchlock.bundle.archive import FlawError
from benchlock.bundle.verification import Opened, Verification
from benchlock.records.folder import RunFolder
from benchlock.records.result import Result
from benchlock.records.study import STUDY, read_study
from benchlock.report import verdicts

log = logging.getLogger(__name__)
RESULTS = Path("results")


def sign(run: Path, key: Path, out: Path | None, anew: bool = False, warn: bool = True) -> Path:
    """With `anew`, it takes the place of an earlier bundle."""
    folder, key = RunFolder(run.expanduser().resolve()), key.expanduser()
    out = out.expanduser() if out else folder.path.with_name(f"{folder.path.name}.tar.gz")
    study = read_study(folder.path) if (folder.path / STUDY).is_file() else None
    is_finished = folder.result_file.is_file() and folder.plan_file.is_file()
    if not (study.status != "running" if study else is_finished):
        raise BadInputError(f"{run} is no finished, measured run. Check the path, or --resume it.")
    openssh.check_key(key)
    members = study_contents.of_folder(folder.path) if study else contents.of_folder(folder)
    result = None
    try:
        if study:
            study_contents.examined(members, study_contents.stated(members))
        else:
            result = contents.result_of(members)
            contents.examined(members, result)
    except FlawError as flaw:
        if damaged := folder.damaged():
            raise BadInputError(
                f"{damaged[0]} is damaged. Repeat its launch with --resume, and sign again."
            ) from flaw
        raise BadInputError(f"{run}: {flaw}. Sign a run as benchlock wrote it.") from flaw
    members[sums.SUMS] = sums.text_for(members)
    members[sums.SIGNATURE] = openssh.signature(members[sums.SUMS], key)
    if anew:
        write_whole(out, archive.packed(members))
    else:
        _write_new(out, archive.packed(members), "Remove it, or sign with another --out.")
    if warn and result:
        say_support(result)
    return out


def say_support(result: Result) -> None:
    found = verdicts.of_support(result)
    if found and found.advice:
        log.warning("%s %s", found.sentence, found.advice)
    elif found:
        log.info("%s", found.sentence)


def _write_new(path: Path, data: bytes, advice: str) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes() == data):
        raise BadInputError(f"{path} already exists. {advice}")
    write_whole(path, data)


def verify(
    bundle: Path, listed: Path | None, name: str | None
) -> tuple[Verification, Opened | None]:
    allowed = signers.allowed((listed or shipped.SIGNERS).expanduser(), name)
    return verification.verify(bundle.expanduser(), allowed)


def publish(
    bundle: Path, listed: Path | None, name: str | None
) -> tuple[Verification, Path | None]:
    """Files a trusted bundle under results/ in the current folder."""
    here = RESULTS / shipped.SIGNERS.name
    found, opened = verify(bundle, listed or (here if here.is_file() else None), name)
    if found.verdict != "trusted" or not opened:
        return found, None
    result = opened.judged.result
    title = str(result.manifest.get("name"))[:60]
    stem = re.sub(r"[^\w-]+", "-", f"{title}-{result.created_at:%Y%m%d}-{result.run_id[:8]}")
    path = RESULTS / re.sub(r"[^\w-]+", "-", result.environment.hardware.name) / f"{stem}.tar.gz"
    _write_new(path, bundle.expanduser().read_bytes(), "This run has been published.")
    return found, path
