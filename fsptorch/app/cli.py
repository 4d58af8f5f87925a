"""The `fsptorch` command. Anything slow to import is imported by the command that needs it."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from fsptorch import __version__
from fsptorch.errors import Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fsptorch {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Which single-cell experiment to run, from a stochastic reaction model."""


@app.command()
def design(
    study: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="The study file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go.")] = Path(
        "fsptorch-out"
    ),
    samples: Annotated[
        int | None, typer.Option(help="The number of prior samples, in place of the study's.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Their seed, in place of the study's.")] = None,
    device: Annotated[
        str, typer.Option(help='"cpu", "cuda" or "cuda:N". By default a GPU if there is one.')
    ] = "auto",
) -> None:
    """Find the experiments that would tell most about the model's parameters."""
    from fsptorch.app.command import run_design

    run_design(study, out, samples, seed, device)


def main() -> None:
    """Run the command. A user's mistake gets a message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="fsptorch")
    except Error as error:
        sys.exit(f"error: {error}")
