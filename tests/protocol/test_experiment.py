import itertools

import numpy as np
import pytest

import fsptorch as ft
from fsptorch.protocol.tree import Tree

MODEL = ft.Model([" -> X; k * u", "X -> ; g * X"], {"k": 100, "g": 0.1}, inputs={"u": 0})


def means(times, steps):
    return ft.solve(MODEL, ft.Experiment(times, inputs={"u": steps})).mean("X").numpy()


def exact(t, on, off):
    t = np.maximum(t, on)
    return 1000 * (np.exp(-0.1 * np.maximum(t - off, 0)) - np.exp(-0.1 * (t - on)))


def test_a_short_pulse_is_not_stepped_over():
    assert means([30], ft.Steps({1: 1, 1.5: 0})) == pytest.approx(2.8211, abs=1e-4)


@pytest.mark.parametrize(("on", "off"), [(0, 1), (1, 2), (1, 1), (-1, 0), (-2, 0.5), (2, 9)])
def test_coincident_events_and_unsorted_repeated_or_zero_times(on, off):
    times = np.array([2, 0, 1, 2, 0.5])
    found = means(times, ft.Steps([(on, 1), (off, 0)]))
    np.testing.assert_allclose(found, exact(times, on, off), rtol=1e-5, atol=1e-9)


def test_a_number_holds_from_zero():
    assert means([1], 0.5) == pytest.approx(exact(1, 0, 9) / 2, rel=1e-5)


def test_shared_times_and_prefixes_are_solved_once():
    experiments = [
        ft.Experiment(times, inputs={"u": ft.Steps({1: 1, off: 0})})
        for off in (2, 3)
        for times in ([0.5, 1.5, 4], [1.5, 4])
    ]
    tree = Tree(MODEL, experiments)
    assert tree.readings == [[0, 1, 2], [1, 2], [0, 1, 3], [1, 3]]
    assert len(tree.roots) == len(tree.roots[0].branches) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": []}, "empty"),
        ({"times": [-1]}, "before the clock starts"),
        ({"times": [np.inf]}, "finite"),
        ({"cells": [1, 2]}, "2 numbers for 1 times"),
        ({"cells": -5}, "negative"),
        ({"observe": ["x"]}, 'Did you mean "X"'),
        ({"observe": None}, "does not say what is measured"),
        ({"inputs": {"light": 1}}, 'unknown input "light"'),
        ({"inputs": {"u": {1: 1}}}, "write ft.Steps"),
    ],
)
def test_a_bad_experiment_is_named(arguments, message):
    with pytest.raises(ft.InputError, match=message):
        ft.fisher(MODEL, ft.Experiment(**{"times": [1], "observe": ["X"]} | arguments))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ft.Experiment(range(10**12)),
        lambda: ft.Experiment(range(10**30)),
        lambda: ft.Experiment(np.broadcast_to(1, 10**12)),
        lambda: ft.Experiment([0] * (10**6 + 1)),
        lambda: ft.Ramp(enumerate(itertools.repeat(1))),
        lambda: ft.solve(MODEL, ft.Experiment([1]), {"k": range(10**12)}),
    ],
)
def test_too_many_numbers_are_refused_before_they_are_copied(make):
    with pytest.raises(ft.LimitError, match="limit of 1,000,000 numbers"):
        make()


def test_as_many_times_as_the_limit_are_taken():
    assert len(ft.Experiment(range(10**6)).times) == 10**6
