"""Equations that close, held against distributions that are known without them."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch

import fsptorch as ft
from tests import published, ruess
from tests.catalogue import CATALOGUE, birth_death, fim_error, telegraph

METHODS = [ft.SampleMoments(), ft.SampleMoments(means_only=True), ft.Gaussian(), ft.LNA()]
CLOSED = [name for name in CATALOGUE if name != "dimers"]


def by_definition(system):
    """Dᵀ C⁻¹ D for the counts and their products, from the exact law."""
    p, total = system.distributions().real, 0
    counts = list(np.indices(p.shape[1:]).reshape(p.ndim - 1, -1) * 1.0)
    steps = [{name: v * (1 + 1e-20j)} for name, v in system.model.parameters.items()]
    slopes = np.array([system.distributions(**step).imag * 1e20 for step in steps])
    for t, cells in enumerate(system.experiment.cells):
        own = p[t].ravel()
        x = [each - own @ each for each in counts]
        x = np.array([*x, *(a * b for a, b in combinations_with_replacement(x, 2))])
        x -= (x @ own)[:, None]
        d = x @ slopes[:, t].reshape(len(steps), -1).T
        total += cells * d.T @ np.linalg.solve((x * own) @ x.T, d)
    return total


@pytest.mark.parametrize("kernel", ["numba", "torch"])
@pytest.mark.parametrize("name", CLOSED)
def test_the_catalogue(name, kernel):
    system, method = CATALOGUE[name], ft.SampleMoments(kernel=kernel)
    found = ft.fisher(system.model, system.experiment, method=method)
    assert fim_error(found, by_definition(system)) < 1e-6
    p, seen = system.distributions().real, system.experiment.observe[0]
    p = p.reshape(*p.shape[:2], -1).sum(2)
    solution, n = ft.solve(system.model, system.experiment, method=method), np.arange(p.shape[1])
    np.testing.assert_allclose(solution.mean(seen), p @ n, rtol=1e-7)
    for order in 2, 3, 6:
        exact = (p * (n - (p @ n)[:, None]) ** order).sum(1)
        np.testing.assert_allclose(solution.central_moment(*[seen] * order), exact, rtol=1e-6)


@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.parametrize("time", [0, 1e-5])
def test_an_early_sample_takes_nothing_away(method, time):
    model = telegraph()
    few, more = (
        ft.fisher(model, ft.Experiment(t, 9, ["RNA"]), method=method)
        for t in ([5, 50], [time, 5, 50])
    )
    assert torch.linalg.eigvalsh(more - few)[0] > -1e-9
    assert time or torch.allclose(more, few)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_dependent_statistics_count_once(method):
    def information(*observe):
        return ft.fisher(telegraph(), ft.Experiment([3, 40], 1, observe), method=method)

    alone = information("G_on", "RNA")
    assert fim_error(information("G_off", "RNA", "G_on", "G_on + RNA", "RNA"), alone) < 1e-8
    assert not information("G_on + G_off").any()


@pytest.mark.parametrize("k_on", [0.05, 0.15, 1e-7])
def test_the_variance_of_a_switch_adds_nothing_to_its_mean(k_on):
    model, experiment = telegraph(k_on=k_on), ft.Experiment([2, 400], 1, ["G_on"])
    found = ft.fisher(model, experiment, method=ft.SampleMoments())
    assert fim_error(found, ft.fisher(model, experiment)) < 1e-5


def test_species_that_are_tied_only_for_a_while():
    model = ft.Model(
        ["A -> B; k * A", "B -> ; u * B"], {"k": 1}, inputs={"u": 0}, initial={"A": 10**5}
    )
    for method in METHODS:
        both, one = (
            ft.fisher(model, ft.Experiment([1], 1, seen, {"u": ft.Steps({2: 1})}), method=method)
            for seen in (["A", "B"], ["A"])
        )
        assert fim_error(both, one) < 1e-7


def negative_binomial_information(k, b):
    """Eq 4, with cumulants k (b + 3 b² + 2 b³) and so on, for ln k and ln b."""
    kappa = [
        np.polynomial.Polynomial(c) * k for c in ([0, 1], [0, 1, 1], [0, 1, 3, 2], [0, 1, 7, 12, 6])
    ]
    (_, k2, k3, k4), d = (
        (c(b) for c in kappa),
        np.array([[c(b), b * c.deriv()(b)] for c in kappa[:2]]),
    )
    rest = d[1] - k3 / k2 * d[0]
    return np.outer(d[0], d[0]) / k2 + np.outer(rest, rest) / (k4 + 2 * k2**2 - k3**2 / k2)


@pytest.mark.parametrize(("k", "b"), [(1e5, 1), (100, 1000), (1e4, 1e3)])
@pytest.mark.parametrize("stationary", [False, True])
def test_abundant_proteins_keep_their_digits(k, b, stationary):
    initial = ft.Stationary() if stationary else None
    model = ft.Model([" -> geometric(b) P; k", "P -> ; P"], {"k": k, "b": b}, initial=initial)
    found = ft.fisher(
        model, ft.Experiment([0 if stationary else 40], 1, ["P"]), method=ft.SampleMoments()
    )
    assert fim_error(found, negative_binomial_information(k, b)) < 1e-7


@pytest.mark.parametrize("spread", [0.1, 1e-6])
def test_a_product_of_variables_can_close(spread):
    """P is Poisson given c, whose law is gamma: a negative binomial, with a mean of 100,000."""
    laws = {"c": ft.Static("k * b", "k * b^2")}
    values = {"k": 1 / spread, "b": 1e5 * spread}
    model = ft.Model(
        [" -> P; c * G", "P -> ; P", " -> G; 0"], values, initial={"G": 1}, extrinsic=laws
    )
    found = ft.fisher(model, ft.Experiment([40], 1, ["P"]), method=ft.SampleMoments())
    assert fim_error(found, negative_binomial_information(*values.values())) < 1e-5


def test_rows_that_fade_stay_right():
    model = ft.Model([" -> geometric(1000) P; 100 * u", "P -> ; g * P"], {"g": 1}, inputs={"u": 1})
    experiment = ft.Experiment([60], inputs={"u": ft.Steps({40: 0})})
    b = 1000 * np.exp(-20)  # Thinning a negative binomial only scales its bursts.
    found = ft.solve(model, experiment, method=ft.Gaussian()).cumulant(*"PPPP")
    assert float(found) == pytest.approx(100 * (b + 7 * b**2), rel=1e-9)


def test_stiff_rates_take_dense_propagators():
    model, experiment = telegraph(k_on=5e3, k_off=15e3), ft.Experiment([10, 3000], 1, ["RNA"])
    found = ft.solve(model, experiment, method=ft.Gaussian())
    fano = 1 + 5 * 0.75 / (2e4 + 0.05)
    assert float(found.variance("RNA")[1]) == pytest.approx(25 * fano, rel=1e-7)
    free = ["k_r", "gamma"]
    moments = ft.fisher(model, experiment, free=free, method=ft.SampleMoments())
    assert fim_error(moments, ft.fisher(model, experiment, free=free)) < 1e-4


@pytest.mark.parametrize("model", [published.STL1, published.DUSP1], ids=["STL1", "DUSP1"])
def test_published_models_agree_with_the_fsp(model):
    experiment = ft.Experiment([0, 6, 10, 30])
    moments, full = (ft.solve(model, experiment, method=m) for m in (ft.Gaussian(), ft.FSP()))
    torch.testing.assert_close(moments.mean("RNA"), full.mean("RNA"), rtol=1e-6, atol=0)
    torch.testing.assert_close(moments.variance("RNA"), full.variance("RNA"), rtol=1e-6, atol=0)


@pytest.mark.parametrize("switching", [10, 1e5])
@pytest.mark.parametrize("stationary", [False, True])
def test_a_conserved_total_gains_no_noise_from_rounding(switching, stationary):
    model = telegraph(k_on=switching, k_off=3 * switching, k_r=4e5, gamma=1)
    reduced = [
        " -> G; k_on * (1 - G)",
        "G -> ; k_off * G",
        " -> RNA; k_r * G",
        "RNA -> ; gamma * RNA",
    ]
    start = ft.Stationary if stationary else dict
    models = (
        model.replace(initial=start({"G_off": 1})),
        model.replace(reactions=reduced, initial=start()),
    )
    experiment = ft.Experiment([1, 3, 30], 1, ["RNA"])
    assert fim_error(*(ft.fisher(m, experiment, method=ft.SampleMoments()) for m in models)) < 1e-6


def test_a_start_from_a_table():
    start = ft.StateTable(
        {"G_off": [1, 0, 0], "G_on": [0, 1, 1], "RNA": [0, 7, 30]}, [0.5, 0.2, 0.3]
    )
    model, experiment = telegraph().replace(initial=start), ft.Experiment([0, 4])
    moments, full = (ft.solve(model, experiment, method=m) for m in (ft.Gaussian(), ft.FSP()))
    torch.testing.assert_close(moments.covariance("G_on", "RNA"), full.covariance("G_on", "RNA"))
    p = full.marginal("RNA")
    fourth = (p * (torch.arange(p.shape[1]) - full.mean("RNA")[:, None]) ** 4).sum(1)
    torch.testing.assert_close(moments.central_moment(*["RNA"] * 4), fourth, rtol=1e-6, atol=0)


def test_only_the_moments_that_are_needed_are_solved():
    """Nothing that is observed depends on the dimers, whose equations would not close."""
    model = ft.Model(
        [" -> RNA; k", "RNA -> ; g * RNA", " -> P; RNA", "2 P -> ; P * (P - 1)"], {"k": 10, "g": 1}
    )
    experiment = ft.Experiment([1, 2], 1, ["RNA"])
    found, alone = (
        ft.fisher(m, experiment, method=ft.SampleMoments()) for m in (model, birth_death())
    )
    torch.testing.assert_close(found, alone)


def test_a_large_batch_equals_its_members():
    c = np.geomspace(0.1, 100, 20)
    together = ruess.information([30, 100], [50], True, theta={"c": c})
    for i in 0, 19:
        assert (
            fim_error(together[i], ruess.information([30, 100], [50], True, theta={"c": c[i]}))
            < 1e-7
        )


@pytest.mark.parametrize("memory", [None, 1e6])
def test_designs_and_samples_together_equal_one_at_a_time(memory):
    signals = [ft.Steps({50: 0, 90: 1}), ft.Steps({50: 0}), ft.Decaying({-5: 3}, 20), 1]
    designs = [
        ft.Experiment([70, 10, 120], [1, 2, 3], [seen], {"g": s}) for s in signals for seen in "PM"
    ]
    theta = {"c": torch.tensor([[0.1], [50.0]]), "r": torch.tensor([0.001, 0.3])}
    together = ft.fisher(ruess.GENE, designs, theta, method=ft.SampleMoments(memory=memory))
    for i, j, d in (0, 1, 0), (1, 0, 3), (1, 1, 4), (0, 0, 7):
        own = {"c": theta["c"][i, 0], "r": theta["r"][j]}
        assert (
            fim_error(
                together[i, j, d], ft.fisher(ruess.GENE, designs[d], own, method=ft.SampleMoments())
            )
            < 1e-5
        )


@pytest.mark.parametrize(
    ("reactions", "message"),
    [
        ([" -> X; 1"], "no stationary start"),
        ([" -> X; 1", "X -> 2 X; 2 * X", "X -> ; X"], "no stationary start"),
        (["X -> ; 0.5"], "reaction 1.*would make X negative"),
        ([" -> X; -2", "X -> ; X"], "a mean that no counts can have"),
        ([" -> X; 1 / 0", "X -> ; X"], "reaction 1.*not finite"),
    ],
)
def test_an_invalid_model_is_named(reactions, message):
    with pytest.raises(ft.ModelError, match=message):
        ft.stationary(ft.Model(reactions), method=ft.Gaussian())


def test_too_many_equations_are_refused():
    chain = ft.Model([" -> X0; k", *(f"X{i} -> X{i + 1}; X{i}" for i in range(30))], {"k": 1})
    with pytest.raises(ft.LimitError, match="moment equations"):
        ft.fisher(chain, ft.Experiment([1], 1, ["X30"]), method=ft.SampleMoments())


@pytest.mark.parametrize(
    "law", [ft.Static("m", "v", "lognormal"), ft.CIR("m", "v", 0.5)], ids=["static", "CIR"]
)
@pytest.mark.parametrize("rate", ["1e5 * a", "1e4 * a * M"])
def test_a_stationary_start_with_large_counts_is_a_long_wait(law, rate):
    reactions = [" -> M; 20", "M -> ; M", f" -> P; {rate}", "P -> ; g * P"]
    model = ft.Model(reactions, {"m": 1, "v": 0.5, "g": 1.3}, extrinsic={"a": law})
    found, exact = (
        ft.fisher(m, ft.Experiment([t], 1, ["P"]), free=["m", "v"], method=ft.SampleMoments())
        for m, t in [(model.replace(initial=ft.Stationary()), 0), (model, 60)]
    )
    assert fim_error(found, exact) < 1e-6


def test_only_the_samples_that_would_cancel_are_centred_and_all_keep_their_digits():
    laws, k = {"c": ft.Static("k * b", "k * b^2")}, np.array([1e3, 1e6, 10])
    model = ft.Model(
        [" -> G; 0", " -> P; c * G", "P -> ; P"], {"k": 1, "b": 1}, initial={"G": 1}, extrinsic=laws
    )
    found = ft.fisher(
        model, ft.Experiment([60], 1, ["P"]), {"k": k, "b": 1e7 / k}, method=ft.SampleMoments()
    )
    assert max(map(fim_error, found, map(negative_binomial_information, k, 1e7 / k))) < 1e-5
