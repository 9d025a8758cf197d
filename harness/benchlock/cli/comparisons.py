"""The commands that hold one thing against another."""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from benchlock.cli import bundles, options
from benchlock.cli.run import carry_out
from benchlock.spec.errors import NOT_GOOD, BadInputError

log = logging.getLogger(__name__)
_SIDE = "REF, git:REF, git:URL#REF, image:NAME, dir:PATH or set:KEY=VALUE."


def _percent(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 100:
        raise BadInputError(f"{value:g} is no percentage here. Give one from 0 to under 100.")
    return value


def ab(
    manifest: options.ManifestName,
    *,
    base: Annotated[str | None, Option(metavar="SIDE", help=f"{_SIDE} Default: HEAD~1.")] = None,
    head: Annotated[
        str | None, Option(metavar="SIDE", help="Default: HEAD, with uncommitted work.")
    ] = None,
    repo: Annotated[str, Option(metavar="DIR|URL", help="The llama.cpp that refs are of.")] = ".",
    pairs: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1000, help="Default: the manifest's launches, else 6."),
    ] = None,
    margin: Annotated[
        float,
        Option(metavar="PERCENT", callback=_percent, help="An interval within it is unchanged."),
    ] = 1,
    fail_on_regression: Annotated[
        float | None,
        Option(
            metavar="PERCENT", callback=_percent, help="Exit with 1 if a cell is slower by more."
        ),
    ] = None,
    architecture: Annotated[
        str | None, Option(metavar="NAME", help="Such as 61. Default: the card's.")
    ] = None,
    host_compiler: Annotated[
        str | None, Option(metavar="PROGRAM", help="For nvcc, such as g++-12. It runs natively.")
    ] = None,
    cmake: Annotated[
        list[str] | None, Option(metavar="-DNAME=VALUE", help="A CMake option for both sides.")
    ] = None,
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
    base_image: options.BaseImage = None,
    build_args: options.BuildArgs = None,
    ca_bundle: options.CaBundle = None,
    build_network: options.BuildNetwork = None,
    _verbose: options.Verbose = False,
) -> None:
    """Run two builds or settings in alternating pairs, and say which is faster."""
    from benchlock.jobs import ab as job
    from benchlock.jobs.draft import Request
    from benchlock.jobs.sides import Toolchain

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
        build=options.build_options(base_image, build_args, ca_bundle, build_network),
    )
    toolchain = Toolchain(architecture, host_compiler, tuple(cmake or ()))
    asked = job.Asked(base, head, repo, pairs, margin, toolchain)
    if not (result := carry_out(job.prepare(request, asked), dry_run, as_json)):
        return
    slower = [] if fail_on_regression is None else job.regressions(result, fail_on_regression)
    if slower:
        log.info("Slower by more than %g%%: %d of the cells.", fail_on_regression, len(slower))
    raise Exit(0 if result.good and not slower else NOT_GOOD)


def reproduce(
    bundle: bundles.Bundle,
    *,
    signers: bundles.Signers = None,
    name: bundles.Name = None,
    tolerance: Annotated[
        float, Option(metavar="PERCENT", callback=_percent, help="How near counts as reproduced.")
    ] = 5,
    trust: Annotated[
        bool, Option("--trust", help="Run the commands and recipes that it brings.")
    ] = False,
    search: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Look here for the weights, by hash.")
    ] = None,
    repo: Annotated[
        Path | None, Option(metavar="DIR", help="A llama.cpp that has an A/B's commits.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="launches, or engines.NAME.KEY."),
    ] = None,
    gpu: options.Gpus = None,
    image: options.Image = None,
    runtime: options.Runtime = "auto",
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
    """Verify a bundle, rebuild its stack, run its plan here, and give a verdict for each cell."""
    from benchlock.jobs import reproduce as job
    from benchlock.jobs.draft import Request

    if not tolerance:
        raise BadInputError("--tolerance 0: no two runs agree exactly. Give more.")
    request = Request(
        gpus=gpu or (),
        image=image,
        runtime=runtime,
        settings=settings or (),
        only=only or (),
        out=out,
        models_dir=models_dir,
        search=search or (),
        resume=resume,
        key=key,
        build=options.build_options(base, build_args, ca_bundle, build_network),
    )
    ready, trusted = job.prepare(request, job.Asked(bundle, signers, name, tolerance, trust, repo))
    if result := carry_out(ready, dry_run, as_json):
        if not trusted:
            log.info("The bundle's signer is not trusted, so the exit code is 1.")
        raise Exit(0 if result.good and trusted else NOT_GOOD)


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Run folders or bundles.")],
    format_: Annotated[Literal["table", "md"], Option("--format")] = "table",
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """Compare runs that were made apart, each with the first."""
    from benchlock.jobs import compare as job
    from benchlock.report import formats

    results, found = job.compare(runs)
    if as_json:
        print(json.dumps({"comparisons": [each.model_dump() for each in found]}, indent=1))
    else:
        sys.stdout.write(formats.comparisons(results, found, format_))
    compared = all(any(match.ratios for match in each.cells) for each in found)
    raise Exit(0 if compared else NOT_GOOD)
