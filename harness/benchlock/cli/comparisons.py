"""The commands that compare: `ab`, `reproduce` and `compare`."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from benchlock.base.errors import NOT_GOOD, BadInputError
from benchlock.cli import bundles, groups, options

if TYPE_CHECKING:
    from benchlock.run.request import Request

_SIDE = "REF, git:REF, git:URL#REF, image:NAME, dir:PATH or set:KEY=VALUE."

Architecture = Annotated[
    str | None, Option(metavar="NAME", help="Such as 61. Default: the card's.")
]
HostCompiler = Annotated[
    str | None, Option(metavar="PROGRAM", help="For nvcc, such as g++-12. It runs natively.")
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


def _checked_percent(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 100:
        raise BadInputError(f"{value:g} is no percentage here. Give one from 0 to under 100.")
    return value


def _percent(about: str) -> object:
    return Option(metavar="PERCENT", callback=_checked_percent, help=about)


# In this command --base names a side, so the base image is spelled only --base-image.
@groups.taking("request", groups.choosing, base_image=groups.BaseImage)
def ab(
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
    margin: Annotated[float, _percent("An interval within it is unchanged.")] = 1,
    fail_on_regression: Annotated[
        float | None, _percent("Exit with 1 unless every test is shown to lose no more.")
    ] = None,
    architecture: Architecture = None,
    host_compiler: HostCompiler = None,
    cmake: Cmake = None,
    share_source: ShareSource = False,
    request: "Request",
) -> None:
    """Run two builds or settings in alternating pairs, and say which is faster."""
    from benchlock.builds.llama_build import Toolchain
    from benchlock.run import pipeline
    from benchlock.run.ab import AbDesign

    toolchain = Toolchain(architecture, host_compiler, tuple(cmake or ()))
    design = AbDesign(base, head, repo, pairs, margin, toolchain, share_source, fail_on_regression)
    raise Exit(pipeline.run(request, design))


@groups.taking("request", groups.running)
def reproduce(
    bundle: bundles.Bundle,
    *,
    signers: bundles.Signers = None,
    name: bundles.Name = None,
    tolerance: Annotated[float, _percent("How near counts as reproduced.")] = 5,
    budget: Annotated[
        str, Option(metavar="TIME", help="For launches that are added to decide a test, or 0.")
    ] = "5m",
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
    request: "Request",
) -> None:
    """Verify a bundle, get its engines and weights, run its tests here, and give verdicts."""
    from benchlock.run import pipeline
    from benchlock.run.reproduction import ReproductionDesign

    if not tolerance:
        raise BadInputError("--tolerance 0: no two runs agree exactly. Give more.")
    seconds = 0 if re.fullmatch(r"0+ ?[hms]?", budget.strip()) else options.seconds_of(budget)
    design = ReproductionDesign(bundle, signers, name, tolerance, trust, repo, seconds)
    raise Exit(pipeline.run(replace(request, settings=settings or (), search=search or ()), design))


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Run folders or bundles.")],
    format_: Annotated[Literal["table", "md"], Option("--format")] = "table",
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """Compare runs that were made apart, each with the first."""
    from benchlock.analysis.compare import matching
    from benchlock.bundle.results import load
    from benchlock.report.text import formats

    if len(runs) < 2:
        raise BadInputError("One run has nothing to be compared with. Name a second.")
    base, *others = map(load, runs)
    found = [matching.compare(base, each) for each in others]
    if as_json:
        print(json.dumps({"comparisons": [each.model_dump() for each in found]}, indent=1))
    else:
        sys.stdout.write(formats.comparisons(base, others, found, format_))
    compared = all(any(match.ratios for match in each.cells) for each in found)
    raise Exit(0 if compared else NOT_GOOD)
