"""The resolve step: decide all that a run will do, from metadata alone. A dry run ends here."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import own_build
from benchlock.builds.work import Work
from benchlock.bundle import signing
from benchlock.manifest.document import Document
from benchlock.manifest.lock import Lock
from benchlock.models.model import Model, downloads
from benchlock.records.folder import RunFolder
from benchlock.records.redaction import Redactor
from benchlock.records.registry import CONTAINERS
from benchlock.report.preview import Preview
from benchlock.run import default_engines, destination, duration, refusals, resources
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment
from benchlock.run.request import Request
from benchlock.run.runtime_choice import choose_runtime
from benchlock.run.survey import Machine
from benchlock.runtimes.runtime import Runtime
from benchlock.sources import pinned
from benchlock.sources.source import Source


@dataclass(frozen=True)
class RunPlan:
    """A run that is ready to start: its runtime, its weights, and each skipped cell's reason."""

    request: Request
    design: Design
    machine: Machine
    experiment: Experiment
    runtime: Runtime
    models: dict[str, Model]
    folder: RunFolder
    redactor: Redactor
    secrets: dict[str, dict[str, str]] = field(repr=False)
    """The values of each engine's secret variables."""
    defaults: dict[str, Source] = field(default_factory=dict)
    """The source that was chosen for each kind of engine that asked for a default."""

    @cached_property
    def model_downloads(self) -> list[Work]:
        return downloads(self.models.values())

    @cached_property
    def todo(self) -> list[Work]:
        """The downloads, conversions and compiles that the provide step has yet to do."""
        experiment = self.experiment
        todo = list(self.model_downloads)
        for name, model in self.models.items():
            if quant := model.conversion():
                todo.append(Work(kind="convert", what=f"{name} to {quant}"))
        for name in experiment.apr_conversions:
            todo.append(Work(kind="convert", what=f"{name} to APR, unless an earlier run has"))
        if experiment.runnable:
            todo += self.runtime.todo(experiment.stack_engines)
        for _, source in experiment.programs.values():
            todo += source.todo()
        return list(dict.fromkeys(todo))

    def notes(self) -> list[str]:
        """Return what the user should know before the run starts."""
        experiment = self.experiment
        target = experiment.target
        sources = [source for _, source in experiment.programs.values()]
        notes = [*experiment.notes]
        notes += [note for source in sources for note in source.notes(target)]
        if target.absent:
            notes.insert(0, f"The {target.hardware.title} is absent, so this is only a plan.")
        compiles = any(work.what.startswith("llama.cpp for ") for work in self.todo)
        was_chosen = experiment.recipe.files or self.defaults
        if compiles and "llama.cpp" in experiment.stack_engines and not was_chosen:
            notes += pinned.prebuilt_offer(target)
        return list(dict.fromkeys(notes)) + resources.logits_notes(experiment.runnable)

    def shortfalls(self) -> list[str]:
        """Return a sentence for each limit of memory, files or size that the run would pass."""
        is_child = self.runtime.name not in CONTAINERS and not self.request.allocations
        return list(resources.shortfalls(self.experiment, is_child))

    def preview(self) -> Preview:
        target = self.experiment.target
        measuring = duration.predict(self.experiment, self.models)
        return Preview(
            title=f"{self.experiment.manifest.name} on {target.hardware.title}",
            hardware=target.hardware.name,
            image=target.image_name,
            runtime="slurm" if self.request.allocations else self.runtime.name,
            cells=self.redactor.data([cell.model_dump() for cell in self.experiment.cells]),
            work=self.todo,
            notes=[*self.notes(), *self.shortfalls(), *measuring.notes()],
            measuring_s=measuring,
        )


def resolve(
    request: Request,
    design: Design,
    document: Document,
    machine: Machine,
    earlier: RunPlan | None = None,
) -> RunPlan:
    """Return the plan of a run. A study's later round keeps the runtime and models of `earlier`."""
    wanted = refusals.on_this_machine(design.experiment(request, document, machine.info))
    manifest = wanted.manifest
    if request.key:
        signing.check_key(request.key.expanduser())
    title = manifest.name.removesuffix(design.suffix) + design.suffix
    folder = destination.choose(request.out, title, wanted.target.names[::-1], request.resume)
    redactor = Redactor.for_manifest(manifest, (cell.params for cell in wanted.cells))
    begun = folder.plan() if request.resume else None
    if begun:
        destination.refuse_other_manifest(folder, begun, redactor.data(manifest.as_stored()))

    preferred = begun.environment.runtime.name if begun else design.preferred_runtime()
    resumed = destination.lock_of(begun) if begun else Lock(schema=1)
    known = earlier.models if earlier else {}
    defaults = earlier.defaults if earlier else {}
    if begun:
        wanted = default_engines.as_begun(request, wanted, begun)
    if default_engines.are_needed(wanted):
        known = known | _locate_models(request, design, wanted, resumed, known)[0]
        wanted, defaults = default_engines.chosen(request, machine, wanted, known, defaults)
        preferred = preferred or default_engines.preferred_runtime(wanted, defaults)
    wanted = default_engines.on_backend_of_engines(wanted)
    runtime = earlier.runtime if earlier else choose_runtime(request, machine, wanted, preferred)
    experiment = refusals.in_runtime(wanted, runtime)
    if request.key:
        resources.check_bundle(experiment)
    # A Slurm node or a remote host may have programs that this machine lacks.
    if not request.allocations and not machine.remote:
        for name, (engine, source) in experiment.programs.items():
            source.check(name, engine)
    keyed = {} if experiment.is_untrusted else experiment.engines
    secrets = {name: own_build.secrets(document, name, engine) for name, engine in keyed.items()}

    models, missing = _locate_models(request, design, experiment, resumed, known)
    experiment = refusals.with_files(experiment, models, missing)
    design.check_plan(wanted, experiment)
    experiment = experiment.with_recipes_stored()
    models = {name: models[name] for name in experiment.needed_models}
    return RunPlan(
        request, design, machine, experiment, runtime, models, folder, redactor, secrets, defaults
    )


def _locate_models(
    request: Request, design: Design, experiment: Experiment, resumed: Lock, known: dict[str, Model]
) -> tuple[dict[str, Model], dict[str, str]]:
    """Return the models that were found, and the reason for each that the run can do without."""
    chatting = {p.model for p in experiment.runnable if refusals.needs_chat_format(experiment, p)}
    models = {}
    missing = {}
    for name in experiment.needed_models:
        try:
            model = known.get(name) or design.locate_model(request, experiment, name, resumed)
            models[name] = replace(model, needs_chat_format=name in chatting)
        except (BadInputError, MissingRequirementError) as error:
            if not design.runs_without(experiment, name, error):
                raise
            missing[name] = str(error).removeprefix(f"{experiment.document.path}, ")
    return models, missing
