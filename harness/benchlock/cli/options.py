"""Options that several commands share."""

import re
from collections.abc import Iterable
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


def counts_of(key: str, texts: Iterable[str]) -> list[int]:
    """Return the whole numbers in the lists that an option was given. 4k means 4096."""
    counts = []
    for text in texts:
        items = text.strip("[]() ").replace(",", " ").split()
        # A leading zero, as in 1,024, shows that the comma was not meant to make a list.
        matches = [re.fullmatch(r"(?i)(0|[1-9]\d{0,8})(k?)", item) for item in items]
        if not items or not all(matches):
            raise BadInputError(
                f"--{key.replace('_', '-')} {text}: expected whole numbers with commas between "
                "them, such as 1,512,4k."
            )
        counts += [int(match[1]) * (1024 if match[2] else 1) for match in matches if match]
    return list(dict.fromkeys(counts))
