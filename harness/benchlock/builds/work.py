"""Describes the downloads and compiles that a run still needs, to announce them first."""

import hashlib
import logging
import math
from functools import cache
from typing import Literal
from urllib.parse import urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import requests
from docker.auth import INDEX_NAME, INDEX_URL, resolve_repository_name
from docker.errors import InvalidRepository
from docker.utils import parse_repository_tag

from benchlock.base import system
from benchlock.base.units import size_text
from benchlock.base.validation import Record
from benchlock.recipes.build_inputs import pins

log = logging.getLogger(__name__)
TIMEOUT_S = 5
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def _manifests_url(repository: str) -> str:
    host, name = resolve_repository_name(repository)
    if host == INDEX_NAME:
        host = urlsplit(INDEX_URL).netloc
        name = name if "/" in name else f"library/{name}"
    # Like Docker, assume that a registry on loopback has no TLS.
    scheme = "http" if host.partition(":")[0] in ("localhost", "127.0.0.1") else "https"
    return f"{scheme}://{host}/v2/{name}/manifests"


def _manifest(session: requests.Session, url: str) -> requests.Response:
    session.headers["Accept"] = ", ".join(MANIFEST_TYPES)
    answer = session.get(url, timeout=TIMEOUT_S)
    scheme, _, challenge = answer.headers.get("WWW-Authenticate", "").partition(" ")
    if scheme == "Bearer":
        # Even a public image takes a token: https://distribution.github.io/distribution/spec/auth/token/
        query = parse_keqv_list(parse_http_list(challenge))
        token = session.get(query.pop("realm"), params=query, timeout=TIMEOUT_S).json()
        session.headers["Authorization"] = f"Bearer {token['token']}"
        answer = session.get(url, timeout=TIMEOUT_S)
    answer.raise_for_status()
    return answer


def digest_of(reference: str) -> str | None:
    """Return the digest that a tag stands for now, or None if the registry does not say."""
    repository, tag = parse_repository_tag(reference)
    try:
        with requests.Session() as session:
            answer = _manifest(session, f"{_manifests_url(repository)}/{tag or 'latest'}")
    except (requests.RequestException, InvalidRepository, KeyError) as error:
        log.debug("No digest for %s: %s", reference, error)
        return None
    return f"sha256:{hashlib.sha256(answer.content).hexdigest()}"


@cache
def download_bytes(reference: str) -> int | None:
    """Return the size of the compressed x86-64 layers, or None if the registry does not say."""
    tagged, _, digest = reference.partition("@")
    repository, tag = parse_repository_tag(tagged)
    try:
        with requests.Session() as session:
            url = _manifests_url(repository)
            manifest = _manifest(session, f"{url}/{digest or tag or 'latest'}").json()
            for variant in manifest.get("manifests", ()):
                if variant["platform"]["architecture"] == "amd64":
                    manifest = _manifest(session, f"{url}/{variant['digest']}").json()
                    break
            return sum(int(layer["size"]) for layer in manifest["layers"])
    except (requests.RequestException, InvalidRepository, KeyError) as error:
        log.debug("No size for %s: %s", reference, error)
        return None


# These are rough minutes on one core of a server of 2021. CUDA ranges from 40 for Pascal to over
# 100 for Ampere. The times for the crates and for FlashAttention are guesses.
CORE_MINUTES = {"cpu": 35, "cuda": 80, "hip": 70, "vulkan": 20, "apr": 90, "realizar": 20}
CORE_MINUTES |= {"flash_attention_2": 180, "flash_attention_3": 180}
# A package needs room for its download, and about three times as much once unpacked.
UNPACKED = 4
# This is the size of the source package. A fetch from the repository is smaller.
LLAMA_CPP_SOURCE_BYTES = 80_000_000


class Work(Record):
    """One download, pull, compile or conversion, with its size or time if that is known."""

    kind: Literal["download", "pull", "compile", "convert"]
    what: str
    bytes: int | None = None
    minutes: int | None = None
    reported_bytes: int | None = None
    """An image's size on the disk as its users report it, if its registry gave no size."""

    @property
    def disk_bytes(self) -> int:
        """The disk space that it needs once unpacked. An image's engine is also copied out."""
        return UNPACKED * (self.bytes or 0) or 2 * (self.reported_bytes or 0)

    def __str__(self) -> str:
        if self.kind == "compile":
            return f"compile {self.what}: about {self.minutes} min on this machine's cores, once"
        if self.kind == "convert":
            return f"convert {self.what}"
        size = "its registry did not give its size"
        if self.bytes is not None:
            size = size_text(self.bytes)
        elif self.reported_bytes:
            size = f"about {size_text(self.reported_bytes)} on the disk, as its users report"
        return f"{self.kind} {self.what}: {size}"


def compiling(part: str) -> Work:
    """Describe the compile of a llama.cpp backend, a crate's engine or a layer of PyTorch."""
    minutes = math.ceil(CORE_MINUTES[part] / len(system.usable_cpus()))
    what = part if part in pins().crates | pins().flash_attention else f"llama.cpp for {part}"
    return Work(kind="compile", what=what, minutes=minutes)


def pulling(reference: str) -> Work:
    size = download_bytes(reference)
    pin = next((pin for pin in pins().images.values() if pin.reference == reference), None)
    reported = round(pin.reported_gb * 1e9) if pin and pin.reported_gb and not size else None
    return Work(kind="pull", what=reference.partition("@")[0], bytes=size, reported_bytes=reported)


def downloading(what: str, size: int) -> Work:
    return Work(kind="download", what=what, bytes=size)


SOURCE = downloading("llama.cpp's source", LLAMA_CPP_SOURCE_BYTES)
