"""The models that the command line names: files, patterns, folders, repositories and tags."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchlock.base.errors import BadInputError
from benchlock.base.spelling import folded, free_name
from benchlock.base.units import count_text
from benchlock.manifest.overrides import FILES, ModelTables
from benchlock.models.hub import is_companion
from benchlock.models.origin import parts_of, safetensors_among, weights_at
from benchlock.models.shape import shape_of

log = logging.getLogger(__name__)
# Hugging Face's cache has the deepest layout in use: hub/REPOSITORY/snapshots/COMMIT/QUANT/FILE.
_DEEPEST_FOLDER = 5
_MOST_FOLDERS = 20_000
_HUB_PAGE = re.compile(
    r"(?i)https?://(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/([^/?#]+)(?:/([^?#]+))?)?/?(?:[?#].*)?"
)


def expand_home(word: str) -> Path:
    """Return a word as a path. Unlike Path.expanduser, this leaves an unknown ~user as it is."""
    return Path(os.path.expanduser(word))  # noqa: PTH111


def is_hub_name(word: str) -> bool:
    """Return whether the word is hf:OWNER/NAME, or the address of a page on Hugging Face."""
    return folded(word).startswith("hf:") or bool(_HUB_PAGE.fullmatch(word))


def is_weights_file(path: Path) -> bool:
    """Return whether a path's suffix or first bytes are those of a model's file."""
    if path.suffix.lower() in (*FILES, ".safetensors"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[]", str(path))) and not path.exists()


def models_named(words: Sequence[str], prefer_ggufs: bool = False) -> ModelTables:
    """Return a manifest's table for each model that the words name, in their order.

    Where a folder, a pattern or the shell brings several files, those that are not whole models
    are left out with a warning. A folder of safetensors is one model, unless it also has GGUF
    files and `prefer_ggufs` is set.
    """
    tables: list[tuple[str, dict[str, Any]]] = []
    for word in words:
        path = expand_home(word)
        if is_hub_name(word):
            tables.append(_hub_table(word))
        elif files := _files_in(path, prefer_ggufs):
            tables += map(_file_table, _whole_models(files, word))
        elif path.exists() or word.startswith(("/", ".", "~")) or path.suffix.lower() in FILES:
            if len(words) == 1 or not path.is_file() or _is_model(path):
                tables.append(_file_table(path))
        else:
            tables.append((word, {"ollama": word}))
    if words and not tables:
        raise BadInputError("None of these files is a whole model. Name a model's GGUF.")
    return _by_unique_name(tables)


def _files_in(path: Path, prefer_ggufs: bool) -> list[Path] | None:
    """Return the GGUF files that a pattern or a folder holds, or None if the path is one model."""
    if is_pattern(path):
        files: list[Path] = []
        for match in sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
            files += _ggufs_under(match) if match.is_dir() else [match]
        if not files:
            raise BadInputError(f"No file matches {path}. Check the pattern.")
        return files
    if not path.is_dir():
        return None
    files = list(_ggufs_under(path))
    is_model = safetensors_among([file.name for file in path.iterdir()], unconverted=False)
    if is_model and not (files and prefer_ggufs):
        return None
    if not files:
        raise BadInputError(
            f"There is no GGUF file in the folder {path} or its subfolders, nor a config.json "
            "with model*.safetensors. Name a folder that has models."
        )
    return files


def _ggufs_under(top: Path) -> Iterator[Path]:
    for count, (folder, subfolders, names) in enumerate(os.walk(top, followlinks=True)):
        if count > _MOST_FOLDERS:
            raise BadInputError(
                f"{top} has more than {_MOST_FOLDERS:,} subfolders. Name the one with the models."
            )
        is_deepest = len(Path(folder).relative_to(top).parts) == _DEEPEST_FOLDER
        subfolders[:] = [] if is_deepest else sorted(n for n in subfolders if n[0] != ".")
        for name in sorted(names):
            if name.lower().endswith(".gguf") and name[0] != ".":
                yield Path(folder, name)


def _whole_models(files: Sequence[Path], word: str) -> list[Path]:
    first_parts = dict.fromkeys(file.with_name(parts_of(file.name)[0]) for file in files)
    if not (usable := list(filter(_is_model, first_parts))):
        raise BadInputError(f"None of the files in {word} is a whole model. Name a model's GGUF.")
    log.info("Found %s in %s.", count_text(len(usable), "model"), word)
    return usable


def _is_model(file: Path) -> bool:
    """Return whether the file is a whole model. If it is not, say why it is left out."""
    if file.suffix.lower() in (".apr", ".safetensors"):
        return True
    if is_companion(file.name):
        log.info("Leaving out %s, which is a projector, a draft head or another companion.", file)
        return False
    try:
        has_weights = bool(shape_of(weights_at(file, unconverted=False).pieces).parameters)
    except (BadInputError, OSError) as error:
        log.warning("Leaving out %s: %s", file.name, error)
        return False
    if not has_weights:
        log.warning("Leaving out %s: it holds no weights.", file.name)
    return has_weights


def _file_table(path: Path) -> tuple[str, dict[str, Any]]:
    path = Path(os.path.abspath(path.parent / parts_of(path.name)[0]))  # noqa: PTH100  # Links keep their names.
    name = re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", path.name)
    return name or path.name, {"path": str(path)}


def _hub_table(word: str) -> tuple[str, dict[str, Any]]:
    table: dict[str, Any]
    if page := _HUB_PAGE.fullmatch(word):
        hub, revision, file = page.groups()
        table = {"hub": hub} | ({"revision": revision} if revision not in (None, "main") else {})
        choice = file if file and file.lower().endswith(FILES) else ""
    else:
        hub, _, choice = word.partition(":")[2].partition(":")
        table = {"hub": hub}
    if choice.lower().endswith(FILES):
        table["file"] = choice
    elif choice:
        table["quant"] = choice.split(",") if "," in choice else choice
    return hub.rpartition("/")[2], table


def _by_unique_name(tables: Sequence[tuple[str, dict[str, Any]]]) -> ModelTables:
    """Drop models that are named twice, and tell those of one name apart by folder or by quant."""
    distinct: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
    for name, table in tables:
        identity = os.path.realpath(table["path"]) if "path" in table else repr(table)
        distinct.setdefault((name, identity), (name, table))
    names = [name for name, _ in distinct.values()]
    by_name: ModelTables = {}
    for name, table in distinct.values():
        longer = name
        choice = table.get("file", table.get("quant"))
        if names.count(name) > 1 and "path" in table:
            longer = f"{Path(table['path']).parent.name}-{name}"
        elif names.count(name) > 1 and isinstance(choice, str):
            longer = Path(choice).stem if "file" in table else f"{name}-{choice}"
        by_name[free_name(longer, by_name)] = table
    return by_name
