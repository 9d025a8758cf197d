"""The commands `sign`, `verify` and `publish`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from benchlock.base.errors import NOT_GOOD
from benchlock.cli import options

log = logging.getLogger(__name__)
Bundle = Annotated[Path, Argument(metavar="BUNDLE")]
Signers = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A .pub key, or a list of keys, to trust. Default: the project's list.",
    ),
]
Name = Annotated[
    str | None,
    Option(
        "--name",
        metavar="NAME",
        help="The signer's name for a key that has none. Default: the file's name.",
    ),
]


def sign(
    runs: Annotated[
        list[Path],
        Argument(metavar="RUN...", help="A run folder, or several runs of one benchmark."),
    ],
    key: Annotated[Path, Option(metavar="SSH_KEY", help=options.KEY_HELP)],
    out: Annotated[
        Path | None, Option(metavar="BUNDLE.tar.gz", help="Default: beside the run folder.")
    ] = None,
    _verbose: options.Verbose = False,
) -> None:
    """Pack a run, or its repetitions over time, into a signed bundle, and print its path."""
    from benchlock.report import bundles

    print(bundles.sign_together(runs, key, out) if runs[1:] else bundles.sign(runs[0], key, out))


def verify(
    bundle: Bundle,
    signers: Signers = None,
    name: Name = None,
    as_json: options.Json = False,
    _verbose: options.Verbose = False,
) -> None:
    """Check a bundle's signature, its files, and that its figures follow from its samples."""
    from benchlock.report import bundles, formats

    outcome, _ = bundles.verify(bundle, signers, name)
    text = outcome.model_dump_json(indent=1) + "\n" if as_json else formats.verification(outcome)
    sys.stdout.write(text)
    raise Exit(0 if outcome.verdict == "trusted" else NOT_GOOD)


def publish(
    bundle: Bundle,
    signers: Signers = None,
    name: Name = None,
    key: Annotated[
        Path | None,
        Option(
            metavar="SSH_KEY", help="The key that signed it, to add to results/allowed_signers."
        ),
    ] = None,
    _verbose: options.Verbose = False,
) -> None:
    """Verify a bundle and copy it into results/, by hardware."""
    from benchlock.report import bundles, formats

    outcome, path = bundles.publish(bundle, signers, name, key)
    sys.stderr.write(formats.verification(outcome))
    if outcome.verdict == "unknown signer":
        log.info(
            "If you signed it, add --key SSH_KEY --name YOUR_NAME, which lists the public key in "
            "results/allowed_signers."
        )
    if not path:
        raise Exit(NOT_GOOD)
    print(path)
