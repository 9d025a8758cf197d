"""The provide step: put a plan's engines and weights on the disk. It touches only the cache."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from benchlock import cache
from benchlock.base.errors import MissingRequirementError
from benchlock.base.units import GIB
from benchlock.hardware import cuda_trial, doctor
from benchlock.manifest.model_source import BEST
from benchlock.models import convert
from benchlock.models.model import Fetched, Model
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.records.registry import CONTAINERS
from benchlock.run import refusals
from benchlock.run.experiment import Experiment
from benchlock.run.resolve import RunPlan
from benchlock.runtimes import containers
from benchlock.runtimes.native import NativeRuntime
from benchlock.runtimes.runtime import Installed, ReadyStack, RuntimeSetup
from benchlock.sources.container import ContainerImage
from benchlock.sources.local import OnPath

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Provisions:
    """A plan with all that it needs downloaded, built and hashed."""

    plan: RunPlan
    experiment: Experiment
    """The plan's experiment, without the cells that only the weights themselves rule out."""
    stack: ReadyStack
    weights: dict[str, Fetched]
    engines: dict[str, Installed]


@contextmanager
def provide(plan: RunPlan, earlier: Provisions | None = None) -> Iterator[Provisions]:
    """Fetch and build what the plan needs, and keep the cache from being freed in the block.

    A study's later round passes the `earlier` provisions, whose stack and weights it shares.
    """
    with cache.in_use(partial(log.info, "Waiting for `benchlock cache` to end")):
        if shortfalls := plan.shortfalls():
            raise MissingRequirementError(shortfalls[0])
        if not earlier:
            _check_machine(plan)
            _announce(plan)
        yield _fetch_and_build(plan, earlier)


def _images(plan: RunPlan) -> list[ContainerImage]:
    return [source for source in plan.experiment.used_sources if isinstance(source, ContainerImage)]


def _check_machine(plan: RunPlan) -> None:
    """Stop at a fault of the driver or the container engine, before any long download or build."""
    if plan.request.allocations:
        return  # The job checks the node that it gets.
    recipe = plan.runtime.setup.recipe | BuildInputs(arguments=plan.request.build.arguments)
    versions = {kind: recipe.version(kind) for kind in plan.experiment.stack_engines}
    target = plan.experiment.target
    _enforce(doctor.for_target(target, versions))
    engines = plan.experiment.engines
    images = _images(plan)
    on_gpu = [params for params in plan.experiment.runnable if params.device == "gpu"]
    if not plan.machine.remote and any(not engines[params.engine].external for params in on_gpu):
        in_container = plan.runtime.name in CONTAINERS or bool(images)
        _enforce(cuda_trial.findings(target, in_container))
    _enforce(containers.findings(images[0].docker, target) if images else plan.runtime.findings())


def _announce(plan: RunPlan) -> None:
    """Check that the disks have room for the work to be done, and list that work."""
    target = plan.experiment.target
    model_bytes = sum(work.bytes or 0 for work in plan.model_downloads)
    engine_bytes = sum(work.disk_bytes for work in plan.todo if work not in plan.model_downloads)
    if any(work.kind == "compile" for work in plan.todo):
        engine_bytes = max(engine_bytes, doctor.BUILD_GIB[target.backend] * GIB)
    engine_bytes = round(engine_bytes * plan.runtime.disk_factor)
    stores = (image.docker.store for image in _images(plan) if image.todo())
    folders = plan.request.models_folder, next(stores, plan.runtime.store)
    _enforce(doctor.resources(target.machine, *folders, model_bytes, engine_bytes))
    for work in plan.todo:
        log.info("To do: %s", work)
    for note in plan.notes():
        log.info("%s", note)


def _enforce(findings: Iterable[doctor.Finding]) -> None:
    for finding in findings:
        text = f"{finding.name}: {finding.detail}. {finding.fix}"
        if finding.outcome == "fail":
            raise MissingRequirementError(text)
        if finding.outcome == "warn":
            log.warning("%s", text)


def _fetch_and_build(plan: RunPlan, earlier: Provisions | None) -> Provisions:
    # An image that cannot be had should show before the weights are downloaded.
    if plan.experiment.runnable and not earlier:
        plan.runtime.pull(plan.experiment.stack_engines)
    for source in plan.experiment.used_sources:
        source.fetch()
    experiment = refusals.by_engines(plan.experiment, plan.models)
    models = {name: plan.models[name] for name in experiment.needed_models}
    weights = _fetch_weights(models, earlier.weights if earlier else {})
    experiment = refusals.with_weights(experiment, weights)
    stack = _stack(plan, experiment, earlier)
    engines = {}
    for name, (engine, source) in experiment.programs.items():
        # Under Slurm, the user's own programs may exist only on the node, which provides them.
        if plan.request.allocations and (not engine.is_supplied or isinstance(source, OnPath)):
            continue
        began = time.monotonic()
        level = logging.INFO if source.todo() else logging.DEBUG
        engines[name] = source.provide(name, engine, stack)
        log.log(level, "%s is ready after %.0f s", name, time.monotonic() - began)
    converter = engines.get(experiment.converter)
    for name in experiment.apr_conversions:
        gguf, paths = weights[name]
        if converter and gguf.format != "apr" and not plan.request.allocations:
            folder = plan.request.models_folder
            weights[name] = convert.converted_to_apr(
                gguf, paths[gguf.sha256], converter, stack.call, folder
            )
    return Provisions(plan, experiment, stack, weights, engines)


def _fetch_weights(models: dict[str, Model], known: dict[str, Fetched]) -> dict[str, Fetched]:
    # Unquantized weights come first, since the quants are made from them.
    order = sorted(models, key=lambda name: models[name].source.quant not in (None, BEST, "F16"))
    fetched = {name: known.get(name) or models[name].fetch() for name in order}
    return {name: fetched[name] for name in models}


def _stack(plan: RunPlan, experiment: Experiment, earlier: Provisions | None) -> ReadyStack:
    if not experiment.runnable:
        # The harness only has to write a result in which every cell is skipped.
        return NativeRuntime(RuntimeSetup(experiment.target)).install(set())
    is_installed = earlier and earlier.experiment.stack_engines == experiment.stack_engines
    if earlier and is_installed and earlier.experiment.runnable:
        return earlier.stack
    return plan.runtime.install(experiment.stack_engines)
