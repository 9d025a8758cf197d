"""What one run at one load shows: who met the limits, and whether a queue was growing."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from benchlock.analysis.cell_data import UnknownError
from benchlock.analysis.checks.stream_checks import MAX_CLIENT_BUSY, client_busy
from benchlock.analysis.metrics import speed
from benchlock.base.units import MILLISECOND
from benchlock.manifest.workloads import LIMITS
from benchlock.records import reasons
from benchlock.records.result import Cell
from benchlock.records.samples import Sample, by_repeat

WITHIN_PERCENT = 95
LATENCIES = dict(zip(LIMITS, (speed.ttft_ms, speed.itl_ms, speed.e2e_ms), strict=True))
# At a rate 2% over the server's, the wait rises by 2% of the time that passes.
GROWTH_SHARE = 0.02
# A machine's own drift moves a latency by less.
GROWTH_FACTOR = 1.25
TOGETHER_SHARE = 0.5
# An overloaded server may rightly refuse requests.
_OF_THE_LOAD = {"requests"}


@dataclass(frozen=True)
class Probe:
    requests: int = 0
    within: int = 0
    """Those that succeeded and met every limit."""
    broke: str | None = None
    """A limit's key, `errors` or `queue`. Null if the load was served."""
    p95_ms: dict[str, float] = field(default_factory=dict)
    """By the limit's key, also where that is not set."""
    output_tok_s: float | None = None
    client: str | None = None
    """How the client was overloaded."""
    flaw: str | None = None
    """Why it shows nothing."""


def _is_growing(samples: Sequence[Sample], latency: Callable[[Sample], float]) -> bool:
    """A queue that is kept up with empties again and again, so its least wait stays the same."""
    ordered, third = sorted(samples, key=lambda each: each.start_ns), len(samples) // 3
    if third < 2:
        return False
    parts = ordered[:third], ordered[third:-third], ordered[-third:]
    with suppress(UnknownError):
        early, middle, late = (min(map(latency, part)) for part in parts)
        passed_ms = (parts[2][0].start_ns - parts[1][0].start_ns) / MILLISECOND
        is_rising = min(middle - early, late - middle) > GROWTH_SHARE * passed_ms
        return is_rising and late > GROWTH_FACTOR * early
    return False


def _p95(samples: Sequence[Sample]) -> dict[str, float]:
    found = {}
    for key, latency in LATENCIES.items() if samples else ():
        with suppress(UnknownError):
            values = sorted(map(latency, samples))
            found[key] = values[math.ceil(WITHIN_PERCENT * len(values) / 100) - 1]
    return found


def _misses(cell: Cell, sample: Sample) -> list[str]:
    if sample.error:
        return ["errors"]
    limits = {key: limit for key in LIMITS if (limit := getattr(cell.params, key))}
    if sample.output_tokens == 1:
        limits.pop("max_itl_ms", None)
    return [key for key, limit in limits.items() if LATENCIES[key](sample) > limit]


def _client_overload(cell: Cell, samples: Sequence[Sample]) -> str | None:
    warning = next((c for c in cell.checks if (c.name, c.outcome) == ("client_load", "warn")), None)
    if not warning or cell.params.rate or client_busy(by_repeat(samples)) > MAX_CLIENT_BUSY:
        return warning.detail if warning else None
    # Streams go out one after another. They are still together if the first is far from its end.
    shortest_ns = min(each.end_ns - each.start_ns for each in samples)
    is_apart = max(each.wait_ns or 0 for each in samples) > TOGETHER_SHARE * shortest_ns
    return warning.detail if is_apart else None


def probe_of(cell: Cell) -> Probe:
    false = [c.detail for c in cell.checks if c.outcome == "fail" and c.name not in _OF_THE_LOAD]
    is_ours = "benchlock" in (cell.reason or "") and reasons.OPEN_FILES in (cell.reason or "")
    if false or is_ours or cell.status == "skipped":
        return Probe(flaw=false[0] if false else cell.reason)
    if cell.status == "failed":
        # It fell over under the load, or never came to it.
        is_loaded = any(each.error for each in cell.samples)
        return Probe(len(cell.samples), 0, "errors") if is_loaded else Probe(flaw=cell.reason)
    samples = [each for each in cell.samples if not each.warmup]
    good = [each for each in samples if not each.error]
    if reasons.NOT_STREAMED in cell.unknown.get("goodput_s", ""):
        return Probe(flaw=f"{cell.unknown['goodput_s']}, so only max_e2e_ms can be checked")
    try:
        misses = [_misses(cell, each) for each in samples]
    except UnknownError as reason:
        return Probe(flaw=f"a limit cannot be checked: {reason}")
    within, missed = misses.count([]), [key for each in misses for key in each]
    broke = None
    if 100 * within < WITHIN_PERCENT * len(samples):
        broke = max((*LIMITS, "errors"), key=missed.count)
    elif cell.params.rate and any(
        _is_growing(repeat, each)
        for repeat in by_repeat(good)
        for each in (speed.ttft_ms, speed.e2e_ms)
    ):
        broke = "queue"
    client, rate = _client_overload(cell, good), cell.metrics.get("output_tok_s")
    return Probe(len(samples), within, broke, _p95(good), rate.mean if rate else None, client)
