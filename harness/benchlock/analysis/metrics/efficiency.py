"""The metrics of efficiency: energy, cost, memory, and the share of the GPU's limits in use."""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchlock.analysis.cell_data import CellData, PerLaunch, UnknownError
from benchlock.analysis.metrics import energy, speed, torch_metrics
from benchlock.base.units import MIB
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.params import BYTES_PER_VALUE, PLACEMENT_FLAGS, layer_count
from benchlock.records import cards
from benchlock.records.metric import COST, Clock
from benchlock.records.plan import Prices
from benchlock.records.samples import Entry, Sample
from benchlock.records.weights import Shape

# In these split modes all GPUs work at once. The other modes, and Ollama, give each whole layers.
_AT_ONCE = re.compile(r"(?:-sm|--split[-_]mode|LLAMA_ARG_SPLIT_MODE)[ =]\S*(?:row|tensor)")
# A log rounds the sizes of its buffers, and an engine may leave a few small tensors on the CPU.
NEARLY_WHOLE = 0.98
MILLIJOULES_PER_KWH = 3.6e9


def formulas(data: CellData) -> Iterator[tuple[str, Clock, PerLaunch]]:
    """Yield the formulas of the efficiency metrics. `data` must have its speeds already."""

    def once(formula: Callable[[CellData, Entry], float]) -> PerLaunch:
        return lambda entry: [[formula(data, entry)]]

    yield "power_w", "sensor", once(_power_w)
    yield "energy_j", "sensor", once(partial(_joules_per_repeat, None))
    yield "mj_per_token", "sensor", once(_mj_per_token)
    if data.is_library:
        held, longest = torch_metrics.PHASES[data.params.workload]
        for phase in (*held, longest):
            yield f"{phase}_j", "sensor", once(partial(_joules_per_repeat, phase))
        yield "peak_tensor_mib" if data.on_gpu else "peak_memory_mib", "engine", once(_reported_mib)
    elif not data.on_gpu and all(entry.evidence.peak_bytes for entry in data.entries):
        yield "peak_memory_mib", "engine", once(_reported_mib)
    if data.on_gpu:
        yield "peak_memory_mib", "sensor", once(_peak_memory_mib)
    # Under load, prefill and decode share the GPU, so neither rate shows its limits.
    rate = data.metrics.get(data.workload.main_metric)
    if rate and data.on_gpu and not data.workload.under_load:
        yield "mfu", rate.clock, partial(_of_each_rate, data, _mfu)
        if "decode" in data.workload.phases:
            yield "mbu", rate.clock, partial(_of_each_rate, data, _mbu)
    if prices := data.prices:
        clock: Clock = "client" if data.sends_requests else "engine"
        yield COST, "sensor" if prices.per_kwh else clock, once(partial(_cost, prices))


def _require_load_time(data: CellData, entry: Entry) -> None:
    if data.is_command and not all(sample.load_ns for sample in entry.measured):
        raise UnknownError("the command gives no load time, so its loading cannot be left out")


def _power_w(data: CellData, entry: Entry) -> float:
    if data.is_external and not entry.traces:
        raise UnknownError("no sensor of an external server's machine can be read")
    _require_load_time(data, entry)
    traces = data.traces(entry)
    return energy.window_power(traces, entry.measured, energy.method_of(traces))


def _joules(data: CellData, entry: Entry) -> float:
    return _power_w(data, entry) * energy.measured_seconds(entry.measured)


def _joules_per_repeat(phase: str | None, data: CellData, entry: Entry) -> float:
    joules = _joules(data, entry)
    if phase:
        joules = torch_metrics.phase_joules(data, entry, phase, joules)
    return joules / len(entry.repeats)


def _reported_mib(_data: CellData, entry: Entry) -> float:
    if not entry.evidence.peak_bytes:
        raise UnknownError("the engine did not say how much memory it took")
    return entry.evidence.peak_bytes / MIB


def _counted_tokens(data: CellData, samples: Sequence[Sample]) -> int:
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
    return 1000 * _joules(data, entry) / _counted_tokens(data, entry.measured)


def _peak_memory_mib(data: CellData, entry: Entry) -> float:
    growths = [energy.memory_growth_mib(trace) for trace in data.traces(entry)]
    if not growths or None in growths:
        raise UnknownError("no sensor reports the GPU's memory")
    if data.is_external and entry.evidence.load_ns is None:
        raise UnknownError("the server had taken its memory before the launch")
    return sum(filter(None, growths))


def _of_each_rate(
    data: CellData, formula: Callable[[CellData, Entry, float], float], entry: Entry
) -> list[list[float]]:
    launch = next(index for index, other in enumerate(data.entries) if other is entry)
    repeats = data.series[data.workload.main_metric][launch]
    return [[formula(data, entry, rate) for rate in rates] for rates in repeats]


def _is_split(data: CellData, entry: Entry) -> bool:
    """Return whether weights stayed on the CPU. Fitting a model may move single tensors there."""
    evidence = entry.evidence
    whole = data.shape.tensor_bytes - data.shape.lookup_bytes
    is_fitted = layer_count(data.params) is None and not data.is_library
    lacks_tensors = is_fitted and (evidence.gpu_weight_bytes or whole) < NEARLY_WHOLE * whole
    return lacks_tensors or evidence.gpu_layers != evidence.layers


def _gpu_limit(data: CellData, value: float | None) -> float:
    """Return a GPU's peak FLOP/s or bandwidth, or raise if the cell's rate is no share of it."""
    if value is None:
        raise UnknownError("the hardware table has no peak FLOP/s for the card")
    is_placed = data.params.cpu_moe_layers or not PLACEMENT_FLAGS.isdisjoint(data.params.args)
    if is_placed or any(_is_split(data, entry) for entry in data.entries):
        raise UnknownError("only a part of the model is on the GPU")
    if data.speculates:
        raise UnknownError("with speculation, one pass makes several tokens")
    return value


def _passes_per_second(data: CellData, rate: float) -> float:
    """Return the fewest forward passes that explain a rate. One pass serves a batch or a prompt."""
    is_prefill = data.workload.tokens == "prompt"
    return rate / ((data.params.prompt_tokens if is_prefill else data.params.batch_size) or 1)


def most_passes_per_second(data: CellData) -> float:
    name = "decode_tok_s" if data.workload.under_load else data.workload.main_metric
    if not (rate := data.metrics.get(name)):
        raise UnknownError("there is no rate to check against the bandwidth")
    # A client that falls behind sees one stream's tokens come faster than they were made.
    return _passes_per_second(data, (rate.clock == "engine" and rate.max) or rate.typical)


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
        samples = speed.successes(entry.measured)
        prompt = round(statistics.fmean(sample.prompt_tokens or prompt for sample in samples))
        output = round(statistics.fmean(sample.output_tokens or output for sample in samples))
    usual = "f32" if entry.evidence.dtype == "float32" else "f16"
    types = (params.cache_type_k or usual, params.cache_type_v or usual)
    return data.shape.cached_values(prompt + output // 2) * sum(BYTES_PER_VALUE[t] for t in types)


def _mbu(data: CellData, entry: Entry, rate: float) -> float:
    """Return the model bandwidth utilization: the share of the memory bandwidth in use."""
    limit = _gpu_limit(data, _usable_gb_s(data, entry)) * 1e9
    sequences = data.params.batch_size or 1
    weights = data.shape.pass_bytes + _further_expert_bytes(data.shape, sequences)
    return (
        _passes_per_second(data, rate) * (weights + sequences * _cache_bytes(data, entry)) / limit
    )


def _mfu(data: CellData, _entry: Entry, rate: float) -> float:
    """Return the model FLOP/s utilization: the share of the peak FLOP/s in use."""
    peak = _gpu_limit(data, data.environment.hardware.peak_tflops) * 1e12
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
    bandwidths = [cards.Identity.of(gpu, hardware.name).bandwidth_gb_s for gpu in hardware.gpus]
    if None in bandwidths:
        raise UnknownError("the bandwidth of one of the cards is not known")
    return list(filter(None, bandwidths))


def _gpus_take_turns(data: CellData) -> bool | None:
    """Return whether the GPUs work one after another, or None if the engine may do either."""
    if not data.build or not KINDS[data.build.kind].uses_ggml:
        return None
    evidence = data.evidence
    variables = (f"{name}={value}" for name, value in evidence.env.items())
    return not _AT_ONCE.search(" ".join([*data.params.args, *evidence.command, *variables]))


def _usable_gb_s(data: CellData, entry: Entry) -> float:
    """Return the memory bandwidth that the launch could use, over all its GPUs."""
    bandwidths = _bandwidths(data)
    if len(bandwidths) == 1:
        return bandwidths[0]
    if (take_turns := _gpus_take_turns(data)) is None:
        raise UnknownError("the engine does not say how it splits a model over the cards")
    if not take_turns:
        return sum(bandwidths)
    # What a GPU's memory grew by stands for its share of the weights.
    grown = {trace.device: energy.memory_growth_mib(trace) for trace in data.traces(entry)}
    shares = [grown.get(gpu.id) for gpu in data.environment.hardware.gpus]
    if len(set(bandwidths)) > 1 and (None in shares or not any(shares)):
        raise UnknownError("the cards differ, and no sensor tells their shares of the weights")
    return cards.layer_split_bandwidth(bandwidths, [share or 0 for share in shares])


def most_gb_s(data: CellData) -> float:
    """Return the most memory bandwidth that a cell can use. One stream may leave GPUs waiting."""
    bandwidths = _bandwidths(data)
    one_stream = data.params.workload in ("decode", "generate")
    return max(bandwidths) if one_stream and _gpus_take_turns(data) else sum(bandwidths)


def _cost(prices: Prices, data: CellData, entry: Entry) -> float:
    """Return the cost of a million tokens. A failed request takes time and gives no tokens."""
    cost = 0.0
    if prices.per_kwh:
        cost += prices.per_kwh * _mj_per_token(data, entry) / MILLIJOULES_PER_KWH
    if prices.per_hour:
        tokens = _counted_tokens(data, speed.successes(entry.measured))
        _require_load_time(data, entry)
        cost += prices.per_hour * (energy.measured_seconds(entry.measured) / 3600 / tokens)
    return 1e6 * cost
