"""The files of a run in a bundle, and the check that its result follows from its samples."""

import hashlib
import json
import logging
import math
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlock.analysis.checks.checks import CHECKS
from benchlock.analysis.judge import METHOD, judge
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.bundle import archive, corrections
from benchlock.bundle.archive import FlawError, Members
from benchlock.recipes.build_inputs import id_of_hashes
from benchlock.records.folder import RunFolder, parse_entry, parse_plan
from benchlock.records.plan import Plan
from benchlock.records.result import Result, require_known, validate_result
from benchlock.records.samples import Entry

log = logging.getLogger(__name__)
# A bundle leaves out artifacts/, because binary traces cannot be redacted.
_NAMES = ("result.json", "plan.json", "manifest.toml", "manifest.lock")
# These are upper bounds on one line of the list of hashes, and on a signature.
_SUM_BYTES = 200
_SIGNATURE_BYTES = 8192


def of_folder(folder: RunFolder) -> Members:
    """Read the files of a run that go into its bundle, after checking that they fit its limits."""
    paths = [folder.path / name for name in (*_NAMES, *folder.plan().recipe_files)]
    paths = [path for path in (*paths, *folder.journal_files()) if path.is_file()]
    logs = [path for path in folder.path.glob("logs/[0-9]*.log") if path.is_file()]
    if excess := _excess(paths):
        raise BadInputError(f"{folder.path}: {excess}. Split the run with --only.")
    # No figure rests on the logs, and how long they get is not known before the run.
    if excess := _excess(paths + logs):
        log.warning("The logs are left out of the bundle, because with them %s.", excess)
        logs = []
    return {str(path.relative_to(folder.path)): path.read_bytes() for path in paths + logs}


def _excess(paths: list[Path]) -> str | None:
    """Describe how these files, their hashes and a signature would pass a bundle's limits."""
    sizes = [*(path.stat().st_size for path in paths), len(paths) * _SUM_BYTES, _SIGNATURE_BYTES]
    # A tar has a header block for each file, two closing blocks, and padding to a whole record.
    blocks = 2 + sum(1 + math.ceil(size / tarfile.BLOCKSIZE) for size in sizes)
    return archive.describe_excess(blocks * tarfile.BLOCKSIZE + tarfile.RECORDSIZE, len(sizes))


def _parse_json(members: Mapping[str, bytes], name: str) -> Any:
    if name not in members:
        raise FlawError(f"it has no {name}")
    try:
        return json.loads(members[name])
    except (ValueError, RecursionError) as error:
        raise FlawError(f"{name} is not JSON") from error


def result_of(members: Mapping[str, bytes]) -> Result:
    """Return the result as the bundle states it, before it is checked against the samples."""
    try:
        return validate_result(_parse_json(members, "result.json"), "result.json")
    except BadInputError as error:
        raise FlawError(str(error)) from error


@dataclass(frozen=True)
class JudgedRun:
    """A bundle's plan and journal, and the result that the current method gives for them."""

    plan: Plan
    journal: list[Entry]
    result: Result


def judge_again(members: Mapping[str, bytes]) -> JudgedRun:
    names = sorted(name for name in members if name.startswith("journal/"))
    try:
        plan = parse_plan(_parse_json(members, "plan.json"), "plan.json")
        journal = [parse_entry(_parse_json(members, name), name) for name in names]
        return JudgedRun(plan, journal, judge(plan, journal))
    except (BadInputError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise FlawError(f"its samples cannot be judged: {error}") from error


def texts(members: Mapping[str, bytes], folder: str, names: Iterable[str]) -> dict[str, str]:
    return {name: members[f"{folder}/{name}"].decode(errors="replace") for name in names}


def require_known_method(result: Result, source: object) -> None:
    if result.method > METHOD:
        raise MissingRequirementError(
            f"{source}: method {result.method} needs a later benchlock. Upgrade it."
        )


def examined(members: Mapping[str, bytes], stated: Result) -> tuple[JudgedRun, list[str]]:
    """Judge a bundle's samples again, and list the corrections to its stated result.

    Only a result of an older method may need corrections. Any other difference is a flaw.
    """
    require_known_method(stated, "result.json")
    judged = judge_again(members)
    _check_recipes(members, judged.plan)
    checks = [{"name": check.name} for cell in stated.cells for check in cell.checks]
    require_known({"checks": checks}, {"check": (CHECKS, "checks.*.name")}, "result.json")
    differences = list(map(str, corrections.result_differences(stated, judged.result)))
    if differences and stated.method == METHOD:
        raise FlawError(f"the result does not follow from the samples: {differences[0]}")
    return judged, differences


def files_in(members: Mapping[str, bytes], folder: str) -> Members:
    """Return the files in one folder of a bundle, by their names within that folder."""
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): members[name] for name in members if name.startswith(prefix)}


def check_inner_run(
    members: Mapping[str, bytes], folder: str, stated: Result | None = None
) -> tuple[JudgedRun, list[str]]:
    """Judge the run in one folder of a bundle again, and list the corrections to its result."""
    files = files_in(members, folder)
    try:
        judged, corrected = examined(files, stated or result_of(files))
    except FlawError as flaw:
        raise FlawError(f"in {folder}, {flaw}") from flaw
    return judged, [f"{folder}: {line}" for line in corrected]


def _check_recipes(members: Mapping[str, bytes], plan: Plan) -> None:
    stack = plan.environment.stack
    for name, sha256 in plan.recipe_files.items():
        if name not in members or hashlib.sha256(members[name]).hexdigest() != sha256:
            raise FlawError(f"{name} is not the file that the engines were built from")
    if stack.id != id_of_hashes(stack.files, stack.arguments):
        raise FlawError("the id of the engines' build does not match its recipe")
