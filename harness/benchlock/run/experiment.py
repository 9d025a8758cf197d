"""What a run is to measure, whichever command asked for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from benchlock.analysis.metrics.energy import MIN_MEASURED_S
from benchlock.hardware.target import Target
from benchlock.manifest import matrix
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import Params, models_of
from benchlock.recipes.build_inputs import TODAY, BuildInputs
from benchlock.records import cell_key
from benchlock.records.plan import PlannedCell, Step
from benchlock.records.reasons import Code
from benchlock.sources.pinned import Pinned
from benchlock.sources.source import Source

Scheduler = Callable[[Sequence[PlannedCell]], list[Step]]
# The name of the pinned apr in a run that needs it only to convert weights.
_CONVERTER = "apr, as a converter"


def defaults_for(target: Target) -> matrix.MachineDefaults:
    """Return the values that the machine gives to the keys which a manifest leaves out."""
    min_measured_s = MIN_MEASURED_S if target.gpus else 0
    return matrix.MachineDefaults(target.device, target.machine.threads, min_measured_s)


def planned_cells(
    manifest: Manifest, cells: Mapping[str, Params], baselines: Mapping[str, str | None] = {}
) -> list[PlannedCell]:
    """Return the cells, given by their ids, in the form that a plan stores."""
    return [
        PlannedCell(
            id=cell_id,
            params=params,
            given_weights=not (
                manifest.engines[params.engine].external or manifest.models[params.model].served_as
            ),
            baseline=baselines.get(cell_id),
        )
        for cell_id, params in cells.items()
    ]


@dataclass(frozen=True)
class Experiment:
    """The cells to measure on a target, with the source of each of their engines.

    A design makes one, and the later steps treat all experiments alike.
    """

    document: Document
    manifest: Manifest
    """The manifest as it runs, with the overrides for this machine and this command."""
    target: Target
    cells: Sequence[PlannedCell]
    sources: Mapping[str, Source]
    recipe: BuildInputs = TODAY
    """The build steps and locks of the pinned engines."""
    partners: Mapping[str, str] = field(default_factory=dict)
    """For a cell that runs only together with another, the id of that other cell."""
    scheduler: Scheduler | None = None
    """A function that orders the launches, in place of the usual round robin."""
    stored_fields: Mapping[str, object] = field(default_factory=dict)
    """Further fields of the stored plan, which tell the harness what to compare."""
    stored_files: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Further texts for the run folder, by subfolder and name."""
    notes: Sequence[str] = ()
    """Sentences for the user on how the engines were chosen."""
    is_untrusted: bool = False
    """True in a dry run of a stranger's bundle, whose programs and addresses stay untouched."""

    def with_cells(self, cells: Sequence[Params], manifest: Manifest | None = None) -> Self:
        """Return an experiment on the same engines and target that measures only these cells."""
        manifest = manifest or self.manifest
        planned = planned_cells(manifest, {matrix.cell_id(params): params for params in cells})
        return replace(self, manifest=manifest, cells=planned, stored_fields={})

    def skipping(
        self, reason_for: Callable[[Params], str | None], code: Code = Code.UNSUPPORTED
    ) -> Self:
        """Return the experiment with the cells that get a reason skipped, and their partners."""
        reasons = {cell.id: reason_for(cell.params) for cell in self.cells if not cell.skipped}
        cells = []
        for cell in self.cells:
            reason = reasons.get(cell.id) or reasons.get(self.partners.get(cell.id, ""))
            skip = {"skipped": reason, "skipped_code": code}
            cells.append(cell.model_copy(update=skip) if reason else cell)
        return replace(self, cells=cells)

    def with_recipes_stored(self) -> Self:
        """Return the experiment with the recipe of each engine's source among its stored files."""
        sources = (self.sources[name] for name in self.engines)
        recipes = {
            source.stored().folder: texts
            for source in sources
            if (texts := source.files()) and texts not in self.stored_files.values()
        }
        return replace(self, stored_files={**self.stored_files, **recipes})

    def schedule(self) -> list[Step]:
        """Return the order of the launches."""
        if self.scheduler:
            return self.scheduler(self.cells)
        models = self.manifest.models
        engines = self.manifest.engines
        families = {name: model.family or name for name, model in models.items()}
        libraries = {name for name in engines if engines[name].capabilities.interface == "library"}
        return cell_key.schedule(self.cells, families, libraries)

    @cached_property
    def runnable(self) -> list[Params]:
        return [cell.params for cell in self.cells if not cell.skipped]

    @cached_property
    def engines(self) -> dict[str, Engine]:
        """The engines that have a cell to run, by name."""
        return {params.engine: self.manifest.engines[params.engine] for params in self.runnable}

    @cached_property
    def needed_models(self) -> list[str]:
        """The names of the models whose files some engine is to get."""
        cells = (cell for cell in self.cells if cell.given_weights and not cell.skipped)
        return list(dict.fromkeys(name for cell in cells for name in models_of(cell.params)))

    @cached_property
    def apr_conversions(self) -> list[str]:
        """The names of the models that apr has to convert to its own format."""
        models = ((name, self.manifest.models[name]) for name in self.needed_models)
        return [name for name, model in models if model.format == "apr" and not model.is_apr_file]

    @cached_property
    def converter(self) -> str:
        """The name of the engine that converts to APR: the user's own apr, or the pinned one."""
        engines = self.manifest.engines.items()
        return next((name for name, e in engines if e.kind == "apr" and e.path), _CONVERTER)

    @cached_property
    def programs(self) -> dict[str, tuple[Engine, Source]]:
        """Each engine that must be provided, a converter included, with its source."""
        names = [*self.engines, *([self.converter] if self.apr_conversions else [])]
        engines = {_CONVERTER: Engine(kind="apr"), **self.manifest.engines}
        sources = {_CONVERTER: Pinned(), **self.sources}
        return {name: (engines[name], sources[name]) for name in names}

    @cached_property
    def used_sources(self) -> list[Source]:
        return [source for _, source in self.programs.values()]

    @cached_property
    def stack_engines(self) -> set[str]:
        """The pinned engines and layers that the runtime must install."""
        kinds = set()
        for name, (engine, source) in self.programs.items():
            kinds |= source.stack_engines(engine, [p for p in self.runnable if p.engine == name])
        return kinds
