"""Every public call and command, on a usual input and on ten times as much."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import fsptorch as ft
from scripts.benchmarks.rows import Row, timed

_GROWTH = 12  # Tenfold, with room for the machine's noise.
_REACTIONS = [" -> M; b + k * u / (1 + P / K)", "M -> ; M", "M -> M + P; q * M", "P -> ; g * P"]
_MODEL = ft.Model(_REACTIONS, {"b": 0.4, "k": 4, "K": 9, "q": 1.5, "g": 0.4}, inputs={"u": 0})
_GENE = ft.Model(
    [" -> G; (a + u) * (1 - G)", "G -> ; b * G", " -> M; k * G", "M -> ; M / 5"],
    {"a": 0.05, "b": 0.4, "k": 6},
    inputs={"u": 0},
)


def _design(gap: float = 2, cells: int = 300, times: int = 3) -> ft.Experiment:
    return ft.Experiment(
        gap * np.linspace(1, 3, times), cells, ["M"], {"u": ft.Steps({0: 1, 3: 0})}
    )


def _prior(model: ft.Model) -> ft.Prior:
    return ft.Prior({name: ft.lognormal(value, 2) for name, value in model.parameters.items()})


@cache
def _fit(cells: int) -> ft.Fit:
    return ft.fit(_GENE, ft.simulate(_GENE, _design(cells=cells)))


def _designs(count: int) -> list[ft.Experiment]:
    return [_design(gap) for gap in np.linspace(0.5, 6, count)]


_LAB = ft.Lab(12, ["M"], {"u": ft.Switch(switches=4)}, step=1, samples=3, cells=300)
# What grows, its usual amount, and what makes the call from an amount.
CALLS: dict[str, tuple[str, int, Callable[[int], Callable[[], Any]]]] = {
    "solve": (
        "samples",
        1000,
        lambda n: partial(ft.solve, _MODEL, _design(), _prior(_MODEL).sample(n)),
    ),
    "stationary": (
        "samples",
        100,
        lambda n: partial(ft.stationary, _MODEL, _prior(_MODEL).sample(n)),
    ),
    "generator": (
        "states",
        1000,
        lambda n: partial(ft.generator, _GENE, ft.Experiment([50]), {"k": n / 20, "a": 5}),
    ),
    "fisher": (
        "samples",
        1000,
        lambda n: partial(ft.fisher, _MODEL, _design(), _prior(_MODEL).sample(n)),
    ),
    "compare": ("times", 10, lambda n: partial(ft.compare, _GENE, _design(times=n))),
    "rank": ("designs", 100, lambda n: partial(ft.rank, _GENE, _designs(n), _prior(_GENE))),
    "search": (
        "steps",
        30,
        lambda n: partial(ft.search, _GENE, _LAB, _prior(_GENE), samples=4, steps=n),
    ),
    "allocate": (
        "designs",
        20,
        lambda n: partial(ft.allocate, _GENE, _designs(n), _prior(_GENE), cells=5000),
    ),
    "log_likelihood": (
        "samples",
        1000,
        lambda n: partial(
            ft.log_likelihood, _GENE, ft.simulate(_GENE, _design()), _prior(_GENE).sample(n)
        ),
    ),
    "fit": (
        "starts",
        8,
        lambda n: partial(ft.fit, _GENE, ft.simulate(_GENE, _design()), starts=n),
    ),
    "fit_each": (
        "data sets",
        50,
        lambda n: partial(ft.fit_each, _GENE, ft.simulate(_GENE, _design(), datasets=n)),
    ),
    "profile": ("cells", 1000, lambda n: partial(ft.profile, _fit(n))),
    "check_fit": ("cells", 1000, lambda n: partial(ft.check_fit, _fit(n))),
    "sample_posterior": ("draws", 100, lambda n: partial(ft.sample_posterior, _fit(1000), draws=n)),
    "simulate": ("cells", 100_000, lambda n: partial(ft.simulate, _MODEL, _design(cells=n))),
    "sample_paths": (
        "paths",
        100_000,
        lambda n: partial(ft.sample_paths, _MODEL, _design(), paths=n),
    ),
    "validate": ("data sets", 100, lambda n: partial(ft.validate, _GENE, _design(), datasets=n)),
}


def calls() -> Iterator[Row]:
    """The time for ten times the work, as a multiple of the time for the usual amount."""
    for name, (unit, usual, prepared) in CALLS.items():
        prepared(usual)()
        few, many = (timed(prepared(n))[0] for n in (usual, 10 * usual))
        yield _row(f"calls: {name}", few, many, f"{usual:,} {unit}")


def commands() -> Iterator[Row]:
    """The same in new processes, on a starter study with ten times its cells and prior samples."""
    with TemporaryDirectory() as usual, TemporaryDirectory() as larger:
        seconds = max(_command(folder, "new", ".", "--kind", "fit") for folder in (usual, larger))
        yield Row("commands: new", f"{seconds:.2f} s", "0.5 s", seconds <= 0.5, "")
        study, table = Path(larger, "study.toml"), Path(larger, "cells.csv")
        header, *cells = table.read_text().splitlines(keepends=True)
        table.write_text("".join([header, *cells * 10]))
        text = study.read_text()
        Path(usual, study.name).write_text(text.replace("samples = 32", "samples = 12"))
        text = text.replace("samples = 32", "samples = 120")
        study.write_text(text.replace("cells = 500", "cells = 5000"))
        for name in "fit", "check", "solve", "design", "simulate", "validate":
            # The first run fills the kernel cache.
            _, few, many = (_command(f, name, "study.toml") for f in (usual, usual, larger))
            yield _row(f"commands: {name}", few, many, "the starter")


def _command(folder: str, *words: str) -> float:
    call = [sys.executable, "-m", "fsptorch", *words]
    return timed(partial(subprocess.run, call, cwd=folder, check=True, capture_output=True))[0]


def _row(name: str, few: float, many: float, usual: str) -> Row:
    detail = f"{few:.2f} s for {usual}; {many:.2f} s for ten times that"
    return Row(name, f"{many / few:.1f}×", f"{_GROWTH}×", many / few <= _GROWTH, detail)
