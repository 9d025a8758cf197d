"""All that is known about one cell, as metrics and checks read it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from benchlock.spec.params import Params
from benchlock.spec.plan import Environment
from benchlock.spec.result import Metric, Outcome
from benchlock.spec.samples import Entry, Sample, Trace
from benchlock.spec.weights import Shape

PRIMARY = {
    "prefill": "prefill_tok_s",
    "decode": "decode_tok_s",
    "batch": "decode_tok_s",
    "generate": "decode_tok_s",
    "serve": "output_tok_s",
    "train": "train_tok_s",
}


class UnknownError(Exception):
    """A metric or check has nothing to go on. The message says why."""


@dataclass(frozen=True)
class Case:
    params: Params
    shape: Shape
    environment: Environment
    entries: list[Entry]
    """The launches that count: finished, and no pilots."""
    attempts: list[Entry]
    """Every launch."""
    metrics: dict[str, Metric] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.params.device == "gpu"

    @property
    def samples(self) -> list[Sample]:
        return [sample for entry in self.entries for sample in entry.measured]

    def traces(self, entry: Entry) -> list[Trace]:
        """The sensors of the device that was asked to do the work."""
        return [trace for trace in entry.traces if (trace.sensor != "rapl") == self.on_gpu]

    def all_traces(self) -> Iterator[Trace]:
        return (trace for entry in self.entries for trace in self.traces(entry))


Finding = tuple[Outcome, str] | None
"""None where the check does not apply to the cell."""
CheckFunction = Callable[[Case], Finding]
