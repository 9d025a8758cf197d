"""Judges one round of `capacity`: whether the server handled its load, and if not, why."""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from benchlock.analysis.cell_data import UnknownError
from benchlock.analysis.checks.stream_checks import MAX_CLIENT_BUSY, client_busy
from benchlock.analysis.metrics import speed
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.manifest.workloads import LIMITS
from benchlock.records.metric import COST
from benchlock.records.reasons import NOT_STREAMED, Code
from benchlock.records.result import Cell
from benchlock.records.samples import Sample, by_repeat

WITHIN_PERCENT = 95
_LATENCIES = dict(zip(LIMITS, (speed.ttft_ms, speed.itl_ms, speed.e2e_ms), strict=True))
# At a rate 2% over the server's, the wait rises by 2% of the time that passes.
GROWTH_SHARE = 0.02
# A machine's own drift moves a latency by less than this factor.
GROWTH_FACTOR = 1.25
# Streams count as simultaneous if the last is sent before the shortest is this far along.
TOGETHER_SHARE = 0.5


@dataclass(frozen=True)
class LoadOutcome:
    """The verdict on one round of `capacity`, with the figures that it rests on."""

    requests: int = 0
    within: int = 0
    """The number of requests that succeeded and met every limit."""
    broke: str | None = None
    """What the load broke: a limit's key, `errors` or `queue`. It is None if it was served."""
    flaw: str | None = None
    """Why the round's figures cannot be used, if they cannot."""
    is_fault: bool = False
    """True if a full server does not explain the failure, so that it may be temporary."""
    error: str | None = None
    """The most common error of the requests."""
    error_codes: frozenset[str] = frozenset()
    admitted: int | None = None
    """The number of streams that were served, if the server shut others out in every repeat."""
    p95_ms: dict[str, float] = field(default_factory=dict)
    """The 95th percentile of each latency, by its limit's key, even if that limit is not set."""
    output_tok_s: float | None = None
    cost: float | None = None
    """The cost of a million tokens, if the user gave a price."""
    client_overload: str | None = None
    repeat_s: float = 0
    """The mean duration of a repeat."""

    @property
    def hit_rate_limit(self) -> bool:
        """Whether HTTP 429 refused requests although the server had room for them."""
        return self.is_fault and Code.RATE_LIMITED in self.error_codes


def _queue_grows(samples: Sequence[Sample], latency: Callable[[Sample], float]) -> bool:
    """Return whether the least latency rises from each third of the run to the next.

    A server that keeps up empties its queue again and again, so its least latency stays the same.
    """
    ordered = sorted(samples, key=lambda sample: sample.start_ns)
    third = len(samples) // 3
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
    percentiles = {}
    for key, latency in _LATENCIES.items() if samples else ():
        with suppress(UnknownError):
            values = sorted(map(latency, samples))
            percentiles[key] = values[math.ceil(WITHIN_PERCENT * len(values) / 100) - 1]
    return percentiles


def _missed_limits(cell: Cell, sample: Sample) -> list[str]:
    if sample.error:
        return ["errors"]
    limits = {key: limit for key in LIMITS if (limit := getattr(cell.params, key))}
    if sample.output_tokens == 1:
        limits.pop("max_itl_ms", None)
    return [key for key, limit in limits.items() if _LATENCIES[key](sample) > limit]


def _count_shut_out(cell: Cell, repeat: Sequence[Sample]) -> int:
    """Count the streams that were refused, or that missed a limit by waiting for another's end."""
    first_end_ns = min((sample.end_ns for sample in repeat if not sample.error), default=0)
    return sum(
        bool(sample.error) or (sample.first_token_ns or sample.end_ns) >= first_end_ns
        for sample in repeat
        if (sample.turn or 1) == 1 and _missed_limits(cell, sample)
    )


def _fails_only_when_full(cell: Cell, samples: Sequence[Sample]) -> bool:
    """Return whether every request that failed met the server with its most requests under way.

    A cap on concurrent requests fails in that way. An outage or a quota also fails an idle server.
    """
    starts = sorted(sample.start_ns for sample in samples if not sample.error)
    ends = sorted(sample.end_ns for sample in samples if not sample.error)
    peak = max((bisect_right(starts, at) - bisect_right(ends, at) for at in starts), default=0)
    # At a rate, a slot may be taken again before the client has seen the end of its last answer.
    full = max(1, peak - 1 if cell.params.rate else peak)
    return all(
        bisect_right(starts, sample.end_ns) - bisect_left(ends, sample.start_ns) >= full
        for sample in samples
        if sample.error
    )


def _client_overload(cell: Cell, samples: Sequence[Sample]) -> str | None:
    """Return the warning that the client could not keep up, if that distorts the load."""
    warning = next((c for c in cell.checks if (c.name, c.outcome) == ("client_load", "warn")), None)
    if not warning or not samples:
        return None
    if cell.params.rate or client_busy(by_repeat(samples)) > MAX_CLIENT_BUSY:
        return warning.detail
    shortest_ns = min(sample.end_ns - sample.start_ns for sample in samples)
    is_apart = max(sample.wait_ns or 0 for sample in samples) > TOGETHER_SHARE * shortest_ns
    return warning.detail if is_apart else None


def _outcome_without_latencies(cell: Cell) -> LoadOutcome | None:
    """Return the outcome of a run whose latencies cannot be used, or None if they can."""
    errors = [sample.error for sample in cell.samples if sample.error]
    if cell.status == "skipped" or cell.reason_code == Code.OPEN_FILES:
        return LoadOutcome(flaw=cell.reason)
    # The check `requests` is left out, because an overloaded server may rightly refuse some.
    if flaws := [c.detail for c in cell.checks if c.outcome == "fail" and c.name != "requests"]:
        setup_failed = any(launch.evidence.setup_errors for launch in cell.launches)
        return LoadOutcome(flaw=flaws[0], is_fault=bool(errors) or setup_failed)
    if cell.status == "failed" and not errors:
        return LoadOutcome(flaw=cell.reason, is_fault=True)
    if cell.status == "failed":
        return LoadOutcome(
            requests=len(cell.samples),
            broke="errors",
            is_fault=True,
            error=errors[0],
            error_codes=frozenset(s.error_code for s in cell.samples if s.error_code),
        )
    if NOT_STREAMED in cell.unknown.get("goodput_s", ""):
        return LoadOutcome(flaw=f"{cell.unknown['goodput_s']}, so only max_e2e_ms can be checked")
    return None


def outcome_of(cell: Cell) -> LoadOutcome:
    """Judge a round's test against its latency limits."""
    if unusable := _outcome_without_latencies(cell):
        return unusable
    samples = [sample for sample in cell.samples if not sample.warmup]
    succeeded = [sample for sample in samples if not sample.error]
    try:
        misses = [_missed_limits(cell, sample) for sample in samples]
    except UnknownError as reason:
        return LoadOutcome(flaw=f"a limit cannot be checked: {reason}")
    repeats = by_repeat(samples)
    shut_out = 0 if cell.params.rate else min(_count_shut_out(cell, repeat) for repeat in repeats)
    within = misses.count([])
    broke = None
    # 5% of requests may miss a limit by chance, but no stream may be left without a slot.
    if 100 * within < WITHIN_PERCENT * len(samples) or shut_out:
        broke = max((*LIMITS, "errors"), key=[key for keys in misses for key in keys].count)
    elif cell.params.rate and any(
        _queue_grows(repeat, latency)
        for repeat in by_repeat(succeeded)
        for latency in (speed.ttft_ms, speed.e2e_ms)
    ):
        broke = "queue"
    errors = Counter(sample.error for sample in samples if sample.error)
    throughput = cell.metrics.get("output_tok_s")
    cost = cell.metrics.get(COST)
    spans_ns = (max(s.end_ns for s in part) - min(s.start_ns for s in part) for part in repeats)
    return LoadOutcome(
        requests=len(samples),
        within=within,
        broke=broke,
        is_fault=broke == "errors" and not _fails_only_when_full(cell, samples),
        error=errors.most_common(1)[0][0] if errors else None,
        error_codes=frozenset(sample.error_code for sample in samples if sample.error_code),
        admitted=(cell.params.concurrency or 1) - shut_out if shut_out else None,
        p95_ms=_p95(succeeded),
        output_tok_s=throughput.mean if throughput else None,
        cost=cost.mean if cost else None,
        client_overload=_client_overload(cell, succeeded),
        repeat_s=statistics.fmean(spans_ns) / SECOND,
    )
