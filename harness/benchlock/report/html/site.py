"""Building a static leaderboard of the trusted bundles, in a folder that may hold other files."""

import filecmp
import logging
import multiprocessing
import re
import shutil
import signal
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchlock.base import meter, shipped, system
from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.files import sha256_of_file
from benchlock.bundle import signing, verification
from benchlock.records.comparison import Reproduction
from benchlock.report.heading import machine
from benchlock.report.html import board, report
from benchlock.report.html.board import Listing
from benchlock.report.html.saving import is_ours, refuse_to_overwrite, sealed

log = logging.getLogger(__name__)
MARK = ".benchlock-site"
# Each worker process takes about 100 MB.
MOST_WORKERS = 6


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
        shown = [
            report.Shown(f"{page}.tar.gz", result, opened.judged.journal, checked, opened.study)
        ]
        links = report.Links(f"../bundles/{page}.tar.gz", repeats)
        self.write(f"runs/{page}.html", report.render(shown, report.sections(shown), links))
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
            rows=[] if opened.study else list(board.rows_of(result)),
            reproduction=result.comparison if isinstance(result.comparison, Reproduction) else None,
        )


def _link(attempt: Listing) -> tuple[str, str]:
    cells = attempt.reproduction.cells if attempt.reproduction else []
    counts = Counter(cell.verdict for cell in cells)
    return attempt.page, f"{attempt.signer}: {', '.join(f'{n} {v}' for v, n in counts.items())}"


@contextmanager
def _workers(tasks: int) -> Iterator[ProcessPoolExecutor]:
    count = max(1, min(MOST_WORKERS, len(system.usable_cpus()), tasks))
    ignore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), ignore_ctrl_c)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _fill(writer: _Writer, paths: Sequence[Path]) -> int:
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
                log.warning(
                    "%s is left out: it is the run of %s, and a run counts once",
                    path,
                    listings[listing.run_id][0],
                )
            else:
                listings[listing.run_id] = path, listing
        kept = [listing for _, listing in listings.values()]
        attempts = board.repeats(kept)
        # The page of a run that was reproduced is written again, with links to the reproductions.
        again = {path: attempts[e.sha256] for path, e in listings.values() if e.sha256 in attempts}
        list(pool.map(writer.page, again, ([*map(_link, group)] for group in again.values())))
    pages = {listing.page for listing in kept}
    for file in writer.folder.glob("*/*"):
        if file.name.partition(".")[0] not in pages:
            file.unlink()
    writer.write("index.html", board.render(kept, attempts))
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
    (site / MARK).touch()
    for target, file in changed.items():
        target.parent.mkdir(exist_ok=True)
        shutil.move(file, target.resolve())
    for file in replaceable:
        if file not in moves:
            file.unlink()


def _may_hold_site(folder: Path, results: Path) -> bool:
    """Return whether the folder is new, an earlier site, or a fresh checkout for one."""
    if not folder.exists() or (folder / MARK).exists():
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
        raise BadInputError(f"{out} holds something else than a site. Name another with --out.")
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
        count = _fill(_Writer(allowed, new), paths)
        _install(new, out, [file for file in _earlier_files(out) if file.resolve() not in inputs])
    return count
