"""Writes a report and its charts, and overwrites only files that benchlock wrote itself."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchlock.base.errors import BadInputError, BenchlockError, NotTrustedError
from benchlock.base.files import write_atomically
from benchlock.bundle import results
from benchlock.bundle.archive import is_bundle
from benchlock.bundle.study_contents import StudyResults
from benchlock.history import index
from benchlock.records.folder import RunFolder
from benchlock.report import bundles
from benchlock.report.html import report
from benchlock.report.html.report import Shown

_SEAL = b"<!-- benchlock sha256:"
# Release 0.1.0 sealed nothing. Its pages are known by their footer, and its charts by their start.
_OLD_FOOTER = b"<footer>Made by benchlock 0.1.0. A signature shows"
_OLD_CHART = b'<svg xmlns="http://www.w3.org/2000/svg" role="img" font-size="13" font-family="sys'


def _seal_of(content: bytes) -> bytes:
    # Git may change the line ends of a checked-out site.
    digest = hashlib.sha256(content.replace(b"\r", b"").strip()).hexdigest()
    return _SEAL + f"{digest} -->".encode()


def sealed(text: str) -> bytes:
    """Return a page or chart with a closing comment that holds the hash of all before it."""
    content = text.rstrip().encode(errors="replace")
    return b"%s\n%s\n" % (content, _seal_of(content))


def is_ours(path: Path) -> bool:
    """Return whether benchlock wrote this page or chart, and nobody has edited it since."""
    content = path.read_bytes() if path.is_file() else b""
    before, seal, after = content.rpartition(_SEAL)
    if seal:
        return _seal_of(before) == (seal + after).rstrip()
    return _OLD_FOOTER in content or content.startswith(_OLD_CHART)


def refuse_to_overwrite(paths: Iterable[Path], option: str) -> None:
    """Raise an error if any of the paths holds something that is not benchlock's."""
    for path in paths:
        if path.exists() and not is_ours(path) and (path.is_dir() or path.stat().st_size):
            raise BadInputError(
                f"{path} was not written by benchlock, or has been edited since, so it is not "
                f"replaced. Move it, or name another place with {option}."
            )


def _open_bundle(path: Path, signers: Path | None, name: str | None) -> Shown:
    verification, opened = bundles.verify(path, signers, name)
    if not opened:
        raise NotTrustedError(verification.refusal(path))
    judged = opened.judged
    return Shown(path.name, judged.result, judged.journal, verification, opened.study)


def _open_folder(run: Path, folder: Path) -> Shown:
    result = results.opened(run)
    if not isinstance(result, StudyResults):
        has_journal = run.is_dir() or run.name == "result.json"
        journal = RunFolder(folder).journal() if has_journal else []
        return Shown(folder.name or "run", result, journal)
    if not result.results:
        raise BadInputError(f"{run}: no round of this study has ended. --resume it first.")
    return Shown(folder.name, result.results[-1], study=result)


def _open_run(run: Path, signers: Path | None, name: str | None) -> Shown:
    """Open a run. A folder is shown as signed if the bundle beside it holds the same figures."""
    path = run.expanduser()
    if is_bundle(path):
        return _open_bundle(path, signers, name)
    folder = path.resolve() if path.is_dir() else path.resolve().parent
    shown = _open_folder(path, folder)
    if (beside := bundles.default_path(folder)).is_file():
        with suppress(BenchlockError):
            signed = _open_bundle(beside, signers, name)
            is_same_run = signed.result.run_id == shown.result.run_id
            if is_same_run and signed.result.cells == shown.result.cells:
                return replace(shown, name=signed.name, verification=signed.verification)
    return shown


def write_report(
    runs: Sequence[Path],
    out: Path,
    charts: Path | None,
    signers: Path | None,
    name: str | None,
    with_history: bool = False,
) -> None:
    """Write the page of these runs. With `with_history`, it also draws the user's other runs."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise BadInputError(f"--out {out}: a report is one HTML file. End its name in .html.")
    refuse_to_overwrite([out.expanduser()], "--out")
    shown = [_open_run(run, signers, name) for run in runs]
    sections = report.sections(shown, index.past_runs() if with_history else ())
    files = {}
    if charts:
        for number, chart in enumerate((c for section in sections.values() for c in section), 1):
            stem = re.sub(r"\W+", "-", chart.title.lower())
            files[charts.expanduser() / f"{number:02}-{stem}.svg"] = chart.svg
        refuse_to_overwrite(files, "--charts")
    files[out.expanduser()] = report.render(shown, sections)
    for path, text in files.items():
        # The file that a symbolic link points to is replaced, so that the link stays.
        write_atomically(path.resolve(), sealed(text))
