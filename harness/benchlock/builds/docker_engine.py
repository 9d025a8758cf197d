"""The connection to a container engine: Docker, or Podman through its Docker API.

The Docker SDK is slow to load and a native run never needs it, so benchlock imports it only inside
the functions that use it.
"""

import functools
import re
import resource
import shutil
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.recipes.stack import RECORD, ImageRecord
from benchlock.telemetry.sensor import system_path, text_of

if TYPE_CHECKING:
    from docker import DockerClient
    from docker.models.images import Image

LABEL = "benchlock.run"
CONNECT_TIMEOUT_S = 20
# Committing a layer of several gigabytes can take minutes without any response.
_REQUEST_TIMEOUT_S = 1800
_PODMAN_START_S = 60
_SYSTEM_CONTAINERD = "/run/containerd/containerd.sock"
# Podman has no daemon. This service lasts until its stdin closes, so it ends with benchlock.
_PODMAN_SERVICE = """
exec 3<&0
podman system service --time 0 "unix://$1/socket" 2>"$1/log" &
service=$!
(read -r _ <&3; kill "$service"; rm -rf "$1") 2>/dev/null &
wait "$service"
"""
_LIMITS = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
# This is the kernel's default pid_max, to which Podman lowers its own limit on processes.
_HIGHEST_LIMIT = 32768
# A service ends with its stdin, so its process must not be garbage collected.
_services: list[subprocess.Popen[bytes]] = []


@functools.cache
def _podman_service() -> str:
    """Start a Podman service for this process alone, once, and return its address."""
    if not shutil.which("podman"):
        raise MissingRequirementError(
            "Podman is not installed. Install it (sudo dnf install podman, or apt), "
            "or pass --runtime docker or native."
        )
    # $TMPDIR may be too long, since a socket's path can have at most 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="benchlock-podman-", dir="/tmp"))
    process = subprocess.Popen(
        ["sh", "-c", _PODMAN_SERVICE, "sh", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _services.append(process)
    deadline = time.monotonic() + _PODMAN_START_S
    while not (folder / "socket").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            output = (folder / "log").read_text(encoding="utf-8", errors="replace").strip()
            raise MissingRequirementError(
                f"Podman does not start: {output[-300:]}. See `podman info`."
            )
        time.sleep(0.02)
    return f"unix://{folder}/socket"


def podman_ulimits() -> dict[str, int]:
    """Return ulimits that this process can grant. Podman's defaults may be too high to start."""
    hard = {name: resource.getrlimit(kind)[1] for name, kind in _LIMITS.items()}
    return {
        name: value if 0 < value < _HIGHEST_LIMIT else _HIGHEST_LIMIT
        for name, value in hard.items()
    }


@dataclass(frozen=True)
class DockerEngine:
    """A connected container engine, with what it says about itself."""

    client: "DockerClient"
    info: dict[str, Any]
    is_podman: bool
    is_remote: bool = False

    @classmethod
    def from_client(cls, client: "DockerClient", is_remote: bool = False) -> Self:
        info = client.info()
        is_podman = "podman" in str(client.version().get("Components")).lower()
        client.api.timeout = _REQUEST_TIMEOUT_S
        if is_podman:
            # The SDK's `build` has no argument for ulimits, so they go with every request.
            limits = ",".join(f'"{name}={n}:{n}"' for name, n in podman_ulimits().items())
            client.api.params = {"ulimits": f"[{limits}]"}
        return cls(client, info, is_podman, is_remote)

    @classmethod
    def connect(cls, runtime: str = "container") -> Self:
        """Connect to Docker, or to Podman if it answers in Docker's place or Docker is absent."""
        import docker

        try:
            engine = cls._at_docker_host()
            if runtime != "podman" or engine.is_podman:
                return engine
        except MissingRequirementError:
            if runtime == "docker" or (runtime != "podman" and not shutil.which("podman")):
                raise
        address = _podman_service()
        with docker_errors("start"):
            return cls.from_client(docker.DockerClient(address, timeout=CONNECT_TIMEOUT_S))

    @classmethod
    def all_present(cls) -> list[Self]:
        engines = {}
        for runtime in ("docker", "podman"):
            with suppress(MissingRequirementError):
                engine = cls.connect(runtime)
                engines[engine.name] = engine
        return list(engines.values())

    @classmethod
    def _at_docker_host(cls) -> Self:
        import docker

        try:
            engine = cls.from_client(docker.from_env(timeout=CONNECT_TIMEOUT_S))
        except sdk_errors() as error:
            fix = "Install Podman, or install and start Docker (sudo systemctl start docker)"
            if "Permission denied" in str(error):
                fix = "Join its group (sudo usermod -aG docker $USER, then log in again)"
            raise MissingRequirementError(
                f"No Docker engine answers. {fix}, or pass --runtime native."
            ) from error
        if not engine.client.api.base_url.startswith("http+docker://localhost"):
            raise MissingRequirementError(
                "The Docker engine is not on a local socket, so it may have other files and GPUs. "
                "Unset $DOCKER_HOST or switch the Docker context, and name it with --host."
            )
        return engine

    @property
    def name(self) -> str:
        return "podman" if self.is_podman else "docker"

    @property
    def is_rootless(self) -> bool:
        # Podman 4.3 reports rootless mode only in a separate field.
        return self.has_security_option("rootless") or bool(self.info.get("Rootless"))

    @property
    def is_snap(self) -> bool:
        return str(self.info.get("DockerRootDir")).startswith("/var/snap/")

    @property
    def store(self) -> Path:
        """The folder that the engine keeps its images in.

        Docker 29 leaves them to the system's containerd, whatever its own `data-root` is:
        https://github.com/docker/cli/issues/6645
        """
        address = (self.info.get("Containerd") or {}).get("Address", _SYSTEM_CONTAINERD)
        is_shared = address == _SYSTEM_CONTAINERD and not (self.is_rootless or self.is_snap)
        if self.keeps_compressed_layers and is_shared:
            return _containerd_root()
        return Path(self.info.get("DockerRootDir", "/"))

    @property
    def keeps_compressed_layers(self) -> bool:
        """Whether images are in containerd's store, which has layers both packed and unpacked."""
        return "io.containerd.snapshotter" in str(self.info.get("DriverStatus"))

    def has_security_option(self, name: str) -> bool:
        return any(name in option for option in self.info.get("SecurityOptions") or [])

    def tags(self, repository: str) -> dict[str, int]:
        """Return the repository's local tags, each with the size of its image."""
        images = self.client.api.images(repository)
        return {
            short_name(tag): image["Size"] for image in images for tag in image["RepoTags"] or ()
        }

    def image(self, name: str) -> "Image | None":
        from docker.errors import ImageNotFound

        try:
            return self.client.images.get(name)
        except ImageNotFound:
            return None

    def copy_out(self, image: str, path: Path, into: Path) -> None:
        """Copy a file or folder out of an image, without running the image."""
        from docker.errors import NotFound

        container = self.client.containers.create(image, ["none"], labels={LABEL: "files"})
        try:
            with tempfile.TemporaryFile(dir=into) as packed:
                packed.writelines(container.get_archive(str(path))[0])
                packed.seek(0)
                # Debian 12's Python has no safe extraction of its own.
                tar = ["tar", "-xf", "-", "--no-same-owner", "--no-same-permissions"]
                subprocess.run(tar, stdin=packed, cwd=into, check=True, capture_output=True)
        except (NotFound, subprocess.CalledProcessError) as error:
            raise BadInputError(
                f"The image {image} has no usable {path}. Name one made from benchlock's images/."
            ) from error
        finally:
            container.remove(force=True)

    def image_id(self, name: str) -> str:
        return str(self.client.images.get(name).id)

    def record(self, image: str) -> ImageRecord:
        """Return the description of its stack that a benchlock image carries."""

        def read() -> str:
            with tempfile.TemporaryDirectory() as scratch:
                self.copy_out(image, RECORD, Path(scratch))
                return Path(scratch, RECORD.name).read_text(encoding="utf-8")

        key = self.image_id(image).replace(":", "-")
        return ImageRecord.model_validate_json(cache.remembered("images", key, read))


def _containerd_root() -> Path:
    with suppress(tomllib.TOMLDecodeError):
        config = tomllib.loads(text_of(system_path("/etc/containerd/config.toml")) or "")
        if root := config.get("root"):
            return Path(root)
    return Path("/var/lib/containerd")


def short_name(reference: str) -> str:
    """Spell an image's name as Docker does, without the registry that Podman puts before it."""
    return re.sub(r"^(?:localhost|docker\.io(?:/library)?)/", "", reference)


def sdk_errors() -> tuple[type[Exception], type[Exception]]:
    """Return the exceptions by which the SDK reports a refusal or a broken connection."""
    import docker
    import requests

    return docker.errors.DockerException, requests.RequestException


def explanation(error: BaseException) -> str:
    """Return the container engine's own words for an error, or else the SDK's."""
    return str(getattr(error, "explanation", None) or error)


@contextmanager
def docker_errors(action: str) -> Iterator[None]:
    """Turn the SDK's errors in the block into a message that names the action which failed."""
    try:
        yield
    except sdk_errors() as error:
        raise MissingRequirementError(
            f"The container engine failed to {action}: {explanation(error)}. "
            "Run `benchlock doctor`."
        ) from error
