"""Packing and unpacking a bundle's tar.gz, in memory, so that no member can reach the disk."""

import codecs
import gzip
import io
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zlib_ng import gzip_ng, zlib_ng

from benchlock.base.errors import BadInputError
from benchlock.base.limits import BUNDLE_BYTES, BUNDLE_MEMBERS
from benchlock.base.units import MIB, size_text

# No part of a member's name may start with a dot, which also rules out "..".
_PLAIN_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)

_GZIP = b"\x1f\x8b"
_ERRORS: Any = (gzip_ng.BadGzipFile, zlib_ng.error, tarfile.TarError, ValueError, RecursionError)
# A failed download often leaves one of these in place of the bundle. Each key matches its start.
_OTHER_FILES = {
    rb"\s*<": "an HTML page, such as an error or a login",
    rb"version \S+git-lfs": "a Git LFS pointer",
    rb"PK\x03\x04": "a zip file",
}

Members = dict[str, bytes]


class FlawError(Exception):
    """The bundle was changed after it was made, or is malformed. The message says how."""


class DamageError(FlawError):
    """The file is not the whole bundle, as after a download that went wrong."""


def describe_excess(size: int, count: int) -> str | None:
    """Describe how a bundle of this size would pass the limits, or return None if it fits."""
    if size <= BUNDLE_BYTES and count <= BUNDLE_MEMBERS:
        return None
    return (
        f"the bundle would have {size_text(size)} in {count:,} files, and the limit is "
        f"{size_text(BUNDLE_BYTES)} in {BUNDLE_MEMBERS:,}"
    )


def packed(members: Mapping[str, bytes]) -> bytes:
    """Return a tar.gz of the members, whose bytes do not depend on who packs it or when."""
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in sorted(members.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    if too_much := describe_excess(plain.tell(), len(members)):
        raise BadInputError(f"The run is too large: {too_much}. Split it with --only.")
    zipped = io.BytesIO()
    with gzip.GzipFile(fileobj=zipped, mode="wb", mtime=0) as file:
        file.write(plain.getbuffer())
    return zipped.getvalue()


def _read_block(path: Path, offset: int = 0) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, offset))
        return file.read(tarfile.BLOCKSIZE)


def is_bundle(path: Path) -> bool:
    """Return whether the file has the name or the first bytes of a bundle, valid or not."""
    is_named = path.name.lower().endswith((".tar.gz", ".tgz", ".tar"))
    return path.is_file() and (is_named or _read_block(path).startswith(_GZIP))


def _describe_other_file(start: bytes) -> str:
    """Say what a download left in place of a bundle, from the file's first bytes."""
    if start[257:262] == b"ustar":
        return "it is a plain tar, as some browsers leave it; pack it again with gzip"
    text = start.removeprefix(codecs.BOM_UTF8)
    matches = (name for pattern, name in _OTHER_FILES.items() if re.match(pattern, text))
    return f"it is {next(matches, 'no whole tar.gz')}; download the bundle itself"


def unpacked(path: Path) -> Members:
    """Return a bundle's files by name, or raise FlawError if the archive is unsafe or damaged."""
    if not path.is_file():
        raise BadInputError(f"{path} is not a file. Name a bundle, which `benchlock sign` makes.")
    size = path.stat().st_size
    start = _read_block(path)
    cut = DamageError(f"the download is truncated, cut off at {size:,} bytes; download it again")
    if _GZIP.startswith(start):
        raise cut
    if not start.startswith(_GZIP):
        raise DamageError(_describe_other_file(start))
    try:
        return _read_members(_decompress(path))
    except EOFError as error:
        raise cut from error
    except _ERRORS as error:
        # Some downloaders first fill the file with zeros. A complete gzip file ends in its length.
        if _read_block(path, size - 8) == bytes(8):
            raise DamageError(
                "the download is truncated, and ends in zeros; download it again"
            ) from error
        raise FlawError(f"it is no whole tar.gz ({error}); download it again") from error


def _decompress(path: Path) -> bytes:
    """Decompress a bundle, measuring it first so that an oversized one takes no memory."""
    # zlib-ng is several times as fast as zlib.
    with gzip_ng.GzipNGFile(path) as file:  # type: ignore[no-untyped-call]
        while file.read(MIB):
            if file.tell() > BUNDLE_BYTES:
                raise FlawError(f"it unpacks past the limit of {size_text(BUNDLE_BYTES)}")
        size = file.tell()
        file.rewind()
        return file.read(size)


def _read_members(data: bytes) -> Members:
    members: Members = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for count, member in enumerate(archive):
            name = member.name.removeprefix("./")
            if count >= BUNDLE_MEMBERS:
                raise FlawError(f"it has more than the limit of {BUNDLE_MEMBERS} members")
            if not _PLAIN_NAME.fullmatch(name) and not (member.isdir() and name == "."):
                raise FlawError(f"the path {name[:100]} leaves the folder, or is not a plain name")
            if member.isdir():
                continue
            if not member.isfile() or member.issparse():
                raise FlawError(f"{name} is a link, or is otherwise not a regular file")
            if name in members:
                raise FlawError(f"{name} is in the archive twice")
            members[name] = data[member.offset_data : member.offset_data + member.size]
        # The tar program may unpack data beyond the point where Python's reader stops.
        if data[archive.offset :].strip(b"\0"):
            raise FlawError("there is more after the archive's last member")
    return members
