import numpy as np
import pytest
import torch

import fsptorch as ft

LAWS = {"a": ft.CIR("k", "v", 0.5)}
CASES = {
    "cumulants": ([" -> X; a * u", "X -> ; X"], ft.SampleMoments()),
    "raw": ([" -> G; 2", "G -> ; G", " -> X; a * G * u", "X -> ; X"], ft.Gaussian()),
    "varying": ([" -> X; a * u * (1 + (t > v) * t)", "X -> ; X"], ft.Gaussian()),
    "lna": ([" -> X; a * u * (1 + (t > v)) / (1 + X / 5)", "X -> ; X"], ft.LNA()),
    "closure": ([" -> X; 9 * a * u", "X -> ; X + X^2 / 50"], ft.Gaussian(closure="lognormal")),
}


@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_variable(name, stationary):
    (reactions, method), initial = CASES[name], ft.Stationary() if stationary else None
    model = ft.Model(
        reactions, {"k": 3, "v": 0.4}, inputs={"u": 0.5}, extrinsic=LAWS, initial=initial
    )

    def results(x):
        k, v, level, switch, time, cells = x
        experiment = ft.Experiment(
            [0.5, time], [1, cells], ["X"], {"u": ft.Steps([(switch, level)])}
        )
        theta = {"k": k, "v": v}
        information = ft.fisher(model, experiment, theta, free=["k"], method=method)
        return (
            information.sum()
            + ft.solve(model, experiment, theta, method=method).variance("X").log().sum()
        )

    x = torch.tensor([3, 0.4, 2, 0.7, 1.2, 2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(results, x, eps=1e-3, atol=1e-5, rtol=1e-4)


def test_the_weights_of_a_module():
    weight = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)

    def mean(w):
        model = ft.Model(
            [" -> X; f(X)", "X -> ; X"], functions={"f": lambda x: 5 * torch.exp(-w * x)}
        )
        return ft.solve(model, ft.Experiment([1]), method=ft.LNA()).variance("X")

    assert torch.autograd.gradcheck(mean, weight, eps=1e-4, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("rest", "initial"), [(0.0, None), (1.0, ft.Stationary())])
@pytest.mark.parametrize("upstream", [False, True])
def test_a_level_that_leaves_everything_at_rest(upstream, rest, initial):
    """Steps of any length would do for the solution, but not for its gradient."""
    if upstream:
        parts = {"reactions": [" -> X; Y", "X -> ; X"], "odes": {"Y": "u - Y"}}
        exact = 1 - 11 * np.exp(-10)
    else:
        parts = {"reactions": [" -> X; 2 * u", "X -> ; X + X^2"]}
        decay = 1 + 2 * rest
        exact = -2 * np.expm1(-10 * decay) / decay
    model = ft.Model(**parts, inputs={"u": rest}, initial=initial)
    level = torch.tensor(rest, dtype=torch.float64, requires_grad=True)
    experiment = ft.Experiment([10], inputs={"u": ft.Steps([(0, level)])})
    ft.solve(model, experiment, method=ft.LNA()).mean("X").sum().backward()
    assert float(level.grad) == pytest.approx(exact, rel=1e-6)


def test_a_closure_with_many_equations():
    reactions = [" -> A; k", "2 A -> B; A * (A - 1) / 40", "B -> C; B", "C -> ; C"]
    model = ft.Model(reactions, {"k": 30}, initial={"A": 20, "B": 10, "C": 10})
    experiment, method = ft.Experiment([0.2], 1, ["C"]), ft.SampleMoments(closure="normal")
    k = torch.tensor(30.0, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda k: ft.fisher(model, experiment, {"k": k}, method=method).log(), k, eps=1e-2
    )
