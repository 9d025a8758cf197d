"""Stable codes for why a request, a launch or a cell failed or was skipped.

A code is stored beside the sentence that people read, so that the sentence can be reworded.
"""

import re
from enum import StrEnum
from http import HTTPStatus
from typing import Any

from benchlock.base.errors import LaunchError


class Code(StrEnum):
    """The causes that benchlock tells apart. Records store the values, which never change."""

    OUT_OF_MEMORY = "out_of_memory"
    TOO_LARGE = "too_large"
    """The cell was skipped because its model cannot fit the GPU."""
    UNSUPPORTED = "unsupported"
    """The cell was skipped for a reason other than its model's size."""
    RATE_LIMITED = "rate_limited"
    UNAVAILABLE = "unavailable"
    """The server, or a proxy in front of it, answered that it cannot serve at the moment."""
    SERVER_ERROR = "server_error"
    UNAUTHORIZED = "unauthorized"
    BAD_REQUEST = "bad_request"
    """The server refused the request with an HTTP status that has no code of its own."""
    SERVER_ABSENT = "server_absent"
    """Nothing answered at the server's address when the launch began."""
    SERVER_GONE = "server_gone"
    """The server stopped answering during the launch."""
    CONNECTION_REFUSED = "connection_refused"
    CONNECTION_LOST = "connection_lost"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    """The engine's process ended with an error or by a signal."""
    CPU_FALLBACK = "cpu_fallback"
    """The engine was to use a GPU, and ran on the CPU. This ends the run."""
    OPEN_FILES = "open_files"
    """benchlock itself ran out of open files, which says nothing about the server."""
    OTHER_SIDE_FAILED = "other_side_failed"
    UNFINISHED = "unfinished"
    CHECK_FAILED = "check_failed"
    OTHER = "other"


OUTAGES = frozenset(
    {
        Code.UNAVAILABLE,
        Code.SERVER_ABSENT,
        Code.SERVER_GONE,
        Code.CONNECTION_REFUSED,
        Code.CONNECTION_LOST,
    }
)
"""The codes which say that the server was not there to answer."""
DOES_NOT_FIT = frozenset({Code.OUT_OF_MEMORY, Code.TOO_LARGE})
"""The codes for a lack of memory, which a retry would not cure."""

# These phrases are written by one module and recognized by another.
OUT_OF_MEMORY = "out of memory"
LARGER_THAN_THE_GPU = "and the GPU has"
NOT_STREAMED = "the server sends nothing until its whole answer is made"

_BY_HTTP_STATUS: dict[int, Code] = {
    HTTPStatus.UNAUTHORIZED: Code.UNAUTHORIZED,
    HTTPStatus.FORBIDDEN: Code.UNAUTHORIZED,
    HTTPStatus.TOO_MANY_REQUESTS: Code.RATE_LIMITED,
    HTTPStatus.BAD_GATEWAY: Code.UNAVAILABLE,
    HTTPStatus.SERVICE_UNAVAILABLE: Code.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: Code.UNAVAILABLE,
}
# Results of methods 1 to 3 hold no codes. These patterns match the sentences that they hold.
_STORED_SENTENCES = {
    Code.OTHER_SIDE_FAILED: "the other side failed: ",
    Code.OUT_OF_MEMORY: "out of memory",
    Code.SERVER_ABSENT: "nothing answers",
    Code.SERVER_GONE: "the server no longer answers",
    Code.UNAUTHORIZED: "the server wants another key",
    Code.CONNECTION_REFUSED: r"no connection \(Connection refused",
    Code.CONNECTION_LOST: r"no connection|the (connection|stream) was cut",
    Code.TIMEOUT: r"the request stalled|the server was not ready|\S+ printed nothing for",
    Code.SERVER_ERROR: "the server (failed|ended the stream)",
    Code.CRASHED: r"\S+ (was killed|ended with|exited with code)|Ollama's runner died",
    Code.OPEN_FILES: r"benchlock ran out of open files|\d+ streams need \d+ open files",
    Code.UNFINISHED: "the run stopped after",
}


class CodedError(LaunchError):
    """A launch error whose cause has a code of its own."""

    def __init__(
        self, message: str, code: str = Code.OTHER, http_status: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.http_status = http_status

    @classmethod
    def of(cls, error: LaunchError) -> "CodedError":
        """Return the error itself, or a copy with the code that its sentence suggests."""
        if isinstance(error, CodedError):
            return error
        return cls(str(error), code_in(str(error)) or Code.OTHER)

    @property
    def fields(self) -> dict[str, Any]:
        """The error as the fields of a sample or a launch."""
        return {"error": str(self), "error_code": self.code, "http_status": self.http_status}


def code_of_status(http_status: int) -> Code:
    """Return the code of a request that was answered with this HTTP status and not with 200."""
    is_server_error = http_status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return _BY_HTTP_STATUS.get(
        http_status, Code.SERVER_ERROR if is_server_error else Code.BAD_REQUEST
    )


def status_in(sentence: str | None) -> int | None:
    """Return the HTTP status that the sentence of an error without a code names."""
    match = sentence and re.search(r"\bHTTP (\d{3})\b", sentence)
    return int(match[1]) if match else None


def code_in(sentence: str | None) -> str | None:
    """Return the code of an error that was recorded without one."""
    if not sentence:
        return None
    for code, pattern in _STORED_SENTENCES.items():
        if re.match(pattern, sentence):
            return code.value
    http_status = status_in(sentence) if sentence.startswith("HTTP") else None
    return (code_of_status(http_status) if http_status else Code.OTHER).value


def code_of_cell(status: str | None, sentence: str | None) -> str | None:
    """Return the code of a cell whose reason was recorded without one."""
    if status == "skipped":
        is_too_large = LARGER_THAN_THE_GPU in (sentence or "")
        return (Code.TOO_LARGE if is_too_large else Code.UNSUPPORTED).value
    return Code.CHECK_FAILED.value if status == "invalid" else code_in(sentence)
