"""The errors, their exit codes, and the advice with which their messages end."""

import errno
import logging
import os
import shlex
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from benchlock.base import allowances
from benchlock.base.units import size_text

log = logging.getLogger(__name__)
NOT_GOOD = 1
BUG = 70
INTERRUPTED = 130
# This maps other tools' names for a setting to benchlock's key.
_OTHER_NAMES = {"steps": "repeats", "warmup_steps": "warmup", "ngl": "gpu_layers"}


class BenchlockError(Exception):
    """An error that is shown as one message, and that sets the program's exit code."""

    exit_code = BUG


class BadInputError(BenchlockError):
    """The user can fix this error by changing an argument or a file."""

    exit_code = 2


class OwnBuildError(BadInputError):
    """An engine that the user supplies does not build, or its program is not there."""


class MissingRequirementError(BenchlockError):
    """The machine or this release of benchlock lacks something that the command needs."""

    exit_code = 3


class StepError(MissingRequirementError):
    """A build step's program ended with an error."""


class CompileError(StepError):
    """llama.cpp does not compile."""


class NotTrustedError(BenchlockError):
    """A bundle is not trusted, so benchlock will not act on it."""

    exit_code = NOT_GOOD


class LaunchError(Exception):
    """An engine failed. The launch is recorded with this error, and the run goes on."""


def explain(error: OSError | MemoryError) -> BenchlockError:
    """Return the error to show for a failed file operation, or for a lack of memory."""
    if isinstance(error, MemoryError):
        limit = min(allowances.memory(), default=None)
        at = f" at the limit of {limit.name}, {size_text(limit.size)}" if limit else ""
        return MissingRequirementError(
            f"benchlock ran out of memory{at}. Give it more and repeat the command; "
            "add --resume if the run had begun."
        )
    where = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return MissingRequirementError(
            f"{where}the disk is full. Free some space and repeat the command; "
            "add --resume if the run had begun."
        )
    return MissingRequirementError(f"{where}{error.strerror or error}.")


def ending_of(error: BaseException) -> tuple[int, str]:
    """Return the exit code and the message to pass to the process that waits for this one."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "The process was interrupted."
    known = explain(error) if isinstance(error, OSError | MemoryError) else error
    if isinstance(known, BenchlockError):
        return known.exit_code, str(known)
    return BUG, "".join(traceback.format_exception(error))


def error_for(exit_code: int, message: str) -> BenchlockError:
    kinds = {kind.exit_code: kind for kind in (BadInputError, NotTrustedError, BenchlockError)}
    return kinds.get(exit_code, MissingRequirementError)(message)


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known word, or else lists them all."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if _OTHER_NAMES.get(word) in choices:
        word = _OTHER_NAMES[word]
    if close := get_close_matches(word.lower(), choices, n=1):
        return f'Did you mean "{choices[close[0]]}"?'
    return f"Known: {', '.join(choices.values())}." if choices else "None is defined."


def command_line(*words: str | Path) -> str:
    """Return a benchlock command as this user types it. Under nox, benchlock is not on PATH."""
    here = Path.cwd()
    shortened = (
        word.relative_to(here) if isinstance(word, Path) and word.is_relative_to(here) else word
        for word in words
    )
    return f"{os.environ.get('BENCHLOCK_CALLED_AS', 'benchlock')} {shlex.join(map(str, shortened))}"


def suggest(*words: str | Path) -> None:
    """Tell the user the command to type next."""
    log.info("Next: %s", command_line(*words))
