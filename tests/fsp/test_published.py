import numpy as np
import pytest

import fsptorch as ft
from tests import published
from tests.catalogue import fim_error, total_error


@pytest.fixture(scope="module")
def stl1():
    return published.stl1()[0]


def test_stl1_distributions(stl1):
    solution = ft.solve(published.STL1, ft.Experiment(published.STL1_TIMES))
    assert total_error(solution.marginal("RNA").numpy(), stl1) < 1e-6
    np.testing.assert_allclose(solution.mean("RNA"), stl1 @ np.arange(stl1.shape[1]), rtol=1e-5)
    assert solution.integrator.startswith("Extrapolation")


def test_dusp1_distributions():
    solution = ft.solve(published.DUSP1, ft.Experiment(published.DUSP1_TIMES))
    assert total_error(solution.marginal("RNA").numpy(), published.dusp1()) < 1e-6


def test_stl1_information():
    p, *slopes = published.stl1(published.STL1.parameters)
    exact = np.einsum("itx,jtx,tx->ij", slopes, slopes, 1 / np.where(p > 1e-13, p, np.inf))
    found = ft.fisher(published.STL1, ft.Experiment(published.STL1_TIMES, 1, ["RNA"]))
    assert fim_error(found, exact) < 1e-4
