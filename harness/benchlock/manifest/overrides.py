"""The changes that are made to a manifest's data: `[hardware.NAME]`, `--set` and `--model`."""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchlock.base.errors import BadInputError, nearest
from benchlock.base.files import parse_toml
from benchlock.base.spelling import Spelling, folded, spelling_of
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import EXCLUSIVE_KEYS, Benchmark, Manifest, as_list
from benchlock.manifest.model_source import SOURCES
from benchlock.manifest.params import PROTOCOL, Params, applies
from benchlock.manifest.quants import quant_in

Change = tuple[tuple[str, ...], Any]
ModelTables = dict[str, dict[str, Any]]
FILES = (".gguf", ".apr")
_PROMPT_SOURCES = ("text", "file", "dataset", "tasks", "conversations")
# In these keys a comma separates the values of a list. In others it may be part of one value.
_AXES = Params.model_fields.keys() - {*PROTOCOL, "args", "tensor_split"}
_ENGINE_KEYS = spelling_of(Engine).keys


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

    def typed(text: str) -> Any:
        if path[-1] == "flash_attention" and folded(text) in ("on", "off"):
            return folded(text) == "on"  # llama.cpp spells the values on and off.
        return parse_value(place.lowered(text))

    parsed = typed(value)
    is_axis = path[-1] in _AXES and path[:-1][:1] in ((), ("benchmarks",))
    if is_axis and "," in value and parsed == place.lowered(value):
        return path, [typed(part.strip()) for part in value.split(",") if part.strip()]
    is_variable = path[:-1] == ("env",) or (path[::2] == ("engines", "env") and len(path) == 4)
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


def apply_changes(data: dict[str, Any], changes: Iterable[Change], source: str) -> dict[str, Any]:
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
    if path[0] in _ENGINE_KEYS:
        path = ("engines", _only_engine(data, path, value), *path)
    *parents, key = path
    if parents == ["benchmarks"] or (not parents and key not in Manifest.model_fields):
        _set_in_benchmarks(data["benchmarks"], key, value)
        return
    node: Any = data
    for part in parents:
        node = node[_index(node, part)] if isinstance(node, list) else node.setdefault(part, {})
        if not isinstance(node, dict | list):
            raise ValueError(f'"{part}" is not a table. Set it as a whole.')
    section = parents[0] if len(parents) == 2 else None
    if section == "models" and key in (*SOURCES, "revision") and not isinstance(value, list | dict):
        value = str(value)
    for stale in _replaced_keys(section, key, value):
        node.pop(stale, None)
    node[_index(node, key) if isinstance(node, list) else key] = value


def _only_engine(data: dict[str, Any], path: tuple[str, ...], value: Any) -> str:
    """Return the engine that a key of an engine's table means, if no engine is named with it."""
    if path == ("path",) and str(value).lower().endswith(FILES):
        raise ValueError(f"that is a model. Pass --model {value}.")
    if len(data["engines"]) > 1:
        keys = " or ".join(".".join(("engines", name, *path)) for name in data["engines"])
        other = f", or pass --engine {value}" if path == ("path",) else ""
        raise ValueError(f"this manifest has several engines. Write the key as {keys}{other}.")
    return str(next(iter(data["engines"])))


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
    if not affected and applies(key, "serve"):
        # A key that only `serve` has, such as concurrency, turns `generate` into `serve`.
        affected = [table for table in benchmarks if "generate" in as_list(table["workload"])]
        for benchmark in affected:
            workloads = as_list(benchmark["workload"])
            benchmark["workload"] = ["serve" if name == "generate" else name for name in workloads]
    if not affected:
        raise ValueError(f'"{key}" has no effect on any workload of this manifest. Remove it.')
    for benchmark in affected:
        for stale in _replaced_keys("benchmarks", key, value):
            benchmark.pop(stale, None)
        benchmark[key] = value


def _replaced_keys(section: str | None, key: str, value: Any) -> Sequence[str]:
    """Return the keys that conflict with this one, which setting it removes from its table."""
    if section == "benchmarks":
        return [other for pair in EXCLUSIVE_KEYS if key in pair for other in pair if other != key]
    if section == "engines" and key in ("path", "url", "command"):
        return ["source"]
    if section == "prompts" and key in _PROMPT_SOURCES:
        return _PROMPT_SOURCES
    if section == "models" and key in SOURCES:
        stale = [*SOURCES, "file", "revision", "sha256", "also_tagged", "min_memory_gb"]
        has_own_quant = key in ("ollama", "served_as") or str(value).lower().endswith(FILES)
        return [*stale, "quant"] if has_own_quant else stale
    return []


def with_models(data: dict[str, Any], tables: ModelTables) -> dict[str, Any]:
    """Return a manifest's data with these models in place of all its own, except the drafts.

    A repository, or a model that is named alone, takes over a list of quants unless it has one.
    """
    manifest = Manifest.model_validate(data)
    old = manifest.measured_models[0]
    listed = manifest.models[old].quants
    # If `exclude` gives each engine its own format, the new model is needed in both formats.
    splits_formats = any(
        "format" in rule for matrix in manifest.benchmarks for rule in matrix.exclude
    )
    needs_both = splits_formats and any(m.format == "safetensors" for m in manifest.models.values())
    models: ModelTables = {}
    renamed: dict[str, list[str]] = {}
    for name, table in tables.items():
        models[name] = source = dict(table)
        takes_quants = "hub" in source or (len(tables) == 1 and "served_as" not in source)
        if isinstance(listed, list) and takes_quants and not source.keys() & {"quant", "file"}:
            source["quant"] = listed
        its_quants = source["quant"] if isinstance(source.get("quant"), list) else None
        for new in [f"{name}-{quant}" for quant in its_quants] if its_quants else [name]:
            renamed.setdefault(f"{old}-{quant_in(new)}".lower(), []).append(new)
        is_folder = source.keys() == {"path"} and Path(source["path"]).is_dir()
        if needs_both and (source.keys() == {"hub"} or is_folder):
            source["family"] = name
            models[f"{name}-safetensors"] = source | {"format": "safetensors"}
    drafts = {
        key: data["models"][key]
        for key, draft in manifest.models.items()
        if manifest.drafts & {key, *draft.by_quant(key)}
    }
    data = copy.deepcopy(data) | {"models": drafts | models}
    every_model = list(models) if len(models) > 1 else next(iter(models))
    for benchmark in data["benchmarks"]:
        named = [renamed.get(name.lower(), []) for name in as_list(benchmark.get("model", ""))]
        benchmark["model"] = list(itertools.chain(*named)) if all(named) else every_model
        benchmark.pop("reference", None)
        if rules := benchmark.get("exclude"):
            rules[:] = [rule for rule in rules if not rule.keys() & {"model", "reference"}]
    return data


def with_formats(manifest: Manifest) -> dict[str, Any]:
    """Return a manifest's data with the format safetensors for models that only PyTorch runs."""
    data = manifest.as_written()
    engines = manifest.engines
    others = {name for name in engines if engines[name].capabilities.interface != "library"}
    for_others: set[str] = set()
    for axes in map(Benchmark.axes, manifest.benchmarks):
        if others.intersection(axes.get("engine", others)) and axes["workload"] != ["train"]:
            for_others.update(axes.get("model", manifest.models))
    for name, source in manifest.models.items():
        is_folder = source.hub or (source.path and not source.path.lower().endswith(FILES))
        has_no_format = is_folder and not {"format", "quant", "file"} & data["models"][name].keys()
        is_for_pytorch = name not in for_others and others != engines.keys()
        if source.config_only or (has_no_format and is_for_pytorch):
            data["models"][name]["format"] = "safetensors"
    return data
