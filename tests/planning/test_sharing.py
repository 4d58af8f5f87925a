from itertools import combinations_with_replacement, product

import numpy as np
import pytest
import torch

import fsptorch as ft
from tests.catalogue import birth_death

MOMENTS = {"method": ft.SampleMoments()}
TIMES = [0.2, 0.7, 2, 6]
TABLE = {"g": [0.3, 1.0, 2.5]}


@pytest.mark.parametrize(
    "criterion",
    [ft.D(), ft.A(), ft.E(), ft.Ds(["g"]), ft.D(average="mean"), ft.E(average=0.1)],
    ids=repr,
)
def test_whole_cells_are_shared_as_an_exhaustive_search_would(criterion):
    options = {"criterion": criterion, **MOMENTS}
    found = ft.allocate(birth_death(), ft.Experiment(TIMES, 1, ["RNA"]), TABLE, cells=12, **options)
    every = [ft.Experiment(TIMES, n, ["RNA"]) for n in product(range(13), repeat=4) if sum(n) == 12]
    assert found.cells == 12
    assert found.score == pytest.approx(ft.rank(birth_death(), every, TABLE, **options).best.score)
    assert (found.bound is None) == (criterion.average != "default")


@pytest.mark.parametrize("criterion", [ft.D(), ft.A(), ft.E()], ids=repr)
def test_the_bound_is_tight_with_many_cells_and_times(criterion):
    experiment = ft.Experiment(np.linspace(0.1, 8, 150), 1, ["RNA"])
    found = ft.allocate(
        birth_death(), experiment, TABLE, cells=5000, criterion=criterion, **MOMENTS
    )
    assert 1 <= found.bound < 1.002 and found.gain > 1.2 and len(found.experiments[0].times) < 8


def test_the_fewest_cells():
    """With one parameter, they all go to the best time, where each gives k (1 − exp(−t))."""
    experiment = ft.Experiment(TIMES, 1, ["RNA"])
    found = ft.allocate(birth_death(), experiment, fold={"k": 1.02}, free=["k"], **MOMENTS)
    assert found.cells == np.ceil((1.959964 / np.log(1.02)) ** 2 / (10 * -np.expm1(-6)))
    both = ft.allocate(birth_death(), experiment, TABLE, fold={"k": 1.1, "g": 1.2}, **MOMENTS)
    assert 1.095 < both.after["k"].median <= 1.1 and both.after["g"].median <= 1.2
    with pytest.raises(ft.InputError, match="no number of cells"):
        ft.allocate(birth_death(), ft.Experiment([1], 1, ["RNA"]), fold={"k": 1.1}, **MOMENTS)


def test_a_plate_keeps_its_controls_and_fills_the_rest_best():
    model = ft.Model(
        [" -> X; 1 + k * u / (K + u)", "X -> ; g * X"], {"k": 9, "K": 2, "g": 0.5}, inputs={"u": 0}
    )
    plate = ft.Plate(
        6, 100, ["X"], [1, 3, 9], {"u": [0.5, 2, 20]}, controls=[{"time": 9}, {"time": 1, "u": 1}]
    )
    found = ft.search(model, plate, **MOMENTS)
    controls = [ft.Experiment([9], 100, ["X"]), ft.Experiment([1], 100, ["X"], {"u": 1})]
    wells = [
        ft.Experiment([t], 100, ["X"], {"u": u}) for t in plate.times for u in plate.doses["u"]
    ]
    each, fixed = (ft.fisher(model, e, **MOMENTS) for e in (wells, controls))
    best = (
        (each[torch.tensor(list(combinations_with_replacement(range(9), 4)))].sum(1) + fixed.sum(0))
        .logdet()
        .max()
    )
    assert list(found.experiments[:2]) == controls and found.cultures == (1, 2, 3, 4, 5, 6)
    assert found.score == pytest.approx(float(best)) and 1 <= found.bound < 1.2 < found.gain
