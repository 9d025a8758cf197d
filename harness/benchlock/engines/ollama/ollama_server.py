"""A private `ollama serve`, with a store of its own that only links to the weights."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchlock.base.errors import LaunchError
from benchlock.base.units import MIB
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.service import Service, free_port
from benchlock.records.weights import Weights

REGISTRY = "registry.ollama.ai"
WEIGHTS = "application/vnd.ollama.image.model"
MODEL = "model"
# The header of a GGUF with the largest vocabularies in use takes a quarter of this.
HEADER_BYTES = 64 * MIB


@dataclass(frozen=True)
class OllamaServer:
    """A running private Ollama, with the paths in its store."""

    endpoint: Endpoint
    home: Path
    service: Service

    def blob(self, sha256: str) -> Path:
        return self.home / "models" / "blobs" / f"sha256-{sha256}"

    def manifest(self, name: str) -> Path:
        return self.home / "models" / "manifests" / REGISTRY / "library" / name / "latest"

    def link(self, files: Mapping[str, Path]) -> None:
        for sha256, path in files.items():
            self.blob(sha256).parent.mkdir(parents=True, exist_ok=True)
            self.blob(sha256).symlink_to(path)

    def create(self, name: str, files: Mapping[str, str]) -> Path:
        """Make a model of linked files, given by name and hash, and return its manifest's path."""
        digests = {file: f"sha256:{sha256}" for file, sha256 in files.items()}
        self.endpoint.call("/api/create", {"model": name, "files": digests, "stream": False})
        return self.manifest(name)


@contextmanager
def serving(
    program: Path, home: Path, env: Mapping[str, str], timeout_s: float, cwd: Path | None = None
) -> Iterator[OllamaServer]:
    """Run `ollama serve` on a free port, with its store and the file `log` in `home`."""
    address = f"127.0.0.1:{free_port()}"
    env = {
        **env,
        "OLLAMA_HOST": address,
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",
    }
    endpoint = Endpoint(f"http://{address}", timeout_s)
    service = Service([str(program), "serve"], endpoint, "/api/version", home, env, cwd)
    try:
        service.start()
        yield OllamaServer(endpoint, home, service)
    finally:
        service.stop()


def install(server: OllamaServer, weights: Weights, files: dict[str, Path], chat: bool) -> None:
    """Put the weights into the store without `create`, which would touch the user's files."""
    manifest = server.manifest(MODEL)
    manifest.parent.mkdir(parents=True)
    server.blob("").parent.mkdir(parents=True, exist_ok=True)
    if theirs := next((file for file in weights.companions if file.name == "manifest"), None):
        shutil.copyfile(files[theirs.sha256], manifest)
    elif chat and not weights.chat:
        _create_from_header(server, weights, files[weights.sha256])
    else:
        _write_manifest(server, weights)
    server.link({file.sha256: files[file.sha256] for file in weights.files + weights.companions})


def _create_from_header(server: OllamaServer, weights: Weights, path: Path) -> None:
    """Let `create` pick a template like the GGUF's, for a plan that has no chat format.

    It reads only the header, so it gets a copy whose tensors are a hole.
    """
    hollow = server.blob(weights.sha256)
    with path.open("rb") as source, hollow.open("wb") as copy:
        copy.write(source.read(HEADER_BYTES))
        copy.truncate(weights.size)
    layers = json.loads(server.create(MODEL, {"model.gguf": weights.sha256}).read_bytes())["layers"]
    hollow.unlink(missing_ok=True)
    if f"sha256:{weights.sha256}" not in (layer["digest"] for layer in layers):
        raise LaunchError("this Ollama rewrites a GGUF that it imports; chat with one of its tags")


def _write_manifest(server: OllamaServer, weights: Weights) -> None:
    family = weights.shape and weights.shape.architecture
    config = json.dumps({"model_format": "gguf", "model_family": family}).encode()
    config_sha256 = hashlib.sha256(config).hexdigest()
    server.blob(config_sha256).write_bytes(config)
    content = {
        "schemaVersion": 2,
        "config": {"digest": f"sha256:{config_sha256}", "size": len(config)},
        "layers": [
            {"mediaType": WEIGHTS, "digest": f"sha256:{weights.sha256}", "size": weights.size}
        ],
    }
    server.manifest(MODEL).write_text(json.dumps(content), encoding="utf-8")
