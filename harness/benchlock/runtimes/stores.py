"""Lists and frees what benchlock keeps between runs, on the disk and in container engines.

The user may keep other things in the same folders, so a thing is listed only where there is proof
that benchlock made it.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NoReturn, get_args

from pydantic import Field

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError, nearest
from benchlock.base.spelling import fixed_word
from benchlock.base.validation import Record
from benchlock.builds.docker_engine import DockerEngine, docker_errors
from benchlock.runtimes.remote import VOLUME

log = logging.getLogger(__name__)
Kind = Literal["models", "tools", "builds", "images", "stages"]
# These subfolders of the cache hold the folders that `cache.made` fills.
_MADE_FOLDERS: dict[str, Kind] = {
    **dict.fromkeys(("prefixes", "sif"), "tools"),
    **dict.fromkeys(("compiled", "sources", "mirrors", "recipes"), "builds"),
}
# Other programs fill these folders, each of which is or lies in a `cache.tool_folder`.
_TOOL_FOLDERS: dict[str, Kind] = {
    **dict.fromkeys(("packages/pkgs", "archives", "launchers"), "tools"),
    **dict.fromkeys(("ccache", "cuda", "image-homes"), "builds"),
}
_REPOSITORIES: dict[str, Kind] = {"benchlock": "images", "benchlock-stage": "stages"}


class Item(Record):
    """One thing that can be freed: some files, a container image or a volume."""

    kind: Kind
    name: str
    bytes: int | None = None
    path: Path | None = None
    engine: str | None = None
    """The container engine that holds an item which has no path."""
    parts: list[Path] = Field(default_factory=list, exclude=True)
    """The files and folders that benchlock made, in the order in which they are removed."""


def _size(parts: Sequence[Path], seen_inodes: set[int]) -> int:
    """Return the disk space in use. A file with several hard links counts where it is first met."""
    total = 0
    for part in parts:
        inside = (f"{parent}/{name}" for parent, _, names in os.walk(part) for name in names)
        for file in inside if part.is_dir() else [part]:
            with suppress(OSError):
                if (status := os.lstat(file)).st_ino not in seen_inodes:
                    total += status.st_blocks * 512
                    seen_inodes.add(status.st_ino)
    return total


def _made_folders(parent: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder that `cache.made` began, with its parts."""
    for folder in sorted(parent.glob(f"*{'[0-9a-f]' * 12}*/")):
        if cache.lock_of(folder).is_file() and folder.is_dir() and not folder.is_symlink():
            # The mark goes first, so that a half-removed folder never counts as complete.
            yield folder, [folder / cache.COMPLETE, folder, cache.lock_of(folder)]


def _downloads(folder: Path) -> list[Path]:
    """Return the files that benchlock downloaded into a folder, with their locks."""
    files = []
    for lock in sorted(folder.rglob(".?*.lock")):
        name = lock.name[1:].removesuffix(".lock")
        files += [lock.with_name(name), lock.with_name(f"{name}.partial"), lock]
    return [file for file in files if file.is_file()]


def _ollama_downloads(store: Path) -> list[Path]:
    """Return the files of benchlock's Ollama store, or nothing if the user's Ollama shares it."""
    blobs = _downloads(store / "blobs")
    theirs = filter(None, (os.environ.get("OLLAMA_MODELS"), "~/.ollama/models"))
    is_theirs = any(Path(path).expanduser().resolve() == store.resolve() for path in theirs)
    if is_theirs or set(store.glob("blobs/sha256-*")) - set(blobs):
        return []
    digests = [blob.name.removesuffix(".partial").replace("-", ":").encode() for blob in blobs]
    manifests = filter(Path.is_file, store.glob("manifests/*/*/*/*"))
    return [file for file in manifests if any(map(file.read_bytes().__contains__, digests))] + blobs


def _on_disk(models: Path) -> Iterator[Item]:
    for folder in sorted(models.glob("hub/*")):
        if listings := sorted(folder.glob(f"listings/{'[0-9a-f]' * 16}.json")):
            name = folder.name.replace("--", "/")
            yield Item(kind="models", name=name, path=folder, parts=_downloads(folder) + listings)
    for folder, parts in _made_folders(models / "converted"):
        product = next((file.name for file in folder.glob("model*")), "unfinished")
        name = f"converted/{folder.name} ({product})"
        yield Item(kind="models", name=name, path=folder, parts=parts)
    if parts := _ollama_downloads(models / "ollama"):
        yield Item(kind="models", name="models/ollama", path=models / "ollama", parts=parts)
    for root in dict.fromkeys((cache.root(), cache.plain_root())):
        for parent, kind in _MADE_FOLDERS.items():
            for folder, parts in _made_folders(root / parent):
                yield Item(kind=kind, name=f"{parent}/{folder.name}", path=folder, parts=parts)
    for name, kind in _TOOL_FOLDERS.items():
        folder = cache.root() / name
        is_marked = (cache.root() / name.partition("/")[0] / cache.TOOL_MARK).is_file()
        # Release 0.1.0 left no mark, but the default folder is benchlock's by its name.
        is_ours = is_marked or cache.root() == cache.default_root()
        if is_ours and folder.is_dir() and not folder.is_symlink():
            yield Item(kind=kind, name=name, path=folder, parts=[folder])


def _in_engine(engine: DockerEngine) -> Iterator[Item]:
    for repository, kind in _REPOSITORIES.items():
        for tag, size in engine.tags(repository).items():
            if re.fullmatch(rf"{repository}:.*-[0-9a-f]{{12}}", tag):
                yield Item(kind=kind, name=tag, bytes=size, engine=engine.name)
    if VOLUME in (volume.name for volume in engine.client.volumes.list(filters={"name": VOLUME})):
        yield Item(kind="models", name=VOLUME, engine=engine.name)


def _remove(item: Item, engines: Mapping[str, DockerEngine]) -> None:
    if item.engine:
        api = engines[item.engine].client.api
        remove = api.remove_volume if item.name == VOLUME else api.remove_image
        remove(item.name)
    for part in item.parts:
        if part.is_dir():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)
    for parent, _, _ in os.walk(item.path, topdown=False) if item.path else ():
        with suppress(OSError):  # A folder stays if it holds anything of the user's.
            Path(parent).rmdir()


def _refuse() -> NoReturn:
    raise MissingRequirementError(
        f"A run is using {cache.root()}. Let it end, and repeat the command."
    )


def _select(items: Sequence[Item], words: Sequence[str]) -> list[Item]:
    def names(item: Item) -> set[str]:
        return {"all", item.kind, item.name.partition(" ")[0].lower()}

    known = {"all", *get_args(Kind)}.union(*map(names, items))
    words = [fixed_word(word, known) for word in words]
    for word in words:
        if word not in known:
            raise BadInputError(
                f"--free {word}: the cache has no such thing. {nearest(word, known)}"
            )
    return [item for item in items if names(item).intersection(words)]


def list_and_free(free: Sequence[str], models: Path) -> tuple[list[Item], list[Item]]:
    """Free the items that `free` names. Return the items that are kept, and the freed ones."""
    from docker.errors import APIError

    seen_inodes: set[int] = set()
    items = [
        item.model_copy(update={"bytes": _size(item.parts, seen_inodes)})
        for item in _on_disk(models)
    ]
    engines = {engine.name: engine for engine in DockerEngine.all_present()}
    with docker_errors("list its images"):
        items += (item for engine in engines.values() for item in _in_engine(engine))
    freed = []
    if chosen := _select(items, free):
        with cache.in_use(_refuse, alone=True), docker_errors("remove an image"):
            for item in chosen:
                try:
                    _remove(item, engines)
                    freed.append(item)
                except APIError as error:
                    log.warning("%s was not freed: %s.", item.name, error.explanation)
    return [item for item in items if item not in freed], freed
