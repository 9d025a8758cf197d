"""A private `ollama serve`, with a store of its own that only links to the weights.

From 0.40, Ollama rewrites a GGUF of its older format when it first loads it, and loads the copy
from then on. Some versions do so before the loading and some in the background: see its
compatmigrate/migrate.go.
"""

import hashlib
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.units import MIB
from benchlock.engines.adapter import Task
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


_FIRST_VERSION = (0, 40, 0)
# This version's server/routes.go no longer starts a conversion in the background.
_FIRST_WITHOUT_BACKGROUND = (0, 40, 10)
# These are the text models of migratorsByArchitecture, without Llama, whose tags seldom need it.
_CONVERTED_FAMILIES = re.compile(
    r"gemma[34]n?|glm4moelite|gptoss|laguna|lfm2|llama4|mistral3|nemotron_h_\w+|olmo3"
    r"|qwen(35|35moe|3next|25vl|3vl|3vlmoe)"
)
# Users report 12 s for 3.3 GB, and 65 s at the most.
BACKGROUND_S = 90
_POLL_S = 0.2
_STARTED = "starting local compat GGUF migration"
_GIVEN_UP = re.compile(r"compatibility migration failed|(skipping|discarding) local compat")
# The models that have been loaded once in this run, each with its converted store if it has one.
_settled: dict[Hashable, Path | None] = {}


def weights_in(shown: dict[str, Any]) -> str | None:
    """Return the SHA-256 of the weights in an answer of /api/show."""
    blob = re.search(r"(?m)^FROM .*sha256[-:]([0-9a-f]{64})", str(shown.get("modelfile")))
    return blob and blob[1]


def _version(task: Task) -> tuple[int, ...]:
    """Return Ollama's version. A build from source calls itself 0.0.0, and counts as 0.40.0."""
    numbers = tuple(map(int, re.findall(r"\d{1,9}", task.evidence.version or "")[:3]))
    return _FIRST_VERSION if numbers == (0, 0, 0) else numbers


def _key(task: Task) -> Hashable:
    if not task.weights:
        return task.engine.url, task.evidence.model
    # In a chat, a GGUF without a chat format gets a manifest with a template of Ollama's.
    return task.site.programs, task.params.model, bool(task.params.chat and not task.weights.chat)


def settle(
    task: Task,
    endpoint: Endpoint,
    tag: str,
    load_once: Callable[[], None],
    log: Callable[[], str] | None,
) -> None:
    """Load the model once in a run, and wait for any conversion that this starts."""
    if _version(task) < _FIRST_VERSION or _key(task) in _settled:
        return
    shown = endpoint.ask("/api/show", {"model": tag})
    load_once()
    family = str((shown.get("details") or {}).get("family"))
    may_convert = shown.get("runner") == "ggml" and bool(_CONVERTED_FAMILIES.fullmatch(family))

    def is_under_way() -> bool:
        if weights_in(endpoint.ask("/api/show", {"model": tag})) != weights_in(shown):
            return False
        if log:
            return _STARTED in (text := log()) and not _GIVEN_UP.search(text)
        # An external server shows nothing of a conversion until it is over.
        return may_convert and _version(task) < _FIRST_WITHOUT_BACKGROUND

    deadline = time.monotonic() + (task.params.timeout_s if log else BACKGROUND_S)
    while is_under_way():
        task.say(f"waiting for Ollama to convert {task.params.model} to its current format")
        if time.monotonic() > deadline:
            if not log:
                break
            raise LaunchError("Ollama is still converting the weights; raise timeout_s")
        time.sleep(_POLL_S)
    _settled[_key(task)] = None


@cache
def _shelf() -> tempfile.TemporaryDirectory[str]:
    """Return the folder that holds converted stores between launches, until the harness ends."""
    return tempfile.TemporaryDirectory(prefix="benchlock-")


@contextmanager
def kept_store(task: Task) -> Iterator[bool]:
    """Lend the launch the store that an earlier one converted, and yield whether there is one.

    The store is moved and not linked, since an engine in a container sees only the launch's folder.
    """
    store = task.scratch / "models"
    if kept := _settled.get(_key(task)):
        shutil.move(kept, store)
    try:
        yield bool(kept)
    finally:
        if kept or task.evidence.weights_sha256:
            place = kept or Path(tempfile.mkdtemp(dir=_shelf().name)) / "models"
            _settled[_key(task)] = Path(shutil.move(store, place))
