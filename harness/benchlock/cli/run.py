"""The `run` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from benchlock.base.errors import BadInputError
from benchlock.cli import groups

if TYPE_CHECKING:
    from benchlock.run.request import Request


@groups.taking("request", groups.choosing)
def run(
    *,
    request: "Request",
    host: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]HOST", help="ssh://HOST, a Docker context, a server's URL, or local."
        ),
    ] = None,
    fleet: Annotated[Path | None, Option(metavar="FILE", help="A file of hosts.")] = None,
) -> None:
    """Run a manifest and collect its validated result."""
    from benchlock.manifest.fleet import members
    from benchlock.run import pipeline
    from benchlock.run.design import Design

    if not host and not fleet and (default := os.environ.get("BENCHLOCK_FLEET")):
        fleet = Path(default)
        if not fleet.expanduser().exists():
            raise BadInputError(f"There is no {fleet}. Write it (docs/fleets.md), or pass --host.")
    if host or fleet or request.allocations[1:]:
        from benchlock.run.fleet import run_fleet

        raise Exit(run_fleet(request, members(host or (), fleet, request.allocations)))
    raise Exit(pipeline.run(request, Design()))
