"""Sets of count vectors, as (state, species) arrays with an open-addressing hash index."""

import numba
import numpy as np
from numpy.typing import NDArray

from fsptorch.engine.operator import Ints, Mask

Counts = NDArray[np.int32]
NEGATIVE, UNEXPLORED = -1, -2


@numba.njit(inline="always")
def _probe(index: Counts, states: Counts, rows: Counts, i: int, shifts: Counts, r: int) -> int:
    """Where the index holds the state `rows[i] + shifts[r]`, or would hold it."""
    key = 0
    for s in range(rows.shape[1]):
        key = (key + rows[i, s] + shifts[r, s]) * 0x2545F4914F6CDD1D
    place = (key >> 32) & (len(index) - 1)
    while index[place] >= 0:
        same = True
        for s in range(rows.shape[1]):
            same &= states[index[place], s] == rows[i, s] + shifts[r, s]
        if same:
            break
        place = (place + 1) & (len(index) - 1)
    return place


@numba.njit(cache=True, nogil=True)
def _index(states: Counts, room: int) -> tuple[Counts, Counts]:
    """An index with room for that many states, and the first row equal to each row."""
    size = 16
    while size < 3 * room:
        size *= 2
    index, first = np.full(size, -1, np.int32), np.empty(len(states), np.int32)
    still = np.zeros((1, states.shape[1]), np.int32)
    for i in range(len(states)):
        place = _probe(index, states, states, i, still, 0)
        if index[place] < 0:
            index[place] = i
        first[i] = index[place]
    return index, first


@numba.njit(cache=True, nogil=True)
def explore(
    states: Counts, seeds: Ints, moves: Counts, depth: int, most: int
) -> tuple[Counts, Counts]:
    """Add the non-negative states within `depth` moves of the seeds, nearest first.

    The seeds' own neighbours are always added; deeper ones until `most` states are new.

    Returns:
        The states, new ones last, and where each move leads from each, as (state, move):
        a row, `NEGATIVE`, or `UNEXPLORED`.
    """
    room = len(states) + max(most, len(seeds) * len(moves)) + len(moves) + 1
    index, _ = _index(states, room)
    found = np.empty((room, states.shape[1]), np.int32)
    target = np.full((room, len(moves)), UNEXPLORED, np.int32)
    for i in range(len(states)):
        for s in range(states.shape[1]):
            found[i, s] = states[i, s]
    size = layer_end = len(states)
    for turn in range(len(seeds) + room):
        i = seeds[turn] if turn < len(seeds) else len(states) + turn - len(seeds)
        if i == layer_end:
            depth, layer_end = depth - 1, size
        if i >= len(states) and (i >= size or depth == 0 or size - len(states) >= most):
            break
        for r in range(len(moves)):
            for s in range(states.shape[1]):
                found[size, s] = found[i, s] + moves[r, s]
                if found[size, s] < 0:
                    target[i, r] = NEGATIVE
            if target[i, r] != NEGATIVE:
                place = _probe(index, found, found, i, moves, r)
                if index[place] < 0:
                    index[place] = size
                    size += 1
                target[i, r] = index[place]
    return found[:size], target[:size]


def distinct(rows: Counts) -> tuple[Counts, Ints]:
    """The different rows in order of first appearance, and each row's place among them."""
    _, first = _index(np.ascontiguousarray(rows), len(rows))
    is_first: Mask = first == np.arange(len(rows))
    return rows[is_first], (is_first.cumsum() - 1)[first]


def locate(states: Counts, queries: Counts) -> Ints:
    """The row of each query among distinct states, or -1."""
    rows = distinct(np.concatenate([states, queries]))[1][len(states) :]
    return np.where(rows < len(states), rows, -1)


def ordered(states: Counts) -> Counts:
    """The states in lexicographic order, which keeps neighbours close in memory."""
    return states[np.lexsort(states.T[::-1])]
