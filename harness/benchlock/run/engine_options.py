"""Applying `--engine` to a manifest, and finding the source of each of the manifest's engines."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchlock.base.spelling import free_name
from benchlock.base.validation import parse
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import Manifest
from benchlock.run import servers
from benchlock.run.request import Request
from benchlock.sources import registry
from benchlock.sources.source import Context, Source

Table = dict[str, Any]


def declared_sources(manifest: Manifest, context: Context) -> dict[str, Source]:
    """Return the source of each of the manifest's engines."""
    engines = manifest.engines.items()
    return {name: registry.from_manifest(engine, context) for name, engine in engines}


def urls_of(request: Request) -> list[str]:
    """Return the URLs of the external servers that `--engine` names."""
    tables = (registry.engine_table(spelling)[1] for spelling in request.engines)
    urls = [table["url"] for table in tables if "url" in table]
    for url in urls:
        servers.plain_url(url)  # This refuses a password before any message can repeat it.
    return urls


def with_engines(request: Request, manifest: Manifest) -> Manifest:
    """Return the manifest with the engines that `--engine` and `--prebuilt` name.

    A source replaces the manifest's engines of its kind, and keeps their other keys. A source of
    another kind joins every benchmark. If no source has an engine to replace, the sources are the
    only engines that run.
    """
    measured = _measured_engines(manifest)
    spellings = list(request.engines)
    if request.prebuilt and any(e.kind == "llama.cpp" and e.is_pinned for e in measured.values()):
        spellings.append("prebuilt")
    if not spellings:
        return manifest
    replacements: dict[str, list[tuple[str, Table]]] = {}
    additions = []
    for spelling in dict.fromkeys(spellings):
        label, keys = registry.engine_table(spelling)
        if "url" in keys:
            keys |= _key_for(keys["url"], request, manifest)
        replaced = _replaced_by(keys, measured)
        for name in replaced:
            kept = measured[name].without_own_build().model_dump(exclude_defaults=True)
            # A source may suggest how to start its server, but the user's own way comes first.
            start_keys = {key: kept[key] for key in ("command", "health") if key in kept}
            replacements.setdefault(name, []).append((label, kept | keys | start_keys))
        if not replaced:
            additions.append((label, {"kind": "llama.cpp"} | keys))

    data = manifest.as_written()
    tables = data["engines"]
    new_names = {name: [name] if replacements else [] for name in measured}
    for name, choices in replacements.items():
        if len(choices) == 1:
            tables[name] = choices[0][1]
        else:
            prefix = f"{name}-" if len(replacements) > 1 else ""
            new_names[name] = [_declare(tables, prefix + label, table) for label, table in choices]
    for label, table in additions:
        if label in tables and label not in measured and tables[label]["kind"] == table["kind"]:
            # The manifest declares this engine for just such a request.
            table.update(tables.pop(label) | table)
    added = [_declare(tables, label, table) for label, table in additions]
    for benchmark, model in zip(data["benchmarks"], manifest.benchmarks, strict=True):
        names = model.axes().get("engine", list(measured))
        benchmark["engine"] = [new for name in names for new in new_names[name]] + added
        if model.baseline:
            benchmark["baseline"] = (new_names[model.baseline] or added)[0]
        for rule in benchmark.get("exclude", ()):
            _rename_in_rule(rule, new_names)
    return parse(Manifest, data, "--engine")


def _key_for(url: str, request: Request, manifest: Manifest) -> Table:
    """Return the engine's key that names its variable, if `--api-key-env` is for this URL."""
    declared = [engine.url for engine in manifest.engines.values() if engine.url]
    variables = servers.key_variables(request.key_variables, [*declared, *urls_of(request)])
    return {"api_key_env": variables[url]} if url in variables else {}


def _measured_engines(manifest: Manifest) -> dict[str, Engine]:
    axes = (benchmark.axes().get("engine", manifest.engines) for benchmark in manifest.benchmarks)
    return {name: manifest.engines[name] for names in axes for name in names}


def _replaced_by(keys: Table, engines: Mapping[str, Engine]) -> list[str]:
    """Return the engines that a source stands in for. The user's own are the last resort."""
    if "url" in keys:
        return []
    of_kind = [name for name, engine in engines.items() if keys.get("kind") in (None, engine.kind)]
    started = [name for name in of_kind if not engines[name].outside]
    return [name for name in started if engines[name].is_pinned] or started[:1]


def _declare(tables: dict[str, Table], label: str, table: Table) -> str:
    """Add an engine's table under a name that is still free, and return the name."""
    name = free_name(label, tables)
    tables[name] = table
    return name


def _rename_in_rule(rule: Table, new_names: Mapping[str, Sequence[str]]) -> None:
    if "engine" in rule:
        names = rule["engine"] if isinstance(rule["engine"], list) else [rule["engine"]]
        rule["engine"] = [new for name in names for new in new_names.get(name) or [name]]
