import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fsptorch as ft
from fsptorch.protocol.detectors import Detector
from tests.catalogue import fim_error

MODEL = ft.Model([" -> X; k", "X -> ; X"], {"k": 8, "p": 0.6, "f": 1.5}, initial=ft.Stationary())
X = np.arange(90)
BLUR = stats.binom.pmf(X[:, None], X, 0.5)
CONTROL = np.random.default_rng(0).gamma(3, 2, 500)


def _thinning(p):
    return ft.Binomial(0.5).chance(
        [p], torch.arange(90.0).double()[:, None], torch.arange(90.0).double()
    )


def _intensity(y, k, p, f):
    return stats.norm.pdf(y[:, None], p * X - 2, np.sqrt(f**2 + 0.09 * X)) @ stats.poisson.pmf(X, k)


# Each with its outcomes, their spacing, and their law.
LAWS = {
    "binomial": (ft.Binomial("p"), X, 1, lambda y, k, p, f: stats.poisson.pmf(y, k * p)),
    "spots": (
        [ft.Binomial("p"), ft.FalseSpots("f")],
        X,
        1,
        lambda y, k, p, f: stats.poisson.pmf(y, k * p + f),
    ),
    "bins": (
        ft.Bins([5, 9]),
        np.array([0, 5, 9]),
        1,
        lambda y, k, p, f: np.diff(stats.poisson.cdf([-1, 4, 8, 999], k))[
            np.searchsorted([5, 9], y, "right")
        ],
    ),
    "saturation": (
        ft.Saturation(7),
        X[:8],
        1,
        lambda y, k, p, f: np.where(y < 7, stats.poisson.pmf(y, k), stats.poisson.sf(6, k)),
    ),
    "matrix": (ft.Response(BLUR), X, 1, lambda y, k, p, f: stats.poisson.pmf(y, k / 2)),
    "function": (
        ft.Response(_thinning, ["p"]),
        X,
        1,
        lambda y, k, p, f: stats.poisson.pmf(y, k * p),
    ),
    "fluorescence": (ft.Fluorescence("p", -2, "f", 0.3), np.arange(-20, 50, 0.1), 0.1, _intensity),
}


def _slopes(law, y):
    theta = np.array([8, 0.6, 1.5])
    return (
        np.array(
            [law(y, *theta * np.exp(d)) - law(y, *theta / np.exp(d)) for d in 1e-5 * np.eye(3)]
        )
        / 2e-5
    )


@pytest.mark.parametrize("name", LAWS)
def test_information_likelihood_and_simulation_follow_one_law(name):
    detector, y, spacing, law = LAWS[name]
    experiment, p, s = (
        ft.Experiment([0], 4000, {"X": detector}),
        law(y, 8, 0.6, 1.5),
        _slopes(law, y),
    )
    exact = 4000 * spacing * (s / p.clip(min=1e-200)) @ s.T
    assert fim_error(ft.fisher(MODEL, experiment).numpy(), exact) < 1e-4

    data = ft.simulate(MODEL, experiment)
    cells, mean = data.samples[0].values[:, 0], spacing * p @ y
    assert abs(cells.mean() - mean) < 4 * cells.std() / 4000**0.5
    assert cells.var() == pytest.approx(spacing * p @ (y - mean) ** 2, rel=0.1)
    theta = {
        n: torch.tensor(v, dtype=torch.float64, requires_grad=True)
        for n, v in MODEL.parameters.items()
    }
    found = ft.log_likelihood(MODEL, data, theta)
    assert found.item() == pytest.approx(np.log(law(cells, 8, 0.6, 1.5)).sum(), rel=1e-6)
    gradient = [
        float(g * v.detach())
        for g, v in zip(torch.autograd.grad(found, [*theta.values()]), theta.values(), strict=True)
    ]
    np.testing.assert_allclose(
        gradient, (_slopes(law, cells) / law(cells, 8, 0.6, 1.5)).sum(1), atol=2e-3
    )


@pytest.mark.parametrize("name", ["binomial", "spots", "fluorescence"])
def test_moments_through_a_detector(name):
    detector, y, spacing, law = LAWS[name]
    p = spacing * law(y, 8, 0.6, 1.5)
    powers = np.stack([y - p @ y, (y - p @ y) ** 2])
    slopes = spacing * powers @ _slopes(law, y).T
    exact = slopes.T @ np.linalg.solve(np.cov(powers, aweights=p, ddof=0), slopes)
    found = ft.fisher(MODEL, ft.Experiment([1], 1, {"X": detector}), method=ft.SampleMoments())
    assert fim_error(found.numpy(), exact) < 1e-5


def test_two_channels_of_one_species():
    both = {"X": ft.Binomial("p"), "X ": ft.Binomial(0.3)}
    frame = pd.DataFrame({"time": 1, "a": [4, 0, 9], "b": [2, 5, 0]})
    data = ft.read_cells(frame, counts={"X": "a", "X ": "b"}, detectors=both)
    each = stats.binom.pmf(frame[["a"]], X, 0.6) * stats.binom.pmf(frame[["b"]], X, 0.3)
    exact = np.log(each @ stats.poisson.pmf(X, 8)).sum()
    assert ft.log_likelihood(MODEL, data).item() == pytest.approx(exact, rel=1e-6)


def test_a_control_sample_gives_the_background():
    experiment = ft.Experiment([0], 20_000, {"X": ft.Fluorescence(1e-9, control=CONTROL)})
    cells = ft.simulate(MODEL, experiment).samples[0].values[:, 0]
    assert (cells.mean(), cells.std()) == pytest.approx((CONTROL.mean(), CONTROL.std()), rel=0.02)
    assert stats.skew(cells) > 0.7 * stats.skew(CONTROL) > 0.5


@pytest.mark.parametrize("method", [ft.FSP(1e-8), ft.SampleMoments(1e-8)])
def test_the_gradient_of_information_in_a_detector(method):
    def information(p):
        experiment = ft.Experiment([0], 1, {"X": [ft.Binomial("p"), ft.FalseSpots(1)]})
        return ft.fisher(MODEL, experiment, {"p": p}, free=["k", "p"], method=method).sum((1, 2))

    p = torch.tensor([0.6, 0.6], dtype=torch.float64, requires_grad=True)
    mean = 8 * p + 1
    exact = torch.autograd.grad((4 * (8 * p) ** 2 / mean).sum(), p)[0]
    torch.testing.assert_close(
        torch.autograd.grad(information(p).sum(), p)[0], exact, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ft.Binomial(1.2), "from 0 to 1"),
        (lambda: ft.Response([[0.5, 1], [0.4, 0]]), "true count 0 adds up to 0.9"),
        (lambda: ft.Experiment([1], 1, {"X": [ft.Fluorescence(1), ft.Bins([3])]}), "last detector"),
        (
            lambda: ft.fisher(MODEL, ft.Experiment([1], 1, {"X": ft.Binomial("q")})),
            'unknown parameter "q"',
        ),
        (lambda: ft.fisher(MODEL, ft.Experiment([1], 1, {"X": ft.Binomial("f")})), "from 0 to 1"),
        (
            lambda: ft.fisher(MODEL, ft.Experiment([1], 1, {"X": ft.Fluorescence(1)})),
            "needs a `noise`",
        ),
        (
            lambda: ft.fisher(MODEL, ft.Experiment([1], 1, {"X": ft.Bins([3])}), method=ft.LNA()),
            "cannot express",
        ),
    ],
)
def test_bad_detectors(make, message):
    with pytest.raises(ft.Error, match=message):
        make()


def test_a_plain_subclass_is_not_mistaken_for_another():
    class Thinned(Detector):
        RANGES = ft.Binomial.RANGES
        outcomes, chance, draw = ft.Binomial.outcomes, ft.Binomial.chance, ft.Binomial.draw

        def __init__(self, probability):
            self.probability = probability

    experiments = [ft.Experiment([1], 1, {"X": Thinned(p)}) for p in (0.1, 0.9)]
    found = ft.fisher(ft.Model([" -> X; k"], {"k": 10}), experiments)
    assert found.ravel().tolist() == pytest.approx([1, 9], rel=1e-4)


def test_a_setting_out_of_range_is_named_even_in_a_list():
    with pytest.raises(ft.InputError, match="from 0 to 1, not 2"):
        ft.Binomial([2])
