"""The site's front page. A board ranks the cells that did the same work on the same weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base.units import count_text
from benchlock.manifest.params import OPTIONAL, TORCH_SETTINGS, manner, short_name
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import Reproduction
from benchlock.records.result import Result
from benchlock.report.heading import READY_BUILD, machine, ready_build
from benchlock.report.html import template
from benchlock.report.tables import TITLES, figure

# A wider tolerance makes a reproduction too easy to count.
MOST_TOLERANCE_PERCENT = 5


@dataclass(frozen=True)
class Board:
    weights: str
    work: str
    test: str
    workload: str
    unit: str


@dataclass(frozen=True)
class Row:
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
    """A/Bs and weights without a hash are not ranked. A ready build has boards of its own."""
    if result.ab:
        return
    for cell in result.cells:
        each = RunCell(result, cell)
        params = each.known
        # A board holds unlike engines, so it ranks by the client's clock where there is one.
        fair = {rate: by for rate in cell.metrics if (by := each.timed.across_engines(rate))}
        name = main_metric(params.workload, fair)
        if cell.status != "ok" or not WORKLOADS[params.workload].is_timed:
            continue
        if not name or not each.sha256 or not each.build:
            continue
        # A rounded cache makes other output, so it is other work.
        caches = [
            f"{k} cache {v}"
            for k, v in (("K", params.cache_type_k), ("V", params.cache_type_v))
            if v not in (None, "f16")
        ]
        test = " ".join([short_name(params), *manner(params), *caches])
        if each.build.prebuilt:
            test += f", on {READY_BUILD}"
        metric = cell.metrics[fair[name]]
        attention = {"True": "fa on", "False": "fa off"}.get(str(params.flash_attention))
        threads = params.threads if params.device == "cpu" else None
        setup = (
            (each.build.version or "")[:9] + ("" if each.build.pinned else " unpinned"),
            ready_build(result, [cell]),
            result.environment.stack.backend,
            attention,
            *(str(getattr(params, key) or "") for key in TORCH_SETTINGS),
            "its own settings" if any(getattr(params, key) is None for key in each.unset) else "",
            f"ub {params.ubatch}" if params.ubatch not in (None, 512) else "",
            count_text(threads, "thread") if threads else "",
            f"{params.gpu_layers} layers" if params.gpu_layers not in (None, 0, "all") else "",
            "client's clock" if metric.clock == "client" and name != "output_tok_s" else "",
            "one launch" if metric.interval_over == "repeats" else "",
            *(f"{key} {value}" for key, value in params.used().items() if key in OPTIONAL),
            " ".join(params.args),
        )
        yield Row(
            cell=cell.id,
            board=Board(each.sha256, each.work, test, params.workload, TITLES[name]),
            model=_model_name(each),
            engine=each.build.kind,
            setup=", ".join(word.strip() for word in setup if word),
            mean=metric.mean,
            rates={n: m.mean for n, m in cell.metrics.items() if n.endswith("_tok_s")},
            text=figure(metric, interval=True),
            warnings=sum(check.outcome == "warn" for check in cell.checks),
            card=device_of(each),
        )


def _model_name(each: RunCell) -> str:
    in_manifest = each.cell.params.model
    weights, look = each.run.models.get(in_manifest), each.look
    name = weights.name if weights else in_manifest
    return f"{name} ({look.name}, {look.parameters})" if look else name


def device_of(each: RunCell) -> str:
    """A run on a card can have cells for the CPU, and for a server elsewhere."""
    if each.is_elsewhere:
        return "an outside server"
    if each.cell.params.device == "cpu":
        return f"CPU ({each.run.environment.host.cpu or 'unknown'})"
    return machine(each.run)


def repeats(listings: Sequence[Listing]) -> dict[str, list[Listing]]:
    """By a bundle's hash, other signers' attempts on the same hardware."""
    by_hash, found = {each.sha256: each for each in listings}, defaultdict(list)
    for each in listings:
        attempt = each.reproduction
        original = attempt and by_hash.get(attempt.original.bundle_sha256)
        if not attempt or not original or attempt.tolerance_percent > MOST_TOLERANCE_PERCENT:
            continue
        is_other = each.signer != original.signer and each.fingerprint != original.fingerprint
        rates = {row.cell: row.rates for row in original.rows}
        # A reproduction carries its own copy of the original's figures.
        is_faithful = all(
            math.isclose(c.base_mean, rates[c.cell].get(c.metric or "", 0))
            for c in attempt.cells
            if c.base_mean and c.cell in rates
        )
        if is_other and is_faithful and attempt.same_hardware and each.card == original.card:
            found[original.sha256].append(each)
    return found


def _tally(row: Row, attempts: Sequence[Listing]) -> tuple[int, int]:
    """The signers who reproduced it, and those who tried."""
    verdicts = [
        (each.signer, change.verdict)
        for each in attempts
        if each.reproduction
        for change in each.reproduction.cells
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
        listings=sorted(listings, key=lambda each: each.date, reverse=True),
    )
