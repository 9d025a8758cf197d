"""`benchlock doctor`: the machine's cards, and what would keep a run from using them."""

from benchlock.base import system
from benchlock.base.errors import MissingRequirementError
from benchlock.base.pydantic_models import Record
from benchlock.base.units import GIB
from benchlock.builds.docker_engine import DockerEngine
from benchlock.cache import cache
from benchlock.hardware import doctor, target
from benchlock.hardware.doctor import Finding
from benchlock.planning.pending_plan import models_folder
from benchlock.recipes.build_inputs import TODAY
from benchlock.recipes.recipe import ENGINE_STAGES
from benchlock.records.cards import Identity
from benchlock.records.machine import Gpu, Host
from benchlock.runtimes import passthrough
from benchlock.telemetry.survey import MachineInfo


class ListedGpu(Record):
    index: int
    hardware: str
    image: str
    facts: Gpu


class Diagnosis(Record):
    gpus: list[ListedGpu]
    host: Host
    checks: list[Finding]


def diagnose() -> Diagnosis:
    machine = MachineInfo.take()
    if not system.is_linux():
        fix = f"Engines are started only on Linux; {system.WHAT_WORKS}."
        other = Finding(name="system", outcome="warn", detail=system.name(), fix=fix)
        return Diagnosis(gpus=[], host=machine.host, checks=[other])
    checks = list(doctor.unseen_cards(machine))
    docker = None
    try:
        docker = DockerEngine.connect()
        detail = f"{docker.name.title()} {docker.info.get('ServerVersion')}"
        detail += ", rootless" if docker.is_rootless else ""
        checks.append(Finding(name="docker", outcome="pass", detail=detail))
    except MissingRequirementError as error:
        detail = "engines will run natively"
        checks.append(Finding(name="docker", outcome="warn", detail=detail, fix=str(error)))
    gpus, backend = [], "cpu"
    for index, gpu in enumerate(machine.gpus):
        name, image = Identity.of(gpu.facts).name, target.image_for(gpu.facts)[0]
        gpus.append(ListedGpu(index=index, hardware=name, image=image, facts=gpu.facts))
        try:
            chosen = target.resolve(None, [str(index)], None, machine)
        except MissingRequirementError as error:
            checks.append(doctor.judged("card", False, gpu.facts.name, str(error)))
        else:
            checks += doctor.for_target(chosen, {k: TODAY.version(k) for k in ENGINE_STAGES})
            checks += passthrough.findings(chosen, docker)
            backend = max(backend, chosen.backend, key=doctor.BUILD_GIB.__getitem__)
    store, build_bytes = docker.store if docker else cache.root(), doctor.BUILD_GIB[backend] * GIB
    checks += doctor.resources(machine, models_folder(None), store, 0, build_bytes)
    return Diagnosis(gpus=gpus, host=machine.host, checks=list(dict.fromkeys(checks)))
