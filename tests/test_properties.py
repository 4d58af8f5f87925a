"""The promises, on seeded random input. FSPTORCH_SEEDS sets how many draws each test makes."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

import fsptorch as ft
from fsptorch.engine.extrapolation import Extrapolation
from tests import random_lna
from tests.conftest import CARD
from tests.random_networks import Network

HARD = [144, 449, 462, 599]  # A decay of 100 lifetimes, and information in very faint outcomes.
MILD = [8, 9, 12, 25, 26]  # For each of the slow integrators, and stationary starts.
SEEDS = sorted({*HARD, *MILD, *range(int(os.environ.get("FSPTORCH_SEEDS", "8")))})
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


def test_the_seeds_reach_every_integrator_and_a_stationary_start():
    assert {method.integrator for seed in MILD for method in suitable(seed)} >= {*OTHERS}
    assert any(solved(seed)[0].stationary for seed in MILD)


def assert_moments(solution, name, p):
    counts = np.arange(p.shape[1])
    mean = p @ counts
    deviation = np.sqrt((p * (counts - mean[:, None]) ** 2).sum(1))
    np.testing.assert_allclose(solution.mean(name).cpu(), mean, 1e-5, 1e-9)
    np.testing.assert_allclose(solution.variance(name).sqrt().cpu(), deviation, 1e-5, 1e-9)


def assert_distribution(solution, name, p):
    found = solution.marginal(name).cpu().numpy()
    assert abs(np.pad(found, [(0, 0), (0, p.shape[1] - found.shape[1])]) - p).sum(1).max() < 1e-6


def assert_information(found, exact):
    values, vectors = np.linalg.eigh(exact)
    kept = values > (floor := max(1e-8 * values[-1], 1e-15))
    faint = vectors[:, ~kept]
    assert (abs(faint.T @ found.cpu().numpy() @ faint) < 2 * floor).all()
    whiten = vectors[:, kept] / np.sqrt(values[kept])
    np.testing.assert_allclose(np.linalg.eigvalsh(whiten.T @ found.cpu().numpy() @ whiten), 1, 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_distributions_and_their_moments(seed):
    network, p, _ = solved(seed)
    for method in suitable(seed):
        solution = ft.solve(network.model, network.experiment, method=method, device=CARD)
        assert_distribution(solution, network.observed, p)
        assert_moments(solution, network.observed, p)


@pytest.mark.parametrize("seed", SEEDS)
def test_information_along_every_direction(seed):
    network, _, exact = solved(seed)
    for method in suitable(seed):
        found = ft.fisher(network.model, network.experiment, method=method, device=CARD)
        assert_information(found, exact)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("seed", SEEDS[: None if CARD == "cuda" else 2])
def test_the_triton_kernel(seed):
    network = Network.drawn(seed)
    if CARD == "cpu":  # Triton's interpreter is slow.
        times = [0.01 / max(network.parameters.values())]
        network = replace(network, times=times, switches={}, stationary=False)
    method = ft.FSP(integrator=ft.Automatic(kernel="triton"))
    found = ft.fisher(network.model, network.experiment, method=method, device=CARD)
    assert_information(found, network.information())


@pytest.mark.parametrize("seed", SEEDS[: max(6, len(SEEDS) // 2)])
def test_bursts_that_use_up_their_own_species(seed):
    used, (b, k, g) = seed % 3, np.random.default_rng(seed).uniform([0.5, 0.5, 1], [2, 3, 2])
    x, size = np.arange(300), np.arange(300)[:, None] - np.arange(300) + used
    flows = k * (x >= used) * x / (4 + x) * (size >= 0) * (b / (1 + b)) ** abs(size) / (1 + b)
    flows += np.diag(g * x[1:], 1)
    p = expm(2 * (flows - np.diag(flows.sum(0))))[None, :, 5]
    burst = f"{' + '.join('X' * used)} -> geometric({b}) X; {k} * (X >= {used}) * X / (4 + X)"
    model = ft.Model([burst, f"X -> ; {g} * X"], initial={"X": 5})
    for integrator in ft.Automatic(), ft.Chebyshev():
        found = ft.solve(
            model, ft.Experiment([2]), method=ft.FSP(integrator=integrator), device=CARD
        )
        assert_distribution(found, "X", p)


class Explicit(ft.Automatic):
    """On such narrow sets, the default would seldom take these steps."""

    def varying(self, dense):
        return tuple(each for each in super().varying(dense) if type(each) is not Extrapolation)


@pytest.mark.parametrize("seed", SEEDS[: max(4, len(SEEDS) // 3)])
def test_rates_that_vary(seed):
    network, random = replace(Network.drawn(seed), detectors=[]), np.random.default_rng(seed)
    times, name = (
        np.sort(random.uniform(0, network.times[-1], 3)),
        random.choice([*network.parameters]),
    )
    knots = {0.0: 1.0} | dict(zip(times.tolist(), 10 ** random.uniform(-1, 0.7, 3), strict=True))
    p, slopes = network.under_ramp(knots, name)
    exact = (slopes[p > 1e-13] ** 2 / p[p > 1e-13]).sum()
    experiment = ft.Experiment(network.times, 1, [network.observed], {"u": ft.Ramp(knots)})
    for method in *suitable(seed), ft.FSP(integrator=Explicit()):
        options = {"method": method, "device": CARD}
        assert_distribution(ft.solve(network.model, experiment, **options), network.observed, p)
        found = ft.fisher(network.model, experiment, free=[name], **options)
        assert found.item() == pytest.approx(exact, 1e-4, 1e-10)  # SciPy's limit.


@pytest.mark.parametrize("seed", SEEDS)
def test_the_moment_methods(seed):
    network, kernel = Network.linear(seed), ["auto", "torch"][seed % 2]
    p, arguments = network.distributions(), (network.model, network.experiment)
    for kind in ft.Gaussian, ft.LNA, ft.SampleMoments:
        options = {"method": kind(kernel=kernel), "device": CARD}
        assert_moments(ft.solve(*arguments, **options), network.observed, p)
        exact = network.moment_information(gaussian=kind is not ft.SampleMoments)
        assert_information(ft.fisher(*arguments, **options), exact)


@pytest.mark.parametrize("seed", sorted({118, *SEEDS[: max(6, len(SEEDS) // 2)]}))
def test_the_lna_of_a_nonlinear_network(seed):
    """118 is just stiff enough for explicit steps to be noisy, and has a very weak direction."""
    network = random_lna.drawn(seed)
    (mean, variance), arguments = random_lna.solved(network), (network.model, network.experiment)
    options = {"method": ft.LNA(kernel="torch" if seed % 5 == 4 else "auto"), "device": CARD}
    found, name = ft.solve(*arguments, **options), network.observed
    np.testing.assert_allclose(found.mean(name).cpu(), mean[:, 0].real, 1e-5, 1e-9)
    if variance.real.min() > 1e-11:  # A much smaller one counts as none.
        np.testing.assert_allclose(found.variance(name).cpu(), variance[:, 0].real, 2e-5)
        assert_information(ft.fisher(*arguments, **options), random_lna.information(mean, variance))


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
    found = ft.log_likelihood(network.model, data, device=CARD)
    assert found.item() == pytest.approx(exact, 1e-6, 1e-6)


_WORDS = """X Y k g t u 0 1 2.5 1e3 1e999 -1 + - * / ^ ** ( ) ( ) , < >= == -> ; min max exp log
sqrt piecewise geometric floor lambda if not and True None . [ ] ' " # \\ : = % @ 1j"""
PIECES = [
    *_WORDS.split(),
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
