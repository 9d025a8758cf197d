"""The options of `benchlock capacity`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from benchlock.cli import options, run

if TYPE_CHECKING:
    from benchlock.run.request import Request


@options.with_group("request", options.measuring_options)
def command(
    *,
    by: Annotated[
        Literal["concurrency", "rate"], Option(help="Streams that start together, or requests/s.")
    ] = "concurrency",
    budget: run.Budget = None,
    request: "Request",
) -> None:
    """Find the highest load at which 95% of requests meet the latency limits."""
    from benchlock.studies.capacity.rounds import capacity_rounds

    run.study(request, partial(capacity_rounds, by=by), budget)
