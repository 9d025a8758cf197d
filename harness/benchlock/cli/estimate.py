"""The `estimate` command. It imports its work late, so that --help stays quick."""

from typing import Annotated

from typer import Argument, Option

from benchlock.cli import options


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
    from benchlock.cache.cache import models_folder
    from benchlock.report.estimate import sheet_of
    from benchlock.report.text import terminal
    from benchlock.run import estimate as work

    answer = work.estimate(model, hardware, gpu or (), depth, models_folder(models_dir))
    print(
        answer.model_dump_json(indent=1) if as_json else terminal.render(sheet_of(answer)).rstrip()
    )
