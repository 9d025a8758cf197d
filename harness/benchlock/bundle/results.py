"""Opening a run folder, a bundle or a result.json, with the figures that its raw samples give.

A stored figure is never taken on trust, whichever method its file claims.
"""

import logging
import os
from functools import partial
from pathlib import Path

from benchlock import __version__
from benchlock.analysis.judge import METHOD, judge
from benchlock.base.errors import BadInputError
from benchlock.base.files import read_json
from benchlock.base.validation import place
from benchlock.bundle import archive, contents, corrections, several_runs, signing, study_contents
from benchlock.bundle.study_contents import StudyResults
from benchlock.records.folder import FLEET, RunFolder
from benchlock.records.plan import Plan
from benchlock.records.result import Result, validate_result
from benchlock.records.samples import Entry
from benchlock.records.study import STUDY

log = logging.getLogger(__name__)


def load(run: str | os.PathLike[str]) -> Result:
    """Return the result of a run folder, a bundle or a result.json.

    The figures are computed again from the raw samples, by the current method. In a run that was
    cut short, the unfinished cells are `failed`.
    """
    result = opened(run)
    if isinstance(result, StudyResults):
        rounds = ", ".join(dict.fromkeys(result.study.rounds[:1] + result.study.rounds[-1:]))
        raise BadInputError(
            f"{run} is a study. Name one of the rounds in its folder ({rounds or 'it has none'}), "
            f"or read its {STUDY}."
        )
    return result


def opened(run: str | os.PathLike[str], strict: bool = False) -> Result | StudyResults:
    """Return a result as `load` does, or a study with the results of its rounds.

    With `strict`, a damaged or edited file is an error. Otherwise it only causes a warning.
    """
    path = Path(run).expanduser()
    folder = path.parent if path.name == STUDY else path
    try:
        if (folder / STUDY).is_file():
            return study_contents.load_study(folder, partial(_load_run, strict=strict))
        return _load_bundle(path, strict) if archive.is_bundle(path) else _load_run(path, strict)
    except archive.DamageError as damage:
        raise BadInputError(f"{path}: {damage}.") from damage
    except archive.FlawError as flaw:
        advice = "See `benchlock verify`." if archive.is_bundle(path) else "Run it again."
        raise BadInputError(f"{path}: {flaw}. {advice}") from flaw


def with_journal(path: Path) -> tuple[Result, Plan | None, list[Entry]]:
    """Return a result as `load` does, with its plan and its journal if the path holds them."""
    result = load(path)
    if archive.is_bundle(path):
        judged = contents.judge_again(archive.unpacked(path))
        return result, judged.plan, judged.journal
    folder = RunFolder(path)
    if folder.plan_file.is_file():
        return result, folder.plan(), folder.journal()
    return result, None, []


def _load_bundle(path: Path, strict: bool) -> Result | StudyResults:
    members = archive.unpacked(path)
    signing.check_hashes(members)
    signing.check_nothing_unlisted(members)
    if STUDY in members:
        return study_contents.examined(members, study_contents.stated(members))[0]
    stated = contents.result_of(members)
    result = _reconcile(stated, contents.examined(members, stated)[0].result, path, strict)
    earlier, _ = several_runs.check_earlier_runs(members, result)
    return several_runs.combined(result, earlier)


def _load_run(path: Path, strict: bool) -> Result:
    folder = RunFolder(path.parent if path.name == "result.json" else path)
    file = path if path.is_file() else folder.result_file
    if folder.plan_file.is_file() and (folder.journal_files() or not file.is_file()):
        return _load_folder(folder, strict)
    if file.is_file():
        stated = corrections.checkable_part(validate_result(read_json(file), file), file)
        return _reconcile(stated, corrections.recompute(stated, file), file, strict)
    runs = sorted(plan.parent for plan in path.glob("*/plan.json"))
    if len(runs) == 1 and (path / FLEET).is_file():
        return _load_run(runs[0], strict)
    if runs:
        raise BadInputError(f"{path} is a folder of runs. Name one, such as {runs[-1]}.")
    raise BadInputError(f"{path} is not a run folder: it has no result.json. Check the path.")


def _load_folder(folder: RunFolder, strict: bool) -> Result:
    file = folder.result_file
    data = None
    try:
        data = read_json(file) if file.is_file() else None
    except BadInputError as error:
        if strict:
            raise
        log.warning("%s The figures are taken from the journal; --resume writes it again.", error)
    stated = None if data is None else validate_result(data, file)
    derived = judge(folder.plan(), folder.journal())
    return _reconcile(stated, derived, file, strict) if stated else derived


def _reconcile(stated: Result, derived: Result, source: Path, strict: bool) -> Result:
    """Return the result that the samples give, and say so if the stored one differs from it."""
    contents.require_known_method(stated, source)
    differences = corrections.result_differences(stated, derived)
    if not differences:
        return stated
    is_older = stated.method < METHOD and stated.benchlock_version != __version__
    unexplained = [
        difference
        for difference in differences
        if not (is_older and corrections.is_revision(difference, derived))
    ]
    if unexplained:
        problem = f"{source} does not follow from its raw samples, at {place(unexplained[0].at)}."
        if is_older:
            problem += f" It was edited, or method {stated.method} got that value wrong."
        if strict:
            raise BadInputError(f"{problem} `benchlock show` prints what the samples give.")
        log.warning("%s The figures that the samples give are used.", problem)
    else:
        log.warning(
            "%s was written by method %d, and differs from what its samples give by the current "
            "method, %d. The current figures are used.",
            source,
            stated.method,
            METHOD,
        )
    return derived.model_copy(update={"benchlock_version": stated.benchlock_version})
