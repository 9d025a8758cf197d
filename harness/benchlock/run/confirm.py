"""`doctor --confirm`: a short A/B for each cause that a change to the engine can undo."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from benchlock import cache
from benchlock.base.errors import (
    BadInputError,
    MissingRequirementError,
    NotTrustedError,
    command_line,
)
from benchlock.base.validation import parse
from benchlock.bundle import archive, contents, risks, signing
from benchlock.diagnosis.causes import CAUSES, Finding, causes_of
from benchlock.diagnosis.figure import Figure, Remedy
from benchlock.hardware import target as targets
from benchlock.hardware.target import Target
from benchlock.manifest import matrix
from benchlock.manifest.document import Document, with_withheld_values
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import Lock
from benchlock.manifest.params import Params, models_of
from benchlock.models.model import Model
from benchlock.models.origin import Search
from benchlock.recipes.build_inputs import TODAY, BuildInputs
from benchlock.records.comparison import SIDES, SideName, StoredSide
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Plan
from benchlock.records.result import OF_MANIFEST, Result, require_known
from benchlock.report.diagnosis import Confirmation, Trial
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment, planned_cells
from benchlock.run.pairing import Side, paired, with_launches
from benchlock.run.pipeline import measure_anywhere
from benchlock.run.provide import provide
from benchlock.run.request import Request
from benchlock.run.resolve import resolve
from benchlock.run.stored_engines import StoredEngines
from benchlock.run.survey import Machine, survey
from benchlock.sources import registry
from benchlock.sources.pinned import Pinned
from benchlock.sources.source import Context, Source
from benchlock.telemetry.survey import MachineInfo

log = logging.getLogger(__name__)
# A cause that is worth naming has a large effect, so a trial needs only this many pairs.
PAIRS = 4
# A smaller gain than this does not explain a slow figure, however certain it is.
LEAST_GAIN = 1.05
# A test is cut to about this long at the speed that the run measured, but not below these tokens.
_REPEAT_S = 0.5
_FEWEST_TOKENS = {"output_tokens": 8, "prompt_tokens": 64}


@dataclass(frozen=True)
class StoredRun:
    """A run's folder or bundle, as far as it is needed to repeat one of its tests."""

    path: Path
    plan: Plan

    @cached_property
    def members(self) -> Mapping[str, bytes]:
        if archive.is_bundle(self.path):
            return archive.unpacked(self.path)
        return contents.of_folder(RunFolder(self.path))

    @cached_property
    def document(self) -> Document:
        require_known(self.plan.manifest, OF_MANIFEST, self.path)
        return Document(self.path, parse(Manifest, self.plan.manifest, self.path))

    @cached_property
    def engines(self) -> StoredEngines:
        return StoredEngines(self.document, self.plan, self.members)

    @property
    def is_bundle(self) -> bool:
        """Whether the run came as a bundle, packed or unpacked, and so may be a stranger's."""
        return not self.path.is_dir() or (self.path / signing.SUMS).exists()

    def require_trust(self, cells: Sequence[Params]) -> None:
        """Refuse to go on if these cells would run anything that benchlock did not ship."""
        manifest = self.document.manifest
        used = {params.engine for params in cells} & self.engines.origins.keys()
        actions = [
            *risks.of_cells(manifest, cells),
            *risks.of_origins({name: self.engines.origins[name] for name in used}, manifest),
            *risks.of_stack(self.plan.environment.stack),
        ]
        if actions:
            raise NotTrustedError(
                f"Nothing was run. Testing the causes of {self.path} would run or contact the "
                f"following: {'; '.join(actions)}. If you trust all of that, add --trust."
            )

    def target(self, machine: MachineInfo) -> Target:
        """Return the processor and GPUs that the run measured, or fail if they are not here."""
        environment = self.plan.environment
        ids = {gpu.id for gpu in environment.hardware.gpus}
        indices = [str(index) for index, gpu in enumerate(machine.gpus) if gpu.facts.id in ids]
        if len(indices) < len(ids) or environment.host.cpu != machine.host.cpu:
            raise MissingRequirementError(
                f"{self.path} was measured on another machine. Run --confirm there."
            )
        image = "vulkan" if environment.stack.image == "vulkan" else None
        return targets.resolve("gpu" if ids else "cpu", indices, image, machine)


@dataclass(frozen=True)
class Change:
    """The remedies that one side of a trial has, with the build that stands in for the run's."""

    remedy: Remedy = field(default_factory=Remedy)
    build: str | None = None

    def options(self, engine: str) -> list[str]:
        """Return the options of `benchlock run` that make this change."""
        words = [word for text in self.remedy.as_settings(engine) for word in ("--set", text)]
        return words + (["--engine", self.build] if self.build else [])


@dataclass(frozen=True)
class TrialDesign(Design):
    """The design of one trial: a test of the run on each of one or two sides."""

    run: StoredRun
    params: Params
    metric: str
    sides: Mapping[SideName, Change]

    def experiment(self, request: Request, document: Document, machine: MachineInfo) -> Experiment:
        context = Context(document, self.run.target(machine), request.build)
        sides = {name: self._side(change, context) for name, change in self.sides.items()}
        if len(sides) == 1:
            return next(iter(sides.values())).experiment
        return paired(sides, metric=self.metric)

    def _side(self, change: Change, context: Context) -> Side:
        name = self.params.engine
        params = self.params.model_copy(update=change.remedy.settings)
        stored = context.document.manifest
        manifest, cells = with_withheld_values(
            stored, {matrix.cell_id(params): params}, self.run.path
        )
        engine = manifest.engines[name]
        engine = engine.model_copy(update={"env": {**engine.env, **change.remedy.env}})
        stack = self.run.plan.environment.stack
        recipe = BuildInputs(
            contents.texts(self.run.members, "recipe", stack.files), stack.arguments
        )
        source: Source
        if change.build:
            source = registry.from_spelling(change.build, context)
            engine = source.adapt(engine) or engine
        else:
            source = self.run.engines.source(name, engine, recipe, context)[0]
        data = manifest.as_written()
        data["engines"][name] = engine.model_dump(exclude_defaults=True)
        manifest = parse(Manifest, data, self.run.path)
        sources = dict.fromkeys(manifest.engines, Pinned()) | {name: source}
        experiment = Experiment(
            context.document,
            manifest,
            context.target,
            planned_cells(manifest, cells),
            sources,
            recipe=recipe if isinstance(source, Pinned) and not change.build else TODAY,
        )
        return Side(experiment, StoredSide(name=" ".join(change.options(name)) or "as it ran"))

    def preferred_runtime(self) -> str | None:
        # The pinned build is most likely to be ready in the runtime that a plain run would choose.
        is_pinned = any(change.build == "pinned" for change in self.sides.values())
        return None if is_pinned else self.run.plan.environment.runtime.name

    def locate_model(
        self, request: Request, experiment: Experiment, name: str, resumed: Lock
    ) -> Model:
        if not (weights := self.run.plan.models.get(name)):
            raise BadInputError(f"{self.run.path} has no hash of {name}. Run it again.")
        source = experiment.manifest.models[name]
        last_seen = cache.place_of(weights.sha256)
        places = [last_seen.parent if last_seen and weights.files[1:] else last_seen]
        places += [Path(source.path)] if source.path and not self.run.is_bundle else []
        search = Search([place for place in places if place and place.exists()])
        origin = search.origin(weights, needs_companions=bool(self.params.chat))
        return Model.again(
            experiment.document, name, source, weights, origin, request.models_folder
        )


def _shortened(figure: Figure) -> Params:
    """Return the figure's test, cut to what a trial needs."""
    params = with_launches(figure.cell.params, PAIRS)
    changes: dict[str, object] = {"warmup": 1, "repeats": 2, "min_measured_s": 0, "probe": False}
    if params.workload in ("prefill", "decode", "generate") and not params.prompt:
        # A GPU's prefill needs its whole batch, and a decode needs its whole context.
        is_cut = figure.is_prefill and params.device == "cpu"
        for key in ("output_tokens", *(["prompt_tokens"] if is_cut else [])):
            is_measured = (key == "prompt_tokens") == figure.is_prefill
            enough = round(_REPEAT_S * figure.assessment.measured) if is_measured else 0
            if tokens := getattr(params, key):
                changes[key] = min(tokens, max(_FEWEST_TOKENS[key], enough))
    return params.model_copy(update=changes)


def _suspects(figures: Sequence[Figure]) -> Iterator[tuple[Figure, Finding]]:
    """Yield each cause that has a remedy once, the likeliest first, with its slowest figure."""
    worst: dict[str, tuple[Figure, Finding]] = {}
    # Without an expected range to rank the figures by, decode comes first, as it is quicker.
    for figure in sorted(figures, key=lambda figure: (figure.share or 1, not figure.is_decode)):
        for finding in causes_of(figure):
            if finding.sign.remedy:
                worst.setdefault(finding.cause.name, (figure, finding))
    yield from sorted(worst.values(), key=lambda pair: CAUSES.index(pair[1].cause))


@dataclass(frozen=True)
class _Trials:
    """The run whose causes are tested, on the machine that was surveyed once for all of them."""

    run: StoredRun
    request: Request
    machine: Machine

    def _measure(self, design: TrialDesign) -> Result:
        with tempfile.TemporaryDirectory(prefix="benchlock-trial-") as scratch:
            request = replace(self.request, out=Path(scratch, "run"))
            plan = resolve(request, design, self.run.document, self.machine)
            if not request.engines and any(work.kind == "compile" for work in plan.todo):
                raise MissingRequirementError(
                    "that would compile an engine first. To allow it, add --engine pinned."
                )
            with provide(plan) as provisions:
                return measure_anywhere(provisions)

    def _rates(self, figure: Figure, base: Change, head: Change) -> tuple[float, float, bool]:
        """Return the speed on each side, and whether the head is faster beyond the noise."""
        metric = figure.assessment.metric
        sides = dict(zip(SIDES, (base, head), strict=True))
        design = TrialDesign(self.run, _shortened(figure), metric, sides)
        # The prebuilt and the pinned llama.cpp cannot share a run, so each is measured by itself.
        if figure.build and figure.build.prebuilt and not base.build and head.build == "pinned":
            runs = [self._measure(replace(design, sides={s: sides[s]})) for s in reversed(SIDES)]
            cells = [run.cells[0] for run in reversed(runs)]
        else:
            runs = [self._measure(design)]
            cells = runs[0].cells
        for cell in cells:
            # A base may be invalid because of the very cause, such as layers that fell to the CPU.
            if metric not in cell.metrics or (cell is cells[-1] and cell.status != "ok"):
                raise MissingRequirementError(f"{cell.reason or cell.unknown.get(metric)}.")
        before, after = (cell.metrics[metric] for cell in cells)
        # By Mann and Whitney's test, chance gives 4 launches that all beat 4 others once in 70.
        is_faster = min(after.launch_means) > max(before.launch_means)
        if ab := runs[0].ab:
            is_faster |= ab.cells[0].verdict == "faster"
        return before.mean, after.mean, is_faster and after.mean >= LEAST_GAIN * before.mean

    def _builds(self, figure: Figure) -> list[str]:
        """Return the builds to try in place of the run's, starting with those that are at hand."""
        origin = figure.build and figure.build.origin
        own = origin.source if origin else None
        usual = [
            build for build in ("installed", f"{figure.kind}@latest", "pinned") if build != own
        ]
        return list(self.request.engines) or usual

    def test(self, figure: Figure, finding: Finding, base: Change) -> tuple[Trial, Change]:
        """Test one cause's remedy on top of `base`. Return the trial, and the changes to keep."""
        remedy = finding.sign.remedy
        assert remedy
        untested = Trial(finding.cause.name, figure.cell.id, figure.assessment.metric)
        if reason := _why_untestable(figure, self.run.document.manifest):
            return replace(untested, reason=reason), base
        trial = None
        reasons = []
        for build in self._builds(figure) if remedy.needs_other_build else [None]:
            head = Change(base.remedy | remedy, build or base.build)
            change = " ".join(Change(remedy, build).options(figure.params.engine))
            log.info('Testing "%s" with %s', finding.cause.name, change)
            try:
                before, after, is_faster = self._rates(figure, base, head)
            except (BadInputError, MissingRequirementError) as error:
                reasons.append(f"{change}: {error}")
                log.info("%s", reasons[-1])
                continue
            trial = replace(
                untested, change=change, before=before, after=after, confirmed=is_faster
            )
            if is_faster:
                return trial, head
        return trial or replace(untested, reason=" ".join(reasons)), base


def _why_untestable(figure: Figure, manifest: Manifest) -> str | None:
    params = figure.cell.params
    prompt = manifest.prompts.get(params.prompt or "")
    if figure.is_external:
        return "benchlock cannot change an external server. Restart it with the fix, and run again."
    if prompt and prompt.is_private:
        return "the run stored only the hash of its prompts. Use `benchlock ab` on its manifest."
    return None


def confirm(
    path: Path, plan: Plan | None, figures: Sequence[Figure], trust: bool, request: Request
) -> Confirmation:
    """Test each cause that has a remedy. A confirmed remedy stays in place for the later tests."""
    if not (suspects := list(_suspects(figures))):
        return Confirmation([], None)
    if not plan:
        raise BadInputError(
            f"--confirm repeats a run's tests, and {path} holds only figures. Measure the model "
            "with `benchlock run`, and name that run's folder."
        )
    run = StoredRun(path, plan)
    manifest = run.document.manifest
    cells = [figure.cell.params for figure, _ in suspects]
    for params in cells:
        if params.engine not in manifest.engines or set(models_of(params)) - manifest.models.keys():
            raise BadInputError(f"{path} has a test that its manifest lacks. Run it again.")
    if run.is_bundle and not trust:
        run.require_trust(cells)
    trials = []
    changes: dict[str, Change] = {}
    with survey(request) as machine:
        target = run.target(machine.info)
        for figure, finding in suspects:
            engine = figure.params.engine
            tester = _Trials(run, request, machine)
            trial, changes[engine] = tester.test(figure, finding, changes.get(engine, Change()))
            trials.append(trial)
    if not (options := [word for name, change in changes.items() for word in change.options(name)]):
        return Confirmation(trials, None)
    if machine.info.gpus and not target.gpus:
        options += "--hardware", "cpu"
    return Confirmation(
        trials, command_line("run", path if path.is_dir() else "MANIFEST", *options)
    )
