"""The options of `benchlock tune`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from benchlock.cli import options, run

if TYPE_CHECKING:
    from benchlock.run.request import Request


@options.with_group("request", options.measuring_options)
def command(
    *,
    goal: Annotated[
        str | None, Option(metavar="METRIC", help="decode, prefill or request. Default: decode.")
    ] = None,
    budget: run.Budget = "20m",
    max_kld: Annotated[
        float | None,
        Option(
            metavar="X",
            min=0,
            max=100,
            help="Also try quantized KV caches whose KL divergence is at most this.",
        ),
    ] = None,
    request: "Request",
) -> None:
    """Find the fastest settings, and measure them again against the engine's defaults."""
    from benchlock.studies.tune.rounds import tune_rounds

    run.study(request, partial(tune_rounds, goal=goal, max_kld=max_kld), budget)
