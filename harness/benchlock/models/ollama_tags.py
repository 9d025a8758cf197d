"""Models that are named by an Ollama tag, from the user's store or else from the registry."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import write_atomically
from benchlock.base.units import MIB
from benchlock.engines.ollama_server import REGISTRY, WEIGHTS, parse_version
from benchlock.models import download
from benchlock.models.origin import Origin, Piece, cut_short

_SYSTEM_STORES = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
)
# Ollama 0.40 files the default registry's tags under this name: see its manifest/paths.go.
_NEW_REGISTRY_NAME = "ollama.com"
_PART = r"\w[\w.-]*"
_TAG = re.compile(rf"(?:(?:({_PART}(?::\d+)?)/)?({_PART})/)?({_PART})(?::({_PART}))?")


def _split_tag(tag: str) -> tuple[str, str, str, str]:
    """Split a tag into its host, namespace, name and version."""
    if not (match := _TAG.fullmatch(tag)):
        raise BadInputError(f'"{tag}" is not an Ollama tag. Write it as NAME:TAG.')
    host, namespace, name, version = match.groups()
    host = REGISTRY if not host or host.lower() == _NEW_REGISTRY_NAME else host.lower()
    return host, namespace or "library", name, version or "latest"


def _find(folder: Path, parts: Sequence[str]) -> Path | None:
    """Find a file in any letter case, as Ollama does, and prefer the exact spelling."""
    if not parts:
        return folder if os.access(folder, os.R_OK) and folder.is_file() else None
    spellings = [parts[0]]
    with suppress(OSError):
        spellings += sorted(p.name for p in folder.iterdir() if p.name.lower() == parts[0].lower())
    matches = (_find(folder / name, parts[1:]) for name in dict.fromkeys(spellings))
    return next(filter(None, matches), None)


def _stored_manifests(store: Path, tag: str) -> list[Path]:
    """Return a tag's manifests in a store, in the order in which Ollama looks for them."""
    host, *rest = _split_tag(tag)
    new_host = _NEW_REGISTRY_NAME if host == REGISTRY else host
    trees = ("manifests-v2", new_host.replace(":", "%3A")), ("manifests", host)
    paths = (_find(store, (*tree, *rest)) for tree in (*trees, ("manifests", new_host)))
    return list(dict.fromkeys(filter(None, paths)))


def _stores() -> list[Path]:
    stores = [os.environ.get("OLLAMA_MODELS"), Path.home() / ".ollama/models", *_SYSTEM_STORES]
    return [Path(store) for store in stores if store]


def is_pulled(tag: str) -> bool:
    """Return whether the text is a tag that an Ollama on this machine has pulled."""
    return bool(_TAG.fullmatch(tag)) and any(_stored_manifests(store, tag) for store in _stores())


def locate(tags: list[str], models: Path, pinned: str | None = None) -> Origin:
    """Return whichever of the tags the user has, or else the first one from its registry.

    A tag can hold several GGUFs, in which case the one with the `pinned` hash is preferred.
    """
    for tag, store in itertools.product(tags, _stores()):
        if manifests := _stored_manifests(store, tag):
            return _choose_variant(tag, manifests, store, None, pinned)
    tag = tags[0]
    parts = _split_tag(tag)
    store = models / "ollama"
    if parts[0] == REGISTRY and _is_cloud_tag(tag):
        raise _cloud_error(tag)
    if manifest := _find(store / "manifests", parts):
        return _choose_variant(tag, [manifest], store, _repository_url(manifest.parts[-4:]), pinned)
    manifest = store.joinpath("manifests", *parts)
    write_atomically(
        manifest, _fetch_manifest(tag, f"{_repository_url(parts)}/manifests/{parts[3]}")
    )
    try:
        return _choose_variant(tag, [manifest], store, _repository_url(parts), pinned)
    except BadInputError:
        manifest.unlink(missing_ok=True)  # The registry may have a better one next time.
        raise


def unmet_requirement(origin: Origin, version: str | None) -> str | None:
    """Return why an Ollama of this version is too old for a tag, going by the tag's config."""
    required = str(_config(origin.companions[-1]).get("requires", "")) if origin.companions else ""
    actual = parse_version(version)
    if any(actual) and len(actual) == 3 and actual < parse_version(required):
        return f"the tag needs Ollama {required} or later, and this is {version}"
    return None


def _repository_url(parts: Sequence[str]) -> str:
    scheme = "http" if parts[0].startswith(("127.0.0.1", "localhost")) else "https"
    return f"{scheme}://{parts[0]}/v2/{parts[1]}/{parts[2]}"


def _is_cloud_tag(tag: str) -> bool:
    """Return whether a tag names a cloud model, by the rule of Ollama's parseSourceSuffix."""
    return _split_tag(tag)[3].lower().rpartition("-")[2] == "cloud"


def _cloud_error(tag: str) -> BadInputError:
    return BadInputError(
        f'"{tag}" is a cloud model: it has no weights, and runs on a remote machine. '
        "Name a tag that has weights."
    )


def _fetch_manifest(tag: str, url: str) -> str:
    import requests

    def request() -> requests.Response:
        accept = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
        response = requests.get(url, headers=accept, timeout=30)
        if response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.UNAUTHORIZED):
            raise BadInputError(
                f'"{tag}" is neither in your Ollama store nor in its registry. See `ollama list`.'
            )
        if response.status_code == HTTPStatus.PRECONDITION_FAILED:
            raise MissingRequirementError(
                f'The registry gives "{tag}" only to a recent Ollama (HTTP 412). Update Ollama and '
                f"run `ollama pull {tag}`; benchlock will then find the tag in your store."
            )
        response.raise_for_status()
        return response

    try:
        return json.dumps(download.with_rate_limit(url, request).json())
    except requests.RequestException as error:
        raise MissingRequirementError(
            f'"{tag}" is not in your Ollama store, and its registry cannot be reached '
            f"({type(error).__name__}). Check the network, or point $OLLAMA_MODELS at the store."
        ) from error


@contextmanager
def _read_manifest(tag: str, manifest: Path) -> Iterator[dict[str, Any]]:
    """Yield a manifest's content, and report any error in using it as a damaged manifest."""
    try:
        yield json.loads(manifest.read_bytes())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInputError(f"{manifest} is damaged. Remove it and pull {tag} again.") from error


def _sha256(entry: dict[str, Any]) -> str:
    [sha256] = re.findall(r"^sha256:([0-9a-f]{64})$", entry["digest"])
    return str(sha256)


def _variants(tag: str, manifest: Path, store: Path, repository: str | None) -> list[Path]:
    """Return a plain manifest itself, or the GGUF manifests that a manifest list points to.

    The one for the llama.cpp runner comes first, since both llama.cpp and Ollama can load it.
    """
    with _read_manifest(tag, manifest) as content:
        if "manifests" not in content:
            return [manifest]
        entries = [entry for entry in content["manifests"] if entry.get("runner") != "mlx"]
        entries.sort(key=lambda entry: entry.get("runner") != "llamacpp")
        paths = {sha256: store / f"blobs/sha256-{sha256}" for sha256 in map(_sha256, entries)}
    for sha256, path in paths.items():
        if repository and not path.is_file():
            write_atomically(path, _fetch_manifest(tag, f"{repository}/blobs/sha256:{sha256}"))
    return [path for path in paths.values() if path.is_file()]


def _choose_variant(
    tag: str, manifests: list[Path], store: Path, repository: str | None, pinned: str | None
) -> Origin:
    """Return the variant of a tag that has the pinned hash, or else the first that is complete."""
    origins = []
    errors = []
    for manifest in manifests:
        for variant in _variants(tag, manifest, store, repository):
            try:
                origins.append(_origin(tag, variant, store, repository))
            except BadInputError as error:
                errors.append(error)
    if not origins:
        raise errors[0] if errors else _no_gguf_error(tag)
    return next((origin for origin in origins if origin.pieces[0].sha256 == pinned), origins[0])


def _no_gguf_error(tag: str) -> BadInputError:
    return BadInputError(
        f'"{tag}" has no GGUF weights of its own in one file. It may be an MLX model, or a split '
        "one. Name another tag."
    )


def _config(piece: Piece) -> dict[str, Any]:
    """Return a tag's config, or an empty one if it cannot be read."""
    with suppress(OSError, ValueError, TypeError, download.UnreachableError), piece.open() as file:
        return dict(json.loads(file.read(MIB)))
    return {}


def _origin(tag: str, manifest: Path, store: Path, repository: str | None) -> Origin:
    weights: list[Piece] = []
    companions = [Piece.local("manifest", manifest)]
    with _read_manifest(tag, manifest) as content:
        # A cloud model's layers are null: https://github.com/unslothai/unsloth/pull/5220
        layers = content["layers"] or []
        for layer in (*layers, content["config"]):
            sha256 = _sha256(layer)
            role = layer["mediaType"].rpartition(".")[2]
            url = repository and f"{repository}/blobs/sha256:{sha256}"
            piece = Piece(role, int(layer["size"]), store / f"blobs/sha256-{sha256}", sha256, url)
            (weights if layer["mediaType"] == WEIGHTS else companions).append(piece)
    is_remote = companions[-1].is_on_disk and _config(companions[-1]).get("remote_host")
    if not layers or is_remote or (not weights and _is_cloud_tag(tag)):
        raise _cloud_error(tag)
    if len(weights) != 1:
        raise _no_gguf_error(tag)
    for piece in () if repository else (*weights, *companions):
        if not piece.path.is_file():
            raise BadInputError(f"{piece.path} is missing. Run `ollama pull {tag}`.")
        if not download.is_whole(piece.path, piece.size):
            raise cut_short(piece.path, piece.size, f"Remove it and run `ollama pull {tag}`.")
    return Origin(weights, companions=companions)
