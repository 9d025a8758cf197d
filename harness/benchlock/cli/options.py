"""Options that several commands share."""

import logging
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

log = logging.getLogger(__name__)
KEY_HELP = "Sign with this private key, or the .pub of one in your agent."
Verbose = Annotated[bool, Option("--verbose", help="Show build output, and tracebacks.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Engines = Annotated[list[str] | None, Option(metavar="KIND", help="Default: llama.cpp and ollama.")]
ImageName = Annotated[str, Argument(metavar="IMAGE", help="One of images/, or a card.")]
ModelsDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        envvar="BENCHLOCK_MODELS_DIR",
        help="Where downloaded and converted models are kept.",
    ),
]


def suggest(*words: str | Path) -> None:
    """The next command to type. Under nox, benchlock itself is not on the path."""
    program = os.environ.get("BENCHLOCK_CALLED_AS", "benchlock")
    here = Path.cwd()
    near = (
        w.relative_to(here) if isinstance(w, Path) and w.is_relative_to(here) else w for w in words
    )
    log.info("Next: %s %s", program, shlex.join(map(str, near)))
