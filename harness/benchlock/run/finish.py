"""The finish step: print the answer, sign the run, suggest what to do next, and pick the exit code.

Runs, studies and fleets all end here.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchlock.base import shipped
from benchlock.base.errors import NOT_GOOD, command_line, suggest
from benchlock.base.files import read_json
from benchlock.hardware import doctor
from benchlock.history import recording
from benchlock.records.cards import Identity
from benchlock.records.folder import RunFolder
from benchlock.records.result import Result, validate_result
from benchlock.records.study import STUDY, read_study
from benchlock.report import bundles, formats
from benchlock.report.formats import Preview
from benchlock.run import requirements
from benchlock.run.request import Request
from benchlock.run.resolve import RunPlan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What a command has to say and to leave behind when its measuring is over."""

    answer: str
    """The text for standard output."""
    folders: Sequence[Path]
    """The finished runs or studies. With `--key`, each becomes a signed bundle."""
    exit_code: int
    notes: Sequence[str] = ()
    can_resume: bool = False
    """True if something failed that `--resume` would try again."""
    next_command: Sequence[str] | None = ("report", "--out", "report.html")


def show_preview(request: Request, preview: Preview) -> int:
    """Print what a dry run has planned."""
    text = preview.model_dump_json(indent=1) + "\n" if request.as_json else formats.dry_run(preview)
    print(text, end="")
    return 0


def outcome_of(plan: RunPlan, result: Result) -> Outcome:
    """Return the outcome of a single run, A/B or reproduction."""
    if plan.request.key:
        # This comes before the table, whose last lines are to be the last word on the figures.
        bundles.say_support(result)
    failures = list(plan.design.failures(result))
    has_figures = any(cell.status == "ok" for cell in result.cells)
    form = "json" if plan.request.as_json else "table"
    return Outcome(
        answer=formats.run_text(result, form, plan.folder.path),
        folders=[plan.folder.path],
        exit_code=0 if result.good and not failures else NOT_GOOD,
        notes=[
            f"The result is in {plan.folder.result_file}",
            *_gpu_advice(plan, result),
            *failures,
        ],
        can_resume=any(cell.status == "failed" for cell in result.cells),
        next_command=plan.design.next_command if has_figures else None,
    )


def finish(request: Request, outcome: Outcome) -> int:
    """End the command, and return its exit code."""
    print(outcome.answer, end="", flush=True)
    for note in outcome.notes:
        log.info("%s", note)
    findings = [
        finding for folder in outcome.folders for finding in _record_and_judge(request, folder)
    ]
    for holds, text in findings:
        log.log(logging.INFO if holds else logging.WARNING, "%s", text)
    signed = []
    if key := request.key:
        for folder in outcome.folders:
            signed.append(bundles.sign(folder, key, None, anew=request.resume, warn=False))
            log.info("The signed bundle is %s", signed[-1])
    # Only a clone has the project's folder of results, into which a bundle is published.
    is_in_clone = (bundles.RESULTS / shipped.SIGNERS.name).is_file()
    if outcome.can_resume:
        log.info("Next: fix the cause, and repeat the command with --resume.")
    elif outcome.next_command and request.key and len(signed) == 1 and is_in_clone:
        suggest("publish", *signed, "--key", request.key)
    elif outcome.next_command:
        command, *options = outcome.next_command
        suggest(command, *outcome.folders, *options)
    return outcome.exit_code or (0 if all(holds for holds, _ in findings) else NOT_GOOD)


def _record_and_judge(request: Request, folder: Path) -> list[requirements.Finding]:
    """Add a run to the user's history, and judge `--require` on a run or a study.

    A study's rounds stay out of the history, since most of them try what the user will never run.
    """
    if (folder / STUDY).is_file():
        return list(requirements.judge_study(request, read_study(folder)))
    file = RunFolder(folder).result_file
    result = validate_result(read_json(file), file)
    recording.record(result, folder)
    return list(requirements.judge_run(request, result))


def _gpu_advice(plan: RunPlan, result: Result) -> list[str]:
    """Return advice for the owner of a GPU who has measured the CPU, perhaps by mistake."""
    machine = plan.machine.info
    is_external = all(build.outside for build in result.environment.engines.values())
    if result.comparison or result.environment.hardware.name != "cpu" or is_external:
        return []
    if machine.gpus:
        card = Identity.of(min(machine.gpus, key=lambda gpu: gpu.facts.integrated).facts)
        models = (f"--model={model}" for model in plan.request.models)
        command = command_line("run", *plan.request.what, *models, "--hardware", "gpu")
        return [f"This measured the CPU. For the {card.title}, run: {command}"]
    return [
        f"This measured the CPU. {finding.detail}; see `benchlock doctor`."
        for finding in doctor.unseen_cards(machine)
    ]
