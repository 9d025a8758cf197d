"""Models that are on Hugging Face, or already in the user's Hugging Face cache."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.file_download import REGEX_COMMIT_HASH, REGEX_SHA256, repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from benchlock.base.errors import BadInputError, BenchlockError, MissingRequirementError
from benchlock.base.files import sha256_of, write_whole
from benchlock.base.pydantic_models import Record
from benchlock.manifest.lock import Locked
from benchlock.manifest.model_source import ModelSource
from benchlock.models import hub_files
from benchlock.models.download import REFUSALS, is_whole, with_rate_limit
from benchlock.models.origin import Origin, Piece, parts_of, side_files

log = logging.getLogger(__name__)
TIMEOUT_S = 30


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
        return {name for name, sha256 in hashes.items() if not REGEX_SHA256.fullmatch(sha256)}


def locate(
    source: ModelSource, repository: str, revision: str, models: Path, locked: Locked | None = None
) -> Origin:
    """Return a repository's files for a model. A GGUF with the locked hash wins over any name."""
    folder = _folder(repository, models)
    listing = _listing(repository, revision, folder)
    sizes = {name: size for name, (size, _) in listing.files.items()}
    chosen = [name for name in sizes if locked and listing.files[name][1] == locked.sha256]
    if len(chosen) != 1 or not chosen[0].lower().endswith(".gguf"):
        chosen = hub_files.choose(source, sizes, bool(locked and locked.source_sha256))

    others = side_files(sizes) if source.format == "safetensors" and not source.config_only else []
    return _origin(repository, listing, folder, chosen, others)


def every_gguf(repository: str, revision: str, models: Path) -> list[Origin]:
    """Return the files of each model that a repository has as a GGUF, which is one for a quant."""
    folder = _folder(repository, models)
    listing = _listing(repository, revision, folder)
    ggufs = [name for name in sorted(listing.files) if name.lower().endswith(".gguf")]
    firsts = hub_files.models_among([name for name in ggufs if name == parts_of(name)[0]])
    wholes = (parts for parts in map(parts_of, firsts) if listing.files.keys() >= set(parts))
    return [_origin(repository, listing, folder, parts, []) for parts in wholes]


def _folder(repository: str, models: Path) -> Path:
    return models / "hub" / repository.replace("/", "--")


def _origin(
    repository: str, listing: Listing, folder: Path, names: list[str], companions: list[str]
) -> Origin:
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
        path = folder / listing.commit / name
        return Piece(Path(name).name, size, path, sha256, url, build_hf_headers())

    return Origin(list(map(piece, names)), listing.commit, list(map(piece, companions)))


def _gated_error(repository: str) -> BadInputError:
    page = f"{constants.ENDPOINT}/{repository}"
    if hf.get_token():
        return BadInputError(
            f"{repository} is gated, and your token has no access to it. Accept its terms at "
            f"{page}, and check that $HF_TOKEN may read gated repositories."
        )
    return BadInputError(f"{repository} is gated. Set $HF_TOKEN, and accept its terms at {page}.")


def _listing(repository: str, revision: str, folder: Path) -> Listing:
    """List a repository, from Hugging Face if it answers and otherwise from this disk."""

    def path(name: str) -> Path:
        return folder / "listings" / f"{sha256_of(name)[:16]}.json"

    def kept(name: str) -> Listing | None:
        with suppress(FileNotFoundError, ValueError):
            return Listing.model_validate_json(path(name).read_bytes())
        return None

    known = kept(revision)
    # A commit's files never change, so a pinned model needs no network after its first run.
    # Earlier releases also kept listings with masked hashes.
    if known and not known.masked and REGEX_COMMIT_HASH.fullmatch(revision):
        return known
    try:
        listing = _request_listing(repository, revision)
    except (BadInputError, MissingRequirementError):
        stored = (
            _listing_of_users_cache(repository, revision) if not known or known.masked else None
        )
        if not (known := stored or known):
            raise
        message = "Hugging Face did not list %s; using revision %s from this disk"
        log.info(message, repository, known.commit)
        return known
    if listing.masked:
        return kept(listing.commit) or listing
    for name in {revision, listing.commit}:
        write_whole(path(name), listing.model_dump_json())
    return listing


def _request_listing(repository: str, revision: str) -> Listing:
    api = hf.HfApi()
    try:
        about = partial(api.model_info, repository, revision=revision, timeout=TIMEOUT_S)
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
    return name if REGEX_SHA256.fullmatch(name) else None


def _listing_of_users_cache(repository: str, revision: str) -> Listing | None:
    store = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
    reference = store / "refs" / revision
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else revision
    snapshot = store / "snapshots" / commit
    files = {
        str(path.relative_to(snapshot)): (path.stat().st_size, _blob_sha256(path))
        for path in filter(Path.is_file, snapshot.rglob("*"))
    }
    return Listing(commit=commit, files=files) if files else None
