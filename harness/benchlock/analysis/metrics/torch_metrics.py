"""The metrics that only PyTorch gives: a step's phases, their energy, and a batch's latencies."""

from collections.abc import Callable
from functools import partial

from benchlock.analysis.cell_data import CellData, UnknownError
from benchlock.analysis.metrics import energy
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.records.samples import Entry, Sample, Trace, TrainingStep

# Each workload has phases whose power is read separately, and one that gets the remaining energy.
PHASES = {"train": (("forward", "optimizer"), "backward"), "generate": (("prefill",), "decode")}
# A remainder below this share would consist mostly of the other phases' errors.
SMALLEST_REST = 0.25


def step_of(sample: Sample) -> TrainingStep:
    if not sample.step:
        raise UnknownError("the engine timed no training step")
    return sample.step


def _phase_ns(phase: str, sample: Sample) -> int:
    return int(getattr(sample.step or sample, f"{phase}_ns") or 0)


def _phase_ms(phase: str, sample: Sample) -> float:
    return _phase_ns(phase, sample) / MILLISECOND


def _whole_ms(sample: Sample) -> float:
    return (sample.end_ns - sample.start_ns) / MILLISECOND


def _itl_ms(batch_size: int, sample: Sample) -> float:
    if not sample.decode_tokens:
        raise UnknownError("the engine timed no token after the first")
    return _phase_ms("decode", sample) * batch_size / sample.decode_tokens


def speeds(data: CellData) -> dict[str, Callable[[Sample], float]]:
    if data.workload.tokens == "trained":
        phases = ("forward", "backward", "optimizer")
        return {
            "train_tok_s": lambda sample: 1000 * step_of(sample).tokens / _whole_ms(sample),
            "step_ms": _whole_ms,
            **{f"{phase}_ms": partial(_phase_ms, phase) for phase in phases},
        }
    return {
        "ttft_ms": partial(_phase_ms, "prefill"),
        "itl_ms": partial(_itl_ms, data.params.batch_size or 1),
        "e2e_ms": _whole_ms,
        "output_tok_s": lambda sample: 1000 * (sample.output_tokens or 0) / _whole_ms(sample),
    }


def _held_joules(traces: list[Trace], entry: Entry, phase: str) -> float:
    """Return a phase's energy: the power while it alone was repeated, times its measured time."""
    if phase not in entry.evidence.holds:
        raise UnknownError(f"the {phase} phase was not run by itself, so its power is not known")
    start, end = entry.evidence.holds[phase]
    method = energy.method_of(traces)
    held = ([r for r in trace.readings if start <= r.at_ns <= end] for trace in traces)
    watts = sum(energy.mean_power([readings], method) for readings in held)
    return watts * sum(_phase_ns(phase, sample) for sample in entry.measured) / SECOND


def phase_joules(data: CellData, entry: Entry, phase: str, whole_joules: float) -> float:
    """Return one phase's part of the energy that the launch's measured repeats took."""
    held, _ = PHASES[data.params.workload]
    joules = {name: _held_joules(data.traces(entry), entry, name) for name in held}
    rest = whole_joules - sum(joules.values())
    if phase not in joules and rest < SMALLEST_REST * whole_joules:
        raise UnknownError(f"the {phase} takes too small a part of the energy to be told apart")
    return joules.get(phase, rest)
