"""One model in several quants: a list of them, and the one that the others are measured against."""

import re
from typing import Any

from benchlock.manifest.benchmark import as_list
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import BEST, ModelSource

UNQUANTIZED_BITS = 16
_QUANT = re.compile(
    r"(?i)(?<![a-z0-9])(?:ud-|i1-)?(?:[it]?q|b?fp?|mxfp)(\d+)(?:_[a-z0-9]+)*(?![a-z0-9])"
)


def one_each(manifest: Manifest) -> dict[str, Any]:
    """The manifest's data, with a model for each quant of a list."""
    data, models = manifest.as_written(), {}
    names = {name: source.by_quant(name) for name, source in manifest.models.items()}
    for name, source in manifest.models.items():
        for own, quant in names[name].items():
            is_list = isinstance(source.quants, list)
            models[own] = data["models"][name] | ({"quant": quant} if is_list else {})
    for benchmark in data["benchmarks"]:
        for table in (benchmark, *benchmark.get("exclude", ())):
            for key in table.keys() & {"model", "draft_model", "reference"}:
                if any(each in names and each not in models for each in as_list(table[key])):
                    table[key] = [
                        n for each in as_list(table[key]) for n in names.get(each, [each])
                    ]
    return data | {"models": models}


def _identity(source: ModelSource) -> tuple[str | None, ...]:
    """Equal for the quants of one model."""
    if source.family:
        return (source.family,)
    if source.hub:
        return source.hub.lower(), source.revision
    name = source.path or source.ollama or source.served_as or ""
    folder, _, file = name.rpartition("/")
    return folder, _QUANT.sub("", file.lower()), None


def _bits(source: ModelSource) -> int:
    """0 where only the weights themselves can tell."""
    if source.quant == BEST or (source.hub and not source.quant and not source.file):
        return UNQUANTIZED_BITS
    name = source.quant or source.file or source.path or source.ollama or ""
    found = _QUANT.findall(name.rpartition("/")[2])
    if not found and source.path and not source.path.lower().endswith(".gguf"):
        return UNQUANTIZED_BITS
    return int(found[-1]) if found else 0


def reference_of(manifest: Manifest, name: str) -> str:
    """The most precise of the manifest's models that hold the same weights."""
    own = manifest.models[name]
    kin = [
        other
        for other, source in manifest.models.items()
        if _identity(source) == _identity(own) and source.given_as == "gguf"
    ]
    sources = (manifest.models[other] for other in kin)
    quantized = {each.path for each in sources if each.path and each.quant}

    def precision(other: str) -> tuple[bool, int]:
        source = manifest.models[other]
        return source.path in quantized and not source.quant, _bits(source)

    return max(kin, key=precision, default=name)


def with_references(manifest: Manifest) -> dict[str, Any]:
    """The manifest's data, with the source of each model whose quality needs it as a reference."""
    data, added = manifest.as_written(), dict[str, Any]()
    for benchmark in manifest.benchmarks:
        axes = benchmark.axes()
        if "quality" not in axes["workload"] or "reference" in axes:
            continue
        for name in axes.get("model", manifest.measured_models):
            best = manifest.models[closest := reference_of(manifest, name)]
            has_more = best.hub or (best.quant and not best.served_as)
            if has_more and _bits(best) < UNQUANTIZED_BITS and best.given_as == "gguf":
                kept = best.model_dump(include={"hub", "revision", "path", "ollama", "family"})
                source = {key: each for key, each in kept.items() if each} | {"quant": BEST}
                own = f"{closest.removesuffix(f'-{best.quant}')}-reference"
                added[f"{own}-2" if own in manifest.models else own] = source
    for benchmark in data["benchmarks"] if added else ():
        benchmark.setdefault("model", manifest.measured_models)
    return data | {"models": data["models"] | added}
