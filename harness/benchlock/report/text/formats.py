"""The text of a result in each format, of a dry run, and of the doctor's findings."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchlock.base.errors import BadInputError
from benchlock.base.units import size_text
from benchlock.bundle.study_contents import StudyResults
from benchlock.bundle.verification import Verification
from benchlock.cache.cache import place_of
from benchlock.records.comparison import Unpaired
from benchlock.records.result import Result
from benchlock.report import study as study_sheet
from benchlock.report.comparison import comparison_sheet
from benchlock.report.layout import Sheet, Table, labels, numbered_notes
from benchlock.report.sheet import sheet_of
from benchlock.report.text import exports, markdown, scoreboard, terminal

if TYPE_CHECKING:
    from benchlock.hardware.doctor import Finding
    from benchlock.report.preview import Preview
    from benchlock.runtimes.stores import Item

FORMATS: dict[str, Callable[[Result], str]] = {
    "table": lambda result: terminal.render(sheet_of(result, place_of)),
    "md": lambda result: markdown.render(sheet_of(result)),
    "scoreboard": scoreboard.render,
    "csv": exports.spreadsheet,
    "bencher": exports.bencher,
    "github-benchmark": exports.github_benchmark,
    "json": lambda result: result.model_dump_json(indent=1) + "\n",
}


def study(whole: StudyResults, form: str) -> str:
    if form == "json":
        return whole.study.model_dump_json(indent=1) + "\n"
    if form == "md":
        return markdown.render(study_sheet.sheet_of(whole))
    if form == "table":
        return terminal.render(study_sheet.sheet_of(whole, place_of))
    raise BadInputError(f"--format {form} is for runs. Name one of the study's rounds.")


def of_runs(runs: Sequence[Result | StudyResults], form: str) -> str:
    """Return runs and studies in one format. Several of them make one CSV."""
    if form in ("csv", "requests"):
        return exports.spreadsheet(*runs, by_request=form == "requests")
    return "\n".join(FORMATS[form](r) if isinstance(r, Result) else study(r, form) for r in runs)


def comparisons(base: Result, runs: Sequence[Result], pairs: Sequence[Unpaired], form: str) -> str:
    render = markdown.render if form == "md" else terminal.render
    sheets = (comparison_sheet(base, *pair) for pair in zip(runs, pairs, strict=True))
    return "\n".join(map(render, sheets))


def dry_run(preview: "Preview") -> str:
    cells = preview.cells
    heading = f"{preview.title}, {preview.runtime}, {preview.image} image"
    rounds = "launches"
    if all(cell.params.device == "server" for cell in cells):
        # Nothing is built or launched for an external server.
        heading = preview.title
        rounds = "passes"
    names = labels([cell.params for cell in cells])
    rows = [
        [str(number), *label, "skipped" if cell.skipped else str(cell.params.launches)]
        for number, (cell, label) in enumerate(zip(cells, names.rows, strict=True), 1)
    ]
    skips = numbered_notes([[f"skipped: {cell.skipped}"] if cell.skipped else [] for cell in cells])
    work = [f"To do: {step}" for step in preview.work] or ["Nothing to download or build."]
    table = Table(["#", *names.head, rounds], rows, frozenset({"#", rounds}))
    return terminal.render(Sheet([heading], [table], [*skips, *work, *preview.notes]))


def findings(heading: list[str], checks: Sequence["Finding"]) -> str:
    rows = [[check.name, check.outcome, check.detail] for check in checks]
    fixes = [f"{check.name}: {check.fix}" for check in checks if check.fix]
    return terminal.render(Sheet(heading, [Table(["check", "outcome", "detail"], rows)], fixes))


def verification(bundle: Verification) -> str:
    rows = [[str(n), s.name, s.outcome, s.detail] for n, s in enumerate(bundle.steps, 1)]
    meaning = {
        "trusted": f"signed by {bundle.signer}. That shows who published it, not that it is true.",
        "unknown signer": "it is whole, but anyone can sign. --signers names the keys you trust.",
        "unsigned": "it is whole, but no signature says who published it.",
        "damaged": "it did not arrive as a whole bundle, so nothing in it was checked.",
        "tampered": "do not use its figures.",
    }
    notes = [*bundle.summary, f"{bundle.verdict}: {meaning[bundle.verdict]}"]
    table = Table(["#", "step", "outcome", "detail"], rows, frozenset("#"))
    return terminal.render(Sheet([], [table], notes)).lstrip("\n")


def cache(folder: Path, kept: Sequence["Item"], freed: Sequence["Item"]) -> str:
    def total(items: Sequence["Item"]) -> str:
        in_docker = sum(not item.path for item in items)
        size = size_text(sum(item.bytes or 0 for item in items if item.path))
        return f"{size}, and {in_docker} images and volumes" if in_docker else size

    ordered = sorted(kept, key=lambda item: (item.kind, -(item.bytes or 0)))
    rows = [
        [e.kind, e.name, e.engine or "", size_text(e.bytes) if e.bytes else ""] for e in ordered
    ]
    notes = [f"Freed: {total(freed)}."] if freed else []
    notes.append(f"Kept: {total(kept)}.")
    if any(not item.path for item in kept):
        notes.append("Images share layers, so their sizes do not add up.")
    if kept and not freed:
        notes.append("--free takes a kind, a name or all.")
    tables = [Table(["kind", "name", "in", "size"], rows, frozenset({"size"}))] if rows else []
    return terminal.render(Sheet([str(folder)], tables, notes))
