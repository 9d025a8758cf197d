"""What `benchlock doctor RUN` prints: each figure's verdict, and the causes with their fixes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchlock.diagnosis.causes import causes_of
from benchlock.diagnosis.figure import Figure
from benchlock.manifest.params import describe
from benchlock.records.metric import METRICS
from benchlock.records.result import Result
from benchlock.report.expected import range_text
from benchlock.report.layout import printable
from benchlock.report.tables import number


@dataclass(frozen=True)
class Trial:
    """The outcome of measuring a test with and without a change that would undo one cause."""

    cause: str
    cell: str
    metric: str
    change: str | None = None
    before: float | None = None
    after: float | None = None
    confirmed: bool = False
    reason: str | None = None
    """Why the change could not be measured, if it was not."""


@dataclass(frozen=True)
class Confirmation:
    """The trials that `doctor --confirm` ran, and the command that follows from them."""

    trials: Sequence[Trial]
    command: str | None
    """The command that repeats the run with every confirmed change."""


def _as_data(figure: Figure) -> dict[str, Any]:
    assessment = figure.assessment
    return {
        "cell": figure.cell.id,
        "test": describe(figure.cell.params),
        "status": figure.cell.status,
        "metric": assessment.metric,
        "measured": assessment.measured,
        "expected": assessment.expected and asdict(assessment.expected),
        "verdict": assessment.verdict,
        "reason": assessment.reason,
        "causes": [
            {"cause": cause.name, "evidence": sign.evidence, "fix": sign.fix}
            for cause, sign in causes_of(figure)
        ],
    }


def _without_figures(result: Result, figures: Sequence[Figure]) -> dict[str, str]:
    """Return the reason for each cell that is not ok and has no speed to diagnose, by its id."""
    measured = {figure.cell.id for figure in figures}
    return {c.id: c.reason for c in result.cells if c.reason and c.id not in measured}


def as_json(result: Result, figures: Sequence[Figure], confirmation: Confirmation | None) -> str:
    data = {
        "cells": list(map(_as_data, figures)),
        "without_figures": _without_figures(result, figures),
    }
    return json.dumps(data | (asdict(confirmation) if confirmation else {}), indent=1) + "\n"


def _verdict(figure: Figure) -> str:
    assessment = figure.assessment
    speed = f"{assessment.metric.partition('_')[0]} {number(assessment.measured)}"
    speed += f" {METRICS[assessment.metric].unit}"
    if not assessment.expected:
        return f"{speed}. The verdict is unknown: {assessment.reason}."
    return f"{speed} is {assessment.verdict}; expected {range_text(assessment.expected)}."


def _causes(figure: Figure) -> Iterator[str]:
    findings = causes_of(figure)
    for place, (cause, sign) in enumerate(findings, 1):
        yield f"  {place}. {cause.name[0].upper()}{cause.name[1:]}: {sign.evidence}."
        yield f"     Fix: {sign.fix}"
    if not findings:
        is_blind = figure.standing == "slow" and not figure.entries
        remark = " (this result has no sensor readings)" if is_blind else ""
        yield f"  no cause found{remark}"


def _printable_lines(*lines: str) -> str:
    return "".join(f"{printable(line)}\n" for line in lines)


def as_text(result: Result, figures: Sequence[Figure]) -> str:
    rows = {cell.id: f"#{n} {describe(cell.params)}" for n, cell in enumerate(result.cells, 1)}
    lines: list[str] = []
    for figure in figures:
        invalid = "" if figure.cell.status == "ok" else f" ({figure.cell.status})"
        lines.append(f"{rows[figure.cell.id]}{invalid}: {_verdict(figure)}")
        lines += _causes(figure)
    for cell, reason in _without_figures(result, figures).items():
        lines.append(f"{rows[cell]} has no speed: {reason}")
    return _printable_lines(*lines or ["This run measured no speed."])


def _trial_text(trial: Trial) -> str:
    if trial.before is None or trial.after is None:
        return f"Not tested: {trial.cause}: {trial.reason}"
    return (
        f"{'Confirmed' if trial.confirmed else 'Not confirmed'}: {trial.cause}. With "
        f"{trial.change}, {trial.metric.partition('_')[0]} went from {number(trial.before)} to "
        f"{number(trial.after)} {METRICS[trial.metric].unit}."
    )


def confirmation_text(confirmation: Confirmation) -> str:
    lines = list(map(_trial_text, confirmation.trials))
    if confirmation.command:
        lines += "To recover the speed:", f"  {confirmation.command}"
    return _printable_lines(
        "", *lines or ["No setting of the engine can undo a cause, so nothing was run."]
    )
