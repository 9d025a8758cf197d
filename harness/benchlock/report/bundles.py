"""Signing a run into a bundle, verifying a bundle, and publishing one."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from benchlock.base import shipped
from benchlock.base.errors import BadInputError
from benchlock.base.files import read_text, write_atomically
from benchlock.bundle import archive, contents, several_runs, signing, study_contents, verification
from benchlock.bundle.archive import FlawError
from benchlock.bundle.verification import Opened, Verification
from benchlock.records.folder import RunFolder
from benchlock.records.result import Result
from benchlock.records.study import STUDY, read_study
from benchlock.report import verdicts

log = logging.getLogger(__name__)
RESULTS = Path("results")


def default_path(folder: Path) -> Path:
    """Return where a run's bundle goes by default, which is beside its folder."""
    return Path(f"{folder}.tar.gz")


def sign(run: Path, key: Path, out: Path | None, anew: bool = False, warn: bool = True) -> Path:
    """Pack a run or study into a signed bundle, and return the bundle's path.

    With `anew`, an earlier bundle of the same run is replaced, but never any other file.
    """
    members, result = _checked_members(run)
    out = out.expanduser() if out else default_path(run.expanduser().resolve())
    _write_signed(members, key, out, anew)
    if warn and result:
        say_support(result)
    return out


def sign_together(runs: Sequence[Path], key: Path, out: Path | None) -> Path:
    """Pack runs of one benchmark into a signed bundle, whose figures are those of the latest."""
    checked = []
    for run in runs:
        members, result = _checked_members(run)
        if not result:
            raise BadInputError(f"{run} is a study, which is signed alone. Leave it out.")
        checked.append((result, run, members))
    *earlier, (latest, latest_run, members) = sorted(checked, key=lambda row: row[0].created_at)
    known = [latest]
    for number, (result, run, files) in enumerate(earlier, 1):
        if reason := several_runs.mismatch(result, known):
            raise BadInputError(
                f"{run} cannot be signed with {latest_run}: {reason}. Name only runs of one "
                "benchmark on one machine."
            )
        known.append(result)
        members |= several_runs.filed(number, files)
    folder = latest_run.expanduser().resolve()
    out = out.expanduser() if out else default_path(Path(f"{folder}-{len(runs)}-runs"))
    _write_signed(members, key, out, anew=False)
    log.info("The figures are those of the latest run, %s.", latest_run)
    say_support(several_runs.combined(latest, known[1:]))
    return out


def _checked_members(run: Path) -> tuple[archive.Members, Result | None]:
    """Return the files of a finished run with its result, or those of a study with None."""
    folder = RunFolder(run.expanduser().resolve())
    study = read_study(folder.path) if (folder.path / STUDY).is_file() else None
    is_finished = folder.result_file.is_file() and folder.plan_file.is_file()
    if not (study.status != "running" if study else is_finished):
        raise BadInputError(
            f"{run} holds no finished, measured run. Check the path, or --resume it."
        )
    members = study_contents.of_folder(folder.path) if study else contents.of_folder(folder)
    try:
        if study:
            study_contents.examined(members, study_contents.stated(members))
            return members, None
        return members, contents.examined(members, contents.result_of(members))[0].result
    except FlawError as flaw:
        if damaged := folder.damaged():
            raise BadInputError(
                f"{damaged[0]} is damaged. Repeat its launch with --resume, and sign again."
            ) from flaw
        raise BadInputError(f"{run}: {flaw}. Sign a run as benchlock wrote it.") from flaw


def _write_signed(members: archive.Members, key: Path, out: Path, anew: bool) -> None:
    key = key.expanduser()
    signing.check_key(key)
    members[signing.SUMS] = signing.text_for(members)
    members[signing.SIGNATURE] = signing.signature(members[signing.SUMS], key)
    if anew and _is_bundle_of_same_run(out, members):
        write_atomically(out.resolve(), archive.packed(members))
    else:
        advice = "Sign into another file with `benchlock sign --out`."
        _write_new(out, archive.packed(members), advice)


def _is_bundle_of_same_run(path: Path, members: archive.Members) -> bool:
    """Return whether the file is a signed bundle of the run or study that `members` hold."""
    try:
        earlier = archive.unpacked(path)
        signing.check_nothing_unlisted(earlier)
        # A study is known by the run of its first round.
        plan = min(name for name in members if Path(name).name == "plan.json")
        return bool(json.loads(earlier[plan])["run_id"] == json.loads(members[plan])["run_id"])
    except (BadInputError, FlawError, LookupError, TypeError, ValueError):
        return False


def say_support(result: Result) -> None:
    """Tell the user how closely a reproduction could confirm this run."""
    support = verdicts.of_support(result)
    if support and support.advice:
        log.warning("%s %s", support.sentence, support.advice)
    elif support:
        log.info("%s", support.sentence)


def _write_new(path: Path, data: bytes, advice: str) -> None:
    if not path.exists():
        write_atomically(path.resolve(), data)
    elif not path.is_file() or path.read_bytes() != data:
        raise BadInputError(f"{path} already exists, and is not replaced. {advice}")


def verify(
    bundle: Path, listed: Path | None, name: str | None
) -> tuple[Verification, Opened | None]:
    allowed = signing.allowed_signers((listed or shipped.SIGNERS).expanduser(), name)
    return verification.verify(bundle.expanduser(), allowed)


def publish(
    bundle: Path, listed: Path | None, name: str | None, key: Path | None = None
) -> tuple[Verification, Path | None]:
    """Copy a trusted bundle into results/ under the current folder, and return its new path.

    A bundle that `key` signed is trusted too, and that key is then added to the folder's signers.
    """
    here = RESULTS / shipped.SIGNERS.name
    project_list = here if here.is_file() else shipped.SIGNERS
    outcome, opened = verify(bundle, listed or project_list, name)
    if key and outcome.verdict == "unknown signer":
        line = signing.signer_line(key.expanduser(), name)
        outcome, opened = verification.verify(bundle.expanduser(), line)
        if outcome.verdict == "trusted":
            write_atomically(here.resolve(), f"{read_text(project_list).rstrip()}\n{line}")
            log.info('Your key is now in %s, under the name "%s".', here, outcome.signer)
    if outcome.verdict != "trusted" or not opened:
        return outcome, None
    result = opened.judged.result
    title = str(result.manifest.get("name"))[:60]
    stem = re.sub(r"[^\w-]+", "-", f"{title}-{result.created_at:%Y%m%d}-{result.run_id[:8]}")
    if others := several_runs.folders(opened.members):
        stem += f"-{len(others) + 1}-runs"
    path = RESULTS / re.sub(r"[^\w-]+", "-", result.environment.hardware.name) / f"{stem}.tar.gz"
    _write_new(path, bundle.expanduser().read_bytes(), "This run has already been published.")
    return outcome, path
