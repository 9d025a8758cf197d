"""The options that several commands share, alone or in groups that each become one value."""

import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option

from benchlock.base.errors import BadInputError
from benchlock.records.registry import CONTAINERS, RUNTIME_CHOICES

if TYPE_CHECKING:
    from benchlock.builds.stages import BuildOptions
    from benchlock.run.request import Request

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)(h|m|s)(?:ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?"
KEY_HELP = "Sign with this private key, or the .pub of one in your agent."
Verbose = Annotated[bool, Option("--verbose", help="Show build output, and tracebacks.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Engines = Annotated[list[str] | None, Option(metavar="KIND", help="Default: llama.cpp and ollama.")]
ImageName = Annotated[str, Argument(metavar="IMAGE", help="One of images/, or a card.")]
ModelsDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        envvar="BENCHLOCK_MODELS_DIR",
        help="Where downloaded and converted models are kept.",
    ),
]


def seconds_of(text: str) -> float:
    plain = "".join(text.lower().split())
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, plain))
    if not re.fullmatch(f"(?:{_PART})+", plain) or not 0 < seconds < 1e9:
        raise BadInputError(
            f"--budget {text}: expected a time with its unit, such as 20m or 1h30m."
        )
    return seconds


def counts_of(key: str, texts: Iterable[str]) -> list[int]:
    """Return the whole numbers in the lists that an option was given. 4k means 4096."""
    counts = []
    for text in texts:
        items = text.strip("[]() ").replace(",", " ").split()
        # A leading zero, as in 1,024, shows that the comma was not meant to make a list.
        matches = [re.fullmatch(r"(?i)(0|[1-9]\d{0,8})(k?)", item) for item in items]
        if not items or not all(matches):
            raise BadInputError(
                f"--{key.replace('_', '-')} {text}: expected whole numbers with commas between "
                "them, such as 1,512,4k."
            )
        counts += [int(match[1]) * (1024 if match[2] else 1) for match in matches if match]
    return list(dict.fromkeys(counts))


Command = Callable[..., Any]
_BASE: dict[str, Any] = {
    "metavar": "IMAGE",
    "envvar": "BENCHLOCK_BASE",
    "help": "Build on this image, not the pinned one.",
}
BaseImage = Annotated[str | None, Option("--base-image", **_BASE)]
# Slurm is a scheduler, whose job then has a runtime on the node.
RuntimeName: Any = Literal[("auto", *RUNTIME_CHOICES, "slurm")]
ContainerName: Any = Literal[CONTAINERS]


def with_group(name: str, group: Command, **annotations: object) -> Callable[[Command], Command]:
    """Return a decorator that adds the options of the function `group` to a command.

    Typer has no groups of options, so this splices them into the command's signature in place of
    the parameter `name`. The command is called with that parameter set to what `group` returns.
    `annotations` replaces the declarations of single options.
    """
    added = [
        old.replace(kind=old.KEYWORD_ONLY, annotation=annotations.get(key, old.annotation))
        for key, old in inspect.signature(group).parameters.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> Any:
            value = group(**{option.name: values.pop(option.name) for option in added})
            return command(**values, **{name: value})

        declared = inspect.signature(command).parameters.values()
        merged = [new for old in declared for new in (added if old.name == name else [old])]
        call.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
        call.__annotations__ = {option.name: option.annotation for option in merged}
        return call

    return decorate


def _build_options(
    *,
    base_image: Annotated[str | None, Option("--base", "--base-image", **_BASE)] = None,
    build_args: Annotated[
        list[str] | None,
        Option("--build-arg", metavar="NAME=VALUE", help="Set one of the Dockerfile's arguments."),
    ] = None,
    ca_bundle: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            envvar="BENCHLOCK_CA_BUNDLE",
            help="Certificates that a build trusts. Default: $SSL_CERT_FILE.",
        ),
    ] = None,
    build_network: Annotated[
        str | None,
        Option(
            metavar="NAME",
            envvar="BENCHLOCK_BUILD_NETWORK",
            help="Docker network for a build, such as host.",
        ),
    ] = None,
) -> "BuildOptions":
    from benchlock.builds.stages import MIRRORS, BuildOptions
    from benchlock.manifest.known_settings import require_cmake_settings

    defaults = {"BASE": base_image, "CMAKE_OPTIONS": os.environ.get("BENCHLOCK_CMAKE_OPTIONS")}
    values = {name: value for name, value in defaults.items() if value}
    for argument in build_args or []:
        name, equals, value = argument.partition("=")
        if not name or not equals:
            raise BadInputError(f"--build-arg {argument}: expected NAME=VALUE.")
        if name not in MIRRORS and "://" in value:
            raise BadInputError(
                f"--build-arg {name} is stored in the run, so it cannot be a URL. Only "
                f"{' and '.join(MIRRORS)} take one."
            )
        values[name] = value
    require_cmake_settings(values.get("CMAKE_OPTIONS", ""), "CMAKE_OPTIONS")
    if ca_bundle and not ca_bundle.expanduser().is_file():
        raise BadInputError(f"--ca-bundle {ca_bundle}: no such file. Check the path.")
    usual = (Path(os.environ.get(name, "")) for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"))
    bundle = ca_bundle.expanduser() if ca_bundle else next(filter(Path.is_file, usual), None)
    return BuildOptions(values, bundle, build_network)


@with_group("build", _build_options)
def image_options(
    *,
    runtime: Annotated[
        ContainerName, Option(help="container is Docker, or else Podman.")
    ] = "container",
    build: "BuildOptions",
) -> "BuildOptions":
    return replace(build, runtime=runtime)


def _checked_percent(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 100:
        raise BadInputError(f"{value:g} is out of range. Give a percentage from 0 to under 100.")
    return value


def percentage(about: str) -> object:
    return Option(metavar="PERCENT", callback=_checked_percent, help=about)


FailOnRegression = Annotated[
    float | None, percentage("Exit with 1 unless every test is shown to lose at most this.")
]


def _checked_price(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise BadInputError(f"{value:g} is not a price. Give a number that is 0 or more.")
    return value


def _price(about: str) -> object:
    return Option(metavar="PRICE", callback=_checked_price, help=about)


@with_group("build", _build_options)
def run_options(
    *,
    engine: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            help="Measure this engine: installed, llama.cpp@latest, ollama@VERSION, git:URL#REF, "
            "image:REF, pinned or a path. It may be repeated.",
        ),
    ] = None,
    label: Annotated[
        str | None, Option(metavar="TEXT", help="A name for this run in tables and in history.")
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(
            metavar="'METRIC>=X'",
            help="Exit with 1 unless this holds, as in 'decode_tok_s>=50' (for each request), "
            "'output_tok_s>=200' (in total) or 'ttft_ms.p90<=800'. It may be repeated.",
        ),
    ] = None,
    price_per_hour: Annotated[
        float | None, _price("What the machine costs an hour. Adds the cost per million tokens.")
    ] = None,
    price_per_kwh: Annotated[
        float | None, _price("What electricity costs. Adds the cost per million tokens.")
    ] = None,
    gpu: Annotated[
        list[str] | None, Option(metavar="INDEX|UUID", help="Which cards: one, a list, or all.")
    ] = None,
    image: Annotated[
        str | None,
        Option(metavar="NAME", help="One of images/, a built Docker image, or one for Apptainer."),
    ] = None,
    runtime: Annotated[
        RuntimeName,
        Option(help="container is Docker, or else Podman. auto is that, or else native."),
    ] = "auto",
    prebuilt: Annotated[
        bool, Option("--prebuilt", help="Take conda-forge's llama.cpp, and compile nothing.")
    ] = False,
    only: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE[,VALUE]", help="Run only the tests that match.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The run folder. Default: a new one in results/runs."),
    ] = None,
    models_dir: ModelsDir = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the tests, downloads and builds, and stop.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Finish the run in --out, or the latest one.")
    ] = False,
    key: Annotated[Path | None, Option(metavar="SSH_KEY", help=KEY_HELP)] = None,
    as_json: Json = False,
    partition: Annotated[str | None, Option(metavar="NAME", help="The Slurm partition.")] = None,
    gres: Annotated[
        list[str] | None, Option(metavar="gpu:TYPE:1", help="A Slurm resource. Each gets a job.")
    ] = None,
    time_limit: Annotated[
        str | None, Option(metavar="H:MM:SS", help="The time limit of a Slurm job.")
    ] = None,
    sbatch: Annotated[
        list[str] | None, Option(metavar="--NAME=VALUE", help="Any other option of sbatch.")
    ] = None,
    build: "BuildOptions",
    _verbose: Verbose = False,
) -> "Request":
    from benchlock.base.validation import parse
    from benchlock.manifest.fleet import Allocation
    from benchlock.run.request import Request

    if runtime != "slurm" and (partition or gres or time_limit or sbatch):
        raise BadInputError("--partition, --gres, --time-limit and --sbatch need --runtime slurm.")
    shared = {"partition": partition, "time_limit": time_limit, "sbatch": sbatch or []}
    jobs = (gres or (None,)) if runtime == "slurm" else []
    allocations = [parse(Allocation, shared | {"gres": job}, "--runtime slurm") for job in jobs]
    return Request(
        engines=engine or (),
        label=label,
        requirements=require or (),
        price_per_hour=price_per_hour,
        price_per_kwh=price_per_kwh,
        gpus=gpu or (),
        image=image,
        runtime="auto" if allocations else runtime,
        prebuilt=prebuilt,
        dry_run=dry_run,
        only=only or (),
        out=out,
        models_dir=models_dir,
        resume=resume,
        key=key,
        build=build,
        allocations=allocations,
        as_json=as_json,
    )


def _numbers(about: str) -> object:
    return Option(metavar="N,...", help=about)


def _limit(about: str) -> object:
    return Option(metavar="MS", help=about)


def _sweep_options(
    *,
    prompt_tokens: Annotated[list[str] | None, _numbers("The lengths of the prompts.")] = None,
    output_tokens: Annotated[list[str] | None, _numbers("The lengths of the answers.")] = None,
    depth: Annotated[
        list[str] | None, _numbers("Tokens already in the context, such as 0,4k,16k.")
    ] = None,
    concurrency: Annotated[
        list[str] | None, _numbers("Requests that a server gets at once.")
    ] = None,
    max_ttft_ms: Annotated[float | None, _limit("The longest wait for a first token.")] = None,
    max_itl_ms: Annotated[float | None, _limit("The longest time between tokens.")] = None,
    max_e2e_ms: Annotated[float | None, _limit("The longest time for a whole request.")] = None,
) -> dict[str, Sequence[float]]:
    lists = {
        "concurrency": concurrency,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "depth": depth,
    }
    limits = {"max_ttft_ms": max_ttft_ms, "max_itl_ms": max_itl_ms, "max_e2e_ms": max_e2e_ms}
    axes: dict[str, Sequence[float]] = {k: [ms] for k, ms in limits.items() if ms is not None}
    return axes | {key: counts_of(key, texts) for key, texts in lists.items() if texts}


@with_group("request", run_options)
@with_group("axes", _sweep_options)
def measuring_options(
    context: Context,
    manifest: Annotated[
        str,
        Argument(
            metavar="WHAT...",
            envvar="BENCHLOCK_MANIFEST",
            show_envvar=False,
            show_default=False,
            help="GGUF files, a folder of them, hf:OWNER/NAME:QUANT, an Ollama NAME:TAG, a "
            "server's URL, an earlier run's folder, or a manifest such as quick or standard.",
        ),
    ] = "",
    further_words: Annotated[list[str] | None, Argument(metavar="", hidden=True)] = None,
    *,
    hardware: Annotated[
        str | None,
        Option(metavar="NAME", help="A card, cpu, or gpu for any card. Default: detected."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Set any key, as in --set ubatch=256,512."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="One of the server's models, or a model to take the place of the manifest's. "
            "It may be repeated.",
        ),
    ] = None,
    axes: dict[str, Sequence[float]],
    quality: Annotated[
        bool, Option("--quality", help="Also measure what each quant loses, and recommend one.")
    ] = False,
    api_key_env: Annotated[
        list[str] | None,
        Option(metavar="[HOST=]NAME", help="The variable that holds the server's key."),
    ] = None,
    url: Annotated[list[str] | None, Option(hidden=True)] = None,
    host: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]HOST",
            help="A server's URL. With `run`, also ssh://HOST, a Docker context, or local.",
        ),
    ] = None,
    request: "Request",
) -> "Request":
    command = context.command.name or "run"
    hosts = host or []
    words = [*(further_words or ()), *(url or ())]
    # Only `run` of a manifest or of models has a fleet. Otherwise a host is just a server.
    is_all_urls = all(text.lower().startswith(("http://", "https://")) for text in hosts)
    if is_all_urls and (command != "run" or not manifest):
        words += hosts
        hosts = []
    if hosts and command != "run":
        raise BadInputError(f"--host: `{command}` takes only a server's URL. Fleets are for `run`.")
    return replace(
        request,
        command=command,
        first_word=manifest,
        further_words=words,
        hardware=hardware,
        settings=settings or (),
        models=model or (),
        axes=axes,
        quality=quality,
        key_variables=api_key_env or (),
        hosts=hosts,
    )
