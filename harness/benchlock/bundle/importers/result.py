"""Making a result and its run folder from the rows of an imported file."""

import logging
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from benchlock import __version__
from benchlock.analysis.judge import METHOD
from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.base.files import read_text, write_atomically
from benchlock.base.spelling import folded
from benchlock.bundle.importers import cells, log_lines, reader
from benchlock.bundle.importers.rows import ParsedFile, Row
from benchlock.manifest.params import PROTOCOL, work_of
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.catalog import card_name, catalog
from benchlock.recipes.stack import EngineBuild, Stack
from benchlock.records.folder import RunFolder
from benchlock.records.machine import Environment, Hardware, Host, RuntimeInfo
from benchlock.records.redaction import Redactor
from benchlock.records.result import LeftOut, Result

log = logging.getLogger(__name__)
# Only this many rows that are left out get a warning. The result lists them all.
_MAX_WARNINGS = 10
# A binary file is recognized by its first bytes, so that the error can say what to do with it.
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or ZIP archive. Save its sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or plain text",
    b"\x1f\x8b": "a gzip archive. Unpack it, or open a bundle with `benchlock show`",
    b"SQLite format 3": "an SQLite database. Import what `sqlite3 FILE .dump` prints",
    b"%PDF": "a PDF. Paste its table into a text file",
    b"{\\rtf": "an RTF document. Save it as plain text",
    b"\x89PNG": "a PNG image. Ask for its text",
    b"\xff\xd8\xff": "a JPEG image. Ask for its text",
    b"GGUF": "a GGUF model. Measure it with `benchlock run`",
}


def _distinct(rows: Sequence[Row], key: str) -> list[str]:
    return list(dict.fromkeys(str(row.values[key]) for row in rows if row.values.get(key)))


def _unify_spellings(rows: Sequence[Row]) -> None:
    """Give one spelling to the names that differ only in letter case or spacing."""
    first: dict[str, str] = {}
    for row in rows:
        for key in ("backends", "cpu_info", "gpu_info"):
            if isinstance(text := row.values.get(key), str):
                row.values[key] = first.setdefault(folded(text).rstrip("."), text.strip())


def _tests_of_one_machine(
    tests: list[cells.Test], card: str | None, parsed: ParsedFile
) -> tuple[list[cells.Test], str | None]:
    """Return the tests of one set of GPUs, with the name of that set if the text gives it.

    A run has one machine. If the text has tests on several, the user's `card` chooses among them.
    """
    titles = [_gpu_titles(test, card, parsed.source) for test in tests]
    sets = {log_lines.gpus_key(names): ", ".join(names) for names in reversed(titles) if names}
    # A driver may give a GPU a name with no model number, which could be the card that is named.
    others = {key for key, title in sets.items() if re.search(r"\d", title.partition(" (")[0])}
    chosen = log_lines.gpus_key(card.split(",")) if card else None
    if len(sets) < 2 or (card and chosen not in sets and len(others) < 2):
        return tests, next(iter(sets.values()), None)
    if chosen not in sets:
        raise BadInputError(
            f"{parsed.source} has results of {' and of '.join(list(sets.values())[::-1][:4])}, and "
            "a run has one machine. Import them one at a time, by naming each with --hardware."
        )
    kept = []
    for test, names in zip(tests, titles, strict=True):
        if log_lines.gpus_key(names) in others - {chosen}:
            reason = f"it ran on {', '.join(names)}"
            parsed.leave_out(test.row.place, test.row.model_name, reason)
        else:
            kept.append(test)
    return kept, sets[chosen]


def _gpu_titles(test: cells.Test, card: str | None, source: object) -> list[str]:
    """Return the names of a test's GPUs, and note them in its row if that has none."""
    row = test.row
    try:
        with _errors_naming(row, source):
            titles = [] if test.params.device == "cpu" else log_lines.gpu_titles(row)
    except LookupError as error:
        if card:
            return []
        raise BadInputError(
            f"{source}, {row.place}: the row ran on device {error}, and the text does not show "
            "which GPU that is. Name the card with --hardware."
        ) from error
    if titles:
        row.values.setdefault("gpu_info", ", ".join(titles))
    return titles


def _hardware(tests: Sequence[cells.Test], card: str | None, title: str | None) -> Hardware:
    name = card_name(card or "") or ""
    if name in catalog().cards:
        return Hardware(name=name, title=catalog().cards[name].title)
    devices = {test.params.device for test in tests}
    if devices == {"cpu"} and not card:
        return Hardware(name="cpu", title="CPU")
    unnamed = "an unnamed GPU" if "gpu" in devices else "an unnamed device"
    return Hardware(name="unknown", title=card or title or unnamed)


def _start_time(rows: Sequence[Row]) -> datetime:
    for text in _distinct(rows, "test_time"):
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(text).astimezone(UTC)
    return datetime.now(UTC)


@contextmanager
def _errors_naming(row: Row, source: object) -> Iterator[None]:
    """Turn an impossible value into an error that names its row."""
    try:
        yield
    except ValueError as error:
        problem = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = f"{first['loc'][0]} cannot be {str(first['input'])[:40]}"
        raise BadInputError(
            f"{source}, {row.place}: {problem}. Import what llama-bench printed, "
            "not what a spreadsheet made of it."
        ) from error


def _tests(parsed: ParsedFile, hardware: str | None) -> Iterator[cells.Test]:
    # Files in different folders often share a name, such as ggml-model-q4_0.gguf.
    looks = defaultdict(set)
    for row in parsed.rows:
        with _errors_naming(row, parsed.source):
            looks[row.model_name].add(row.look.key)
    for row in parsed.rows:
        name = row.model_name
        is_shared = len(looks[name]) > 1 and row.file_name
        model = f"{name} ({row.look.name}, {row.look.size})" if is_shared else name
        with _errors_naming(row, parsed.source):
            yield from cells.tests_of(row, model, hardware)


def result_of(parsed: ParsedFile, name: str, hardware: str | None) -> Result:
    """Return a result with a cell for each test. `hardware` is the card that the user named."""
    _unify_spellings(parsed.rows)
    tests, title = _tests_of_one_machine(list(_tests(parsed, hardware)), hardware, parsed)
    rows = [test.row for test in tests]
    arguments = cells.distinguishing_args(rows, [work_of(test.params, PROTOCOL) for test in tests])
    described = enumerate(zip(tests, arguments, strict=True), 1)
    processors = _distinct(rows, "cpu_info")
    builds = {
        row.engine_name: EngineBuild(
            kind="llama.cpp",
            version=str(row.values.get("build_commit") or "of an unknown build"),
            pinned=False,
            binaries={},
        )
        for row in rows
    }
    environment = Environment(
        hardware=_hardware(tests, hardware, title),
        host=Host(cpu=processors[0] if len(processors) == 1 else None),
        runtime=RuntimeInfo(name="unknown"),
        stack=Stack(
            id=BuildInputs().id, image="unknown", backend=None, files={}, arguments={}, engines={}
        ),
        engines=builds,
    )
    return Result(
        schema=1,
        method=METHOD,
        benchlock_version=__version__,
        run_id=str(uuid.uuid4()),
        created_at=_start_time(rows),
        kind="run",
        origin="imported",
        salt="",
        manifest={"name": name},
        environment=environment,
        idle_power_w={},
        models={},
        cells=[cells.cell_of(test, args, number) for number, (test, args) in described],
        left_out=parsed.left_out,
    )


def _refuse_binary(file: Path) -> None:
    # A pipe can be read only once. `read_text` reports a file that cannot be opened.
    if file.is_file():
        with suppress(OSError), file.open("rb") as stream:
            start = stream.read(16)
            for magic, description in _BINARY_FORMATS.items():
                if start.startswith(magic):
                    raise BadInputError(f"{file} is {description}.")


def import_file(file: Path, out: Path, hardware: str | None) -> Result:
    """Make a new run folder from what one of llama.cpp's benchmark tools printed."""
    file = file.expanduser()
    folder = RunFolder(out.expanduser())
    if folder.path.exists() and (not folder.path.is_dir() or any(folder.path.iterdir())):
        raise BadInputError(f"{out} already exists. Name a new folder with --out.")
    _refuse_binary(file)
    text = read_text(file, limits.IMPORT_BYTES)
    redact = Redactor.for_this_machine().data
    parsed = reader.read(text, file)
    for row in parsed.rows:
        row.values, row.remarks, row.captions = redact([row.values, row.remarks, row.captions])
    parsed.left_out = [LeftOut(**redact(row.model_dump())) for row in parsed.left_out]
    result = result_of(parsed, *redact([file.stem, hardware]))
    write_atomically(folder.path / "imported.txt", redact(text))
    write_atomically(folder.result_file, result.model_dump_json(indent=1) + "\n")
    for omitted in result.left_out[:_MAX_WARNINGS]:
        log.warning("%s, %s is left out: %s.", file, omitted.place, omitted.reason)
    return result
