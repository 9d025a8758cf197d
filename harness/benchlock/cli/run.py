"""The `run` command, and the part of it that the commands of all studies share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from benchlock.base.errors import BadInputError
from benchlock.cli import options

if TYPE_CHECKING:
    from benchlock.run.request import Request
    from benchlock.run.study import MakeRounds


@options.taking("request", options.choosing)
def run(
    *,
    request: "Request",
    fleet: Annotated[Path | None, Option(metavar="FILE", help="A file of hosts.")] = None,
) -> None:
    """Measure models, a server or a manifest, and check the figures."""
    from benchlock.manifest.fleet import members
    from benchlock.run import pipeline
    from benchlock.run.design import Design

    hosts = request.hosts
    if not hosts and not fleet and (default := os.environ.get("BENCHLOCK_FLEET")):
        fleet = Path(default)
        if not fleet.expanduser().exists():
            raise BadInputError(f"There is no {fleet}. Write it (docs/fleets.md), or pass --host.")
    if hosts or fleet or request.allocations[1:]:
        from benchlock.run.fleet import run_fleet

        raise Exit(run_fleet(request, members(hosts, fleet, request.allocations)))
    raise Exit(pipeline.run(request, Design()))


_BUDGET = "The time for measuring, such as 90s, 20m or 1h30m. Downloads and builds do not count."
Budget = Annotated[str | None, Option(metavar="TIME", help=_BUDGET)]


def study(request: "Request", make_rounds: "MakeRounds", budget: str | None) -> NoReturn:
    """Run a study, and end the command with its exit code."""
    from benchlock.run.study import run_study

    raise Exit(
        run_study(request, make_rounds, None if budget is None else options.seconds_of(budget))
    )
