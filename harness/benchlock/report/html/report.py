"""The HTML page of one or more runs or studies."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchlock.analysis.cell_data import main_metric
from benchlock.bundle.study_contents import StudyResults
from benchlock.bundle.verification import Verification
from benchlock.history.index import PastRun
from benchlock.recipes.catalog import image_name
from benchlock.records.comparison import Ab
from benchlock.records.machine import Gpu
from benchlock.records.result import Result
from benchlock.records.samples import Entry
from benchlock.records.study_kinds import module_of
from benchlock.report import changes, heading, sheet, verdicts
from benchlock.report import study as study_sheet
from benchlock.report.heading import machine
from benchlock.report.html import run_charts, several_runs, template
from benchlock.report.html.charts import Chart
from benchlock.report.html.speeds import Speeds
from benchlock.report.layout import Answer, Sheet, cell_names
from benchlock.report.tables import TITLES, figure

_MOST_FIGURES = 4
_MOST_CAPTIONS = 3
_GLANCE = "At a glance"


@dataclass(frozen=True)
class Shown:
    """One run or study on a page."""

    name: str
    """The name of its bundle or folder."""
    result: Result
    journal: Sequence[Entry] = ()
    verification: Verification | None = None
    study: StudyResults | None = None
    """The whole study, if `result` is the last round of one."""

    @property
    def public_name(self) -> str:
        """The name without its folders. A run in the home folder itself goes by its id."""
        name = Path(self.name).name
        return f"run-{self.result.run_id[:8]}" if name in ("", Path.home().name) else name

    @property
    def sheet(self) -> Sheet:
        if self.study:
            return study_sheet.sheet_of(self.study)
        plain = sheet.sheet_of(self.result)
        comparison = self.result.comparison
        if isinstance(comparison, Ab):
            return replace(plain, answers=[_ab_answer(comparison)])
        if comparison and plain.closing:
            # The terminal prints a reproduction's verdict last, but a page opens with it.
            return replace(plain, answers=[Answer(plain.closing[0], plain.closing[1:])], closing=[])
        return plain

    @property
    def caption(self) -> str:
        """The name, id, date and engines that tell this run from others on the page."""
        engines = heading.engines_text(self.result)
        return _comma_list(self.public_name, heading.which_run(self.result), engines)

    @property
    def figures(self) -> list[tuple[str, str, str]]:
        return [] if self.study or self.result.comparison else _main_figures(self.result)

    @property
    def signer(self) -> str:
        if self.result.origin == "imported":
            return "nobody: it is imported and unverified"
        if not (verified := self.verification):
            return "not checked: a signature is in a run's bundle, and this page is from its folder"
        if not verified.fingerprint:
            return "nobody: it is not signed"
        return f"{verified.signer or 'an unknown signer'}, key {verified.fingerprint}"

    @property
    def command(self) -> str | None:
        """The command with which a reader can check this run or study."""
        if self.result.origin == "imported":
            return None
        bundle = self.public_name if self.verification else f"{self.public_name}.tar.gz"
        verb = "verify" if self.study else "reproduce"
        return f"benchlock {verb} {shlex.quote(f'./{bundle}' if bundle[0] == '-' else bundle)}"


@dataclass(frozen=True)
class Links:
    """The links that a page has only as part of the site."""

    download: str
    repeats: Sequence[tuple[str, str]] = ()
    """The page of each reproduction by another signer, with a summary of its verdicts."""


def _main_figures(result: Result) -> list[tuple[str, str, str]]:
    """Return the value, unit and label of a few figures, spread over the workloads and engines."""
    names = cell_names([cell.params for cell in result.cells])
    seen = Counter[object]()
    ranked = []
    for place, (cell, name) in enumerate(zip(result.cells, names, strict=True)):
        metric = main_metric(cell.params.workload, cell.metrics)
        if "later_turn_ttft_ms" in cell.metrics:
            metric = "later_turn_ttft_ms"
        if cell.status == "ok" and metric:
            seen[kind := (cell.params.workload, cell.params.engine)] += 1
            value = figure(cell.metrics[metric])
            ranked.append((seen[kind], place, (value, TITLES[metric], name)))
    return [row[2] for row in sorted(sorted(ranked)[:_MOST_FIGURES], key=lambda row: row[1])]


def _ab_answer(ab: Ab) -> Answer:
    counts = Counter(change.verdict for change in ab.cells if not change.control)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    headline = f"Of the head's {counts.total()} tests: {tally}."
    if len(counts) == 1:
        headline = f"The {'A/B' if 'inconclusive' in counts else 'head'} is {next(iter(counts))}."
    return Answer(headline, list(changes.ab_legend(ab)))


def _named_results(runs: Sequence[Shown]) -> list[tuple[str, Result]]:
    """Return the runs that are shown by their speeds, under names that tell them apart."""
    # A study has its own chart, and an A/B is shown by its changes.
    plain = [run for run in runs if not run.study and not isinstance(run.result.comparison, Ab)]
    names = [run.result.label or run.public_name for run in plain]
    if len(set(names)) < len(names):
        names = [run.public_name for run in plain]
    if len(set(names)) < len(names):
        names = [f"run {run.result.run_id[:8]}" for run in plain]
    return [(name, run.result) for name, run in zip(names, plain, strict=True)]


def _opening(runs: Sequence[Shown]) -> several_runs.Opening | None:
    named = _named_results(runs)
    return several_runs.opening(named) if 1 < len(named) == len(runs) else None


def _at_a_glance(runs: Sequence[Shown], speeds: Speeds) -> list[Chart]:
    """Return the main charts. The first is that of the answer with which the page opens."""
    of_speeds = list(speeds.rates())
    of_runs: list[Chart] = []
    for run in runs:
        if run.study:
            study = run.study.study
            of_runs += module_of(study.kind, "report").charts_of(study, run.study.results)
        else:
            of_runs += run_charts.verdicts(run.result)
            of_runs += () if run.result.ab else run_charts.conversations(run.result)
        of_runs += run_charts.frontiers(run.result)
        if run is runs[0] and not of_runs:
            for ranking in run_charts.ranking(run.result):
                same = (chart for chart in of_speeds if chart.values == ranking.values)
                of_runs.append(next(same, ranking))
    first = [opening[1]] if (opening := _opening(runs)) else []
    return list(dict.fromkeys([*first, *of_runs, *of_speeds]))


def sections(runs: Sequence[Shown], past: Sequence[PastRun] = ()) -> dict[str, list[Chart]]:
    """Return the page's charts under their headings. `past` has the user's other runs."""
    named = _named_results(runs)
    speeds = Speeds(named)
    main = _at_a_glance(runs, speeds)
    results = [result for _, result in named]
    all_series = several_runs.repeated_tests(results, past) if past or named[1:] else []
    histories = (several_runs.history_chart(series, all_series) for series in all_series)
    timelines = (run_charts.timeline(run.journal, heading.title(run.result)) for run in runs)
    drawn = {
        _GLANCE: main,
        "Over time": [chart for chart in histories if chart not in main],
        "Quality": list(speeds.quality()),
        "Context and batch size": list(speeds.scaling()),
        "Latency against throughput": list(speeds.load()),
        "Energy": list(speeds.energy()),
        "Share of the card's limit": list(speeds.shares()),
        "Power, clocks and temperature": [chart for charts in timelines for chart in charts],
    }
    return {name: charts for name, charts in drawn.items() if charts}


def _left_out_cells(runs: Sequence[Shown]) -> Iterator[tuple[str, str, str]]:
    """Yield the status, name and reason of each cell that has no true figure."""
    for run in runs:
        cells = run.result.cells
        which = [machine(run.result), run.public_name] if len(runs) > 1 else []
        for cell, name in zip(cells, cell_names([cell.params for cell in cells]), strict=True):
            if cell.status in ("invalid", "failed"):
                yield cell.status, " · ".join([*which, name]), cell.reason or ""


def _comma_list(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _gpu_text(gpu: Gpu) -> str:
    watts = gpu.power_limit_w
    return _comma_list(gpu.name, gpu.driver and f"driver {gpu.driver}", watts and f"{watts:g} W")


def _facts(run: Shown) -> dict[str, str]:
    """Return what a reader needs in order to check a run, by its heading on the page."""
    result = run.result
    host = result.environment.host
    stack = result.environment.stack
    memory = host.memory_mib and f"{host.memory_mib / 1024:.0f} GiB"
    image = image_name(stack.image, stack.arguments.get("ARCHITECTURE"))
    is_client = heading.is_elsewhere(result)
    gpus = "; ".join(map(_gpu_text, result.environment.hardware.gpus))
    support = None if run.study else verdicts.of_support(result)
    facts = {
        "Measured": f"{result.created_at:%Y-%m-%d}" if result.origin == "measured" else "",
        "Client's card" if is_client else "Card": gpus,
        "Client" if is_client else "Host": _comma_list(host.cpu, memory, host.os, host.kernel),
        "Build recipe": f"{image}, {stack.id}" if stack.files else "",
        "Base image": stack.base.image if stack.base else "",
    }
    for name, weights in result.models.items():
        source = weights.name if weights.source.startswith("path:") else weights.source
        facts[f"Weights of {name}"] = _comma_list(source, f"sha256 {weights.sha256}")
    facts |= {"Reproducing": support.sentence if support else "", "Signed by": run.signer}
    return {name: text for name, text in facts.items() if text}


def render(runs: Sequence[Shown], drawn: dict[str, list[Chart]], links: Links | None = None) -> str:
    """Return the page of these runs, with the charts that `sections` drew for them."""
    results = [run.result for run in runs]
    names = dict.fromkeys(str(result.manifest.get("name")) for result in results)
    subject = next(iter(names)) if len(names) == 1 else f"{len(runs)} runs"
    lead = [run.caption for run in runs] if len(runs) <= _MOST_CAPTIONS else []
    checks = (check for result in results for cell in result.cells for check in cell.checks)
    if warned := sum(check.outcome == "warn" for check in checks):
        lead.append(f"Warnings on these figures: {warned}. They are under “All figures”.")
    if any(result.origin == "imported" for result in results):
        lead.append("Imported figures are unverified.")
    lead += (f"In {heading.title(r)}, {heading.left_out_text(r)}." for r in results if r.left_out)
    lead += dict.fromkeys(
        f"On {machine(result)}, llama.cpp is {remark}."
        for result in results
        if (remark := heading.prebuilt_remark(result, result.cells))
    )
    sheets = [run.sheet for run in runs]
    opening = _opening(runs)
    answer = opening[0] if opening else next(iter(sheets[0].answers), None)
    if not opening:
        sheets[0] = replace(sheets[0], answers=sheets[0].answers[1:])
    if len(runs) > _MOST_CAPTIONS:
        # Among many runs, only each machine's last one says whether it is normal.
        last = {machine(result): place for place, result in enumerate(results)}.values()
        sheets = [one if at in last else replace(one, closing=[]) for at, one in enumerate(sheets)]
    main = drawn.get(_GLANCE, [])
    return template.fill(
        "report",
        title=f"{subject} on {', '.join(dict.fromkeys(map(machine, results)))}",
        lead=lead,
        answer=answer,
        is_of_all=bool(opening),
        first_chart=next(iter(main), None),
        sections={name: charts for name, charts in (drawn | {_GLANCE: main[1:]}).items() if charts},
        set_apart=list(_left_out_cells(runs)),
        runs=[(run, sheet, _facts(run)) for run, sheet in zip(runs, sheets, strict=True)],
        links=links,
    )
