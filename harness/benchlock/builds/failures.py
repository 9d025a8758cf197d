"""Tells a commit that does not build from a machine that could not build just then."""

import logging
import re
import time
from collections.abc import Callable

from benchlock.base.errors import (
    BadInputError,
    CompileError,
    MissingRequirementError,
    OwnBuildError,
)
from benchlock.cache import cache

log = logging.getLogger(__name__)
# These are the words of the C library, compilers, curl, git, pip, cargo and npm.
_MACHINE_FAULT = re.compile(
    r"no space left|disk quota exceeded|disk is full|read-only file system|input/output error"
    r"|too many open files|cannot allocate memory|out of memory|memory exhausted"
    r"|resource temporarily unavailable|\bkilled\b|SIGKILL|SIGTERM|signal:? (9|15)\b|error 137\b"
    r"|(could not|couldn't|unable to) resolve (host|proxy)|temporary failure in name resolution"
    r"|name or service not known|network (is unreachable|error|failure)|no route to host"
    r"|connection (refused|reset|timed out)|(operation|read) timed out|(failed to|couldn't) connect"
    r"|\b(ENOSPC|ETIMEDOUT|ECONNRESET|ECONNREFUSED|ENOTFOUND|EAI_AGAIN)\b"
    r"|(returned error:|http( error)?) (429|50[234])|service unavailable|too many requests",
    re.IGNORECASE,
)
# Compilers quote source lines after a line number and a bar, and source can hold any words.
_QUOTED_SOURCE = re.compile(r"[\s|]*\d+ +\| ")
RETRY_PAUSE_S = 2
LONGEST_REASON = 200


def is_machine_fault(line: str) -> bool:
    """Tell whether a line of a build's output reports a full disk, a kill or a network error."""
    return bool(_MACHINE_FAULT.search(line)) and not _QUOTED_SOURCE.match(line)


def _output_lines(message: str) -> list[str]:
    """Return the build's own lines in an error message, or else the message without its place."""
    heading, *output = message.split("\n  | ")
    return output or [re.sub(r"^.*, engines\.[^:]+: ", "", heading)]


def _machine_fault(error: Exception) -> str | None:
    if cache.free_bytes(cache.root()) < cache.SPARE_BYTES:
        return f"the disk that holds {cache.root()} is full"
    return next(filter(is_machine_fault, _output_lines(str(error))), None)


def lasting_error(build: Callable[[], None], build_known_good: Callable[[], None]) -> str | None:
    """Build a commit, and return the error message if the commit itself is at fault.

    That takes two failures, with a build of a commit that is known to work between them. If the
    machine is at fault, this raises MissingRequirementError, so that nothing is concluded.
    """
    try:
        build()
    except (CompileError, OwnBuildError) as error:
        log.info("The build failed. It is tried again, in case the cause has passed.")
        if _machine_fault(error):
            time.sleep(RETRY_PAUSE_S)
    else:
        return None
    advice = "Fix that, and repeat the command with --resume."
    try:
        build_known_good()
    except (CompileError, OwnBuildError) as error:
        raise MissingRequirementError(
            f"A commit that was built earlier now fails too, so the machine is at fault. {advice}"
            f"\n{error}"
        ) from error
    try:
        build()
    except (CompileError, OwnBuildError) as error:
        if fault := _machine_fault(error):
            raise MissingRequirementError(
                f"The build failed because of this machine or its network: {fault.strip()}\n"
                f"{advice} If this commit can never be built, choose ends that leave it out."
            ) from error
        return str(error)
    return None


def build_end(build: Callable[[], None]) -> None:
    """Build one end of a range, which cannot be skipped. A failure is tried once more."""
    if message := lasting_error(build, lambda: None):
        raise BadInputError(f"Both ends must build. {message}")


def first_error(message: str) -> str:
    """Return the line of a failed build that best names the cause. Redact the message first."""
    lines = _output_lines(message)
    line = next((line for line in lines if re.search(r"error\b", line)), lines[-1])
    return line.strip()[:LONGEST_REASON]
