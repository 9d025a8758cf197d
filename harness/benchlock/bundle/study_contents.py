"""What a bundle holds of a study, and whether its answer follows from its rounds."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlock.analysis.judge import METHOD
from benchlock.base.errors import BadInputError
from benchlock.bundle import contents
from benchlock.bundle.archive import FlawError, Members
from benchlock.bundle.corrections import differences
from benchlock.records.folder import RunFolder
from benchlock.records.result import Result
from benchlock.records.study import STUDY, Round, Study, parse_study, read_study

# A command has the path that the weights have on the machine where it was printed.
_WEIGHTS = re.compile(r"(?<= -m ).*?(?= -)|(?<= -md ).*?(?= -)|(?<=FROM ).*")


@dataclass(frozen=True)
class StudyResults:
    study: Study
    results: list[Result]
    """Of its rounds that have ended."""

    @property
    def rounds(self) -> list[tuple[str, Round, Result]]:
        return list(zip(self.study.rounds, self.study.asked, self.results, strict=False))


def of_folder(folder: Path) -> Members:
    members = {STUDY: (folder / STUDY).read_bytes()}
    for name in read_study(folder).rounds:
        own = contents.of_folder(RunFolder(folder / name))
        members |= {f"{name}/{file}": content for file, content in own.items()}
    return members


def _round(members: Mapping[str, bytes], name: str) -> Members:
    inside = (file for file in members if file.startswith(f"{name}/"))
    return {file.partition("/")[2]: members[file] for file in inside}


def stated(members: Mapping[str, bytes]) -> StudyResults:
    try:
        study = parse_study(json.loads(members[STUDY]), STUDY)
    except (BadInputError, ValueError, RecursionError) as error:
        raise FlawError(f"{STUDY} is not valid: {error}") from error
    if not study.rounds or len(study.rounds) != len(study.asked):
        raise FlawError(f"{STUDY} does not list its rounds")
    return StudyResults(study, [contents.result_of(_round(members, name)) for name in study.rounds])


def _claims(study: Study) -> dict[str, Any]:
    data = study.model_dump(mode="json", include={"kind", "status", "answer"})
    if data["answer"] and data["answer"].get("command"):
        data["answer"]["command"] = _WEIGHTS.sub("", data["answer"]["command"])
    return data


def examined(
    members: Mapping[str, bytes], whole: StudyResults
) -> tuple[StudyResults, contents.Judged, list[str]]:
    """By today's method: the study, its last round, and the corrections to an older one."""
    # It needs numpy, which a run's bundle does without.
    from benchlock.studies.strategy import concluded

    rounds, corrections = [], list[str]()
    for name, result in zip(whole.study.rounds, whole.results, strict=True):
        try:
            judged, found = contents.examined(_round(members, name), result)
        except FlawError as flaw:
            raise FlawError(f"in {name}, {flaw}") from flaw
        rounds.append(judged)
        corrections += (f"{name}: {each}" for each in found)
    results = [each.result for each in rounds]
    try:
        due = concluded(whole.study.model_copy(update={"kind": whole.study.question.kind}), results)
    except (AssertionError, ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        raise FlawError("its rounds are not those of its question") from error
    found = list(map(str, differences(_claims(whole.study), _claims(due))))
    if found and whole.study.method >= METHOD:
        raise FlawError(f"the answer does not follow from the rounds: {found[0]}")
    return StudyResults(due, results), rounds[-1], corrections + found
