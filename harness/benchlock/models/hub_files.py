"""Which of a repository's files are the model that a manifest means."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from benchlock.base.errors import BadInputError, nearest
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.overrides import FILES
from benchlock.models.origin import CONFIG, parts_of, safetensors_among

# The draft heads that llama.cpp knows by name: gguf_filename_is_model in its common/download.cpp.
_HEAD = "mtp|eagle3|dflash|dspark"
_COMPANION = re.compile(
    rf"(?i)mmproj|(^|/)(imatrix|{_HEAD})(?![a-z0-9])[^/]*$|(^|/)({_HEAD})/|\.imatrix\.gguf$"
)
# In the middle of a name these may be a companion's mark, or say how a whole model was made.
_DOUBTFUL = (*_HEAD.split("|"), "imatrix", "draft", "lora", "adapter")
_NAMES_QUANT = re.compile(r"(?i)(?<![a-z0-9])([it]?q\d|b?f(16|32)|(mx|nv)fp4)")
# Unsloth's and mradermacher's marks for their own kinds of a quant.
_PREFIX = "(UD|i1)-"


class NoSuchQuantError(BadInputError):
    """The repository has the model, in other quants."""


def _is_companion(name: str) -> bool:
    file = PurePosixPath(name).name
    # Models that were quantized with an importance matrix often say so, beside their quant.
    is_matrix = "imatrix" in file.lower() and not _NAMES_QUANT.search(file)
    return is_matrix or bool(_COMPANION.search(name))


def _models_among(ggufs: list[str]) -> list[str]:
    models = [name for name in ggufs if not _is_companion(name)]
    for word in _DOUBTFUL:
        mark = re.compile(rf"(?i)(?<![a-z0-9]){word}(?![a-z0-9])[^/]*$")
        # Where every file has the word, it is part of the model's own name.
        models = [name for name in models if not mark.search(name)] or models
    return models


def _of_quant(names: list[str], quant: str) -> list[str]:
    """Q4_K_M is also i1-Q4_K_M or Q4_K_M-imatrix, unless there is a plain one."""

    def ending_in(pattern: str) -> list[str]:
        whole = rf"(?i)(?<![a-z0-9]){pattern}(-\d{{5}}-of-\d{{5}})?\.gguf$"
        return [name for name in names if re.search(whole, name)]

    quant = re.escape(quant)
    fitting, prefixed = ending_in(quant), ending_in(_PREFIX + quant)
    plain = [name for name in fitting if name not in prefixed]
    return plain or prefixed or ending_in(rf"{quant}[-_.]imat(rix)?")


def _with_parts(repository: str | None, file: str, names: list[str]) -> list[str]:
    files = [name for name in names if name.lower().endswith(FILES)]
    for part in parts_of(file):
        if part not in files:
            raise BadInputError(f'{repository} has no GGUF "{part}". {nearest(part, files)}')
    return parts_of(file)


def most_precise(source: ModelSource, sizes: Mapping[str, int]) -> list[str]:
    """An unquantized GGUF, else the safetensors, else the largest GGUF."""
    names = sorted(sizes)
    models = _models_among(_first_parts(names))
    whole = [name for quant in ("BF16", "F16", "F32") for name in _of_quant(models, quant)]
    if not whole and (safetensors := safetensors_among(names, False)):
        return safetensors
    if not models:
        return choose(source.model_copy(update={"quants": None}), names)
    largest = max(models, key=lambda name: sum(sizes.get(part, 0) for part in parts_of(name)))
    return _with_parts(source.hub, next(iter(whole), largest), names)


def _first_parts(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".gguf") and name == parts_of(name)[0]]


def choose(source: ModelSource, names: list[str]) -> list[str]:
    if source.config_only:
        if CONFIG not in names:
            raise BadInputError(f"{source.hub} has no {CONFIG}. Name another repository.")
        return [CONFIG]
    if source.format == "safetensors" and (safetensors := safetensors_among(names, True)):
        return safetensors
    if source.file:
        return _with_parts(source.hub, source.file, names)
    ggufs = _first_parts(names)
    models = _models_among(ggufs)
    fitting = _of_quant(models, source.quant) if source.quant else models
    if len(fitting) == 1:
        return _with_parts(source.hub, fitting[0], names)
    if safetensors := safetensors_among(names, False):
        return safetensors
    if fitting:
        raise BadInputError(f'{source.hub}: set "file" to one of {", ".join(fitting)}.')
    others = _of_quant(ggufs, source.quant) if source.quant and models else ggufs
    aside = f" Passed over as companions of a model: {', '.join(others)}." if others else ""
    if models:
        raise NoSuchQuantError(
            f'{source.hub} has no model in {source.quant}. Change "quant", or set "file" to one '
            f"of {', '.join(models)}.{aside}"
        )
    raise BadInputError(
        f"{source.hub} has neither a model's GGUF nor safetensors. Name another repository.{aside}"
    )
