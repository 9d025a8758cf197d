"""The commands that run a study: `tune`, `capacity` and `bisect`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option

from benchlock.cli import comparisons, groups, options

if TYPE_CHECKING:
    from benchlock.run.request import Request

_BUDGET = "The time for measuring, such as 90s, 20m or 1h30m. Downloads and builds do not count."


@groups.taking("request", groups.choosing)
def tune(
    *,
    goal: Annotated[
        str | None, Option(metavar="METRIC", help="decode, prefill or request. Default: decode.")
    ] = None,
    budget: Annotated[str, Option(metavar="TIME", help=_BUDGET)] = "20m",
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
    from benchlock.run.studies.study import run_study
    from benchlock.run.studies.tune import tune_rounds

    rounds = partial(tune_rounds, goal=goal, max_kld=max_kld)
    raise Exit(run_study(request, rounds, options.seconds_of(budget)))


@groups.taking("request", groups.choosing)
def capacity(
    *,
    by: Annotated[
        Literal["concurrency", "rate"], Option(help="Streams that start together, or requests/s.")
    ] = "concurrency",
    budget: Annotated[str | None, Option(metavar="TIME", help=_BUDGET)] = None,
    request: "Request",
) -> None:
    """Find the highest load at which 95% of requests meet the manifest's limits."""
    from benchlock.run.studies.capacity import capacity_rounds
    from benchlock.run.studies.study import run_study

    seconds = options.seconds_of(budget) if budget else None
    raise Exit(run_study(request, partial(capacity_rounds, by=by), seconds))


@groups.taking("request", groups.choosing)
def bisect(
    *,
    repo: Annotated[Path, Option(metavar="DIR", help="The checkout. It is only read.")] = Path(),
    good: Annotated[str, Option(metavar="REF", help="A commit from before the change.")],
    bad: Annotated[str, Option(metavar="REF", help="A commit from after it.")] = "HEAD",
    budget: Annotated[str | None, Option(metavar="TIME", help=_BUDGET)] = None,
    architecture: comparisons.Architecture = None,
    host_compiler: comparisons.HostCompiler = None,
    cmake: comparisons.Cmake = None,
    share_source: comparisons.ShareSource = False,
    request: "Request",
) -> None:
    """Find the commit that made an engine slower, or faster."""
    from benchlock.builds.llama_build import Toolchain
    from benchlock.run.studies.bisect import BisectOptions
    from benchlock.run.studies.study import run_study

    seconds = options.seconds_of(budget) if budget else None
    toolchain = Toolchain(architecture, host_compiler, tuple(cmake or ()))
    rounds = BisectOptions(repo, good, bad, toolchain, share_source).rounds
    raise Exit(run_study(request, rounds, seconds))
