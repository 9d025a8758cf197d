"""Finds, sizes, pulls or bootstraps the third-party images that builds and engines start from."""

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from benchlock.base import meter
from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import sha256_of_file
from benchlock.base.units import GIB, size_text
from benchlock.builds import steps
from benchlock.builds.docker_engine import DockerEngine, explanation, sdk_errors, short_name
from benchlock.builds.work import Work
from benchlock.recipes.build_inputs import pins
from benchlock.recipes.stack import BOOTSTRAPPED, debian_suite

log = logging.getLogger(__name__)
_REGISTRY_TIMEOUT_S = 5
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
# debootstrap leaves these files of the host in the new root.
_HOST_FILES = ("etc/hostname", "etc/resolv.conf", "var/cache/apt/*", "var/lib/apt/lists/*")


def repository_of(reference: str) -> str:
    """Return an image's name without its tag and its digest."""
    return re.sub(r":[^/:]*$", "", reference.partition("@")[0])


def host_and_path(reference: str) -> tuple[str, str]:
    """Return the host of an image's registry, and the repository's name within that registry."""
    from docker.auth import resolve_repository_name

    return resolve_repository_name(repository_of(reference))


def _fetch_manifest(reference: str) -> bytes:
    """Download an image's manifest from its registry, without credentials."""
    from urllib.request import parse_http_list, parse_keqv_list

    import requests

    host, path = host_and_path(reference)
    if host == "docker.io":
        host = "index.docker.io"
        path = path if "/" in path else f"library/{path}"
    # Like Docker, assume that a registry on loopback has no TLS.
    scheme = "http" if host.partition(":")[0] in ("localhost", "127.0.0.1") else "https"
    tag_or_digest = reference.removeprefix(repository_of(reference))[1:].rpartition("@")[2]
    url = f"{scheme}://{host}/v2/{path}/manifests/{tag_or_digest or 'latest'}"
    headers = {"Accept": ", ".join(_MANIFEST_TYPES)}
    response = requests.get(url, headers=headers, timeout=_REGISTRY_TIMEOUT_S)
    method, _, challenge = response.headers.get("WWW-Authenticate", "").partition(" ")
    if method == "Bearer":
        # Even a public image takes a token: https://distribution.github.io/distribution/spec/auth/token/
        query = parse_keqv_list(parse_http_list(challenge))
        grant = requests.get(query.pop("realm"), params=query, timeout=_REGISTRY_TIMEOUT_S).json()
        headers["Authorization"] = f"Bearer {grant['token']}"
        response = requests.get(url, headers=headers, timeout=_REGISTRY_TIMEOUT_S)
    response.raise_for_status()
    return response.content


def remote_digest(engine: DockerEngine, reference: str) -> str | None:
    """Return the digest that an image's registry gives for it now, or None if it gives none."""
    # Docker asks with the user's credentials and its own proxy. Podman lacks this route.
    with suppress(*sdk_errors()):
        return str(engine.client.images.get_registry_data(reference).id)
    try:
        return f"sha256:{hashlib.sha256(_fetch_manifest(reference)).hexdigest()}"
    except (*sdk_errors(), KeyError) as error:
        log.debug("The registry of %s gives no digest: %s", reference, error)
        return None


@cache
def download_bytes(reference: str) -> int | None:
    """Return the size of an image's compressed x86-64 layers, or None if it cannot be learned."""
    try:
        manifest = json.loads(_fetch_manifest(reference))
        for variant in manifest.get("manifests", ()):
            if variant["platform"]["architecture"] == "amd64":
                exact = f"{repository_of(reference)}@{variant['digest']}"
                manifest = json.loads(_fetch_manifest(exact))
                break
        return sum(int(layer["size"]) for layer in manifest["layers"])
    except (*sdk_errors(), KeyError, ValueError) as error:
        log.debug("The registry of %s gives no size: %s", reference, error)
        return None


def pull_work(reference: str) -> Work:
    """Describe the pull of an image, with its size if the registry or the pins give one."""
    size = download_bytes(reference)
    pin = next((pin for pin in pins().images.values() if pin.reference == reference), None)
    reported = round(pin.reported_gb * 1e9) if pin and pin.reported_gb and not size else None
    return Work(kind="pull", what=reference.partition("@")[0], bytes=size, reported_bytes=reported)


def pullable_name(engine: DockerEngine, reference: str) -> str:
    """Replace a base that another machine bootstrapped, and nobody can pull, with Debian's."""
    if not reference.startswith(BOOTSTRAPPED) or engine.image(reference):
        return reference
    suite = debian_suite(reference)
    pinned = (pin.reference for pin in pins().images.values() if debian_suite(pin.tag) == suite)
    return next(pinned, f"debian:{suite}-slim")


def pulled_digest(attributes: Mapping[str, Any], reference: str) -> str:
    """Return a local image's digest in the reference's repository, or "" if it has none there."""
    prefix = f"{short_name(repository_of(reference))}@"
    names = map(short_name, attributes.get("RepoDigests") or ())
    return next((name.removeprefix(prefix) for name in names if name.startswith(prefix)), "")


def local_name(engine: DockerEngine, reference: str) -> str | None:
    """Return the image's name, with its digest if it has one, or None if it is not here."""
    reference = pullable_name(engine, reference)
    if image := engine.image(reference):
        digest = pulled_digest(image.attrs, reference)
        return f"{reference}@{digest}" if digest and "@" not in reference else reference
    if suite := debian_suite(reference):
        tags = engine.tags(BOOTSTRAPPED.partition(":")[0])
        return next((tag for tag in tags if tag.startswith(f"{BOOTSTRAPPED}-{suite}-")), None)
    return None


def _can_bootstrap(reference: str) -> bool:
    return bool(debian_suite(reference) and shutil.which("debootstrap") and os.geteuid() == 0)


def can_obtain(engine: DockerEngine, reference: str) -> bool:
    """Return whether `obtain` is likely to succeed, without downloading anything."""
    reference = pullable_name(engine, reference)
    is_at_hand = local_name(engine, reference) or _can_bootstrap(reference)
    return bool(is_at_hand or remote_digest(engine, reference))


def obtain(engine: DockerEngine, reference: str, argument: str | None) -> str:
    """Pull or bootstrap an image unless it is here. `argument` is its build argument, if any."""
    reference = pullable_name(engine, reference)
    if not (name := local_name(engine, reference)):
        problem = _pull(engine, reference)
        suite = debian_suite(reference)
        if problem and suite and _can_bootstrap(reference):
            log.warning("Debian %s cannot be pulled. Bootstrapping it takes a minute.", suite)
            _bootstrap(engine, suite)
        elif problem:
            advice = f", name another with --build-arg {argument}=IMAGE" if argument else ""
            advice += ", or install debootstrap and run as root" if suite else ""
            raise MissingRequirementError(
                f"{reference} cannot be pulled: {problem}. Check the network{advice}. "
                "--runtime native needs no image."
            )
        name = local_name(engine, reference) or reference
    if name.startswith(BOOTSTRAPPED):
        _warn_once_of_unpinned_base(name)
    return name


def pull_if_absent(engine: DockerEngine, reference: str) -> str | None:
    """Pull an image unless it is here, and return the error if that fails."""
    return None if local_name(engine, reference) else _pull(engine, reference)


@cache
def _warn_once_of_unpinned_base(name: str) -> None:
    log.warning("The base image is %s, not the pinned one. The result records that.", name)


@meter.ending()
def _pull(engine: DockerEngine, reference: str) -> str | None:
    """Pull an image, and return any error. The SDK does not raise those inside the stream."""
    log.info("Pulling %s", reference.partition("@")[0])
    layers: dict[str, tuple[int, int]] = {}
    logged_gib = -1
    try:
        for event in engine.client.api.pull(reference, stream=True, decode=True):
            if "error" in event:
                return str(event["error"])
            detail = event["progressDetail"] if event.get("status") == "Downloading" else {}
            if "total" in detail:
                layers[event["id"]] = detail.get("current", 0), detail["total"]
                done, total = map(sum, zip(*layers.values(), strict=True))
                meter.tick("Pulling", done, total)
                if done // GIB > logged_gib:
                    logged_gib = done // GIB
                    sizes = size_text(done), size_text(total)
                    log.info("  %s of at least %s", *sizes, extra=meter.LINE)
    except sdk_errors() as error:
        return explanation(error)
    return None


def _bootstrap(engine: DockerEngine, suite: str) -> None:
    with tempfile.TemporaryDirectory(prefix="benchlock-") as scratch:
        root = Path(scratch, "root")
        archive = Path(scratch, "root.tar")
        mirror = filter(None, [os.environ.get("BENCHLOCK_DEBIAN_MIRROR")])
        steps.run(
            ["debootstrap", "--variant=minbase", suite, root, *mirror],
            "debootstrap",
            "Check the network; $BENCHLOCK_DEBIAN_MIRROR names a mirror.",
        )
        excluded = [f"--exclude=./{name}" for name in _HOST_FILES]
        subprocess.run(["tar", "-cf", archive, "-C", root, *excluded, "."], check=True)
        packages = sha256_of_file(root / "var/lib/dpkg/status")[:12]
        # The tag is part of the name, since Podman 4 ignores a tag that is passed separately.
        engine.client.api.import_image_from_file(str(archive), f"{BOOTSTRAPPED}-{suite}-{packages}")
