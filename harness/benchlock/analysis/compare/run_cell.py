"""A cell among those of other runs: what identifies it, and which of its figures to compare.

Ollama's timing leaves out sampling: see processBatch in its runner/llamarunner/runner.go, and
computeBatch in runner/ollamarunner/runner.go. llama-server's includes it: see post_decode in
tools/server/server-context.cpp.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from benchlock.analysis.cell_data import MAIN_METRICS
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.params import SETTINGS, TORCH_SETTINGS, Params
from benchlock.manifest.workloads import WORKLOADS
from benchlock.recipes.stack import EngineBuild
from benchlock.records.cell_key import CellKey
from benchlock.records.metric import Metric
from benchlock.records.result import Cell, Result
from benchlock.records.samples import Launch, Sample
from benchlock.records.weights import Look

OVERALL_RATE = "output_tok_s"
_TIMINGS = {"client": "by when the tokens arrived", "engine": "by the engine itself"}


@dataclass(frozen=True)
class Timed:
    """A cell's metrics, with the engine that timed them."""

    metrics: Mapping[str, Metric]
    kind: str | None = None
    variant: str | None = None
    """Ollama's version or a command's program, since two of those need not time alike."""

    @classmethod
    def of(
        cls, metrics: Mapping[str, Metric], build: EngineBuild | None, ran: Sequence[Launch] = ()
    ) -> Self:
        if not build:
            return cls(metrics)
        evidence = [launch.evidence for launch in ran if not launch.error]
        variants: dict[str, list[str | None]] = {
            "ollama": [build.version, *(report.version for report in evidence)],
            "command": [word for report in evidence for word in report.command[:1]],
        }
        return cls(metrics, build.kind, next(filter(None, variants.get(build.kind, ())), None))

    def is_like(self, other: "Timed") -> bool:
        variants = {self.variant, other.variant}
        return self.kind == other.kind and (len(variants) == 1 or None in variants)

    def across_engines(self, rate: str) -> str | None:
        """Name the metric by which this cell's rate can be compared with other engines'.

        That is the client's timing. Only a program that gets no requests may use its own.
        """
        clocks = {name: metric.clock for name, metric in self.metrics.items()}
        if name := next((n for n in (rate, f"client_{rate}") if clocks.get(n) == "client"), None):
            return name
        is_server = clocks.get(OVERALL_RATE) == "client" and self.kind != "command"
        return rate if rate in clocks and not is_server else None


def _metrics_for(rate: str, one: Timed, other: Timed) -> tuple[str, str] | None:
    """Name the metric by which each of two cells can be fairly compared for a rate, if any."""
    if one.is_like(other) and one.metrics[rate].clock == other.metrics[rate].clock:
        return rate, rate
    ours = one.across_engines(rate)
    theirs = other.across_engines(rate)
    if not ours or not theirs:
        return None
    # The client's prefill time includes the network's round trip, which a program's does not.
    if rate == "prefill_tok_s" and one.metrics[ours].clock != other.metrics[theirs].clock:
        has_own = one.metrics[rate].clock == other.metrics[rate].clock
        return (rate, rate) if has_own else None
    return ours, theirs


def _remark(rate: str, names: tuple[str, str] | None, one: Timed, other: Timed) -> str | None:
    if not names:
        return "not compared, since benchlock could not time it on both"
    ours = one.metrics[names[0]].clock
    theirs = other.metrics[names[1]].clock
    if ours != theirs:
        return f"timed {_TIMINGS[ours]} against {_TIMINGS[theirs]}"
    if ours == "engine":
        return None if one.is_like(other) else "timed by each engine itself"
    return None if names == (rate, rate) else f"compared {_TIMINGS['client']}"


def comparable_rates(
    workload: str, one: Timed, other: Timed
) -> tuple[dict[str, tuple[str, str]], list[str]]:
    """Return the rates that two cells share, and what a reader must know about their timing.

    The main rate comes first. Each maps to the names of the two cells' metrics for it.
    """
    if not WORKLOADS[workload].is_timed:
        return {}, []
    shared: dict[str, tuple[str, str]] = {}
    remarks: dict[str, list[str]] = {}
    # Under load, the time of one request's prefill includes work on other requests.
    further = () if WORKLOADS[workload].under_load else ("prefill_tok_s", OVERALL_RATE)
    for rate in dict.fromkeys((MAIN_METRICS[workload], *further)):
        if any(rate not in side.metrics or side.metrics[rate].min == 0 for side in (one, other)):
            continue
        if names := _metrics_for(rate, one, other):
            shared[rate] = names
        if remark := _remark(rate, names, one, other):
            remarks.setdefault(remark, []).append(rate.removesuffix("_tok_s"))
    # A prefill rate alone would be taken for the speed of the whole.
    if list(shared)[:1] == ["prefill_tok_s"] and OVERALL_RATE in shared:
        shared = {OVERALL_RATE: shared[OVERALL_RATE]} | shared
    return shared, [f"{' and '.join(rates)} {remark}" for remark, rates in remarks.items()]


def main_metrics(workload: str, one: Timed, other: Timed) -> tuple[str, str] | None:
    """Name each cell's metric for the one rate that a verdict rests on."""
    shared, _ = comparable_rates(workload, one, other)
    return shared.get(MAIN_METRICS[workload]) or shared.get(OVERALL_RATE)


def reports(launches: Sequence[Launch], key: str) -> Iterator[Any]:
    """Yield each value that the engine reported for this field of its evidence."""
    values = (getattr(launch.evidence, key) for launch in launches)
    return (value for value in values if value not in (None, ""))


def engine_versions(result: Result) -> dict[str, str]:
    """Map each engine's name to its pinned version, or else to the one that it reported, if any."""
    reported = {
        cell.params.engine: version
        for cell in reversed(result.cells)
        for version in reports(cell.launches, "version")
    }
    return reported | {n: b.version for n, b in result.environment.engines.items() if b.version}


@dataclass(frozen=True)
class Conditions:
    """The conditions under which a cell ran: what was asked for, and what the engine reported."""

    params: Params
    build: EngineBuild | None
    weights_sha256: str | None
    launches: Sequence[Launch]
    samples: Sequence[Sample]
    is_imported: bool = False
    file_name: str | None = None

    def reported(self, key: str) -> Any:
        return next(reports(self.launches, key), None)

    @cached_property
    def unset(self) -> set[str]:
        """The settings that did not reach the engine."""
        build = self.build
        keys = {key for launch in self.launches for key in launch.evidence.unset}
        if build and build.outside and build.kind in KINDS:
            # A cell that never reached its server has no evidence to say so.
            keys |= {key for key, row in SETTINGS.items() if not row.reaches_external(build.kind)}
        return keys & self.params.used().keys()

    @cached_property
    def known(self) -> Params:
        """The parameters that a report may state, since `params` is only what was asked for."""
        reported = {
            key: value
            for key in ("context", "slots", *TORCH_SETTINGS)
            if getattr(self.params, key) and (value := self.reported(key))
        }
        return self.params.model_copy(update=dict.fromkeys(self.unset) | reported)

    @property
    def unknown(self) -> set[str]:
        """The settings that the engine chose for itself and did not report."""
        return {key for key in self.unset if getattr(self.known, key) is None}


@dataclass(frozen=True)
class RunCell:
    """A judged cell with its run, which knows the cell's engine build, weights and machine."""

    run: Result
    cell: Cell

    @cached_property
    def conditions(self) -> Conditions:
        cell = self.cell
        measured = cell.params, self.build, self.sha256, cell.launches, cell.samples
        return Conditions(*measured, is_imported=bool(cell.imported), file_name=self.file_name)

    @cached_property
    def key(self) -> CellKey:
        """The cell's key across runs, which names its weights by hash and its engine by kind."""
        chosen = {key: value for key in TORCH_SETTINGS if (value := self.conditions.reported(key))}
        key = CellKey.of(self.cell.params.model_copy(update=chosen))
        return key._replace(weights=self.sha256, engine=self.kind)

    @property
    def known(self) -> Params:
        return self.conditions.known

    @property
    def build(self) -> EngineBuild | None:
        return self.run.environment.engines.get(self.cell.params.engine)

    @property
    def kind(self) -> str | None:
        return self.build.kind if self.build else None

    @property
    def timed(self) -> Timed:
        return Timed.of(self.cell.metrics, self.build, self.cell.launches)

    def manifest_table(self, key: str) -> dict[str, Any]:
        """Return the manifest's table for this cell's "engine" or "model"."""
        return dict(self.run.manifest.get(f"{key}s", {}).get(getattr(self.cell.params, key), {}))

    @property
    def is_external(self) -> bool:
        return bool(self.build and self.build.outside)

    @property
    def is_elsewhere(self) -> bool:
        """True if a server ran the cell on hardware that the run knows nothing about."""
        is_remote = bool(self.build and self.build.outside == "remote")
        return not self.cell.imported and (is_remote or self.cell.params.device == "server")

    @cached_property
    def sha256(self) -> str | None:
        if self.is_external:
            return next(reports(self.cell.launches, "weights_sha256"), None)
        weights = self.run.models.get(self.cell.params.model)
        return weights.sha256 if weights else None

    @cached_property
    def look(self) -> Look | None:
        """The weights as llama-bench describes them, which is all that an imported row has."""
        if self.cell.imported:
            return self.cell.imported.look
        weights = self.run.models.get(self.cell.params.model)
        if not weights or not (shape := weights.shape) or self.is_external:
            return None
        name = f"{shape.architecture} {shape.quant or ''}".strip()
        return Look.of(name, shape.tensor_bytes, shape.parameters)

    @cached_property
    def file_name(self) -> str | None:
        """The name of the weights' GGUF file, which an imported Markdown table does not give."""
        if self.cell.imported:
            return str(self.cell.imported.row.get("model_filename") or "") or None
        weights = self.run.models.get(self.cell.params.model)
        if not weights or not weights.files or weights.conversion or self.is_external:
            return None
        return name if (name := weights.files[0].name).lower().endswith(".gguf") else None

    @property
    def family(self) -> str | None:
        family = self.manifest_table("model").get("family")
        return str(family) if family else None

    @property
    def served_as(self) -> str | None:
        """The server's name for weights whose hash is unknown."""
        return None if self.sha256 else self.conditions.reported("model")


def fair_metrics(cells: Sequence[RunCell], rate: str) -> list[str | None]:
    """Name, for each cell, the metric by which it can be ranked among the others for this rate."""
    first = cells[0]
    clocks = {run_cell.cell.metrics[rate].clock for run_cell in cells}
    if len(clocks) == 1 and all(run_cell.timed.is_like(first.timed) for run_cell in cells):
        return [rate] * len(cells)
    return [run_cell.timed.across_engines(rate) for run_cell in cells]
