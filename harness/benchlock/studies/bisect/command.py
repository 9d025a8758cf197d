"""The options of `benchlock bisect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from benchlock.cli import comparisons, options, run

if TYPE_CHECKING:
    from benchlock.run.request import Request


@options.taking("request", options.choosing)
def command(
    *,
    repo: Annotated[Path, Option(metavar="DIR", help="The checkout. It is only read.")] = Path(),
    good: Annotated[str, Option(metavar="REF", help="A commit from before the change.")],
    bad: Annotated[str, Option(metavar="REF", help="A commit from after it.")] = "HEAD",
    budget: run.Budget = None,
    architecture: comparisons.Architecture = None,
    host_compiler: comparisons.HostCompiler = None,
    cmake: comparisons.Cmake = None,
    share_source: comparisons.ShareSource = False,
    request: "Request",
) -> None:
    """Find the commit that made an engine slower, or faster."""
    from benchlock.builds.compiling import Toolchain
    from benchlock.studies.bisect.rounds import BisectOptions

    toolchain = Toolchain(architecture, host_compiler, tuple(cmake or ()))
    run.study(request, BisectOptions(repo, good, bad, toolchain, share_source).rounds, budget)
