"""The connection to a container engine: Docker, or Podman through its Docker API."""

import functools
import re
import resource
import shutil
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import docker
import requests
from docker import DockerClient
from docker.auth import INDEX_NAME
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.models.containers import Container
from docker.models.images import Image
from docker.utils import parse_bytes

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.recipes.stack import RECORD, ImageRecord
from benchlock.telemetry.sensor import system_path, text_of

KEEP_GROUPS = "keep-groups"
START_S = 60
# Podman has no daemon. This service lasts until its stdin closes, so it ends with benchlock.
_SERVE = """
exec 3<&0
podman system service --time 0 "unix://$1/socket" 2>"$1/log" &
service=$!
(read -r _ <&3; kill "$service"; rm -rf "$1") 2>/dev/null &
wait "$service"
"""
_LIMITS = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
# This is the kernel's default pid_max, to which Podman lowers its own limit on processes.
AMPLE = 32768
_services: list[subprocess.Popen[bytes]] = []


@functools.cache
def service() -> str:
    """Start a Podman service for this process alone, and return its address."""
    if not shutil.which("podman"):
        raise MissingRequirementError(
            "Podman is not installed. Install it (sudo dnf install podman, or apt), "
            "or pass --runtime docker or native."
        )
    # $TMPDIR may be too long, since a socket's path can have at most 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="benchlock-podman-", dir="/tmp"))
    process = subprocess.Popen(
        ["sh", "-c", _SERVE, "sh", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _services.append(process)
    deadline = time.monotonic() + START_S
    while not (folder / "socket").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            output = (folder / "log").read_text(encoding="utf-8", errors="replace").strip()
            raise MissingRequirementError(
                f"Podman does not start: {output[-300:]}. See `podman info`."
            )
        time.sleep(0.02)
    return f"unix://{folder}/socket"


def _limits() -> dict[str, int]:
    """Return ulimits that this process can grant. Podman's defaults may be too high to start."""
    hard = {name: resource.getrlimit(kind)[1] for name, kind in _LIMITS.items()}
    return {name: value if 0 < value < AMPLE else AMPLE for name, value in hard.items()}


def limit_builds(client: DockerClient) -> None:
    """Send the ulimits with every request, since the SDK's `build` has no argument for them."""
    limits = ",".join(f'"{name}={value}:{value}"' for name, value in _limits().items())
    client.api.params = {"ulimits": f"[{limits}]"}


def _mounts(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    binds = [
        {"type": "bind", "source": mount["Source"], "destination": mount["Target"]}
        | {"options": ["rbind", "ro" if mount["ReadOnly"] else "rw"]}
        for mount in settings["mounts"]
    ]
    return binds + [
        {"type": "tmpfs", "source": "tmpfs", "destination": path, "options": [options]}
        for path, options in settings["tmpfs"].items()
    ]


def create(client: DockerClient, settings: Mapping[str, Any]) -> Container:
    """Create a container through Podman's own API, from the arguments of `containers.create`.

    Podman's Docker API drops GPU requests: https://github.com/containers/podman/issues/22645
    """
    cdi = [name for wanted in settings.get("device_requests", ()) for name in wanted["DeviceIDs"]]
    groups = settings.get("group_add", [])
    network = settings["network_mode"]
    spec = {
        **{key: settings.get(key) for key in ("image", "user", "hostname", "cap_drop", "labels")},
        "entrypoint": settings.get("entrypoint"),
        "work_dir": settings.get("working_dir"),
        "env": settings["environment"],
        "httpproxy": settings["use_config_proxy"],
        "mounts": _mounts(settings),
        "shm_size": parse_bytes(settings["shm_size"]),
        "read_only_filesystem": settings["read_only"],
        # Podman's default is a bridge for root, and a network in user space for anyone else.
        "netns": {} if network == "bridge" else {"nsmode": network},
        "portmappings": [
            {"host_ip": address, "host_port": int(port), "container_port": int(port)}
            for address, port in settings.get("ports", {}).values()
        ],
        "healthconfig": settings.get("healthcheck"),
        "no_new_privileges": "no-new-privileges" in settings["security_opt"],
        "selinux_opts": ["disable"] if "label=disable" in settings["security_opt"] else [],
        "stdin": settings.get("stdin_open", False),
        "remove": settings.get("auto_remove", False),
        "devices": [{"path": path} for path in (*settings.get("devices", ()), *cdi)],
        "groups": [group for group in groups if group != KEEP_GROUPS],
        "annotations": {"run.oci.keep_original_groups": "1"} if KEEP_GROUPS in groups else {},
        "r_limits": [{"type": name, "soft": n, "hard": n} for name, n in _limits().items()],
    }
    url = f"{client.api.base_url}/v4.0.0/libpod/containers/create"
    answer = client.api.post(url, json=spec, timeout=client.api.timeout)
    if not answer.ok:
        raise APIError(answer.reason, answer, answer.json().get("message"))
    return client.containers.get(answer.json()["Id"])


# Committing a layer of several gigabytes can take minutes without any response.
TIMEOUT_S = 1800
ANSWER_S = 20
LABEL = "benchlock.run"
SYSTEM_CONTAINERD = "/run/containerd/containerd.sock"


@dataclass(frozen=True)
class DockerEngine:
    """A connected container engine, with what it says about itself."""

    client: docker.DockerClient
    info: dict[str, Any]
    is_podman: bool
    is_remote: bool = False

    @classmethod
    def of(cls, client: docker.DockerClient, is_remote: bool = False) -> Self:
        info = client.info()
        version = client.version()
        client.api.timeout = TIMEOUT_S
        is_podman = "podman" in str(version.get("Components")).lower()
        if is_podman:
            limit_builds(client)
        return cls(client, info, is_podman, is_remote)

    @classmethod
    def connect(cls, runtime: str = "container") -> Self:
        """Connect to Docker, or to Podman if it answers in Docker's place or Docker is absent."""
        try:
            engine = cls._at_docker_host()
            if runtime != "podman" or engine.is_podman:
                return engine
        except MissingRequirementError:
            if runtime == "docker" or (runtime != "podman" and not shutil.which("podman")):
                raise
        with docker_errors("start"):
            return cls.of(docker.DockerClient(service(), timeout=ANSWER_S))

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
        try:
            engine = cls.of(docker.from_env(timeout=ANSWER_S))
        except (DockerException, requests.RequestException) as error:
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
        address = (self.info.get("Containerd") or {}).get("Address", SYSTEM_CONTAINERD)
        is_shared = address == SYSTEM_CONTAINERD and not (self.is_rootless or self.is_snap)
        if self.keeps_compressed_layers and is_shared:
            return _containerd_root()
        return Path(self.info.get("DockerRootDir", "/"))

    @property
    def keeps_compressed_layers(self) -> bool:
        """True for containerd's image store, which has each layer both packed and unpacked."""
        return "io.containerd.snapshotter" in str(self.info.get("DriverStatus"))

    def has_security_option(self, name: str) -> bool:
        return any(name in option for option in self.info.get("SecurityOptions") or [])

    def tags(self, repository: str) -> dict[str, int]:
        """Return the repository's local tags, each with the size of its image."""
        images = self.client.api.images(repository)
        return {
            short_name(tag): image["Size"] for image in images for tag in image["RepoTags"] or ()
        }

    def image(self, name: str) -> Image | None:
        try:
            return self.client.images.get(name)
        except ImageNotFound:
            return None

    def copy_out(self, image: str, path: Path, into: Path) -> None:
        """Copy a file or folder out of an image, without running the image."""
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

    def record(self, image: str) -> ImageRecord:
        def read() -> str:
            with tempfile.TemporaryDirectory() as scratch:
                self.copy_out(image, RECORD, Path(scratch))
                return Path(scratch, RECORD.name).read_text(encoding="utf-8")

        key = str(self.client.images.get(image).id).replace(":", "-")
        return ImageRecord.model_validate_json(cache.remembered("images", key, read))


def _containerd_root() -> Path:
    with suppress(tomllib.TOMLDecodeError):
        config = tomllib.loads(text_of(system_path("/etc/containerd/config.toml")) or "")
        if root := config.get("root"):
            return Path(root)
    return Path("/var/lib/containerd")


def short_name(reference: str) -> str:
    """Spell an image's name as Docker does, without the registry that Podman puts before it."""
    return re.sub(rf"^(?:localhost|{re.escape(INDEX_NAME)}(?:/library)?)/", "", reference)


@contextmanager
def docker_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, requests.RequestException) as error:
        cause = getattr(error, "explanation", None) or error
        raise MissingRequirementError(
            f"The container engine failed to {doing}: {cause}. Run `benchlock doctor`."
        ) from error
