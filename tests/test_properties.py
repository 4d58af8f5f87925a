"""The promises, on seeded random input. FSPTORCH_SEEDS sets how many draws each test makes."""

import os
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import pytest

import fsptorch as ft
from tests.random_networks import Network

HARD = [144, 449, 462, 599]  # A decay of 100 lifetimes, and information in very faint outcomes.
SEEDS = sorted({*HARD, *range(int(os.environ.get("FSPTORCH_SEEDS", "8")))})
OTHERS = [
    ft.ShiftInvert(),
    ft.Chebyshev(),
    ft.Uniformization(),
    ft.Automatic(kernel="torch"),
    ft.Torchdiffeq(),
]


@cache
def solved(seed):
    network = Network.drawn(seed)
    return network, network.distributions(), network.information()


def suitable(seed):
    """The default, and one other in turn. The slow ones get only what is not stiff."""
    network, other = solved(seed)[0], OTHERS[seed % len(OTHERS)]
    mild = bool(max(network.parameters.values()) * network.times[-1] < 30)
    return [ft.FSP()] + [ft.FSP(integrator=other)] * (mild or other in OTHERS[:2])


@pytest.mark.parametrize("seed", SEEDS)
def test_distributions_and_their_moments(seed):
    network, p, _ = solved(seed)
    counts, name = np.arange(p.shape[1]), network.observed
    mean = p @ counts
    deviation = np.sqrt((p * (counts - mean[:, None]) ** 2).sum(1))
    for method in suitable(seed):
        solution = ft.solve(network.model, network.experiment, method=method)
        found = solution.marginal(name).cpu().numpy()
        assert (
            abs(np.pad(found, [(0, 0), (0, len(counts) - found.shape[1])]) - p).sum(1).max() < 1e-6
        )
        np.testing.assert_allclose(solution.mean(name).cpu(), mean, 1e-5, 1e-9)
        np.testing.assert_allclose(solution.variance(name).sqrt().cpu(), deviation, 1e-5, 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_information_along_every_direction(seed):
    network, _, exact = solved(seed)
    values, vectors = np.linalg.eigh(exact)
    kept = values > max(1e-8 * values[-1], 1e-15)
    whiten = vectors[:, kept] / np.sqrt(values[kept])
    for method in suitable(seed):
        found = ft.fisher(network.model, network.experiment, method=method).cpu().numpy()
        np.testing.assert_allclose(np.linalg.eigvalsh(whiten.T @ found @ whiten), 1, 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_likelihood_of_cells_far_into_the_tail(seed):
    network, p, _ = solved(seed)
    p, random, experiment = network.detected(p), np.random.default_rng(seed), network.experiment
    cells = [(i, n) for i in range(2) for n in random.choice(np.flatnonzero(p[i] > 1e-80), 5)]
    table = pd.DataFrame([(network.times[i], n, "a") for i, n in cells], columns=["time", "n", "c"])
    data = ft.read_cells(
        table, counts={network.observed: "n"}, condition="c", experiments={"a": experiment}
    )
    exact = sum(np.log(p[cell]) for cell in cells)
    assert ft.log_likelihood(network.model, data).item() == pytest.approx(exact, 1e-6, 1e-6)


PIECES = [
    *[
        "X",
        "Y",
        "k",
        "g",
        "t",
        "u",
        "0",
        "1",
        "2.5",
        "1e3",
        "1e999",
        "-1",
        "+",
        "-",
        "*",
        "/",
        "^",
        "**",
        "(",
        ")",
        "(",
        ")",
        ",",
        "<",
        ">=",
        "==",
        "->",
        ";",
        "min",
        "max",
        "exp",
        "log",
    ],
    *[
        "sqrt",
        "piecewise",
        "geometric",
        "floor",
        "lambda",
        "if",
        "not",
        "and",
        "True",
        "None",
        ".",
        "[",
        "]",
        "'",
        '"',
        "#",
        "\\",
        ":",
        "=",
        "%",
        "@",
        "1j",
    ],
    *["\n", "\0", " ", "é", "µ", "²", "−", "\ud800", "9^9^9", "1_0", "0x1", "007", "__x__", "2X"],
    *["9" * 5000, "(" * 300, "-" * 3000],
]
SOUND = ["X + Y -> 2 X ; k * X * Y / ( 1 + X ^ 2 )", "-> geometric ( k ) X ; max ( 0 , g - t ) * u"]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_text_gives_a_model_or_an_error(seed):
    random, built = np.random.default_rng(seed), 0
    for _ in range(300):
        words = SOUND[random.integers(2)].split()
        for _ in range(random.geometric(0.5)):
            at, piece = random.integers(len(words) + 1), PIECES[random.integers(len(PIECES))]
            words[at : at + random.integers(2)] = [piece]
        with suppress(ft.Error):
            reactions = [[" ", ""][random.integers(2)].join(words), "X -> Y; X"]
            ft.Model(reactions, {"k": 1, "g": 2}, inputs={"u": 1})
            built += 1
    assert 0 < built < 300
