"""Compares speeds with predictions: the "Is this normal?" of a report, and `estimate`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchlock.base.errors import command_line
from benchlock.base.units import count_text, size_text
from benchlock.diagnosis.causes import CAUSES, causes_of, figures_of
from benchlock.diagnosis.figure import Figure
from benchlock.manifest.params import short_name
from benchlock.records.result import Result
from benchlock.report.layout import Sheet, Table, numbered_notes
from benchlock.report.tables import number
from benchlock.speed.estimates import Estimate, ModelEstimate
from benchlock.speed.expectation import SMALL_BYTES, Range
from benchlock.speed.verdicts import METRICS, earlier_runs

# A long run lists only this many of its figures, with the slow ones first.
_MOST_LINES = 8
_ORDER = ("slow", "fast", "normal")
_FITS = {True: "yes", False: "no", None: "unknown"}


def range_text(expected: Range) -> str:
    """Return a range as text, with no more digits than a prediction deserves."""
    low, typical, high = (
        f"{float(f'{value:.2g}' if value < 100 else f'{value:.3g}'):.12g}"
        for value in (expected.low, expected.typical, expected.high)
    )
    return f"{typical} ({low} to {high})"


def _figure_line(figure: Figure, row: int) -> str:
    assessment = figure.assessment
    assert assessment.expected
    params = figure.cell.params
    phase = assessment.metric.partition("_")[0]
    name = short_name(params) + ("" if params.workload == phase else f", {phase}")
    share = assessment.measured / assessment.expected.typical
    return (
        f"#{row} {name}: {assessment.verdict}. {number(assessment.measured)} tok/s is "
        f"{share:.0%} of the expected {range_text(assessment.expected)}."
    )


def _headline(judged: Sequence[Figure], has_others: bool) -> str:
    verdicts: list[str] = [figure.assessment.verdict for figure in judged]
    for verdict, opening in (("slow", "No"), ("fast", "Nothing is slow")):
        if count := verdicts.count(verdict):
            some = f"{count} of {len(judged)} figures {'is' if count == 1 else 'are'}"
            return f"{opening}: {some if judged[1:] else 'it is'} {verdict}er than expected."
    if has_others:
        return "Yes, as far as it can be judged: no speed is outside its expected range."
    return "Yes: the speed is within the expected range."


def _remarks(result: Result, judged: Sequence[Figure]) -> Iterator[str]:
    bases = {
        "this machine's earlier runs" if figure.assessment.is_narrowed else "published figures"
        for figure in judged
    }
    yield f"The ranges are predicted from {' and '.join(sorted(bases))}."
    shapes = {name: weights.shape for name, weights in result.models.items()}
    small = [name for name, shape in shapes.items() if shape and shape.tensor_bytes < SMALL_BYTES]
    if all(f.cell.params.device == "gpu" and f.cell.params.model in small for f in judged):
        command = command_line("run", "standard")
        yield f"A model under 1 GB tests the processor more than the card. For the card: {command}"


def _causes(figures: Sequence[Figure], path: Path | None) -> Iterator[str]:
    """Yield the likeliest cause of a low speed, and point to `doctor` for the others."""
    is_slow = any(figure.assessment.verdict == "slow" for figure in figures)
    findings = [finding for figure in figures for finding in causes_of(figure)]
    if findings:
        cause, sign = min(findings, key=lambda finding: CAUSES.index(finding.cause))
        opening = "Likely cause" if is_slow else "It could be faster. The cause"
        yield f"{opening}: {cause.name} ({sign.evidence})."
    if findings or is_slow:
        command = command_line("doctor", *([path] if path else []))
        if path:
            yield f"For the fixes and any other causes, run: {command}"
        else:
            yield f"For the likely causes and their fixes, give this run's folder to `{command}`."


def answer(result: Result, path: Path | None = None) -> list[str]:
    """Answer "Is this normal?" for a run's prefill and decode speeds. `path` is the run's."""
    if result.comparison:
        return []
    rows = {cell.id: row for row, cell in enumerate(result.cells, 1)}
    figures = [
        figure
        for figure in figures_of(result, earlier_runs(result))
        if figure.cell.status == "ok" and figure.assessment.metric in METRICS.values()
    ]
    judged = [figure for figure in figures if figure.assessment.expected]
    reasons = [reason for figure in figures if (reason := figure.assessment.reason)]
    why = "; ".join(list(dict.fromkeys(reasons))[:3])
    if not judged:
        return [f"Is this normal? Unknown: {why}.", *_causes(figures, path)] if figures else []
    judged.sort(key=lambda figure: _ORDER.index(figure.assessment.verdict))
    lines = [f"Is this normal? {_headline(judged, bool(reasons))}"]
    lines += (_figure_line(figure, rows[figure.cell.id]) for figure in judged[:_MOST_LINES])
    if rest := [figure.assessment.verdict for figure in judged[_MOST_LINES:]]:
        counts = (f"{rest.count(verdict)} {verdict}" for verdict in _ORDER if verdict in rest)
        lines.append(f"Not listed: {', '.join(counts)}.")
    if reasons:
        lines.append(f"No verdict on {count_text(len(reasons), 'figure')}: {why}.")
    return [*lines, *_remarks(result, judged), *_causes(figures, path)]


def _estimate_remarks(estimate: ModelEstimate) -> Iterator[str]:
    settings = {"gpu_layers": estimate.gpu_layers, "cpu_moe_layers": estimate.cpu_moe_layers}
    if options := [f"--set {key}={value}" for key, value in settings.items() if value]:
        yield f"runs partly on the CPU, with {' '.join(options)}"
    for reason in dict.fromkeys(estimate.unknown.values()):
        yield f"no estimate: {reason}"


def _estimate_basis(estimate: Estimate) -> Iterator[str]:
    known = [quant for quant in estimate.quants if quant.prefill_tok_s or quant.decode_tok_s]
    if known:
        bases = {"your earlier runs" if q.from_earlier_runs else "published figures" for q in known}
        yield (
            "Speeds are typical (low to high) for llama.cpp's pp512 and tg128, predicted from "
            f"{' and '.join(sorted(bases))}."
        )
    elif estimate.hardware == "cpu" and any(quant.fits for quant in estimate.quants):
        yield f"To get a range for this CPU, measure it once: {command_line('run', 'quick')}"
    if any(not quant.from_earlier_runs and quant.fits is False for quant in known):
        yield "The part on the CPU assumes a desktop with two channels of memory."


def sheet_of(estimate: Estimate) -> Sheet:
    """Return the sheet of `benchlock estimate`, with a row for each quant."""
    memory = f", {size_text(estimate.available_bytes)}" if estimate.available_bytes else ""
    depth = f", after {estimate.depth:,} tokens of context" if estimate.depth else ""
    quants = [quant.quant for quant in estimate.quants]
    is_by_quant = all(quants) and len(set(quants)) == len(quants)
    rows = [
        [
            str(number),
            str(quant.quant) if is_by_quant else quant.model,
            size_text(quant.memory_bytes),
            _FITS[quant.fits],
            *(range_text(r) if r else "unknown" for r in (quant.prefill_tok_s, quant.decode_tok_s)),
        ]
        for number, quant in enumerate(estimate.quants, 1)
    ]
    speeds = ("prefill tok/s", "decode tok/s")
    head = ["#", "quant" if is_by_quant else "model", "needs", "fits", *speeds]
    notes = numbered_notes([_estimate_remarks(quant) for quant in estimate.quants])
    return Sheet(
        [f"What to expect on the {estimate.title}{memory}{depth}"],
        [Table(head, rows, ("#", "needs", *speeds))],
        [*notes, *_estimate_basis(estimate)],
    )
