"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from benchlock.base.errors import BadInputError

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)(h|m|s)(?:ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?"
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


def seconds_of(text: str) -> float:
    plain = "".join(text.lower().split())
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, plain))
    if not re.fullmatch(f"(?:{_PART})+", plain) or not 0 < seconds < 1e9:
        raise BadInputError(
            f"--budget {text}: expected a time with its unit, such as 20m or 1h30m."
        )
    return seconds
