"""The `fsptorch` command. Anything slow to import is imported by the command that needs it."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from fsptorch import __version__
from fsptorch.app import FIT_FOLDER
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


_Study = Annotated[Path, typer.Argument(metavar="STUDY.toml", help="The study file.")]
_Out = Annotated[Path, typer.Option(metavar="DIR", help="Where the results go.")]
_Fit = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The results of `fsptorch fit`, to go on from.")
]
_Data = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A table, in place of the study's data.file.")
]
_Design = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The results of `fsptorch design`, to try out.")
]
_Seed = Annotated[int | None, typer.Option(help="The seed, in place of the study's.")]
_Device = Annotated[
    str, typer.Option(help='"cpu", "cuda" or "cuda:N". By default a GPU if there is one.')
]


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where study.toml goes.")],
    kind: Annotated[str, typer.Option(help='"design", "search", "fit" or "flow".')] = "design",
) -> None:
    """Write a commented study that runs as it is."""
    from fsptorch.app.run_new import run_new

    run_new(folder, kind)


@app.command()
def check(study: _Study, device: _Device = "auto") -> None:
    """Report a study's model, its size and a rough run time, without running it."""
    from fsptorch.app.run_check import run_check

    run_check(study, device)


@app.command()
def design(
    study: _Study,
    out: _Out = Path("fsptorch-out"),
    fit: _Fit = None,
    samples: Annotated[
        int | None, typer.Option(help="The number of prior samples, in place of the study's.")
    ] = None,
    seed: _Seed = None,
    device: _Device = "auto",
) -> None:
    """Find the experiments that would tell most about the model's parameters."""
    from fsptorch.app.run_design import run_design

    run_design(study, out, fit, samples, seed, device)


@app.command()
def fit(
    study: _Study,
    out: _Out = FIT_FOLDER,
    data: _Data = None,
    seed: _Seed = None,
    device: _Device = "auto",
) -> None:
    """Fit the model to the study's tables of cells, and check whether it explains them."""
    from fsptorch.app.run_fit import run_fit

    run_fit(study, out, data, seed, device)


@app.command()
def solve(
    study: _Study, out: _Out = Path("fsptorch-solve"), fit: _Fit = None, device: _Device = "auto"
) -> None:
    """Write and plot the distributions that the model gives."""
    from fsptorch.app.run_solve import run_solve

    run_solve(study, out, fit, device)


@app.command()
def simulate(
    study: _Study,
    out: _Out = Path("fsptorch-simulate"),
    design: _Design = None,
    fit: _Fit = None,
    seed: _Seed = None,
    device: _Device = "auto",
) -> None:
    """Write a table of cells that the best experiment might give."""
    from fsptorch.app.run_simulate import run_simulate

    run_simulate(study, out, design, fit, seed, device)


@app.command()
def validate(
    study: _Study,
    out: _Out = Path("fsptorch-validate"),
    design: _Design = None,
    fit: _Fit = None,
    seed: _Seed = None,
    device: _Device = "auto",
) -> None:
    """Simulate the best experiment many times, refit, and compare with what was promised."""
    from fsptorch.app.run_validate import run_validate

    run_validate(study, out, design, fit, seed, device)


def main() -> None:
    """Run the command. A user's mistake gets a message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="fsptorch")
    except Error as error:
        sys.exit(f"error: {error}")
