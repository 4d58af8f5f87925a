import numpy as np
import pytest
from scipy import stats

import fsptorch as ft
from fsptorch.fsp import stationary
from tests.catalogue import birth_death, fim_error, poisson, total_error

AT_REST = ft.Experiment([0], 1, ["X"])


def test_birth_and_death_is_poisson_for_each_member():
    k = np.array([10, 1e-3, 2000])
    found = ft.stationary(birth_death(), {"k": k})
    assert (
        total_error(found.marginal("RNA").numpy(), stats.poisson.pmf(np.arange(3000), k[:, None]))
        < 1e-6
    )
    np.testing.assert_allclose(found.variance("RNA"), k, rtol=1e-5)


def test_the_start_keeps_its_sensitivities():
    found = ft.fisher(birth_death(initial=ft.Stationary()), ft.Experiment([0], 1, ["RNA"]))
    np.testing.assert_allclose(found, [[10, -10], [-10, 10]], rtol=1e-6)


def test_two_absorbing_states_give_the_limit_from_the_start():
    reactions = ["X -> 2 X; up * (0 < X < 10)", "X -> ; (0 < X < 10)"]
    model = ft.Model(reactions, {"up": 1.25}, initial=ft.Stationary({"X": 3}))

    def wins(up):
        return (1 - up**-3) / (1 - up**-10)

    p, slope = wins(1.25), wins(1.25 * (1 + 1e-20j)).imag * 1e20
    np.testing.assert_allclose(ft.stationary(model).marginal("X")[[0, 10]], [1 - p, p], rtol=1e-9)
    assert float(ft.fisher(model, AT_REST)) == pytest.approx(slope**2 / (p * (1 - p)), rel=1e-6)


@pytest.mark.parametrize(("scale", "half"), [(1, 46), (12, 47.5)])
def test_a_bistable_model_from_its_minor_mode(scale, half):
    def law(b, half):
        x = np.arange(250 * scale)
        ratio = scale * (4 + b * x**4 / ((half * scale) ** 4 + x**4)) / (x + 1)
        logs = np.append(0, np.log(ratio).cumsum())
        p = np.exp(logs - logs.real.max())
        return p / p.sum()

    birth = f" -> X; {scale} * (4 + b * X^4 / ((K * {scale})^4 + X^4))"
    model = ft.Model([birth, "X -> ; X"], {"b": 130, "K": half}, initial=ft.Stationary())
    p = law(130, half)
    assert p[60 * scale :].sum() > 0.5
    assert total_error(ft.stationary(model).marginal("X")[None].numpy(), p[None]) < 1e-6
    s = np.array([law(130 * (1 + 1e-20j), half), law(130, half * (1 + 1e-20j))]).imag * 1e20
    assert fim_error(ft.fisher(model, AT_REST), s / np.maximum(p, 1e-250) @ s.T) < 1e-4


def test_a_symmetric_toggle_started_on_one_side():
    reactions = [
        " -> A; 1 + 60 / (1 + (B / 10)^3)",
        " -> B; 1 + 60 / (1 + (A / 10)^3)",
        "A -> ; A",
        "B -> ; B",
    ]
    p = ft.stationary(ft.Model(reactions, initial={"A": 60}))
    assert total_error(p.marginal("A")[None].numpy(), p.marginal("B")[None].numpy()) < 1e-6


@pytest.mark.parametrize("work", [stationary._MOST_WORK, 0])
def test_two_species_by_elimination_or_by_waiting(work, monkeypatch):
    monkeypatch.setattr(stationary, "_MOST_WORK", work)
    model = ft.Model(
        [" -> A; k", "A -> B; A", "B -> ; g * B"], {"k": 5, "g": 0.5}, initial=ft.Stationary()
    )
    found = ft.stationary(model).marginal("A", "B")[None].numpy()
    assert total_error(found, np.outer(poisson(5.0), poisson(10.0))[None]) < 1e-6
    assert (
        fim_error(ft.fisher(model, ft.Experiment([0], 1, ["A", "B"])), [[15, -10], [-10, 10]])
        < 1e-4
    )


def test_inputs_rest_and_t_is_held_at_the_start():
    model = ft.Model([" -> X; u * (10 + t)", "X -> ; X"], inputs={"u": 1}, initial=ft.Stationary())
    early = ft.Experiment([-3], inputs={"u": ft.Steps({-3: 5})})
    assert float(ft.solve(model, early).mean("X")) == pytest.approx(7, rel=1e-5)


@pytest.mark.parametrize(
    "reactions",
    [
        [" -> X; 1"],
        ["X -> 2 X; 1.05 * X", "X -> ; X"],
        [" -> X; 1", "2 X -> 3 X; X^2 / 500", "X -> ; X"],
    ],
)
def test_no_stationary_law_is_named(reactions):
    with pytest.raises(ft.ModelError, match="no stationary distribution: X can grow"):
        ft.stationary(ft.Model(reactions, initial={"X": 1}))


def one_species(birth, size):
    """The mean of a birth and death chain in which each molecule decays at rate 1."""
    n = np.arange(size)
    log_p = np.append(0, np.cumsum(np.log(birth(n[:-1]) / n[1:])))
    p = np.exp(log_p - log_p.max())
    return p @ n / p.sum()


def test_a_far_mode_behind_a_threshold():
    found = ft.stationary(ft.Model([" -> P; 20 + 1000 * (P > 250)", "P -> ; P"])).mean("P")
    assert float(found) == pytest.approx(
        one_species(lambda n: 20 + 1000 * (n > 250), 1600), rel=1e-6
    )
    with pytest.raises(ft.LimitError, match="too seldom"):
        ft.stationary(ft.Model([" -> P; 20 + 2000 * (P > 400)", "P -> ; P"]))


def test_a_far_mode_of_a_fast_promoter():
    reactions = [
        "G -> H; 1000 * G * (P / 130)^4",
        "H -> G; 1000 * H",
        " -> P; 10 + 500 * H",
        "P -> ; P",
    ]
    found = ft.stationary(ft.Model(reactions, initial={"G": 1})).mean("P")
    at_equilibrium = one_species(lambda n: 10 + 500 * n**4.0 / (130**4 + n**4.0), 900)
    assert float(found) == pytest.approx(at_equilibrium, rel=1e-4)


def test_giant_bursts_weigh_the_modes():
    model = ft.Model([" -> geometric(4) P; 5 + 210 * P^8 / (330^8 + P^8)", "P -> ; P"])
    p, upward = [1.0], 0.0
    for n in range(2000):  # What crosses each cut upward comes back by decay.
        upward = 0.8 * (upward + p[n] * (5 + 210 * n**8 / (330**8 + n**8)))
        p.append(upward / (n + 1))
    assert float(ft.stationary(model).mean("P")) == pytest.approx(
        p @ np.arange(2001) / sum(p), rel=1e-6
    )


def test_a_wall_is_no_runaway_but_a_forgotten_decay_is():
    walled = ft.stationary(ft.Model([" -> X; (20 - X)^2", "X -> ; X"])).mean("X")
    assert float(walled) == pytest.approx(one_species(lambda n: (20.0 - n) ** 2, 21), rel=1e-6)
    with pytest.raises(ft.ModelError, match="X can grow without bound"):
        ft.stationary(ft.Model(["G -> H; G", "H -> G; H", " -> X; 5 * H"], initial={"G": 1}))


def test_a_set_too_wide_to_eliminate(monkeypatch):
    reactions = [
        "off -> on; a * off",
        "on -> off; on",
        " -> N; 9 * on",
        "N -> C; e * N",
        "C -> ; C / 5",
    ]
    model = ft.Model(reactions, {"a": 0.2, "e": 0.3}, initial=ft.Stationary({"off": 1}))
    experiment = ft.Experiment([0], 1, ["N", "C"])
    exact = ft.fisher(model, experiment)
    monkeypatch.setattr("fsptorch.fsp.stationary._MUCH_WORK", 0)
    monkeypatch.setattr("fsptorch.engine.balance.occupation", None)
    np.testing.assert_allclose(ft.fisher(model, experiment), exact, rtol=1e-6)
