"""Sets of count vectors, as (state, species) arrays with an open-addressing hash index."""

import numba
import numpy as np
from numpy.typing import NDArray

from fsptorch.engine.operator import Ints

Counts = NDArray[np.int32]
NEGATIVE, UNEXPLORED, _QUEUED = -1, -2, -3


class Lattice:
    """Different states in order of first appearance, to which neighbours can be added.

    Attributes:
        rows: (given state,), the row of each.
    """

    def __init__(self, states: Counts, moves: Counts, spare: int = 0) -> None:
        self._moves, self._size = moves, 0
        self._found, self._target = states[:0], np.empty((0, len(moves)), np.int32)
        self._reserve(len(states) + spare)
        self.rows, self._size = _enter(self._found, self._index, np.ascontiguousarray(states))

    @property
    def states(self) -> Counts:
        """(state, species)."""
        return self._found[: self._size]

    @property
    def target(self) -> Counts:
        """(state, move), where each move leads: a row, `NEGATIVE`, or `UNEXPLORED`."""
        return self._target[: self._size]

    def explore(self, seeds: Ints, depth: int = 1, most: int = 0) -> None:
        """Explore the seeds, and what is unexplored within `depth` moves of them, nearest first.

        It stops when `most` states other than the seeds have been explored.
        """
        queue = np.empty(len(seeds) + most, np.int64)
        queue[: len(seeds)] = seeds
        # The next in the queue, its end, the end of the layer, and the layers left.
        progress = np.array([0, len(seeds), len(seeds), depth])
        self._target[seeds] = _QUEUED
        while progress[0] < progress[1] and len(self._moves):
            if self._size + len(self._moves) >= len(self._found):
                self._reserve(2 * self._size + len(self._moves))
            arrays = self._found, self._index, self._target, self._moves
            self._size = _explore(*arrays, queue, progress, self._size)

    def _reserve(self, room: int) -> None:
        states, target = self.states, self.target
        self._found = np.empty((room + 1, states.shape[1]), np.int32)
        self._target = np.full((room + 1, len(self._moves)), UNEXPLORED, np.int32)
        self._index = np.full(2 << room.bit_length(), -1, np.int32)
        self._target[: len(target)] = target
        if len(states):
            _enter(self._found, self._index, states)


@numba.njit(inline="always")
def _row(found: Counts, index: Counts, size: int) -> int:
    """Of the state written just past the end; if it is new, it is entered there."""
    key = 0
    for s in range(found.shape[1]):
        key = (key + found[size, s]) * 0x2545F4914F6CDD1D
    place, row, same = key >> 32, -1, False
    while not same:
        place = (place + 1) & (len(index) - 1)
        if index[np.uint64(place)] < 0:
            index[np.uint64(place)] = size
        row, same = index[np.uint64(place)], True
        for s in range(found.shape[1]):
            same &= found[np.uint64(row), s] == found[size, s]
    return row


@numba.njit(cache=True, nogil=True)
def _enter(found: Counts, index: Counts, states: Counts) -> tuple[Ints, int]:
    rows, size = np.empty(len(states), np.int64), 0
    for i in range(len(states)):
        for s in range(states.shape[1]):
            found[size, s] = states[i, s]
        rows[i] = _row(found, index, size)
        size += rows[i] == size
    return rows, size


@numba.njit(cache=True, nogil=True)
def _explore(
    found: Counts, index: Counts, target: Counts, moves: Counts, queue: Ints, at: Ints, size: int
) -> int:
    """Until the queue or the room runs out. Gives the new size."""
    head, tail, layer, depth = at
    while head < tail and size + len(moves) < len(found):
        if head == layer:
            layer, depth = tail, depth - 1
        i, head = queue[head], head + 1
        for r in range(len(moves)):
            least = 0
            for s in range(found.shape[1]):
                found[size, s] = found[i, s] + moves[r, s]
                least = min(least, found[size, s])
            j = target[i, r] = NEGATIVE if least < 0 else _row(found, index, size)
            size += j == size
            if depth > 1 and tail < len(queue) and j >= 0 and target[j, 0] == UNEXPLORED:
                queue[tail], target[j, 0], tail = j, _QUEUED, tail + 1
    at[0], at[1], at[2], at[3] = head, tail, layer, depth
    return size


def distinct(rows: Counts) -> tuple[Counts, Ints]:
    """The different rows in order of first appearance, and each row's place among them."""
    lattice = Lattice(rows, rows[:0])
    return lattice.states, lattice.rows


def locate(states: Counts, queries: Counts) -> Ints:
    """The row of each query among distinct states, or -1."""
    rows = distinct(np.concatenate([states, queries]))[1][len(states) :]
    return np.where(rows < len(states), rows, -1)


def ordered(states: Counts) -> Counts:
    """The states in lexicographic order, which keeps neighbours close in memory."""
    return states[np.lexsort(states.T[::-1])]
