"""Builds a static leaderboard of the trusted bundles, in a folder that may hold other files."""

import filecmp
import logging
import math
import multiprocessing
import re
import shutil
import signal
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.base import meter, shipped, system
from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.files import sha256_of_file
from benchlock.base.units import count_text
from benchlock.bundle import signing, verification
from benchlock.manifest.params import OPTIONAL, TORCH_SETTINGS
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.comparison import Reproduction
from benchlock.records.metric import Metric
from benchlock.records.result import Result
from benchlock.report.answer import full_name
from benchlock.report.heading import PREBUILT, machine, origin_text, prebuilt_remark, short_version
from benchlock.report.html import report, template
from benchlock.report.html.saving import is_ours, refuse_to_overwrite, sealed
from benchlock.report.tables import TITLES, figure

log = logging.getLogger(__name__)
_MARK = ".benchlock-site"
# Each worker process takes about 100 MB.
_MOST_WORKERS = 6
# A wider tolerance makes a reproduction too easy to count.
_MOST_TOLERANCE_PERCENT = 5


@dataclass(frozen=True)
class Board:
    """One ranking of the leaderboard. All its rows did the same work on the same weights."""

    weights: str
    work: str
    test: str
    workload: str
    unit: str


@dataclass(frozen=True)
class Row:
    """One cell of a run, as a row of a board."""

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
    """What the site's front page shows of one bundle."""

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
        test = " ".join([full_name(params), *words])
        if build.prebuilt:
            test += f", on {PREBUILT}"
        metric = cell.metrics[fair[name]]
        yield Row(
            cell=cell.id,
            board=Board(run_cell.sha256, run_cell.key.work, test, params.workload, TITLES[name]),
            model=_model_name(run_cell),
            engine=build.kind,
            setup=_setup_text(run_cell, versions.get(params.engine), name, metric),
            mean=metric.mean,
            rates={n: m.mean for n, m in cell.metrics.items() if n.endswith("_tok_s")},
            text=figure(metric),
            warnings=sum(check.outcome == "warn" for check in cell.checks),
            card=_device_name(run_cell),
        )


def _setup_text(run_cell: RunCell, version: str | None, rate: str, metric: Metric) -> str:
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


def _device_name(run_cell: RunCell) -> str:
    """Name what ran a cell. A run on a GPU can also have cells on the CPU or on a server."""
    if run_cell.is_elsewhere:
        return "an external server"
    if run_cell.cell.params.device == "cpu":
        return f"CPU ({run_cell.run.environment.host.cpu or 'unknown'})"
    return machine(run_cell.run)


def _reproductions(listings: Sequence[Listing]) -> dict[str, list[Listing]]:
    """Map each bundle's hash to other signers' reproductions of it on the same hardware."""
    by_hash = {listing.sha256: listing for listing in listings}
    attempts = defaultdict(list)
    for listing in listings:
        attempt = listing.reproduction
        original = attempt and by_hash.get(attempt.original.bundle_sha256)
        if not attempt or not original or attempt.tolerance_percent > _MOST_TOLERANCE_PERCENT:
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


def _front_page(listings: Sequence[Listing], attempts: dict[str, list[Listing]]) -> str:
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
    order = sorted(boards, key=lambda key: (-len(boards[key]), models[key.weights], key.test))
    return template.fill(
        "site",
        title="Verified benchmarks",
        boards=[(board, boards[board]) for board in order],
        models=models,
        choices={name: sorted(values) for name, values in choices.items()},
        listings=sorted(listings, key=lambda listing: listing.date, reverse=True),
    )


@dataclass(frozen=True)
class _Writer:
    """The part of the build that runs in the worker processes."""

    allowed: str
    folder: Path

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_bytes(sealed(text))

    def page(self, path: Path, repeats: Sequence[tuple[str, str]] = ()) -> Listing | str:
        """Write a bundle's page and return its listing, or return why it is left out."""
        try:
            checked, opened = verification.verify(path, self.allowed)
        except BenchlockError as error:
            return str(error)
        if not opened or not checked.signer:
            return checked.verdict
        result = opened.judged.result
        name = str(result.manifest.get("name"))
        page = f"{re.sub(r'[^A-Za-z0-9]+', '-', name[:40])}-{opened.sha256[:12]}".lstrip("-")
        run = report.Shown(f"{page}.tar.gz", result, opened.judged.journal, checked, opened.study)
        links = report.Links(f"../bundles/{page}.tar.gz", repeats)
        self.write(f"runs/{page}.html", report.render([run], report.sections([run]), links))
        shutil.copyfile(path, self.folder / f"bundles/{page}.tar.gz")
        return Listing(
            sha256=opened.sha256,
            run_id=result.run_id,
            page=page,
            name=name,
            kind=opened.study.study.kind if opened.study else result.kind,
            card=machine(result),
            date=f"{result.created_at:%Y-%m-%d}",
            signer=checked.signer,
            fingerprint=str(checked.fingerprint),
            rows=[] if opened.study else list(rows_of(result)),
            reproduction=result.comparison if isinstance(result.comparison, Reproduction) else None,
        )


def _link(attempt: Listing) -> tuple[str, str]:
    cells = attempt.reproduction.cells if attempt.reproduction else []
    counts = Counter(cell.verdict for cell in cells)
    return attempt.page, f"{attempt.signer}: {', '.join(f'{n} {v}' for v, n in counts.items())}"


@contextmanager
def _workers(tasks: int) -> Iterator[ProcessPoolExecutor]:
    count = max(1, min(_MOST_WORKERS, len(system.usable_cpus()), tasks))
    ignore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), ignore_ctrl_c)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _write_pages(writer: _Writer, paths: Sequence[Path]) -> int:
    """Write the pages of the trusted bundles and the front page, and return the bundles' count."""
    listings: dict[str, tuple[Path, Listing]] = {}
    with _workers(len(paths)) as pool, meter.ending():
        written = zip(paths, pool.map(writer.page, paths), strict=True)
        for done, (path, listing) in enumerate(written, 1):
            meter.tick("Verifying", done, len(paths))
            if isinstance(listing, str):
                log.warning("%s is left out: %s", path, listing)
            elif listing.run_id in listings:
                # Otherwise one reproduction that three people signed would count three times.
                first, _ = listings[listing.run_id]
                log.warning("%s is left out: it is the run of %s, which counts once", path, first)
            else:
                listings[listing.run_id] = path, listing
        kept = [listing for _, listing in listings.values()]
        attempts = _reproductions(kept)
        # The page of a run that was reproduced is written again, with links to the reproductions.
        again = {path: attempts[e.sha256] for path, e in listings.values() if e.sha256 in attempts}
        list(pool.map(writer.page, again, ([*map(_link, group)] for group in again.values())))
    pages = {listing.page for listing in kept}
    for file in writer.folder.glob("*/*"):
        if file.name.partition(".")[0] not in pages:
            file.unlink()
    writer.write("index.html", _front_page(kept, attempts))
    return len(kept)


def _earlier_files(site: Path) -> Iterator[Path]:
    """Yield the pages that an earlier build wrote, each after its copy of the bundle."""
    for page in site.glob(f"runs/*{'[0-9a-f]' * 12}.html"):
        copy = site / f"bundles/{page.stem}.tar.gz"
        if is_ours(page):
            if copy.is_file() and sha256_of_file(copy)[:12] == page.stem[-12:]:
                yield copy
            yield page


def _install(new: Path, site: Path, replaceable: Sequence[Path]) -> None:
    """Move the new files into the site, and then remove the earlier ones that are now stale."""
    # The front page comes last, so that its links always lead somewhere.
    files = [*sorted(new.glob("*/*")), new / "index.html"]
    moves = {site / file.relative_to(new): file for file in files}
    changed = {
        target: file
        for target, file in moves.items()
        if not (target.is_file() and filecmp.cmp(target, file, shallow=False))
    }
    refuse_to_overwrite(changed, "--out")
    site.mkdir(exist_ok=True)
    (site / _MARK).touch()
    for target, file in changed.items():
        target.parent.mkdir(exist_ok=True)
        shutil.move(file, target.resolve())
    for file in replaceable:
        if file not in moves:
            file.unlink()


def _may_hold_site(folder: Path, results: Path) -> bool:
    """Return whether the folder is new, an earlier site, or a fresh checkout for one."""
    if not folder.exists() or (folder / _MARK).exists():
        return True
    return folder.is_dir() and all(
        entry.name == "CNAME" or results.is_relative_to(entry) for entry in folder.glob("[!.]*")
    )


def build(results: Path, out: Path, listed: Path | None) -> int:
    """Build the site, and return how many bundles it shows.

    An earlier site stays as it is until the new one is complete. Only the files that an earlier
    build wrote are replaced or removed.
    """
    results = results.expanduser()
    out = out.expanduser().resolve()
    if not results.is_dir():
        raise BadInputError(f"There is no folder {results}. Name the one with bundles: --results.")
    if not _may_hold_site(out, results.resolve()):
        raise BadInputError(f"{out} holds something other than a site. Name another with --out.")
    beside = results / shipped.SIGNERS.name
    listed = listed or (beside if beside.is_file() else shipped.SIGNERS)
    allowed = signing.allowed_signers(listed.expanduser(), None)
    # A site among the results is not read back, but results that are kept inside the site are.
    skipped = [(results / "runs").resolve()]
    if not results.resolve().is_relative_to(out):
        skipped.append(out)
    bundles = sorted(results.rglob("*.tar.gz"))
    paths = [path for path in bundles if not any(map(path.resolve().is_relative_to, skipped))]
    inputs = {path.resolve() for path in paths}
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        new = Path(scratch)
        for name in ("runs", "bundles"):
            (new / name).mkdir()
        count = _write_pages(_Writer(allowed, new), paths)
        _install(new, out, [file for file in _earlier_files(out) if file.resolve() not in inputs])
    return count
