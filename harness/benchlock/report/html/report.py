"""The page of one run or several."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchlock.bundle.study_contents import StudyResults
from benchlock.bundle.verification import Verification
from benchlock.recipes.catalog import image_name
from benchlock.records.comparison import Ab, PairedChange, RepeatedChange, Reproduction
from benchlock.records.machine import Gpu
from benchlock.records.result import Result
from benchlock.records.samples import Entry
from benchlock.report import changes, sheet, verdicts
from benchlock.report.heading import is_elsewhere, left_out, machine, ready_build, title
from benchlock.report.html import (
    charts,
    conversations,
    frontier,
    opening,
    searches,
    template,
    timeline,
)
from benchlock.report.html.charts import Bar, Chart
from benchlock.report.html.speeds import Speeds
from benchlock.report.labels import labels
from benchlock.report.layout import Sheet
from benchlock.report.studies import sheet as study_sheet


@dataclass(frozen=True)
class Shown:
    name: str
    """Of its bundle or folder."""
    result: Result
    journal: Sequence[Entry] = ()
    verification: Verification | None = None
    study: StudyResults | None = None
    """If it is a study's, whose last round is then the result."""

    @property
    def sheet(self) -> Sheet:
        if self.study:
            return study_sheet.sheet_of(self.study)
        found, ab = sheet.sheet_of(self.result), self.result.comparison
        return replace(found, answers=[opening.of_ab(ab)]) if isinstance(ab, Ab) else found

    @property
    def figures(self) -> list[opening.Figure]:
        return [] if self.study else opening.figures(self.result)

    @property
    def signer(self) -> str:
        found = self.verification
        if self.result.origin == "imported":
            return "nobody: it is imported and unverified"
        if not found or not found.fingerprint:
            return "nobody: it is not signed"
        return f"{found.signer or 'an unknown signer'}, key {found.fingerprint}"

    @property
    def command(self) -> str | None:
        if self.result.origin == "imported":
            return None
        bundle = self.name if self.verification else f"{self.name}.tar.gz"
        verb = "verify" if self.study else "reproduce"
        return f"benchlock {verb} {shlex.quote(f'./{bundle}' if bundle[0] == '-' else bundle)}"


@dataclass(frozen=True)
class Links:
    """What a page of the site has besides."""

    download: str
    repeats: Sequence[tuple[str, str]] = ()
    """Each other signer's page, and what that signer found."""


def _bars(result: Result, cells: Sequence[PairedChange | RepeatedChange]) -> list[Bar]:
    params = {cell.id: cell.params for cell in result.cells}
    names = labels([params[change.cell] for change in cells]).rows if cells else []
    bars = []
    for name, each in zip(names, cells, strict=True):
        if (percent := each.change_percent) is not None:
            text = f"{changes.signed(percent)}, {each.verdict}"
            series = charts.VERDICT_SERIES[each.verdict]
            bars.append(Bar(" · ".join(name), percent, each.ci_percent, text, series))
    return bars


def _ab_charts(result: Result, ab: Ab) -> Iterator[Chart]:
    sides = " against ".join(changes.side_text(side) for side in reversed(ab.sides.values()))
    about = f"{sides} on {machine(result)}. 95% intervals; the band is ±{ab.margin_percent:g}%."
    for control, name in ((False, "Targets"), (True, "Controls, which must not move")):
        if rows := _bars(result, [change for change in ab.cells if change.control == control]):
            yield charts.changes(name, about, rows, ab.margin_percent)


def _verdict_charts(result: Result) -> Iterator[Chart]:
    found = result.comparison
    if isinstance(found, Reproduction) and (rows := _bars(result, found.cells)):
        name = "Against the publisher's run" if found.same_hardware else "Against other hardware"
        about = f"On {machine(result)}. 90% intervals; the band is ±{found.tolerance_percent:g}%."
        yield charts.changes(name, about, rows, found.tolerance_percent)
    if result.ab:
        yield from _ab_charts(result, result.ab)


def sections(runs: Sequence[Shown]) -> dict[str, list[Chart]]:
    results = [each.result for each in runs]
    # A study has its own chart, since its answer may rest on more rounds than its last.
    single = [each.result for each in runs if not each.study]
    # An A/B's answer is its changes.
    plain = [each for each in single if not isinstance(each.comparison, Ab)]
    speeds = Speeds(plain)
    found = {
        "At a glance": [
            *(chart for each in runs if each.study for chart in searches.of(each.study)),
            *(chart for each in single for chart in _verdict_charts(each)),
            *(chart for each in plain for chart in conversations.of(each)),
            *(c for each in results for c in frontier.of(each)),
            *speeds.answer(),
        ],
        "Quality": list(speeds.quality()),
        "Context and batch size": list(speeds.scaling()),
        "Latency against throughput": list(speeds.load()),
        "Energy": list(speeds.energy()),
        "Share of the card's limit": list(speeds.shares()),
        "Power, clocks and temperature": [
            chart for each in runs for chart in timeline.of(each.journal, title(each.result))
        ],
    }
    return {name: each for name, each in found.items() if each}


def _set_apart(runs: Sequence[Shown]) -> Iterator[tuple[str, str, str]]:
    for run in runs:
        cells = run.result.cells
        which = [machine(run.result)] if len(runs) > 1 else []
        for cell, name in zip(cells, labels([cell.params for cell in cells]).rows, strict=True):
            if cell.status in ("invalid", "failed"):
                yield cell.status, " · ".join([*which, *name]), cell.reason or ""


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _card(gpu: Gpu) -> str:
    watts = gpu.power_limit_w
    return _joined(gpu.name, gpu.driver and f"driver {gpu.driver}", watts and f"{watts:g} W")


def _facts(run: Shown) -> dict[str, str]:
    result, environment = run.result, run.result.environment
    host, stack = environment.host, environment.stack
    memory = host.memory_mib and f"{host.memory_mib / 1024:.0f} GiB"
    image = image_name(stack.image, stack.arguments.get("ARCHITECTURE"))
    card, computer = ("Client's card", "Client") if is_elsewhere(result) else ("Card", "Host")
    support = None if run.study else verdicts.of_support(result)
    facts = {
        "Measured": f"{result.created_at:%Y-%m-%d}" if result.origin == "measured" else "",
        card: "; ".join(map(_card, environment.hardware.gpus)),
        computer: _joined(host.cpu, memory, host.os, host.kernel),
        "Stack": f"{image}, {stack.id}" if stack.files else "",
        "Base": stack.base.image if stack.base else "",
        **{f"Weights of {n}": f"{w.source}, sha256 {w.sha256}" for n, w in result.models.items()},
        "Reproducing": support.sentence if support else "",
        "Signed by": run.signer,
    }
    return {name: text for name, text in facts.items() if text}


def render(runs: Sequence[Shown], drawn: dict[str, list[Chart]], links: Links | None = None) -> str:
    results = [each.result for each in runs]
    names = dict.fromkeys(str(each.manifest.get("name")) for each in results)
    subject = next(iter(names)) if len(names) == 1 else f"{len(runs)} runs"
    machines = dict.fromkeys(map(machine, results))
    lead = []
    if warned := sum(c.outcome == "warn" for r in results for e in r.cells for c in e.checks):
        lead.append(f"Warnings on these figures: {warned}. They are under “All figures”.")
    if any(each.origin == "imported" for each in results):
        lead.append("Imported figures are unverified.")
    lead += (f"In {title(each)}, {left_out(each)}." for each in results if each.left_out)
    lead += dict.fromkeys(
        f"On {machine(each)}, llama.cpp is {remark}."
        for each in results
        if (remark := ready_build(each, each.cells))
    )
    return template.fill(
        "report",
        title=f"{subject} on {', '.join(machines)}",
        lead=lead,
        sections=drawn,
        set_apart=list(_set_apart(runs)),
        runs=[(each, each.sheet, _facts(each)) for each in runs],
        links=links,
    )
