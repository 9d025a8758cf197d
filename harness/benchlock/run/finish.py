"""The finish step: print the answer, sign the run, suggest what to do next, and pick the exit code.

Runs, studies and fleets all end here.
"""

import difflib
import logging
import math
import operator
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchlock.analysis.stats.estimates import Spread
from benchlock.base import shipped
from benchlock.base.errors import NOT_GOOD, BadInputError, command_line, suggest
from benchlock.base.files import read_json
from benchlock.base.spelling import fixed_word, folded
from benchlock.hardware import doctor
from benchlock.history import recording
from benchlock.manifest.params import describe
from benchlock.records.cards import Identity
from benchlock.records.folder import RunFolder
from benchlock.records.metric import COST, METRICS, Metric
from benchlock.records.result import Cell, Result, validate_result
from benchlock.records.study import STUDY, Study, read_study
from benchlock.report import bundles, formats
from benchlock.report.formats import Preview
from benchlock.report.tables import number
from benchlock.run.request import Request
from benchlock.run.resolve import RunPlan

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"([^<>=]+?)\s*(>=|<=|>|<)\s*(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)", re.I)
_STATISTICS = ("median", "p90", "p99", "min", "max")
_OF_RUNS = [*METRICS, *(f"{name}.{statistic}" for name in METRICS for statistic in _STATISTICS)]
# Either end of a 90% interval is a one-sided test at 95%.
_LEVEL = 0.90

Finding = tuple[bool, str]
"""Whether a requirement is shown to hold, and a sentence that says so."""


@dataclass(frozen=True)
class Requirement:
    """A limit on one metric, such as decode_tok_s>=50."""

    metric: str
    relation: str
    limit: float

    @classmethod
    def parse(cls, text: str, metrics: Collection[str]) -> Self:
        if not (match := _CONDITION.fullmatch(text.strip().replace("≥", ">=").replace("≤", "<="))):
            raise BadInputError(
                f"--require {text!r} is not a condition. Write a metric, >= or <=, and a number "
                "without a unit, all in quotes so that the shell keeps it: 'ttft_ms<=500'."
            )
        if (name := fixed_word(match[1], metrics)) not in metrics:
            plain = [metric for metric in metrics if "." not in metric]
            near = difflib.get_close_matches(folded(name), metrics if "." in name else plain, 1)
            advice = f'Did you mean "{near[0]}"?' if near else f"It has {', '.join(plain)}."
            raise BadInputError(f'--require: this command has no metric "{name}". {advice}')
        return cls(name, match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.limit:g}"

    def undecided(self, why: str) -> Finding:
        return False, f"{self} cannot be decided: {why}."

    def check(self, what: str, value: float, interval: Collection[float] = ()) -> Finding:
        """Judge a figure. The requirement holds or fails only if its whole interval does."""
        outcomes = {_OPERATORS[self.relation](end, self.limit) for end in (value, *interval)}
        text = f"{what} {number(value)}"
        if len(outcomes) > 1:
            ends = " to ".join(map(number, interval))
            return self.undecided(f"{text}, but may be from {ends}; more launches narrow that")
        return True in outcomes, f"{self} is {'met' if True in outcomes else 'not met'}: {text}."


def parse_requirements(request: Request, study: Study | None = None) -> list[Requirement]:
    """Return the request's requirements, or refuse one that this run or study cannot decide."""
    metrics = _OF_RUNS if study is None else study.figures()
    requirements = [Requirement.parse(text, metrics) for text in request.requirements]
    has_price = request.price_per_hour is not None or request.price_per_kwh is not None
    if any(r.metric.startswith(COST) for r in requirements) and not (has_price or request.resume):
        raise BadInputError(f"--require: {COST} needs --price-per-hour or --price-per-kwh.")
    return requirements


def _interval(metric: Metric) -> Collection[float]:
    if len(metric.launch_means) < 2 or min(metric.launch_means) <= 0:
        return [max(0, end) for end in metric.ci95 or ()]
    return [math.exp(end) for end in Spread.of(metric.launch_means).estimate().interval(_LEVEL)]


def _of_cell(requirement: Requirement, cell: Cell) -> Iterator[Finding]:
    """Judge one test. A test of another kind, such as prefill for a decode rate, is passed over."""
    name, _, statistic = requirement.metric.partition(".")
    test = describe(cell.params)
    if cell.status != "ok":
        yield requirement.undecided(f"{test} has the status {cell.status}")
    elif name in cell.unknown:
        yield requirement.undecided(f"{test} has no such figure, since {cell.unknown[name]}")
    elif (metric := cell.metrics.get(name)) and not statistic:
        yield requirement.check(f"{test} has", metric.mean, _interval(metric))
    elif metric and (value := getattr(metric, statistic)) is not None:
        yield requirement.check(f"{test} has", value)
    elif metric:
        why = "p90 needs 10 latencies and p99 100"
        yield requirement.undecided(f"{test} has no {statistic}; {why}")


def of_run(request: Request, result: Result) -> Iterator[Finding]:
    """Judge every test that ran. In an A/B, only the head has to meet the requirements."""
    bases = {change.base for change in result.ab.cells} if result.ab else set()
    cells = [cell for cell in result.cells if cell.status != "skipped" and cell.id not in bases]
    for requirement in parse_requirements(request):
        findings = [finding for cell in cells for finding in _of_cell(requirement, cell)]
        yield from findings or [requirement.undecided("no test of this run measures it")]


def of_study(request: Request, study: Study) -> Iterator[Finding]:
    figures = study.figures()
    for requirement in parse_requirements(request, study):
        if (value := figures[requirement.metric]) is None:
            yield requirement.undecided("the study found no such figure")
        else:
            yield requirement.check("the answer is", value)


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
    return Outcome(
        answer=formats.FORMATS["json" if plan.request.as_json else "table"](result),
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
    findings = [finding for folder in outcome.folders for finding in _concluded(request, folder)]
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


def _concluded(request: Request, folder: Path) -> list[Finding]:
    """Add a run to the user's history, and judge `--require` on a run or a study.

    A study's rounds stay out of the history, since most of them try what the user will never run.
    """
    if (folder / STUDY).is_file():
        return list(of_study(request, read_study(folder)))
    file = RunFolder(folder).result_file
    result = validate_result(read_json(file), file)
    recording.record(result, folder)
    return list(of_run(request, result))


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
