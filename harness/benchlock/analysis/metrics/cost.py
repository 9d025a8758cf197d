"""The cost of a million tokens, from the price of the machine's time and of its electricity."""

from benchlock.analysis.cell_data import CellData, UnknownError
from benchlock.analysis.metrics import depth, efficiency, energy
from benchlock.analysis.stats.statistics import summarize
from benchlock.records.metric import COST, Clock, Metric
from benchlock.records.plan import Prices
from benchlock.records.result import Cell
from benchlock.records.samples import Entry

MILLIJOULES_PER_KWH = 3.6e9


def _hours_per_token(data: CellData, entry: Entry) -> float:
    """Return the measured time for each token. A failed request takes time and gives no tokens."""
    tokens = efficiency.counted_tokens(data, [s for s in entry.measured if not s.error])
    if data.is_command and not all(sample.load_ns for sample in entry.measured):
        raise UnknownError("the command gives no load time, so its loading cannot be left out")
    return energy.measured_seconds(entry.measured) / 3600 / tokens


def _cost(data: CellData, prices: Prices, unknown: dict[str, str]) -> Metric:
    """Add up both prices. If the energy is unknown, the sum is too, since a part would be false."""
    depth.require_cache(data, COST)
    measured_energy = data.metrics.get("mj_per_token")
    if prices.per_kwh and not measured_energy:
        raise UnknownError(unknown["mj_per_token"])
    costs = []
    for index, entry in enumerate(data.entries):
        cost = prices.per_hour * _hours_per_token(data, entry) if prices.per_hour else 0
        if prices.per_kwh and measured_energy:
            cost += prices.per_kwh * measured_energy.launch_means[index] / MILLIJOULES_PER_KWH
        costs.append([[1e6 * cost]])
    first = data.params.launches if data.params.target_ci_percent else None
    clock: Clock = "client" if data.sends_requests else "engine"
    return summarize(COST, "sensor" if prices.per_kwh else clock, costs, first)


def with_cost(cell: Cell, data: CellData | None, prices: Prices | None) -> Cell:
    """Return the cell with its cost, or with the reason why that is unknown."""
    if not prices or not data or not data.workload.is_timed:
        return cell
    try:
        metrics = cell.metrics | {COST: _cost(data, prices, cell.unknown)}
    except UnknownError as reason:
        return cell.model_copy(update={"unknown": cell.unknown | {COST: str(reason)}})
    return cell.model_copy(update={"metrics": metrics})
