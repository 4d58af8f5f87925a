import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fsptorch as ft
from tests import published
from tests.catalogue import immigration, telegraph


def cells(time, counts, name="X", **options):
    return ft.read_cells(pd.DataFrame({"time": time, name: counts}), counts=[name], **options)


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("count", [0, 80, 220])
@pytest.mark.parametrize(
    ("model", "mean"),
    [
        (immigration(5, initial=ft.Stationary()), 5),
        (immigration(5), 5 * (1 - np.exp(-2))),
        (ft.Model([" -> X; k * t", "X -> ; X"], {"k": 5}), 5 * (1 + np.exp(-2))),
        (ft.Model([" -> X; 1e5 * k", "X -> ; 1e5 * X"], {"k": 5}), 5),
    ],
)
def test_no_floor_hides_a_far_cell(model, mean, count):
    count, k = count - 10 * (mean < 5 and count > 100), leaf(5.0)
    found = ft.log_likelihood(model, cells(2, [count]), {"k": k})
    assert found.item() == pytest.approx(stats.poisson.logpmf(count, mean), rel=1e-6)
    assert 5 * torch.autograd.grad(found, k)[0].item() == pytest.approx(count - mean, rel=1e-5)


@pytest.mark.parametrize("initial", [{}, ft.Stationary()], ids=repr)
def test_a_far_cell_may_come_from_one_giant_burst(initial):
    model = ft.Model([" -> geometric(0.5) X; 0.2", "X -> ; X"], initial=initial)
    found = ft.log_likelihood(model, cells(40, [90]))
    assert found.item() == pytest.approx(stats.nbinom.logpmf(90, 0.2, 1 / 1.5), rel=1e-6)


def test_a_far_cell_by_the_other_steppers():
    model = ft.Model([" -> X; k * t", "X -> ; X"], {"k": 5})
    for integrator in ft.Chebyshev(), ft.ShiftInvert():
        found = ft.log_likelihood(model, cells(2, [50]), method=ft.FSP(integrator=integrator))
        assert found.item() == pytest.approx(
            stats.poisson.logpmf(50, 5 * (1 + np.exp(-2))), rel=1e-6
        )


def test_only_the_member_that_is_ruled_out_is_marked():
    found = ft.log_likelihood(immigration(), cells(30, [300, 310]), {"k": [2, 300, 100]})
    exact = stats.poisson.logpmf([[300], [310]], [300, 100]).sum(0)
    assert found[0] == -np.inf
    np.testing.assert_allclose(found[1:], exact, rtol=1e-6)
    assert ft.log_likelihood(immigration(), cells(0, [0, 1])) == -np.inf


def test_outliers_are_spread_over_the_range():
    counts = np.array([3, 5, 999])
    found = ft.log_likelihood(immigration(5), cells(30, counts), outliers=0.01)
    exact = np.log(0.99 * stats.poisson.pmf(counts, 5) + 0.01 / 1000).sum()
    assert found.item() == pytest.approx(exact, rel=1e-6)


def test_conditions_and_files_add_up():
    model = ft.Model(
        [" -> X; k * u", "X -> ; X"], {"k": 4}, inputs={"u": 1}, initial=ft.Stationary()
    )
    frame = pd.DataFrame({"time": [0, 1, 0, 1, 1], "X": [3, 5, 6, 9, 7], "arm": [*"aabbb"]})
    arms = {"a": ft.Experiment([1]), "b": ft.Experiment([1], inputs={"u": 2})}
    data = ft.read_cells(frame, counts=["X"], condition="arm", experiments=arms)
    means = [4, 4, 4, 8 - 4 / np.e, 8 - 4 / np.e]
    exact = stats.poisson.logpmf(frame.X, means).sum()
    assert ft.log_likelihood(model, [data, data]).item() == pytest.approx(2 * exact, rel=1e-6)


def test_an_extrinsic_rate_gives_the_negative_binomial():
    model = ft.Model(
        [" -> X; a", "X -> ; X"], {"m": 6, "v": 4}, extrinsic={"a": ft.Static("m", "v")}
    )
    counts = np.array([0, 4, 9, 25])
    exact = stats.nbinom.logpmf(counts, 9, 0.6).sum()
    assert ft.log_likelihood(model, cells(30, counts)).item() == pytest.approx(exact, rel=1e-6)


def test_the_moment_likelihoods_of_fox_and_munsky():
    x, mean, n = np.array([3, 9, 4, 4, 7, 2]), 5, 6
    model, data = immigration(5, initial=ft.Stationary()), cells(1, x)
    fourth = mean + 3 * mean**2 - (n - 3) / (n - 1) * mean**2
    exact = {
        ft.LNA(): stats.norm.logpdf(x, mean, mean**0.5).sum(),
        ft.SampleMoments(means_only=True): stats.norm.logpdf(x.mean(), mean, (mean / n) ** 0.5),
        ft.SampleMoments(): stats.multivariate_normal.logpdf(
            [x.mean(), x.var(ddof=1)], [mean, mean], np.array([[mean, mean], [mean, fourth]]) / n
        ),
    }
    for method, value in exact.items():
        assert ft.log_likelihood(model, data, method=method).item() == pytest.approx(value)


@pytest.mark.parametrize("method", [ft.Gaussian(), ft.SampleMoments()])
def test_what_cannot_vary_is_left_out_or_ruled_out(method):
    model = immigration()
    later = ft.log_likelihood(model, cells(1, [4, 8, 5]), method=method)
    assert ft.log_likelihood(
        model, cells([0, 0, 1, 1, 1], [0, 0, 4, 8, 5]), method=method
    ) == pytest.approx(later)
    assert ft.log_likelihood(model, cells(0, [0, 1]), method=method) == -np.inf


@pytest.mark.parametrize("method", [ft.FSP(1e-9), ft.LNA(1e-9), ft.SampleMoments(1e-9)])
def test_gradients_in_parameters_and_inputs(method):
    model = ft.Model(
        [" -> N; k * u", "N -> C; e * N", "C -> ; C"], {"k": 4, "e": 2}, inputs={"u": 0}
    )
    frame = ft.simulate(model, ft.Experiment([1, 2], 20, ["N", "C"], {"u": 1})).to_frame()

    def likelihood(k, e, level):
        data = ft.read_cells(frame, counts=["N", "C"], inputs={"u": level})
        return ft.log_likelihood(model, data, {"k": k, "e": e}, method=method)

    assert torch.autograd.gradcheck(
        likelihood, (leaf([4.0, 5.0]), leaf(2.0), leaf(1.1)), eps=1e-4, atol=1e-4
    )


def test_a_stiff_model_against_an_independent_solve():
    experiment = ft.Experiment(published.STL1_TIMES[:8], 300, ["RNA"])
    data, p = ft.simulate(published.STL1, experiment), published.stl1(times=experiment.times)[0]
    exact = sum(
        np.log(own[s.values[:, 0].astype(int)]).sum()
        for own, s in zip(p, data.samples, strict=True)
    )
    assert ft.log_likelihood(published.STL1, data).item() == pytest.approx(exact, rel=1e-6)


def test_the_published_values(outside):
    stl1, dusp1 = published.stl1_cells(outside("smfish")), published.dusp1_cells(outside("smfish"))
    assert ft.log_likelihood(published.STL1, stl1).item() == pytest.approx(-24777.4465, abs=1e-3)
    assert ft.log_likelihood(published.STL1, stl1, published.STL1_START).item() == pytest.approx(
        -29879.34, abs=6e-3
    )
    assert ft.log_likelihood(published.DUSP1, dusp1).item() == pytest.approx(-48051.04, abs=6e-3)


def test_inside_pyros_nuts():
    import pyro
    from pyro.infer import MCMC, NUTS

    model = immigration(initial=ft.Stationary())
    data = ft.simulate(model, ft.Experiment([0], 30, ["X"]))

    def program():
        k = pyro.sample("k", pyro.distributions.Gamma(torch.tensor(2.0).double(), 0.2))
        pyro.factor("cells", ft.log_likelihood(model, data, {"k": k}))

    pyro.set_rng_seed(0)
    start = {"k": torch.tensor(2.3).double()}
    chain = MCMC(NUTS(program, step_size=0.05), 120, 30, start, disable_progbar=True)
    chain.run()
    exact, draws = (
        stats.gamma(2 + data.samples[0].values.sum(), scale=1 / 30.2),
        chain.get_samples()["k"],
    )
    assert draws.mean().item() == pytest.approx(exact.mean(), abs=exact.std() / 2)
    assert draws.std().item() == pytest.approx(exact.std(), rel=0.3)


def test_each_member_is_as_if_alone():
    model, theta = telegraph(), {"k_r": [0.5, 5, 40], "k_on": [[0.05], [50]]}
    data = ft.simulate(model, ft.Experiment([5, 40], 100, ["RNA"]))
    together = ft.log_likelihood(model, data, theta)
    for (i, j), value in np.ndenumerate(together):
        alone = {"k_r": theta["k_r"][j], "k_on": theta["k_on"][i][0]}
        assert value == pytest.approx(ft.log_likelihood(model, data, alone).item(), rel=1e-6)


def test_a_rate_that_a_parameter_takes_to_zero_gives_no_wrong_gradient():
    reactions = [" -> X; 10 * p", " -> B; 10 * (1 - p)", "X -> ; X + X * B", "B -> ; B"]
    model, data = ft.Model(reactions, {"p": 1}), cells(3, [8, 9, 12, 5])
    p = torch.tensor([1, 0.999], dtype=torch.float64, requires_grad=True)
    with pytest.raises(ft.ModelError, match="would allow new counts"):
        ft.log_likelihood(model, data, {"p": p[0]})
    ft.log_likelihood(model, data, {"p": p[1]}).backward()
    low, high = ft.log_likelihood(model, data, {"p": [0.9989, 0.9991]}, method=ft.FSP(1e-8))
    assert float(p.grad[1]) == pytest.approx(float(high - low) / 2e-4, rel=1e-4)
