"""The LNA and the closures, held against their equations written out by hand."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import fsptorch as ft
from tests.catalogue import fim_error

TIMES = [0.5, 2, 6]
DIMERS = ft.Model(
    [" -> X; k", "2 X -> ; c * X * (X - 1) / 2"], {"k": 40, "c": 0.1}, initial={"X": 3}
)
TOGGLE = ft.Model(
    [
        " -> x; 5 + k / (1 + (y / 20)^n)",
        "x -> ; x",
        " -> y; 3 + 40 / (1 + a * x^2)",
        "y -> ; g * y",
    ],
    {"k": 50, "n": 2.1, "a": 0.002, "g": 1.2},
)


def by_hand(slope, start, times=TIMES):
    return solve_ivp(slope, (0, times[-1]), start, "DOP853", times, rtol=1e-12, atol=1e-12).y.T


def toggle_lna(k, n, a, g):
    def slope(_, v):
        (x, y), cov = v[:2] + 1e-30, v[2:].reshape(2, 2)
        hill = (y / 20) ** n
        make = np.array([5 + k / (1 + hill), 3 + 40 / (1 + a * x**2)])
        jacobian = [
            [-1, -k * n * hill / y / (1 + hill) ** 2],
            [-80 * a * x / (1 + a * x**2) ** 2, -g],
        ]
        spread, lose = jacobian @ cov, np.array([x, g * y])
        return np.append(make - lose, spread + spread.T + np.diag(make + lose))

    return by_hand(slope, np.zeros(6))


def test_the_lna_of_a_toggle_switch():
    theta = np.array(list(TOGGLE.parameters.values()))
    path = toggle_lna(*theta)
    slopes = [
        (toggle_lna(*theta * np.exp(h)) - toggle_lna(*theta * np.exp(-h))) / 2e-5
        for h in 1e-5 * np.eye(4)
    ]
    slopes, inverse = np.array(slopes), np.linalg.inv(path[:, 2:].reshape(-1, 2, 2))
    shares = inverse @ slopes[..., 2:].reshape(4, -1, 2, 2)
    exact = np.einsum("ita,tab,jtb->ij", slopes[..., :2], inverse, slopes[..., :2])
    exact += np.einsum("itab,jtba->ij", shares, shares) / 2
    experiment = ft.Experiment(TIMES, 1, ["x", "y"])
    assert fim_error(ft.fisher(TOGGLE, experiment, method=ft.LNA()), exact) < 1e-5
    solution = ft.solve(TOGGLE, experiment, method=ft.LNA())
    np.testing.assert_allclose(solution.covariance("x", "y"), path[:, 3], rtol=1e-6)
    assert "linear noise" in repr(solution) and not solution.cumulant(*"xxy").any()


@pytest.mark.parametrize("closure", ["normal", "lognormal"])
def test_closures_of_order_2(closure):
    def slope(_, m):
        third = 3 * m[0] * m[1] - 2 * m[0] ** 3 if closure == "normal" else (m[1] / m[0]) ** 3
        return [40 - 0.1 * (m[1] - m[0]), 40 * (2 * m[0] + 1) - 0.2 * (third - 2 * m[1] + m[0])]

    mean, square = by_hand(slope, [3, 9]).T
    solution = ft.solve(DIMERS, ft.Experiment(TIMES), method=ft.Gaussian(closure=closure))
    np.testing.assert_allclose(solution.mean("X"), mean, rtol=1e-7)
    np.testing.assert_allclose(solution.variance("X"), square - mean**2, rtol=1e-6)
    assert solution.approximation == f"{closure} closure above order 2"


@pytest.mark.parametrize("closure", ["normal", "lognormal"])
@pytest.mark.parametrize(
    ("model", "name"), [(DIMERS, "X"), (TOGGLE.replace(initial={"x": 30, "y": 15}), "x")]
)
def test_a_higher_order_comes_closer_to_the_fsp(closure, model, name):
    experiment = ft.Experiment([1], 1, [name])
    exact = ft.solve(model, experiment).variance(name)
    low, high = (
        (
            ft.solve(model, experiment, method=ft.Gaussian(closure=closure, order=n)).variance(name)
            / exact
            - 1
        ).abs()
        for n in (2, 4)
    )
    assert high < low / 2 and high < 3e-3
    full, part = (
        ft.fisher(model, experiment, method=m).diagonal()
        for m in (ft.FSP(), ft.SampleMoments(closure=closure))
    )
    torch.testing.assert_close(part, full, rtol=0.03, atol=0)


def test_functions_are_expanded_as_formulas_are():
    formula = ft.Model(
        [" -> X; k / (1 + exp(X / h - 2)) * log(4 + X)", "X -> ; min(X, 99)"], {"k": 9, "h": 8}
    )
    function = formula.replace(
        reactions=[" -> X; k * f(X, h)", "X -> ; X"],
        functions={"f": lambda x, h: torch.sigmoid(2 - x / h) * (3 + x).log1p()},
    )
    experiment, method = ft.Experiment([1, 2], 1, ["X"]), ft.Gaussian(closure="normal")
    assert fim_error(*(ft.fisher(m, experiment, method=method) for m in (formula, function))) < 1e-6


@pytest.mark.parametrize("method", [ft.LNA(), ft.SampleMoments(closure="normal")], ids=repr)
def test_a_stationary_start_is_a_long_wait(method):
    resting = ft.fisher(
        DIMERS.replace(initial=ft.Stationary()), ft.Experiment([0], 1, ["X"]), method=method
    )
    assert (
        fim_error(resting, ft.fisher(DIMERS, ft.Experiment([20], 1, ["X"]), method=method)) < 1e-5
    )


def test_pulses_odes_and_free_delays_reach_the_nonlinear_equations():
    """A vanishing nonlinear term changes the route, but not the answer."""
    reactions = [" -> X; k * u * Y * (t > s) + 90 * (1 < t < 1.01)", "X -> ; X + e * X^2"]
    values = {"k": 9, "s": 0.3, "d": 2, "e": 0}
    model = ft.Model(reactions, values, inputs={"u": 0}, odes={"Y": "1 - d * Y"})
    linear = model.replace(reactions=[reactions[0], "X -> ; X"])
    designs = [
        ft.Experiment([0.5, 1.5, 2], 1, ["X"], {"u": u})
        for u in (ft.Ramp({0: 1, 1: 2}), ft.Pulses(0, 0.4, 1, 2))
    ]
    found, exact = (
        ft.fisher(m, designs, {"s": [0.1, 0.3]}, free=["k", "s", "d"], method=ft.LNA()).flatten(
            0, 1
        )
        for m in (model, linear)
    )
    assert max(map(fim_error, found, exact)) < 1e-5


def test_both_ways_of_writing_a_pair_agree():
    other = DIMERS.replace(reactions=[" -> X; k", "X + X -> ; c * (X^2 - X) / 2"])
    experiment, method = ft.Experiment([1], 1, ["X"]), ft.SampleMoments(closure="normal")
    assert fim_error(*(ft.fisher(m, experiment, method=method) for m in (DIMERS, other))) < 1e-6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DIMERS, "do not close: reaction 2.*higher one.*closure="),
        (TOGGLE, "do not close: reaction 1.*no polynomial"),
        (
            ft.Model([" -> X; 1", "X -> ; g * X"], extrinsic={"g": ft.Static(1, 0.1)}),
            "do not close",
        ),
    ],
)
def test_no_closure_is_applied_unasked(model, message):
    with pytest.raises(ft.InputError, match=message):
        ft.solve(model, ft.Experiment([1]), method=ft.SampleMoments())


def test_an_impossible_covariance_is_an_error():
    model = ft.Model(["A + B -> ; 5 * A * B"], initial={"A": 3, "B": 2})
    with pytest.raises(ft.LimitError, match=r"approximation gives .* no counts can have, at t"):
        ft.solve(model, ft.Experiment([0.3, 1]), method=ft.Gaussian(closure="normal"))


def test_a_threshold_and_a_blow_up_are_refused():
    with pytest.raises(ft.InputError, match="jumps at a threshold"):
        ft.solve(ft.Model([" -> X; 1 + (X > 3)"]), ft.Experiment([1]), method=ft.LNA())
    with pytest.raises(ft.LimitError, match=r"past t = (1|0\.99)"):
        ft.solve(ft.Model([" -> X; X^2"], initial={"X": 1}), ft.Experiment([2]), method=ft.LNA())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ft.LNA(closure="normal"), "takes no closure"),
        (lambda: ft.Gaussian(closure="Normal"), 'Did you mean "normal"'),
        (lambda: ft.Gaussian(order=3), "Name a closure"),
        (lambda: ft.solve(DIMERS, ft.Experiment([1]), method=ft.LNA), "method must be"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ft.InputError, match=message):
        make()


@pytest.mark.parametrize("closure", ["normal", "lognormal"])
def test_closures_from_an_empty_start(closure):
    reactions = [" -> A; 50", "A -> ; A", " -> B; 200 * A^n / (30^n + A^n)", "B -> ; B"]
    for model, name in (ft.Model(reactions, {"n": 1.5}), "B"), (DIMERS.replace(initial={}), "X"):
        found, exact = (
            ft.solve(model, ft.Experiment([2]), method=m)
            for m in (ft.SampleMoments(closure=closure), ft.FSP())
        )
        torch.testing.assert_close(found.mean(name), exact.mean(name), rtol=5e-3, atol=0)
        torch.testing.assert_close(found.variance(name), exact.variance(name), rtol=2e-2, atol=0)


def test_a_stiff_gene_comes_to_rest_and_a_saddle_does_not():
    reactions = ["G -> H; 30 * G * P", "H -> G; 300 * H", " -> P; 10 * G", "P -> ; 0.005 * P"]
    found = ft.stationary(ft.Model(reactions, initial={"G": 1}), method=ft.LNA())
    assert float(found.mean("P")) == pytest.approx(np.sqrt(25 + 20_000) - 5, rel=1e-7)
    even = [" -> x; 50 / (1 + (y / 9)^3)", "x -> ; x", " -> y; 50 / (1 + (x / 9)^3)", "y -> ; y"]
    with pytest.raises(ft.LimitError, match=r"no stable point|no counts can have"):
        ft.stationary(ft.Model(even), method=ft.LNA())


@pytest.mark.parametrize("fast", [10, 1e3, 1e8])
def test_rounding_in_a_conserved_total_does_not_move_the_point_of_rest(fast):
    """A variance in the total would reach the protein's magnified by 1e10."""
    reactions = ["G -> H; f * G * P / 1e6", "H -> G; f * H", " -> P; 1e3 * G", "P -> ; P / 100"]
    model, mean = ft.Model(reactions, {"f": fast}, initial={"G": 1}), 5e5 * (np.sqrt(1.4) - 1)
    off, on = 1 + mean / 1e6, mean / 1e5
    lyapunov = [[off, on / 1e6, 0], [1e3 / fast, -off - 0.01 / fast, -on / 1e6], [0, -1e3, 0.01]]
    variance = np.linalg.solve(lyapunov, [1 - on, 0, 1e3 * on])[2]
    found = ft.stationary(model, method=ft.LNA())
    assert float(found.mean("P")) == pytest.approx(mean, rel=1e-6)
    assert float(found.variance("P")) == pytest.approx(variance, rel=1e-6)


def test_a_member_is_as_accurate_in_a_batch_as_alone():
    """The base of the power is negative in one member only."""
    model = ft.Model(
        [" -> X; 20 / (1 + ((X - c) / 9)^n)", "X -> ; X"], {"c": 1, "n": 2}, initial={"X": 1}
    )
    experiment, method = ft.Experiment([0.3, 2], 1, ["X"]), ft.Gaussian(closure="normal")
    found = ft.fisher(model, experiment, {"c": [0.5, 30]}, free=["c"], method=method)
    for fim, c in zip(found, [0.5, 30], strict=True):
        alone = ft.fisher(model, experiment, {"c": c}, free=["c"], method=method)
        assert fim_error(fim, alone) < 1e-5


def test_errors_do_not_pile_up_over_sixty_turns_of_predator_and_prey():
    reactions = ["X -> 2 X; X", "X + Y -> 2 Y; X * Y / 1e4", "Y -> ; 1.3 * Y"]
    model, changes = (
        ft.Model(reactions, initial={"X": 5000, "Y": 3000}),
        np.array([[1, -1, 0], [0, 1, -1]]),
    )

    def slope(_, z):
        (x, y), covariance = z[:2], z[2:].reshape(2, 2)
        rates = np.array([x, x * y / 1e4, 1.3 * y])
        spread = changes @ np.array([[1, 0], [y / 1e4, x / 1e4], [0, 1.3]]) @ covariance
        return [*changes @ rates, *(spread + spread.T + changes * rates @ changes.T).ravel()]

    times = np.linspace(400 / 3, 400, 3)
    exact = solve_ivp(
        slope, (0, 400), [5000, 3000, 0, 0, 0, 0], "DOP853", times, rtol=1e-12, atol=1e-9
    ).y
    found = ft.solve(model, ft.Experiment(times), method=ft.LNA())
    for name, row in ("X", 2), ("Y", 5):
        np.testing.assert_allclose(found.variance(name).sqrt(), exact[row] ** 0.5, rtol=1e-5)


def assert_promised(found, mean, variance):
    np.testing.assert_allclose(found.mean("X"), mean, 1e-5, 1e-9)
    np.testing.assert_allclose(found.variance("X").sqrt(), variance**0.5, 1e-5, 1e-9)


@pytest.mark.parametrize("decay", ["X", "X + 0 * X^2"], ids=["linear", "nonlinear"])
@pytest.mark.parametrize(("start", "leak"), [(1e4, 0), (0, 1e-13), (0, 1e-16)])
def test_a_species_that_is_almost_absent(decay, start, leak):
    model = ft.Model([f" -> X; {leak}", f"X -> ; {decay}"], initial={"X": start})
    times = np.array([1, 5, 30, 38, 42, 46, 50])
    left, made = np.exp(-times), -leak * np.expm1(-times)
    found = ft.solve(model, ft.Experiment(times), method=ft.LNA())
    assert_promised(found, start * left + made, start * left * (1 - left) + made)


@pytest.mark.parametrize("days", [40, 100])
def test_a_mean_that_regrows_from_almost_nothing(days, route):
    """The vanishing term makes the equations nonlinear, and leaves a birth and death process."""
    reactions = ["X -> 2 X; b * X", "X -> ; 2 * u * X + 0 * X^2"]
    model = ft.Model(reactions, {"b": 1}, inputs={"u": 0}, initial={"X": 100})
    experiment = ft.Experiment([2 * days], inputs={"u": ft.Steps({0: 1, days: 0})})
    b = torch.tensor(1.0, dtype=torch.float64, requires_grad=days == 40)
    found = ft.solve(model, experiment, {"b": b}, method=ft.LNA())
    assert found.mean("X").item() == pytest.approx(100, rel=1e-5)
    assert found.variance("X").item() == pytest.approx(400 * np.expm1(days), rel=2e-5)
    if b.requires_grad:
        found.mean("X").sum().backward()
        assert float(b.grad) == pytest.approx(200 * days, rel=1e-5)


def test_members_of_very_different_pace_take_turns_in_the_lanes():
    rate = np.random.default_rng(0).permutation(np.geomspace(0.01, 30, 600))[:, None]
    model = ft.Model(["X -> ; g * u * X + 0 * X^2"], {"g": 1}, inputs={"u": 1}, initial={"X": 50})
    experiment = ft.Experiment([0, 1, 3, 4], inputs={"u": ft.Steps({2: 0.5})})
    found = ft.solve(model, experiment, {"g": rate[:, 0]}, method=ft.LNA())
    left = np.exp(-rate * [0, 1, 2.5, 3])
    assert_promised(found, 50 * left, 50 * left * (1 - left))


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("width", [20, 4.5])
def test_a_bell_in_a_count_is_not_stepped_over(width, kernel):
    model = ft.Model([" -> A; 100", f" -> B; 1000 * exp(-((A - 500) / {width})^2)"])
    found = ft.solve(model, ft.Experiment([9]), method=ft.LNA(kernel=kernel)).mean("B")
    assert float(found) == pytest.approx(10 * width * np.sqrt(np.pi), rel=1e-5)


def test_a_noisy_rise_from_a_threshold_is_no_regrowth():
    model = ft.Model([" -> A; 100", " -> B; 100 * max(0, A - 450)"])
    found = ft.solve(model, ft.Experiment([10]), method=ft.LNA()).mean("B")
    assert float(found) == pytest.approx(1e4 * 5.5**2 / 2, rel=1e-5)
