"""The options of `benchlock bisect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from benchlock.cli import options, run

if TYPE_CHECKING:
    from benchlock.run.request import Request


@options.with_group("request", options.measuring_options)
def command(
    *,
    repo: Annotated[Path, Option(metavar="DIR", help="The checkout. It is only read.")] = Path(),
    good: Annotated[str, Option(metavar="REF", help="A commit from before the change.")],
    bad: Annotated[str, Option(metavar="REF", help="A commit from after it.")] = "HEAD",
    budget: run.Budget = None,
    architecture: run.Architecture = None,
    host_compiler: run.HostCompiler = None,
    cmake: run.Cmake = None,
    share_source: run.ShareSource = False,
    request: "Request",
) -> None:
    """Find the commit that made an engine slower, or faster."""
    from benchlock.builds.compiling import Toolchain
    from benchlock.studies.bisect.rounds import BisectOptions

    toolchain = Toolchain(architecture, host_compiler, tuple(cmake or ()))
    run.study(request, BisectOptions(repo, good, bad, toolchain, share_source).rounds, budget)
