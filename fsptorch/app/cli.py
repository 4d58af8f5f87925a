"""The `fsptorch` command. Anything slow to import is imported by the command that needs it."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from fsptorch import __version__
from fsptorch.errors import Error, located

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
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where result.json and report.html go.")
    ] = Path("fsptorch-out"),
    samples: Annotated[
        int | None, typer.Option(help="The number of prior samples, in place of the study's.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Their seed, in place of the study's.")] = None,
    device: Annotated[
        str, typer.Option(help='"cpu", "cuda" or "cuda:N". By default a GPU if there is one.')
    ] = "auto",
) -> None:
    """Find the experiments that would tell most about the model's parameters."""
    from fsptorch.app import output
    from fsptorch.app.launch import launch
    from fsptorch.app.result import Result
    from fsptorch.app.study import Study
    from fsptorch.app.summary import summarise

    with launch(device) as place:
        with located(str(study)):
            parsed = Study.read(study, seed, samples)
        if place.leads:
            output.check(out)
            print(f"Solving on {place}.", file=sys.stderr)
        with located(str(study)):
            ranking = parsed.rank(device=place.device, group=place.group, progress=True)
        if not place.leads:
            return
    result = Result.of(parsed, ranking)
    from fsptorch.app.report import render

    try:
        output.save(out, {"result.json": result.to_json(), "report.html": render(result)})
    finally:  # The answer is worth having even if it cannot be saved.
        print(*summarise(result), sep="\n\n")
    print(f"\nWrote {out / 'result.json'} and {out / 'report.html'}")


def main() -> None:
    """Run the command. A user's mistake gets a message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="fsptorch")
    except Error as error:
        sys.exit(f"error: {error}")
