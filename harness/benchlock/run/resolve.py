"""The resolve step: decide all that a run will do, from metadata alone. A dry run ends here."""

import logging
import pkgutil
import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import own_build
from benchlock.builds.work import Work
from benchlock.bundle import signing
from benchlock.manifest.document import Document
from benchlock.manifest.model_source import Lock
from benchlock.models.model import Model, downloads
from benchlock.recipes.build_inputs import CMAKE_OPTIONS, DOCKERFILE, TODAY, BuildInputs
from benchlock.records.folder import RunFolder
from benchlock.records.redaction import Redactor
from benchlock.records.registry import CONTAINERS, RUNTIMES
from benchlock.report.formats import Preview
from benchlock.run import destination, engines, refusals, resources
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment
from benchlock.run.request import Request
from benchlock.run.survey import Machine
from benchlock.runtimes.docker_runtime import DockerRuntime
from benchlock.runtimes.remote import RemoteRuntime
from benchlock.runtimes.runtime import Runtime, RuntimeSetup
from benchlock.sources import pinned
from benchlock.sources.local import OnPath
from benchlock.sources.source import CachedBuild, Source

log = logging.getLogger(__name__)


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
        for source in experiment.used_sources:
            todo += source.todo()
        return list(dict.fromkeys(todo))

    def notes(self) -> list[str]:
        """Return what the user should know before the run starts."""
        experiment = self.experiment
        target = experiment.target
        notes = [*experiment.notes]
        notes += [note for source in experiment.used_sources for note in source.notes(target)]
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
        measuring = resources.predict_duration(self.experiment, self.models)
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
        wanted = engines.with_resumed_sources(request, wanted, begun)
    if engines.has_open_defaults(wanted):
        known = known | _locate_models(request, design, wanted, resumed, known)[0]
        wanted, defaults = engines.choose_defaults(request, machine, wanted, known, defaults)
        preferred = preferred or engines.preferred_runtime(wanted, defaults)
    wanted = engines.with_backend_of_engines(wanted)
    runtime = earlier.runtime if earlier else _choose_runtime(request, machine, wanted, preferred)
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
    cells = experiment.runnable
    chatting = {params.model for params in cells if refusals.needs_chat_format(experiment, params)}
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


def _choose_runtime(
    request: Request, machine: Machine, experiment: Experiment, preferred: str | None
) -> Runtime:
    """Return the runtime. `preferred` is that of the run which is being resumed or reproduced."""
    _check_prebuilt(request, experiment)
    sources = experiment.used_sources
    image = next((source for source in sources if source.starts_containers), None)
    if image and (request.allocations or machine.remote):
        raise BadInputError(
            f"{image.describe()} runs only in this machine's Docker or Podman. Run benchlock on "
            "that host, or start the image there and name its server's URL."
        )
    if machine.remote:
        if source := next((s for s in sources if isinstance(s, CachedBuild | OnPath)), None):
            raise BadInputError(
                f"A remote Docker host cannot run {source.describe()}, which stays here. "
                "Use --engine pinned, or run benchlock on that host."
            )
        return RemoteRuntime(machine.remote, _setup(request, experiment, in_container=True))
    name = _runtime_name(request, experiment, preferred)
    if name in CONTAINERS:
        if container := _container_runtime(request, machine, experiment):
            return container
        name = "native"
    reason = next(filter(None, (source.needs_container() for source in sources)), None)
    if reason and name == "native" and not request.allocations:
        raise MissingRequirementError(f"{reason} Use Docker or Podman, or another --engine.")
    runtime: type[Runtime] = pkgutil.resolve_name(
        f"benchlock.runtimes.{RUNTIMES[name].runtime_class}"
    )
    return runtime(_setup(request, experiment, in_container=False))


def _runtime_name(request: Request, experiment: Experiment, preferred: str | None) -> str:
    sources = experiment.used_sources
    if any(source.starts_containers for source in sources) and not request.names_built_image:
        return "native"
    needs_host = next(filter(None, (source.needs_host() for source in sources)), None)
    if needs_host and (request.runtime in CONTAINERS or request.names_built_image):
        raise BadInputError(f"{needs_host} Drop --runtime and --image, or pass --runtime native.")
    if request.runtime in CONTAINERS:
        return request.runtime
    for name, kind in RUNTIMES.items():
        if kind.images and re.match(kind.images, request.image or ""):
            return name
    is_free_choice = request.runtime == "auto" and not request.allocations
    if request.names_built_image and not is_free_choice:
        raise BadInputError(
            f"--image {request.image}: a Docker image runs only in Docker. Drop --runtime, or name "
            "a .sif file or a docker:// address for Apptainer."
        )
    if not is_free_choice:
        return "native" if request.allocations else request.runtime
    suits_container = any(source.prefers_container for source in sources) and not needs_host
    needs_container = any(source.needs_container() for source in sources)
    stays_native = preferred == "native" and not request.image and not needs_container
    is_contained = request.names_built_image or (suits_container and not stays_native)
    return "container" if is_contained else "native"


def _container_runtime(
    request: Request, machine: Machine, experiment: Experiment
) -> Runtime | None:
    """Return Docker or Podman, or None if `auto` has to do without a container."""
    is_required = request.runtime != "auto" or request.names_built_image
    if not machine.container_engine:
        if is_required:
            raise MissingRequirementError(machine.no_container_reason)
        log.debug("%s", machine.no_container_reason)
        log.info("Neither Docker nor Podman answers, so the engines run natively.")
        return None
    runtime = DockerRuntime(machine.container_engine, _setup(request, experiment, True))
    if is_required or experiment.target.absent:
        return runtime
    sources = experiment.used_sources
    # A pinned build for a GPU is no quicker natively, so a fault stops that run instead.
    is_pinned = experiment.target.gpus and pinned.Pinned in map(type, sources)
    may_fall_back = not is_pinned and not any(source.needs_container() for source in sources)
    if may_fall_back and (fault := machine.container_fault(experiment.target, not request.dry_run)):
        log.warning("The engines run natively, since %s", fault)
        return None
    if image := runtime.unobtainable_image(experiment.stack_engines):
        log.warning("The registry of %s cannot be reached, so the engines run natively.", image)
        return None
    return runtime


def _check_prebuilt(request: Request, experiment: Experiment) -> None:
    programs = experiment.programs.values()
    sources = {type(source) for engine, source in programs if engine.kind == "llama.cpp"}
    if request.prebuilt and (experiment.recipe != TODAY or request.names_built_image):
        raise BadInputError("The bundle or --image already names the engines. Drop --prebuilt.")
    if request.prebuilt and pinned.Prebuilt not in sources:
        log.warning("--prebuilt changes nothing, since no test runs the pinned llama.cpp.")
    if {pinned.Pinned, pinned.Prebuilt} <= sources:
        raise BadInputError(
            "One run cannot have both the pinned and the prebuilt llama.cpp. Run each by itself, "
            "and use `benchlock compare`."
        )
    lock = experiment.recipe.prebuilt
    if lock and not pinned.fits(lock, experiment.target):
        raise MissingRequirementError(
            f"The bundle's prebuilt llama.cpp does not run on this "
            f"{experiment.target.hardware.title} and its driver. Run its manifest instead, and use "
            "`benchlock compare`."
        )


def _setup(request: Request, experiment: Experiment, in_container: bool) -> RuntimeSetup:
    recipe = experiment.recipe
    # A bundle's build steps were written either for a container or for the host.
    if recipe != TODAY and (DOCKERFILE in recipe.files) != in_container:
        recipe = recipe.pins_only()
    # The other build arguments apply only to images.
    if not in_container and CMAKE_OPTIONS in request.build.arguments:
        recipe |= BuildInputs(arguments={CMAKE_OPTIONS: request.build.arguments[CMAKE_OPTIONS]})
    setup = RuntimeSetup(experiment.target, request.image, request.build, recipe)
    for source in experiment.used_sources:
        setup = source.adjust(setup)
    return setup
