"""`benchlock run`."""

import json
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from benchlock.cli import options
from benchlock.spec.errors import NOT_GOOD

if TYPE_CHECKING:
    from benchlock.jobs.run import Job

log = logging.getLogger(__name__)


def run(
    manifest: Annotated[
        str,
        Argument(
            metavar="MANIFEST",
            envvar="BENCHLOCK_MANIFEST",
            help="A file, or a ready one such as quick or standard.",
        ),
    ],
    *,
    hardware: Annotated[
        str | None,
        Option(metavar="NAME", help="A card, cpu, or gpu for any card. Default: detected."),
    ] = None,
    gpu: Annotated[
        list[str] | None, Option(metavar="INDEX|UUID", help="Which cards: one, a list, or all.")
    ] = None,
    image: Annotated[
        str | None, Option(metavar="NAME", help="One of images/, or a built Docker image.")
    ] = None,
    runtime: Annotated[
        Literal["auto", "docker", "native"], Option(help="auto is Docker where one answers.")
    ] = "auto",
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change the manifest for this run."),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="PATH|TAG", help="Run this model only; hf:OWNER/NAME:QUANT works too."),
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE[,VALUE]", help="Keep just these cells.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The run folder. Default: a new one in results/runs."),
    ] = None,
    models_dir: options.ModelsDir = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the cells, downloads and builds, and stop.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Finish the run in --out, or the latest one.")
    ] = False,
    key: Annotated[Path | None, Option(metavar="SSH_KEY", help=options.KEY_HELP)] = None,
    as_json: options.Json = False,
    base: options.Base = None,
    build_args: options.BuildArgs = None,
    ca_bundle: options.CaBundle = None,
    build_network: options.BuildNetwork = None,
    _verbose: options.Verbose = False,
) -> None:
    """Run a manifest and collect its validated result."""
    from benchlock.jobs import bundles
    from benchlock.jobs import run as job
    from benchlock.jobs.draft import Request
    from benchlock.report import formats

    request = Request(
        manifest=manifest,
        hardware=hardware,
        gpus=gpu or (),
        image=image,
        runtime=runtime,
        settings=settings or (),
        model=model,
        only=only or (),
        out=out,
        models_dir=models_dir,
        resume=resume,
        key=key,
        build=options.build_options(base, build_args, ca_bundle, build_network),
    )
    ready = job.prepare(request)
    if dry_run:
        sys.stdout.write(_dry_run(ready, as_json))
        return
    try:
        result = job.run(ready)
    except KeyboardInterrupt:
        if ready.folder.plan_file.exists():
            log.info("The finished launches are in %s. Add --resume to go on.", ready.folder.path)
        raise
    sys.stdout.write(formats.FORMATS["json" if as_json else "table"](result))
    sys.stdout.flush()
    log.info("The result is in %s", ready.folder.result_file)
    if key:
        log.info("The signed bundle is %s", bundles.sign(ready.folder.path, key, None, anew=resume))
    if advice := job.gpu_advice(result):
        log.info("%s", advice)
    raise Exit(0 if result.good else NOT_GOOD)


def _dry_run(job: "Job", as_json: bool) -> str:
    from benchlock.report import formats

    draft, runtime = job.draft, "docker" if job.docker else "native"
    if not as_json:
        target = draft.target
        heading = (
            f"{draft.manifest.name} on {target.hardware.title}, {runtime}, {target.image} image"
        )
        return formats.dry_run(heading, draft.cells, job.pending())
    content = {
        "hardware": draft.target.hardware.name,
        "image": draft.target.image,
        "runtime": runtime,
        "cells": [cell.model_dump(mode="json") for cell in draft.cells],
        "work": [each.model_dump() for each in job.pending()],
    }
    return json.dumps(content, indent=1) + "\n"
