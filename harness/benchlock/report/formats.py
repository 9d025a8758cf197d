"""The text that commands print: results in every format, dry runs, checks and the cache."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from benchlock.base.errors import BadInputError
from benchlock.base.units import count_text, duration_text, size_text
from benchlock.base.validation import Record
from benchlock.builds.work import Work
from benchlock.bundle.study_contents import StudyResults
from benchlock.bundle.verification import Verification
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
    "table": lambda result: run_text(result, "table"),
    "md": lambda result: rendering.as_markdown(sheet_of(result)),
    "scoreboard": submissions.scoreboard,
    "csv": exports.spreadsheet,
    "bencher": exports.bencher,
    "github-benchmark": exports.github_benchmark,
    "json": lambda result: result.model_dump_json(indent=1) + "\n",
}


class Duration(Record):
    """The predicted seconds of measuring, without downloads and builds. Null means unknown."""

    low: float | None
    typical: float | None
    high: float | None
    tests_left_out: int
    """The number of tests whose time cannot be predicted."""
    reason: str | None
    """Why the time of the first such test cannot be predicted."""

    def notes(self) -> list[str]:
        """Return a sentence on how long measuring will take, unless no test is to run."""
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


def run_text(result: Result, form: str, path: Path | None = None) -> str:
    """Return a run in one format. `path` is where the run is, for the terminal's advice."""
    if form == "table":
        return rendering.for_terminal(sheet_of(result, is_local=True, path=path))
    return FORMATS[form](result)


def study(whole: StudyResults, form: str) -> str:
    if form == "json":
        return whole.study.model_dump_json(indent=1) + "\n"
    if form == "md":
        return rendering.as_markdown(study_sheet.sheet_of(whole))
    if form == "table":
        return rendering.for_terminal(study_sheet.sheet_of(whole, is_local=True))
    raise BadInputError(f"--format {form} cannot show a study. Name one of the study's rounds.")


def of_runs(runs: Sequence[Result | StudyResults], form: str, paths: Sequence[Path] = ()) -> str:
    """Return runs and studies in one format. Several of them make one CSV."""
    if form in ("csv", "requests"):
        return exports.spreadsheet(*runs, by_request=form == "requests")
    return "\n".join(
        run_text(run, form, path) if isinstance(run, Result) else study(run, form)
        for run, path in zip_longest(runs, paths)
    )


def comparisons(base: Result, runs: Sequence[Result], pairs: Sequence[Unpaired], form: str) -> str:
    render = rendering.as_markdown if form == "md" else rendering.for_terminal
    sheets = (comparison_sheet(base, *pair) for pair in zip(runs, pairs, strict=True))
    return "\n".join(map(render, sheets))


def dry_run(preview: Preview) -> str:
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
    table = Table(["#", *names.head, rounds], rows, ("#", rounds))
    return rendering.for_terminal(Sheet([heading], [table], [*skips, *work, *preview.notes]))


def findings(heading: list[str], checks: Sequence["Finding"]) -> str:
    rows = [[check.name, check.outcome, check.detail] for check in checks]
    fixes = [f"{check.name}: {check.fix}" for check in checks if check.fix]
    table = Table(["check", "outcome", "detail"], rows)
    return rendering.for_terminal(Sheet(heading, [table], fixes))


def verification(bundle: Verification) -> str:
    rows = [[str(n), s.name, s.outcome, s.detail] for n, s in enumerate(bundle.steps, 1)]
    meaning = {
        "trusted": f"signed by {bundle.signer}. That shows who published it, not that it is true.",
        "unknown signer": "the bundle is intact, but anyone can sign. Trust a key with --signers.",
        "unsigned": "the bundle is intact, but no signature says who published it.",
        "damaged": "the file is not a complete bundle, so nothing in it was checked.",
        "tampered": "do not use this bundle's figures.",
    }
    notes = [*bundle.summary, f"{bundle.verdict}: {meaning[bundle.verdict]}"]
    table = Table(["#", "step", "outcome", "detail"], rows, ["#"])
    return rendering.for_terminal(Sheet([], [table], notes)).lstrip("\n")


def cache(folder: Path, kept: Sequence["Item"], freed: Sequence["Item"]) -> str:
    def total(items: Sequence["Item"]) -> str:
        in_docker = sum(not item.path for item in items)
        size = size_text(sum(item.bytes or 0 for item in items if item.path))
        return f"{size}, and {in_docker} images and volumes" if in_docker else size

    rows = [
        [item.kind, item.name, item.engine or "", size_text(item.bytes) if item.bytes else ""]
        for item in sorted(kept, key=lambda item: (item.kind, -(item.bytes or 0)))
    ]
    notes = [f"Freed: {total(freed)}."] if freed else []
    notes.append(f"Kept: {total(kept)}.")
    if any(not item.path for item in kept):
        notes.append("Images share layers, so their sizes do not add up.")
    if kept and not freed:
        notes.append("--free takes a kind, a name or all.")
    tables = [Table(["kind", "name", "in", "size"], rows, ["size"])] if rows else []
    return rendering.for_terminal(Sheet([str(folder)], tables, notes))
