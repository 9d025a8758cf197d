"""A bundle's list of hashes, in the format that `sha256sum -c` reads."""

import hashlib
import re
from collections.abc import Mapping

from benchlock.bundle.archive import FlawError

SUMS = "SHA256SUMS"
SIGNATURE = "SHA256SUMS.sig"


def text_for(members: Mapping[str, bytes]) -> bytes:
    lines = (f"{hashlib.sha256(members[n]).hexdigest()}  {n}\n" for n in sorted(members))
    return "".join(lines).encode()


def _listed(members: Mapping[str, bytes]) -> list[tuple[str, str]]:
    if SUMS not in members:
        raise FlawError(f"it has no {SUMS}")
    listed = []
    for number, line in enumerate(members[SUMS].decode(errors="replace").splitlines(), 1):
        if not (match := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(.+)", line)):
            raise FlawError(f"line {number} of {SUMS} is not a hash and a file name")
        listed.append((match[2], match[1]))
    return listed


def check_hashes(members: Mapping[str, bytes]) -> str:
    listed = _listed(members)
    for name, sha256 in listed:
        if name not in members:
            raise FlawError(f"{name} is listed, but was removed")
        if hashlib.sha256(members[name]).hexdigest() != sha256:
            raise FlawError(f"{name} was changed")
    return f"{len(listed)} files have their listed hashes"


def check_nothing_unlisted(members: Mapping[str, bytes]) -> str:
    """Check that no file was added to the bundle, which `sha256sum -c` would not notice."""
    if unlisted := members.keys() - dict(_listed(members)).keys() - {SUMS, SIGNATURE}:
        raise FlawError(f"{min(unlisted)} was added: it is not in {SUMS}")
    return "every file is listed"
