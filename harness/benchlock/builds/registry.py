"""Asks an image's registry for its digest, and how much a pull would download."""

import hashlib
import logging
from functools import cache
from urllib.parse import urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import requests
from docker.auth import INDEX_NAME, INDEX_URL, resolve_repository_name
from docker.errors import InvalidRepository
from docker.utils import parse_repository_tag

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
