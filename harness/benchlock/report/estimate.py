"""The answer of `benchlock estimate` as a table with notes."""

from collections.abc import Iterator

from benchlock.base.advice import command_line
from benchlock.base.units import size_text
from benchlock.report.layout import Sheet, Table, numbered_notes
from benchlock.report.normal import range_text
from benchlock.speed.estimates import Estimate, ModelEstimate

_FITS = {True: "yes", False: "no", None: "unknown"}
_FIGURES = ("needs", "prefill tok/s", "decode tok/s")


def _remarks(estimate: ModelEstimate) -> Iterator[str]:
    settings = {"gpu_layers": estimate.gpu_layers, "cpu_moe_layers": estimate.cpu_moe_layers}
    if options := [f"--set {key}={value}" for key, value in settings.items() if value]:
        yield f"runs partly on the CPU, with {' '.join(options)}"
    for reason in dict.fromkeys(estimate.unknown.values()):
        yield f"no estimate: {reason}"


def _basis(estimate: Estimate) -> Iterator[str]:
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
    """Return the table of what to expect of each quant."""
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
    head = ["#", "quant" if is_by_quant else "model", _FIGURES[0], "fits", *_FIGURES[1:]]
    notes = numbered_notes([_remarks(quant) for quant in estimate.quants])
    return Sheet(
        [f"What to expect on the {estimate.title}{memory}{depth}"],
        [Table(head, rows, frozenset({"#", *_FIGURES}))],
        [*notes, *_basis(estimate)],
    )
