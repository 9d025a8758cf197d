"""`benchlock run`: planning a run on this machine, and carrying it out."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchlock.base import shipped, system
from benchlock.base.errors import MissingRequirementError
from benchlock.base.units import GIB, count_text, duration_text, size_text
from benchlock.builds import prebuilt, work
from benchlock.bundle import openssh
from benchlock.cache import cache
from benchlock.hardware import doctor
from benchlock.jobs.results import load
from benchlock.manifest.engine import Engine
from benchlock.manifest.lock import Lock
from benchlock.models import apr_files
from benchlock.models.by_hash import Search
from benchlock.models.model import Fetched, downloads
from benchlock.planning import destination, logits, planning, room, runtimes
from benchlock.planning.manifests import open_manifest
from benchlock.planning.pending_plan import PendingPlan, Request, models_folder
from benchlock.planning.preview import Preview
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.catalog import catalog
from benchlock.records.cards import Identity
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Further, Plan
from benchlock.records.redaction import Redactor
from benchlock.records.registry import CONTAINERS, RUNTIME_CHOICES
from benchlock.records.result import Result
from benchlock.runtimes.runtime import Runtime

log = logging.getLogger(__name__)
# It asks for a first figure, from whichever engine needs no compile.
QUICK = shipped.MANIFESTS / "quick.toml"


@dataclass(frozen=True)
class Job:
    """A run that is ready to start. Making one downloads and builds nothing."""

    request: Request
    pending: PendingPlan
    folder: RunFolder
    runtime: Runtime
    redactor: Redactor
    trusted: bool = True
    """False where it repeats a bundle whose signer is not."""

    def preview(self) -> Preview:
        target, todo = self.pending.target, self.todo()
        return Preview(
            title=f"{self.pending.manifest.name} on {target.hardware.title}",
            hardware=target.hardware.name,
            image=target.image_name,
            runtime="slurm" if self.request.allocation else self.runtime.name,
            cells=self.redactor.data([cell.model_dump() for cell in self.pending.cells]),
            work=todo,
            notes=[*self.notes(todo), *self.shortfalls()],
        )

    def shortfalls(self) -> list[str]:
        is_apart = self.runtime.name in CONTAINERS or self.request.remote or self.request.allocation
        return list(room.shortfalls(self.pending, is_child=not is_apart))

    def notes(self, todo: list[work.Work]) -> list[str]:
        compiles = any(each.what.startswith("llama.cpp for ") for each in todo)
        may_offer = compiles and not self.pending.side_builds and not self.pending.original
        target = self.pending.target
        notes = prebuilt.notes(self.runtime.setup.given, target, may_offer)
        if target.absent:
            notes.insert(0, f"The {target.hardware.title} is absent, so this is only a plan.")
        return notes + logits.notes(self.pending.runnable)

    def downloads(self) -> list[work.Work]:
        return downloads(self.pending.needed_models.values())

    def todo(self) -> list[work.Work]:
        sides = (each for build in self.pending.side_builds.values() for each in build.todo())
        stack = self.runtime.todo(self.pending.pinned_kinds) if self.pending.runnable else []
        quants = {name: model.conversion() for name, model in self.pending.needed_models.items()}
        made = [work.Work(kind="convert", what=f"{n} to {q}") for n, q in quants.items() if q]
        made += (
            work.Work(kind="convert", what=f"{name} to APR, unless an earlier run has")
            for name in self.pending.made_into_apr
        )
        return list(dict.fromkeys([*self.downloads(), *made, *stack, *sides]))


def prepare(request: Request) -> Job:
    document = open_manifest(request.manifest)
    pending = PendingPlan.make(request, document)
    request = _as_begun(request, pending)
    if document.path == QUICK and pending.pinned_kinds == {"ollama"}:
        on_nvidia = pending.target.backend == "cuda" and pending.runnable[0].device == "gpu"
        if on_nvidia and not request.prebuilt and runtimes.choose(request, pending)[0] == "native":
            log.info("The native Ollama has no GPU kernels, so a prebuilt llama.cpp is measured.")
            request = replace(request, runtime="native", prebuilt=True)
        if request.prebuilt:
            llama = {"engines": {"llama": Engine(kind="llama.cpp")}}
            document = replace(document, manifest=document.manifest.model_copy(update=llama))
            pending = PendingPlan.make(request, document)
    if tolerance := pending.manifest.tolerance_percent:
        pending = replace(pending, further=Further(tolerance_percent=tolerance))
    return ready(request, pending)


def _folder(request: Request, pending: PendingPlan) -> RunFolder:
    names = pending.target.names[::-1]
    return destination.choose(request.out, pending.title, names, request.resume)


def _as_begun(request: Request, pending: PendingPlan) -> Request:
    """A resumed run stays in the runtime that `auto` came to."""
    if not request.resume or request.runtime != "auto" or request.image or request.remote:
        return request
    name = _folder(request, pending).plan().environment.runtime.name
    # `auto` tries Docker first anyway.
    return (
        replace(request, runtime=name) if name in RUNTIME_CHOICES and name != "docker" else request
    )


def _require_system(request: Request, pending: PendingPlan) -> None:
    for name, engine in () if request.remote else pending.engines.items():
        if not engine.outside:
            system.require_linux(f'Starting the engine "{name}"', engine.is_pinned)


def ready(request: Request, pending: PendingPlan) -> Job:
    _require_system(request, pending)
    request = _as_begun(request, pending)
    if request.key:
        openssh.check_key(request.key.expanduser())
    folder = _folder(request, pending)
    _ = pending.secrets  # A variable that is not set is refused before any download.
    redactor = Redactor.for_manifest(pending.manifest, (cell.params for cell in pending.cells))
    lock = Lock(schema=1) if pending.original else Lock.read(pending.document.lock_path)
    if request.resume:
        begun, manifest = folder.plan(), redactor.data(pending.manifest.as_stored())
        destination.refuse_changed(
            folder, "manifest", *map(destination.work_in, (begun.manifest, manifest))
        )
        pending = pending.with_durations_of(begun)
        lock = lock.model_copy(update={"models": lock.models | destination.lock_of(begun).models})
    runtime = runtimes.runtime_for(request, pending)
    pending = pending.skipping(partial(runtimes.refusal, runtime, pending))
    if request.key:
        room.check_bundle(pending)
    # A wrong path shows before any download. A node may have programs that this machine lacks.
    for each in () if request.allocation else pending.own_builds.values():
        if not each.engine.build:
            each.site()
    models = models_folder(request.models_dir)
    named = [models] if request.models_dir and models.exists() else []
    pending = pending.with_models(lock, models, Search([*request.search, *named]))
    return Job(request, pending, folder, runtime, redactor)


def run(job: Job) -> Result:
    given = job.runtime.setup.given | BuildInputs(arguments=job.request.build.arguments)
    versions = {kind: given.version(kind) for kind in job.pending.pinned_kinds}
    _enforce(doctor.for_target(job.pending.target, versions))
    _enforce(job.runtime.findings())
    announce(job)
    made = planning.fetch_and_build(job.pending, job.runtime, planning.own_engines(job.pending))
    pending = made.pending
    for name in pending.made_into_apr:
        made.fetched[name] = _as_apr(made, name, models_folder(job.request.models_dir))
    shapes = {name: weights.shape for name, (weights, _) in made.fetched.items()}
    if (size := logits.size_of(pending.runnable, shapes)) and not job.folder.logits.exists():
        log.info("The reference's logits will take up to %s.", size_text(size))
        _require_room(job.folder, size)
    harness_request = planning.harness_request(made, job.folder.path, job.redactor)
    plan = harness_request.plan
    stored = Plan.model_validate(job.redactor.data(plan.model_dump(mode="json")))
    with destination.claimed(job.folder):
        if job.request.resume:
            fresh, stored = stored, job.folder.plan()
            destination.refuse_other_run(job.folder, stored, fresh)
            job.folder.set_aside_damaged()
            plan = destination.continuing(plan, stored, job.folder)
        else:
            destination.refuse_used(job.folder)
        sides = {f"sides/{name}": side.files for name, side in pending.ab_sides.items()}
        destination.fill(job.folder, stored, {"recipe": made.prepared.recipe} | sides)
        _say_launches(plan, job.folder)
        made.runtime.execute(harness_request.model_copy(update={"plan": plan}))
        return load(job.folder.result_file)


def _say_launches(plan: Plan, folder: RunFolder) -> None:
    may_end_early = any(cell.params.target_ci_percent for cell in plan.cells if not cell.skipped)
    limit, count = "up to " if may_end_early else "", len(plan.schedule)
    log.info("Running %s%s into %s", limit, count_text(count, "launch"), folder.path)
    if further := plan.further:
        tolerance, budget = further.tolerance_percent, duration_text(further.budget_s)
        text = "Cells that need more for a tolerance of %g%% get them, for up to %s."
        log.info(text, tolerance, budget)


def _require_room(folder: RunFolder, size: int) -> None:
    if (free := cache.free_bytes(folder.path)) < size + cache.SPARE_BYTES:
        raise MissingRequirementError(
            f"{folder.path}: the reference's logits need {size_text(size)}, and {size_text(free)} "
            "is free. Lower chunks, or name another disk with --out."
        )


def _as_apr(made: planning.Materials, model: str, folder: Path) -> Fetched:
    weights, paths = made.fetched[model]
    apr = made.own.get(made.pending.own_apr or "") or made.prepared.installed(Engine(kind="apr"))
    call = partial(made.runtime.call, made.prepared)
    return apr_files.converted(weights, paths[weights.sha256], apr, call, folder)


def _enforce(findings: Iterable[doctor.Finding]) -> None:
    for finding in findings:
        text = f"{finding.name}: {finding.detail}. {finding.fix}"
        if finding.outcome == "fail":
            raise MissingRequirementError(text)
        if finding.outcome == "warn":
            log.warning("%s", text)


def announce(job: Job) -> None:
    for shortfall in job.shortfalls():
        raise MissingRequirementError(shortfall)
    target, of_models, todo = job.pending.target, job.downloads(), job.todo()
    stack_bytes = sum(each.disk_bytes for each in todo if each not in of_models)
    if any(each.kind == "compile" for each in todo):
        stack_bytes = max(stack_bytes, doctor.BUILD_GIB[target.backend] * GIB)
    models = models_folder(job.request.models_dir)
    model_bytes = sum(each.bytes or 0 for each in of_models)
    _enforce(doctor.resources(target.machine, models, job.runtime.store, model_bytes, stack_bytes))
    for each in todo:
        log.info("To do: %s", each)
    for note in job.notes(todo):
        log.info("%s", note)


def gpu_advice(job: Job, result: Result) -> str | None:
    """What to tell the owner of a GPU who has measured the CPU."""
    machine, builds = job.pending.target.machine, result.environment.engines.values()
    all_outside = builds and all(each.outside for each in builds)
    if result.comparison or result.environment.hardware.name != "cpu" or all_outside:
        return None
    if machine.gpus:
        card = Identity.of(min(machine.gpus, key=lambda gpu: gpu.facts.integrated).facts)
        session = f"bench-{card.name}" if card.name in catalog().cards else "bench"
        return f"This measured the CPU. For the {card.title}, run: ./nox -s {session} -- quick"
    unseen = next(doctor.unseen_cards(machine), None)
    return f"This measured the CPU. {unseen.detail}; see `benchlock doctor`." if unseen else None
