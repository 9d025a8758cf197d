"""The commands that measure: `run`, `ab`, `reproduce`, and the part that all studies share."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from benchlock.base.errors import BadInputError
from benchlock.cli import bundles, options

if TYPE_CHECKING:
    from benchlock.run.request import Request
    from benchlock.run.study import MakeRounds

_SIDE = "REF, git:REF, git:URL#REF, image:NAME, dir:PATH or set:KEY=VALUE."

Architecture = Annotated[
    str | None,
    Option(metavar="NAME", help="The GPU architecture, such as 61. Default: the card's."),
]
HostCompiler = Annotated[
    str | None,
    Option(metavar="PROGRAM", help="nvcc's C++ compiler, such as g++-12. Builds natively."),
]
Cmake = Annotated[
    list[str] | None, Option(metavar="-DNAME=VALUE", help="A CMake option for every build.")
]
ShareSource = Annotated[
    bool,
    Option(
        "--share-source",
        help="Store unpushed and uncommitted changes, and commit subjects, for others to see.",
    ),
]
_BUDGET = "The time for measuring, such as 90s, 20m or 1h30m. Downloads and builds do not count."
Budget = Annotated[str | None, Option(metavar="TIME", help=_BUDGET)]


@options.with_group("request", options.measuring_options)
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


# In this command --base names a side, so the base image is spelled only --base-image.
@options.with_group("request", options.measuring_options, base_image=options.BaseImage)
def ab(
    *,
    base: Annotated[str | None, Option(metavar="SIDE", help=f"{_SIDE} Default: HEAD~1.")] = None,
    head: Annotated[
        str | None, Option(metavar="SIDE", help="Default: HEAD, with uncommitted work.")
    ] = None,
    repo: Annotated[
        str, Option(metavar="DIR|URL", help="The llama.cpp repository that the sides are in.")
    ] = ".",
    pairs: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1000, help="Default: the manifest's launches, else 6."),
    ] = None,
    margin: Annotated[float, options.percentage("A change within this margin counts as none.")] = 1,
    fail_on_regression: options.FailOnRegression = None,
    architecture: Architecture = None,
    host_compiler: HostCompiler = None,
    cmake: Cmake = None,
    share_source: ShareSource = False,
    request: "Request",
) -> None:
    """Run two builds or settings in alternating pairs, and say which is faster."""
    from benchlock.builds.compiling import Toolchain
    from benchlock.run import pipeline
    from benchlock.run.ab import AbDesign

    toolchain = Toolchain(architecture, host_compiler, tuple(cmake or ()))
    design = AbDesign(base, head, repo, pairs, margin, toolchain, share_source, fail_on_regression)
    raise Exit(pipeline.run(request, design))


@options.with_group("request", options.run_options)
def reproduce(
    bundle: bundles.Bundle,
    *,
    signers: bundles.Signers = None,
    name: bundles.Name = None,
    tolerance: Annotated[
        float | None,
        options.percentage(
            "How near counts as reproduced. Default: what the bundle claims, from 5 to 25."
        ),
    ] = None,
    budget: Annotated[
        str, Option(metavar="TIME", help="The time for extra launches of undecided tests, or 0.")
    ] = "5m",
    trust: Annotated[
        bool, Option("--trust", help="Run the bundle's own commands and recipes.")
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
    request: "Request",
) -> None:
    """Verify a bundle, get its engines and weights, run its tests here, and give verdicts."""
    from benchlock.run import pipeline
    from benchlock.run.reproduction import ReproductionDesign

    if tolerance == 0:
        raise BadInputError("No two runs agree exactly. Give a --tolerance above 0.")
    seconds = 0 if re.fullmatch(r"0+ ?[hms]?", budget.strip()) else options.seconds_of(budget)
    design = ReproductionDesign(bundle, signers, name, tolerance, trust, repo, seconds)
    raise Exit(pipeline.run(replace(request, settings=settings or (), search=search or ()), design))


def study(request: "Request", make_rounds: "MakeRounds", budget: str | None) -> NoReturn:
    """Run a study, and end the command with its exit code."""
    from benchlock.run.study import run_study

    raise Exit(
        run_study(request, make_rounds, None if budget is None else options.seconds_of(budget))
    )
