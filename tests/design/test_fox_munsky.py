"""The published designs of Fox and Munsky (2019)."""

import numpy as np
import pytest

import fsptorch as ft
from fsptorch.app.study import Study
from scripts.benchmarks.systems import TOGGLE_STUDY, toggle_study


def table(path):
    return np.genfromtxt(path, delimiter=",", names=True)


@pytest.fixture(scope="module")
def bursting():
    return Study.read(TOGGLE_STUDY.with_name("bursting.toml")).rank()


def test_the_best_sampling_period(bursting):
    assert bursting.best.settings[0]["dt"] == pytest.approx(6.105, abs=5e-4)


def test_every_sampling_period(bursting, reference):
    exact = table(reference / "bursting_sampling_period.csv")
    np.testing.assert_allclose(bursting.scores, exact["E_fsp"], rtol=1e-4)
    np.testing.assert_allclose(bursting.by(ft.D()).scores.exp(), exact["D_fsp"], rtol=2e-4)


def test_table_2_and_all_672_designs(reference):
    study, start = toggle_study(), table(reference / "toggle_initial_distribution.csv")
    initial = ft.StateTable(
        {"x": start["x_LacI"], "y": start["y_cI"]}, start["p"] / start["p"].sum()
    )
    samples = table(reference / "toggle_parameter_samples.csv")
    prior = {name: samples[name] for name in study.model.parameters}
    ranking = ft.rank(study.model.replace(initial=initial), study.designs, prior, criterion=ft.E())

    designs, exact = (
        [tuple(s.values()) for s in study.designs.settings],
        table(reference / "toggle_design_grid.csv"),
    )
    assert designs == exact[["beta_h", "dt_h", "uv"]].tolist()
    np.testing.assert_allclose(ranking.scores, exact["mean_E"], rtol=2e-3)
    for choice, chosen, score in [
        (ranking.best, [(2, 3, 9)], 14.95),
        (ranking.choose(2, greedy=True), [(2, 3, 9), (4, 5.5, 14)], 32.11),
        (ranking.choose(2), [(1, 2.5, 9), (4, 2.5, 13)], 36.87),
    ]:
        assert [designs[i] for i in choice.indices] == chosen
        assert choice.score == pytest.approx(score, abs=0.01)
    assert ranking.wins(designs.index((2, 3, 9)), designs.index((3, 4, 6))) == 97
