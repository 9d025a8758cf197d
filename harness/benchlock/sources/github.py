"""Looks up upstream's releases on GitHub, and chooses, downloads and unpacks their archives.

The API is described at https://docs.github.com/en/rest/releases/releases. The archives' names and
needs are from the release workflows of llama.cpp and Ollama, and from llama.cpp's
ggml/src/ggml-cuda/CMakeLists.txt at the pinned commit.
"""

import ctypes.util
import logging
import os
import platform
import re
import sys
import tarfile
import time
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import urlsplit

from pydantic import Field, TypeAdapter, ValidationError

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import sha256_of, sha256_of_file, write_atomically
from benchlock.base.units import size_text
from benchlock.base.validation import Record
from benchlock.hardware.target import Target
from benchlock.recipes.build_inputs import PrebuiltPin
from benchlock.recipes.catalog import Backend
from benchlock.recipes.stack import Asset
from benchlock.sources import pinned

log = logging.getLogger(__name__)
# These timeouts are short, since a run with no network is to fall back on another engine at once.
_TIMEOUT_S = (3, 10)
# These are the versions of glibc in the Ubuntu 22.04 and 24.04 on which upstream builds.
_GLIBC_22_04 = (2, 35)
_GLIBC_24_04 = (2, 39)
_ROCM_VERSION_FILE = Path("/opt/rocm/.info/version")
_ROCM_ARCHITECTURES = re.compile(r"gfx(90[8a]|942|950|101[0-2]|103[0-6]|110[0-3]|115[0-2]|120[01])")
# A driver compiles PTX only if it is as new as the toolkit. These pairs, and the two drivers below,
# were checked against a third party's copy of the table in NVIDIA's CUDA release notes.
_DRIVER_OF_TOOLKIT = {(12, 4): 550, (12, 6): 560, (12, 8): 570, (12, 9): 575, (13, 0): 580}
# Upstream's build for each major version of CUDA has this machine code and PTX.
_CUDA_BUILDS: dict[int, dict[str, Any]] = {
    12: {"machine_code": ["86", "89", "120"], "driver": 550, "ptx": "50"},
    13: {"machine_code": ["86", "89", "103", "120", "121"], "driver": 580, "ptx": "75"},
}


class UnreachableError(MissingRequirementError):
    """GitHub gave no usable answer, though it may do so later."""


class NoSuchReleaseError(BadInputError):
    """The repository has no such release."""


class NoSuitableAssetError(MissingRequirementError):
    """A release has no archive for this machine. The message is a clause that says why."""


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
        return _get_or_recall(self.browser_download_url, {}, str)[0]


class ListedRelease(Record):
    """A release, as the API lists it."""

    tag_name: str
    target_commitish: str = ""
    draft: bool = False
    assets: list[ListedAsset] = Field(default_factory=list)
    is_stale: bool = False
    """True if GitHub did not answer, so that this comes from the cache."""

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
    text, is_stale = _get_or_recall(url, headers, parse.validate_json)
    answer = parse.validate_json(text)
    listed = answer if isinstance(answer, list) else [answer]
    return [one.model_copy(update={"is_stale": is_stale}) for one in listed if not one.draft]


def _get_or_recall(
    url: str, headers: dict[str, str], validate: Callable[[str], object]
) -> tuple[str, bool]:
    """Return the text at a URL and whether it is stale. An old answer serves while offline."""
    note = cache.note("releases", sha256_of(url))
    try:
        text = _get(url, headers, validate)
    except UnreachableError as error:
        if not note.exists():
            raise
        log.info("Using the release information in the cache, since %s.", str(error).split(". ")[0])
        return note.read_text(encoding="utf-8"), True
    write_atomically(note, text)
    return text, False


def _get(url: str, headers: dict[str, str], validate: Callable[[str], object]) -> str:
    import requests

    host = urlsplit(url).netloc.rpartition("@")[2]
    advice = "Check the network, or choose another --engine."
    try:
        response = requests.get(url, headers=headers, timeout=_TIMEOUT_S)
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
    from benchlock.models import download  # It loads requests, which most runs do not need.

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


@dataclass(frozen=True)
class Choice:
    """The archives that make one build, and what that build needs."""

    names: tuple[str, ...]
    backend: Backend
    glibc: tuple[int, int] = (0, 0)
    libraries: tuple[str, ...] = ()
    """The system's libraries that it needs, by the names that the linker knows."""
    needs_ptx: bool = False
    needs_rocm: bool = False

    def host_lacks(self) -> str | None:
        """Return what this machine's own system lacks to run the build, if anything."""
        name, version = platform.libc_ver()
        numbers = tuple(map(int, re.findall(r"\d+", version)))
        if name != "glibc" or numbers < self.glibc:
            has = f"{name} {version}" if name else "another C library"
            needs = "glibc {}.{}".format(*self.glibc) if any(self.glibc) else "glibc"
            return f"it needs {needs}, and this machine has {has}"
        missing = [name for name in self.libraries if not ctypes.util.find_library(name)]
        return f"it needs lib{missing[0]}, which is not installed" if missing else None


def _is_arm() -> bool:
    return platform.machine() == "aarch64"


def choose(kind: str, names: Collection[str], target: Target) -> Choice:
    """Return the best of a release's files for the target."""
    return _ollama(names, target) if kind == "ollama" else _llama_cpp(names, target)


def _ollama(names: Collection[str], target: Target) -> Choice:
    stem = f"ollama-linux-{'arm64' if _is_arm() else 'amd64'}"
    chosen = []
    for part in (stem, *([f"{stem}-rocm"] if target.backend == "hip" else [])):
        if not (matches := [part + end for end in (".tar.zst", ".tgz") if part + end in names]):
            raise NoSuitableAssetError(f"it has no archive {part}")
        chosen.append(matches[0])
    return Choice(tuple(chosen), target.backend)


def _llama_cpp(names: Collection[str], target: Target) -> Choice:
    processor = "arm64" if _is_arm() else "x64"
    pattern = re.compile(rf"llama-b\d+-bin-ubuntu-(?:(.+)-)?{processor}\.(?:tar\.gz|zip)")
    # Where a release has both forms, the sort lets the tar archive replace the zip.
    matches = filter(None, map(pattern.fullmatch, sorted(names, reverse=True)))
    variants = {match[1] or "cpu": match[0] for match in matches}
    if target.backend == "cuda":
        return _cuda(variants, names, target)
    if target.backend == "hip" and (variant := _rocm_variant(variants, target)):
        return Choice((variants[variant],), "hip", _GLIBC_24_04, needs_rocm=True)
    backend: Backend = "cpu" if target.backend == "cpu" else "vulkan"
    if backend not in variants:
        raise NoSuitableAssetError(f"it has no Linux {processor} archive for {backend}")
    glibc = _GLIBC_24_04 if _is_arm() else _GLIBC_22_04
    return Choice((variants[backend],), backend, glibc, ("vulkan",) if backend == "vulkan" else ())


def _rocm_variant(variants: Collection[str], target: Target) -> str | None:
    """Return the ROCm build if this machine has its major version of ROCm, which it leaves out."""
    architectures = (gpu.architecture or "" for gpu in target.hardware.gpus)
    if not _ROCM_VERSION_FILE.exists() or not all(map(_ROCM_ARCHITECTURES.match, architectures)):
        return None
    major = _ROCM_VERSION_FILE.read_text(encoding="utf-8").partition(".")[0]
    return next((variant for variant in variants if variant.startswith(f"rocm-{major}.")), None)


def _cuda(variants: dict[str, str], names: Collection[str], target: Target) -> Choice:
    """Choose a CUDA build: machine code before PTX, then the toolkit with the oldest driver."""
    driver = pinned.oldest_driver(target)
    choices = []
    needed_drivers = []
    for variant, name in sorted(variants.items()):
        match = re.fullmatch(r"cuda-(\d+)\.(\d+)", variant)
        if not match or int(match[1]) not in _CUDA_BUILDS or f"cudart-{name}" not in names:
            continue
        major, minor = map(int, match.groups())
        ptx_driver = _DRIVER_OF_TOOLKIT.get((major, minor), 0)
        build = PrebuiltPin(backend="cuda", ptx_driver=ptx_driver, **_CUDA_BUILDS[major])
        if needed := pinned.needed_driver(build, target):
            needed_drivers.append(needed)
            if driver >= needed:
                needs_ptx = pinned.needs_ptx(build, target)
                archives = name, f"cudart-{name}"
                choices.append(Choice(archives, "cuda", _GLIBC_24_04, needs_ptx=needs_ptx))
    if choices:
        return min(choices, key=lambda choice: choice.needs_ptx)
    if needed_drivers:
        raise NoSuitableAssetError(
            f"its CUDA build needs driver {min(needed_drivers)}, and this card has {driver}"
        )
    raise NoSuitableAssetError(f"it has no Linux CUDA archive for the {target.hardware.title}")
