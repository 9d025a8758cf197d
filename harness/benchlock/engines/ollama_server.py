"""A private `ollama serve`, with a store of its own that only links to the weights."""

import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

from benchlock.engines import process
from benchlock.spec.errors import LaunchError

MODEL = "model"
REGISTRY = "registry.ollama.ai"
WEIGHTS = "application/vnd.ollama.image.model"
_POLL_S = 0.02


@dataclass(frozen=True)
class OllamaServer:
    url: str
    home: Path
    session: requests.Session
    timeout_s: float

    def blob(self, sha256: str) -> Path:
        return self.home / "models" / "blobs" / f"sha256-{sha256}"

    def manifest(self, name: str) -> Path:
        return self.home / "models" / "manifests" / REGISTRY / "library" / name / "latest"

    def link(self, files: Mapping[str, Path]) -> None:
        for sha256, path in files.items():
            self.blob(sha256).parent.mkdir(parents=True, exist_ok=True)
            self.blob(sha256).symlink_to(path)

    def create(self, name: str, files: Mapping[str, str]) -> Path:
        """Make a model of linked files, given by name and hash. Returns Ollama's manifest of it."""
        digests = {file: f"sha256:{sha256}" for file, sha256 in files.items()}
        self.call("/api/create", {"model": name, "files": digests, "stream": False})
        return self.manifest(name)

    def call(self, route: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        try:
            method = "GET" if body is None else "POST"
            answer = self.session.request(
                method, self.url + route, json=body, timeout=self.timeout_s
            )
            content: dict[str, Any] = answer.json()
        except requests.RequestException as error:
            raise LaunchError(f"Ollama did not answer {route}: {type(error).__name__}") from error
        if "error" in content or not answer.ok:
            raise process.failure(f"Ollama refused {route}: {content.get('error')}", [])
        return content

    def log(self) -> str:
        return (self.home / "log").read_text(encoding="utf-8", errors="replace")


@contextmanager
def serving(
    program: Path, home: Path, env: Mapping[str, str], timeout_s: float
) -> Iterator[OllamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    own = {
        "OLLAMA_HOST": address,
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",
    }
    with (
        (home / "log").open("wb") as log,
        process.started([str(program), "serve"], home, {**env, **own}, log) as child,
        requests.Session() as session,
    ):
        session.trust_env = False  # a proxy cannot reach this loopback
        server = OllamaServer(f"http://{address}", home, session, timeout_s)
        deadline = time.monotonic() + timeout_s
        while not _answers(server):
            if (code := child.poll()) is not None:
                raise process.failure(f"ollama {process.ending(code)}", server.log().splitlines())
            if time.monotonic() > deadline:
                raise LaunchError(f"ollama did not start within {timeout_s:g} s; raise timeout_s")
            time.sleep(_POLL_S)
        yield server


def _answers(server: OllamaServer) -> bool:
    try:
        server.call("/api/version")
    except LaunchError:
        return False
    return True
