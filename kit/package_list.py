"""The Python packages that another machine has, from a list in whatever form it was saved."""

import re
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from benchlock.base.files import read_text

Listed = dict[str, Version | None]
# These make up most of a kit's size. The kit checks their versions before it starts.
TAKEN_ON_TRUST = {"numpy", "scipy"}
# This matches comments, and what pip writes to stderr.
_NOISE = re.compile(r"#.*|^\s*(\[notice]|WARNING|DEPRECATION|ERROR).*", re.MULTILINE)
_BETWEEN = re.compile(r"""[\s,;:|=<>~"'`()\[\]{}]+""")
_JSON_KEYS = {"name", "version"}


def parse(text: str) -> Listed:
    """Read each word as a package's name, or as the version of the name before it."""
    listed: Listed = {}
    name = None
    for word in _BETWEEN.split(_NOISE.sub("", text)):
        if not word or word in _JSON_KEYS:
            continue
        if word[0].isalpha():
            name = canonicalize_name(word.rstrip("."))
            listed.setdefault(name, None)
            continue
        # A number without a dot is the row's number in a numbered list.
        if name and "." in word.rstrip("."):
            with suppress(InvalidVersion):
                listed[name] = Version(word.rstrip("."))
        name = None
    return listed


def read(given: str) -> Listed:
    """Read the packages from a file, or from `given` itself if that is a list of names."""
    is_path = re.search(r"/|\.(txt|csv|json|list|log)$", given) or Path(given[:255]).is_file()
    return parse(read_text(Path(given).expanduser()) if is_path else given)


def meets(listed: Listed, wanted: Requirement) -> bool:
    """Return whether the machine surely has the package. One with no version may be too old."""
    name = canonicalize_name(wanted.name)
    if name not in listed:
        return False
    if (version := listed[name]) is None:
        return not wanted.specifier or name in TAKEN_ON_TRUST
    return wanted.specifier.contains(version, prereleases=True)
