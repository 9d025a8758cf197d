"""Commands that benchlock advises the user to type."""

import logging
import os
import shlex
from pathlib import Path

log = logging.getLogger(__name__)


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
