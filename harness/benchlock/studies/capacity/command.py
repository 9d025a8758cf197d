"""The options of `benchlock capacity`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from benchlock.cli import groups, studies

if TYPE_CHECKING:
    from benchlock.run.request import Request


@groups.taking("request", groups.choosing)
def command(
    *,
    by: Annotated[
        Literal["concurrency", "rate"], Option(help="Streams that start together, or requests/s.")
    ] = "concurrency",
    budget: studies.Budget = None,
    request: "Request",
) -> None:
    """Find the highest load at which 95% of requests meet the manifest's limits."""
    from benchlock.studies.capacity.rounds import capacity_rounds

    studies.run(request, partial(capacity_rounds, by=by), budget)
