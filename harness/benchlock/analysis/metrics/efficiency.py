"""The metrics of efficiency: energy, cost, memory, and the share of the GPU's limits in use."""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchlock.analysis.cell_data import CellData, PerLaunch, UnknownError
from benchlock.analysis.metrics import context, energy, torch_metrics
from benchlock.analysis.stats.statistics import summarize
from benchlock.base.units import MIB
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.params import BYTES_PER_VALUE, PLACEMENT_FLAGS, layer_count
from benchlock.records import cards
from benchlock.records.metric import COST, Clock, Metric
from benchlock.records.plan import Prices
from benchlock.records.result import Cell
from benchlock.records.samples import Entry, Sample
from benchlock.records.weights import Shape

# In these split modes all GPUs work at once. The other modes, and Ollama, give each whole layers.
_AT_ONCE = re.compile(r"(?:-sm|--split[-_]mode|LLAMA_ARG_SPLIT_MODE)[ =]\S*(?:row|tensor)")
# A log rounds the sizes of its buffers, and an engine may leave a few small tensors on the CPU.
NEARLY_WHOLE = 0.98


def formulas(data: CellData) -> Iterator[tuple[str, Clock, PerLaunch]]:
    """Yield the formulas of the efficiency metrics. `data` must have its speeds already."""

    def once(formula: Callable[[CellData, Entry], float]) -> PerLaunch:
        return lambda entry: [[formula(data, entry)]]

    yield "power_w", "sensor", once(_power_w)
    yield "energy_j", "sensor", once(_energy_j)
    yield "mj_per_token", "sensor", once(_mj_per_token)
    if data.is_library:
        held, longest = torch_metrics.PHASES[data.params.workload]
        for phase in (*held, longest):
            yield f"{phase}_j", "sensor", once(partial(_phase_j, phase))
        yield "peak_tensor_mib" if data.on_gpu else "peak_memory_mib", "engine", once(_reported_mib)
    elif not data.on_gpu and all(entry.evidence.peak_bytes for entry in data.entries):
        yield "peak_memory_mib", "engine", once(_reported_mib)
    if not data.on_gpu:
        return
    yield "peak_memory_mib", "sensor", once(_peak_memory_mib)
    # Under load, prefill and decode share the GPU, so neither rate shows its limits.
    if not data.workload.under_load and (rate := data.metrics.get(_rate_name(data))):
        yield "mfu", rate.clock, partial(_of_each_rate, data, _mfu)
        if "decode" in data.workload.phases:
            yield "mbu", rate.clock, partial(_of_each_rate, data, _mbu)


def _power_w(data: CellData, entry: Entry) -> float:
    if data.is_external and not entry.traces:
        raise UnknownError("no sensor of an external server's machine can be read")
    if data.is_command and not all(sample.load_ns for sample in entry.measured):
        raise UnknownError("the command gives no load time, so its loading cannot be left out")
    method = energy.method_of(data.traces(entry))
    return energy.window_power(data.traces(entry), entry.measured, method)


def _joules(data: CellData, entry: Entry) -> float:
    return _power_w(data, entry) * energy.measured_seconds(entry.measured)


def _energy_j(data: CellData, entry: Entry) -> float:
    return _joules(data, entry) / len(entry.repeats)


def _phase_j(phase: str, data: CellData, entry: Entry) -> float:
    joules = torch_metrics.phase_joules(data, entry, _joules(data, entry))
    if phase not in joules:
        raise UnknownError(f"the {phase} takes too small a part of the energy to be told apart")
    return joules[phase] / len(entry.repeats)


def _reported_mib(_data: CellData, entry: Entry) -> float:
    if not entry.evidence.peak_bytes:
        raise UnknownError("the engine did not say how much memory it took")
    return entry.evidence.peak_bytes / MIB


def counted_tokens(data: CellData, samples: Sequence[Sample]) -> int:
    """Return the tokens that energy and cost are divided by. A cached context is not among them."""

    def tokens(sample: Sample) -> int | None:
        if sample.step:
            return sample.step.tokens
        new = sample.prompt_tokens and sample.prompt_tokens - (sample.depth_tokens or 0)
        return new if data.workload.tokens == "prompt" else sample.output_tokens

    counts = list(map(tokens, samples))
    if not counts or not all(counts):
        raise UnknownError("the engine did not count the tokens")
    return sum(filter(None, counts))


def _mj_per_token(data: CellData, entry: Entry) -> float:
    return 1000 * _joules(data, entry) / counted_tokens(data, entry.measured)


def _peak_memory_mib(data: CellData, entry: Entry) -> float:
    growths = [energy.memory_growth_mib(trace) for trace in data.traces(entry)]
    if not growths or None in growths:
        raise UnknownError("no sensor for the GPU's memory")
    if data.is_external and entry.evidence.load_ns is None:
        raise UnknownError("the server had taken its memory before the launch")
    return sum(filter(None, growths))


def _rate_name(data: CellData) -> str:
    return "decode_tok_s" if data.workload.under_load else data.workload.main_metric


def _of_each_rate(
    data: CellData, formula: Callable[[CellData, Entry, float], float], entry: Entry
) -> list[list[float]]:
    launch = next(index for index, other in enumerate(data.entries) if other is entry)
    repeats = data.series[_rate_name(data)][launch]
    return [[formula(data, entry, rate) for rate in rates] for rates in repeats]


def _is_split(data: CellData, entry: Entry) -> bool:
    """Return whether weights stayed on the CPU. Fitting a model may move single tensors there."""
    evidence = entry.evidence
    whole = data.shape.tensor_bytes - data.shape.lookup_bytes
    is_fitted = layer_count(data.params) is None and not data.is_library
    lacks_tensors = is_fitted and (evidence.gpu_weight_bytes or whole) < NEARLY_WHOLE * whole
    return lacks_tensors or evidence.gpu_layers != evidence.layers


def _limit(data: CellData, value: float | None) -> float:
    """Return the GPU's limit, if the cell's rate can be a share of it."""
    if value is None:
        raise UnknownError("the hardware table has no peak FLOP/s for the card")
    is_placed = data.params.cpu_moe_layers or not PLACEMENT_FLAGS.isdisjoint(data.params.args)
    if is_placed or any(_is_split(data, entry) for entry in data.entries):
        raise UnknownError("only a part of the model is on the GPU")
    if data.speculates:
        raise UnknownError("with speculation, one pass makes several tokens")
    return value


def _passes_a_second(data: CellData, rate: float) -> float:
    """Return the fewest forward passes that explain a rate. One pass serves a batch or a prompt."""
    is_prefill = data.workload.tokens == "prompt"
    return rate / ((data.params.prompt_tokens if is_prefill else data.params.batch_size) or 1)


def most_passes_a_second(data: CellData) -> float:
    if not (rate := data.metrics.get(_rate_name(data))):
        raise UnknownError("there is no rate to check against the bandwidth")
    # A client that falls behind sees one stream's tokens come faster than they were made.
    return _passes_a_second(data, (rate.clock == "engine" and rate.max) or rate.typical)


def _further_expert_bytes(shape: Shape, sequences: int) -> float:
    """Return the bytes of the experts that a batch reads beyond one token's, if routing is even."""
    if not shape.expert_bytes:
        return 0
    idle_share = (shape.tensor_bytes - shape.lookup_bytes - shape.pass_bytes) / shape.expert_bytes
    return shape.expert_bytes * (idle_share - idle_share**sequences)


def _cache_bytes(data: CellData, entry: Entry) -> float:
    """Return the bytes of one sequence's KV cache halfway through its answer."""
    params = data.params
    prompt = (params.depth or 0) + (params.prompt_tokens or 0)
    output = params.output_tokens or 0
    if data.sends_requests:
        samples = [sample for sample in entry.measured if not sample.error]
        prompt = round(statistics.fmean(sample.prompt_tokens or prompt for sample in samples))
        output = round(statistics.fmean(sample.output_tokens or output for sample in samples))
    usual = "f32" if entry.evidence.dtype == "float32" else "f16"
    types = (params.cache_type_k or usual, params.cache_type_v or usual)
    return data.shape.cached_values(prompt + output // 2) * sum(BYTES_PER_VALUE[t] for t in types)


def _mbu(data: CellData, entry: Entry, rate: float) -> float:
    limit = _limit(data, usable_gb_s(data, entry)) * 1e9
    sequences = data.params.batch_size or 1
    weights = data.shape.pass_bytes + _further_expert_bytes(data.shape, sequences)
    return _passes_a_second(data, rate) * (weights + sequences * _cache_bytes(data, entry)) / limit


def _mfu(data: CellData, _entry: Entry, rate: float) -> float:
    peak = _limit(data, data.environment.hardware.peak_tflops) * 1e12
    shape = data.shape
    unused = shape.output_parameters if data.workload.tokens == "prompt" else 0
    # A backward pass multiplies each weight twice.
    passes = 3 if data.workload.tokens == "trained" else 1
    return rate * passes * 2 * (shape.pass_parameters - unused) / peak


def _bandwidths(data: CellData) -> list[float]:
    hardware = data.environment.hardware
    if hardware.bandwidth_gb_s is None:
        raise UnknownError("neither the hardware table nor the driver has the card's bandwidth")
    if len(hardware.gpus) < 2:
        return [hardware.bandwidth_gb_s]
    speeds = [cards.Identity.of(gpu, hardware.name).bandwidth_gb_s for gpu in hardware.gpus]
    if None in speeds:
        raise UnknownError("the bandwidth of one of the cards is not known")
    return list(filter(None, speeds))


def _gpus_take_turns(data: CellData) -> bool | None:
    """Return whether the GPUs work one after another, or None if the engine may do either."""
    if not data.build or not KINDS[data.build.kind].uses_ggml:
        return None
    evidence = data.entries[0].evidence
    variables = (f"{name}={value}" for name, value in evidence.env.items())
    return not _AT_ONCE.search(" ".join([*data.params.args, *evidence.command, *variables]))


def usable_gb_s(data: CellData, entry: Entry) -> float:
    """Return the memory bandwidth that the launch could use, over all its GPUs."""
    speeds = _bandwidths(data)
    if len(speeds) == 1:
        return speeds[0]
    if (take_turns := _gpus_take_turns(data)) is None:
        raise UnknownError("the engine does not say how it splits a model over the cards")
    if not take_turns:
        return sum(speeds)
    # What a GPU's memory grew by stands for its share of the weights.
    grown = {trace.device: energy.memory_growth_mib(trace) for trace in data.traces(entry)}
    shares = [grown.get(gpu.id) for gpu in data.environment.hardware.gpus]
    if len(set(speeds)) > 1 and (None in shares or not any(shares)):
        raise UnknownError("the cards differ, and no sensor tells their shares of the weights")
    return cards.layer_split_bandwidth(speeds, [share or 0 for share in shares])


def most_gb_s(data: CellData) -> float:
    """Return the bandwidth that no true figure exceeds. Only one stream leaves GPUs waiting."""
    speeds = _bandwidths(data)
    one_stream = data.params.workload in ("decode", "generate")
    return max(speeds) if one_stream and _gpus_take_turns(data) else sum(speeds)


MILLIJOULES_PER_KWH = 3.6e9


def _hours_per_token(data: CellData, entry: Entry) -> float:
    """Return the measured time for each token. A failed request takes time and gives no tokens."""
    tokens = counted_tokens(data, [s for s in entry.measured if not s.error])
    if data.is_command and not all(sample.load_ns for sample in entry.measured):
        raise UnknownError("the command gives no load time, so its loading cannot be left out")
    return energy.measured_seconds(entry.measured) / 3600 / tokens


def _cost(data: CellData, prices: Prices, unknown: dict[str, str]) -> Metric:
    """Add up both prices. If the energy is unknown, the sum is too, since a part would be false."""
    context.require_cache(data, COST)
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
