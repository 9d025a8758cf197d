"""Changes to a manifest before it is validated: `[hardware.NAME]`, `--set` and `--model`."""

import copy
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchlock.base.errors import BadInputError, nearest
from benchlock.base.spelling import Spelling, folded, spelling_of
from benchlock.base.toml_text import parse_toml
from benchlock.manifest.benchmark import EXCLUSIVE_KEYS, Benchmark, as_list
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import SOURCES
from benchlock.manifest.params import Params, applies

Change = tuple[tuple[str, ...], Any]
FILES = (".gguf", ".apr")
_PROMPT_SOURCES = ("text", "file", "dataset", "tasks", "conversations")


def parse_value(text: str) -> Any:
    """Return the text as a TOML value, or unchanged if it is not one."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except ValueError:
        return text


def parse_setting(setting: str) -> Change:
    """Return the path and the value of one `--set KEY=VALUE`."""
    key, equals, value = setting.partition("=")
    try:
        [(path, _)] = flatten(parse_toml(re.sub(r"\[(\d+)]", r".\1", key) + " = 0"))
    except ValueError:
        equals = ""
    if not equals:
        raise BadInputError(f"--set {setting}: expected KEY=VALUE, such as --set repeats=10.")
    path, place = _canonical_path(path)
    value = value.strip() if key != key.rstrip() else value
    if path[-1] == "flash_attention" and folded(value) in ("on", "off"):
        return path, folded(value) == "on"  # llama.cpp spells it so.
    parsed = parse_value(place.lowered(value))
    is_variable = path[::2] == ("engines", "env") and len(path) == 4
    return path, value if is_variable and not isinstance(parsed, str) else parsed


def _canonical_path(path: tuple[str, ...]) -> tuple[tuple[str, ...], Spelling]:
    """Return a key's path in its standard spelling, and the spelling of its values.

    A benchmark's key may stand alone, or without the benchmark's number.
    """
    clean, place = spelling_of(Manifest).at(path)
    if clean[:-1] in ((), ("benchmarks",)) and clean[-1] not in spelling_of(Manifest).keys:
        key, place = spelling_of(Benchmark).at(clean[-1:])
        return (*clean[:-1], *key), place
    return clean, place


def flatten(table: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[Change]:
    """Yield the path and the value of every leaf of nested tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, (*path, key))
        else:
            yield (*path, key), value


def changed(data: dict[str, Any], changes: Iterable[Change], source: str) -> dict[str, Any]:
    """Return a copy of a manifest's data with the changes made. Errors name the `source`."""
    data = copy.deepcopy(data)
    places = [(*_canonical_path(path), value) for path, value in changes]
    # A new source clears the old one's keys, so it goes before the keys that belong to it.
    for path, place, value in sorted(places, key=lambda change: change[0][-1] not in SOURCES):
        try:
            _set(data, path, place.clean(value))
        except ValueError as error:
            raise BadInputError(f"{source} {'.'.join(path)}: {error}") from error
    return data


def _set(data: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    *parents, key = path
    if parents == ["benchmarks"] or (not parents and key not in Manifest.model_fields):
        _set_in_benchmarks(data["benchmarks"], key, value)
        return
    node: Any = data
    for part in parents:
        node = node[_index(node, part)] if isinstance(node, list) else node.setdefault(part, {})
        if not isinstance(node, dict | list):
            raise ValueError(f'"{part}" is not a table. Set it as a whole.')
    if len(parents) == 2 and parents[0] == "models":
        if key in SOURCES:
            _clear_source(node, key, str(value))
        if key in (*SOURCES, "revision") and not isinstance(value, list | dict):
            value = str(value)
    if len(parents) == 2 and parents[0] == "prompts" and key in _PROMPT_SOURCES:
        for stale in _PROMPT_SOURCES:
            node.pop(stale, None)
    if len(parents) == 2 and parents[0] == "benchmarks":
        _clear_exclusive_keys(node, key)
    node[_index(node, key) if isinstance(node, list) else key] = value


def _index(items: list[Any], part: str) -> int:
    if not part.isdecimal() or int(part) >= len(items):
        raise ValueError(f'there is no entry "{part}". Use a number from 0 to {len(items) - 1}.')
    return int(part)


def _set_in_benchmarks(benchmarks: list[dict[str, Any]], key: str, value: Any) -> None:
    if key not in Benchmark.model_fields:
        raise ValueError(f'unknown key "{key}". {nearest(key, Benchmark.model_fields)}')
    affected = [
        benchmark
        for benchmark in benchmarks
        if key not in Params.model_fields
        or any(applies(key, str(workload)) for workload in as_list(benchmark["workload"]))
    ]
    if not affected:
        raise ValueError(f'"{key}" has no effect on any workload of this manifest. Remove it.')
    for benchmark in affected:
        _clear_exclusive_keys(benchmark, key)
        benchmark[key] = value


def _clear_exclusive_keys(benchmark: dict[str, Any], key: str) -> None:
    for pair in EXCLUSIVE_KEYS:
        if key in pair:
            benchmark.pop(pair[pair[0] == key], None)


def _clear_source(model: dict[str, Any], key: str, value: str) -> None:
    for stale in (*SOURCES, "file", "revision", "sha256", "also_tagged", "min_memory_gb"):
        model.pop(stale, None)
    if key in ("ollama", "served_as") or value.lower().endswith(FILES):
        model.pop("quant", None)


def _parse_model_option(model: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the table for `--model`, which gives a repository, a path or a tag."""
    path = Path(model).expanduser()
    source: dict[str, Any]
    scheme, colon, rest = model.partition(":")
    if colon and folded(scheme) == "hf":
        hub, _, choice = rest.partition(":")
        key = "file" if choice.lower().endswith(FILES) else "quant"
        name, source = hub.rpartition("/")[2], {"hub": hub}
        if choice:
            source[key] = choice.split(",") if key == "quant" and "," in choice else choice
    elif path.exists() or model.startswith(("/", ".", "~")) or path.suffix.lower() in FILES:
        name, source = path.name.removesuffix(".gguf"), {"path": str(path.absolute())}
    else:
        name, source = model, {"ollama": model}
    return name, source


def with_model(data: dict[str, Any], model: str) -> dict[str, Any]:
    """Return a manifest's data with one model in place of all its own, except the drafts.

    The model takes over a list of quants, unless it names its own.
    """
    manifest = Manifest.model_validate(data)
    name, source = _parse_model_option(model)
    old = manifest.measured_models[0]
    listed = manifest.models[old].quants
    if isinstance(listed, list) and not source.keys() & {"quant", "file"}:
        source["quant"] = listed
    quants = source["quant"] if isinstance(source.get("quant"), list) else []
    renamed = {f"{old}-{quant}".lower(): f"{name}-{quant}" for quant in quants}
    drafts = {
        key: data["models"][key]
        for key, draft in manifest.models.items()
        if manifest.drafts & {key, *draft.by_quant(key)}
    }
    models = {name: source}
    # Where engines are sorted by the format that they read, the model is needed in each.
    is_sorted = any("format" in rule for matrix in manifest.benchmarks for rule in matrix.exclude)
    is_folder = source.keys() == {"path"} and Path(source["path"]).is_dir()
    is_source = source.keys() == {"hub"} or is_folder
    if is_sorted and is_source and any(m.format == "safetensors" for m in manifest.models.values()):
        models = {name: source | {"family": name}}
        models[f"{name}-safetensors"] = models[name] | {"format": "safetensors"}
    data = copy.deepcopy(data) | {"models": drafts | models}
    for benchmark in data["benchmarks"]:
        named = [renamed.get(given.lower()) for given in as_list(benchmark.get("model", ""))]
        benchmark["model"] = named if all(named) else list(models) if len(models) > 1 else name
        benchmark.pop("reference", None)
        if "exclude" in benchmark:
            rules = benchmark["exclude"]
            benchmark["exclude"] = [
                rule for rule in rules if not rule.keys() & {"model", "reference"}
            ]
    return data


def with_formats(manifest: Manifest) -> dict[str, Any]:
    """Return a manifest's data with the format safetensors for models that only PyTorch runs."""
    data = manifest.as_written()
    others = {
        name for name, engine in manifest.engines.items() if engine.can.interface != "library"
    }
    for_others = {
        name
        for axes in map(Benchmark.axes, manifest.benchmarks)
        if others.intersection(axes.get("engine", others)) and axes["workload"] != ["train"]
        for name in axes.get("model", manifest.models)
    }
    for name, source in manifest.models.items():
        is_folder = source.hub or (source.path and not source.path.lower().endswith(FILES))
        has_no_format = is_folder and not {"format", "quant", "file"} & data["models"][name].keys()
        if source.config_only or (
            has_no_format and name not in for_others and others != manifest.engines.keys()
        ):
            data["models"][name]["format"] = "safetensors"
    return data
