"""Choosing the runtime of a run. This happens once, and nothing changes it afterwards."""

import logging
import pkgutil
import re

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.recipes.build_inputs import CMAKE_OPTIONS, DOCKERFILE, TODAY, BuildInputs
from benchlock.records.registry import CONTAINERS, RUNTIMES
from benchlock.run.experiment import Experiment
from benchlock.run.request import Request
from benchlock.run.survey import Machine
from benchlock.runtimes.docker_runtime import DockerRuntime
from benchlock.runtimes.remote import RemoteRuntime
from benchlock.runtimes.runtime import Runtime, RuntimeSetup
from benchlock.sources import pinned
from benchlock.sources.cached_build import CachedBuild
from benchlock.sources.installed import OnPath

log = logging.getLogger(__name__)


def choose_runtime(
    request: Request, machine: Machine, experiment: Experiment, preferred: str | None
) -> Runtime:
    """Return the runtime. `preferred` is that of the run which is being resumed or reproduced."""
    _check_prebuilt(request, experiment)
    sources = [source for _, source in experiment.programs.values()]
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
    sources = [source for _, source in experiment.programs.values()]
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
    is_open = request.runtime == "auto" and not request.allocations
    if request.names_built_image and not is_open:
        raise BadInputError(
            f"--image {request.image}: a Docker image runs only in Docker. Drop --runtime, or name "
            "a .sif file or a docker:// address for Apptainer."
        )
    if not is_open:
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
    sources = [source for _, source in experiment.programs.values()]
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
        raise BadInputError("--prebuilt: the bundle or --image names the engines already. Drop it.")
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
    for _, source in experiment.programs.values():
        setup = source.adjust(setup)
    return setup
