"""Remove the colour codes that programs print even into a pipe or a file."""

import re


def without_escapes(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
