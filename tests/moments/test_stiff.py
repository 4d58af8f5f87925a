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
