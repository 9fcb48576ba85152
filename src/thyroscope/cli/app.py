"""The `thyroscope` command. Each subcommand imports what it needs, so that `--help` and `info` start fast."""

import io
import logging
import sys
from typing import Annotated

import typer

from thyroscope.cli.analysis import card, map_embeddings, measure, similar
from thyroscope.cli.cells import detect, train_detector
from thyroscope.cli.console import print_error
from thyroscope.cli.learning import compare, evaluate, experiment, review, train
from thyroscope.cli.slides import demo, export, info, predict, tile, view
from thyroscope.errors import ThyroscopeError, UsageError

app = typer.Typer(
    help="Classify thyroid cytology whole-slide images. For research, not diagnosis.",
    epilog="Run `thyroscope COMMAND --help` for the options of a command and an example.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for command in (
    demo,
    view,
    info,
    detect,
    train_detector,
    tile,
    train,
    evaluate,
    compare,
    experiment,
    predict,
    review,
    export,
    similar,
    measure,
    card,
):
    app.command()(command)
app.command("map")(map_embeddings)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version  # slow to import

        print(f"Thyroscope {version('napari-thyroscope')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    # tifffile logs the same file errors that the commands report.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def main() -> None:
    """Run the CLI. Exit with 2 for a usage error, and with 1 for any other expected error."""
    # On Windows, redirected output may use an encoding that cannot represent a slide's name.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="thyroscope")
    except (ThyroscopeError, OSError) as error:
        print_error(error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        print_error("Out of memory. Close other programs, and run the same command again to resume.")
        sys.exit(1)
