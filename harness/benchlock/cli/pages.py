"""The commands that write HTML."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from benchlock.cli import bundles, options

log = logging.getLogger(__name__)


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders or bundles.")],
    out: Annotated[Path, Option(metavar="FILE.html")] = Path("report.html"),
    charts: Annotated[
        Path | None, Option(metavar="DIR", help="Also write each chart as SVG.")
    ] = None,
    signers: bundles.Signers = None,
    name: bundles.Name = None,
    _verbose: options.Verbose = False,
) -> None:
    """Write one HTML file that works offline, and print its path."""
    from benchlock.jobs.report import write_report

    write_report(runs, out, charts, signers, name)
    print(out)


def site(
    results: Annotated[Path, Option(metavar="DIR", help="The published bundles.")] = Path(
        "results"
    ),
    out: Annotated[Path, Option(metavar="DIR", help="An earlier site there is replaced.")] = Path(
        "site"
    ),
    signers: bundles.Signers = None,
    _verbose: options.Verbose = False,
) -> None:
    """Build a static leaderboard of the trusted bundles, and print its front page's path."""
    from benchlock.jobs import site as job

    log.info("Bundles on the site: %d", job.build(results, out, signers))
    print(out / "index.html")
