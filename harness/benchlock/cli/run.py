"""`benchlock run`, and the end that it shares with `ab` and `reproduce`."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from benchlock.base.errors import NOT_GOOD, BadInputError
from benchlock.cli import groups, options

if TYPE_CHECKING:
    from benchlock.jobs.batch import Prepare
    from benchlock.jobs.run import Job
    from benchlock.records.result import Result

log = logging.getLogger(__name__)


@groups.taking("how", groups.choosing)
def run(
    *,
    how: groups.Running,
    host: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]HOST", help="ssh://HOST, a Docker context, a server's URL, or local."
        ),
    ] = None,
    fleet: Annotated[Path | None, Option(metavar="FILE", help="A file of hosts.")] = None,
) -> None:
    """Run a manifest and collect its validated result."""
    from benchlock.jobs import run as job
    from benchlock.manifest.fleet import members

    if not host and not fleet and (default := os.environ.get("BENCHLOCK_FLEET")):
        fleet = Path(default)
        if not fleet.expanduser().exists():
            raise BadInputError(f"There is no {fleet}. Write it (docs/fleets.md), or pass --host.")
    if host or fleet or how.allocations[1:]:
        from benchlock.cli.fleet import run_fleet

        run_fleet(how, members(host or (), fleet, how.allocations))
    else:
        carry_out(job.prepare, how)


def carry_out(prepare: "Prepare", how: groups.Running) -> "Result | None":
    """Returns only from a dry run, or with a good result."""
    from benchlock.jobs import batch, bundles
    from benchlock.report.text import formats

    if how.allocations[1:]:
        raise BadInputError("Both sides of a comparison run on one card. Give one --gres.")
    job = batch.prepared(prepare, how.request)
    if how.request.dry_run:
        preview = job.preview()
        text = preview.model_dump_json(indent=1) + "\n" if how.as_json else formats.dry_run(preview)
        sys.stdout.write(text)
        return None
    try:
        result = batch.finished(prepare, job)
    except KeyboardInterrupt:
        if job.folder.plan_file.exists():
            log.info("The finished launches are in %s. Add --resume to go on.", job.folder.path)
        raise
    # Before the table, whose "Is this normal?" is to be the last word on the figures.
    if job.request.key:
        bundles.say_support(result)
    print(formats.FORMATS["json" if how.as_json else "table"](result), end="", flush=True)
    _close(job, result)
    if not job.trusted:
        log.info("The bundle's signer is not trusted, so the exit code is 1.")
    if not result.good or not job.trusted:
        raise Exit(NOT_GOOD)
    return result


def _close(job: "Job", result: "Result") -> None:
    from benchlock.jobs import bundles
    from benchlock.jobs.run import gpu_advice

    log.info("The result is in %s", job.folder.result_file)
    bundle = None
    if key := job.request.key:
        bundle = bundles.sign(job.folder.path, key, None, anew=job.request.resume, warn=False)
        log.info("The signed bundle is %s", bundle)
    if advice := gpu_advice(job, result):
        log.info("%s", advice)
    if any(cell.status == "failed" for cell in result.cells):
        log.info("Next: fix the cause, and repeat the command with --resume.")
    elif bundle:
        options.suggest("publish", bundle)
    elif result.kind == "ab":
        options.suggest("show", job.folder.path, "--format", "md")
    else:
        options.suggest("report", job.folder.path, "--out", "report.html")
