import pickle

import numpy as np
import pytest
import torch

import fsptorch as ft
from tests import ruess
from tests.catalogue import Exact, birth_death, fim_error, poisson, telegraph


def mixed(law, **options):
    return ft.Model(
        [" -> X; a", "X -> ; g * X"], {"m": 6, "v": 9, "g": 0.8}, extrinsic={"a": law}, **options
    )


def negative_binomial(mean, spread):
    shape, b, n = 1 / spread, mean * spread, np.arange(250)
    return np.cumprod(np.append((1 + b) ** -shape, (shape + n) / (n + 1) * b / (1 + b)))


def gamma_mixture(t, m, v, g):
    return negative_binomial(m / g * (1 - np.exp(-g * t)), v / m**2)


def lognormal_mixture(t, m, v, g):
    z, sigma = np.linspace(-9, 9, 721), np.sqrt(np.log(1 + v / m**2))
    means = m / g * (1 - np.exp(-g * t)) * np.exp(sigma * z - sigma**2 / 2)
    weights = np.exp(-(z**2) / 2)
    return weights @ poisson(means[:, None], 700) / weights.sum()


def cox(t, m, v, g, r=0.3):
    """A Poisson count whose rate is a CIR process, from its generating function."""
    s = np.exp(2j * np.pi * np.arange(128) / 128) - 1
    y, h = np.zeros((2, 128), complex), t / 400

    def slope(time, y):
        return np.stack([s * np.exp(-g * time) - r * y[0] + r * v / m * y[0] ** 2, r * m * y[0]])

    for time in h * np.arange(400):
        a = slope(time, y)
        b = slope(time + h / 2, y + h / 2 * a)
        c = slope(time + h / 2, y + h / 2 * b)
        y = y + h / 6 * (a + 2 * b + 2 * c + slope(time + h, y + h * c))
    return np.fft.fft(np.exp(y[1]) * (1 - v / m * y[0]) ** (-(m**2) / v)).real / 128


EXPERIMENT = ft.Experiment([0.5, 3], 10, ["X"])


@pytest.mark.parametrize(
    "system",
    [
        Exact(mixed(ft.Static("m", "v")), EXPERIMENT, gamma_mixture),
        Exact(
            mixed(ft.Static("m", "v")).replace(parameters={"m": 2, "v": 9, "g": 0.8}),
            EXPERIMENT,
            gamma_mixture,
        ),
        Exact(mixed(ft.Static("m", "v", "lognormal")), EXPERIMENT, lognormal_mixture),
        Exact(
            mixed(ft.Static("m", "v"), initial=ft.Stationary()),
            EXPERIMENT,
            lambda t, **v: gamma_mixture(99, **v),
        ),
    ],
    ids=["gamma", "wide gamma", "lognormal", "stationary"],
)
def test_static_rates(system):
    assert max(system.errors()) < 1
    moments = ft.solve(system.model, EXPERIMENT, method=ft.Gaussian())
    p = system.distributions()
    deviation = np.arange(p.shape[1]) - moments.mean("X").numpy()[:, None]
    np.testing.assert_allclose(
        moments.central_moment(*"XXXX"), (p * deviation**4).sum(1), rtol=1e-6
    )


def test_a_fluctuating_rate():
    model = mixed(ft.CIR("m", "v", 0.3))
    system, theta = Exact(model, EXPERIMENT, cox), model.parameters
    p, found = system.distributions(), ft.solve(model, EXPERIMENT).marginal("X").numpy()
    assert np.abs(p[:, : found.shape[1]] - found).sum(1).max() < 1e-6
    s = np.array(
        [
            (
                system.distributions(**{n: v * np.exp(1e-4)})
                - system.distributions(**{n: v * np.exp(-1e-4)})
            )
            / 2e-4
            for n, v in theta.items()
        ]
    )
    exact = 10 * np.einsum("itx,jtx,tx->ij", s, s, 1 / np.where(p > 1e-11, p, np.inf))
    assert fim_error(ft.fisher(model, EXPERIMENT), exact) < 1e-4


def test_the_mrna_of_table_1():
    model = ruess.GENE.replace(reactions=[" -> M; a * g", "M -> ; b * M"])
    experiment = ft.Experiment([30, 90, 180], 1, ["M"], {"g": ft.Steps({60: 0, 120: 1})})
    full, moments = (ft.solve(model, experiment, method=m) for m in (ft.FSP(), ft.SampleMoments()))
    torch.testing.assert_close(full.mean("M"), moments.mean("M"), rtol=1e-5, atol=0)
    torch.testing.assert_close(full.variance("M"), moments.variance("M"), rtol=1e-5, atol=0)
    found = ft.compare(model, experiment, free=["mu_a", "V_a", "r"])
    fsp, sample, means = (
        found.information[name] for name in ("FSP", "sample moments", "sample means")
    )
    assert (
        torch.linalg.eigvalsh(fsp - sample)[0] > 0 and torch.linalg.eigvalsh(sample - means)[0] > 0
    )
    torch.testing.assert_close(found.errors["FSP"], fsp.inverse().diagonal().sqrt())
    assert "sample moments" in repr(found).splitlines()[1]


def test_the_protein_of_table_1_is_refused_and_the_comparison_goes_on():
    found = ft.compare(ruess.GENE, ft.Experiment([300], 1, ["P"]), free=["mu_a"])
    assert "use ft.SampleMoments()" in found.failed["FSP"]
    assert list(found.errors) == ["sample moments", "sample means", "Gaussian", "LNA"]


@pytest.mark.parametrize("law", [ft.Static("m", "v"), ft.CIR("m", "v", 1)], ids=["static", "CIR"])
def test_gradients(law):
    def information(x):
        experiment, theta = ft.Experiment([x[2]], 1, ["X"]), {"m": x[0], "v": x[1]}
        return ft.fisher(mixed(law), experiment, theta, free=["v"])

    x = torch.tensor([2, 0.5, 0.6], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(information, x, eps=1e-3, atol=1e-6, rtol=1e-3)


def test_a_dual_reporter_shares_only_what_it_is_told_to():
    model = telegraph().replace(
        reactions=[
            *telegraph().__getstate__()["reactions"][:2],
            " -> geometric(2) RNA; made",
            "RNA -> ; RNA",
        ],
        definitions={"made": "k_r * G_on"},
        initial=ft.StateTable(
            {"G_off": [1, 1, 0], "G_on": [0, 0, 1], "RNA": [0, 4, 9]}, [0.2, 0.3, 0.5]
        ),
    )
    experiment, method = ft.Experiment([0, 2]), ft.Gaussian()
    one = ft.solve(model, experiment, method=method)
    apart, tied = (
        ft.solve(ft.dual_reporter(model, s), experiment, method=method)
        for s in ([], ["G_off", "G_on"])
    )
    for dual in apart, tied:
        torch.testing.assert_close(dual.variance("RNA_2"), one.variance("RNA"))
    assert apart.covariance("RNA_1", "RNA_2").abs().max() < 1e-12
    assert float(tied.covariance("RNA_1", "RNA_2")[0]) == pytest.approx(0.25 * (9 - 2.4) ** 2)


def test_a_model_with_extrinsic_rates_can_be_pickled():
    assert pickle.loads(pickle.dumps(ruess.DUAL)).extrinsic == ruess.GENE.extrinsic


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mixed(ft.Static("mm", "v")), 'extrinsic rate "a": unknown name "mm"'),
        (lambda: mixed(ft.Static("X", "v")), 'only parameters, not "X"'),
        (lambda: mixed(ft.lognormal(1, 2)), "must be an ft.CIR"),
        (lambda: ft.Static(1, 1, "normal"), "unknown law"),
        (
            lambda: birth_death(extrinsic={"k": ft.Static(1, 1)}),
            "declared as parameter and as extrinsic",
        ),
        (
            lambda: ft.solve(mixed(ft.Static("m", "v")), EXPERIMENT, {"v": [1, -1]}),
            r"variance is -1.*\[1\]",
        ),
        (lambda: ft.generator(ruess.GENE, ft.Experiment([1])), "no one generator"),
        (lambda: ft.dual_reporter(ft.Model([" -> X; X_1"], {"X_1": 1})), '"X_1", which is taken'),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ft.Error, match=message):
        make()
