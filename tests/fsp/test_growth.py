"""Finding and indexing states, on one thread and on several."""

import itertools
import time

import numpy as np
import pytest
import torch

import fsptorch as ft
from fsptorch.engine import threads as sharing
from fsptorch.engine.kernels import numba_recurrence
from fsptorch.fsp import agenda, block
from fsptorch.fsp.growth import Guess
from fsptorch.fsp.lattice import BARRED, UNEXPLORED, Lattice, locate

MOVES = np.array([[1, 0, 0], [-1, 1, 0], [0, -2, 1], [0, 0, -1]], np.int32)
GENE = ft.Model(
    [" -> G; 1 - G", "G -> ; G", " -> M; k * G", "M -> ; M", " -> P; 3 * M", "P -> ; P"], {"k": 12}
)


@pytest.fixture
def eager(monkeypatch):
    """Even a small model is shared among threads."""
    monkeypatch.setattr(sharing, "_WORK_PER_THREAD", 100)
    monkeypatch.setattr(numba_recurrence, "_TIME_PER_THREAD", 50)
    monkeypatch.setattr(block, "_THREADED", 0)


def test_the_agenda_gives_higher_levels_first_and_each_in_order_of_arrival():
    links = agenda.empty(5)
    levels = [agenda.put(links, *entry) for entry in enumerate([5.0, 1.5, 6.0, np.inf, 1.2])]
    assert levels[0] == levels[2] == agenda.put(links, 1, 7.0)
    assert agenda.upcoming(links, levels[0]) == (0, 2)
    taken = [agenda.take(links, level) for level in range(max(levels), 0, -1) for _ in range(4)]
    assert [state for state in taken if state >= 0] == [3, 0, 2, 1, 4]


@pytest.mark.parametrize("count", [1, 3])
def test_a_lattice_that_outgrows_its_room_leads_each_move_to_its_state(count, threads, eager):
    threads(count)
    given = np.array(list(itertools.product(range(4), repeat=3)), np.int32)
    closed, lattice = {*map(tuple, given[:20])}, Lattice(given, MOVES, closed=20)
    lattice.explore(np.arange(44), 30, 2000)
    states, explored = lattice.states, lattice.target[:, 0] != UNEXPLORED
    assert explored.sum() == 2044
    assert len(closed | {*map(tuple, states)}) == 20 + len(states)
    for state, targets in zip(states[explored], lattice.target[explored], strict=True):
        for after, target in zip(state + MOVES, targets, strict=True):
            barred = after.min() < 0 or tuple(after) in closed
            assert target == BARRED if barred else (states[target] == after).all()
    assert (
        locate(states[:50], states[::-1]).tolist() == [-1] * (len(states) - 50) + [*range(50)][::-1]
    )


@pytest.mark.parametrize("unit", [1e-80, 1e80])
def test_the_guess_does_not_depend_on_the_unit_of_time(unit):
    def guess(scale):
        def rates(states):
            return scale * np.hstack([np.full((len(states), 1), 40), states])

        start, changes = np.zeros((1, 1), np.int32), np.array([[1], [-1]], np.int32)
        return {*Guess(start, 0, changes, rates, 5 / scale, 1000).needed(np.array([1e9])).flat}

    assert guess(unit) == guess(1.0) >= {*range(80)}


@pytest.mark.parametrize("stages", [1, 2])
def test_the_guess_passes_through_short_lived_intermediates(stages):
    changes = np.vstack([np.eye(stages + 1), np.zeros(stages + 1)]).astype(np.int32)
    changes[1:] -= np.eye(stages + 1, dtype=np.int32)

    def rates(states):
        return np.hstack([np.full((len(states), 1), 30), states * [*[3000] * stages, 1]])

    guess = Guess(0 * changes[:1], 0, changes, rates, 6, 30_000).needed(np.array([1e7]))
    assert 60 < guess[:, -1].max() < 90  # Poisson's tail is 1e-7 at 62.
    assert guess[:, :-1].max() < 8


@pytest.mark.parametrize("decay", ["P", "P * (1 + t / 4)"])
def test_threads_find_the_same_states_and_the_same_result(decay, threads, eager):
    model = GENE.replace(reactions=[*GENE.__getstate__()["reactions"][:-1], f"P -> ; {decay}"])
    experiment, found = ft.Experiment([1, 6], 1, ["P"]), []
    for count in 1, 3:
        threads(count)
        found.append((ft.solve(model, experiment), ft.fisher(model, experiment)))
        assert torch.get_num_threads() == sharing.available() == count
    (one, fisher), (three, again) = found
    assert torch.equal(one.states, three.states)
    torch.testing.assert_close(one.probability, three.probability, rtol=0, atol=1e-14)
    torch.testing.assert_close(fisher, again, rtol=1e-10, atol=0)


def test_the_part_of_a_late_thread_is_taken_over_and_changes_no_digit(threads, eager, monkeypatch):
    def late(work, parts, turns):
        def own(part, turn):
            time.sleep(0.002 * part)
            return work(part, turn)

        sharing.in_step(own, parts, turns)

    threads(3)
    method = ft.FSP(integrator=ft.Chebyshev())
    prompt = ft.solve(GENE, ft.Experiment([3]), method=method).probability
    monkeypatch.setattr(numba_recurrence, "in_step", late)
    assert torch.equal(ft.solve(GENE, ft.Experiment([3]), method=method).probability, prompt)


def test_torch_gets_its_threads_back_after_an_error(threads):
    def fail():
        with sharing.withheld_from_torch():
            assert sharing.parallel_map(lambda _: sharing.available(), [0, 1]) == [2, 2]
            assert (torch.get_num_threads(), sharing.available()) == (1, 4)
            raise KeyboardInterrupt

    threads(4)
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert torch.get_num_threads() == sharing.available() == 4
