from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.linalg import expm

import fsptorch as ft
from fsptorch.engine.march import March
from tests.catalogue import birth_death, telegraph, total_error

LATE = ft.Experiment([40])


@pytest.mark.parametrize(("k", "g"), [((), ()), ((3,), ()), ((2, 1), (3,)), ((1,), (1, 1))])
def test_leading_axes_broadcast(k, g):
    random = np.random.default_rng(0)
    theta = {"k": random.uniform(1, 30, k), "g": torch.tensor(random.uniform(1, 2, g))}
    solution = ft.solve(birth_death(), ft.Experiment([40, 30]), theta)
    mean = np.broadcast_to(
        (theta["k"] / theta["g"].numpy())[..., None], (*np.broadcast_shapes(k, g), 2)
    )
    assert solution.lost_mass.shape == solution.marginal("RNA").shape[:-1] == mean.shape
    assert solution.mean("RNA").dtype == torch.float64
    np.testing.assert_allclose(solution.mean("RNA"), mean, rtol=1e-5)


def test_members_of_very_different_size_are_each_right():
    k, g = np.array([1e-3, 3000, 5, 4e4]), np.array([1, 1, 1e-3, 2e3])
    found = ft.solve(birth_death(), ft.Experiment([3]), {"k": k, "g": g}).marginal("RNA")
    exact = stats.poisson.pmf(np.arange(4000), (k / g * (1 - np.exp(-3 * g)))[:, None])
    assert total_error(found[:, 0].numpy(), exact) < 1e-6


def test_lost_mass_accounts_for_what_is_missing():
    solution = ft.solve(telegraph(), ft.Experiment([5, 300]), method=ft.FSP(1e-3))
    assert 0 < solution.lost_mass[1] < 1e-3
    np.testing.assert_allclose(solution.probability.sum(-1) + solution.lost_mass, 1, atol=1e-8)


def test_a_start_from_a_table_with_repeated_rows():
    start = ft.StateTable({"RNA": [0, 30, 30]}, [0.5, 0.25, 0.25])
    found = ft.solve(birth_death(k=0, initial=start), ft.Experiment([1])).marginal("RNA")
    exact = stats.binom.pmf(np.arange(31), 30, np.exp(-1)) / 2 + (np.arange(31) == 0) / 2
    assert total_error(found.numpy(), exact[None]) < 1e-6


def test_a_solution_starts_another_model():
    start = ft.solve(birth_death(), ft.Experiment([1])).as_start()
    mean = ft.solve(birth_death(initial=start), ft.Experiment([1])).mean("RNA")
    assert float(mean) == pytest.approx(10 * (1 - np.exp(-2)), rel=1e-5)


def test_a_literal_rate_counts():
    model = ft.Model([" -> X; k", "X -> ; X"], {"k": 7})
    assert float(ft.solve(model, LATE).mean("X")) == pytest.approx(7, rel=1e-5)


def test_names_that_libraries_use_are_ordinary():
    names = ["gamma", "beta", "lambda", "E", "I", "S", "N", "RNA", "RNA_nuc", "exp", "in", "λ"]
    reactions = [f"{a} -> {b}; pi * {a}" for a, b in pairwise(names)]
    solution = ft.solve(ft.Model(reactions, {"pi": 2}, initial={"gamma": 1}), ft.Experiment([2]))
    found = [float(solution.mean(name)) for name in names[:-1]]
    np.testing.assert_allclose(found, stats.poisson.pmf(np.arange(11), 4), rtol=1e-5)


@pytest.mark.parametrize("reaction", ["X -> X; 3", "X -> ; 0"])
def test_nothing_happens(reaction):
    solution = ft.solve(ft.Model([reaction], initial={"X": 4}), LATE)
    assert solution.marginal("X").tolist() == [[0, 0, 0, 0, pytest.approx(1, abs=1e-9)]]


def test_a_changed_tensor_gives_the_new_answer():
    model, theta = birth_death(), {"k": torch.tensor([2.0], dtype=torch.float64)}
    first = ft.solve(model, LATE, theta)
    theta["k"].mul_(3)
    assert float(ft.solve(model, LATE, theta).mean("RNA")) == pytest.approx(6, rel=1e-5)
    assert float(first.mean("RNA")) == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize(
    ("reactions", "theta", "message"),
    [
        (["X -> ; k"], {}, r'reaction 1, "X -> ; k".* make X negative, at X = 0'),
        (
            [" -> X; k * (1 - X / 2.5)"],
            {"k": [1, 2]},
            r"negative \(-0.2\) at X = 3, in batch member \[0\]",
        ),
        ([" -> X; k / (X - 2)^2"], {}, "inf at X = 2"),
        ([" -> X; k"], {"k": [1, np.nan]}, r"reaction 1.* nan at X = 1, in batch member \[1\]"),
    ],
)
def test_an_invalid_propensity_names_reaction_state_and_member(reactions, theta, message):
    with pytest.raises(ft.ModelError, match=message):
        ft.solve(ft.Model(reactions, {"k": 0.5}, initial={"X": 1}), LATE, theta)


def test_a_propensity_that_is_negative_only_beyond_a_members_reach():
    model = ft.Model([" -> X; N - X", "X -> ; X"], {"N": 1})
    found = ft.solve(model, LATE, {"N": [3, 20]}).mean("X")
    np.testing.assert_allclose(found[:, 0], [1.5, 10], rtol=1e-5)


def test_a_state_set_past_the_limit_is_refused():
    with pytest.raises(ft.LimitError, match=r"limit of 100 states \(RNA from 0"):
        ft.solve(birth_death(k=500), LATE, method=ft.FSP(max_states=100))


@pytest.mark.parametrize(
    "reactions",
    [
        ["X -> 2 X; X"],
        ["X -> 2 X; X^2"],
        [" -> X; 1e9", "X -> ; X"],
        [" -> X; 1e3", " -> Y; 1e3", " -> Z; 1e3"],
        [" -> X; 100", "X -> X + Y; 100 * X", "X -> ; X", "Y -> ; 0.01 * Y"],
    ],
)
def test_a_hopeless_model_is_refused_before_much_work(reactions, monkeypatch):
    work, attempt = [], March.attempt

    def counted(march, operator, matrix):
        before = march.products.sum()
        result = attempt(march, operator, matrix)
        work.append((march.products.sum() - before) * operator.size)
        assert sum(work) < 2e9
        return result

    monkeypatch.setattr(March, "attempt", counted)
    with pytest.raises(ft.LimitError, match="Check the rates"):
        ft.solve(ft.Model(reactions, initial={"X": 1}), LATE)


def test_the_exported_generator_reproduces_the_solution():
    model, experiment = telegraph(k_r=1), ft.Experiment([30])
    exported = ft.generator(model, experiment, {"k_off": [0.1, 0.4]})
    assert exported.matrix.is_sparse
    assert (exported.states[:, :2].sum(1) == 1).all()
    for matrix, k_off in zip(exported.matrix.to_dense(), [0.1, 0.4], strict=True):
        p = expm(30 * matrix.numpy()) @ exported.start[0].numpy()
        exact = ft.solve(model, experiment, {"k_off": k_off}).marginal("RNA").numpy()
        assert total_error(np.bincount(exported.states[:, 2], p)[None], exact) < 1e-6


def test_the_exported_generator_has_the_inputs_of_its_time():
    model = ft.Model([" -> X; u", "X -> ; X"], inputs={"u": 1})
    experiment = ft.Experiment([5], inputs={"u": ft.Steps({2: 3})})
    assert [ft.generator(model, experiment, at=t).matrix[1, 0] for t in (0, 2)] == [1, 3]


@pytest.mark.parametrize(("on", "off"), [(0, 5), (30, 99)])
def test_a_stiff_model_with_an_empty_snapshot_stays_implicit(on, off):
    reactions = ["A -> B; 1e4 * A", "B -> A; 3e4 * B", " -> X; 10 * u", "X -> ; X"]
    model = ft.Model(reactions, inputs={"u": 0}, initial={"A": 1})
    t = np.array([30, 33])
    solution = ft.solve(model, ft.Experiment(t, inputs={"u": ft.Steps({on: 1, off: 0})}))
    mean = 10 * (np.exp(-np.maximum(t - off, 0)) - np.exp(on - t))
    np.testing.assert_allclose(solution.variance("X").sqrt(), mean**0.5, rtol=1e-5, atol=1e-9)
    assert (
        solution._sharpened(("X", 1)).effort.steps.total() < 500
    )  # Uniformization alone takes 2,500.


@pytest.mark.parametrize(
    ("reactions", "start", "end"),
    [
        (["X -> 2 X; X"], {"X": 1}, 1.5),
        (
            [" -> X; 60", " -> Y; 45", "X + Y -> ; X * Y / 99", "X -> ; X/3", "Y -> ; Y/3"],
            {},
            4,
        ),
        ([" -> M; 2", "M -> ; M / 20", "2 M -> D; M * (M - 1) / 5", "D -> 2 M; 3 * D"], {}, 10),
    ],
    ids=["growth", "drift", "fast binding"],
)
def test_the_state_set_is_shaped_like_the_distribution(reactions, start, end):
    solution = ft.solve(ft.Model(reactions, initial=start), ft.Experiment(np.linspace(0, end, 30)))
    assert solution.effort.states < 2 * (solution.probability.amax(0) > 1e-14).sum()


def test_no_rows_are_kept_for_states_that_no_rate_leads_to():
    reactions = [" -> G; a * (1 - G)", "G -> ; G", " -> X; 900 * G", "X -> ; X"]
    always = ft.solve(ft.Model(reactions, {"a": 1}), ft.Experiment([3]))
    assert always.effort.states < 1.1 * len(always.states)
    # This rate is 0 at G = 1 too, but only at first.
    reactions[0] = " -> G; a * (G == 0) + (t > 2) * (G == 1)"
    later = ft.solve(
        ft.Model(["G -> ; 0", *reactions[2:], reactions[0]], {"a": 1e3}), ft.Experiment([3])
    )
    assert later.marginal("G")[0, 2] == pytest.approx(1 - np.exp(-1), 1e-6)
