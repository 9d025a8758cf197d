"""The measure step: write the plan into the run folder, and have the harness carry it out."""

import logging
import secrets
import uuid
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from benchlock.base import system
from benchlock.base.files import sha256_of
from benchlock.base.units import count_text, duration_text
from benchlock.history import recording
from benchlock.records.machine import Environment
from benchlock.records.plan import HarnessRequest, Plan, Prices
from benchlock.records.redaction import Redactor
from benchlock.records.study import STUDY
from benchlock.run import destination, resources
from benchlock.run.experiment import Experiment
from benchlock.run.provide import Provisions

log = logging.getLogger(__name__)
_KEYS_FROM_STORED_PLAN = ("label", "prices", "runs_over_time")


def measure(provisions: Provisions) -> None:
    """Run the launches. The harness writes the journal and the result into the plan's folder."""
    run_plan = provisions.plan
    folder = run_plan.folder
    shapes = {name: weights.shape for name, (weights, _) in provisions.weights.items()}
    resources.require_room_for_logits(provisions.experiment.runnable, shapes, folder)
    plan = harness_plan(provisions)
    with destination.claimed(folder):
        if run_plan.request.resume:
            stored = _with_new_label_and_prices(folder.plan(), redacted(plan, run_plan.redactor))
            plan = destination.with_stored_durations(plan, stored)
            destination.refuse_other_run(folder, stored, redacted(plan, run_plan.redactor))
            folder.set_aside_damaged()
            plan = destination.continued_plan(plan, stored, folder)
        else:
            destination.refuse_used(folder)
            stored = redacted(plan, run_plan.redactor)
            if not plan.ab_plan and not (folder.path.parent / STUDY).exists():
                evidence = recording.runs_over_time(stored)
                stored = stored.model_copy(update={"runs_over_time": evidence})
        # The harness judges by its own copy of the plan, and `verify` by the stored one.
        plan = plan.model_copy(update={key: getattr(stored, key) for key in _KEYS_FROM_STORED_PLAN})
        recipes = {"recipe": provisions.stack.recipe, **provisions.experiment.stored_files}
        destination.write_plan(folder, stored, recipes)
        _announce_launches(plan, folder.path)
        try:
            provisions.stack.runtime.execute(_harness_request(provisions, plan))
        except KeyboardInterrupt:
            log.info("The finished launches are in %s. Add --resume to go on.", folder.path)
            raise


def _with_new_label_and_prices(stored: Plan, fresh: Plan) -> Plan:
    """Return a resumed run's plan with the label and the prices that are given now, if any are."""
    terms = {"label": fresh.label or stored.label, "prices": fresh.prices or stored.prices}
    return stored.model_copy(update=terms)


def harness_plan(provisions: Provisions) -> Plan:
    """Return the plan that the harness runs, with all that was provided recorded in it."""
    experiment = provisions.experiment
    machine = experiment.target.machine
    request = provisions.plan.request
    prices = Prices(per_hour=request.price_per_hour, per_kwh=request.price_per_kwh)
    environment = Environment(
        hardware=experiment.target.hardware,
        host=machine.host,
        runtime=provisions.stack.info.model_copy(update={"scheduler": machine.scheduler}),
        stack=provisions.stack.record,
        engines={name: provisions.engines[name].build for name in experiment.engines},
    )
    fields = {
        "schema": 1,
        "run_id": str(uuid.uuid4()),
        "created_at": datetime.now(UTC),
        "salt": secrets.token_hex(8),
        "manifest": experiment.manifest.as_stored(),
        "environment": environment,
        "models": {name: weights for name, (weights, _) in provisions.weights.items()},
        "cells": list(experiment.cells),
        "schedule": experiment.schedule(),
        "label": " ".join((request.label or "").split()) or None,
        "prices": None if prices == Prices() else prices,
    }
    return Plan.model_validate(fields | dict(experiment.stored_fields))


def redacted(plan: Plan, redactor: Redactor) -> Plan:
    """Return the plan as it is stored, without secrets and the machine's paths."""
    return Plan.model_validate(redactor.data(plan.model_dump(mode="json")))


def _harness_request(provisions: Provisions, plan: Plan) -> HarnessRequest:
    experiment = provisions.experiment
    secret_values = provisions.plan.secrets
    return HarnessRequest(
        plan=plan,
        folder=provisions.plan.folder.path,
        files={
            sha256: paths[sha256] for _, paths in provisions.weights.values() for sha256 in paths
        },
        engines={
            name: provisions.engines[name].site.model_copy(update={"secrets": secret_values[name]})
            for name in experiment.engines
        },
        models=experiment.manifest.models,
        texts=experiment.manifest.prompts,
        gpu_addresses=experiment.target.addresses,
        gpu_env=experiment.target.gpu_env(in_container=provisions.stack.info.is_container),
        redactor=provisions.plan.redactor,
        machine_lock=_lock_folder(experiment),
    )


def _lock_folder(experiment: Experiment) -> Path | None:
    """Return the folder whose lock keeps two benchmarks from loading one machine at once."""
    if experiment.target.machine.scheduler or not experiment.runnable:
        return None  # A scheduler keeps its jobs apart itself.
    engines = experiment.engines
    for params in experiment.runnable:
        # A server on loopback most likely runs on this machine.
        if params.device != "server" or engines[params.engine].external == "loopback":
            return system.place()
    host = min(str(urlsplit(engine.url).hostname) for engine in engines.values())
    return Path(f"{system.place()}-{sha256_of(host)[:12]}")


def _announce_launches(plan: Plan, folder: Path) -> None:
    may_end_early = any(cell.params.target_ci_percent for cell in plan.cells if not cell.skipped)
    is_external = all(build.outside for build in plan.environment.engines.values())
    launches = count_text(len(plan.schedule), "pass" if is_external and plan.schedule else "launch")
    log.info("Running %s%s into %s", "up to " if may_end_early else "", launches, folder)
    if further := plan.further:
        text = "A test that is too noisy for a tolerance of %g%% gets more launches, for up to %s."
        log.info(text, further.tolerance_percent, duration_text(further.budget_s))
