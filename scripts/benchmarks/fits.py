"""Likelihoods and fits. FSPTORCH_DATA names a folder with the published tables in smfish/."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

import fsptorch as ft
from scripts.benchmarks.rows import Row, timed
from scripts.benchmarks.yeast import Yeast
from tests import published
from tests.catalogue import telegraph
from tests.published import DUSP1, STL1

COMPARTMENTS = ft.Model(
    [
        "off -> on; kon * (1 + a1 * t * exp(-r1 * t)) * off",
        "on -> off; koff * on",
        " -> nuc; kr * on",
        "nuc -> cyto; kt * nuc",
        "cyto -> ; g * cyto",
    ],
    {"koff": 0.1, "kon": 0.01, "kr": 1, "kt": 0.01, "g": 0.01, "a1": 1, "r1": 0.04},
    initial=ft.Stationary({"off": 2}),
)


def _folder() -> Path:
    if "FSPTORCH_DATA" not in os.environ:
        raise SystemExit("Set FSPTORCH_DATA to a folder that holds SSIT's tables in smfish/.")
    return Path(os.environ["FSPTORCH_DATA"], "smfish")


def _near(count: int, seed: int) -> np.ndarray:
    """Parameter sets within a few percent of the published fit."""
    shifts = 0.02 * np.random.default_rng(seed).standard_normal((count, len(STL1.parameters)))
    return np.array([*STL1.parameters.values()]) * np.exp(shifts)


def stl1_likelihood() -> Iterator[Row]:
    """One parameter set, and 64. SciPy's setting is the fastest that is right on four sets."""
    data = published.stl1_cells(_folder())
    top = int(max(sample.values.max() for sample in data.samples)) + 1
    cells = [np.bincount(sample.values[:, 0].astype(int), minlength=top) for sample in data.samples]
    hand, sets = Yeast(np.array([s.time for s in data.samples]), np.array(cells)), _near(4, 0)
    truth = np.array([hand.log_likelihood(theta, 330, 1e-9, 1e-13) for theta in sets])

    def ours(sets: np.ndarray) -> np.ndarray:
        return ft.log_likelihood(
            STL1, data, dict(zip(STL1.parameters, sets.T, strict=True))
        ).numpy()

    def theirs(sets: np.ndarray, setting: tuple[int, float, float]) -> list[float]:
        return [hand.log_likelihood(theta, *setting) for theta in sets]

    trials = {setting: timed(partial(theirs, sets, setting)) for setting in hand.settings()}
    _, best = min((t, s) for s, (t, found) in trials.items() if abs(found / truth - 1).max() < 1e-6)
    error = abs(ours(sets) / truth - 1).max()
    for count, repeats, target in (1, 15, 20), (64, 3, 60):
        fresh = [_near(count, seed) for seed in range(1, repeats + 1)]
        pairs = [(timed(partial(ours, s))[0], timed(partial(theirs, s, best))[0]) for s in fresh]
        own, scipy = (median(side) for side in zip(*pairs, strict=True))
        detail = (
            f"{own:.3f} s; BDF {scipy:.3f} s ({best[0]} counts, {best[1]:.0e}); error {error:.0e}"
        )
        reached = scipy / own >= target and error < 1e-6
        yield Row(f"stl1-likelihood: {count}", f"{scipy / own:.3g}×", f"{target}×", reached, detail)


def stl1_gradient() -> Iterator[Row]:
    """In all 13 parameters, as a multiple of one likelihood."""
    data = published.stl1_cells(_folder())

    def call(values: np.ndarray, slopes: bool) -> None:
        theta = torch.tensor(values, requires_grad=slopes)
        found = ft.log_likelihood(STL1, data, dict(zip(STL1.parameters, theta, strict=True)))
        if slopes:
            found.backward()

    pairs = [[timed(partial(call, s, slopes))[0] for slopes in (False, True)] for s in _near(9, 0)]
    alone, both = (median(side) for side in zip(*pairs, strict=True))
    yield Row("stl1-gradient", f"{both / alone:.2g}", "5", both <= 5 * alone, f"{both:.2f} s")


def fits() -> Iterator[Row]:
    """On two threads."""
    stl1, dusp1 = published.stl1_cells(_folder()), published.dusp1_cells(_folder())
    torch.set_num_threads(2)
    for name, model, data, starts, least, most in [
        ("STL1, from its fit", STL1, stl1, 1, -24761, 30),
        ("STL1, 8 starts", STL1.replace(parameters=published.STL1_START), stl1, 8, -24775.6, 180),
        ("DUSP1, 8 starts", DUSP1.replace(parameters=published.DUSP1_START), dusp1, 8, -45000, 60),
    ]:
        seconds, found = timed(partial(ft.fit, model, data, starts=starts))
        reached, detail = (
            seconds < most and found.log_likelihood > least,
            f"ln L = {found.log_likelihood:.1f}",
        )
        yield Row(name, f"{seconds:.1f} s", f"{most} s", reached, f"{detail}, to pass {least}")
    joint = published.dusp1_cells(_folder(), {"nuc": "RNA_nuc", "cyto": "RNA_cyto"})
    seconds, found = timed(partial(ft.fit, COMPARTMENTS, joint, method=ft.Gaussian()))
    detail = f"by moments; ln L = {found.log_likelihood:.1f}"
    yield Row("DUSP1, compartments", f"{seconds:.1f} s", "a fit", found.converged, detail)
    model, experiment = (
        telegraph(k_on=0.005, k_off=0.015),
        ft.Experiment(np.arange(1, 10) * 200 / 9, 1000, ["RNA"]),
    )
    datasets = ft.simulate(model, experiment, datasets=200)
    seconds, each = timed(partial(ft.fit_each, model, datasets, free=["k_off", "k_r"]))
    done = sum(fit.converged for fit in each)
    yield Row(
        "200 bursting fits",
        f"{seconds:.1f} s",
        "10 s",
        seconds < 10 and done == 200,
        f"{done} converged",
    )
    torch.set_num_threads(1)


def table() -> Iterator[Row]:
    """Read a million rows of four columns, and score them."""
    frame = ft.simulate(telegraph(), ft.Experiment(range(10, 101, 10), 100_000, ["RNA"])).to_frame()
    with TemporaryDirectory() as folder:
        frame.assign(area=np.random.default_rng(0).gamma(9, 9, len(frame))).to_csv(
            Path(folder, "cells.csv")
        )
        reading, data = timed(partial(ft.read_cells, Path(folder, "cells.csv"), counts=["RNA"]))
    seconds = reading + timed(partial(ft.log_likelihood, telegraph(), data))[0]
    yield Row("a million rows", f"{seconds:.1f} s", "5 s", seconds < 5, f"{reading:.1f} s to read")
