"""Options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from benchlock.spec.errors import BadInputError

if TYPE_CHECKING:
    from benchlock.host.image import BuildOptions

KEY_HELP = "Sign with this private key, or the .pub of one in your agent."
Verbose = Annotated[bool, Option("--verbose", help="Show build output, and tracebacks.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
ModelsDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        envvar="BENCHLOCK_MODELS_DIR",
        help="Where downloaded and converted models are kept.",
    ),
]
Base = Annotated[
    str | None,
    Option(
        metavar="IMAGE", envvar="BENCHLOCK_BASE", help="Build on this image, not the pinned one."
    ),
]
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


def build_options(
    base: str | None, arguments: list[str] | None, ca_bundle: Path | None, network: str | None
) -> "BuildOptions":
    from benchlock.host.image import BuildOptions

    values = {"BASE": base} if base else {}
    for argument in arguments or []:
        name, equals, values[argument.partition("=")[0]] = argument.partition("=")
        if not name or not equals:
            raise BadInputError(f"--build-arg {argument}: expected NAME=VALUE.")
    if ca_bundle and not ca_bundle.is_file():
        raise BadInputError(f"--ca-bundle {ca_bundle}: no such file. Check the path.")
    usual = (Path(os.environ.get(name, "")) for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"))
    return BuildOptions(values, ca_bundle or next(filter(Path.is_file, usual), None), network)
