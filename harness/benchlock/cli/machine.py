"""The commands `doctor` and `cards`. They import their work late, so that --help stays quick."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from benchlock.base import system
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.units import GIB
from benchlock.cli import options

if TYPE_CHECKING:
    from benchlock.hardware.doctor import Diagnosis

_CARD_COLUMNS = {
    "name": "name",
    "title": "card",
    "image": "image",
    "memory_gb": "GB",
    "bandwidth_gb_s": "GB/s",
    "peak_tflops": "TFLOP/s",
}


def doctor(
    run: Annotated[
        Path | None,
        Argument(metavar="[RUN]", help="A run, a bundle or an import whose speed to explain."),
    ] = None,
    as_json: options.Json = False,
    confirm: Annotated[
        bool, Option("--confirm", help="Test the causes that a setting can undo, in short A/Bs.")
    ] = False,
    engine: Annotated[
        str | None, Option(metavar="SOURCE", help="The other build for --confirm to try.")
    ] = None,
    trust: Annotated[
        bool, Option("--trust", help="Let --confirm run a bundle's own programs.")
    ] = False,
    _verbose: options.Verbose = False,
) -> None:
    """Check the machine, or say why a run is slow. Either way, give the fixes."""
    if (engine or trust) and not confirm:
        raise BadInputError("--engine and --trust go with --confirm. Add that, or drop them.")
    if run:
        _explain(run.expanduser(), as_json, confirm, engine, trust)
    elif confirm:
        raise BadInputError("--confirm tests the causes of a run's speed. Name the run's folder.")
    else:
        _check_machine(as_json)


def _explain(path: Path, as_json: bool, confirms: bool, engine: str | None, trust: bool) -> None:
    from benchlock.bundle import results
    from benchlock.diagnosis.causes import figures_of
    from benchlock.report import diagnosis
    from benchlock.speed.verdicts import earlier_runs

    if path.name == "result.json" and path.with_name("plan.json").is_file():
        path = path.parent
    result, plan, journal = results.with_journal(path)
    figures = figures_of(result, earlier_runs(result), journal)
    if not as_json:
        print(diagnosis.as_text(result, figures), end="", flush=True)
    confirmation = None
    if confirms:
        from benchlock.run.confirm import confirm
        from benchlock.run.request import Request

        if engine and Path(engine).expanduser().exists():
            engine = str(Path(engine).expanduser().absolute())
        request = Request(command="doctor", engines=[engine] if engine else [])
        confirmation = confirm(path, plan, figures, trust, request)
    if as_json:
        sys.stdout.write(diagnosis.as_json(result, figures, confirmation))
    elif confirmation:
        sys.stdout.write(diagnosis.confirmation_text(confirmation))


def _check_machine(as_json: bool) -> None:
    from benchlock.records.cards import Identity
    from benchlock.report import formats

    diagnosis = _diagnose()
    if as_json:
        print(diagnosis.model_dump_json(indent=1))
    else:
        gpus = [
            f"GPU {gpu.index}: {Identity.of(gpu.facts).title}, --hardware {gpu.hardware}, "
            f"image {gpu.image}"
            for gpu in diagnosis.gpus
        ]
        sys.stdout.write(formats.findings(gpus or ["No GPU was found."], diagnosis.checks))
    if any(check.outcome == "fail" for check in diagnosis.checks):
        raise Exit(MissingRequirementError.exit_code)


def _diagnose() -> "Diagnosis":
    """Make the checks that a run would make, for every GPU of this machine."""
    from benchlock import cache
    from benchlock.builds.docker_engine import DockerEngine
    from benchlock.hardware import cuda_trial, doctor, target
    from benchlock.hardware.doctor import Diagnosis, Finding, ListedGpu
    from benchlock.recipes.build_inputs import TODAY
    from benchlock.recipes.recipe import ENGINE_STAGES
    from benchlock.records.cards import Identity
    from benchlock.runtimes import containers, passthrough
    from benchlock.sources import local
    from benchlock.telemetry.survey import MachineInfo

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
    checks += local.findings()
    gpus = []
    backend = "cpu"
    for index, gpu in enumerate(machine.gpus):
        name = Identity.of(gpu.facts).name
        image = target.image_for(gpu.facts)[0]
        gpus.append(ListedGpu(index=index, hardware=name, image=image, facts=gpu.facts))
        try:
            chosen = target.resolve(None, [str(index)], None, machine)
        except MissingRequirementError as error:
            checks.append(doctor.finding("card", False, gpu.facts.name, str(error)))
        else:
            checks += doctor.for_target(chosen, {k: TODAY.version(k) for k in ENGINE_STAGES})
            checks += cuda_trial.findings(chosen, in_container=False)
            if docker:
                checks += containers.findings(docker, chosen)
            else:
                checks += passthrough.findings(chosen, None)
            backend = max(backend, chosen.backend, key=doctor.BUILD_GIB.__getitem__)
    if docker and not machine.gpus:
        checks += containers.findings(docker, target.resolve("cpu", [], None, machine))
    store = docker.store if docker else cache.root()
    build_bytes = doctor.BUILD_GIB[backend] * GIB
    checks += doctor.resources(machine, cache.models_folder(None), store, 0, build_bytes)
    return Diagnosis(gpus=gpus, host=machine.host, checks=list(dict.fromkeys(checks)))


def cards(as_json: options.Json = False, _verbose: options.Verbose = False) -> None:
    """List the known cards, with their figures and the source of each."""
    from benchlock.hardware.target import image_for
    from benchlock.recipes.catalog import catalog
    from benchlock.records.cards import described_gpu

    table = catalog()
    listed = []
    for name, card in table.cards.items():
        sources = table.usual_sources | card.sources
        listed.append(
            {"name": name, "vendor": card.vendor, "image": image_for(described_gpu(name))[0]}
            | card.model_dump()
            | {"sources": {key: source for key, source in sources.items() if getattr(card, key)}}
        )
    if as_json:
        print(json.dumps({"cards": listed, "sources": table.sources}, indent=1))
    else:
        notes = (f"{name}: {about}." for name, about in table.sources.items())
        print(*_card_lines(listed), "", *notes, sep="\n")


def _card_lines(listed: list[dict[str, Any]]) -> list[str]:
    rows = [[*_CARD_COLUMNS.values(), "sources of GB, GB/s and TFLOP/s"]]
    for card in listed:
        values = (card[key] or "-" for key in _CARD_COLUMNS)
        sources = (card["sources"].get(key, "-") for key in list(_CARD_COLUMNS)[-3:])
        rows.append([*(v if isinstance(v, str) else f"{v:g}" for v in values), ", ".join(sources)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
