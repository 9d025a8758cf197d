"""The part of the resolve step that settles the engines which a manifest leaves open."""

from collections.abc import Mapping
from dataclasses import replace

from benchlock.base.errors import BadInputError
from benchlock.manifest.params import models_of
from benchlock.models.model import Model
from benchlock.records.plan import Plan
from benchlock.records.registry import CONTAINERS
from benchlock.run import refusals
from benchlock.run.experiment import Experiment
from benchlock.run.request import Request
from benchlock.run.survey import Machine
from benchlock.sources import default, registry
from benchlock.sources.default import Default
from benchlock.sources.pinned import Pinned
from benchlock.sources.release import UpstreamRelease
from benchlock.sources.source import Context, Source


def are_needed(experiment: Experiment) -> bool:
    return any(isinstance(source, Default) for _, source in experiment.programs.values())


def as_begun(request: Request, experiment: Experiment, begun: Plan) -> Experiment:
    """Return the experiment with the engines of the run that it resumes, where `latest` moves."""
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


def chosen(
    request: Request,
    machine: Machine,
    experiment: Experiment,
    models: Mapping[str, Model],
    earlier: Mapping[str, Source],
) -> tuple[Experiment, dict[str, Source]]:
    """Return the experiment with a source for each default, and those for a study to keep."""
    groups: dict[str, list[str]] = {}
    for name, (engine, source) in experiment.programs.items():
        if isinstance(source, Default):
            groups.setdefault(f"{engine.kind} {source.like}", []).append(name)
    defaults = dict(earlier)
    sources = dict(experiment.sources)
    notes = list(experiment.notes)
    for key, names in groups.items():
        stand_in = sources[names[0]]
        assert isinstance(stand_in, Default)
        # These options say how the pinned engines are to be built, or name an image of them.
        if key not in defaults and (request.names_built_image or request.build.arguments):
            defaults[key] = Pinned()
        elif key not in defaults:
            needs = _needs(request, machine, experiment, names, models)
            defaults[key], note = default.choose(needs, stand_in)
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
    may_contain = request.runtime in ("auto", *CONTAINERS) and bool(machine.container_engine)
    may_contain &= not any(source.needs_host() for _, source in experiment.programs.values())
    return default.Needs(
        engine.kind,
        experiment.target,
        cells,
        reasons,
        may_use_host=is_here and request.runtime in ("auto", "native"),
        may_use_container=may_contain,
        # A Slurm node resolves the plan again, and may have no network to do it with.
        may_use_cache=is_here
        and not experiment.target.machine.scheduler
        and request.runtime != "apptainer",
    )


def preferred_runtime(experiment: Experiment, defaults: Mapping[str, Source]) -> str | None:
    """Return "native" if only a quick default would ask for a container, and its image."""
    quick = [source for source in defaults.values() if type(source) is not Pinned]
    others = (source for _, source in experiment.programs.values() if source not in quick)
    return None if any(source.prefers_container for source in others) else "native"


def on_backend_of_engines(experiment: Experiment) -> Experiment:
    """Return the experiment set up for Vulkan, if its engines drive an AMD card that way."""
    target = experiment.target
    backends = {source.backend(target) for _, source in experiment.programs.values()} - {None}
    if backends <= {target.backend}:
        return experiment
    if len(backends) > 1:
        raise BadInputError(
            f"Upstream's llama.cpp uses Vulkan on the {target.hardware.title}, and the run's other "
            "engines use ROCm. Add --image vulkan, or run each engine by itself."
        )
    return replace(experiment, target=replace(target, image="vulkan", architecture=None))
