"""The moment methods' values in both papers."""

import json

import numpy as np
import pytest

import fsptorch as ft
from tests import ruess
from tests.catalogue import birth_death, fim_error, telegraph

PERIODS = 25 * np.logspace(-3, 1.5, 50)


def sweep(method):
    designs = [ft.Experiment(dt * np.arange(1, 5), 1000, ["RNA"]) for dt in PERIODS]
    return ft.fisher(telegraph(), designs, free=["k_off", "k_r"], log=False, method=method)


def test_the_second_column_of_table_1():
    found = 1 / ruess.information(np.arange(29, 300, 30), dual=True).inverse().diagonal()
    assert found.round(decimals=4).tolist() == [10.3106, 18.6882, 11.3211, 271.5223]


def test_every_stored_matrix(reference):
    for case in json.loads((reference / "extrinsic_fims.json").read_text())["designs"].values():
        method = ft.Gaussian() if case["gaussian"] else ft.SampleMoments()
        found = ruess.information(case["times"], case["switches"], case["dual"], method)
        assert fim_error(found, case["fim"]) < 1e-6
        np.testing.assert_allclose(1 / found.inverse().diagonal(), case["ds"], rtol=1e-6)


def test_stored_central_moments(reference):
    stored = json.loads((reference / "extrinsic_fims.json").read_text())["moments"]["always_on"]
    solution = ft.solve(ruess.DUAL, ft.Experiment([float(t) for t in stored]), method=ft.Gaussian())
    for key, ones, twos in (
        ("mu3_P", 3, 0),
        ("mu4_P", 4, 0),
        ("mu21_P1P2", 2, 1),
        ("mu22_P1P2", 2, 2),
    ):
        found = solution.central_moment(*["P_1"] * ones, *["P_2"] * twos)
        np.testing.assert_allclose(found, [each[key] for each in stored.values()], rtol=1e-7)


@pytest.mark.parametrize(("method", "best"), [(ft.LNA(), 2.620), (ft.SampleMoments(), 7.543)])
def test_the_best_period_for_the_bursting_gene(method, best):
    assert PERIODS[ft.E()(sweep(method)).argmax()] == pytest.approx(best, abs=5e-4)


@pytest.mark.parametrize(
    ("method", "key", "column"),
    [(ft.LNA(), "lna", "lna"), (ft.SampleMoments(), "sm", "sample_moments")],
)
def test_stored_values_for_the_bursting_gene(method, key, column, reference):
    table = np.genfromtxt(reference / "bursting_sampling_period.csv", delimiter=",", names=True)
    np.testing.assert_allclose(ft.E()(sweep(method)), table[f"E_{column}"], rtol=1e-6)
    np.testing.assert_allclose(ft.D()(sweep(method)), table[f"D_{column}"], rtol=1e-6)
    for case in json.loads((reference / "bursting_fims.json").read_text())["cases"]:
        theta = dict(zip(telegraph().parameters, case["theta_kon_koff_kr_gamma"], strict=True))
        experiment = ft.Experiment(case["times_min"], case["cells_per_time"], ["RNA"])
        found = ft.fisher(
            telegraph(), experiment, theta, free=["k_off", "k_r"], log=False, method=method
        )
        assert fim_error(found, case[key]) < 1e-6


@pytest.mark.parametrize("k", [1e-3, 1, 1e5, 1e8])
def test_the_poisson_and_gaussian_identities(k):
    """For Poisson counts the mean says all. The Gaussian formula adds (∂ ln σ²)² / 2 to that."""
    t = np.array([2.5, 5, 7.5, 10])
    mean = k * -np.expm1(-t)
    slope = np.stack([mean, k * t * np.exp(-t) - mean])
    poisson, extra = (500 * (slope / d) @ slope.T for d in (mean, 2 * mean**2))
    for method, exact in [
        (ft.SampleMoments(), poisson),
        (ft.SampleMoments(means_only=True), poisson),
        (ft.Gaussian(), poisson + extra),
        (ft.LNA(), poisson + extra),
    ]:
        found = ft.fisher(birth_death(k), ft.Experiment(t, 500, ["RNA"]), method=method)
        assert fim_error(found, exact) < 1e-7


def test_sample_moments_become_the_gaussian_formula_as_counts_become_gaussian():
    experiment, gaps = ft.Experiment([1, 3], 1, ["P"]), []
    for k in 1e2, 1e4, 1e6:
        model = ft.Model([" -> geometric(b) P; k", "P -> ; P"], {"k": k, "b": 2})
        sample, gaussian = (
            ft.fisher(model, experiment, method=m) for m in (ft.SampleMoments(), ft.Gaussian())
        )
        gaps.append(fim_error(sample, gaussian))
    assert gaps[0] > 5 * gaps[1] > 25 * gaps[2] and gaps[2] < 2e-3
