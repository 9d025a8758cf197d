"""`benchlock site`: a static leaderboard of the trusted bundles."""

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
from benchlock.bundle import signers, verification
from benchlock.records.comparison import Reproduction
from benchlock.report.heading import machine
from benchlock.report.html import board, report
from benchlock.report.html.board import Listing

log = logging.getLogger(__name__)
MARK = ".benchlock-site"
# Each takes about 100 MB.
MOST_WORKERS = 6


@dataclass(frozen=True)
class _Writer:
    allowed: str
    folder: Path

    def write(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text, encoding="utf-8", errors="replace")

    def page(self, path: Path, repeats: Sequence[tuple[str, str]] = ()) -> Listing | str:
        """Writes a bundle's page, or says why it gets none."""
        try:
            found, opened = verification.verify(path, self.allowed)
        except BenchlockError as error:
            return str(error)
        if not opened or not found.signer:
            return found.verdict
        result = opened.judged.result
        name = str(result.manifest.get("name"))
        page = f"{re.sub(r'[^A-Za-z0-9]+', '-', name[:40])}-{opened.sha256[:12]}".lstrip("-")
        shown = [report.Shown(f"{page}.tar.gz", result, opened.judged.journal, found, opened.study)]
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
            signer=found.signer,
            fingerprint=str(found.fingerprint),
            rows=[] if opened.study else list(board.rows_of(result)),
            reproduction=result.comparison if isinstance(result.comparison, Reproduction) else None,
        )


def _link(attempt: Listing) -> tuple[str, str]:
    cells = attempt.reproduction.cells if attempt.reproduction else []
    counts = Counter(each.verdict for each in cells)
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
    listings: dict[str, tuple[Path, Listing]] = {}
    with _workers(len(paths)) as pool, meter.ending():
        written = zip(paths, pool.map(writer.page, paths), strict=True)
        for done, (path, found) in enumerate(written, 1):
            meter.tick("Verifying", done, len(paths))
            if isinstance(found, str):
                log.warning("%s is left out: %s", path, found)
            elif found.run_id in listings:
                # Or one reproduction, signed by three, would count three times.
                log.warning("%s is left out: it is the run of %s", path, listings[found.run_id][0])
            else:
                listings[found.run_id] = path, found
        kept = [listing for _, listing in listings.values()]
        attempts = board.repeats(kept)
        again = {path: attempts[e.sha256] for path, e in listings.values() if e.sha256 in attempts}
        list(pool.map(writer.page, again, (list(map(_link, each)) for each in again.values())))
    pages = {each.page for each in kept}
    for file in writer.folder.glob("*/*"):
        if file.name.partition(".")[0] not in pages:
            file.unlink()
    writer.write("index.html", board.render(kept, attempts))
    return len(kept)


def build(results: Path, out: Path, listed: Path | None) -> int:
    """Returns how many bundles it shows. An earlier site stays until the new one is whole."""
    results, out = results.expanduser(), out.expanduser().resolve()
    if not results.is_dir():
        raise BadInputError(f"There is no folder {results}. Name the one with bundles: --results.")
    if out.exists() and not (out / MARK).exists() and (not out.is_dir() or any(out.iterdir())):
        raise BadInputError(f"{out} holds something else than a site. Name another with --out.")
    own = results / shipped.SIGNERS.name
    listed = listed or (own if own.is_file() else shipped.SIGNERS)
    allowed = signers.allowed(listed.expanduser(), None)
    skipped, found = ((results / "runs").resolve(), out), sorted(results.rglob("*.tar.gz"))
    paths = [path for path in found if not any(map(path.resolve().is_relative_to, skipped))]
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        new = Path(scratch, "new")
        for name in ("runs", "bundles"):
            (new / name).mkdir(parents=True)
        (new / MARK).touch()
        count = _fill(_Writer(allowed, new), paths)
        if out.exists():
            out.rename(Path(scratch, "old"))
        new.rename(out)
    return count
