"""The choice, among a repository's files, of those that a manifest's model means."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from benchlock.base.errors import BadInputError, nearest
from benchlock.manifest import quants
from benchlock.manifest.model_source import BEST, ModelSource
from benchlock.manifest.overrides import FILES
from benchlock.models.origin import CONFIG, parts_of, safetensors_among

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
    """Tell whether a file only accompanies a model, as a projector or a draft head does."""
    file = PurePosixPath(name).name
    # Models that were quantized with an importance matrix often say so, beside their quant.
    is_matrix = "imatrix" in file.lower() and not quants.quant_in(file)
    return is_matrix or bool(_COMPANION.search(name))


def models_among(ggufs: list[str]) -> list[str]:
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


def choose(source: ModelSource, sizes: Mapping[str, int], was_converted: bool) -> list[str]:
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
    models = models_among(ggufs)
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
