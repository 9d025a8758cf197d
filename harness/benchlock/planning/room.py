"""What would not fit is known before the run: in a bundle, a result, memory or the open files."""

import logging
from collections.abc import Iterator

from benchlock.base import allowances, limits, system
from benchlock.base.allowances import Allowance
from benchlock.base.errors import BadInputError
from benchlock.base.units import MIB, size_text
from benchlock.manifest.params import describe, streams_of
from benchlock.planning.forecast import Forecast
from benchlock.planning.pending_plan import PendingPlan

log = logging.getLogger(__name__)
# What the smallest run takes. `ulimit -v` also counts what its threads only reserve.
OWN_MEMORY, OWN_ADDRESSES = 80 * MIB, 250 * MIB
_SMALLER = "Lower requests, repeats or launches, or split the run with --only"


def check_bundle(pending: PendingPlan) -> None:
    cells, is_paired = pending.runnable, bool(pending.ab_plan)
    if excess := _past_a_bundle(Forecast.of(cells, is_paired)):
        raise BadInputError(f"--key: {excess}. {_SMALLER}, or drop --key.")
    if excess := _past_a_bundle(Forecast.of(cells, is_paired, at_most=True)):
        log.warning("--key: if all further launches are needed, %s. %s.", excess, _SMALLER)


def _past_a_bundle(forecast: Forecast) -> str | None:
    if forecast.files > limits.BUNDLE_MEMBERS:
        return (
            f"{forecast.launches:,} launches would make a bundle of about {forecast.files:,} "
            f"files, past the limit of {limits.BUNDLE_MEMBERS:,}"
        )
    if forecast.bundle_bytes > limits.BUNDLE_BYTES:
        return (
            f"{forecast.samples:,} samples would make a bundle of about "
            f"{size_text(forecast.bundle_bytes)}, past the limit of "
            f"{size_text(limits.BUNDLE_BYTES)}"
        )
    return None


def shortfalls(pending: PendingPlan, is_child: bool) -> Iterator[str]:
    """A harness that is no child of this process learns of its open files at each launch.

    Wherever it runs, this process will hold its result.
    """
    widest = max(pending.runnable, key=streams_of, default=None)
    if is_child and widest and (lack := allowances.lack_of_files(streams_of(widest))):
        yield f"{describe(widest)}: {lack}."
    forecast = Forecast.of(pending.runnable, bool(pending.ab_plan))
    installed = Allowance(system.memory_bytes(), "this machine")
    for limit in sorted([*allowances.memory(), installed]):
        need = forecast.memory + (OWN_ADDRESSES if limit.counts_reserved else OWN_MEMORY)
        if need > limit.size:
            yield (
                f"{forecast.samples:,} samples and the requests under way would take about "
                f"{size_text(need)} of memory, and the limit of {limit.name} is "
                f"{size_text(limit.size)}. {_SMALLER}, or give it more memory."
            )
            break
    if forecast.result_bytes > limits.JSON_BYTES:
        yield (
            f"{forecast.samples:,} samples would make a result of about "
            f"{size_text(forecast.result_bytes)}, past the limit of "
            f"{size_text(limits.JSON_BYTES)}. {_SMALLER}."
        )
