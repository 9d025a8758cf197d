"""Everything that is known about one cell, in the form in which metrics and checks read it."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property

from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params, speculates
from benchlock.manifest.workloads import WORKLOADS, Workload
from benchlock.recipes.stack import EngineBuild
from benchlock.records.comparison import SideName
from benchlock.records.machine import Environment
from benchlock.records.metric import Metric
from benchlock.records.plan import Prices
from benchlock.records.result import Outcome
from benchlock.records.samples import Entry, Evidence, Sample, Trace
from benchlock.records.weights import Shape, Weights

MAIN_METRICS = {name: workload.main_metric for name, workload in WORKLOADS.items()}
# Models below these sizes are made for tests, and few of them write sensible text.
TOY_PARAMETERS = 50_000_000
TOY_BYTES = 30_000_000

PerLaunch = Callable[[Entry], list[list[float]]]
"""A function that returns a metric's values in one launch, by repeat."""
Series = list[list[list[float]]]
"""A metric's values, by launch and repeat."""
Finding = tuple[Outcome, str] | None
"""A check's outcome and its detail, or None if the check does not apply to the cell."""


def main_metric(workload: str, *metrics: Container[str]) -> str | None:
    """Return the metric to compare cells by: the workload's main one, or else the overall rate."""
    names = (MAIN_METRICS[workload], "output_tok_s")
    return next((name for name in names if all(name in known for known in metrics)), None)


def interface_of(build: EngineBuild | None) -> str | None:
    return KINDS[build.kind].interface if build else None


class UnknownError(Exception):
    """The samples lack what a metric or a check needs. The message says what is missing."""


@dataclass(frozen=True)
class CellData:
    """One cell's parameters, environment and launches, and its metrics once they are computed."""

    params: Params
    weights: Weights | None
    """The model's weights, or None if the engine had the model already."""
    environment: Environment
    entries: list[Entry]
    """The launches that count, which are those that finished and are not pilots."""
    attempts: list[Entry]
    """Every launch, including pilots and failed ones."""
    source: ModelSource | None
    reference: Weights | None
    prices: Prices | None
    keys_in_manifest: frozenset[str]
    """The keys that the manifest's benchmarks set, as opposed to benchlock's defaults."""
    side: SideName | None = None
    other_side: "CellData | None" = None
    """The data of the other side's cell in an A/B."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)
    """The reason for each metric that could not be computed."""

    @property
    def evidence(self) -> Evidence:
        """What the engine reported about itself in the first launch that counts."""
        return self.entries[0].evidence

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
    def is_external(self) -> bool:
        return bool(self.build and self.build.outside)

    @property
    def sends_requests(self) -> bool:
        """Whether each sample of this cell is one request to a server."""
        return self.params.slots is not None and not self.is_command

    @property
    def speculates(self) -> bool:
        """Whether the engine drafted tokens, because of the cell's key or the user's arguments."""
        is_set = speculates(self.params) or any(e.evidence.draft_tokens for e in self.entries)
        return is_set or any(sample.drafted_tokens for sample in self.samples)

    @property
    def shape(self) -> Shape:
        if shape := (self.weights and self.weights.shape) or self.evidence.shape:
            return shape
        raise UnknownError("the model's shape is known only from a GGUF file")

    @property
    def parameters(self) -> int | None:
        if self.weights and self.weights.shape:
            return self.weights.shape.parameters
        return self.evidence.parameters

    @property
    def weights_sha256(self) -> str | None:
        return self.weights.sha256 if self.weights else self.evidence.weights_sha256

    @property
    def is_toy(self) -> bool:
        if self.parameters:
            return self.parameters < TOY_PARAMETERS
        return bool(self.weights and self.weights.size < TOY_BYTES)

    @property
    def finished(self) -> list[Entry]:
        """The launches that did not fail, including the pilots in which an A/B runs its probes."""
        return [entry for entry in self.attempts if not entry.error]

    @cached_property
    def samples(self) -> list[Sample]:
        """The samples that were measured and did not fail."""
        return [s for entry in self.entries for s in entry.measured if not s.error]

    def traces(self, entry: Entry) -> list[Trace]:
        """Return the readings of the device that was asked to do the work."""
        return [trace for trace in entry.traces if (trace.sensor != "rapl") == self.on_gpu]

    def all_traces(self) -> list[Trace]:
        return [trace for entry in self.entries for trace in self.traces(entry)]
