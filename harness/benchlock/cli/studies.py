"""What the commands of all studies share."""

from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from benchlock.cli import options

if TYPE_CHECKING:
    from benchlock.run.request import Request
    from benchlock.run.study_session import MakeRounds

_BUDGET = "The time for measuring, such as 90s, 20m or 1h30m. Downloads and builds do not count."
Budget = Annotated[str | None, Option(metavar="TIME", help=_BUDGET)]


def run(request: "Request", make_rounds: "MakeRounds", budget: str | None) -> NoReturn:
    """Run a study, and end the command with its exit code."""
    from benchlock.run.study import run_study

    raise Exit(
        run_study(request, make_rounds, None if budget is None else options.seconds_of(budget))
    )
