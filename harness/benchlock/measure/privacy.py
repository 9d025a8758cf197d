"""Keeps the text of the user's dataset or prompt file, and the answers to it, out of a run.

An engine can quote a prompt in any encoding, or token by token, so no search would find it all.
Once an engine has been sent private text, none of its own words are stored.
"""

import re
from typing import TypeVar

from benchlock.records import reasons
from benchlock.records.reasons import Code
from benchlock.records.samples import Entry, Sample

LEFT_OUT = "the details are not stored, since they may quote your prompts"
LOG = "This log is not stored, since it may quote your prompts. `publish = true` stores both.\n"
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
Failed = TypeVar("Failed", Entry, Sample)


def _sentence(error: str, code: str | None) -> str:
    """Return a sentence for an error that is made of benchlock's own words alone."""
    status = re.match(r"HTTP [1-5]\d\d\b", error)
    cause = status[0] if status else _CAUSES.get(code, "the request failed")
    hint = " (the prompt may not fit the context)" if _TOO_LONG.search(error) else ""
    return f"{cause}{hint}; {LEFT_OUT}"


def _without_error_text(record: Failed) -> Failed:
    if not record.error:
        return record
    code = record.error_code or reasons.code_in(record.error)
    return record.model_copy(update={"error": _sentence(record.error, code)})


def without_engine_text(entry: Entry) -> Entry:
    """Return a launch's entry without the free text that its engine wrote."""
    samples = [
        sample
        if sample.finish_reason in _FINISH_REASONS
        else sample.model_copy(update={"finish_reason": "other"})
        for sample in map(_without_error_text, entry.samples)
    ]
    evidence = entry.evidence
    setup_errors = [_sentence(error, reasons.code_in(error)) for error in evidence.setup_errors]
    evidence = evidence.model_copy(update={"setup_errors": setup_errors})
    # What an engine lacks is told in benchlock's own words.
    entry = entry if evidence.lacks else _without_error_text(entry)
    return entry.model_copy(update={"samples": samples, "evidence": evidence})
