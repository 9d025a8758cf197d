"""Read TOML within the size limits, and name the likely cause if it is not valid."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.base.files import TOO_DEEP, read_text

# tomllib's time and memory grow with the square of a dotted key's length.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[{{,\[])[ \t]*+(?:{_KEY_PART}){{{limits.NESTING}}}")


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, and raise ValueError if it is invalid or nested too deeply."""
    with suppress(RecursionError):
        if not _DEEP_KEY.search(text) and _depth(data := tomllib.loads(text)) <= limits.NESTING:
            return data
    raise ValueError(TOO_DEEP)


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return parse_toml(text)
    except ValueError as error:
        raise BadInputError(f"{path}: not valid TOML: {error}. {_cause(text, error)}") from error


def _cause(text: str, error: ValueError) -> str:
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    causes = {
        "[\u201c\u201d\u2018\u2019]": "It has curly quotes; type straight ones.",
        "[\xa0\u200b\u202f\ufeff]": "It has a no-break or invisible space; type it again.",
        "^```": "That is a Markdown fence; remove it and the closing one.",
        "\0": "It is UTF-16 without a byte order mark; save it as UTF-8.",
        "\r(?!$)": "Its lines end in a bare CR; save it with LF or CRLF.",
        r'"[^"]*\\': "In double quotes a backslash is special; write a path with /.",
        r"= *(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    }
    return next((cause for sign, cause in causes.items() if re.search(sign, line)), "Fix it.")
