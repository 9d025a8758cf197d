"""Choosing a manifest's engines: applying `--engine`, finding their sources, and the default."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from benchlock.base.errors import BadInputError
from benchlock.base.spelling import free_name
from benchlock.base.validation import parse
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import models_of
from benchlock.models.model import Model
from benchlock.records.plan import Plan
from benchlock.records.registry import CONTAINERS
from benchlock.run import refusals, servers
from benchlock.run.experiment import Experiment
from benchlock.run.request import Request
from benchlock.run.survey import Machine
from benchlock.sources import default, registry
from benchlock.sources.default import Default
from benchlock.sources.pinned import Pinned
from benchlock.sources.release import UpstreamRelease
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
    if request.prebuilt and any(e.kind == "llama.cpp" and e.is_supplied for e in measured.values()):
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
    """Return the engines that a source replaces: supplied ones, or else the user's first own."""
    if "url" in keys:
        return []
    of_kind = [name for name, engine in engines.items() if keys.get("kind") in (None, engine.kind)]
    started = [name for name in of_kind if not engines[name].external]
    return [name for name in started if engines[name].is_supplied] or started[:1]


def _declare(tables: dict[str, Table], label: str, table: Table) -> str:
    """Add an engine's table under a name that is still free, and return the name."""
    name = free_name(label, tables)
    tables[name] = table
    return name


def _rename_in_rule(rule: Table, new_names: Mapping[str, Sequence[str]]) -> None:
    if "engine" in rule:
        names = rule["engine"] if isinstance(rule["engine"], list) else [rule["engine"]]
        rule["engine"] = [new for name in names for new in new_names.get(name) or [name]]


def has_open_defaults(experiment: Experiment) -> bool:
    """Return whether an engine still asks for the default source, which is yet to be chosen."""
    return any(isinstance(source, Default) for source in experiment.used_sources)


def with_resumed_sources(request: Request, experiment: Experiment, begun: Plan) -> Experiment:
    """Return the experiment with the sources that a resumed run began on, as `latest` may move."""
    context = Context(
        experiment.document, experiment.target, request.build, runtime=request.runtime
    )
    sources = dict(experiment.sources)
    for name, build in begun.environment.engines.items():
        origin = build.origin
        if origin and isinstance(sources.get(name), Default | UpstreamRelease):
            restored = registry.from_bundle(origin, {}, [build.kind], context)
            sources[name] = restored or registry.from_spelling(str(origin.source), context)
    return replace(experiment, sources=sources)


def choose_defaults(
    request: Request,
    machine: Machine,
    experiment: Experiment,
    models: Mapping[str, Model],
    earlier: Mapping[str, Source],
) -> tuple[Experiment, dict[str, Source]]:
    """Choose a source for each default engine. The choices are returned too, for later rounds."""
    groups: dict[str, list[str]] = {}
    for name, (engine, source) in experiment.programs.items():
        if isinstance(source, Default):
            groups.setdefault(f"{engine.kind} {source.like}", []).append(name)
    defaults = dict(earlier)
    sources = dict(experiment.sources)
    notes = list(experiment.notes)
    for key, names in groups.items():
        default_request = sources[names[0]]
        assert isinstance(default_request, Default)
        if key not in defaults and request.names_built_image:
            defaults[key] = Pinned()
        elif key not in defaults and (argument := request.build.engine_argument):
            defaults[key] = Pinned()
            notes.append(
                f"Using the pinned {experiment.engines[names[0]].kind}, since the build argument "
                f"{argument} is set. --engine chooses another."
            )
        elif key not in defaults:
            needs = _needs(request, machine, experiment, names, models)
            defaults[key], note = default.choose(needs, default_request)
            notes.append(note)
        sources |= dict.fromkeys(names, defaults[key])
    return replace(experiment, sources=sources, notes=notes), defaults


def _needs(
    request: Request,
    machine: Machine,
    experiment: Experiment,
    names: list[str],
    models: Mapping[str, Model],
) -> default.Needs:
    engine = experiment.engines[names[0]]
    cells = [params for params in experiment.runnable if params.engine in names]
    used = dict.fromkeys(name for params in cells for name in models_of(params) if name in models)

    def reasons(source: Source) -> list[str]:
        return list(filter(None, (refusals.cannot_load(source, engine, models[n]) for n in used)))

    is_here = not machine.remote and not request.allocations
    may_contain = request.runtime in ("auto", *CONTAINERS)
    may_contain &= not any(source.needs_host() for source in experiment.used_sources)
    return default.Needs(
        engine.kind,
        experiment.target,
        cells,
        reasons,
        may_use_host=is_here and request.runtime in ("auto", "native"),
        may_use_container=lambda: may_contain and bool(machine.container_engine),
        # A Slurm node resolves the plan again, and may have no network to do it with.
        may_use_cache=is_here
        and not experiment.target.machine.scheduler
        and request.runtime != "apptainer",
    )


def preferred_runtime(experiment: Experiment, defaults: Mapping[str, Source]) -> str | None:
    """Return "native" unless a pinned engine, or one that the user named, wants a container."""
    quick = [source for source in defaults.values() if type(source) is not Pinned]
    others = (source for source in experiment.used_sources if source not in quick)
    return None if any(source.prefers_container for source in others) else "native"


def with_backend_of_engines(experiment: Experiment) -> Experiment:
    """Return the experiment set up for Vulkan, if its engines drive an AMD card that way."""
    target = experiment.target
    backends = {source.backend(target) for source in experiment.used_sources} - {None}
    if backends <= {target.backend}:
        return experiment
    if len(backends) > 1:
        raise BadInputError(
            f"Upstream's llama.cpp uses Vulkan on the {target.hardware.title}, and the run's other "
            "engines use ROCm. Add --image vulkan, or run each engine by itself."
        )
    return replace(experiment, target=replace(target, image="vulkan", architecture=None))
