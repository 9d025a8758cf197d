"""The metrics of one cell."""

from collections.abc import Callable, Iterator
from functools import partial

from benchlock.analysis import energy, speed
from benchlock.analysis.case import Case, UnknownError
from benchlock.analysis.statistics import summarize
from benchlock.spec.result import Clock, Metric
from benchlock.spec.samples import Entry, Sample
from benchlock.spec.units import MILLISECOND

PerLaunch = Callable[[Entry], list[float]]


def compute(case: Case) -> tuple[dict[str, Metric], dict[str, str]]:
    """The metrics, and the reason for each that is absent. No launch or sample is left out."""
    metrics, unknown = {}, {}
    for name, clock, values in _formulas(case):
        try:
            metrics[name] = summarize(name, clock, [values(entry) for entry in case.entries])
        except UnknownError as reason:
            unknown[name] = str(reason)
    if traces := list(case.all_traces()):
        label = {"method": energy.method_of(traces), "scope": traces[0].scope}
        for name in metrics.keys() & {"power_w", "energy_j", "mj_per_token"}:
            metrics[name] = metrics[name].model_copy(update=label)
    return metrics, unknown


def _formulas(case: Case) -> Iterator[tuple[str, Clock, PerLaunch]]:
    for formula, clock in speed.BY_WORKLOAD[case.params.workload].items():
        yield formula.__name__, clock, _each_sample(formula)
    if case.params.workload == "generate":
        yield "load_ms", "engine", _load_ms
    yield "power_w", "sensor", partial(_power_w, case)
    yield "energy_j", "sensor", partial(_energy_j, case)
    yield "mj_per_token", "sensor", partial(_mj_per_token, case)
    if case.on_gpu:
        yield "peak_memory_mib", "sensor", partial(_peak_memory_mib, case)
        yield "mfu", "engine", _each_sample(partial(_mfu, case))
        if case.params.workload != "prefill":
            yield "mbu", "engine", _each_sample(partial(_mbu, case))


def _each_sample(formula: Callable[[Sample], float]) -> PerLaunch:
    return lambda entry: [formula(sample) for sample in entry.measured]


def _load_ms(entry: Entry) -> list[float]:
    loads = [sample.load_ns / MILLISECOND for sample in entry.samples if sample.load_ns]
    if not loads:
        raise UnknownError("the engine gave no load time")
    return loads


def _power_w(case: Case, entry: Entry) -> list[float]:
    method = energy.method_of(case.traces(entry))
    return [energy.window_power(case.traces(entry), entry.measured, method)]


def _joules(case: Case, entry: Entry) -> float:
    return _power_w(case, entry)[0] * energy.measured_seconds(entry.measured)


def _energy_j(case: Case, entry: Entry) -> list[float]:
    return [_joules(case, entry) / len(entry.measured)]


def _mj_per_token(case: Case, entry: Entry) -> list[float]:
    prefill = case.params.workload == "prefill"
    tokens = sum((s.prompt_tokens if prefill else s.output_tokens) or 0 for s in entry.measured)
    if not tokens:
        raise UnknownError("the engine counted no token")
    return [1000 * _joules(case, entry) / tokens]


def _peak_memory_mib(case: Case, entry: Entry) -> list[float]:
    growths = [energy.memory_growth_mib(trace) for trace in case.traces(entry)]
    if not growths or None in growths:
        raise UnknownError("no sensor for the GPU's memory")
    return [sum(filter(None, growths))]


def _limit(case: Case, value: float | None) -> float:
    if value is None:
        raise UnknownError("the card is not in the hardware table")
    if any(entry.evidence.gpu_layers != entry.evidence.layers for entry in case.entries):
        raise UnknownError("only a part of the model is on the GPU")
    return value


def passes_a_second(case: Case, sample: Sample) -> float:
    """The fewest forward passes that explain the sample. One pass serves a batch or a prompt."""
    if case.params.workload == "prefill":
        return speed.prefill_tok_s(sample) / (sample.prompt_tokens or 1)
    return speed.decode_tok_s(sample) / (case.params.batch_size or 1)


def _mbu(case: Case, sample: Sample) -> float:
    bandwidth = _limit(case, case.environment.hardware.bandwidth_gb_s) * 1e9
    return passes_a_second(case, sample) * case.shape.pass_bytes / bandwidth


def _mfu(case: Case, sample: Sample) -> float:
    peak = _limit(case, case.environment.hardware.peak_tflops) * 1e12
    shape = case.shape
    if case.params.workload == "prefill":
        weights = shape.pass_parameters - shape.output_parameters
        return speed.prefill_tok_s(sample) * 2 * weights / peak
    return speed.decode_tok_s(sample) * 2 * shape.pass_parameters / peak
