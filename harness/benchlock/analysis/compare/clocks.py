"""Chooses the figures by which two cells are compared, since each engine times something else.

Ollama's timing leaves out sampling: see processBatch in its runner/llamarunner/runner.go, and
computeBatch in runner/ollamarunner/runner.go. llama-server's includes it: see post_decode in
tools/server/server-context.cpp.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from benchlock.analysis.cell_data import PRIMARY
from benchlock.manifest.workloads import WORKLOADS
from benchlock.recipes.stack import EngineBuild
from benchlock.records.metric import Metric
from benchlock.records.samples import Launch

WHOLE = "output_tok_s"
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
        """Name the metric that stands for a rate when other engines are beside this one.

        Only a program to which benchlock sends no requests may fall back on its own timing.
        """
        clocks = {name: metric.clock for name, metric in self.metrics.items()}
        if name := next((n for n in (rate, f"client_{rate}") if clocks.get(n) == "client"), None):
            return name
        is_server = clocks.get(WHOLE) == "client" and self.kind != "command"
        return rate if rate in clocks and not is_server else None


def _metrics_for(rate: str, one: Timed, other: Timed) -> tuple[str, str] | None:
    if one.is_like(other) and one.metrics[rate].clock == other.metrics[rate].clock:
        return rate, rate
    ours, theirs = one.across_engines(rate), other.across_engines(rate)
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
    ours, theirs = one.metrics[names[0]].clock, other.metrics[names[1]].clock
    if ours != theirs:
        return f"timed {_TIMINGS[ours]} against {_TIMINGS[theirs]}"
    if ours == "engine":
        return None if one.is_like(other) else "timed by each engine itself"
    return None if names == (rate, rate) else f"compared {_TIMINGS['client']}"


def comparable(
    workload: str, one: Timed, other: Timed
) -> tuple[dict[str, tuple[str, str]], list[str]]:
    """Return the rates that two cells share, and what a reader must know about their timing.

    The main rate comes first. Each maps to the names of the two cells' metrics for it.
    """
    shared: dict[str, tuple[str, str]] = {}
    remarks: dict[str, list[str]] = {}
    if not WORKLOADS[workload].is_timed:
        return {}, []
    # Under load, the time of one request's prefill includes work on other requests.
    further = () if WORKLOADS[workload].under_load else ("prefill_tok_s", WHOLE)
    for rate in dict.fromkeys((PRIMARY[workload], *further)):
        if any(rate not in side.metrics or side.metrics[rate].min == 0 for side in (one, other)):
            continue
        if names := _metrics_for(rate, one, other):
            shared[rate] = names
        if remark := _remark(rate, names, one, other):
            remarks.setdefault(remark, []).append(rate.removesuffix("_tok_s"))
    # A prefill rate alone would be taken for the speed of the whole.
    if list(shared)[:1] == ["prefill_tok_s"] and WHOLE in shared:
        shared = {WHOLE: shared[WHOLE]} | shared
    return shared, [f"{' and '.join(rates)} {remark}" for remark, rates in remarks.items()]


def main_metrics(workload: str, one: Timed, other: Timed) -> tuple[str, str] | None:
    """Name each cell's metric for the one rate that a verdict rests on."""
    shared, _ = comparable(workload, one, other)
    return shared.get(PRIMARY[workload]) or shared.get(WHOLE)
