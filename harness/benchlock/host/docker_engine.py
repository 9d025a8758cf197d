"""The connection to the Docker engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import docker
import requests
from docker.errors import DockerException, ImageNotFound
from docker.models.images import Image

from benchlock.spec.errors import LackingError

# Committing a layer of several gigabytes answers nothing for minutes.
TIMEOUT_S = 1800
ANSWER_S = 20
LABEL = "benchlock.run"


@dataclass(frozen=True)
class DockerEngine:
    client: docker.DockerClient
    info: dict[str, Any]
    is_podman: bool
    is_remote: bool = False

    @classmethod
    def of(cls, client: docker.DockerClient, is_remote: bool = False) -> Self:
        info, version = client.info(), client.version()
        client.api.timeout = TIMEOUT_S
        return cls(client, info, "podman" in str(version.get("Components")).lower(), is_remote)

    @classmethod
    def connect(cls) -> Self:
        try:
            engine = cls.of(docker.from_env(timeout=ANSWER_S))
        except (DockerException, requests.RequestException) as error:
            fix = "Install and start Docker (sudo systemctl start docker)"
            if "Permission denied" in str(error):
                fix = "Join its group (sudo usermod -aG docker $USER, then log in again)"
            raise LackingError(
                f"No Docker engine answers. {fix}, or pass --runtime native."
            ) from error
        if not engine.client.api.base_url.startswith("http+docker://localhost"):
            raise LackingError(
                "The Docker engine is not on a local socket, so it may have other files and GPUs. "
                "Unset $DOCKER_HOST or switch the Docker context, and name it with --host."
            )
        return engine

    @property
    def is_rootless(self) -> bool:
        return any("rootless" in option for option in self.info.get("SecurityOptions") or [])

    def image(self, name: str) -> Image | None:
        try:
            return self.client.images.get(name)
        except ImageNotFound:
            return None


@contextmanager
def docker_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, requests.RequestException) as error:
        said = getattr(error, "explanation", None) or error
        raise LackingError(f"Docker failed to {doing}: {said}. Run `benchlock doctor`.") from error
