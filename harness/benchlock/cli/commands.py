"""The commands that measure nothing. Each imports its code late, so that --help stays quick."""

import json
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from benchlock.base.errors import NOT_GOOD, BadInputError, suggest
from benchlock.base.spelling import fixed_word
from benchlock.base.units import count_text
from benchlock.cli import bundles, options

if TYPE_CHECKING:
    from benchlock.builds.stages import BuildOptions

log = logging.getLogger(__name__)


def _folder(about: str) -> object:
    return Option(metavar="DIR", help=about)


@options.with_group("how", options.image_options)
def build(
    image: options.ImageName,
    *,
    engine: options.Engines = None,
    how: "BuildOptions",
    _verbose: options.Verbose = False,
) -> None:
    """Build an image and print its tag."""
    from benchlock.builds import image as images

    print(images.build(image, engine or (), how))


@options.with_group("how", options.image_options)
def push(
    image: options.ImageName,
    repository: Annotated[str, Argument(metavar="REGISTRY/NAME")],
    *,
    engine: options.Engines = None,
    how: "BuildOptions",
    _verbose: options.Verbose = False,
) -> None:
    """Build an image, send it to a registry, and record its digest."""
    from benchlock.builds import image as images

    sys.stdout.write(images.push(image, repository, engine or (), how))


def lock(
    manifest: Annotated[str, Argument(metavar="MANIFEST")],
    models_dir: options.ModelsDir = None,
    _verbose: options.Verbose = False,
) -> None:
    """Write each model's revision and SHA-256 beside the manifest."""
    from benchlock.cache import models_folder
    from benchlock.models.model import write_lock
    from benchlock.run.read import open_manifest

    document = open_manifest(manifest)
    sys.stdout.write(write_lock(document, models_folder(models_dir)).text())
    log.info("Wrote %s", document.lock_path)


def validate(
    file: Annotated[str, Argument(metavar="FILE")], _verbose: options.Verbose = False
) -> None:
    """Check a manifest, a lock, a result or a bundle."""
    from benchlock.bundle.archive import is_bundle
    from benchlock.bundle.results import opened
    from benchlock.manifest import matrix
    from benchlock.manifest.model_source import Lock
    from benchlock.records.result import Result
    from benchlock.run.read import open_manifest

    path = Path(file).expanduser()
    if path.suffix.lower() == ".json" or path.is_dir() or is_bundle(path):
        stored = opened(path, strict=True)
        if isinstance(stored, Result):
            is_finished = path.is_file() or (path / "result.json").is_file()
            state = "a valid result" if is_finished else "an unfinished run"
            print(f"{file} is {state} with {count_text(len(stored.cells), 'test')}.")
        else:
            rounds = count_text(len(stored.results), "round")
            print(f"{file} is a valid study with {rounds}. Its status is {stored.study.status}.")
    elif path.suffix == ".lock" and path.is_file():
        print(f"{file} is a valid lock of {count_text(len(Lock.read(path).models), 'model')}.")
    else:
        document = open_manifest(file)
        Lock.read(document.lock_path)
        cells = matrix.expand(document.variant([]), matrix.MachineDefaults(device="gpu"))
        print(f"{file} is a valid manifest with {count_text(len(cells), 'test')}.")


_Format = Literal[
    "table",
    "md",
    "scoreboard",
    "csv",
    "requests",
    "json",
    "bencher",
    "github-benchmark",
    "localmaxxing",
    "llmfit",
]


def show(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders or bundles.")],
    format_: Annotated[
        _Format, Option("--format", help="requests is CSV with a row for each request.")
    ] = "table",
    test: Annotated[
        int | None, Option(metavar="N", min=1, help="The row to export for localmaxxing or llmfit.")
    ] = None,
    hf_id: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="The model's repository, for localmaxxing.")
    ] = None,
    _verbose: options.Verbose = False,
) -> None:
    """Print the results of runs or studies, or export them."""
    from benchlock.bundle.results import load, opened
    from benchlock.report import formats, submissions

    if len(runs) > 1 and format_ not in ("table", "md", "scoreboard", "csv", "requests"):
        raise BadInputError(f"--format {format_} holds one run. Name one, or use --format csv.")
    if format_ == "localmaxxing":
        sys.stdout.write(submissions.localmaxxing(load(runs[0]), test, hf_id))
    elif hf_id or (test and format_ != "llmfit"):
        raise BadInputError(f"{'--hf-id' if hf_id else '--test'} has no use in --format {format_}.")
    elif format_ == "llmfit":
        sys.stdout.write(submissions.llmfit(load(runs[0]), test))
    else:
        sys.stdout.write(formats.of_runs(list(map(opened, runs)), format_, runs))


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders or bundles.")],
    out: Annotated[Path, Option(metavar="FILE.html")] = Path("report.html"),
    charts: Annotated[Path | None, _folder("Also write each chart as SVG.")] = None,
    history: Annotated[
        bool, Option("--history", help="Also draw your other runs of these tests over time.")
    ] = False,
    signers: bundles.Signers = None,
    name: bundles.Name = None,
    _verbose: options.Verbose = False,
) -> None:
    """Write one HTML file that works offline, and print its path."""
    from benchlock.report.html.saving import write_report

    write_report(runs, out, charts, signers, name, history)
    print(out)


def site(
    results: Annotated[Path, _folder("The published bundles.")] = Path("results"),
    out: Annotated[Path, _folder("The site's folder. Your own files in it are kept.")] = Path(
        "site"
    ),
    signers: bundles.Signers = None,
    _verbose: options.Verbose = False,
) -> None:
    """Build a static leaderboard of the trusted bundles, and print its front page's path."""
    from benchlock.report.html.site import build

    log.info("The site has %s.", count_text(build(results, out, signers), "bundle"))
    print(out / "index.html")


def import_(
    file: Annotated[Path, Argument(metavar="FILE", help="A table, JSON, CSV, SQL or a notebook.")],
    out: Annotated[Path, _folder("The new run folder.")],
    hardware: Annotated[
        str | None, Option(metavar="NAME", help="The card, if the file does not say.")
    ] = None,
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """Make a run folder of what llama-bench, batched-bench or sweep-bench printed."""
    from benchlock.bundle.importers.result import import_file
    from benchlock.report.formats import FORMATS

    result = import_file(file, out, hardware)
    print(FORMATS["json" if as_json else "table"](result), end="", flush=True)
    suggest("compare", out, "YOUR_RUN")
    raise Exit(0 if result.good else NOT_GOOD)


def cache(
    free: Annotated[
        list[str] | None,
        Option(metavar="KIND|NAME|all", help="Kinds: models, tools, builds, images, stages."),
    ] = None,
    models_dir: options.ModelsDir = None,
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """Show what benchlock keeps on the disk, and free it."""
    from benchlock.cache import models_folder, root
    from benchlock.report import formats
    from benchlock.runtimes.stores import list_and_free

    kept, freed = list_and_free(free or (), models_folder(models_dir))
    if as_json:
        lists = {"kept": kept, "freed": freed}
        items = {key: [item.model_dump(mode="json") for item in lists[key]] for key in lists}
        print(json.dumps({"folder": str(root()), **items}, indent=1))
    else:
        sys.stdout.write(formats.cache(root(), kept, freed))


def estimate(
    model: Annotated[
        str, Argument(help="A GGUF, a folder, hf:OWNER/NAME[:QUANT] or an Ollama tag.")
    ],
    hardware: Annotated[
        str | None, Option(metavar="CARD", help="Any card, owned or not, or cpu. Default: yours.")
    ] = None,
    gpu: Annotated[
        list[str] | None, Option(metavar="N", help="Which of this machine's GPUs, or all.")
    ] = None,
    depth: Annotated[
        int, Option(metavar="N", min=0, max=1 << 24, help="Tokens already in the context.")
    ] = 0,
    models_dir: options.ModelsDir = None,
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """Say whether a model fits and how fast it will be, before a download."""
    from benchlock.cache import models_folder
    from benchlock.report import rendering
    from benchlock.report.expected import sheet_of
    from benchlock.run import estimate as work

    answer = work.estimate(model, hardware, gpu or (), depth, models_folder(models_dir))
    text = answer.model_dump_json(indent=1) if as_json else rendering.for_terminal(sheet_of(answer))
    print(text.rstrip())


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Run folders or bundles.")],
    fail_on_regression: options.FailOnRegression = None,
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
