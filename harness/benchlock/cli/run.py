"""`benchlock run`, and the end that it shares with `ab` and `reproduce`."""

import json
import logging
import sys
from typing import TYPE_CHECKING

from typer import Exit

from benchlock.cli import options
from benchlock.spec.errors import NOT_GOOD

if TYPE_CHECKING:
    from benchlock.jobs.run import Job
    from benchlock.spec.result import Result

log = logging.getLogger(__name__)


def run(
    manifest: options.ManifestName,
    *,
    hardware: options.Hardware = None,
    gpu: options.Gpus = None,
    image: options.Image = None,
    runtime: options.Runtime = "auto",
    settings: options.Settings = None,
    model: options.Model = None,
    only: options.Only = None,
    out: options.Out = None,
    models_dir: options.ModelsDir = None,
    dry_run: options.DryRun = False,
    resume: options.Resume = False,
    key: options.Key = None,
    as_json: options.Json = False,
    base: options.Base = None,
    build_args: options.BuildArgs = None,
    ca_bundle: options.CaBundle = None,
    build_network: options.BuildNetwork = None,
    _verbose: options.Verbose = False,
) -> None:
    """Run a manifest and collect its validated result."""
    from benchlock.jobs import run as job
    from benchlock.jobs.draft import Request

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
    if result := carry_out(job.prepare(request), dry_run, as_json):
        raise Exit(0 if result.good else NOT_GOOD)


def carry_out(ready: "Job", dry_run: bool, as_json: bool) -> "Result | None":
    from benchlock.jobs import bundles
    from benchlock.jobs import run as job
    from benchlock.report import formats

    if dry_run:
        sys.stdout.write(_dry_run(ready, as_json))
        return None
    try:
        result = job.run(ready)
    except KeyboardInterrupt:
        if ready.folder.plan_file.exists():
            log.info("The finished launches are in %s. Add --resume to go on.", ready.folder.path)
        raise
    sys.stdout.write(formats.FORMATS["json" if as_json else "table"](result))
    sys.stdout.flush()
    log.info("The result is in %s", ready.folder.result_file)
    bundle = None
    if key := ready.request.key:
        bundle = bundles.sign(ready.folder.path, key, None, anew=ready.request.resume)
        log.info("The signed bundle is %s", bundle)
    if advice := job.gpu_advice(result):
        log.info("%s", advice)
    if any(cell.status == "failed" for cell in result.cells):
        log.info("Next: mend the cause, and repeat the command with --resume.")
    elif bundle:
        options.suggest("publish", bundle)
    elif result.kind == "ab":
        options.suggest("show", ready.folder.path, "--format", "md")
    else:
        options.suggest("report", ready.folder.path, "--out", "report.html")
    return result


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
