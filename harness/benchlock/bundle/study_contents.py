"""The files of a study in a bundle, and the check that its answer follows from its rounds."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlock import cache
from benchlock.analysis.commands import Locate, nowhere
from benchlock.analysis.judge import METHOD
from benchlock.analysis.study import concluded, strategy_of, with_conclusion
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import read_json
from benchlock.bundle import contents
from benchlock.bundle.archive import FlawError, Members
from benchlock.bundle.corrections import differences
from benchlock.records.folder import RunFolder
from benchlock.records.result import Result, validate_result
from benchlock.records.study import STUDY, Study, parse_study, read_study

# Studies were introduced with this method.
_FIRST_METHOD = 3
# Method 3 named the weights by their path on the signer's machine, which no round holds. These
# patterns match one path, in a form in which a shell runs nothing, and never the text after it.
_SHELL_PATH = r"""(?:'[^'\n]*'|"'"|<\w+>|[\w@%+=:,./~-])+"""
_WEIGHTS = re.compile(
    rf"(?:(?<= -m )|(?<= -md )){_SHELL_PATH}(?= |$)|(?<=^FROM )[^\n;&|`$]+$",
    re.MULTILINE | re.ASCII,
)
# Method 3 gave the test's own context, however small, where today's command gives a usable one.
_CONTEXT = re.compile(r"(?:(?<= -c )|(?<=^PARAMETER num_ctx ))\d+", re.MULTILINE)


@dataclass(frozen=True)
class StudyResults:
    """A study with the results of its rounds that have ended."""

    study: Study
    results: list[Result]


def of_folder(folder: Path) -> Members:
    """Read the files of a study's folder that go into its bundle."""
    members = {STUDY: (folder / STUDY).read_bytes()}
    for name in read_study(folder).rounds:
        files = contents.of_folder(RunFolder(folder / name))
        members |= {f"{name}/{file}": content for file, content in files.items()}
    return members


def stated(members: Mapping[str, bytes]) -> StudyResults:
    """Return the study as its bundle states it, before anything is checked against the samples."""
    try:
        study = parse_study(json.loads(members[STUDY]), STUDY)
    except (BadInputError, ValueError, RecursionError) as error:
        raise FlawError(f"{STUDY} is not valid: {error}") from error
    folders = sorted({file.partition("/")[0] for file in members if file.startswith("round-")})
    if not folders or study.ended_rounds != folders or len(study.asked) != len(folders):
        raise FlawError(f"{STUDY} does not list the rounds that the bundle holds")
    results = [contents.result_of(contents.files_in(members, name)) for name in study.rounds]
    return StudyResults(study, results)


def method_3_form(command: str) -> str:
    """Return a command with placeholders for the parts that method 3 wrote differently."""
    return _CONTEXT.sub("N", _WEIGHTS.sub("WEIGHTS", command))


def _claims(study: Study, form: Callable[[str], str] = str) -> dict[str, Any]:
    data = study.model_dump(mode="json", include={"status", "answer"})
    if command := (data["answer"] or {}).get("command"):
        data["answer"]["command"] = form(command)
    return data


def _check_answer(
    claimed: StudyResults, results: Sequence[Result], locate: Locate = nowhere
) -> tuple[Study, list[str]]:
    """Return the study with the answer that `results` give, and how the claimed one differs.

    The claimed answer may differ only if it is exactly what the study's older method gave.
    """
    study = claimed.study
    if study.method > METHOD:
        raise MissingRequirementError(f"Method {study.method} needs a later benchlock. Upgrade it.")
    if study.method < max([_FIRST_METHOD, *(result.method for result in claimed.results)]):
        raise FlawError(f"its rounds were not made by method {study.method}, as it claims")
    try:
        due = concluded(study, results) if results else study
        if study.status == "running" or not results:
            due = due.model_copy(update={"status": "running", "answer": None, "reason": None})
        unexplained = corrections = list(differences(_claims(study), _claims(due)))
        if corrections and study.method == _FIRST_METHOD:
            strategy = strategy_of(study, claimed.results)
            earlier = with_conclusion(study, strategy.conclusion_of_method_3())
            claims = _claims(study, method_3_form), _claims(earlier, method_3_form)
            unexplained = list(differences(*claims))
    except (
        AssertionError,
        ArithmeticError,
        LookupError,
        RuntimeError,
        StopIteration,
        ValueError,
    ) as error:
        raise FlawError("its rounds are not those of its question") from error
    if unexplained:
        raise FlawError(f"the answer does not follow from the rounds: {unexplained[0]}")
    # A stored command has no path, but one that is shown on the machine that ran it may have.
    return concluded(due, results, locate) if due.answer else due, list(map(str, corrections))


def load_study(folder: Path, load: Callable[[Path], Result]) -> StudyResults:
    """Return a folder's study with the answer that its rounds give, or raise if it was edited.

    `load` returns the result that the samples in a round's folder give.
    """
    study = read_study(folder)
    results = stated_results = [load(folder / name) for name in study.ended_rounds]
    if study.method < METHOD:
        files = (RunFolder(folder / name).result_file for name in study.ended_rounds)
        stated_results = [validate_result(read_json(file), file) for file in files]
    study, _ = _check_answer(StudyResults(study, stated_results), results, cache.place_of)
    return StudyResults(study, results)


def examined(
    members: Mapping[str, bytes], claimed: StudyResults
) -> tuple[StudyResults, contents.JudgedRun, list[str]]:
    """Judge a bundle's study again by the current method, or raise if it was edited.

    Return the study, its last round, and the corrections to what an older method stated.
    """
    rounds = []
    corrections = []
    for name, result in zip(claimed.study.rounds, claimed.results, strict=True):
        judged, changes = contents.check_inner_run(members, name, result)
        rounds.append(judged)
        corrections += changes
    results = [judged.result for judged in rounds]
    study, changes = _check_answer(claimed, results)
    return StudyResults(study, results), rounds[-1], corrections + changes
