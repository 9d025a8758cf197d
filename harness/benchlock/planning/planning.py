"""Fetching and building all that a pending plan needs, and making the harness's request."""

import logging
import secrets
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchlock.base import machine_lock
from benchlock.engines.registry import ADAPTERS
from benchlock.hardware import fit
from benchlock.manifest.model_source import BEST
from benchlock.manifest.params import Params
from benchlock.models.model import Fetched
from benchlock.planning.pending_plan import PendingPlan
from benchlock.recipes.stack import EngineBuild
from benchlock.records import same_work
from benchlock.records.environment import Environment
from benchlock.records.plan import EngineSite, HarnessRequest, Plan
from benchlock.records.redaction import Redactor
from benchlock.runtimes.native import NativeRuntime
from benchlock.runtimes.runtime import Installed, Prepared, Runtime, Setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Materials:
    """All that a run needs, fetched and built."""

    pending: PendingPlan
    runtime: Runtime
    prepared: Prepared
    fetched: dict[str, Fetched]
    own: dict[str, Installed]
    """The engines that are not the stack's."""

    def installed(self, name: str) -> Installed:
        engine = self.pending.manifest.engines[name]
        if engine.outside:
            build = EngineBuild(
                kind=engine.kind, version=None, pinned=False, binaries={}, outside=engine.outside
            )
            return Installed(EngineSite(engine=engine), build)
        return self.own.get(name) or self.prepared.installed(engine)


def own_engines(pending: PendingPlan) -> dict[str, Installed]:
    """The user's builds, made and then hashed."""
    for each in pending.own_builds.values():
        each.build()
    sites = {name: each.site() for name, each in pending.own_builds.items()}
    return {n: Installed(site, pending.own_builds[n].record(site)) for n, site in sites.items()}


def fetch_and_build(pending: PendingPlan, runtime: Runtime, own: dict[str, Installed]) -> Materials:
    if pending.runnable:
        runtime.pull(pending.pinned_kinds)
    models = pending.needed_models
    # What is converted without being quantized is the start for the quants.
    order = sorted(models, key=lambda name: models[name].source.quant not in (None, BEST, "F16"))
    made = {name: models[name].fetch() for name in order}
    fetched = {name: made[name] for name in models}
    pending = pending.skipping(partial(_unfit, pending, fetched))
    if not pending.runnable:
        runtime = NativeRuntime(Setup(pending.target))
    prepared, sides = runtime.prepare(pending.pinned_kinds), {}
    for name, build in pending.side_builds.items():
        began, level = time.monotonic(), logging.INFO if build.todo() else logging.DEBUG
        sides[name] = build.install(pending.manifest.engines[name], runtime, prepared)
        log.log(level, "%s is ready after %.0f s", name, time.monotonic() - began)
    return Materials(pending, runtime, prepared, fetched, own | sides)


def _unfit(pending: PendingPlan, fetched: dict[str, Fetched], params: Params) -> str | None:
    """What only the weights themselves show."""
    engine = pending.manifest.engines[params.engine]
    if params.model not in fetched or engine.outside:
        return None
    weights, known = fetched[params.model][0], ADAPTERS[engine.kind].cannot_load
    if engine.is_pinned and weights.shape and (reason := known(engine.kind, weights.shape)):
        return reason
    if params.cpu_moe_layers and weights.shape and weights.shape.expert_bytes == 0:
        return "this model has no experts for cpu_moe_layers to keep on the CPU"
    other = fetched[params.reference][0].shape if params.reference else None
    if other and weights.shape and not weights.shape.is_like(other):
        return f'"{params.reference}" is another model; name a file of this one in "reference"'
    return fit.too_large(params, engine, pending.target.hardware, weights.shape or weights.size)


def harness_request(materials: Materials, folder: Path, redactor: Redactor) -> HarnessRequest:
    pending, prepared, fetched = materials.pending, materials.prepared, materials.fetched
    manifest, machine = pending.manifest, pending.target.machine
    engines = {name: materials.installed(name) for name in pending.engines}
    families = {name: source.family or name for name, source in manifest.models.items()}
    libraries = {n for n, each in manifest.engines.items() if each.can.interface == "library"}
    plan = Plan(
        schema=1,
        run_id=str(uuid.uuid4()),
        created_at=datetime.now(UTC),
        salt=secrets.token_hex(8),
        manifest=manifest.as_stored(),
        environment=Environment(
            hardware=pending.target.hardware,
            host=machine.host,
            runtime=prepared.runtime.model_copy(update={"scheduler": machine.scheduler}),
            stack=prepared.stack,
            engines={name: each.build for name, each in engines.items()},
        ),
        models={name: weights for name, (weights, _) in fetched.items()},
        cells=pending.cells,
        schedule=same_work.paired_schedule(pending.cells, pending.ab_plan)
        if pending.ab_plan
        else same_work.schedule(pending.cells, families, libraries),
        duel=pending.ab_plan,
        original=pending.original,
        further=pending.further,
    )
    keys = pending.secrets
    # A scheduler keeps jobs apart itself. A server on loopback most likely runs on this machine.
    is_here = any(
        each.device != "server" or pending.engines[each.engine].outside == "loopback"
        for each in pending.runnable
    )
    locks = is_here and not machine.scheduler
    return HarnessRequest(
        plan=plan,
        folder=folder,
        files={sha256: path for _, paths in fetched.values() for sha256, path in paths.items()},
        engines={
            name: each.site.model_copy(update={"secrets": keys[name]})
            for name, each in engines.items()
        },
        models=manifest.models,
        texts=manifest.prompts,
        gpu_addresses=pending.target.addresses,
        gpu_env=pending.target.gpu_env(in_container=prepared.runtime.is_container),
        redactor=redactor,
        machine_lock=machine_lock.place() if locks else None,
    )
