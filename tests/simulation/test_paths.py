import numpy as np
import pytest
import torch
from scipy import stats

import fsptorch as ft
from tests.catalogue import CATALOGUE, immigration

PATHS = 20_000


def agrees(counts, p):
    """By Pearson's test, with the rare counts pooled."""
    seen, expected = np.bincount(counts.ravel(), minlength=len(p))[: len(p)], counts.numel() * p
    common = expected > 10
    seen, expected = (
        np.append(a[common], counts.numel() - a[common].sum()) for a in (seen, expected)
    )
    return (
        stats.chi2.sf(((seen - expected) ** 2 / expected.clip(min=1)).sum(), common.sum() or 1)
        > 1e-4
    )


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue(name):
    exact = CATALOGUE[name]
    found = ft.sample_paths(exact.model, exact.experiment, paths=PATHS)
    first = sum(found[each.strip()] for each in exact.experiment.observe[0].split("+"))
    for counts, p in zip(first.T, exact.distributions().real, strict=True):
        assert agrees(counts, p.reshape(len(p), -1).sum(1))


@pytest.mark.parametrize("times", [[4], np.linspace(0, 4, 41)])
def test_a_varying_rate_is_not_frozen(times):
    found = ft.sample_paths(ft.Model([" -> X; t"]), ft.Experiment(times), paths=PATHS)
    assert agrees(found["X"][:, -1], stats.poisson.pmf(np.arange(40), 8))


@pytest.mark.parametrize(
    "rate",
    [
        "5 / (1 + (X / 3)^2.5) + exp(-X) + tanh(X) + log2(1 + X) + abs(sin(X) * cos(X))",
        "piecewise(3 / X, X != 0, 2) + max(0, 4 - X) * (1 < X <= 3) + min(sqrt(X), 2) + (X == 2)",
        "floor(X / 2) / (1 + ceil(X^3 / 9)) + log10(10 + X) - -ln(2 + X)",
        "10 * t / (t + X + 0.01) + 5 * exp(-X * t)",
        "9 * exp(-(X - 2 * t)^2) + 20 * (1 < t < 1.01) + u",
    ],
)
def test_any_propensity_agrees_with_the_fsp(rate):
    model = ft.Model(
        [f" -> X; {rate}", "X -> ; X"], inputs={"u": 0}, events={1: {"X": "floor(X / 2)"}}
    )
    experiment = ft.Experiment([2, 1], inputs={"u": ft.Decaying({0.5: 4}, 0.3)})
    found, exact = ft.sample_paths(model, experiment, paths=PATHS)["X"], ft.solve(model, experiment)
    assert all(map(agrees, found.T, exact.marginal("X").numpy()))


@pytest.mark.parametrize(
    "law", [ft.CIR(20, 100, 0.5), ft.Static(20, 100), ft.Static(20, 60, "lognormal")]
)
def test_extrinsic_rates_at_rest(law):
    model = ft.Model([" -> X; a", "X -> ; X"], extrinsic={"a": law}, initial=ft.Stationary())
    found = ft.sample_paths(model, ft.Experiment([0, 1]), paths=8000)["X"].double()
    variance = 20 + law.variance / (1 + getattr(law, "reversion", 0))
    np.testing.assert_allclose(found.mean(0), 20, atol=4 * (variance / 8000) ** 0.5)
    np.testing.assert_allclose(found.var(0), variance, rtol=0.08)


def test_a_path_remembers_its_past():
    found = ft.sample_paths(
        immigration(initial=ft.Stationary()), ft.Experiment([1, 1.5]), paths=PATHS
    )
    assert np.corrcoef(found["X"].T)[0, 1] == pytest.approx(np.exp(-0.5), abs=0.02)


def test_batches_seeds_and_threads(threads):
    def draw(seed=0):
        theta = {"k": np.linspace(1, 70, 70).reshape(7, 10)}
        return ft.sample_paths(immigration(), ft.Experiment([20]), theta, paths=300, seed=seed)["X"]

    threads(1)
    found = draw()
    threads(3)
    assert torch.equal(found, draw())
    assert not torch.equal(found, draw(1))
    np.testing.assert_allclose(found.double().mean((2, 3)).ravel(), np.arange(1, 71), atol=2)


@pytest.mark.parametrize(
    ("reaction", "message"),
    [
        ("X -> ; 0.5", "reaction 1.*makes a count negative"),
        (" -> X; 1 - X / 2.5", r"reaction 1.*propensity is -0.2, at X = 3"),
        ("X -> 2 X; 5 * X", "heads for more than"),
    ],
)
def test_faults_are_named(reaction, message):
    with pytest.raises(ft.Error, match=message):
        ft.sample_paths(ft.Model([reaction], initial={"X": 1}), ft.Experiment([100]), paths=9)


@pytest.mark.parametrize("method", [ft.FSP(), ft.Gillespie(), ft.LNA()])
def test_snapshots_by_every_method(method):
    experiment = ft.Experiment([9, 1], [3000, 2000], {"X": ft.Binomial(0.5)})
    tables = ft.simulate(immigration(), experiment, {"k": [100, 200]}, datasets=2, method=method)
    for table, k in zip(tables, [100, 200], strict=True):
        found, mean = table.to_frame().groupby("time").X, k / 2 * (1 - np.exp([-1, -9]))
        assert found.size().tolist() == [2000, 3000]
        np.testing.assert_allclose(found.mean().astype(float), mean, rtol=0.02)
        np.testing.assert_allclose(found.var().astype(float), mean, rtol=0.12)


@pytest.mark.parametrize("size", [4, 4000])
def test_cells_from_moments_have_those_moments_though_they_reach_zero(size):
    model = ft.Model([f" -> geometric({size}) X; 0.5", "X -> ; X"])
    experiment, variance = ft.Experiment([9], 400_000, ["X"]), size * (1 + size) / 2
    drawn = ft.simulate(model, experiment, method=ft.SampleMoments()).to_frame()["X"]
    assert drawn.mean() == pytest.approx(size / 2, abs=4 * (variance / len(drawn)) ** 0.5)
    assert drawn.var() == pytest.approx(variance, rel=0.1)


def test_a_rare_species_beside_an_abundant_one_is_drawn_exactly():
    model = ft.Model([" -> M; 0.2", " -> geometric(40000) X; 1"])
    experiment = ft.Experiment([1], 40_000, ["M", "X"])
    drawn = ft.simulate(model, experiment, method=ft.SampleMoments()).to_frame()
    assert (drawn[["M", "X"]] == 0).mean().tolist() == pytest.approx(np.exp([-0.2, -1]), abs=0.01)


def test_species_that_exclude_each_other_keep_their_moments_and_their_total():
    model = ft.Model(
        [
            "a -> b; 0.02 * a",
            "b -> a; 0.02 * b",
            " -> A; 900 * a",
            " -> B; 900 * b",
            "A -> ; A",
            "B -> ; B",
        ],
        initial={"a": 1},
    )
    experiment = ft.Experiment([20], 200_000, ["A", "B", "a", "b"])
    drawn = ft.simulate(model, experiment, method=ft.SampleMoments()).to_frame()
    exact = ft.solve(model, experiment, method=ft.SampleMoments())
    assert drawn["B"].mean() == pytest.approx(exact.mean("B").item(), rel=0.01)
    assert drawn["A"].cov(drawn["B"]) == pytest.approx(exact.covariance("A", "B").item(), rel=0.01)
    assert (drawn["a"] + drawn["b"] == 1).all()


def test_sample_moments_are_borne_out_on_skewed_cells():
    reactions = [" -> M; k", "M -> ; M", "M -> M + P; c * M", "P -> ; 0.5 * P"]
    model, experiment = ft.Model(reactions, {"k": 2, "c": 200}), ft.Experiment([1, 5], 1000, ["P"])
    found = ft.validate(model, experiment, method=ft.SampleMoments()).to_frame()
    assert found["coverage"].min() > 0.9
    assert found["found"].tolist() == pytest.approx(found["expected"].tolist(), rel=0.2)


def test_only_huge_narrow_counts_are_taken_as_normal():
    model, experiment = ft.Model([" -> X; 1e9", "X -> ; X"]), ft.Experiment([30], 10_000, ["X"])
    drawn = ft.simulate(model, experiment, method=ft.LNA()).to_frame()["X"]
    assert [drawn.mean(), drawn.var()] == pytest.approx([1e9, 1e9], rel=0.05)
