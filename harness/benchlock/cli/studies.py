"""The commands that run a study: `tune`, `capacity` and `bisect`."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option

from benchlock.base.errors import NOT_GOOD, BadInputError
from benchlock.cli import comparisons, groups, options

if TYPE_CHECKING:
    from benchlock.jobs.studies.study import StudyJob

log = logging.getLogger(__name__)
_BUDGET = "The time for measuring, such as 90s, 20m or 1h30m. Downloads and builds do not count."


@groups.taking("how", groups.choosing)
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
    how: groups.Running,
) -> None:
    """Find the fastest settings, and measure them again against the engine's defaults."""
    from benchlock.jobs.studies import tune as job

    seconds = options.seconds_of(budget)
    _run(job.study_job(how.request, goal, max_kld), how, seconds)


@groups.taking("how", groups.choosing)
def capacity(
    *,
    by: Annotated[
        Literal["concurrency", "rate"], Option(help="Streams that start together, or requests/s.")
    ] = "concurrency",
    budget: Annotated[str | None, Option(metavar="TIME", help=_BUDGET)] = None,
    how: groups.Running,
) -> None:
    """Find the highest load at which 95% of requests meet the manifest's limits."""
    from benchlock.jobs.studies import capacity as job

    seconds = options.seconds_of(budget) if budget else None
    _run(job.study_job(how.request, by), how, seconds)


@groups.taking("how", groups.choosing)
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
    how: groups.Running,
) -> None:
    """Find the commit that made an engine slower, or faster."""
    from benchlock.jobs.studies import bisect as job
    from benchlock.planning.sides import Toolchain

    seconds = options.seconds_of(budget) if budget else None
    toolchain = Toolchain(architecture, host_compiler, tuple(cmake or ()))
    asked = job.Asked(repo, good, bad, toolchain, share_source)
    _run(job.inquiry(how.request, asked), how, seconds)


def _run(job: "StudyJob", how: groups.Running, budget_s: float | None) -> None:
    from benchlock.jobs import bundles
    from benchlock.jobs.studies.study import run_study
    from benchlock.report.text import formats

    if how.allocations[1:]:
        raise BadInputError("A study runs on one GPU. Give one --gres.")
    if how.request.dry_run:
        log.info("This is the first round. Each later one depends on those before it.")
        preview = job.first_job(how.request).preview()
        text = preview.model_dump_json(indent=1) + "\n" if how.as_json else formats.dry_run(preview)
        sys.stdout.write(text)
        return
    whole, folder = run_study(job, how.request, budget_s)
    print(formats.study(whole, "json" if how.as_json else "table"), end="", flush=True)
    if key := how.request.key:
        log.info("The signed bundle is %s", bundles.sign(folder, key, None, how.request.resume))
    options.suggest("report", folder, "--out", "report.html")
    if whole.study.status != "answered":
        raise Exit(NOT_GOOD)
