from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as dist

import fsptorch as ft


@pytest.mark.parametrize(
    ("law", "twin"),
    [
        (dist.LogNormal(1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
        (dist.Uniform(2.0, 5.0), stats.uniform(2, 3)),
        (dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
        (dist.Beta(2.0, 5.0), stats.beta(2, 5)),
        (dist.Exponential(4.0), stats.expon(scale=0.25)),
    ],
)
def test_samples_are_quasi_random(law, twin):
    values = ft.Prior({"k": law}).sample(256)["k"]
    assert values.dtype == torch.float64
    assert stats.kstest(values, twin.cdf).statistic < 1.01 / 256


def test_a_law_without_quantiles_is_sampled_from_the_seed_alone():
    prior, state = ft.Prior({"k": dist.StudentT(5.0)}), torch.get_rng_state()
    values = prior.sample(2000, seed=1)["k"]
    assert stats.kstest(values, stats.t(5).cdf).pvalue > 0.001
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(values, prior.sample(2000, seed=1)["k"])
    assert not torch.equal(values, prior.sample(2000, seed=2)["k"])


def test_lognormal_fold_is_the_95_percent_range():
    values = ft.Prior({"k": ft.lognormal(2, fold=3)}).sample(4096)["k"]
    np.testing.assert_allclose(np.quantile(values, [0.025, 0.5, 0.975]), [2 / 3, 2, 6], rtol=0.01)


def test_information_is_the_inverse_covariance_of_the_logarithms():
    covariance = np.array([[0.5, 0.2], [0.2, 0.3]])
    prior = ft.Prior({("a", "b"): ft.lognormal([1, 9], log_covariance=covariance)})
    exact = np.zeros((3, 3))
    exact[np.ix_([2, 0], [2, 0])] = np.linalg.inv(covariance)
    np.testing.assert_allclose(prior.information(["b", "c", "a"]), exact, rtol=0.01)
    assert float(prior.information(["a"])) == pytest.approx(2, rel=0.01)


def test_a_short_table_claims_no_correlation():
    information = ft.Prior({"a": [1, 2], "b": [1, 2]}).information(["a", "b"])
    np.testing.assert_allclose(information, np.eye(2) * 2 / np.log(2) ** 2)


def test_rows_of_a_table_stay_together():
    prior = ft.Prior({"a": np.arange(10), "b": 2 * np.arange(10)})
    assert prior.sample()["a"].tolist() == list(range(10))
    some = prior.sample(4, seed=3)
    assert len(some["a"].unique()) == 4
    assert torch.equal(some["b"], 2 * some["a"])


def test_the_order_of_beliefs_does_not_matter():
    a, b = dist.Uniform(0.0, 1.0), dist.Normal(0.0, 1.0)
    one, other = ft.Prior({"a": a, "b": b}).sample(8), ft.Prior({"b": b, "a": a}).sample(8)
    assert all(torch.equal(one[name], other[name]) for name in "ab")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ft.Prior({"a": [1, 2], "b": [1]}), "differ in length"),
        (lambda: ft.Prior({"a": 3}), "give a distribution"),
        (lambda: ft.Prior({"a": [1, np.nan]}), "finite"),
        (lambda: ft.Prior({("a", "b"): dist.Normal(0.0, 1.0)}), "1 value"),
        (lambda: ft.Prior({"a": [1], ("a", "b"): [[1, 2]]}), "twice"),
        (lambda: ft.Prior({"a": [1, 2]}).sample(3), "has 2 rows"),
        (lambda: ft.lognormal(1, fold=0.5), "above 1"),
        (lambda: ft.lognormal([1, 1], log_covariance=[[1, 2], [2, 1]]), "positive definite"),
    ],
)
def test_a_bad_prior_is_named(make, message):
    with pytest.raises(ft.InputError, match=message):
        make()


def test_threads_do_not_disturb_each_others_seeds():
    prior = ft.Prior({"a": np.arange(1000.0), "b": dist.StudentT(3.0)})

    def draws(seed):
        return torch.stack(list(prior.sample(8, seed).values()))

    with ThreadPoolExecutor(4) as pool:
        together = torch.stack(list(pool.map(draws, range(200))))
    assert torch.equal(together, torch.stack([draws(seed) for seed in range(200)]))
