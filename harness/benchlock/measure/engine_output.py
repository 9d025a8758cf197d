"""What a launch keeps of an engine's output: its files, redacted, and any words that are safe.

An engine can quote a prompt in any encoding, or token by token, so no search would find it all.
Once an engine has been sent private text, none of its own words are stored.
"""

import re
import shutil
from pathlib import Path
from typing import TypeVar

from benchlock.base.units import MIB
from benchlock.records import reasons
from benchlock.records.reasons import Code
from benchlock.records.redaction import Redactor
from benchlock.records.samples import Entry, Sample

LEFT_OUT = "the details are not stored, since they may quote your prompts"
WITHHELD_LOG = (
    "This log is not stored, since it may quote your prompts. `publish = true` stores both.\n"
)
_CAUSES: dict[str | None, str] = {
    Code.OUT_OF_MEMORY: "out of memory",
    Code.SERVER_ABSENT: "nothing answers",
    Code.SERVER_GONE: "the server no longer answers",
    Code.CONNECTION_REFUSED: "no connection (Connection refused)",
    Code.CONNECTION_LOST: "the connection was cut",
    Code.TIMEOUT: "the request stalled",
    Code.SERVER_ERROR: "the server failed",
    Code.CRASHED: "the engine ended with an error",
    Code.OPEN_FILES: "benchlock ran out of open files",
}
_TOO_LONG = re.compile(r"context.(size|length|window)|too long", re.IGNORECASE)
_FINISH_REASONS = (None, "stop", "length", "tool_calls", "content_filter")
# A larger artifact is copied without redaction.
MAX_REDACTED_BYTES = 256 * MIB
Snapshot = dict[Path, tuple[int, int]]
Failed = TypeVar("Failed", Entry, Sample)


def _own_words(error: str, code: str | None) -> str:
    """Return a sentence for an error that is made of benchlock's own words alone."""
    status = re.match(r"HTTP [1-5]\d\d\b", error)
    cause = status[0] if status else _CAUSES.get(code, "the request failed")
    hint = " (the prompt may not fit the context)" if _TOO_LONG.search(error) else ""
    return f"{cause}{hint}; {LEFT_OUT}"


def _without_error_text(record: Failed) -> Failed:
    if not record.error:
        return record
    code = record.error_code or reasons.code_in(record.error)
    return record.model_copy(update={"error": _own_words(record.error, code)})


def without_engine_text(entry: Entry) -> Entry:
    """Return a launch's entry without the free text that its engine wrote."""
    samples = [
        sample
        if sample.finish_reason in _FINISH_REASONS
        else sample.model_copy(update={"finish_reason": "other"})
        for sample in map(_without_error_text, entry.samples)
    ]
    evidence = entry.evidence
    setup_errors = [_own_words(error, reasons.code_in(error)) for error in evidence.setup_errors]
    evidence = evidence.model_copy(update={"setup_errors": setup_errors})
    # What an engine lacks is told in benchlock's own words.
    entry = entry if evidence.lacks else _without_error_text(entry)
    return entry.model_copy(update={"samples": samples, "evidence": evidence})


def snapshot(folder: Path, patterns: list[str]) -> Snapshot:
    """Return the modification time and the size of each file that matches a pattern."""
    matches = (path for pattern in patterns for path in folder.glob(pattern))
    # The weights are there as links.
    files = (path for path in matches if path.is_file() and not path.is_symlink())
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def collect(
    folder: Path, patterns: list[str], before: Snapshot, into: Path, redactor: Redactor
) -> list[Path]:
    """Copy the files that are new or changed since the snapshot, and return the copies."""
    copies = []
    for path, state in sorted(snapshot(folder, patterns).items()):
        # The run folder may be inside the engine's own.
        if before.get(path) == state or path.is_relative_to(into.parents[1]):
            continue
        copy = into / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if (text := _text_of(path)) is None:
            shutil.copyfile(path, copy)
        else:
            copy.write_bytes(redactor.prose(text).encode())
        copies.append(copy)
    return copies


def _text_of(path: Path) -> str | None:
    if path.stat().st_size > MAX_REDACTED_BYTES:
        return None
    try:
        text = path.read_bytes().decode()
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
