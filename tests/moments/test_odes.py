"""Upstream ODEs that touch zero, a pole or a kink. X is Poisson, so its mean tells all."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad, solve_ivp
from scipy.special import expit, lambertw

import fsptorch as ft
from tests.catalogue import fim_error

TIMES = [1, 3, 40]
RISING = {"A": "a - A"}
CASES = {
    "chain": (
        RISING | {"B": "A - n * B", "C": "B - C", "D": "C - D", "Y": "D - Y"},
        lambda y, a, n: [a - y[0], y[0] - n * y[1], *(y[1:4] - y[2:5])],
    ),
    "hill": (
        RISING | {"Y": "A^n / (1 + A^n) - Y"},
        lambda y, a, n: [a - y[0], y[0] ** n / (1 + y[0] ** n) - y[1]],
    ),
    "pole": (
        RISING | {"Y": "1 / (1 + (1 / A)^n) - Y"},
        lambda y, a, n: [a - y[0], y[0] ** n / (1 + y[0] ** n) - y[1]],
    ),
    "overflow": (
        RISING | {"Y": "1 / (1 + exp(800 * (1 - A))) - n * Y"},
        lambda y, a, n: [a - y[0], expit(800 * (y[0] - 1)) - n * y[1]],
    ),
    "logarithm": (
        RISING | {"Y": "log10(1 + A) - n * Y"},
        lambda y, a, n: [a - y[0], np.log10(1 + y[0]) - n * y[1]],
    ),
    "kink": (
        RISING | {"Y": "min(A, 1) - n * Y"},
        lambda y, a, n: [a - y[0], min(y[0], 1) - n * y[1]],
    ),
    "root of a decay": (
        {"B": "-a * B", "A": "B - 3 * A", "Y": "A^n - Y"},
        lambda y, a, n: [-a * y[0], y[0] - 3 * y[1], abs(y[1]) ** n - y[2]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_scipy(name, route):
    (odes, by_hand), theta = CASES[name], np.array([2, 2.5])
    initial = {} if "a" in odes["A"] else {"B": 1}
    model = ft.Model([" -> X; 9 * Y"], {"a": 2, "n": 2.5}, odes=odes, initial=initial)

    def mean(theta):
        def slope(_, y):
            return [*by_hand(y, *theta), 9 * y[-2]]

        start = [*model.ode_start, 0]
        return solve_ivp(slope, (0, 40), start, "DOP853", TIMES, rtol=1e-13, atol=1e-15).y[-1]

    exact = mean(theta)
    slopes = np.array([mean(theta * np.exp(h)) - mean(theta / np.exp(h)) for h in 1e-4 * np.eye(2)])
    slopes /= 2e-4
    experiment, method = ft.Experiment(TIMES, 1, ["X"]), ft.SampleMoments(means_only=True)
    np.testing.assert_allclose(ft.solve(model, experiment).mean("X"), exact, rtol=1e-6)
    a = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    ft.solve(model, experiment, {"a": a}, method=method).mean("X").sum().backward()
    assert float(2 * a.grad) == pytest.approx(slopes[0].sum(), rel=1e-5)
    found = ft.fisher(model, experiment, method=method)
    assert fim_error(found, slopes / exact @ slopes.T) < 1e-5


@pytest.mark.parametrize(
    ("end", "gap"), list(zip(np.linspace(3, 9, 8), [2e-4, 5e-5] * 4, strict=True))
)
def test_a_kink_that_is_reached_only_briefly(end, gap):
    level = np.exp(-1) * (1 - gap)  # Just below the peak of K = t exp(−t).
    odes = {"S": "-S", "K": "S - K", "Y": "max(0, K - c)"}
    model = ft.Model([" -> X; 1e4 * Y"], {"c": level}, odes=odes, initial={"S": 1})
    first, last = (-lambertw(-level, branch).real for branch in (0, -1))
    exact = 1e4 * quad(lambda t: (t * np.exp(-t) - level) * (end - t), first, last)[0]
    found = ft.solve(model, ft.Experiment([end])).mean("X")
    assert float(found) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("rate", ["max(0, 1 - A - B)", "min(1, A + B) - 1"])
def test_rounding_in_a_conserved_total_is_no_kink(rate):
    odes = {"A": "B - 3 * A", "B": "3 * A - B"}
    model = ft.Model([f" -> X; 1 + A + {rate}"], odes=odes, initial={"A": 1})
    exact = 5 * 1.25 - 0.75 * np.expm1(-20) / 4
    assert float(ft.solve(model, ft.Experiment([5])).mean("X")) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("inner", "start"),
    [("A - 5", 0), ("5 * log(A / 5)", 0), ("A + c", 0), ("A", -5), ("A + 1", -6)],
)
def test_a_narrow_bell_in_an_ode_is_not_stepped_over(inner, start):
    odes = {"A": "1", "Y": f"exp(-(({inner}) / 0.002)^2) / 0.002"}
    model = ft.Model([" -> X; Y"], {"c": -5}, odes=odes, initial={"A": start})
    found = ft.solve(model, ft.Experiment([30])).mean("X")
    assert float(found) == pytest.approx(25 * np.sqrt(np.pi), rel=1e-5)


def test_a_mean_that_crosses_a_kink_has_no_derivatives(route):
    reactions = [" -> A; k * min(1, K / (A + 1)) * max(1, t / 9)", "A -> ; A / 2"]
    model, method = ft.Model(reactions, {"k": 40, "K": 20}, initial={"A": 3}), ft.LNA()
    late, limit = ft.Experiment([1], 1, ["A"]), torch.tensor(20.0, requires_grad=True)
    variance = ft.solve(model, late, {"K": limit}, method=method).variance("A")
    for call in variance.backward, lambda: ft.fisher(model, late, method=method):
        with pytest.raises(ft.LimitError, match=r"crosses the kink .* at t = 0\.46"):
            call()
    assert ft.fisher(model, ft.Experiment([12], 1, ["A"]), {"K": 900}, method=method)[0, 0] > 0


def test_a_gradient_through_kinks_is_right_for_each_member(route):
    a = torch.linspace(2, 3, 4, dtype=torch.float64, requires_grad=True)
    model = ft.Model([" -> X; Y"], {"a": 2}, odes={"A": "a", "Y": "min(A, 1)"})
    ft.solve(model, ft.Experiment([2]), {"a": a}).mean("X").sum().backward()
    # The mean is 2 − 1 / a + 1 / (6 a²).
    torch.testing.assert_close(a.grad, a.detach() ** -2 - a.detach() ** -3 / 3, rtol=1e-5, atol=0)


@pytest.mark.parametrize("days", [25, 40, 400])
def test_a_population_that_a_drug_nearly_kills_regrows_on_time(days):
    odes = {"A": "A * (1 - A) - 2 * u * A", "Y": "max(0, A - 0.2) * (1 - u)"}
    model = ft.Model([" -> X; A"], inputs={"u": 0}, odes=odes, initial={"A": 1})
    experiment = ft.Experiment([days, 2 * days], inputs={"u": ft.Steps({0: 1, days: 0})})
    left = 1 / (2 * np.exp(days) - 1)
    found = ft.solve(model, experiment).mean("X").diff()
    assert float(found) == pytest.approx(np.log1p(left * np.expm1(days)), rel=1e-6)


def test_switches_on_the_way_up_do_not_hide_a_regrowth():
    odes = {"A": "A * (1 - A) - 2 * u * A + 0 * w"}
    model = ft.Model([" -> X; A"], inputs={"u": 0, "w": 0}, odes=odes, initial={"A": 1})
    inputs = {"u": ft.Steps({0: 1, 80: 0}), "w": ft.Pulses(80, 5, 10, 8)}
    found = ft.solve(model, ft.Experiment([80, 160], inputs=inputs), method=ft.LNA()).mean("X")
    assert float(found.diff()) == pytest.approx(np.log(1.5), rel=1e-6)


def test_a_regrowth_that_cannot_be_followed_is_refused():
    """A rises from a kink at first, which allows no floor as low as its later trough."""
    odes = {"T": "1", "A": "A * (1 - A) - 2 * u * A + max(0, 1 - (T - 2.3)^2)"}
    model, drug = ft.Model([" -> X; A"], inputs={"u": 0}, odes=odes), ft.Steps({40: 1, 100: 0})
    with pytest.raises(ft.LimitError, match='"A" regrows from a level too low'):
        ft.solve(model, ft.Experiment([160], inputs={"u": drug}), method=ft.LNA())


@pytest.mark.parametrize(
    ("odes", "start"),
    [({"A": "A * (1 - A)"}, 1e-20), ({"A": "(1e-20 + A) * (1 - A)"}, 0)],
    ids=["seed", "mutation"],
)
def test_growth_from_almost_nothing(odes, start):
    model = ft.Model([" -> X; A"], odes=odes, initial={"A": start})
    found = ft.solve(model, ft.Experiment([47])).mean("X")
    assert float(found) == pytest.approx(np.log1p(1e-20 * np.expm1(47)), rel=1e-6)
