"""`benchlock run`."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from benchlock.bundle import openssh
from benchlock.engines.registry import ADAPTERS
from benchlock.host import apr_files, doctor, fit, native, work
from benchlock.host.by_hash import Search
from benchlock.host.docker_engine import DockerEngine
from benchlock.host.model import Fetched
from benchlock.host.preview import Preview
from benchlock.host.runtime import Carrier, Installed, Prepared
from benchlock.jobs import advice, destination, planning, runtimes
from benchlock.jobs.draft import Draft, Request, models_folder
from benchlock.jobs.results import load
from benchlock.spec.document import open_manifest
from benchlock.spec.engine import Engine
from benchlock.spec.folder import RunFolder
from benchlock.spec.lock import Lock
from benchlock.spec.params import Params
from benchlock.spec.plan import Plan
from benchlock.spec.redaction import Redactor
from benchlock.spec.result import Result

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
    trusted: bool = True
    """False where it repeats a bundle whose signer is not."""

    def preview(self) -> Preview:
        target = self.draft.target
        return Preview(
            title=f"{self.draft.manifest.name} on {target.hardware.title}",
            hardware=target.hardware.name,
            image=target.image,
            runtime="slurm" if self.request.allocation else self.carrier.name,
            cells=self.draft.cells,
            work=self.pending(),
        )

    def pending(self) -> list[work.Work]:
        models = self.draft.needed_models.values()
        downloads = [
            work.downloading(*each) for model in models for each in model.downloads().items()
        ]
        sides = (each for build in self.draft.side_builds.values() for each in build.pending())
        stack = self.carrier.pending(self.draft.pinned_kinds) if self.draft.runnable else []
        return list(dict.fromkeys([*downloads, *stack, *sides]))


def prepare(request: Request) -> Job:
    return ready(request, Draft.make(request, open_manifest(request.manifest)))


def ready(request: Request, draft: Draft) -> Job:
    if request.key:
        openssh.check_key(request.key.expanduser())
    target = draft.target
    folder = destination.choose(request.out, draft.title, target.hardware.name, request.resume)
    keys = {f"{name}_KEY": key for name, key in draft.api_keys.items()}
    engines = draft.manifest.engines
    redactor = Redactor.for_this_machine(
        keys, *(engine.env for engine in engines.values()), names=[*engines, *draft.manifest.models]
    )
    remote = (urlsplit(e.url).hostname for e in engines.values() if e.url and e.outside == "remote")
    redactor = redactor.model_copy(update={"servers": list(dict.fromkeys(remote))})
    lock = Lock(schema=1) if draft.original else Lock.read(draft.document.lock_path)
    if request.resume:
        destination.refuse_changed(
            folder, "manifest", folder.plan().manifest, redactor.data(draft.manifest.as_written())
        )
        lock = lock.model_copy(update={"models": lock.models | Lock.read(folder.lock_file).models})
    docker = runtimes.docker_for(request, draft)
    carrier = runtimes.carrier_for(request, draft, docker)
    draft = draft.skipping(partial(runtimes.refusal, carrier, draft))
    # A wrong path shows before any download. A node may have programs that this machine lacks.
    for each in () if request.allocation else draft.own_builds.values():
        if not each.engine.build:
            each.site()
    models = models_folder(request.models_dir)
    search = Search([*request.search, *[models] * bool(request.models_dir and models.exists())])
    draft = draft.with_models(lock, models, search)
    return Job(request, draft, folder, docker, carrier, redactor)


@dataclass(frozen=True)
class Stock:
    """All that a run needs, fetched and built."""

    draft: Draft
    carrier: Carrier
    prepared: Prepared
    fetched: dict[str, Fetched]
    sides: dict[str, Installed]


def stocked(job: Job) -> Stock:
    fetched = {name: model.fetch() for name, model in job.draft.needed_models.items()}
    draft = job.draft.skipping(partial(_unfit, job.draft, fetched))
    carrier = job.carrier if draft.runnable else native.NativeCarrier(draft.target)
    prepared = carrier.prepare(draft.pinned_kinds)
    sides = {}
    for name, build in draft.side_builds.items():
        began = time.monotonic()
        sides[name] = build.install(draft.manifest.engines[name], carrier, prepared)
        log.info("%s is ready after %.0f s", name, time.monotonic() - began)
    return Stock(draft, carrier, prepared, fetched, sides)


def run(job: Job) -> Result:
    advice.heed(doctor.for_target(job.draft.target, job.docker, job.draft.pinned_kinds))
    announce(job)
    own, stock = planning.own_engines(job.draft), stocked(job)
    draft, prepared, fetched, own = stock.draft, stock.prepared, stock.fetched, own | stock.sides
    for name in draft.made_into_apr:
        fetched[name] = _as_apr(job, fetched[name], prepared, own.get(draft.own_apr or ""))
    order = planning.order(
        draft,
        {name: weights for name, (weights, _) in fetched.items()},
        {sha256: path for _, paths in fetched.values() for sha256, path in paths.items()},
        prepared,
        own,
        folder=job.folder.path,
        redactor=job.redactor,
    )
    plan = order.plan
    stored = Plan.model_validate(job.redactor.data(plan.model_dump(mode="json")))
    with destination.claimed(job.folder):
        if job.request.resume:
            destination.refuse_other_run(job.folder, job.folder.plan(), stored)
            stored = job.folder.plan()
            plan = plan.model_copy(update={"run_id": stored.run_id, "salt": stored.salt})
        else:
            destination.refuse_used(job.folder)
        recipes = {"recipe": prepared.recipe} | {
            f"sides/{n}": c.files for n, c in draft.contenders.items()
        }
        texts = {
            f"{at}/{name}": text for at, files in recipes.items() for name, text in files.items()
        }
        destination.fill(job.folder, stored, texts)
        limit = "up to " * any(params.target_ci_percent for params in draft.runnable)
        log.info("Running %s%d launches into %s", limit, len(plan.schedule), job.folder.path)
        stock.carrier.execute(order.model_copy(update={"plan": plan}))
        return load(job.folder.result_file)


def _unfit(draft: Draft, fetched: dict[str, Fetched], params: Params) -> str | None:
    """What only the weights themselves show."""
    engine = draft.manifest.engines[params.engine]
    if params.model not in fetched or engine.outside:
        return None
    weights, known = fetched[params.model][0], ADAPTERS[engine.kind].cannot_load
    if engine.is_pinned and weights.shape and (reason := known(weights.shape)):
        return reason
    return fit.too_large(params, draft.target.hardware, weights.shape or weights.size)


def _as_apr(job: Job, gguf: Fetched, prepared: Prepared, own: Installed | None) -> Fetched:
    weights, paths = gguf
    apr, call = own or prepared.installed(Engine(kind="apr")), partial(job.carrier.call, prepared)
    folder = models_folder(job.request.models_dir)
    return apr_files.converted(weights, paths[weights.sha256], apr, call, folder)


def announce(job: Job) -> None:
    draft, todo = job.draft, job.pending()
    building = draft.target.backend if any(each.kind == "compile" for each in todo) else None
    models = models_folder(job.request.models_dir)
    advice.heed(doctor.resources(draft.target.survey, models, job.docker, building))
    for each in todo:
        log.info("To do: %s", each)
