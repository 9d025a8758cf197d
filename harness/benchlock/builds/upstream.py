"""Finds, pulls or bootstraps the upstream images that a build starts from."""

import logging
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import requests
from docker.errors import DockerException

from benchlock.base import meter
from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import sha256_of_file
from benchlock.base.units import size_text
from benchlock.builds import steps, work
from benchlock.builds.docker_engine import DockerEngine, short_name
from benchlock.recipes.build_inputs import pins
from benchlock.recipes.stack import BOOTSTRAPPED, debian_suite

log = logging.getLogger(__name__)
REPORT_EVERY_BYTES = 1 << 30
# debootstrap leaves these files of the host in the new root.
_HOST_FILES = ("etc/hostname", "etc/resolv.conf", "var/cache/apt/*", "var/lib/apt/lists/*")


def obtainable(engine: DockerEngine, reference: str) -> str:
    """Replace a base that another machine bootstrapped, and nobody can pull, with Debian's."""
    if not reference.startswith(BOOTSTRAPPED) or engine.image(reference):
        return reference
    suite = debian_suite(reference)
    pinned = (pin.reference for pin in pins().images.values() if debian_suite(pin.tag) == suite)
    return next(pinned, f"debian:{suite}-slim")


def local_name(engine: DockerEngine, reference: str) -> str | None:
    """Return the image's name, with its digest if it has one, or None if it is not here."""
    reference = obtainable(engine, reference)
    if image := engine.image(reference):
        repository = reference.rpartition(":")[0] or reference
        names = map(short_name, image.attrs.get("RepoDigests") or [])
        digests = [name for name in names if name.startswith(f"{short_name(repository)}@")]
        if "@" in reference or not digests:
            return reference
        return f"{reference}@{digests[0].partition('@')[2]}"
    if suite := debian_suite(reference):
        tags = engine.tags(BOOTSTRAPPED.partition(":")[0])
        return next((tag for tag in tags if tag.startswith(f"{BOOTSTRAPPED}-{suite}-")), None)
    return None


def _can_bootstrap(reference: str) -> bool:
    return bool(debian_suite(reference) and shutil.which("debootstrap") and os.geteuid() == 0)


def can_obtain(engine: DockerEngine, reference: str) -> bool:
    """Return whether `obtain` is likely to succeed, without downloading anything."""
    reference = obtainable(engine, reference)
    if local_name(engine, reference) or _can_bootstrap(reference):
        return True
    try:
        # Docker may reach the registry through a proxy of its own. Podman lacks this route.
        return bool(engine.client.images.get_registry_data(reference))
    except (DockerException, requests.RequestException):
        return work.download_bytes(reference) is not None


def obtain(engine: DockerEngine, reference: str, argument: str | None) -> str:
    """Make sure that the image is here, and return its name. `argument` can name another one."""
    reference = obtainable(engine, reference)
    if not (name := local_name(engine, reference)):
        problem = _pull(engine, reference)
        suite = debian_suite(reference)
        if problem and suite and _can_bootstrap(reference):
            log.warning(
                "The pull failed. Bootstrapping Debian %s in its place (about a minute).", suite
            )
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
        _say_unpinned(name)
    return name


def pull_if_absent(engine: DockerEngine, reference: str) -> str | None:
    """Pull an image unless it is here, and return the error if that fails."""
    return None if local_name(engine, reference) else _pull(engine, reference)


@cache
def _say_unpinned(name: str) -> None:
    log.warning("The base is %s, not the pinned image. The result records that.", name)


@meter.ending()
def _pull(engine: DockerEngine, reference: str) -> str | None:
    """Pull an image, and return any error. The SDK does not raise those inside the stream."""
    log.info("Pulling %s", reference.partition("@")[0])
    layers: dict[str, tuple[int, int]] = {}
    reported = -1
    try:
        for event in engine.client.api.pull(reference, stream=True, decode=True):
            if "error" in event:
                return str(event["error"])
            detail = event["progressDetail"] if event.get("status") == "Downloading" else {}
            if "total" in detail:
                layers[event["id"]] = detail.get("current", 0), detail["total"]
                done, total = map(sum, zip(*layers.values(), strict=True))
                meter.tick("Pulling", done, total)
                if done // REPORT_EVERY_BYTES > reported:
                    reported = done // REPORT_EVERY_BYTES
                    sizes = size_text(done), size_text(total)
                    log.info("  %s of at least %s", *sizes, extra=meter.LINE)
    except (DockerException, requests.RequestException) as error:
        return str(getattr(error, "explanation", None) or error)
    return None


def _bootstrap(engine: DockerEngine, suite: str) -> None:
    with tempfile.TemporaryDirectory(prefix="benchlock-") as scratch:
        root, archive = Path(scratch, "root"), Path(scratch, "root.tar")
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
