"""Verifying a bundle, which checks its integrity separately from whether its signer is trusted."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from benchlock.base.files import sha256_of_file
from benchlock.base.validation import Record
from benchlock.bundle import archive, contents, corrections, several_runs, signing, study_contents
from benchlock.bundle.archive import DamageError, FlawError
from benchlock.records.result import Check
from benchlock.records.study import STUDY

_STEPS = ("archive", "signature", "signer", "hashes", "no other file", "schema", "figures")
Verdict = Literal["trusted", "unknown signer", "unsigned", "damaged", "tampered"]


class Verification(Record):
    """The outcome of verifying a bundle, as `verify --json` prints it."""

    verdict: Verdict
    signer: str | None
    """The name in the list of allowed signers."""
    fingerprint: str | None
    steps: list[Check]
    """The steps that were taken, up to the first that failed."""
    corrections: list[str]
    """The values where the current method differs from the older one that judged the run."""
    summary: list[str]
    """The corrections in readable form, with a line for each figure or check."""

    def refusal(self, bundle: Path) -> str:
        """Return the error message for a bundle that is damaged or was tampered with."""
        flaw = self.steps[-1].detail
        if self.verdict == "damaged":
            return f"{bundle} is damaged: {flaw}."
        return f"{bundle} was tampered with: {flaw}. Get it again from its publisher."


@dataclass(frozen=True)
class Opened:
    """The contents of a bundle that has passed verification."""

    members: archive.Members
    judged: contents.JudgedRun
    sha256: str
    """The hash of the bundle's file."""
    study: study_contents.StudyResults | None = None
    """The study, if the bundle holds one. `judged` is then its last round."""


@dataclass
class _Progress:
    """The fields of a `Verification`, which are filled in step by step."""

    steps: list[Check] = field(default_factory=list)
    signer: str | None = None
    fingerprint: str | None = None
    corrections: list[str] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)

    def step(self, detail: str, outcome: Literal["pass", "warn", "fail"] = "pass") -> None:
        self.steps.append(Check(name=_STEPS[len(self.steps)], outcome=outcome, detail=detail))


def verify(path: Path, allowed: str) -> tuple[Verification, Opened | None]:
    """Verify a bundle, and return its contents too unless it is damaged or was tampered with."""
    progress = _Progress()
    opened = None
    verdict: Verdict
    try:
        opened = _take_steps(path, allowed, progress)
        verdict = "unknown signer" if progress.fingerprint else "unsigned"
        verdict = "trusted" if progress.signer else verdict
    except FlawError as flaw:
        verdict = "damaged" if isinstance(flaw, DamageError) else "tampered"
        progress.step(str(flaw), "fail")
    return Verification(verdict=verdict, **vars(progress)), opened


def _take_steps(path: Path, allowed: str, progress: _Progress) -> Opened:
    members = archive.unpacked(path)
    progress.step(f"{len(members)} plain files")

    listed = members.get(signing.SUMS, b"")
    signature = members.get(signing.SIGNATURE)
    if signature is None:
        progress.step("there is none", "warn")
    else:
        progress.fingerprint = signing.fingerprint(listed, signature)
        progress.step(f"valid, by the key {progress.fingerprint}")

    progress.signer = signing.signer(listed, signature, allowed) if signature else None
    if progress.signer:
        progress.step(progress.signer)
    else:
        progress.step("not among the allowed signers" if signature else "nobody", "warn")

    progress.step(signing.check_hashes(members))
    progress.step(signing.check_nothing_unlisted(members))

    if STUDY in members:
        return _take_study_steps(members, path, progress)

    result = contents.result_of(members)
    progress.step(f"a valid result; tests: {len(result.cells)}")

    judged, progress.corrections = contents.examined(members, result)
    earlier, earlier_corrections = several_runs.check_earlier_runs(members, judged.result)
    progress.corrections += earlier_corrections
    runs = f" of its {len(earlier) + 1} runs" if earlier else ""
    if progress.corrections:
        progress.summary = corrections.summary(result, judged.result) + earlier_corrections
        method = "an older method" if earlier_corrections else f"method {result.method}"
        progress.step(f"judged by {method}, which the current method corrects", "warn")
    else:
        progress.step(f"every figure and check follows from the samples{runs}")
    judged = replace(judged, result=several_runs.combined(judged.result, earlier))
    return Opened(members, judged, sha256_of_file(path))


def _take_study_steps(members: archive.Members, path: Path, progress: _Progress) -> Opened:
    stated = study_contents.stated(members)
    progress.step(f"a valid study; rounds: {len(stated.results)}")
    study, last_round, progress.corrections = study_contents.examined(members, stated)
    progress.summary = progress.corrections
    if progress.corrections:
        method = stated.study.method
        progress.step(f"judged by method {method}, which the current method corrects", "warn")
    else:
        progress.step("every figure follows from the samples, and the answer from the rounds")
    return Opened(members, last_round, sha256_of_file(path), study)
