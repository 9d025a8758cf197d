"""A private `ollama serve` whose store only links to the weights, and Ollama's conversion of them.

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
from benchlock.engines.adapter import Task
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.client.server import Server
from benchlock.engines.service import Service, free_port
from benchlock.records.weights import Weights

REGISTRY = "registry.ollama.ai"
WEIGHTS = "application/vnd.ollama.image.model"
MODEL = "model"
_FIRST_THAT_CONVERTS = (0, 40, 0)
# This version's server/routes.go no longer starts a conversion in the background.
_FIRST_WITHOUT_BACKGROUND = (0, 40, 10)
# These are the text models of migratorsByArchitecture, without Llama, whose tags seldom need it.
_CONVERTED_FAMILIES = re.compile(
    r"gemma[34]n?|glm4moelite|gptoss|laguna|lfm2|llama4|mistral3|nemotron_h_\w+|olmo3"
    r"|qwen(35|35moe|3next|25vl|3vl|3vlmoe)"
)
# Users report that a conversion takes 12 s for 3.3 GB, and 65 s at the most.
_BACKGROUND_S = 90
_STARTED = "starting local compat GGUF migration"
_GIVEN_UP = re.compile(r"compatibility migration failed|(skipping|discarding) local compat")
# The models that have been loaded once in this run, each with its converted store if it has one.
_loaded_models: dict[Hashable, Path | None] = {}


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
            self.blob(sha256).symlink_to(path)

    def create(self, name: str, files: Mapping[str, str]) -> str:
        """Make a model of linked files, given by name and hash, and return its weights' hash."""
        digests = {file: f"sha256:{sha256}" for file, sha256 in files.items()}
        self.endpoint.call("/api/create", {"model": name, "files": digests, "stream": False})
        layers = json.loads(self.manifest(name).read_bytes())["layers"]
        digest = next(layer["digest"] for layer in layers if layer["mediaType"] == WEIGHTS)
        return str(digest).removeprefix("sha256:")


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
    (home / "models" / "blobs").mkdir(parents=True, exist_ok=True)
    endpoint = Endpoint(f"http://{address}", timeout_s)
    service = Service([str(program), "serve"], endpoint, "/api/version", home, env, cwd)
    try:
        service.start()
        yield OllamaServer(endpoint, home, service)
    finally:
        service.stop()


def install(server: OllamaServer, weights: Weights, files: dict[str, Path]) -> None:
    """Put the weights into the store without `create`, which would touch the user's files."""
    manifest = server.manifest(MODEL)
    manifest.parent.mkdir(parents=True)
    if tag_manifest := next((file for file in weights.companions if file.name == "manifest"), None):
        shutil.copyfile(files[tag_manifest.sha256], manifest)
    else:
        _write_manifest(server, weights)
    server.link({file.sha256: files[file.sha256] for file in weights.files + weights.companions})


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


def weights_in(shown: dict[str, Any]) -> str | None:
    """Return the SHA-256 of the weights in an answer of /api/show."""
    blob = re.search(r"(?m)^FROM .*sha256[-:]([0-9a-f]{64})", str(shown.get("modelfile")))
    return blob and blob[1]


def parse_version(text: str | None) -> tuple[int, ...]:
    """Return the numbers of an Ollama version. A build from source calls itself 0.0.0."""
    return tuple(map(int, re.findall(r"\d{1,9}", text or "")[:3]))


def _model_key(task: Task) -> Hashable:
    if task.weights:
        return task.site.programs, task.params.model
    return task.engine.url, task.evidence.model


def wait_for_conversion(server: Server, tag: str, load_once: Callable[[], None]) -> None:
    """Load the model once in a run, and wait for any conversion that this starts."""
    task = server.task
    version = parse_version(task.evidence.version)
    is_too_old = version != (0, 0, 0) and version < _FIRST_THAT_CONVERTS
    if is_too_old or _model_key(task) in _loaded_models:
        return
    shown = server.endpoint.ask("/api/show", {"model": tag})
    load_once()
    family = str((shown.get("details") or {}).get("family"))
    may_convert = shown.get("runner") == "ggml" and bool(_CONVERTED_FAMILIES.fullmatch(family))

    def is_under_way() -> bool:
        if weights_in(server.endpoint.ask("/api/show", {"model": tag})) != weights_in(shown):
            return False
        if server.service:
            log = server.service.log()
            return _STARTED in log and not _GIVEN_UP.search(log)
        # An external server shows nothing of a conversion until it is over.
        return may_convert and version < _FIRST_WITHOUT_BACKGROUND

    deadline = time.monotonic() + (task.params.timeout_s if server.service else _BACKGROUND_S)
    while is_under_way():
        task.say(f"waiting for Ollama to convert {task.params.model} to its current format")
        if time.monotonic() > deadline:
            if not server.service:
                break
            raise LaunchError("Ollama is still converting the weights; raise timeout_s")
        time.sleep(0.2)
    _loaded_models[_model_key(task)] = None


@cache
def _stores_folder() -> tempfile.TemporaryDirectory[str]:
    """Return the folder that holds converted stores between launches, until the harness ends."""
    return tempfile.TemporaryDirectory(prefix="benchlock-")


@contextmanager
def kept_store(task: Task) -> Iterator[bool]:
    """Lend the launch the store that an earlier one converted, and yield whether there is one.

    The store is moved and not linked, since an engine in a container sees only the launch's folder.
    """
    store = task.scratch / "models"
    if kept := _loaded_models.get(_model_key(task)):
        shutil.move(kept, store)
    try:
        yield bool(kept)
    finally:
        if kept or task.evidence.weights_sha256:
            place = kept or Path(tempfile.mkdtemp(dir=_stores_folder().name)) / "models"
            _loaded_models[_model_key(task)] = Path(shutil.move(store, place))
