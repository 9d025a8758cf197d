"""From a request to the cells that can run here. Nothing is downloaded or built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from benchlock.analysis.metrics.energy import MIN_MEASURED_S
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.spelling import fixed_word
from benchlock.builds import own_build
from benchlock.builds.own_build import OwnBuild
from benchlock.builds.stages import BuildOptions
from benchlock.cache import cache
from benchlock.hardware import fit, target
from benchlock.hardware.target import Target
from benchlock.manifest import matrix
from benchlock.manifest.document import Document, with_withheld_values
from benchlock.manifest.engine import Engine
from benchlock.manifest.fleet import Allocation, Member
from benchlock.manifest.lock import Lock
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import Params, models_of
from benchlock.models import chat_template
from benchlock.models.by_hash import Search
from benchlock.models.hub_files import NoSuchQuantError
from benchlock.models.model import Model
from benchlock.planning.refusals import is_given_weights, refusal
from benchlock.planning.side_builds import SideBuild
from benchlock.planning.sides import Side
from benchlock.recipes.build_inputs import TODAY, BuildInputs, flash_layers
from benchlock.recipes.card_names import image_spelled
from benchlock.records.ab_plan import AbPlan, SideName
from benchlock.records.comparison import Original
from benchlock.records.plan import Further, Plan, PlannedCell
from benchlock.records.weights import Weights
from benchlock.runtimes.remote import Remote
from benchlock.telemetry.survey import MachineInfo


@dataclass(frozen=True)
class Request:
    manifest: str = ""
    hardware: str | None = None
    gpus: Sequence[str] = ()
    image: str | None = None
    runtime: str = "auto"
    prebuilt: bool = False
    dry_run: bool = False
    settings: Sequence[str] = ()
    model: str | None = None
    only: Sequence[str] = ()
    out: Path | None = None
    models_dir: Path | None = None
    search: Sequence[Path] = ()
    resume: bool = False
    key: Path | None = None
    build: BuildOptions = field(default_factory=BuildOptions)
    allocation: Allocation | None = None
    """Where it is to run as a job of Slurm's."""
    host: tuple[str, Member] | None = None
    """In a fleet, with its name."""
    remote: Remote | None = None
    machine: MachineInfo | None = None
    """Of the machine that does the work, if that is another."""

    def __post_init__(self) -> None:
        """These come from the command line or from a fleet file."""
        vars(self).update(
            hardware=self.hardware and fixed_word(self.hardware, ("cpu", "gpu", "vulkan")),
            gpus=[fixed_word(each, ["all"]) for each in self.gpus],
            image=self.image and image_spelled(self.image),
        )

    def target(self) -> Target:
        return target.resolve(
            self.hardware, self.gpus, self.image, self.machine, absent_ok=self.dry_run
        )


def models_folder(given: Path | None) -> Path:
    return given.expanduser().absolute() if given else cache.root() / "models"


def defaults_for(chosen: Target) -> matrix.MachineDefaults:
    return matrix.MachineDefaults(
        chosen.device, chosen.machine.threads, MIN_MEASURED_S if chosen.gpus else 0
    )


@dataclass(frozen=True)
class PendingPlan:
    document: Document
    manifest: Manifest
    target: Target
    cells: list[PlannedCell]
    models: dict[str, Model] = field(default_factory=dict)
    ab_plan: AbPlan | None = None
    ab_sides: Mapping[SideName, Side] = field(default_factory=dict)
    original: Original | None = None
    given: BuildInputs = TODAY
    weights: Mapping[str, Weights] = field(default_factory=dict)
    """With `given`, what the original ran on."""
    further: Further | None = None

    @classmethod
    def make(cls, request: Request, document: Document) -> Self:
        chosen, (host, member) = request.target(), request.host or (None, None)
        manifest = document.variant(chosen.names, request.settings, request.model, host)
        if member and member.way == "server":
            manifest = member.served(manifest)
        machine = defaults_for(chosen)
        cells = matrix.select(matrix.expand(manifest, machine), request.only)
        return cls.of(document, manifest, chosen, cells, matrix.baselines(manifest, machine))

    @classmethod
    def of(
        cls,
        document: Document,
        manifest: Manifest,
        chosen: Target,
        cells: Mapping[str, Params],
        baselines: Mapping[str, str | None] | None = None,
    ) -> Self:
        manifest, cells = with_withheld_values(manifest, cells, document.path)
        memory_mib = chosen.machine.host.memory_mib or 0
        planned = [
            PlannedCell(
                id=name,
                params=params,
                skipped=refusal(params, manifest, chosen, memory_mib),
                given_weights=is_given_weights(
                    manifest.engines[params.engine], manifest.models[params.model]
                ),
                baseline=baselines.get(name) if baselines else None,
            )
            for name, params in cells.items()
        ]
        return cls(document, manifest, chosen, planned)

    @property
    def title(self) -> str:
        suffix = "-reproduction" if self.original else "-ab" if self.ab_plan else ""
        return self.manifest.name.removesuffix(suffix) + suffix

    @property
    def side_builds(self) -> dict[str, SideBuild]:
        """By the names of the engines that get them."""
        used, ab_sides = self.engines, self.ab_sides.values()
        return {n: c.build for c in ab_sides for n in c.side.engines if c.build and n in used}

    @cached_property
    def runnable(self) -> list[Params]:
        return [cell.params for cell in self.cells if not cell.skipped]

    @cached_property
    def engines(self) -> dict[str, Engine]:
        """Those that have a cell to run."""
        return {params.engine: self.manifest.engines[params.engine] for params in self.runnable}

    @cached_property
    def _weighed(self) -> list[str]:
        """The models whose files some engine is to get."""
        cells = (cell for cell in self.cells if cell.given_weights and not cell.skipped)
        return list(dict.fromkeys(name for cell in cells for name in models_of(cell.params)))

    @property
    def made_into_apr(self) -> list[str]:
        models = self.manifest.models
        return [n for n in self._weighed if models[n].format == "apr" and not models[n].is_apr_file]

    @property
    def own_apr(self) -> str | None:
        """The user's apr, if there are files for it to convert."""
        own = (n for n, each in self.manifest.engines.items() if each.kind == "apr" and each.path)
        return next(own, None) if self.made_into_apr else None

    @property
    def pinned_kinds(self) -> set[str]:
        """The engines that the stack must hold."""
        built = self.side_builds
        kinds: set[str] = {
            e.kind for n, e in self.engines.items() if e.is_pinned and n not in built
        }
        asked = (p.attention for p in self.runnable if self.engines[p.engine].is_pinned)
        kinds.update(flash_layers(set(map(str, asked))))
        return kinds | ({"apr"} if self.made_into_apr and not self.own_apr else set())

    @property
    def own_builds(self) -> dict[str, OwnBuild]:
        names = [n for n, engine in self.engines.items() if engine.path or engine.command]
        names += filter(None, [self.own_apr])
        return {n: OwnBuild(self.document, n, self.manifest.engines[n]) for n in names}

    @property
    def secrets(self) -> dict[str, dict[str, str]]:
        """By engine and variable."""
        return {n: own_build.secrets(self.document, n, each) for n, each in self.engines.items()}

    @property
    def needed_models(self) -> dict[str, Model]:
        return {name: self.models[name] for name in self._weighed}

    def skipping(self, reason_for: Callable[[Params], str | None]) -> Self:
        reasons = {cell.id: cell.skipped or reason_for(cell.params) for cell in self.cells}
        for pairing in self.ab_plan.pairings if self.ab_plan else ():
            reasons |= dict.fromkeys(
                pairing.order(0), reasons[pairing.head] or reasons[pairing.base]
            )
        cells = [
            each
            if each.skipped == reasons[each.id]
            else each.model_copy(update={"skipped": reasons[each.id]})
            for each in self.cells
        ]
        return replace(self, cells=cells)

    def with_durations_of(self, begun: Plan) -> Self:
        """A resumed run keeps its `min_measured_s`, whose default differs between releases."""
        if len(begun.cells) != len(self.cells):
            return self
        cells, ids = [], {}
        for cell, old in zip(self.cells, begun.cells, strict=True):
            params = cell.params.model_copy(update={"min_measured_s": old.params.min_measured_s})
            ids[cell.id] = cell.id if params == cell.params else old.id
            cells.append(cell.model_copy(update={"id": ids[cell.id], "params": params}))
        if not self.ab_plan:
            return replace(self, cells=cells)
        pairings = [
            each.model_copy(update={"base": ids[each.base], "head": ids[each.head]})
            for each in self.ab_plan.pairings
        ]
        ab_plan = self.ab_plan.model_copy(update={"pairings": pairings})
        return replace(self, cells=cells, ab_plan=ab_plan)

    def _locate(self, name: str, lock: Lock, folder: Path, search: Search) -> Model:
        source = self.manifest.models[name]
        if not self.original:
            return Model.locate(self.document, name, source, lock.entry(source), folder)
        if name not in self.weights:
            raise BadInputError(f"{self.document.path} has no hash of {name}. Ask its publisher.")
        chats = any(params.chat for params in self.runnable if params.model == name)
        found = search.origin(self.weights[name], needs_companions=chats)
        return Model.again(self.document, name, source, self.weights[name], found, folder)

    def _needs_chat_format(self, params: Params) -> bool:
        engine = self.manifest.engines[params.engine]
        return bool(params.chat) and not engine.outside and not engine.can.reads_chat_templates

    def _located(
        self, lock: Lock, folder: Path, search: Search
    ) -> tuple[dict[str, Model], dict[str, str]]:
        """The models that were found, and why the others were not."""
        models, missing = {}, {}
        for name in self._weighed:
            try:
                models[name] = self._locate(name, lock, folder, search)
            except (BadInputError, MissingRequirementError) as error:
                # An A/B has something to say with any of its models, and so has a list of quants.
                is_listed = isinstance(error, NoSuchQuantError) and self._is_of_a_list(name)
                if self.original or not (self.ab_plan or is_listed):
                    raise
                missing[name] = str(error).removeprefix(f"{self.document.path}, ")
        return models, missing

    def _is_of_a_list(self, name: str) -> bool:
        stem = name.removesuffix(f"-{self.manifest.models[name].quant}")
        alike = [n for n, each in self.manifest.models.items() if n == f"{stem}-{each.quant}"]
        return name not in self.document.manifest.models and len(alike) > 1

    def with_models(self, lock: Lock, folder: Path, search: Search) -> Self:
        models, missing = self._located(lock, folder, search)
        chatting = {params.model for params in self.runnable if self._needs_chat_format(params)}
        models = {n: replace(each, needs_chat_format=n in chatting) for n, each in models.items()}
        # A tag brings a template of its own.
        bare = (name for name in chatting & models.keys() if not models[name].origin.companions)
        flaws = {name: chat_template.flaw(models[name].origin) for name in bare}

        def reason(params: Params) -> str | None:
            engine, model = self.manifest.engines[params.engine], models.get(params.model)
            if self._needs_chat_format(params) and (flaw := flaws.get(params.model)):
                return (
                    f"the model's chat template makes no prompt for {engine.kind} ({flaw}); "
                    "use an Ollama tag, or chat = false"
                )
            if lack := next(filter(None, map(missing.get, models_of(params))), None):
                return lack
            if not model or engine.outside or not model.is_ready_made:
                return None
            whole = engine.can.reads_split_files and params.format != "apr"
            if len(model.origin.pieces) > 1 and not whole and params.format != "safetensors":
                return f"{engine.kind} cannot load a split GGUF; merge it with llama-gguf-split"
            if model.origin.missing_bytes:
                return fit.too_large(params, engine, self.target.hardware, model.origin.size)
            return None

        return replace(self.skipping(reason), models=models)
