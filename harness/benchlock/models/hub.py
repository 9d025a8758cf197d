"""Models that are on Hugging Face, or already in the user's Hugging Face cache.

huggingface_hub is slow to import, so only the functions that call it load it.
"""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from benchlock.base.errors import BadInputError, BenchlockError, MissingRequirementError, nearest
from benchlock.base.files import sha256_of, write_atomically
from benchlock.base.validation import Record
from benchlock.manifest import quants
from benchlock.manifest.model_source import BEST, Locked, ModelSource
from benchlock.manifest.overrides import FILES
from benchlock.models.download import REFUSALS, is_whole, with_rate_limit
from benchlock.models.origin import CONFIG, Origin, Piece, parts_of, safetensors_among, side_files

log = logging.getLogger(__name__)
_TIMEOUT_S = 30
_COMMIT = re.compile("[0-9a-f]{40}")
_SHA256 = re.compile("[0-9a-f]{64}")
# llama.cpp knows these draft heads by name: see gguf_filename_is_model in common/download.cpp.
_HEAD = "mtp|eagle3|dflash|dspark"
_COMPANION = re.compile(
    rf"(?i)mmproj|(^|/)(imatrix|{_HEAD})(?![a-z0-9])[^/]*$|(^|/)({_HEAD})/|\.imatrix\.gguf$"
)
# In the middle of a name these may be a companion's mark, or say how a whole model was made.
_DOUBTFUL = (*_HEAD.split("|"), "imatrix", "draft", "lora", "adapter")


class NoSuchQuantError(BadInputError):
    """The repository has the model, but only in other quants."""


def is_companion(name: str) -> bool:
    """Return whether a file only accompanies a model, as a projector or a draft head does."""
    file = PurePosixPath(name).name
    # Models that were quantized with an importance matrix often say so, beside their quant.
    is_matrix = "imatrix" in file.lower() and not quants.quant_in(file)
    return is_matrix or bool(_COMPANION.search(name))


def _models_among(ggufs: list[str]) -> list[str]:
    models = [name for name in ggufs if not is_companion(name)]
    for word in _DOUBTFUL:
        mark = re.compile(rf"(?i)(?<![a-z0-9]){word}(?![a-z0-9])[^/]*$")
        # Where every file has the word, it is part of the model's own name.
        models = [name for name in models if not mark.search(name)] or models
    return models


def _of_quant(names: list[str], quant: str) -> list[str]:
    """Return the files that have a quant anywhere in their name, or else in their folder's.

    Where several do, the plainest are taken: m-Q4_K_M goes before m.i1-Q4_K_M and m-Q4_K_M-v2.
    """
    word = re.escape(quant)
    at_end = re.compile(rf"(?i)(?<![a-z0-9]){word}(-\d{{5}}-of-\d{{5}})?\.gguf$")
    prefixed = re.compile(rf"(?i){quants.PREFIX}{word}")
    ranks = {
        name: (not at_end.search(name), bool(prefixed.search(name)))
        for name in names
        if quants.has_quant(name, quant)
    }
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def _with_parts(repository: str | None, file: str, names: list[str]) -> list[str]:
    files = [name for name in names if name.lower().endswith(FILES)]
    if missing := next((part for part in parts_of(file) if part not in files), None):
        raise BadInputError(f'{repository} has no GGUF "{missing}". {nearest(missing, files)}')
    return parts_of(file)


def _most_precise(models: list[str], sizes: Mapping[str, int], has_safetensors: bool) -> list[str]:
    """Return an unquantized GGUF, or else the largest one unless safetensors can stand in."""
    unquantized = [name for quant in ("BF16", "F16", "F32") for name in _of_quant(models, quant)]
    if unquantized or has_safetensors or not models:
        return unquantized[:1]
    return [max(models, key=lambda name: sum(sizes.get(part, 0) for part in parts_of(name)))]


def _choose_files(source: ModelSource, sizes: Mapping[str, int], was_converted: bool) -> list[str]:
    """Return the names of the model's files, given the size of every file in the repository.

    `was_converted` means that a lock pins a conversion, which no GGUF of the repository can match.
    """
    names = sorted(sizes)
    if source.config_only:
        if CONFIG not in names:
            raise BadInputError(f"{source.hub} has no {CONFIG}. Name another repository.")
        return [CONFIG]
    if source.format == "safetensors" and (safetensors := safetensors_among(names, True)):
        return safetensors
    if source.file:
        return _with_parts(source.hub, source.file, names)
    ggufs = [name for name in names if name.lower().endswith(".gguf") and name == parts_of(name)[0]]
    models = _models_among(ggufs)
    safetensors = safetensors_among(names, False)
    if source.quant == BEST:
        fitting = _most_precise(models, sizes, bool(safetensors))
    else:
        fitting = _of_quant(models, source.quant) if source.quant else models
    if safetensors and (was_converted or len(fitting) != 1):
        return safetensors
    if len(fitting) == 1:
        return _with_parts(source.hub, fitting[0], names)
    if fitting:
        raise BadInputError(f'{source.hub}: set "file" to one of {", ".join(fitting)}.')
    others = _of_quant(ggufs, source.quant) if source.quant and models else ggufs
    aside = f" These files only accompany a model: {', '.join(others)}." if others else ""
    if models:
        raise NoSuchQuantError(
            f'{source.hub} has no model in {source.quant}. Change "quant", or set "file" to one '
            f"of {', '.join(models)}.{aside}"
        )
    raise BadInputError(
        f"{source.hub} has neither a model's GGUF nor safetensors. Name another repository.{aside}"
    )


class Listing(Record):
    """The files of a repository at one commit."""

    commit: str
    files: dict[str, tuple[int, str | None]]
    """Each file's size and, for the large ones, its SHA-256."""

    @property
    def masked(self) -> set[str]:
        """The files whose hash is hidden, as it is from a user without access to a gated model.

        https://github.com/huggingface/huggingface.js/issues/945
        """
        hashes = {name: sha256 for name, (_, sha256) in self.files.items() if sha256}
        return {name for name, sha256 in hashes.items() if not _SHA256.fullmatch(sha256)}


def locate(
    source: ModelSource, repository: str, revision: str, models: Path, locked: Locked | None = None
) -> Origin:
    """Return a repository's files for a model. A GGUF with the locked hash wins over any name."""
    listing = _listing(repository, revision, models)
    sizes = {name: size for name, (size, _) in listing.files.items()}
    chosen = [name for name in sizes if locked and listing.files[name][1] == locked.sha256]
    if len(chosen) != 1 or not chosen[0].lower().endswith(".gguf"):
        chosen = _choose_files(source, sizes, bool(locked and locked.source_sha256))
    others = side_files(sizes) if source.format == "safetensors" and not source.config_only else []
    return _origin(repository, listing, models, chosen, others)


def every_gguf(repository: str, revision: str, models: Path) -> list[Origin]:
    """Return the files of every GGUF model in a repository, usually one for each quant."""
    listing = _listing(repository, revision, models)
    ggufs = [name for name in sorted(listing.files) if name.lower().endswith(".gguf")]
    firsts = _models_among([name for name in ggufs if name == parts_of(name)[0]])
    wholes = (parts for parts in map(parts_of, firsts) if listing.files.keys() >= set(parts))
    return [_origin(repository, listing, models, parts, []) for parts in wholes]


def _folder(repository: str, models: Path) -> Path:
    return models / "hub" / repository.replace("/", "--")


def _origin(
    repository: str, listing: Listing, models: Path, names: list[str], companions: list[str]
) -> Origin:
    import huggingface_hub as hf
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    masked = listing.masked

    def piece(name: str) -> Piece:
        size, sha256 = listing.files[name]
        cached = hf.try_to_load_from_cache(repository, name, revision=listing.commit)
        if isinstance(cached, str) and is_whole(Path(cached), size):
            sha256 = _blob_sha256(Path(cached)) if name in masked else sha256
            return Piece.local(Path(name).name, Path(cached), sha256)
        if name in masked:
            raise _gated_error(repository)
        url = hf.hf_hub_url(repository, name, revision=listing.commit)
        path = _folder(repository, models) / listing.commit / name
        return Piece(Path(name).name, size, path, sha256, url, build_hf_headers())

    return Origin(list(map(piece, names)), listing.commit, list(map(piece, companions)))


def _gated_error(repository: str) -> BadInputError:
    from huggingface_hub import constants, get_token

    page = f"{constants.ENDPOINT}/{repository}"
    if get_token():
        return BadInputError(
            f"{repository} is gated, and your token has no access to it. Accept its terms at "
            f"{page}, and check that $HF_TOKEN may read gated repositories."
        )
    return BadInputError(f"{repository} is gated. Set $HF_TOKEN, and accept its terms at {page}.")


def _listing(repository: str, revision: str, models: Path) -> Listing:
    """List a repository, from Hugging Face if it answers and otherwise from this disk."""

    def path(name: str) -> Path:
        return _folder(repository, models) / "listings" / f"{sha256_of(name)[:16]}.json"

    def read_cached(name: str) -> Listing | None:
        with suppress(FileNotFoundError, ValueError):
            return Listing.model_validate_json(path(name).read_bytes())
        return None

    known = read_cached(revision)
    # A commit's files never change, so a pinned model needs no network after its first run.
    # Earlier releases also cached listings with masked hashes.
    if known and not known.masked and _COMMIT.fullmatch(revision):
        return known
    try:
        listing = _request_listing(repository, revision)
    except (BadInputError, MissingRequirementError):
        if not known or known.masked:
            known = _listing_of_users_cache(repository, revision) or known
        if not known:
            raise
        message = "Hugging Face did not list %s; using revision %s from this disk"
        log.info(message, repository, known.commit)
        return known
    if listing.masked:
        return read_cached(listing.commit) or listing
    for name in {revision, listing.commit}:
        write_atomically(path(name), listing.model_dump_json())
    return listing


def _request_listing(repository: str, revision: str) -> Listing:
    import huggingface_hub as hf
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError

    api = hf.HfApi()
    try:
        about = partial(api.model_info, repository, revision=revision, timeout=_TIMEOUT_S)
        commit = str(with_rate_limit(api.endpoint, about).sha)
        tree = partial(api.list_repo_tree, repository, revision=commit, recursive=True)
        files = {
            entry.path: (entry.size, entry.lfs.sha256 if entry.lfs else None)
            for entry in with_rate_limit(api.endpoint, lambda: list(tree()))
            if isinstance(entry, hf.RepoFile) and ".." not in Path(entry.path).parts
        }
    except BenchlockError:
        raise
    except GatedRepoError as error:
        raise _gated_error(repository) from error
    except RevisionNotFoundError as error:
        raise BadInputError(f'{repository} has no revision "{revision}". Check it.') from error
    except Exception as error:  # The library lets its HTTP client's own errors through.
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in REFUSALS:
            raise BadInputError(
                f"Hugging Face shows no {repository} at {revision} (HTTP {status}). "
                "Check the name; for a private or gated model, set $HF_TOKEN."
            ) from error
        raise MissingRequirementError(
            f"Hugging Face cannot be reached for {repository} ({status or type(error).__name__}). "
            "Check the network or $HF_ENDPOINT, or pass a local file with --model."
        ) from error
    return Listing(commit=commit, files=files)


def _blob_sha256(path: Path) -> str | None:
    """Return the SHA-256 that names the blob behind a file in the user's Hugging Face cache.

    Only one link is followed. The blob may itself link to a shared one that is named by its Xet
    hash, which looks like a SHA-256 and is not one.
    """
    name = path.readlink().name if path.is_symlink() else ""
    return name if _SHA256.fullmatch(name) else None


def _listing_of_users_cache(repository: str, revision: str) -> Listing | None:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    store = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
    reference = store / "refs" / revision
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else revision
    snapshot = store / "snapshots" / commit
    files = {
        str(path.relative_to(snapshot)): (path.stat().st_size, _blob_sha256(path))
        for path in filter(Path.is_file, snapshot.rglob("*"))
    }
    return Listing(commit=commit, files=files) if files else None
