"""Looking up releases with GitHub's REST API, and fetching their archives by hash.

The API is described at https://docs.github.com/en/rest/releases/releases.
"""

import logging
import os
import re
import sys
import tarfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, cast
from urllib.parse import urlsplit

import requests
from pydantic import Field, TypeAdapter, ValidationError

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import sha256_of, sha256_of_file, write_whole
from benchlock.base.pydantic_models import Record
from benchlock.base.units import size_text
from benchlock.cache import cache
from benchlock.models import download
from benchlock.recipes.origin import Asset

log = logging.getLogger(__name__)
# These are short, since a run with no network is to fall back on another engine at once.
TIMEOUT_S = (3, 10)


class UnreachableError(MissingRequirementError):
    """GitHub gave no answer that can be used, though it may later."""


class NoSuchReleaseError(BadInputError):
    """The repository has no such release."""


class ListedAsset(Record):
    """A file of a release, as the API lists it."""

    name: str
    size: int
    browser_download_url: str
    digest: str | None = None
    """The hash as sha256:HEX. Files from before June 2025 have none."""
    state: str = "uploaded"

    def text(self) -> str:
        """Download a small text file."""
        return _remembered(self.browser_download_url, {}, str)[0]


class ListedRelease(Record):
    """A release, as the API lists it."""

    tag_name: str
    target_commitish: str = ""
    draft: bool = False
    assets: list[ListedAsset] = Field(default_factory=list)
    is_stale: bool = False
    """True if GitHub did not answer, so that this is its last answer."""

    @property
    def files(self) -> dict[str, ListedAsset]:
        return {asset.name: asset for asset in self.assets if asset.state == "uploaded"}

    @property
    def commit(self) -> str | None:
        """The release's commit, unless it was made from a branch's name."""
        is_hash = re.fullmatch(r"[0-9a-f]{40}", self.target_commitish)
        return self.target_commitish if is_hash else None

    def sha256(self, name: str) -> str | None:
        """Return the hash that upstream publishes for a file, in the API or in a list of sums."""
        if digest := re.fullmatch(r"sha256:([0-9a-f]{64})", self.files[name].digest or ""):
            return digest[1]
        sums = self.files["sha256sum.txt"].text() if "sha256sum.txt" in self.files else ""
        line = re.search(rf"^([0-9a-f]{{64}}) [ *](?:\./)?{re.escape(name)}\s*$", sums, re.M)
        return line[1] if line else None


def api_url() -> str:
    return (os.environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")


def releases(repository: str, route: str) -> list[ListedRelease]:
    """Return the published releases at a route such as /latest, /tags/TAG or ?per_page=10."""
    headers = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
    if token := os.environ.get("GITHUB_TOKEN", "").strip():
        headers["Authorization"] = f"Bearer {token}"
    parse = TypeAdapter[list[ListedRelease] | ListedRelease](list[ListedRelease] | ListedRelease)
    url = f"{api_url()}/repos/{repository}/releases{route}"
    text, is_stale = _remembered(url, headers, parse.validate_json)
    answer = parse.validate_json(text)
    listed = answer if isinstance(answer, list) else [answer]
    return [one.model_copy(update={"is_stale": is_stale}) for one in listed if not one.draft]


def _remembered(
    url: str, headers: dict[str, str], validate: Callable[[str], object]
) -> tuple[str, bool]:
    """Return the text at a URL and whether it is stale. An old answer serves while offline."""
    note = cache.note("releases", sha256_of(url))
    try:
        text = _get(url, headers, validate)
    except UnreachableError as error:
        if not note.exists():
            raise
        log.info("%s Its last answer is used.", str(error).partition(". ")[0] + ".")
        return note.read_text(encoding="utf-8"), True
    write_whole(note, text)
    return text, False


def _get(url: str, headers: dict[str, str], validate: Callable[[str], object]) -> str:
    host = urlsplit(url).netloc.rpartition("@")[2]
    advice = "Check the network, or choose another --engine."
    try:
        response = requests.get(url, headers=headers, timeout=TIMEOUT_S)
    except requests.RequestException as error:
        raise UnreachableError(f"{host} cannot be reached. {advice}") from error
    status = response.status_code
    is_spent = response.headers.get("X-RateLimit-Remaining") == "0"
    if status == 429 or (status == 403 and (is_spent or "Retry-After" in response.headers)):
        reset = response.headers.get("X-RateLimit-Reset", "")
        until = ""
        if is_spent and reset.isdecimal():
            until = time.strftime(" until %H:%M", time.localtime(int(reset)))
        raise UnreachableError(
            f"{host} has a rate limit, which is reached{until}. Wait, or set $GITHUB_TOKEN."
        )
    if status == 401:
        raise UnreachableError(f"{host} rejects the token. Check $GITHUB_TOKEN, or unset it.")
    if status == 404:
        raise NoSuchReleaseError(f"{host} has no such release.")
    if not response.ok:
        raise UnreachableError(f"{host} answered HTTP {status}. {advice}")
    try:
        validate(response.text)
    except ValidationError as error:
        raise UnreachableError(f"{host} did not answer as GitHub's API does. {advice}") from error
    return response.text


def archive_path(asset: Asset) -> Path:
    return cache.root() / "archives" / f"{asset.sha256[:12]}-{asset.name}"


def fetch(asset: Asset, url: str) -> Path:
    """Download an archive, or the rest of it. One whose hash is wrong is deleted unopened."""
    cache.tool_folder("archives")
    path = archive_path(asset)
    log.info("Downloading %s (%s)", asset.name, size_text(asset.size))
    try:
        download.download(url, {}, path, asset.size)
    except BadInputError as error:
        raise MissingRequirementError(
            f"{asset.name} is listed, but its server refuses to send it. Try another release."
        ) from error
    if (actual := sha256_of_file(path)) != asset.sha256:
        path.unlink()
        raise MissingRequirementError(
            f"{asset.name} has the SHA-256 {actual}, but upstream lists {asset.sha256}. It was "
            "deleted, and nothing of it was run. Repeat the command; if this happens again, "
            "something between you and GitHub changes the file."
        )
    return path


def unpack(archive: Path, folder: Path) -> None:
    """Unpack a zip or tar archive whose hash has been checked."""
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                for member in zipped.infolist():
                    Path(zipped.extract(member, folder)).chmod(0o755)
            return
        stream = _open_zstd(archive) if archive.suffix == ".zst" else archive.open("rb")
        with stream, tarfile.open(fileobj=stream, mode="r|*") as tar:
            # Python has this filter from 3.11.4 on.
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        archive.unlink()
        raise MissingRequirementError(
            f"{archive.name} cannot be unpacked: {error}. Try another release."
        ) from error


def _open_zstd(archive: Path) -> IO[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return cast("IO[bytes]", zstd.open(archive))
