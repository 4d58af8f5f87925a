"""Sets of count vectors, as (state, species) arrays with an open-addressing hash index."""

import numba
import numpy as np
from numpy.typing import NDArray

from fsptorch.engine.operator import Ints

Counts = NDArray[np.int32]
NEGATIVE, UNEXPLORED = -1, -2


@numba.njit(cache=True, nogil=True)
def explore(
    states: Counts, seeds: Ints, moves: Counts, depth: int, most: int
) -> tuple[Counts, Counts, Counts]:
    """Add the non-negative states within `depth` moves of the seeds, nearest first.

    The seeds' own neighbours are always added; deeper ones until `most` states are new.

    Returns:
        The different states, in order of first appearance; the row of each given one; and where
        each move leads, as (state, move): a row, `NEGATIVE`, or `UNEXPLORED`.
    """
    room = len(states) + max(most, len(seeds) * len(moves)) + len(moves) + 1
    bits = int(np.log2(room)) + 2
    index = np.full(1 << bits, -1, np.int32)
    found, rows = np.empty((room, states.shape[1]), np.int32), np.empty(len(states), np.int32)

    def row_of(size: int) -> int:
        """Of the state written just past the end; if it is new, it is entered there."""
        key = 0
        for s in range(found.shape[1]):
            key = (key + found[size, s]) * 0x2545F4914F6CDD1D
        place = (key >> (64 - bits)) & (len(index) - 1)
        row, same = -1, False
        while not same:
            if index[place] < 0:
                index[place] = size
            row, same, place = index[place], True, (place + 1) & (len(index) - 1)
            for s in range(found.shape[1]):
                same &= found[row, s] == found[size, s]
        return row

    size = 0
    for i in range(len(states)):
        for s in range(states.shape[1]):
            found[size, s] = states[i, s]
        rows[i] = row_of(size)
        size += rows[i] == size
    given = layer_end = size
    target = np.full((given + most + 1, len(moves)), UNEXPLORED, np.int32)
    for turn in range(len(seeds) + room):
        i = seeds[turn] if turn < len(seeds) else given + turn - len(seeds)
        if i == layer_end:
            depth, layer_end = depth - 1, size
        if i >= given and (i >= size or depth == 0 or size - given >= most):
            break
        for r in range(len(moves)):
            least = 0
            for s in range(states.shape[1]):
                found[size, s] = found[i, s] + moves[r, s]
                least = min(least, found[size, s])
            target[i, r] = NEGATIVE if least < 0 else row_of(size)
            size += target[i, r] == size
    beyond = np.full((max(size - len(target), 0), len(moves)), UNEXPLORED, np.int32)
    return found[:size], rows, np.concatenate((target[:size], beyond))


def distinct(rows: Counts) -> tuple[Counts, Ints]:
    """The different rows in order of first appearance, and each row's place among them."""
    rows = np.ascontiguousarray(rows)
    found, places, _ = explore(rows, np.empty(0, np.int64), rows[:0], 0, 0)
    return found, places.astype(np.int64)


def locate(states: Counts, queries: Counts) -> Ints:
    """The row of each query among distinct states, or -1."""
    rows = distinct(np.concatenate([states, queries]))[1][len(states) :]
    return np.where(rows < len(states), rows, -1)


def ordered(states: Counts) -> Counts:
    """The states in lexicographic order, which keeps neighbours close in memory."""
    return states[np.lexsort(states.T[::-1])]
