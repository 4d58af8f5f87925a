import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.integrate import quad, solve_ivp
from scipy.special import lambertw

import fsptorch as ft
from fsptorch.fsp import block
from fsptorch.fsp.states import StateSet
from tests.catalogue import fim_error, poisson, total_error

DRIVEN = ft.Model([" -> X; k * u", "X -> ; g * X"], {"k": 100, "g": 0.1}, inputs={"u": 0})
PULSE_MEAN = 1000 * (np.exp(-2.85) - np.exp(-2.9))


def mean_at_30(birth, **options):
    model = ft.Model([f" -> X; 100 * ({birth})", "X -> ; 0.1 * X"], **options)
    return float(ft.solve(model, ft.Experiment([30])).mean("X"))


def area(function, begin, end):
    return quad(lambda t: 100 * function(t) * np.exp(0.1 * (t - 30)), begin, end, epsabs=1e-13)[0]


@pytest.mark.parametrize(
    ("birth", "mean"),
    [
        ("1 <= t <= 1.5", PULSE_MEAN),
        ("(t > 1) * (t < 1.5)", PULSE_MEAN),
        ("1e4 * (abs(t - 7.123) < 1e-6)", area(lambda t: 1e4, 7.123 - 1e-6, 7.123 + 1e-6)),
        ("exp(-((t - 5) / 1e-3)^2)", area(lambda t: np.exp(-(((t - 5) / 1e-3) ** 2)), 4.99, 5.01)),
        (
            "exp(-(log(t / 5) / 1e-4)^2)",
            area(lambda t: np.exp(-((np.log(t / 5) / 1e-4) ** 2)), 4.99, 5.01),
        ),
        ("max(0, 1 - 500 * abs(t - 9))", area(lambda t: 1 - 500 * abs(t - 9), 8.998, 9.002)),
        ("1e6 * t * exp(-1e4 * t)", area(lambda t: 1e6 * t * np.exp(-1e4 * t), 0, 0.01)),
        ("t - 10 * floor(t / 10) < 0.01", sum(area(lambda t: 1, a, a + 0.01) for a in (0, 10, 20))),
        (
            "sin(t / 4) > 0.999999",
            area(lambda t: 1, *(2 * np.pi + np.array([-4, 4]) * np.arccos(0.999999))),
        ),
        (
            "t / 1e3 + exp(-((t - 5) / 1e-3)^2) / 200",
            area(lambda t: t / 1e3, 0, 30)
            + area(lambda t: np.exp(-(((t - 5) / 1e-3) ** 2)), 4.99, 5.01) / 200,
        ),
    ],
)
def test_no_pulse_in_an_expression_is_stepped_over(birth, mean):
    assert mean_at_30(birth) == pytest.approx(mean, rel=1e-5)


def test_nor_is_one_in_a_python_function():
    def blip(t):
        return torch.where((t - 1.25).abs() < 1e-3, 1.0, 0.0)

    exact = area(lambda t: 1, 1.249, 1.251)
    assert mean_at_30("blip(t)", functions={"blip": blip}) == pytest.approx(exact, rel=1e-5)
    found = ft.solve(DRIVEN, ft.Experiment([30], inputs={"u": blip})).mean("X")
    assert float(found) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("times", [[4], [0, 0.5, 0.5, 4, 1e-9]])
def test_birth_at_rate_t_on_any_grid(times):
    found = ft.solve(ft.Model([" -> X; t"]), ft.Experiment(times)).mean("X")
    np.testing.assert_allclose(found, np.array(times) ** 2 / 2, rtol=1e-5, atol=1e-9)


SERIES = np.linspace(2, 20, 40), np.random.default_rng(0).uniform(0, 0.1, 40)


@pytest.mark.parametrize(
    ("signal", "mean"),
    [
        (ft.Pulses(1, 0.01, 7, 3, 2), sum(area(lambda t: 2, a, a + 0.01) for a in (1, 8, 15))),
        (ft.Pulses(1, 0.25, 0.25, 2), PULSE_MEAN),
        (
            ft.Ramp({2: 0, 12: 0.1}),
            area(lambda t: (t - 2) / 100, 2, 12) + area(lambda t: 0.1, 12, 30),
        ),
        (
            ft.Ramp(zip(*SERIES, strict=True)),
            sum(
                area(lambda t: np.interp(t, *SERIES), a, b)
                for a, b in zip(SERIES[0], [*SERIES[0][1:], 30], strict=True)
            ),
        ),
        (
            ft.Decaying({1: 1, 4: 1, 6: 0}, half_life=2),
            area(lambda t: 2 ** ((1 - t) / 2), 1, 4) + area(lambda t: 2 ** ((4 - t) / 2), 4, 6),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_signals(signal, mean):
    found = ft.solve(DRIVEN, ft.Experiment([30], inputs={"u": signal})).mean("X")
    assert float(found) == pytest.approx(mean, rel=1e-5)


def test_varying_designs_and_samples_together_equal_one_at_a_time():
    model = DRIVEN.replace(reactions=[" -> X; k * u / 20 * (t > g)", "X -> ; X"])
    signals = [ft.Decaying({0: 1, 1: 1}, 1), ft.Decaying({0: 1, 2: 0}, 1), ft.Ramp({1: 0, 2: 1}), 1]
    designs = [ft.Experiment([1, 1.5, 3], 1, ["X"], {"u": signal}) for signal in signals]
    g = [0.3, 1.0, 1.2]
    together = ft.fisher(model, designs, {"g": g})
    for s, d in np.ndindex(3, 4):
        alone = ft.fisher(model, designs[d], {"g": g[s]})
        torch.testing.assert_close(together[s, d], alone, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("kernel", "stepper"), [("auto", "RungeKutta"), ("torch", "Magnus")])
def test_a_way_through_when_the_factors_do_not_fit(kernel, stepper):
    reactions = [" -> A; 300 * (1 + sin(t))", "A -> B; 300 * A", "B -> ; 20 * B"]
    method = ft.FSP(integrator=ft.Automatic(kernel), memory=1e6)
    solution = ft.solve(ft.Model(reactions), ft.Experiment([0.2]), method=method)

    def arrivals(t):
        return 300 * (1 + np.sin(t)) * (np.exp(20 * t - 4) - np.exp(300 * t - 60)) * 300 / 280

    assert solution.integrator == stepper
    assert float(solution.mean("B")) == pytest.approx(quad(arrivals, 0, 0.2)[0], rel=1e-5)


RELAY = ft.Model(
    [" -> A; k * (1 + sin(2 * t))", "A -> B; e * A", "B -> ; g * (1 + 3 * exp(-t)) * B"],
    {"k": 12, "e": 1.5, "g": 0.4},
)


def relayed(k, e, g):
    """The means of A and B at t = 1 and 4. They are independent and Poisson."""

    def slope(t, y):
        return k * (1 + np.sin(2 * t)) - e * y[0], e * y[0] - g * (1 + 3 * np.exp(-t)) * y[1]

    return solve_ivp(slope, (0, 4), [0j, 0j], "DOP853", [1, 4], rtol=1e-12, atol=1e-12).y


def test_a_wide_set_with_a_varying_birth_and_decay():
    k, experiment = np.array([12.0, 7.0]), ft.Experiment([1, 4], 1, ["A", "B"])
    solution = ft.solve(RELAY, experiment, {"k": k})
    assert solution.integrator == "RungeKutta"
    joint, fims = solution.marginal("A", "B"), ft.fisher(RELAY, experiment, {"k": k})
    for own, p, fim in zip(k, joint, fims, strict=True):
        moved = [relayed(*row) for row in [own, 1.5, 0.4] * (1 + 1e-20j * np.eye(3))]
        means, slopes = moved[0].real, np.imag(moved).reshape(3, -1) * 1e20
        a, b = (
            stats.poisson.pmf(np.arange(n), mean[:, None])
            for n, mean in zip(p.shape[1:], means, strict=True)
        )
        assert (p - torch.tensor(a[:, :, None] * b[:, None])).abs().sum((1, 2)).max() < 1e-6
        assert fim_error(fim, slopes / means.ravel() @ slopes.T) < 1e-4


def test_the_far_tail_does_not_follow_the_rounding_at_a_flat_zero(monkeypatch):
    monkeypatch.setattr("fsptorch.engine.march._MOST_FAILURES", 0)
    model = ft.Model([" -> X; 3 * (1 - cos(t))"])
    found = ft.log_likelihood(
        model, ft.read_cells(pd.DataFrame({"time": [3], "X": [70]}), counts=["X"])
    )
    assert float(found) == pytest.approx(stats.poisson.logpmf(70, 9 - 3 * np.sin(3)), rel=1e-6)


def test_the_adjoint_pass_on_a_wide_set():
    time, g = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in ([1.0], 0.4))
    ft.solve(RELAY, ft.Experiment(time), {"g": g}).mean("B").backward()
    a, b = relayed(12, 1.5, 0.4 + 1e-20j)[:, 0]
    exact = 1.5 * a.real - 0.4 * (1 + 3 / np.e) * b.real, 1e20 * b.imag
    assert (float(time.grad), float(g.grad)) == pytest.approx(exact, rel=1e-6)


def test_a_wide_set_beside_a_varying_rate_that_it_does_not_feel():
    steady = RELAY.replace(reactions=[" -> A; k", "A -> B; e * A", "B -> ; g * B"])
    beside = steady.replace(reactions=[*steady.__getstate__()["reactions"], " -> Z; t"])
    found, exact = (ft.fisher(m, ft.Experiment([3], 1, ["A", "B"])) for m in (beside, steady))
    assert fim_error(found, exact) < 1e-4


def test_a_wide_set_keeps_a_cell_far_in_the_tail():
    cell = {"time": [4], "A": [45], "B": [70]}
    exact = stats.poisson.logpmf([45, 70], relayed(12, 1.5, 0.4).real[:, 1]).sum()
    found = ft.log_likelihood(RELAY, ft.read_cells(pd.DataFrame(cell), counts=["A", "B"]))
    assert exact < -60
    assert float(found) == pytest.approx(exact, rel=1e-6)


def test_upstream_odes_start_at_rest_with_their_sensitivities():
    model = ft.Model(
        [" -> X; Y", "X -> ; X"],
        {"a": 6, "d": 2},
        inputs={"u": 1},
        odes={"Y": "a * u - d * Y"},
        initial=ft.Stationary(),
    )
    found = ft.fisher(model, ft.Experiment([0, 1], 1, ["X"]))
    assert fim_error(found, 2 * 3 * np.array([[1, -1], [-1, 1]])) < 1e-4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reactions": [" -> X; 1 / (2 - t)^2"]}, ft.ModelError, "blows up at t = 2 "),
        ({"reactions": [" -> X; 2 - t"]}, ft.ModelError, r"reaction 1.* negative .* t = 2\."),
        ({"reactions": [" -> X; t > X"]}, ft.InputError, "both a count and time"),
        ({"reactions": [" -> X; sin(1e5 * t) > 0"]}, ft.LimitError, "thousands of times"),
        (
            {"reactions": [" -> X; 1 / Y"], "odes": {"Y": "Y^2"}, "initial": {"Y": 1}},
            ft.LimitError,
            "past t = 1 ",
        ),
        ({"reactions": [" -> X; Y"], "odes": {"Y": "X"}}, ft.InputError, 'reads "X"'),
        ({"reactions": [" -> X; Y"], "odes": {"Y": "Y < 1"}}, ft.InputError, "continuous"),
        (
            {"reactions": [" -> X; f(X)"], "functions": {"f": lambda: 1}},
            ft.InputError,
            'function "f" must map',
        ),
        (
            {"reactions": [" -> X; f(X)"], "functions": {"f": torch.nn.Linear(1, 1)}},
            ft.InputError,
            "float64",
        ),
        ({"reactions": [" -> geometric(X) X; 1"]}, ft.InputError, "only parameters"),
        ({"reactions": [" -> geometric(-1) X; 1"]}, ft.ModelError, "mean is -1"),
        ({"reactions": ["geometric(2) X -> ; 1"]}, ft.InputError, "among its products"),
    ],
)
def test_trouble_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ft.solve(ft.Model(**options), ft.Experiment([3]))


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_odes_may_be_in_any_units(unit):
    model = ft.Model([" -> X; 9 * Y / c", "X -> ; 2 * X"], {"c": unit}, odes={"Y": "c - Y"})
    found = ft.solve(model, ft.Experiment([3])).mean("X")
    assert float(found) == pytest.approx(4.5 * np.expm1(-3) ** 2, rel=1e-7)


def test_a_function_cannot_hide_a_pulse():
    def mean(function):
        return float(
            ft.solve(
                ft.Model([" -> X; 100 * u"], inputs={"u": 0}),
                ft.Experiment([30], inputs={"u": function}),
            ).mean("X")
        )

    def table(t):
        return np.interp(t.numpy(), [1.01, 1.02, 1.03], [0, 1, 0])

    assert mean(lambda t: torch.greater(t, 1.01) * torch.less(t, 1.02)) == pytest.approx(
        1, rel=1e-6
    )
    assert mean(ft.Curve(table, kinks=[1.01, 1.02, 1.03])) == pytest.approx(1, rel=1e-6)
    with pytest.raises(ft.InputError, match="could hide a short pulse"):
        mean(table)


@pytest.mark.parametrize("end", [10, 300, 1440])
def test_a_threshold_that_is_crossed_only_briefly(end):
    model = ft.Model([" -> X; 10 * (K > 0.365)"], odes={"S": "-S", "K": "S - K"}, initial={"S": 1})
    first, last = (-lambertw(-0.365, branch).real for branch in (0, -1))  # K = t exp(−t).
    mean = ft.solve(model, ft.Experiment([2, end])).mean("X")
    np.testing.assert_allclose(mean, 10 * (last - first), 1e-5)
    model = ft.Model([" -> X; 1e3 * (t * (74.6 - t) > 1391.2899)"])
    assert ft.solve(model, ft.Experiment([40 + end])).mean("X") == pytest.approx(20, 1e-5)


def test_a_varying_rate_that_changes_nothing_observed():
    model = ft.Model(["G -> G + RNA; k * G * (1 + sin(t))"], {"k": 1}, initial={"G": 2})
    assert ft.fisher(model, ft.Experiment([1], 1, ["G"])) == 0


@pytest.mark.parametrize("levels", [[1, 0], [0.02, 0, 0.5, 0.1], np.linspace(0, 2, 40)], ids=len)
def test_a_train_of_pulses_keeps_its_set_while_that_suffices(levels, monkeypatch):
    levels, built = np.resize(levels, 40), []
    monkeypatch.setattr(block, "StateSet", lambda *a: built.append(a) or StateSet(*a))
    experiment = ft.Experiment([20, 40], 1, ["X"], {"u": ft.Steps(dict(enumerate(levels)))})

    def means(k, g):
        ends = np.array([[20], [40]]) - np.arange(1, 41)
        return (k * levels * -np.expm1(-g) / g * np.exp(-g * ends) * (ends >= 0)).sum(1)

    found = ft.solve(DRIVEN, experiment, {"k": 10}).marginal("X").numpy()
    assert total_error(found, np.array([poisson(m, 400) for m in means(10, 0.1)])) < 1e-6
    assert len(built) < 30
    slopes = np.array([means(10, 0.1), means(10, 0.1 + 1e-21j).imag * 1e20])
    fim = ft.fisher(DRIVEN, experiment, {"k": 10})
    assert fim_error(fim, slopes / slopes[0] @ slopes.T) < 1e-4


def test_bursts_summed_along_lines_agree_with_those_taken_size_by_size():
    reactions = ["M -> geometric(b) X; 2 * M", " -> geometric(c) M; k / (1 + X)", "X -> ; X"]
    model = ft.Model(reactions, {"k": 0.3, "b": 0.2, "c": 0.05}, initial={"X": 3})
    experiment, theta = ft.Experiment([0.4], 1, ["M", "X"]), {"b": [0.2, 0.1]}
    short, whole = (
        ft.fisher(model, experiment, theta, method=ft.FSP(integrator=ft.Chebyshev(kernel)))
        for kernel in ("numba", "torch")
    )
    torch.testing.assert_close(short, whole, rtol=1e-7, atol=1e-9)


def test_bursts_that_share_a_jump_in_a_narrow_band():
    reactions = [" -> geometric(0.05) X; t", " -> X; 2", "X -> ; X"]
    found = ft.solve(ft.Model(reactions), ft.Experiment([3])).mean("X")
    assert float(found) == pytest.approx(0.05 * (2 + np.exp(-3)) - 2 * np.expm1(-3), rel=1e-5)


@pytest.mark.parametrize("method", [ft.FSP(), ft.SampleMoments()], ids=repr)
def test_a_threshold_on_a_sum_of_narrow_bells(method):
    bells = " + ".join(f"exp(-((t - {at}) / 1e-3)^2)" for at in (15.3, 37.7))
    model = ft.Model([f" -> X; 1e5 * ({bells} > 0.999)"])
    found = ft.solve(model, ft.Experiment([100]), method=method).mean("X")
    assert float(found) == pytest.approx(400 * np.sqrt(-np.log(0.999)), rel=1e-5)
