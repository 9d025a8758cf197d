"""The `benchlock` program: its commands, and the one place where an error becomes an exit code."""

import atexit
import gc
import io
import logging
import os
import re
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from benchlock import __version__
from benchlock.base import errors, head_start
from benchlock.base.spelling import folded
from benchlock.cli import bundles, commands, machine, run
from benchlock.records import study_kinds

log = logging.getLogger("benchlock")
# The help lists the commands by the question that they answer, as the README does.
QUESTIONS = {
    "Is my card normal? Which quant?": "run estimate doctor cards import",
    **{question: kind for kind, question in study_kinds.KINDS.items()},
    "Did my patch help?": "ab compare history",
    "Can I trust this figure?": "verify reproduce sign publish",
    "To read and share results": "show report site",
    "To prepare a run": "validate lock build push cache",
}
# The sections of a measuring command's help, with the names of their parameters. The options that
# belong to one command alone follow the first section.
SECTIONS = {
    "What to measure": "manifest model engine prompt_tokens output_tokens depth concurrency"
    " quality api_key_env",
    "Limits for each request to a server": "max_ttft_ms max_itl_ms max_e2e_ms",
    "The result": "label require price_per_hour price_per_kwh out as_json key",
    "Before and after": "dry_run resume _verbose help",
    "To change a manifest": "settings only",
    "Where to run": "gpu hardware runtime host fleet models_dir",
    "Images and builds": "prebuilt image base_image build_args ca_bundle build_network",
    "Slurm": "partition gres time_limit sbatch",
}


class _Command(TyperCommand):
    """A command. One that measures has its help in sections, since it has many options."""

    def invoke(self, ctx: Any) -> Any:
        options = ctx.params
        may_be_native = self.name in ("run", "ab") and options["runtime"] in ("auto", "native")
        is_elsewhere = any(map(options.get, ("host", "fleet", "image", "dry_run")))
        if not may_be_native or is_elsewhere or os.environ.get("BENCHLOCK_FLEET"):
            return super().invoke(ctx)
        # The client of a server under load needs the memory more than it needs a quick start.
        # Only a command without a manifest shows here that it has no such load.
        has_no_manifest = re.search(r"(?i)\.gguf$|^https?://", options["manifest"])
        with head_start.given(load_scipy=bool(has_no_manifest) and not options["concurrency"]):
            return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        # The words after the first WHAT are a second argument, which has no name of its own.
        return [piece for piece in super().collect_usage_pieces(ctx) if piece != "[]..."]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {param.name: param.get_help_record(ctx) for param in self.get_params(ctx)}
        if "dry_run" not in records:
            super().format_options(ctx, formatter)
            return
        sections = [
            (title, [records.pop(name, None) for name in names.split()])
            for title, names in SECTIONS.items()
        ]
        sections.insert(1, (f"For {self.name}", list(records.values())))
        for title, rows in sections:
            if any(rows):
                with formatter.section(title):
                    formatter.write_dl([row for row in rows if row])


class _ByQuestion(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for question, names in QUESTIONS.items():
            formatter.write(f"\n{question}\n")
            with formatter.indentation():
                formatter.write_dl([(f"{n:9}", self.commands[n].help or "") for n in names.split()])


app = typer.Typer(
    cls=_ByQuestion,
    add_completion=False,
    context_settings={"token_normalize_func": folded},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.run,
    run.ab,
    run.reproduce,
    commands.compare,
    commands.history,
    commands.build,
    commands.push,
    commands.lock,
    commands.validate,
    commands.show,
    commands.report,
    commands.site,
    bundles.sign,
    bundles.verify,
    bundles.publish,
    commands.estimate,
    machine.doctor,
    machine.cards,
    commands.cache,
):
    app.command(cls=_Command)(command)
for kind in study_kinds.KINDS:
    app.command(kind, cls=_Command)(study_kinds.module_of(kind, "command").command)
app.command("import")(commands.import_)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _top(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True)
    ] = False,
    _verbose: Annotated[bool, typer.Option("--verbose", hidden=True)] = False,
) -> None:
    """Reproducible benchmarks for LLM engines.

    Start with `benchlock run` and a GGUF file, a folder of them, a server's URL, or quick.
    """


class _Pipe(io.FileIO):
    """An output stream that discards what is written once its reader has gone."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            # The programs that are started from now on inherit the discarding descriptor.
            _discard(self.fileno())
            return super().write(data)


def _discard(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def _open_pipe(descriptor: int, encoding: str | None) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_Pipe(descriptor, "w", closefd=False))
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)


def _outlive_readers() -> None:
    """Drop the output once a reader such as `head` has gone, and let the command finish."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        if stream is None:  # The shell has closed this stream.
            _discard(descriptor)
    # Tables and JSON are pasted and piped elsewhere, whatever the locale here.
    sys.stdout = _open_pipe(1, "utf-8")
    sys.stderr = _open_pipe(2, None)


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Messages quote engines and manifests, which must not steer the terminal.
        text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", super().format(record))
        return f"{record.levelname.lower()}: {text}" if record.levelno >= logging.WARNING else text


def main() -> None:
    verbose = "--verbose" in sys.argv
    # A journal is many small objects without cycles, which the collector would keep walking.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    _outlive_readers()
    handler: logging.Handler = logging.StreamHandler()
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and "--help" not in sys.argv:
        from benchlock.base import meter
        from benchlock.cli.bars import Bars

        handler = Bars()
        meter.ticks.addHandler(handler)
    handler.setFormatter(_SafeFormatter())
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="benchlock")
    except KeyboardInterrupt:
        sys.exit(errors.INTERRUPTED)
    except (errors.BenchlockError, OSError, MemoryError) as error:
        known = error if isinstance(error, errors.BenchlockError) else errors.explain(error)
        log.error("%s", known, exc_info=verbose)
        sys.exit(known.exit_code)
    except Exception as error:
        log.error(
            "%r. This is a bug in benchlock; please report it with the output of --verbose.",
            error,
            exc_info=verbose,
        )
        sys.exit(errors.BUG)
