"""The text of a result in each format, of a dry run, and of the doctor's findings."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from benchlock.base.errors import BadInputError
from benchlock.base.units import count_text, duration_text, size_text
from benchlock.base.validation import Record
from benchlock.builds.work import Work
from benchlock.bundle.study_contents import StudyResults
from benchlock.bundle.verification import Verification
from benchlock.cache import place_of
from benchlock.records.comparison import Unpaired
from benchlock.records.plan import PlannedCell
from benchlock.records.result import Result
from benchlock.report import exports, rendering, submissions
from benchlock.report import study as study_sheet
from benchlock.report.changes import comparison_sheet
from benchlock.report.layout import Sheet, Table, labels, numbered_notes
from benchlock.report.sheet import sheet_of

if TYPE_CHECKING:
    from benchlock.hardware.doctor import Finding
    from benchlock.runtimes.stores import Item

FORMATS: dict[str, Callable[[Result], str]] = {
    "table": lambda result: rendering.for_terminal(sheet_of(result, place_of)),
    "md": lambda result: rendering.as_markdown(sheet_of(result)),
    "scoreboard": submissions.render,
    "csv": exports.spreadsheet,
    "bencher": exports.bencher,
    "github-benchmark": exports.github_benchmark,
    "json": lambda result: result.model_dump_json(indent=1) + "\n",
}


def study(whole: StudyResults, form: str) -> str:
    if form == "json":
        return whole.study.model_dump_json(indent=1) + "\n"
    if form == "md":
        return rendering.as_markdown(study_sheet.sheet_of(whole))
    if form == "table":
        return rendering.for_terminal(study_sheet.sheet_of(whole, place_of))
    raise BadInputError(f"--format {form} is for runs. Name one of the study's rounds.")


def of_runs(runs: Sequence[Result | StudyResults], form: str) -> str:
    """Return runs and studies in one format. Several of them make one CSV."""
    if form in ("csv", "requests"):
        return exports.spreadsheet(*runs, by_request=form == "requests")
    return "\n".join(FORMATS[form](r) if isinstance(r, Result) else study(r, form) for r in runs)


def comparisons(base: Result, runs: Sequence[Result], pairs: Sequence[Unpaired], form: str) -> str:
    render = rendering.as_markdown if form == "md" else rendering.for_terminal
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
    return rendering.for_terminal(Sheet([heading], [table], [*skips, *work, *preview.notes]))


def findings(heading: list[str], checks: Sequence["Finding"]) -> str:
    rows = [[check.name, check.outcome, check.detail] for check in checks]
    fixes = [f"{check.name}: {check.fix}" for check in checks if check.fix]
    return rendering.for_terminal(
        Sheet(heading, [Table(["check", "outcome", "detail"], rows)], fixes)
    )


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
    return rendering.for_terminal(Sheet([], [table], notes)).lstrip("\n")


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
    return rendering.for_terminal(Sheet([str(folder)], tables, notes))


class Duration(Record):
    """The predicted seconds of measuring, without downloads and builds. Null means unknown."""

    low: float | None
    typical: float | None
    high: float | None
    tests_left_out: int
    """The number of tests whose time cannot be predicted."""
    reason: str | None
    """Why the first of those cannot."""

    def notes(self) -> list[str]:
        """Return a sentence on the time, unless no test is to run."""
        if not (self.low and self.typical and self.high):
            return [f"The time for measuring is unknown: {self.reason}."] if self.reason else []
        low, typical, high = map(duration_text, (self.low, self.typical, self.high))
        text = f"Measuring will take about {typical} ({low} to {high})"
        if self.tests_left_out:
            text += f", not counting {count_text(self.tests_left_out, 'test')}: {self.reason}"
        return [f"{text}."]


class Preview(Record):
    """The cells of a planned run, and the downloads and builds that it needs."""

    title: str = Field(exclude=True)
    hardware: str
    image: str
    runtime: str
    cells: list[PlannedCell]
    work: list[Work]
    notes: list[str] = Field(default_factory=list)
    measuring_s: Duration | None = None
