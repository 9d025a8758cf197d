"""The work of `benchlock estimate`: find a model's files, and read only their headers."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.units import MIB
from benchlock.base.validation import parse
from benchlock.hardware import target
from benchlock.manifest import quants
from benchlock.manifest.model_source import ModelSource
from benchlock.models import hub, ollama_tags
from benchlock.models.origin import Origin, weights_at
from benchlock.models.shape import shape_of
from benchlock.records.weights import Shape
from benchlock.run.model_words import models_named
from benchlock.speed import verdicts
from benchlock.speed.estimates import Estimate, Estimator, ModelEstimate
from benchlock.speed.verdicts import observations

log = logging.getLogger(__name__)
# Ollama and llama.cpp's -hf both take this quant when none is named.
_USUAL_QUANT = "Q4_K_M"
_HEADERS_AT_ONCE = 4


def _origins(source: ModelSource, folder: Path) -> list[Origin]:
    if source.path:
        return [weights_at(Path(source.path), unconverted=False)]
    if not source.hub:
        return [ollama_tags.locate(source.names, folder, None)]
    revision = source.revision or "main"
    if not source.file and not source.quants:
        return hub.every_gguf(source.hub, revision, folder) or [
            hub.locate(source, source.hub, revision, folder)
        ]
    chosen = (source.model_copy(update={"quants": quant}) for quant in source.by_quant("").values())
    return [hub.locate(one, source.hub, revision, folder) for one in chosen]


def _shape(name: str, origin: Origin) -> Shape:
    if origin.is_safetensors or origin.pieces[0].name.lower().endswith(".apr"):
        raise BadInputError(
            f"{name} has no such GGUF, and an estimate reads a GGUF's header. Name a GGUF file, "
            "an Ollama tag, or a repository of GGUF files, whose name usually ends in -GGUF."
        )
    shape = shape_of(origin.pieces)
    if not shape.layers or shape.pass_parameters <= shape.output_parameters:
        raise BadInputError(f"{name} holds no layers of weights. Name a model's GGUF.")
    # A file's name tells UD-Q4_K_XL from Q4_K_M, which its header does not.
    return shape.model_copy(update={"quant": quants.quant_in(origin.pieces[0].name) or shape.quant})


def _shapes(word: str, folder: Path) -> list[tuple[str, Shape]]:
    """Return the name and shape of each model that the word means, the smallest first."""
    origins = []
    for name, table in models_named([word]).items():
        source = parse(ModelSource, table, word)
        for origin in _origins(source, folder):
            is_file = source.hub and not origin.is_safetensors
            origins.append((PurePosixPath(origin.pieces[0].name).stem if is_file else name, origin))

    def shape_or_none(name: str, origin: Origin) -> Shape | None:
        try:
            return _shape(name, origin)
        except BenchlockError as error:
            if len(origins) == 1:
                raise
            log.warning("Leaving out %s: %s", name, error)
            return None

    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        shapes = list(pool.map(lambda pair: shape_or_none(*pair), origins))
    named = [(name, shape) for (name, _), shape in zip(origins, shapes, strict=True) if shape]
    if not named:
        raise BadInputError(f"No model of {word} could be read. The warnings above say why.")
    return sorted(named, key=lambda pair: pair[1].tensor_bytes)


def _usual(estimates: Sequence[ModelEstimate]) -> ModelEstimate:
    """Return the usual quant, or else the largest that fits, or else the smallest."""
    usual = (estimate for estimate in estimates if estimate.quant == _USUAL_QUANT)
    fitting = (estimate for estimate in reversed(estimates) if estimate.fits)
    return next(usual, None) or next(fitting, estimates[0])


def estimate(
    word: str, card: str | None, gpus: Sequence[str], depth: int, folder: Path
) -> Estimate:
    """Return what to expect of the model that `word` names, on this machine or on another card."""
    chosen = target.resolve(card, gpus, None, absent_ok=True)
    hardware = chosen.hardware
    host = chosen.machine.host
    if chosen.absent:
        estimator = Estimator(hardware, None, depth)
    else:
        by_engine = observations(verdicts.runs_on(hardware, host))
        earlier = by_engine.get("llama.cpp") or by_engine.get("ollama", [])
        estimator = Estimator(hardware, host.memory_mib and host.memory_mib * MIB, depth, earlier)
    estimates = [estimator.estimate(name, shape) for name, shape in _shapes(word, folder)]
    return Estimate(
        **dict(_usual(estimates)),
        hardware=hardware.name,
        title=hardware.title,
        available_bytes=estimator.available_bytes,
        depth=depth,
        quants=estimates,
    )
