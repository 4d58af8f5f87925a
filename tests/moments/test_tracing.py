"""Nonlinear ODEs as instructions give what their torch definition gives, gradients included."""

import numba
import numpy as np
import pytest
import torch

import fsptorch as ft
from fsptorch.engine.nonlinear.stages import TorchStages
from fsptorch.engine.scalar.elementary import exponential, logarithm
from fsptorch.engine.scalar.terms import Term, Untraceable
from fsptorch.engine.scalar.tracing import trace

RATES = [
    "1 / (1 + (Y / K)^n)",
    "exp(-Y / K) + n^(-Y / K)",
    "sqrt(1 + Y / K) * tanh(n + Y / K)",
    "log(2 + Y / K) + log2(n + Y) + log10(K + Y)",
    "3 + sin(Y / K) - cos(n * t + Y / 9)",
    "min(Y / K, 50) + max(n, Y / 900) + abs(-Y - K) / 9",
    "piecewise(Y / K, n > 1, 2) / (1 + Y^2 / 99) + floor(n) * (K != 3)",
]
METHODS = [
    lambda **kernel: ft.LNA(**kernel),
    lambda **kernel: ft.Gaussian(closure="lognormal", **kernel),
    lambda **kernel: ft.SampleMoments(closure="normal", **kernel),
]


def results(model, experiment, method, count):
    spread = torch.linspace(1, 1.2, count, dtype=torch.float64)
    theta = {name: (spread * value).requires_grad_() for name, value in model.parameters.items()}
    fisher = ft.fisher(model, experiment, theta, method=method)
    slopes = torch.autograd.grad(fisher.square().sum((1, 2)).log().sum(), [*theta.values()])
    return fisher.detach(), torch.stack(slopes)


def agree(monkeypatch, model, experiment, method, count=1):
    expected = results(model, experiment, method(kernel="torch"), count)
    monkeypatch.delattr(TorchStages, "__call__")
    for found, wanted in zip(results(model, experiment, method(), count), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-7 * float(wanted.abs().max()))


@pytest.mark.parametrize(
    ("rate", "method"),
    [(rate, METHODS[i % 2]) for i, rate in enumerate(RATES)] + [(RATES[0], METHODS[2])],
)
def test_each_function_and_closure(monkeypatch, rate, method):
    reactions = [f" -> X; 30 * ({rate})", "X -> X + Y; X / 2", "Y -> ; Y"]
    model = ft.Model(reactions, {"K": 20, "n": 1.5}, initial={"X": 20, "Y": 20})
    agree(monkeypatch, model, ft.Experiment([0.3], 1, ["X", "Y"]), method)


@pytest.mark.parametrize("count", [1, 33, 70])
def test_varying_inputs_and_odes_in_whole_and_part_vectors(monkeypatch, count):
    model = ft.Model(
        [" -> X; 40 * A / (1 + X / K)", "X -> ; X"],
        {"K": 20, "a": 2},
        inputs={"u": 0},
        odes={"A": "u - a * A^1.5"},
    )
    experiment = ft.Experiment([0.5], 1, ["X"], {"u": ft.Decaying({0: 1}, 1)})
    agree(monkeypatch, model, experiment, METHODS[0], count)


def test_equations_are_kept_but_no_parameter_or_function_is():
    weight = torch.tensor(1.0, dtype=torch.float64)
    reactions, functions = [" -> X; k * f(1) / (1 + 0 * X)"], {"f": lambda x: weight * x}
    model = ft.Model(reactions, {"k": 1}, functions=functions)
    for k, factor in (1, 1), (2, 1), (2, 3):
        weight.fill_(factor)
        found = ft.solve(model, ft.Experiment([2]), {"k": k}, method=ft.LNA()).mean("X")
        assert float(found) == pytest.approx(2 * k * factor)


@pytest.mark.parametrize("function", [torch.erf, lambda x: x * float(x[0]), lambda x: x.cumsum(0)])
def test_what_has_no_rule_is_not_traced(function):
    with pytest.raises(Untraceable):
        trace(function, [Term(), Term()], most=100)


def test_the_elementary_functions_are_right_to_rounding():
    both = numba.njit(lambda x, y: (exponential(x), logarithm(y)))
    x = np.random.default_rng(0).uniform(-1, 1, 3000) * np.repeat([1e-9, 1, 690], 1000)
    expected = np.stack([np.exp(x), np.log(np.exp(x))], 1)
    np.testing.assert_allclose([*map(both, x, np.exp(x))], expected, rtol=1e-15)
