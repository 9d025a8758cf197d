"""The site's front page. A board ranks the cells that did the same work on the same weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.base.units import count_text
from benchlock.manifest.params import OPTIONAL, TORCH_SETTINGS
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import Reproduction
from benchlock.records.metric import Metric
from benchlock.records.result import Result
from benchlock.report.answer import full_name
from benchlock.report.heading import PREBUILT, machine, origin_text, prebuilt_remark, short_version
from benchlock.report.html import template
from benchlock.report.tables import TITLES, figure

# A wider tolerance makes a reproduction too easy to count.
MOST_TOLERANCE_PERCENT = 5


@dataclass(frozen=True)
class Board:
    """What the rows of one ranking have in common."""

    weights: str
    work: str
    test: str
    workload: str
    unit: str


@dataclass(frozen=True)
class Row:
    """One cell on a board."""

    cell: str
    board: Board
    card: str
    model: str
    engine: str
    setup: str
    mean: float
    rates: dict[str, float]
    text: str
    warnings: int


@dataclass(frozen=True)
class Listing:
    """All that the front page needs of one bundle."""

    sha256: str
    run_id: str
    page: str
    name: str
    kind: str
    card: str
    date: str
    signer: str
    fingerprint: str
    rows: list[Row]
    reproduction: Reproduction | None


def rows_of(result: Result) -> Iterator[Row]:
    """Yield the rows that a run adds to the boards. A/Bs and weights without a hash add none."""
    versions = engine_versions(result)
    for cell in () if result.ab else result.cells:
        run_cell = RunCell(result, cell)
        params = run_cell.known
        # A board holds different engines, so it ranks by the client's timing where there is one.
        fair = {rate: by for rate in cell.metrics if (by := run_cell.timed.across_engines(rate))}
        name = main_metric(params.workload, fair)
        if cell.status != "ok" or not WORKLOADS[params.workload].is_timed:
            continue
        if not name or not run_cell.sha256 or not (build := run_cell.build):
            continue
        # A quantized cache gives other output, so it counts as other work.
        caches = {"K": params.cache_type_k, "V": params.cache_type_v}
        words = [f"{k} cache {kind}" for k, kind in caches.items() if kind not in (None, "f16")]
        test = " ".join([full_name(params), *words]) + (
            f", on {PREBUILT}" if build.prebuilt else ""
        )
        metric = cell.metrics[fair[name]]
        yield Row(
            cell=cell.id,
            board=Board(run_cell.sha256, run_cell.key.work, test, params.workload, TITLES[name]),
            model=_model_name(run_cell),
            engine=build.kind,
            setup=_setup(run_cell, versions.get(params.engine), name, metric),
            mean=metric.mean,
            rates={n: m.mean for n, m in cell.metrics.items() if n.endswith("_tok_s")},
            text=figure(metric, interval=True),
            warnings=sum(check.outcome == "warn" for check in cell.checks),
            card=_device(run_cell),
        )


def _setup(run_cell: RunCell, version: str | None, rate: str, metric: Metric) -> str:
    """List a row's engine version, and whatever is unusual in its settings and its timing."""
    params = run_cell.known
    threads = params.threads if params.device == "cpu" else None
    build = run_cell.build
    origin = origin_text(build) if build and build.repeatable else None
    words = (
        short_version(version),
        "" if build and build.pinned else origin or "not benchlock's build",
        prebuilt_remark(run_cell.run, [run_cell.cell]),
        run_cell.run.environment.stack.backend,
        {"True": "fa on", "False": "fa off"}.get(str(params.flash_attention)),
        *(getattr(params, key) for key in TORCH_SETTINGS),
        "its own settings" if run_cell.conditions.unknown else "",
        f"ub {params.ubatch}" if params.ubatch not in (None, 512) else "",
        count_text(threads, "thread") if threads else "",
        f"{params.gpu_layers} layers" if params.gpu_layers not in (None, 0, "all") else "",
        "timed as tokens arrived" if metric.clock == "client" and rate != "output_tok_s" else "",
        "one launch" if metric.interval_over == "repeats" else "",
        *(f"{key} {value}" for key, value in params.used().items() if key in OPTIONAL),
        " ".join(params.args),
    )
    return ", ".join(filter(None, words))


def _model_name(run_cell: RunCell) -> str:
    weights = run_cell.run.models.get(run_cell.cell.params.model)
    name = weights.name if weights else run_cell.cell.params.model
    return f"{name} ({look.name}, {look.parameters})" if (look := run_cell.look) else name


def _device(run_cell: RunCell) -> str:
    """Name what ran a cell. A run on a GPU can also have cells on the CPU or on a server."""
    if run_cell.is_elsewhere:
        return "an external server"
    if run_cell.cell.params.device == "cpu":
        return f"CPU ({run_cell.run.environment.host.cpu or 'unknown'})"
    return machine(run_cell.run)


def repeats(listings: Sequence[Listing]) -> dict[str, list[Listing]]:
    """Map each bundle's hash to other signers' reproductions of it on the same hardware."""
    by_hash = {listing.sha256: listing for listing in listings}
    attempts = defaultdict(list)
    for listing in listings:
        attempt = listing.reproduction
        original = attempt and by_hash.get(attempt.original.bundle_sha256)
        if not attempt or not original or attempt.tolerance_percent > MOST_TOLERANCE_PERCENT:
            continue
        is_other = listing.signer != original.signer and listing.fingerprint != original.fingerprint
        rates = {row.cell: row.rates for row in original.rows}
        # A reproduction carries its own copy of the original's figures, which could be false.
        is_faithful = all(
            math.isclose(c.base_mean, rates[c.cell].get(c.metric or "", 0))
            for c in attempt.cells
            if c.base_mean and c.cell in rates
        )
        if is_other and is_faithful and attempt.same_hardware and listing.card == original.card:
            attempts[original.sha256].append(listing)
    return attempts


def _tally(row: Row, attempts: Sequence[Listing]) -> tuple[int, int]:
    """Count the signers who reproduced a row, and those who tried."""
    verdicts = [
        (attempt.signer, change.verdict)
        for attempt in attempts
        if attempt.reproduction
        for change in attempt.reproduction.cells
        if change.cell == row.cell
    ]
    return len({who for who, verdict in verdicts if verdict == "reproduced"}), len(dict(verdicts))


def render(listings: Sequence[Listing], attempts: dict[str, list[Listing]]) -> str:
    boards = defaultdict(list)
    for listing in listings:
        for row in listing.rows:
            boards[row.board].append((row, listing, *_tally(row, attempts.get(listing.sha256, ()))))
    for entries in boards.values():
        entries.sort(key=lambda entry: -entry[0].mean)
    rows = [row for listing in listings for row in listing.rows]
    # Signers may have the same weights under different names. The commonest stands for all.
    models = dict[str, str]()
    for (weights, name), _ in Counter((row.board.weights, row.model) for row in rows).most_common():
        models.setdefault(weights, name)
    choices = {
        "card": {row.card for row in rows},
        "model": set(models.values()),
        "engine": {row.engine for row in rows},
        "workload": {row.board.workload for row in rows},
    }
    return template.fill(
        "site",
        title="Verified benchmarks",
        boards=sorted(
            boards.items(), key=lambda item: (-len(item[1]), models[item[0].weights], item[0].test)
        ),
        models=models,
        choices={name: sorted(values) for name, values in choices.items()},
        listings=sorted(listings, key=lambda listing: listing.date, reverse=True),
    )
