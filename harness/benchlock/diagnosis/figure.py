"""A measured speed with all that was recorded about it, in which causes are looked for."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any, Literal

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.analysis.metrics import energy
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.params import Params
from benchlock.records.machine import Gpu, Host
from benchlock.records.samples import Entry, Reading
from benchlock.speed import cases
from benchlock.speed.devices import NoBasisError
from benchlock.speed.model import Case
from benchlock.speed.verdicts import Assessment

Standing = Literal["slow", "low", "typical", "unknown"]
# A figure that is within its range is "low" below this share of the typical speed.
LOW_SHARE = 0.9


@dataclass(frozen=True)
class Remedy:
    """A change to the engine that would undo a cause, and that an A/B can therefore test."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    needs_other_build: bool = False

    def __or__(self, other: "Remedy") -> "Remedy":
        """Return the remedy that makes both changes."""
        return Remedy(
            {**self.settings, **other.settings},
            {**self.env, **other.env},
            self.needs_other_build or other.needs_other_build,
        )

    def as_settings(self, engine: str) -> list[str]:
        """Return the changes as values of `--set`."""
        env = {f"engines.{engine}.env.{name}": value for name, value in self.env.items()}
        return [f"{key}={str(value).lower()}" for key, value in {**self.settings, **env}.items()]


OTHER_BUILD = Remedy(needs_other_build=True)


@dataclass(frozen=True)
class Sign:
    """The reading that shows a cause, and what to do about it."""

    evidence: str
    fix: str
    remedy: Remedy | None = None


@dataclass(frozen=True)
class Figure(RunCell):
    """A cell's speed in one phase, with its verdict and the sensors' readings."""

    assessment: Assessment
    entries: Sequence[Entry] = ()
    """The cell's measured launches. An import has none, nor has a result without its journal."""
    published_typical: float | None = None
    """The speed that is typical of such a GPU, whatever this machine's earlier runs gave."""
    changed_facts: Collection[str] = ()
    """The machine's facts that differ from those of the runs which gave the expected range."""

    @property
    def params(self) -> Params:
        """The cell's parameters, without the settings that never reached the engine."""
        return self.known

    @property
    def host(self) -> Host:
        return self.run.environment.host

    @property
    def gpus(self) -> list[Gpu]:
        """The GPUs that did the work, if the run recorded them."""
        is_local = self.params.device == "gpu" and not self.is_elsewhere
        return self.run.environment.hardware.gpus if is_local else []

    @property
    def is_prefill(self) -> bool:
        return self.assessment.metric == "prefill_tok_s"

    @property
    def is_decode(self) -> bool:
        return self.assessment.metric == "decode_tok_s"

    @property
    def uses_ggml(self) -> bool:
        return self.kind in KINDS and KINDS[self.kind].uses_ggml

    @cached_property
    def case(self) -> Case | None:
        """The test as the speed model takes it, or None if the model does not cover it."""
        with suppress(NoBasisError):
            return cases.measured_case(self, "prefill" if self.is_prefill else "decode")
        return None

    @property
    def backend(self) -> str | None:
        return self.case.backend if self.case else self.run.environment.stack.backend

    @cached_property
    def share(self) -> float | None:
        """The measured speed over the higher of this machine's and the published typical speed."""
        expected = self.assessment.expected
        typical = max(expected.typical if expected else 0, self.published_typical or 0)
        return self.assessment.measured / typical if typical else None

    @property
    def standing(self) -> Standing:
        if self.assessment.verdict == "slow":
            return "slow"
        if self.share is not None and self.share < LOW_SHARE:
            return "low"
        # A CPU's earlier runs may all have had the same fault, so matching them shows nothing.
        return "typical" if self.share and self.params.device == "gpu" else "unknown"

    @cached_property
    def layers(self) -> tuple[int, int] | None:
        """The layers that were on the GPU and all of the model's layers, if both are known."""
        on_gpu = self.conditions.reported("gpu_layers")
        total = self.conditions.reported("layers")
        if on_gpu is not None and total:
            return on_gpu, total
        if self.case and isinstance(self.params.gpu_layers, int):
            return self.params.gpu_layers, self.case.shape.layers + 1
        return None

    @property
    def has_weights_in_ram(self) -> bool:
        """Whether a GPU's test left layers or experts in system memory."""
        is_split = self.layers and self.layers[0] < self.layers[1]
        has_experts = self.case.is_partial if self.case else self.params.cpu_moe_layers
        return self.params.device == "gpu" and bool(is_split or has_experts)

    @property
    def computes_on_cpu(self) -> bool:
        """Whether the CPU multiplies weights. In a prefill, the GPU fetches them from RAM."""
        return self.params.device == "cpu" or (self.has_weights_in_ram and not self.is_prefill)

    def warning(self, check_name: str) -> str | None:
        """Return the detail of a check of the cell, if that check warned or failed."""
        checks = (check for check in self.cell.checks if check.outcome in ("warn", "fail"))
        return next((check.detail for check in checks if check.name == check_name), None)

    @cached_property
    def _readings(self) -> dict[str, list[Reading]]:
        by_device: dict[str, list[Reading]] = {}
        for entry in self.entries:
            for trace in entry.traces:
                inside = itertools.chain(*energy.inside(trace, entry.measured))
                by_device.setdefault(trace.device, []).extend(inside)
        return by_device

    def readings(self, gpu: Gpu, name: str) -> list[Any]:
        """Return the values of one field of a GPU's readings in the measured time, in order."""
        values = (getattr(reading, name) for reading in self._readings.get(gpu.id, ()))
        return [value for value in values if value is not None]

    def under_load(self, gpu: Gpu, name: str) -> float | None:
        """Return the median of one field of a GPU's readings in the measured time."""
        values = self.readings(gpu, name)
        return median(values) if values else None

    def cpu_cores(self, name: Literal["own_cores", "other_cores", "idle_cores"]) -> float | None:
        """Return the mean number of cores that were in this state during the measured time."""
        overlaps = [
            (cores, overlap)
            for entry in self.entries
            for start, end in energy.stretches(entry.measured)
            for trace in entry.traces
            for load in trace.activity
            if (cores := getattr(load, name)) is not None
            and (overlap := min(end, load.end_ns) - max(start, load.start_ns)) > 0
        ]
        total = sum(overlap for _, overlap in overlaps)
        return sum(cores * overlap for cores, overlap in overlaps) / total if total else None
