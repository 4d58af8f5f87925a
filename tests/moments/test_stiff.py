"""Stiff nonlinear ODEs, against SciPy's LSODA on equations written by hand."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import fsptorch as ft
from tests.catalogue import fim_error

TIMES, NAMES = [1, 3, 30], ["k", "a"]
CHANGES = np.array([[1, 0], [-2, 1], [2, -1], [-1, 0], [0, -1]])


def dimers(fast):
    """From no molecules, the dimer's mean first dips below 0, where its power has no value."""
    reactions = [" -> A; k / (1 + (D / 30)^2.5)", "2 A -> D; f * a * A * (A - 1)"]
    reactions += ["D -> 2 A; f * D", "A -> ; A", "D -> ; D / 2"]
    return ft.Model(reactions, {"k": 50, "a": 0.02, "f": fast})


def by_hand(k, a, fast):
    """The LNA's means and covariances, (time, 2) and (time, 2, 2)."""

    def slope(_, z):
        (x, d), covariance, share = z[:2], z[2:].reshape(2, 2), max(z[1], 0) / 30
        free = 1 / (1 + share**2.5)
        rates = np.array([k * free, fast * a * x * (x - 1), fast * d, x, d / 2])
        slopes = [[0, -k * free**2 * share**1.5 / 12], [fast * a * (2 * x - 1), 0]]
        spread = CHANGES.T @ np.array([*slopes, [0, fast], [1, 0], [0, 0.5]]) @ covariance
        return [*rates @ CHANGES, *(spread + spread.T + CHANGES.T * rates @ CHANGES).ravel()]

    z = solve_ivp(slope, (0, 30), np.zeros(6), "LSODA", TIMES, rtol=1e-11, atol=1e-12).y.T
    return z[:, :2], z[:, 2:].reshape(-1, 2, 2)


@pytest.mark.parametrize(("fast", "kernel"), [(1e2, "auto"), (1e6, "auto"), (1e4, "torch")])
def test_fast_dimers_under_the_lna(fast, kernel, route):
    model, method, theta = dimers(fast), ft.LNA(kernel=kernel), np.array([50, 0.02])
    experiment, (means, covariances) = ft.Experiment(TIMES, 1, ["A", "D"]), by_hand(*theta, fast)
    sides = [[by_hand(*theta * np.exp(s * h), fast) for h in 1e-3 * np.eye(2)] for s in (1, -1)]
    shifts, spreads = (
        np.array([up[i] - down[i] for up, down in zip(*sides, strict=True)]) / 2e-3 for i in (0, 1)
    )
    inverse = np.linalg.inv(covariances)
    fisher = np.einsum("ita,tab,jtb->ij", shifts, inverse, shifts)
    fisher += np.einsum("itab,jtba->ij", inverse @ spreads, inverse @ spreads) / 2
    assert fim_error(ft.fisher(model, experiment, free=NAMES, method=method), fisher) < 1e-4

    k = torch.tensor(50.0, dtype=torch.float64, requires_grad=kernel == "auto")
    found = ft.solve(model, experiment, {"k": k}, method=method)
    np.testing.assert_allclose(found.mean("A").detach(), means[:, 0], rtol=1e-6)
    np.testing.assert_allclose(found.variance("D").detach(), covariances[:, 1, 1], rtol=1e-6)
    if k.requires_grad:
        found.variance("D").sum().backward()
        assert float(50 * k.grad) == pytest.approx(spreads[0, :, 1, 1].sum(), rel=1e-5)


def test_a_stiff_member_leaves_the_others_right():
    fast = [1, 1e7, 1e3]
    found = ft.solve(dimers(1), ft.Experiment(TIMES), {"f": fast}, method=ft.LNA()).variance("A")
    np.testing.assert_allclose(found, [by_hand(50, 0.02, f)[1][:, 0, 0] for f in fast], rtol=1e-6)


def test_robertsons_kinetics_upstream(route):
    odes = {"A": "1e4 * B * C - a * A", "B": "a * A - 1e4 * B * C - 3e7 * B^2", "C": "3e7 * B^2"}
    model = ft.Model([" -> X; 1e5 * B", "X -> ; X / 100"], {"a": 0.04}, odes=odes, initial={"A": 1})

    def mean(a):
        def slope(_, y):
            made, paired = a * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
            return [-made, made - paired, paired, 1e5 * y[1] - y[3] / 100]

        return solve_ivp(slope, (0, 4e3), [1, 0, 0, 0], "LSODA", times, rtol=1e-12, atol=1e-16).y[3]

    times, a = [40, 4000], torch.tensor(0.04, dtype=torch.float64, requires_grad=True)
    experiment, exact = ft.Experiment(times, 1, ["X"]), mean(0.04)
    slopes = (mean(0.04 * np.exp(1e-4)) - mean(0.04 / np.exp(1e-4))) / 2e-4
    np.testing.assert_allclose(ft.solve(model, experiment).mean("X"), exact, rtol=1e-6)
    assert float(ft.fisher(model, experiment)) == pytest.approx((slopes**2 / exact).sum(), rel=1e-5)
    ft.solve(model, experiment, {"a": a}, method=ft.Gaussian()).mean("X").sum().backward()
    assert float(0.04 * a.grad) == pytest.approx(slopes.sum(), rel=1e-5)


def test_an_ultrasensitive_cascade_has_a_gradient_in_its_input():
    def tier(above, own):
        return f"1e4 * ({above} * (1 - {own}) / (1.05 - {own}) - 0.4 * {own} / (0.05 + {own}))"

    odes = {"A": "(u - A) / 20", "B": tier("A", "B"), "C": tier("B", "C")}
    model = ft.Model([" -> X; 10 * C", "X -> ; X / 10"], inputs={"u": 0}, odes=odes)

    def mean(level):
        experiment = ft.Experiment([60], inputs={"u": ft.Steps([(0, level), (25, 0)])})
        return ft.solve(model, experiment, method=ft.LNA()).mean("X").sum()

    mean(level := torch.tensor(1.0, dtype=torch.float64, requires_grad=True)).backward()
    assert float(level.grad) == pytest.approx(float(mean(1.001) - mean(0.999)) / 2e-3, rel=1e-4)


def test_a_relaxation_oscillator():
    odes = {"A": "1000 * (A - A^3 / 3 - B + 0.5)", "B": "0.08 * (A + 0.7 - 0.8 * B)"}
    model = ft.Model([" -> X; 3 + A", "X -> ; X"], odes=odes, initial={"A": 1})

    def slope(_, y):
        a, b, x = y
        return [1000 * (a - a**3 / 3 - b + 0.5), 0.08 * (a + 0.7 - 0.8 * b), 3 + a - x]

    exact = solve_ivp(slope, (0, 60), [1, 0, 0], "LSODA", rtol=1e-11, atol=1e-12).y[2, -1]
    found = ft.solve(model, ft.Experiment([60]), method=ft.LNA()).mean("X")
    assert float(found) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("binding", [1, 100, 1000])
def test_an_enzyme_that_uses_up_its_substrate(binding):
    reactions = ["E + S -> C; b * E * S", "C -> E + S; 30 * b * C", "C -> E + P; k * C"]
    model = ft.Model(reactions, {"b": binding, "k": 1}, initial={"E": 50, "S": 200})
    found = ft.solve(model, ft.Experiment(range(60, 101, 10)), method=ft.LNA())
    np.testing.assert_allclose(found.mean("P"), 200, rtol=1e-9)
    assert not ft.fisher(model, ft.Experiment([90], 1, ["E", "P"]), method=ft.LNA()).any()


@pytest.mark.parametrize("fast", [1e6, 1e9])
def test_rounding_in_a_conserved_total_is_harmless_or_refused(fast):
    reactions = ["off -> on; r * off", "on -> off; 2 * r * on", " -> P; 3e5 * on"]
    model = ft.Model([*reactions, "P -> ; P + 1e-30 * P^2"], {"r": fast}, initial={"off": 1})
    try:
        found = ft.solve(model, ft.Experiment([800]), method=ft.LNA()).variance("P")
    except ft.LimitError as error:
        assert fast > 1e6 and "conserved total" in str(error)
    else:
        assert float(found) == pytest.approx(1e5 + 2e10 / (3 * fast + 1), rel=2e-5)
