"""The conditions of `--require`, which are checked before measuring and judged afterwards."""

import difflib
import math
import operator
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

from benchlock.analysis.stats.estimates import Spread
from benchlock.base.errors import BadInputError
from benchlock.base.spelling import fixed_word, folded
from benchlock.manifest.params import describe
from benchlock.records.metric import COST, METRICS, Metric
from benchlock.records.result import Cell, Result
from benchlock.records.study import Study
from benchlock.report.tables import number
from benchlock.run.request import Request

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"([^<>=]+?)\s*(>=|<=|>|<)\s*(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)", re.I)
_STATISTICS = ("median", "p90", "p99", "min", "max")
_RUN_METRICS = [*METRICS, *(f"{name}.{statistic}" for name in METRICS for statistic in _STATISTICS)]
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
    metrics = _RUN_METRICS if study is None else study.figures()
    requirements = [Requirement.parse(text, metrics) for text in request.requirements]
    has_price = request.price_per_hour is not None or request.price_per_kwh is not None
    if any(r.metric.startswith(COST) for r in requirements) and not (has_price or request.resume):
        raise BadInputError(f"--require: {COST} needs --price-per-hour or --price-per-kwh.")
    return requirements


def _interval(metric: Metric) -> Collection[float]:
    if len(metric.launch_means) < 2 or min(metric.launch_means) <= 0:
        return [max(0, end) for end in metric.ci95 or ()]
    return [math.exp(end) for end in Spread.of(metric.launch_means).estimate().interval(_LEVEL)]


def _judge_cell(requirement: Requirement, cell: Cell) -> Iterator[Finding]:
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


def judge_run(request: Request, result: Result) -> Iterator[Finding]:
    """Judge every test that ran. In an A/B, only the head has to meet the requirements."""
    bases = {change.base for change in result.ab.cells} if result.ab else set()
    cells = [cell for cell in result.cells if cell.status != "skipped" and cell.id not in bases]
    for requirement in parse_requirements(request):
        findings = [finding for cell in cells for finding in _judge_cell(requirement, cell)]
        yield from findings or [requirement.undecided("no test of this run measures it")]


def judge_study(request: Request, study: Study) -> Iterator[Finding]:
    figures = study.figures()
    for requirement in parse_requirements(request, study):
        if (value := figures[requirement.metric]) is None:
            yield requirement.undecided("the study found no such figure")
        else:
            yield requirement.check("the answer is", value)
