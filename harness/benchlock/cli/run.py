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
