"""Quants: their names in files, lists of them, and the reference that each is scored against."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from benchlock.manifest.manifest import Manifest, as_list
from benchlock.manifest.model_source import BEST, ModelSource

_UNQUANTIZED_BITS = 16
# Unsloth and mradermacher mark their own kinds of a quant with these prefixes.
PREFIX = "(?:UD|i1)-"
# The suffixes are listed, so that a word after a quant, as in q4_0_v2, is not taken for part of it.
_QUANT = re.compile(
    rf"(?i)(?<![a-z0-9])(?:{PREFIX})?"
    r"(?P<quant>(?:[it]?q\d|b?fp?(?:8|16|32)|(?:mx|nv)?fp[48])"
    r"(?:_(?:\d{1,2}|[a-z]|x{1,2}[sml]|k[a-z]{1,2}|nl|bn|[rg]\d+|moe|e\dm\d))*)(?![a-z0-9])"
)
_END_OF_NAME = re.compile(r"(?i)(-\d{5}-of-\d{5})?(\.gguf)?")


def _bits_of(quant: str) -> int:
    return int(re.findall(r"\d+", quant)[0])


def _preference(match: re.Match[str]) -> tuple[bool, bool, int]:
    ends_name = bool(_END_OF_NAME.fullmatch(match.string, match.end()))
    return ends_name, _bits_of(match["quant"]) < _UNQUANTIZED_BITS, match.start()


def quant_in(path: str) -> str | None:
    """Return the quant that a file's name states, or else its folder's, without any prefix.

    A name may also mention what the file was made from, as in m-BF16-Q4_0 or m-Q4_0-from-BF16. So
    a quant at the end of the name is preferred, and then the last one that is not a 16-bit float.
    """
    without_origin = re.sub(r"(?i)(?<=[-_.])from[-_.][a-z]+\d\w*", "from", path)
    for name in reversed(without_origin.split("/")[-2:]):
        if matches := list(_QUANT.finditer(name)):
            return max(matches, key=_preference)["quant"].upper()
    return None


def has_quant(path: str, quant: str) -> bool:
    """Return whether a file's name says that it is in this quant, wherever in the name that is."""
    is_mentioned = re.search(rf"(?i)(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9])", path)
    return bool(is_mentioned) and quant_in(quant) in (None, quant_in(path))


def split_quant_lists(manifest: Manifest) -> dict[str, Any]:
    """Return the manifest's data with a separate model for each quant of a list."""
    data = manifest.as_written()
    models = {}
    names = {name: source.by_quant(name) for name, source in manifest.models.items()}
    for name, table in data["models"].items():
        for new_name, quant in names[name].items():
            models[new_name] = table if new_name == name else table | {"quant": quant}
    rename_in_benchmarks(data, {name: names[name] for name in names if name not in models})
    return data | {"models": models}


def rename_in_benchmarks(data: dict[str, Any], names: Mapping[str, Iterable[str]]) -> None:
    """Replace each of these models with several, wherever a manifest's benchmarks name it."""
    for benchmark in data["benchmarks"]:
        for table in (benchmark, *benchmark.get("exclude", ())):
            for key in table.keys() & {"model", "draft_model", "reference"}:
                listed = as_list(table[key])
                if any(name in names for name in listed):
                    table[key] = [new for name in listed for new in names.get(name, [name])]


def _family_key(source: ModelSource) -> tuple[str | None, ...]:
    """Return a key that is equal for the quants of one model."""
    if source.family:
        return (source.family,)
    if source.hub:
        return source.hub.lower(), source.revision
    name = source.path or source.ollama or source.served_as or ""
    folder, _, file = name.rpartition("/")
    # A split model often has a folder of its own, which is named after its quant.
    parent, _, last = folder.rpartition("/")
    folder = parent if _QUANT.fullmatch(last) else folder
    stem = re.sub(r"-\d{5}-of-\d{5}", "", _QUANT.sub("", file.lower()))
    return folder, " ".join(re.findall(r"[^\W_]+", stem)), None


def _bits(source: ModelSource) -> int:
    """Return the bits per weight that a model's name implies, or 0 if it implies none."""
    if source.quant == BEST or (source.hub and not source.quant and not source.file):
        return _UNQUANTIZED_BITS
    name = source.quant or source.file or source.path or source.ollama or ""
    quant = quant_in(name.rpartition("/")[2])
    if not quant and source.path and not source.path.lower().endswith(".gguf"):
        return _UNQUANTIZED_BITS
    return _bits_of(quant) if quant else 0


def reference_of(manifest: Manifest, name: str) -> str:
    """Return the most precise of the manifest's models that are quants of the same weights."""
    family = _family_key(manifest.models[name])
    relatives = [
        other
        for other, source in manifest.models.items()
        if _family_key(source) == family and source.given_as == "gguf"
    ]
    sources = (manifest.models[other] for other in relatives)
    quantized = {source.path for source in sources if source.path and source.quant}

    def precision(other: str) -> tuple[bool, int]:
        source = manifest.models[other]
        return source.path in quantized and not source.quant, _bits(source)

    return max(relatives, key=precision, default=name)


def with_references(manifest: Manifest) -> dict[str, Any]:
    """Return the manifest's data with an unquantized model added where `quality` needs one."""
    data = manifest.as_written()
    added: dict[str, Any] = {}
    for benchmark in manifest.benchmarks:
        axes = benchmark.axes()
        if "quality" not in axes["workload"] or "reference" in axes:
            continue
        for name in axes.get("model", manifest.measured_models):
            best = manifest.models[closest := reference_of(manifest, name)]
            has_better_source = best.hub or (best.quant and not best.served_as)
            if has_better_source and _bits(best) < _UNQUANTIZED_BITS and best.given_as == "gguf":
                kept = best.model_dump(include={"hub", "revision", "path", "ollama", "family"})
                source = {key: value for key, value in kept.items() if value} | {"quant": BEST}
                label = f"{closest.removesuffix(f'-{best.quant}')}-reference"
                added[f"{label}-2" if label in manifest.models else label] = source
    for benchmark in data["benchmarks"] if added else ():
        benchmark.setdefault("model", manifest.measured_models)
    return data | {"models": data["models"] | added}
