"""`benchlock run`."""

import logging
import secrets
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from benchlock.host import doctor, fit, native, work
from benchlock.host.container import DockerCarrier
from benchlock.host.docker_engine import DockerEngine
from benchlock.host.runtime import Carrier, Prepared
from benchlock.host.target import Survey, name_of
from benchlock.jobs import destination
from benchlock.jobs.draft import Draft, Request, models_folder
from benchlock.jobs.results import load
from benchlock.spec.catalog import catalog
from benchlock.spec.document import open_manifest
from benchlock.spec.errors import BadInputError, LackingError
from benchlock.spec.folder import RunFolder
from benchlock.spec.lock import Lock
from benchlock.spec.params import Params
from benchlock.spec.plan import EngineSite, Environment, Order, Plan, Step
from benchlock.spec.redaction import Redactor
from benchlock.spec.result import Result
from benchlock.spec.weights import Weights
from benchlock.telemetry.facts import host_facts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run that is ready to start. Making one downloads and builds nothing."""

    request: Request
    draft: Draft
    folder: RunFolder
    docker: DockerEngine | None
    carrier: Carrier
    redactor: Redactor

    def pending(self) -> list[work.Work]:
        models = self.draft.needed_models.values()
        downloads = [
            work.downloading(*each) for model in models for each in model.downloads().items()
        ]
        return list(dict.fromkeys([*downloads, *self.carrier.pending(self.draft.pinned_kinds)]))


def prepare(request: Request) -> Job:
    draft = Draft.make(request, open_manifest(request.manifest))
    target = draft.target
    folder = destination.choose(
        request.out, draft.manifest.name, target.hardware.name, request.resume
    )
    redactor = Redactor.for_this_machine(
        *(engine.env for engine in draft.manifest.engines.values())
    )
    lock = Lock.read(draft.document.lock_path)
    if request.resume:
        destination.refuse_changed(
            folder, "manifest", folder.plan().manifest, redactor.data(draft.manifest.as_written())
        )
        lock = lock.model_copy(update={"models": lock.models | Lock.read(folder.lock_file).models})
    docker = _docker(request, draft)
    carrier: Carrier = native.NativeCarrier(target)
    if docker:
        arguments = {"ARCHITECTURE": target.architecture} if target.architecture else {}
        options = replace(request.build, arguments=arguments | dict(request.build.arguments))
        carrier = DockerCarrier(docker, target, request.image, options)
    else:
        draft = draft.skipping(lambda params: _native_refusal(draft, params))
    draft = draft.with_models(lock, models_folder(request.models_dir))
    return Job(request, draft, folder, docker, carrier, redactor)


def _docker(request: Request, draft: Draft) -> DockerEngine | None:
    """The Docker engine, if the run is to use it."""
    needs_docker = request.runtime == "docker" or request.image not in (None, *catalog().images)
    if request.runtime == "native" or draft.own_builds:
        if needs_docker:
            why = (
                "An engine's own path runs natively"
                if draft.own_builds
                else "--runtime native takes no Docker image"
            )
            raise BadInputError(f"{why}. Drop --runtime docker and --image.")
        return None
    try:
        return DockerEngine.connect()
    except LackingError:
        if needs_docker:
            raise
    log.info("No Docker engine answers, so the engines run natively.")
    return None


def _native_refusal(draft: Draft, params: Params) -> str | None:
    engine = draft.manifest.engines[params.engine]
    if engine.kind == "ollama" and params.device == "gpu" and not engine.path:
        return (
            "the pinned native Ollama has no GPU kernels; "
            "use Docker, your own Ollama's path, or --hardware cpu"
        )
    return None


def run(job: Job) -> Result:
    _announce(job)
    fetched = {name: model.fetch() for name, model in job.draft.needed_models.items()}
    weights = {name: found for name, (found, _) in fetched.items()}
    hardware = job.draft.target.hardware
    draft = job.draft.skipping(
        lambda params: fit.too_large(params, hardware, weights[params.model].shape)
    )
    carrier = job.carrier if draft.runnable else native.NativeCarrier(draft.target)
    prepared = carrier.prepare(draft.pinned_kinds)
    plan = _plan(draft, weights, prepared)
    stored = Plan.model_validate(job.redactor.data(plan.model_dump(mode="json")))
    with destination.claimed(job.folder):
        if job.request.resume:
            destination.refuse_other_run(job.folder, job.folder.plan(), stored)
            stored = job.folder.plan()
            plan = plan.model_copy(update={"run_id": stored.run_id, "salt": stored.salt})
        else:
            destination.refuse_used(job.folder)
        destination.fill(job.folder, stored, prepared.recipe)
        log.info("Running %d launches into %s", len(plan.schedule), job.folder.path)
        files = {sha256: path for _, paths in fetched.values() for sha256, path in paths.items()}
        carrier.execute(_order(job, draft, plan, prepared, files))
        return load(job.folder.result_file)


def _announce(job: Job) -> None:
    draft, todo = job.draft, job.pending()
    building = draft.target.backend if any(each.kind == "compile" for each in todo) else None
    _heed(doctor.for_target(draft.target, host_facts(), job.docker, draft.pinned_kinds))
    _heed(doctor.resources(models_folder(job.request.models_dir), job.docker, building))
    for each in todo:
        log.info("To do: %s", each)


def _heed(findings: Iterable[doctor.Finding]) -> None:
    for finding in findings:
        text = f"{finding.name}: {finding.detail}. {finding.fix}"
        if finding.outcome == "fail":
            raise LackingError(text)
        if finding.outcome == "warn":
            log.warning("%s", text)


def _plan(draft: Draft, weights: dict[str, Weights], prepared: Prepared) -> Plan:
    own = draft.own_builds
    kinds = {params.engine: draft.manifest.engines[params.engine].kind for params in draft.runnable}
    engines = {
        name: native.engine_build(kind, own[name], None)
        if name in own
        else prepared.stack.engines[kind]
        for name, kind in kinds.items()
    }
    # Round by round, so that a drift of the machine touches every cell alike.
    schedule = [
        Step(cell=cell.id, launch=index)
        for index in range(max(cell.params.launches for cell in draft.cells))
        for cell in draft.cells
        if not cell.skipped and index < cell.params.launches
    ]
    return Plan(
        schema=1,
        run_id=str(uuid.uuid4()),
        created_at=datetime.now(UTC),
        salt=secrets.token_hex(8),
        manifest=draft.manifest.as_written(),
        environment=Environment(
            hardware=draft.target.hardware,
            host=host_facts(),
            runtime=prepared.runtime,
            stack=prepared.stack,
            engines=engines,
        ),
        models=weights,
        cells=draft.cells,
        schedule=schedule,
    )


def _order(job: Job, draft: Draft, plan: Plan, prepared: Prepared, files: dict[str, Path]) -> Order:
    own = draft.own_builds
    sites = {
        name: EngineSite(
            kind=build.kind,
            programs=own.get(name) or prepared.programs[build.kind],
            env=draft.manifest.engines[name].env,
        )
        for name, build in plan.environment.engines.items()
    }
    return Order(
        plan=plan,
        folder=job.folder.path,
        files=files,
        engines=sites,
        gpu_addresses=draft.target.addresses,
        gpu_env=draft.target.gpu_env(in_container=prepared.runtime.name != "native"),
        redactor=job.redactor,
    )


def gpu_advice(result: Result) -> str | None:
    """What to tell the owner of a GPU who has measured the CPU."""
    if result.environment.hardware.name != "cpu":
        return None
    survey = Survey.take()
    if not survey.gpus:
        unseen = (
            f"This measured the CPU. {f.detail}; see `benchlock doctor`."
            for f in doctor.unseen_cards(survey)
        )
        return next(unseen, None)
    gpu = survey.gpus[0].facts
    session = f"bench-{name_of(gpu)}" if name_of(gpu) in catalog().cards else "bench"
    return f"This measured the CPU. For the {gpu.name}, run: ./nox -s {session} -- quick"
