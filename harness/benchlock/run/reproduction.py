"""The reproduction: a bundle's cells, on its engines and weights, on this machine."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchlock.analysis.cell_data import MAIN_METRICS
from benchlock.analysis.compare import differences, reproduction
from benchlock.analysis.compare.reproduction import texts_of
from benchlock.base.errors import (
    BadInputError,
    BenchlockError,
    MissingRequirementError,
    NotTrustedError,
)
from benchlock.base.validation import parse
from benchlock.bundle import contents, risks
from benchlock.bundle.verification import Opened, Verification
from benchlock.hardware import target as targets
from benchlock.hardware.target import Target
from benchlock.manifest import matrix
from benchlock.manifest.document import Document, with_withheld_values
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import Lock
from benchlock.manifest.overrides import parse_setting
from benchlock.manifest.params import Params, models_of
from benchlock.manifest.workloads import WORKLOADS
from benchlock.models.model import Model
from benchlock.models.origin import Search
from benchlock.recipes.build_inputs import TODAY, BuildInputs
from benchlock.recipes.catalog import catalog
from benchlock.records.comparison import USUAL_PERCENT, AbPlan, Original, Provenance, StoredSide
from benchlock.records.plan import BUDGET_S, ExtraLaunches, Plan
from benchlock.records.result import OF_MANIFEST, Result, require_known
from benchlock.report import bundles, verdicts
from benchlock.run.design import Design
from benchlock.run.engines import with_engines
from benchlock.run.experiment import Experiment, planned_cells
from benchlock.run.pairing import in_pairs
from benchlock.run.request import Request
from benchlock.run.stored_engines import StoredEngines
from benchlock.sources import registry
from benchlock.sources.pinned import Pinned
from benchlock.sources.source import Context, Source
from benchlock.telemetry.survey import MachineInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReproductionDesign(Design):
    """The design of `benchlock reproduce`. A bundle is only data until `trust` is set."""

    bundle: Path
    signers: Path | None = None
    signer_name: str | None = None
    tolerance_percent: float | None = None
    """None takes the tolerance that the bundle claims."""
    trust: bool = False
    repo: Path | None = None
    budget_s: float = BUDGET_S

    suffix = "-reproduction"

    @cached_property
    def _verified(self) -> tuple[Verification, Opened]:
        verification, opened = bundles.verify(self.bundle, self.signers, self.signer_name)
        if not opened:
            raise NotTrustedError(verification.refusal(self.bundle))
        if opened.study:
            raise BadInputError(
                f"{self.bundle} is a study, whose rounds depend on the machine. Unpack it, and run "
                f"`benchlock {opened.study.study.kind}` on the manifest.toml of its first round."
            )
        return verification, opened

    @property
    def _plan(self) -> Plan:
        return self._verified[1].judged.plan

    @property
    def _result(self) -> Result:
        return self._verified[1].judged.result

    @cached_property
    def _tolerance(self) -> float:
        return self.tolerance_percent or reproduction.default_tolerance(self._result)

    def read(self, request: Request) -> Document:
        verification = self._verified[0]
        if verification.signer:
            log.info("The bundle is whole, and signed by %s.", verification.signer)
        else:
            text = "The bundle is whole, but not trusted: %s. --signers names the keys you trust."
            log.warning(text, verification.verdict)
        for correction in verification.summary:
            log.info("The current method corrects the bundle: %s", correction)
        if claim := verdicts.of_support(self._result):
            log.info("%s", claim.sentence)
        if not self.tolerance_percent:
            log.info("The tolerance is %g%%. --tolerance sets another.", self._tolerance)
        require_known(self._plan.manifest, OF_MANIFEST, self.bundle)
        return Document(self.bundle, parse(Manifest, self._plan.manifest, self.bundle))

    def experiment(self, request: Request, document: Document, machine: MachineInfo) -> Experiment:
        plan = self._plan
        cell_changes = _allowed_changes(document, request.settings)
        engines = StoredEngines(document, plan, self._verified[1].members)
        manifest = document.variant([], request.settings)
        manifest = engines.without_absent_builds(_with_other_engine(request, manifest))
        cells = _cells_with_figures(plan, self._result, request.only, cell_changes)
        if not all(_belongs_to(manifest, params) for params in cells.values()):
            raise BadInputError(
                f"{self.bundle} has a test that its manifest lacks. Ask its publisher."
            )
        used = {params.engine: manifest.engines[params.engine] for params in cells.values()}
        replaced = engines.replaced_by_user(manifest)
        origins = {
            name: engines.origins[name] for name in used.keys() - replaced & engines.origins.keys()
        }
        actions = [
            *risks.of_cells(manifest, list(cells.values())),
            *risks.of_origins(origins, manifest),
        ]
        if not request.names_built_image:
            actions += risks.of_stack(plan.environment.stack)
        is_trusted = self._check_trust(request, actions)
        filled: Mapping[str, Params] = cells
        if is_trusted:
            manifest, filled = with_withheld_values(manifest, cells, document.path)
        target = _similar_target(plan, request, machine)
        threads = max(params.threads or 0 for params in cells.values())
        if 0 < (cores := machine.host.threads or 0) < threads:
            log.warning("The plan uses %d threads, and this machine has %d.", threads, cores)

        stack = plan.environment.stack
        members = self._verified[1].members
        recipe = BuildInputs(contents.texts(members, "recipe", stack.files), stack.arguments)
        if not is_trusted:
            recipe = TODAY.with_prebuilt(recipe.prebuilt)
        repo = str(self.repo) if self.repo else None
        context = Context(document, target, request.build, repo, runtime=request.runtime)
        sources: dict[str, Source] = dict.fromkeys(manifest.engines, Pinned(recipe))
        notes = []
        for name in used:
            engine = manifest.engines[name]
            if name in replaced:
                source = registry.from_manifest(engine, context)
                note: str | None = f"{name}: {source.describe()}, which you named."
            else:
                untrusted = None if is_trusted else engines.untrusted_source(name, engine, context)
                source, note = untrusted or engines.source(name, engine, recipe, context)
            sources[name] = source
            notes += [note] if note else []
        kept = {name: sources[name] for name in origins}
        is_trusted &= self._check_trust(request, list(engines.changed_releases(kept)))
        fields: dict[str, object] = {"original": self._publishers_figures()}
        if self.budget_s and not cell_changes and not plan.ab_plan:
            fields["further"] = ExtraLaunches(
                tolerance_percent=self._tolerance, budget_s=self.budget_s
            )
        experiment = Experiment(
            document,
            manifest,
            target,
            planned_cells(manifest, filled, {cell.id: cell.baseline for cell in plan.cells}),
            sources,
            recipe=recipe if stack.backend == target.backend else recipe.pins_only(),
            stored_fields=fields,
            notes=notes,
            is_untrusted=not is_trusted,
        )
        return _with_sides(experiment, plan.ab_plan) if plan.ab_plan else experiment

    def _check_trust(self, request: Request, actions: Sequence[str]) -> bool:
        """List the actions that need --trust, and return whether they may be carried out.

        Without --trust, this raises an error unless the run is a dry run.
        """
        if actions:
            log.info("Reproducing this bundle would run or contact the following:")
        for action in actions:
            log.info("  %s", action.replace("\n", "\\n"))
        if not actions or self.trust:
            return True
        if not request.dry_run:
            raise NotTrustedError(
                f"Nothing was run. If you trust {self.bundle} with all of that, add --trust."
            )
        log.info("A real run of this bundle will need --trust.")
        return False

    def _publishers_figures(self) -> Original:
        """Return the publisher's figures, with which the harness compares its own."""
        verification, opened = self._verified
        result = self._result
        rates = {*MAIN_METRICS.values(), "output_tok_s"}
        valid = [cell for cell in result.cells if cell.status == "ok"]
        return Original(
            provenance=Provenance(
                run_id=result.run_id,
                bundle_sha256=opened.sha256,
                fingerprint=verification.fingerprint,
            ),
            tolerance_percent=self._tolerance,
            is_tolerance_claimed=not self.tolerance_percent and self._tolerance > USUAL_PERCENT,
            environment=result.environment,
            throttled=differences.throttled(result.cells),
            metrics={c.id: {n: m for n, m in c.metrics.items() if n in rates} for c in valid},
            texts={cell.id: texts_of(cell) for cell in valid},
            written_answers=[
                cell.id
                for cell in valid
                if cell.by_turn and not any(sample.follows_own_answer for sample in cell.samples)
            ],
            ab=result.ab,
        )

    def preferred_runtime(self) -> str | None:
        return self._plan.environment.runtime.name

    def locate_model(
        self, request: Request, experiment: Experiment, name: str, resumed: Lock
    ) -> Model:
        if not (weights := self._plan.models.get(name)):
            raise BadInputError(f"{self.bundle} has no hash of {name}. Ask its publisher.")
        source = experiment.manifest.models[name]
        if experiment.is_untrusted and risks.is_from_other_registry(source):
            raise BadInputError(f"{name} is looked up in its registry only with --trust")
        folder = request.models_folder
        places = [*request.search, *([folder] if request.models_dir and folder.exists() else [])]
        chats = any(params.chat for params in experiment.runnable if params.model == name)
        origin = Search(places).origin(weights, needs_companions=chats)
        return Model.again(experiment.document, name, source, weights, origin, folder)

    def runs_without(self, experiment: Experiment, name: str, error: BenchlockError) -> bool:
        return experiment.is_untrusted

    def failures(self, result: Result) -> Iterator[str]:
        if not self._verified[0].signer and not self.trust:
            yield "The bundle's signer is not trusted, so the exit code is 1."


def _with_other_engine(request: Request, manifest: Manifest) -> Manifest:
    """Return the manifest with the source that `--engine` names in place of the publisher's."""
    changed = with_engines(replace(request, prebuilt=False), manifest)
    if changed.engines.keys() != manifest.engines.keys():
        raise BadInputError(
            "--engine: a reproduction takes one source for each kind of engine that its bundle "
            "has. For anything else, run the bundle's manifest and use `benchlock compare`."
        )
    return changed


def _with_sides(experiment: Experiment, ab_plan: AbPlan) -> Experiment:
    """Return the experiment as the bundle's A/B, whose sides are the builds that were restored."""
    side_sources = {}
    sides = dict(ab_plan.sides)
    for name, side in ab_plan.sides.items():
        sources = (
            experiment.sources[engine] for engine in side.engines if engine in experiment.engines
        )
        side_sources[name] = source = next(sources, None)
        if source:
            kept = side.model_dump(include={"name", "engines", "settings"})
            sides[name] = StoredSide.of(source.stored(), **kept)
    ids = {cell.id for cell in experiment.cells}
    pairings = [pairing for pairing in ab_plan.pairings if pairing.head in ids]
    ab_plan = ab_plan.model_copy(update={"sides": sides, "pairings": pairings})
    return in_pairs(experiment, ab_plan, side_sources)


def _allowed_changes(document: Document, settings: Sequence[str]) -> dict[str, object]:
    """Refuse a `--set` that would make another benchmark, and return what changes in each cell."""
    changes: dict[str, object] = {}
    prompts = document.manifest.prompts
    private = {n: "file" if p.file else "dataset" for n, p in prompts.items() if p.is_private}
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
    if any(prompt.file and not prompt.sha256 for prompt in prompts.values()):
        raise NotTrustedError(
            f"{document.path} would read a file of yours as a prompt. No run of benchlock's does."
        )
    if private:
        name, key = private.popitem()
        raise BadInputError(
            f"{document.path} holds only the hash of its publisher's own prompts. If you have the "
            f"file, name it: --set prompts.{name}.{key}=FILE"
        )
    return changes


def _cells_with_figures(
    plan: Plan, result: Result, only: Sequence[str], changes: dict[str, object]
) -> dict[str, Params]:
    """Return the selected cells that have a figure to compare with, by id."""
    valid = {cell.id: cell.params for cell in result.cells if cell.status == "ok"}
    if not valid:
        raise BadInputError("The bundle has no test that is ok, so there is nothing to reproduce.")
    if left_out := len(result.cells) - len(valid):
        log.info("%d of the bundle's tests are not ok, and are left out.", left_out)
    chosen = set(matrix.select(valid, only))
    for pairing in plan.ab_plan.pairings if plan.ab_plan else ():
        pair = set(pairing.order(0))
        chosen = chosen | pair if pair <= valid.keys() and pair & chosen else chosen - pair
    if not chosen:
        raise BadInputError("None of the bundle's selected tests is ok on both sides.")
    return {
        cell_id: parse(Params, params.model_dump() | changes, "--set")
        if WORKLOADS[params.workload].is_timed
        else params
        for cell_id, params in valid.items()
        if cell_id in chosen
    }


def _belongs_to(manifest: Manifest, params: Params) -> bool:
    """Return whether the manifest has the cell's engine, its models and its prompt."""
    has_models = all(name in manifest.models for name in models_of(params))
    prompt = manifest.prompts.get(params.prompt or "")
    has_prompt = not params.prompt or bool(prompt and params.task in (None, *prompt.tasks))
    return params.engine in manifest.engines and has_models and has_prompt


def _similar_target(plan: Plan, request: Request, machine: MachineInfo) -> Target:
    """Return as many cards of the publisher's model as they used, or else any card that is here."""
    hardware = plan.environment.hardware
    image = plan.environment.stack.image
    if hardware.name in ("cpu", "vulkan"):
        kind = "cpu" if hardware.name == "cpu" else None
        named = request.image if catalog().recipe_of(request.image) else image
        return targets.resolve(kind, request.gpus, named, machine)
    if not machine.gpus:
        raise MissingRequirementError(
            f"The bundle is from a {hardware.title}, and this machine has no GPU. "
            "See `benchlock doctor` if it should have one."
        )
    gpus = enumerate(machine.gpus)
    alike = [str(index) for index, gpu in gpus if targets.has_name(gpu.facts, hardware.name)]
    selectors = request.gpus or alike[: len(hardware.gpus)]
    target = targets.resolve("gpu", selectors, request.image, machine)
    if image == "vulkan" and target.backend == "hip" and not request.image:
        return targets.resolve("gpu", selectors, image, machine)
    return target
