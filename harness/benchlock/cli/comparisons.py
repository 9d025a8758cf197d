"""The commands that compare: `ab`, `reproduce`, `compare` and `history`."""

import json
import logging
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from benchlock.base.errors import NOT_GOOD, BadInputError
from benchlock.base.spelling import fixed_word
from benchlock.cli import bundles, options

if TYPE_CHECKING:
    from benchlock.run.request import Request

log = logging.getLogger(__name__)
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


def _checked_percent(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 100:
        raise BadInputError(f"{value:g} is out of range. Give a percentage from 0 to under 100.")
    return value


def _percent(about: str) -> object:
    return Option(metavar="PERCENT", callback=_checked_percent, help=about)


FailOnRegression = Annotated[
    float | None, _percent("Exit with 1 unless every test is shown to lose at most this.")
]


# In this command --base names a side, so the base image is spelled only --base-image.
@options.taking("request", options.choosing, base_image=options.BaseImage)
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
    margin: Annotated[float, _percent("A change within this margin counts as none.")] = 1,
    fail_on_regression: FailOnRegression = None,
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


@options.taking("request", options.run_options)
def reproduce(
    bundle: bundles.Bundle,
    *,
    signers: bundles.Signers = None,
    name: bundles.Name = None,
    tolerance: Annotated[
        float | None,
        _percent("How near counts as reproduced. Default: what the bundle claims, from 5 to 25."),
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


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Run folders or bundles.")],
    fail_on_regression: FailOnRegression = None,
    format_: Annotated[Literal["table", "md"], Option("--format")] = "table",
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """Compare runs that were made apart, each with the first, and say which is faster."""
    from benchlock.analysis.compare import matching
    from benchlock.bundle.results import load
    from benchlock.report import formats
    from benchlock.report.changes import regressions, verdict

    if len(runs) < 2:
        raise BadInputError("One run has nothing to be compared with. Name a second.")
    base, *heads = map(load, runs)
    pairs = [matching.compare(base, head) for head in heads]
    if as_json:
        data = [pair.model_dump() | {"verdict": verdict(pair)[0]} for pair in pairs]
        print(json.dumps({"comparisons": data}, indent=1), flush=True)
    else:
        print(formats.comparisons(base, heads, pairs, format_), end="", flush=True)
    is_good = all(any(match.ratios for match in pair.cells) for pair in pairs)
    if fail_on_regression is not None:
        for path, head, pair in zip(runs[1:], heads, pairs, strict=True):
            for reason in regressions(base, head, pair, fail_on_regression):
                log.warning("%s fails --fail-on-regression: %s", path, reason)
                is_good = False
    raise Exit(0 if is_good else NOT_GOOD)


def history(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[WORD...]", help="Parts of a machine, model, engine, test or label."),
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="Such as ttft_ms. Default: each test's main rate.")
    ] = None,
    add: Annotated[
        list[Path] | None, Option(metavar="DIR", help="First add the runs in this folder.")
    ] = None,
    whole: Annotated[bool, Option("--all", help="List every test and every run.")] = False,
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """List your past runs of each test, and say when its speed changed."""
    from benchlock.history.recording import with_folders
    from benchlock.history.series import series_of
    from benchlock.report import rendering
    from benchlock.report.history import sheets

    runs = with_folders(add or ())
    kept = {name for run in runs for test in run.tests for name in test.launch_means}
    if metric and kept and (metric := fixed_word(metric, kept)) not in kept:
        raise BadInputError(f"--metric {metric}: history has {', '.join(sorted(kept))}.")
    everything = series_of(runs, metric)
    chosen = [series for series in everything if all(map(series.mentions, words or ()))]
    if as_json:
        print(json.dumps({"series": [series.as_json() for series in chosen]}))
    elif chosen:
        sys.stdout.write("\n".join(map(rendering.for_terminal, sheets(chosen, whole))))
    elif everything:
        print(f"No past test matches {' and '.join(words or ())}. Leave out a word to list more.")
    else:
        print("There are no past runs yet. To add those in a folder, use --add DIR.")
