"""Options that several commands share."""

import logging
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from benchlock.spec.errors import BadInputError

if TYPE_CHECKING:
    from benchlock.host.stages import BuildOptions

log = logging.getLogger(__name__)
KEY_HELP = "Sign with this private key, or the .pub of one in your agent."
Verbose = Annotated[bool, Option("--verbose", help="Show build output, and tracebacks.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
ManifestName = Annotated[
    str,
    Argument(
        metavar="MANIFEST",
        envvar="BENCHLOCK_MANIFEST",
        help="A file, or a ready one such as quick or standard.",
    ),
]
Hardware = Annotated[
    str | None, Option(metavar="NAME", help="A card, cpu, or gpu for any card. Default: detected.")
]
Gpus = Annotated[
    list[str] | None, Option(metavar="INDEX|UUID", help="Which cards: one, a list, or all.")
]
Image = Annotated[
    str | None, Option(metavar="NAME", help="One of images/, or a built Docker image.")
]
Runtime = Annotated[
    Literal["auto", "docker", "native"], Option(help="auto is Docker where one answers.")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the manifest for this run.")
]
Model = Annotated[
    str | None,
    Option(metavar="PATH|TAG", help="Run this model only; hf:OWNER/NAME:QUANT works too."),
]
Only = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE[,VALUE]", help="Keep just these cells.")
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run folder. Default: a new one in results/runs.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="List the cells, downloads and builds, and stop.")
]
Resume = Annotated[bool, Option("--resume", help="Finish the run in --out, or the latest one.")]
Key = Annotated[Path | None, Option(metavar="SSH_KEY", help=KEY_HELP)]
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
_BASE: dict[str, Any] = {
    "metavar": "IMAGE",
    "envvar": "BENCHLOCK_BASE",
    "help": "Build on this image, not the pinned one.",
}
Base = Annotated[str | None, Option("--base", "--base-image", **_BASE)]
# In `ab`, --base is a side.
BaseImage = Annotated[str | None, Option("--base-image", **_BASE)]
BuildArgs = Annotated[
    list[str] | None,
    Option("--build-arg", metavar="NAME=VALUE", help="Set one of the Dockerfile's arguments."),
]
CaBundle = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        envvar="BENCHLOCK_CA_BUNDLE",
        help="Certificates that a build trusts. Default: $SSL_CERT_FILE.",
    ),
]
BuildNetwork = Annotated[
    str | None,
    Option(
        metavar="NAME",
        envvar="BENCHLOCK_BUILD_NETWORK",
        help="Docker network for a build, such as host.",
    ),
]


def suggest(*words: str | Path) -> None:
    """The next command to type. Under nox, benchlock itself is not on the path."""
    program = os.environ.get("BENCHLOCK_CALLED_AS", "benchlock")
    here = Path.cwd()
    near = (
        w.relative_to(here) if isinstance(w, Path) and w.is_relative_to(here) else w for w in words
    )
    log.info("Next: %s %s", program, shlex.join(map(str, near)))


def build_options(
    base: str | None, arguments: list[str] | None, ca_bundle: Path | None, network: str | None
) -> "BuildOptions":
    from benchlock.host.stages import BuildOptions

    defaults = {"BASE": base, "CMAKE_OPTIONS": os.environ.get("BENCHLOCK_CMAKE_OPTIONS")}
    values = {name: value for name, value in defaults.items() if value}
    for argument in arguments or []:
        name, equals, values[argument.partition("=")[0]] = argument.partition("=")
        if not name or not equals:
            raise BadInputError(f"--build-arg {argument}: expected NAME=VALUE.")
    if ca_bundle and not ca_bundle.is_file():
        raise BadInputError(f"--ca-bundle {ca_bundle}: no such file. Check the path.")
    usual = (Path(os.environ.get(name, "")) for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"))
    return BuildOptions(values, ca_bundle or next(filter(Path.is_file, usual), None), network)
