"""The one way to make a paired experiment, for A/Bs, their reproductions and studies' rounds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from benchlock.base.errors import BadInputError
from benchlock.manifest import matrix
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import Params
from benchlock.recipes.stack import EngineOrigin
from benchlock.records import cell_key
from benchlock.records.comparison import AbPlan, Pairing, SideName, StoredSide
from benchlock.run.experiment import Experiment, planned_cells
from benchlock.sources.source import Source

_SHARED_KEYS = "workload engine model prompt_sha256 launches max_launches target_ci_percent".split()


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the cells that it would measure alone, and its name."""

    experiment: Experiment
    identity: EngineOrigin
    source: Source | None = None
    """The source that replaces those of the manifest's engines, if the side has one."""
    controls: Collection[str] = ()
    """The ids of the cells that the change should not affect."""


def with_launches(params: Params, launches: int) -> Params:
    """Return the cell with exactly this many launches."""
    fixed = {"launches": launches, "target_ci_percent": None, "max_launches": None}
    return params.model_copy(update=fixed)


def paired(
    sides: Mapping[SideName, Side], margin_percent: float = 1, metric: str | None = None
) -> Experiment:
    """Merge the two sides into one experiment, in which each engine stands once for each side."""
    head = sides["head"].experiment
    _require_counterparts(sides["base"].experiment, head)
    data = head.manifest.as_written()
    sources = dict(head.sources)
    cells: dict[SideName, dict[str, Params]] = {}
    identities = {}
    for name, side in sides.items():
        supplied = []
        for engine_name, engine in side.experiment.manifest.engines.items():
            own_name = f"{engine_name}-{name}"
            sources[own_name] = side.source or side.experiment.sources[engine_name]
            adapted = side.source and side.source.adapt(engine)
            data["engines"][own_name] = (adapted or engine).model_dump(exclude_defaults=True)
            if adapted and side.source and side.source.is_locked:
                supplied.append(own_name)
        identities[name] = StoredSide.of(side.identity, engines=supplied)
        models = _model_names(name, sides)
        for model_name, model in side.experiment.manifest.models.items():
            data["models"][models[model_name]] = model.model_dump(exclude_unset=True)
        renamed = (_renamed(cell.params, name, models) for cell in side.experiment.cells)
        cells[name] = {matrix.cell_id(params): params for params in renamed}
    pairings = [
        Pairing(base=base_id, head=head_id, control=cell.id in sides["head"].controls)
        for base_id, head_id, cell in zip(cells["base"], cells["head"], head.cells, strict=True)
    ]
    both = cells["base"] | cells["head"]
    ordered = {cell_id: both[cell_id] for pairing in pairings for cell_id in pairing.order(0)}
    manifest = Manifest.model_validate(data)
    merged = replace(
        head, manifest=manifest, cells=planned_cells(manifest, ordered), sources=sources
    )
    plan = AbPlan(sides=identities, pairings=pairings, margin_percent=margin_percent, metric=metric)
    return in_pairs(merged, plan, {name: side.source for name, side in sides.items()})


def in_pairs(
    experiment: Experiment, ab_plan: AbPlan, sources: Mapping[SideName, Source | None]
) -> Experiment:
    """Return the experiment with its cells scheduled, skipped and compared pair by pair."""
    heads = {pairing.base: pairing.head for pairing in ab_plan.pairings}
    return replace(
        experiment,
        partners=heads | {head: base for base, head in heads.items()},
        scheduler=partial(cell_key.paired_schedule, ab_plan=ab_plan),
        stored_fields={**experiment.stored_fields, "duel": ab_plan},
        stored_files={
            f"sides/{name}": source.files() for name, source in sources.items() if source
        },
    )


def _require_counterparts(base: Experiment, head: Experiment) -> None:
    if len(base.cells) != len(head.cells):
        raise BadInputError(
            f"The base has {len(base.cells)} tests and the head {len(head.cells)}. "
            "Give both sides a setting for the key that is a list in the manifest."
        )
    for key in _SHARED_KEYS:
        pairs = zip(base.cells, head.cells, strict=True)
        if any(getattr(one.params, key) != getattr(other.params, key) for one, other in pairs):
            is_table = key in ("engine", "model")
            advice = "Vary its keys, as in set:engines.NAME.path=DIR" if is_table else "Use --set"
            raise BadInputError(f'The sides must have the same "{key}". {advice}.')


def _model_names(name: SideName, sides: Mapping[SideName, Side]) -> dict[str, str]:
    """Return the merged name of each of a side's models. One that differs gets the side's name."""
    manifests = [side.experiment.manifest for side in sides.values()]
    names = {}
    for model_name, model in sides[name].experiment.manifest.models.items():
        is_shared = all(manifest.models.get(model_name) == model for manifest in manifests)
        names[model_name] = model_name if is_shared else f"{model_name}-{name}"
    return names


def _renamed(params: Params, side: SideName, models: Mapping[str, str]) -> Params:
    names = {"engine": f"{params.engine}-{side}", "model": models[params.model]}
    if params.draft_model:
        names["draft_model"] = models[params.draft_model]
    return params.model_copy(update=names)
