import numpy as np
import pytest

import fsptorch as ft
from tests.catalogue import CATALOGUE

INTEGRATORS = [
    ft.Automatic(),
    ft.ShiftInvert(),
    ft.ShiftInvert(kernel="torch"),
    ft.Chebyshev(),
    ft.Chebyshev(kernel="torch"),
    ft.Uniformization(),
    ft.Torchdiffeq(),
]


@pytest.mark.parametrize("integrator", INTEGRATORS, ids=repr)
@pytest.mark.parametrize("name", CATALOGUE)
def test_distribution_and_information_keep_the_promises(name, integrator):
    assert max(CATALOGUE[name].errors(ft.FSP(integrator=integrator))) < 1


@pytest.mark.parametrize("tolerance", [1e-3, 1e-9])
@pytest.mark.parametrize("name", CATALOGUE)
def test_errors_follow_the_tolerance(name, tolerance):
    assert max(CATALOGUE[name].errors(ft.FSP(tolerance))) < tolerance / 1e-6


@pytest.mark.parametrize(
    "name", [n for n, s in CATALOGUE.items() if len(s.experiment.observe) == 1]
)
def test_mean_and_standard_deviation(name):
    system = CATALOGUE[name]
    p, (observed,) = system.distributions(), system.experiment.observe
    counts = np.arange(p.shape[1])
    mean = p @ counts
    deviation = np.sqrt((p * (counts - mean[:, None]) ** 2).sum(1))
    solution = ft.solve(system.model, system.experiment)
    np.testing.assert_allclose(solution.mean(observed), mean, rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(solution.variance(observed).sqrt(), deviation, rtol=1e-5, atol=1e-9)
