"""All that is known about one cell, as metrics and checks read it."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params, speculates
from benchlock.manifest.workloads import WORKLOADS, Workload
from benchlock.recipes.stack import EngineBuild
from benchlock.records.ab_plan import SideName
from benchlock.records.environment import Environment
from benchlock.records.metric import Metric
from benchlock.records.result import Outcome
from benchlock.records.samples import Entry, Sample, Trace
from benchlock.records.weights import Shape, Weights

PRIMARY = {name: each.main_metric for name, each in WORKLOADS.items()}
# Models below these sizes are made for tests, and few of them can write.
TOY_PARAMETERS = 50_000_000
TOY_BYTES = 30_000_000

PerLaunch = Callable[[Entry], list[list[float]]]
"""A metric's values in one launch, by repeat."""
Series = list[list[list[float]]]
"""A metric's values, by launch and repeat."""


def main_metric(workload: str, *metrics: Container[str]) -> str | None:
    """What cells are compared by. An engine that shows no phases has only its whole rate."""
    names = (PRIMARY[workload], "output_tok_s")
    return next((name for name in names if all(name in each for each in metrics)), None)


def interface_of(build: EngineBuild | None) -> str | None:
    return KINDS[build.kind].interface if build else None


class UnknownError(Exception):
    """A metric or check has nothing to go on. The message says why."""


@dataclass(frozen=True)
class CellData:
    params: Params
    weights: Weights | None
    """Null where the engine had the model already."""
    environment: Environment
    entries: list[Entry]
    """The launches that count: finished, and no pilots."""
    attempts: list[Entry]
    """Every launch."""
    source: ModelSource | None = None
    reference: Weights | None = None
    keys_in_manifest: frozenset[str] = frozenset()
    """The keys that the manifest's benchmarks set, as opposed to benchlock's defaults."""
    side: SideName | None = None
    other_side: "CellData | None" = None
    """In an A/B, the other side's."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.params.device == "gpu"

    @property
    def build(self) -> EngineBuild | None:
        return self.environment.engines.get(self.params.engine)

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.params.workload]

    @property
    def is_command(self) -> bool:
        return interface_of(self.build) == "command"

    @property
    def is_library(self) -> bool:
        return interface_of(self.build) == "library"

    @property
    def is_outside(self) -> bool:
        return bool(self.build and self.build.outside)

    @property
    def sends_requests(self) -> bool:
        """Whether a sample is one request to a server."""
        return self.params.slots is not None and not self.is_command

    @property
    def speculates(self) -> bool:
        """By its key, or by the user's own arguments."""
        return speculates(self.params) or any(sample.drafted_tokens for sample in self.samples)

    @property
    def shape(self) -> Shape:
        if shape := (self.weights and self.weights.shape) or self.entries[0].evidence.shape:
            return shape
        raise UnknownError("the model's shape is known only from a GGUF file")

    @property
    def parameters(self) -> int | None:
        if self.weights and self.weights.shape:
            return self.weights.shape.parameters
        return self.entries[0].evidence.parameters

    @property
    def weights_sha256(self) -> str | None:
        return self.weights.sha256 if self.weights else self.entries[0].evidence.weights_sha256

    @property
    def is_toy(self) -> bool:
        if self.parameters:
            return self.parameters < TOY_PARAMETERS
        return bool(self.weights and self.weights.size < TOY_BYTES)

    @property
    def finished(self) -> list[Entry]:
        """With the pilots, where an A/B looks at its sides' output."""
        return [entry for entry in self.attempts if not entry.error]

    @property
    def samples(self) -> list[Sample]:
        """Those that were measured and did not fail."""
        return [s for entry in self.entries for s in entry.measured if not s.error]

    def traces(self, entry: Entry) -> list[Trace]:
        """The sensors of the device that was asked to do the work."""
        return [trace for trace in entry.traces if (trace.sensor != "rapl") == self.on_gpu]

    def all_traces(self) -> Iterator[Trace]:
        return (trace for entry in self.entries for trace in self.traces(entry))


Finding = tuple[Outcome, str] | None
"""None where the check does not apply to the cell."""
CheckFunction = Callable[[CellData], Finding]
