"""`benchlock reproduce`: a bundle's plan, on its stack and weights, on this machine."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchlock.analysis.cell_data import PRIMARY
from benchlock.analysis.compare import differences
from benchlock.analysis.compare.reproduction import texts_of
from benchlock.base.errors import BadInputError, MissingRequirementError, NotTrustedError
from benchlock.base.validation import parse
from benchlock.bundle import contents, risks
from benchlock.bundle.verification import Opened, Verification
from benchlock.hardware import target as targets
from benchlock.hardware.target import Target
from benchlock.jobs import bundles, run
from benchlock.manifest import matrix
from benchlock.manifest.document import Document
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.overrides import parse_setting
from benchlock.manifest.params import Params, models_of
from benchlock.manifest.workloads import WORKLOADS
from benchlock.planning import runtimes, sides
from benchlock.planning.pending_plan import PendingPlan, Request
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.catalog import catalog
from benchlock.records.ab_plan import AbPlan
from benchlock.records.comparison import Original, Provenance
from benchlock.records.plan import BUDGET_S, Further, Plan
from benchlock.records.result import Result
from benchlock.records.stored_names import OF_MANIFEST, require_known
from benchlock.report import verdicts
from benchlock.telemetry.survey import MachineInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Asked:
    bundle: Path
    signers: Path | None = None
    name: str | None = None
    tolerance_percent: float = 5
    trust: bool = False
    repo: Path | None = None
    budget_s: float = BUDGET_S


def _verified(asked: Asked) -> tuple[Verification, Opened]:
    found, opened = bundles.verify(asked.bundle, asked.signers, asked.name)
    if not opened:
        raise NotTrustedError(found.refusal(asked.bundle))
    if opened.study:
        raise BadInputError(
            f"{asked.bundle} is a study, whose rounds depend on the machine. Unpack it, and run "
            f"`benchlock {opened.study.study.kind}` on the manifest.toml of its first round."
        )
    if found.signer:
        log.info("The bundle is whole, and signed by %s.", found.signer)
    else:
        log.warning(
            "The bundle is whole, but not trusted: %s. --signers names the keys that you trust.",
            found.verdict,
        )
    for correction in found.summary:
        log.info("Today's method corrects it: %s", correction)
    if supported := verdicts.of_support(opened.judged.result):
        log.info("%s", supported.sentence)
    return found, opened


def _manifest(document: Document, settings: Sequence[str]) -> tuple[Manifest, dict[str, object]]:
    """With what is to change in every cell."""
    changes: dict[str, object] = {}
    private = {
        name: "file" if prompt.file else "dataset"
        for name, prompt in document.manifest.prompts.items()
        if prompt.is_private
    }
    for setting in settings:
        path, value = parse_setting(setting)
        if path == ("launches",):
            changes = {"launches": value}
        elif path[1:] and path[::2] == ("prompts", private.get(path[1], "")):
            del private[path[1]]
        elif path[0] != "engines":
            raise BadInputError(
                f"--set {setting}: that would be another benchmark. "
                "Only launches and engines.NAME.KEY can change."
            )
    if any(prompt.file and not prompt.sha256 for prompt in document.manifest.prompts.values()):
        raise NotTrustedError(
            f"{document.path} would read a file of yours as a prompt. No run of benchlock's does."
        )
    for name, key in private.items():
        raise BadInputError(
            f"{document.path} holds only the hash of its publisher's own prompts. If you have the "
            f"file, name it: --set prompts.{name}.{key}=FILE"
        )
    return document.variant([], settings), changes


def _cells(
    plan: Plan, judged: Result, request: Request, changes: dict[str, object]
) -> dict[str, Params]:
    """Only those with a figure to compare with."""
    sound = {cell.id: cell.params for cell in judged.cells if cell.status == "ok"}
    if not sound:
        raise BadInputError("The bundle has no ok cell, so there is no figure to reproduce.")
    if left := len(judged.cells) - len(sound):
        log.info("%d of its cells are not ok, and are left out.", left)
    chosen = set(matrix.select(sound, request.only))
    for pairing in plan.ab_plan.pairings if plan.ab_plan else ():
        pair = set(pairing.order(0))
        chosen = chosen | pair if pair <= sound.keys() and pair & chosen else chosen - pair
    if not chosen:
        raise BadInputError("No pair of the bundle's chosen cells is ok on both sides.")
    return {
        name: parse(Params, params.model_dump() | changes, "--set")
        if WORKLOADS[params.workload].is_timed
        else params
        for name, params in sound.items()
        if name in chosen
    }


def _target(plan: Plan, request: Request) -> Target:
    """The publisher's kind of card if it is here, and as many of it. Else whichever there is."""
    hardware, image = plan.environment.hardware, plan.environment.stack.image
    machine = request.machine or MachineInfo.take()
    if hardware.name in ("cpu", "vulkan"):
        kind = "cpu" if hardware.name == "cpu" else None
        named = request.image if catalog().recipe_of(request.image) else image
        return targets.resolve(kind, request.gpus, named, machine)
    gpus = machine.gpus
    if not gpus:
        raise MissingRequirementError(
            f"The bundle is from a {hardware.title}, and this machine has no GPU. "
            "See `benchlock doctor` if it should have one."
        )
    alike = [str(n) for n, gpu in enumerate(gpus) if targets.goes_by(gpu.facts, hardware.name)]
    selectors = request.gpus or alike[: len(hardware.gpus)]
    target = targets.resolve("gpu", selectors, request.image, machine)
    if image == "vulkan" and target.backend == "hip" and not request.image:
        return targets.resolve("gpu", selectors, image, machine)
    return target


def _require_trust(
    plan: Plan, manifest: Manifest, cells: Sequence[Params], request: Request, asked: Asked
) -> None:
    found = list(risks.of_cells(manifest, cells))
    if plan.ab_plan:
        found += risks.of_sides(plan.ab_plan)
    if not runtimes.names_built_image(request):
        found += risks.of_stack(plan.environment.stack)
    if found:
        log.info("To repeat it, this would be run or contacted:")
        for each in found:
            log.info("  %s", each.replace("\n", "\\n"))
    if found and not asked.trust:
        raise NotTrustedError(
            f"Nothing was run. If you trust all that of {asked.bundle}, add --trust."
        )


def _original(judged: Result, opened: Opened, found: Verification, asked: Asked) -> Original:
    rates = {*PRIMARY.values(), "output_tok_s"}
    return Original(
        provenance=Provenance(
            run_id=judged.run_id, bundle_sha256=opened.sha256, fingerprint=found.fingerprint
        ),
        tolerance_percent=asked.tolerance_percent,
        environment=judged.environment,
        throttled=differences.throttled(judged.cells),
        metrics={
            cell.id: {name: each for name, each in cell.metrics.items() if name in rates}
            for cell in judged.cells
            if cell.status == "ok"
        },
        texts={cell.id: texts_of(cell) for cell in judged.cells if cell.status == "ok"},
        ab=judged.ab,
    )


def _with_sides(
    pending: PendingPlan, ab_plan: AbPlan, opened: Opened, request: Request, asked: Asked
) -> PendingPlan:
    ab_sides = {
        name: sides.from_bundle(
            side,
            contents.texts(opened.members, f"sides/{name}", side.files),
            [engine.kind for each, engine in pending.engines.items() if each in side.engines],
            pending.target,
            repo=asked.repo,
            options=request.build,
        )
        for name, side in ab_plan.sides.items()
    }
    ids = {cell.id for cell in pending.cells}
    kept = {
        "sides": {name: each.side for name, each in ab_sides.items()},
        "pairings": [pairing for pairing in ab_plan.pairings if pairing.head in ids],
    }
    return replace(pending, ab_plan=ab_plan.model_copy(update=kept), ab_sides=ab_sides)


def prepare(request: Request, asked: Asked) -> run.Job:
    found, opened = _verified(asked)
    plan, judged = opened.judged.plan, opened.judged.result
    require_known(plan.manifest, OF_MANIFEST, asked.bundle)
    document = Document(asked.bundle, parse(Manifest, plan.manifest, asked.bundle))
    manifest, changes = _manifest(document, request.settings)
    cells = _cells(plan, judged, request, changes)
    for params in cells.values():
        has_models = all(name in manifest.models for name in models_of(params))
        prompt = manifest.prompts.get(params.prompt or "")
        has_prompt = not params.prompt or (prompt and params.task in (None, *prompt.tasks))
        if params.engine not in manifest.engines or not has_models or not has_prompt:
            raise BadInputError(
                f"{asked.bundle}: a cell is not of its manifest. Ask its publisher."
            )
    _require_trust(plan, manifest, list(cells.values()), request, asked)

    stack, target = plan.environment.stack, _target(plan, request)
    given = BuildInputs(contents.texts(opened.members, "recipe", stack.files), stack.arguments)
    baselines = {cell.id: cell.baseline for cell in plan.cells}
    pending = replace(
        PendingPlan.of(document, manifest, target, cells, baselines),
        given=given if stack.backend == target.backend else given.pins_only(),
        original=_original(judged, opened, found, asked),
        weights=plan.models,
    )
    if plan.ab_plan:
        pending = _with_sides(pending, plan.ab_plan, opened, request, asked)
    elif asked.budget_s and not changes:
        further = Further(tolerance_percent=asked.tolerance_percent, budget_s=asked.budget_s)
        pending = replace(pending, further=further)
    cores = target.machine.host.threads
    if cores and (most := max(params.threads or 0 for params in cells.values())) > cores:
        log.warning("The plan uses %d threads, and this machine has %d.", most, cores)
    was_native = plan.environment.runtime.name == "native"
    if was_native and request.runtime == "auto" and not request.image:
        request = replace(request, runtime="native")
    return replace(run.ready(request, pending), trusted=bool(found.signer or asked.trust))
