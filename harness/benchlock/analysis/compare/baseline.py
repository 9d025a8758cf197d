"""Each cell's ratio to the baseline engine's cell of the same run."""

from collections import defaultdict
from collections.abc import Mapping

from benchlock.analysis.cell_data import CellData, interface_of
from benchlock.analysis.compare import differences
from benchlock.analysis.compare.clocks import Timed, comparable
from benchlock.analysis.compare.run_cell import Conditions
from benchlock.analysis.stats.statistics import ratio
from benchlock.manifest.params import Params, speculates
from benchlock.records.plan import Plan, PlannedCell
from benchlock.records.result import Against
from benchlock.records.same_work import shared_work

# Files of one model differ a little in their parameter count, since some store a tied table twice.
MAX_PARAMETER_FACTOR = 1.5
# An F32 file is eight times the size of a four-bit quant of the same model.
MAX_BYTE_FACTOR = 8


def against(plan: Plan, sound: Mapping[str, CellData]) -> dict[str, Against]:
    """Compare the ok cells, whose data is in `sound`, with their baselines. The keys are ids."""
    peers = defaultdict(list)
    for cell in plan.cells:
        if not cell.skipped:
            peers[cell.params.engine, shared_work(cell.params, loosely=True)].append(cell)
    comparisons = {}
    for cell in plan.cells:
        engine = cell.baseline
        data = sound.get(cell.id)
        if not engine or not data or engine == cell.params.engine or not data.workload.is_timed:
            continue
        partners = _partners(data, peers[engine, shared_work(cell.params, loosely=True)], sound)
        if len(partners) == 1:
            comparisons[cell.id] = _compared(data, partners[0], sound.get(partners[0].id))
        else:
            several = 'several of its models fit; give the two that belong together one "family"'
            reason = several if partners else "it did not run this test"
            comparisons[cell.id] = Against(engine=engine, refused=reason)
    return comparisons


def _family(data: CellData | None) -> str | None:
    return data.source.family if data and data.source else None


def _partners(
    data: CellData, candidates: list[PlannedCell], sound: Mapping[str, CellData]
) -> list[PlannedCell]:
    """Return the baseline's cells with the same model, else of its family, else with any model."""
    params = data.params

    def is_alike(other: Params) -> bool:
        is_library = interface_of(data.environment.engines.get(other.engine)) == "library"
        if is_library != data.is_library:
            is_set_alike = {params.gpu_layers, other.gpu_layers} <= {None, 0, "all"}
        else:
            is_set_alike = shared_work(params) == shared_work(other)
        has_same_layers = is_library or params.gpu_layers in (None, other.gpu_layers)
        is_placed_alike = params.device == other.device and (
            None in (params.threads, other.threads)
            or (params.threads == other.threads and has_same_layers)
        )
        return is_set_alike and (is_placed_alike or "server" in (params.device, other.device))

    alike = [cell for cell in candidates if is_alike(cell.params) and not speculates(cell.params)]
    same = [cell for cell in alike if cell.params.model == params.model]
    if family := _family(data):
        kin = [cell for cell in alike if _family(sound.get(cell.id)) == family]
        return same or kin or [cell for cell in alike if not _family(sound.get(cell.id))]
    return same or alike


def _size_mismatch(data: CellData, base: CellData) -> str | None:
    """Say why two models are too different in size to be the same one, if they are."""
    if data.weights_sha256 and data.weights_sha256 == base.weights_sha256:
        return None
    if data.is_toy != base.is_toy:
        return "a toy model is not compared with a real one"
    sizes = data.parameters, base.parameters
    limit = MAX_PARAMETER_FACTOR
    if not all(sizes) and data.weights and base.weights:
        sizes = data.weights.size, base.weights.size
        limit = MAX_BYTE_FACTOR
    if sizes[0] and sizes[1] and (factor := max(sizes[0] / sizes[1], sizes[1] / sizes[0])) > limit:
        return f"one model is {factor:.1f} times the size of the other"
    return None


def _compared(data: CellData, partner: PlannedCell, base: CellData | None) -> Against:
    reason = _size_mismatch(data, base) if base else "its run of this test gave no valid figure"
    if reason or not base:
        return Against(engine=partner.params.engine, cell=partner.id, refused=reason)
    pair = data, base
    timed = (Timed.of(side.metrics, side.build, side.entries) for side in pair)
    names, clock_remarks = comparable(data.params.workload, *timed)
    ran = (Conditions(s.params, s.build, s.weights_sha256, s.entries, s.samples) for s in pair)
    return Against(
        engine=partner.params.engine,
        cell=partner.id,
        ratios={rate: ratio(data.series[a], base.series[b]) for rate, (a, b) in names.items()},
        differs=[*differences.of_cells(*ran), *clock_remarks],
        refused=None if names else "the two have no rate in common",
    )
