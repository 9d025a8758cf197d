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
    """A TOML value, or else the text itself."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except ValueError:
        return text


def parse_setting(setting: str) -> Change:
    key, equals, value = setting.partition("=")
    try:
        [(path, _)] = flatten(parse_toml(re.sub(r"\[(\d+)]", r".\1", key) + " = 0"))
    except ValueError:
        equals = ""
    if not equals:
        raise BadInputError(f"--set {setting}: expected KEY=VALUE, such as --set repeats=10.")
    path, place = _place(path)
    value = value.strip() if key != key.rstrip() else value
    if path[-1] == "flash_attention" and folded(value) in ("on", "off"):
        return path, folded(value) == "on"  # as llama.cpp spells it
    parsed = parse_value(place.lowered(value))
    is_variable = path[::2] == ("engines", "env") and len(path) == 4
    return path, value if is_variable and not isinstance(parsed, str) else parsed


def _place(path: tuple[str, ...]) -> tuple[tuple[str, ...], Spelling]:
    """A benchmark's key may stand alone, or without the benchmark's number."""
    clean, place = spelling_of(Manifest).at(path)
    if clean[:-1] in ((), ("benchmarks",)) and clean[-1] not in spelling_of(Manifest).keys:
        key, place = spelling_of(Benchmark).at(clean[-1:])
        return (*clean[:-1], *key), place
    return clean, place


def flatten(table: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[Change]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, (*path, key))
        else:
            yield (*path, key), value


def changed(data: dict[str, Any], changes: Iterable[Change], source: str) -> dict[str, Any]:
    data = copy.deepcopy(data)
    places = [(*_place(path), value) for path, value in changes]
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
        _clear_rivals(node, key)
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
        or any(applies(key, str(each)) for each in as_list(benchmark["workload"]))
    ]
    if not affected:
        raise ValueError(f'"{key}" has no effect on any workload of this manifest. Remove it.')
    for benchmark in affected:
        _clear_rivals(benchmark, key)
        benchmark[key] = value


def _clear_rivals(benchmark: dict[str, Any], key: str) -> None:
    for pair in EXCLUSIVE_KEYS:
        if key in pair:
            benchmark.pop(pair[pair[0] == key], None)


def _clear_source(model: dict[str, Any], key: str, value: str) -> None:
    for stale in (*SOURCES, "file", "revision", "sha256", "also_tagged", "min_memory_gb"):
        model.pop(stale, None)
    if key in ("ollama", "served_as") or value.lower().endswith(FILES):
        model.pop("quant", None)


def _named_source(model: str) -> tuple[str, dict[str, Any]]:
    """What `--model` gives: a repository, a path or a tag."""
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
    """The manifest with one model in place of all its own, but for the drafts.

    The model takes over a list of quants, unless it names its own.
    """
    manifest = Manifest.model_validate(data)
    name, source = _named_source(model)
    old = manifest.measured_models[0]
    listed = manifest.models[old].quants
    if isinstance(listed, list) and not source.keys() & {"quant", "file"}:
        source["quant"] = listed
    quants = source["quant"] if isinstance(source.get("quant"), list) else []
    renamed = {f"{old}-{quant}".lower(): f"{name}-{quant}" for quant in quants}
    drafts = {
        key: data["models"][key]
        for key, each in manifest.models.items()
        if manifest.drafts & {key, *each.by_quant(key)}
    }
    own = {name: source}
    # Where engines are sorted by the format that they read, the model is needed in each.
    is_sorted = any("format" in rule for each in manifest.benchmarks for rule in each.exclude)
    is_folder = source.keys() == {"path"} and Path(source["path"]).is_dir()
    is_source = source.keys() == {"hub"} or is_folder
    if is_sorted and is_source and any(m.format == "safetensors" for m in manifest.models.values()):
        own = {name: source | {"family": name}}
        own[f"{name}-safetensors"] = own[name] | {"format": "safetensors"}
    data = copy.deepcopy(data) | {"models": drafts | own}
    for benchmark in data["benchmarks"]:
        named = [renamed.get(each.lower()) for each in as_list(benchmark.get("model", ""))]
        benchmark["model"] = named if all(named) else list(own) if len(own) > 1 else name
        benchmark.pop("reference", None)
        if "exclude" in benchmark:
            rules = benchmark["exclude"]
            benchmark["exclude"] = [
                each for each in rules if not each.keys() & {"model", "reference"}
            ]
    return data


def with_formats(manifest: Manifest) -> dict[str, Any]:
    """A model that only PyTorch runs need not say that it is to stay in safetensors."""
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
        is_open = is_folder and not {"format", "quant", "file"} & data["models"][name].keys()
        if source.config_only or (
            is_open and name not in for_others and others != manifest.engines.keys()
        ):
            data["models"][name]["format"] = "safetensors"
    return data
